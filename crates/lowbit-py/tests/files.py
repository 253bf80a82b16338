"""GGUF files made by hand, and a hub to serve them."""

import contextlib
import hashlib
import json
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

# GGUF's numbers for the types of its values.
KINDS = {int: 5, float: 6, str: 8, list: 9}


def encode(value):
    if isinstance(value, str):
        return struct.pack("<Q", len(value.encode())) + value.encode()
    if isinstance(value, list):
        return struct.pack("<IQ", KINDS[type(value[0])], len(value)) + b"".join(map(encode, value))
    return struct.pack("<i" if isinstance(value, int) else "<f", value)


def write_gguf(path, metadata, tensors):
    """A file of f32 tensors, whose keys are texts, numbers and lists of either."""
    header, data = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(metadata)), b""
    for key, value in metadata.items():
        header += encode(key) + struct.pack("<I", KINDS[type(value)]) + encode(value)
    for name, tensor in tensors.items():
        header += encode(name) + struct.pack(f"<I{tensor.ndim}QIQ", tensor.ndim, *tensor.shape[::-1], 0, len(data))
        data += tensor.numpy().tobytes() + bytes(-tensor.nbytes % 32)
    path.write_bytes(header + bytes(-len(header) % 32) + data)
    return path


@contextlib.contextmanager
def hub_of(files, cache):
    """A hub whose every repository has these files. It gives the environment variables that lead to it."""

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            if "/tree/" in self.path:
                tree = [{"type": "file", "path": name, "size": len(data), "oid": "b"} for name, data in files.items()]
                body = json.dumps(tree).encode()
            elif "/api/" in self.path:
                body = json.dumps({"sha": "a" * 40, "siblings": [{"rfilename": name} for name in files]}).encode()
            else:
                body = files[self.path.rpartition("/")[2]]
            self.send_response(200)
            self.send_header("Content-Length", len(body))
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield {
                "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
                "HF_HUB_CACHE": str(cache),
                "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
                "HF_HUB_OFFLINE": "0",
            }
        finally:
            server.shutdown()
