"""`lowbit run` on a terminal."""

import os
import pty
import re
import select
import signal
import sys

import pytest
from serving import save_scripted

PROMPT = rb"\x1b\[K> "


class Terminal:
    def __init__(self, *arguments):
        self.pid, self.fd = pty.fork()
        if self.pid == 0:
            command = [sys.executable, "-m", "lowbit", "run", "--device", "cpu", *map(str, arguments)]
            os.execve(sys.executable, command, os.environ | {"TERM": "xterm"})
        self.unread = b""

    def expect(self, pattern):
        while not (found := re.search(pattern, self.unread)):
            assert select.select([self.fd], [], [], 120)[0], self.unread
            self.unread += os.read(self.fd, 1 << 16)
        self.unread = self.unread[found.end() :]
        return found

    def type(self, text):
        while text:
            text = text[os.write(self.fd, text) :]


@pytest.fixture
def terminal(tmp_path):
    scripts = [["<|assistant|>", "tick ", "tock ", "tick "], ["<|short|>", "Done.", "<|end|>"]]
    template = (
        "{{ messages[-1].content }}{% if messages[-1].content == 'go' %}<|assistant|>{% else %}<|short|>{% endif %}"
    )
    terminal = Terminal(save_scripted(tmp_path, scripts, template), "-n", 1 << 16)
    yield terminal
    os.kill(terminal.pid, signal.SIGKILL)
    os.waitpid(terminal.pid, 0)
    os.close(terminal.fd)


def test_a_long_paste_is_one_whole_message(terminal):
    terminal.expect(PROMPT)
    terminal.type(b"\x1b[200~" + b"x" * 6000 + b"\nyz\x1b[201~\r")
    assert terminal.expect(rb"Done\.\s+cpu: prompt (\d+) tokens")[1] == b"6004"


def test_ctrl_c_stops_the_reply_and_not_the_chat(terminal):
    terminal.expect(PROMPT)
    terminal.type(b"go\r")
    terminal.expect(b"tock")
    terminal.type(b"\x03")
    terminal.expect(rb"decode \d+ tokens at [\d.]+ tokens/s\r\n")
    terminal.expect(PROMPT)
    terminal.type(b"again\r")
    terminal.expect(rb"Done\.")
