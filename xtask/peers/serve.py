"""Times servers of OpenAI's API under streaming clients. The servers take turns, and a line of JSON sums up each.

    python xtask/peers/serve.py --clients 8 --prompt 256 --reply 128 127.0.0.1:8080 127.0.0.1:8081

It uses bare sockets, because a client library would take more time than the server.
"""

import argparse
import asyncio
import json
import random
import statistics
import time
from itertools import cycle, islice

# Ids that are ordinary tokens in any real vocabulary.
TOKENS = range(1000, 8000)
# A prompt repeats a phrase, which the reply then copies. A reply of random bytes would make llama-server fail.
PHRASE = 64


async def client(address: str, prompt: list[int], reply: int) -> list[float]:
    """Sends one request, and gives the time at which each chunk of its reply came."""
    fields = {"prompt": prompt, "max_tokens": reply, "ignore_eos": True, "temperature": 0.7, "top_p": 0.95}
    body = json.dumps(fields | {"stream": True, "stream_options": {"include_usage": True}})
    host, _, port = address.rpartition(":")
    reader, writer = await asyncio.open_connection(host, int(port))
    headers = f"Host: {address}\r\nContent-Type: application/json\r\nContent-Length: {len(body)}\r\nConnection: close"
    writer.write(f"POST /v1/completions HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode())
    times, last = [], b"{}"
    async for line in reader:
        if line.startswith(b"data: {"):
            times.append(time.perf_counter())
            last = line.removeprefix(b"data: ")
    writer.close()
    if json.loads(last).get("usage", {}).get("completion_tokens") != reply:
        raise SystemExit(f"{address} did not send {reply} tokens: {last!r}")
    return times[:-1]


async def crowd(address: str, prompts: list[list[int]], reply: int) -> dict[str, float]:
    start = time.perf_counter()
    replies = await asyncio.gather(*(client(address, prompt, reply) for prompt in prompts))
    seconds = time.perf_counter() - start
    # From when the last reply begins until the first ends, every step serves all clients.
    begin, end = max(times[0] for times in replies), min(times[-1] for times in replies)
    chunks = sum(begin < moment <= end for times in replies for moment in times)
    return {
        "tokens_per_s": len(prompts) * reply / seconds,
        "chunks_per_s_while_all_decode": chunks / (end - begin) if chunks else 0.0,
        "first_token_s": statistics.median(times[0] for times in replies) - start,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("addresses", nargs="+", metavar="HOST:PORT")
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--prompt", type=int, default=256, help="the tokens that each client sends")
    parser.add_argument("--reply", type=int, default=128, help="the tokens that each client gets")
    parser.add_argument("--rounds", type=int, default=3, help="the figures are medians of these")
    args = parser.parse_args()

    rounds: dict[str, list[dict[str, float]]] = {address: [] for address in args.addresses}
    for _ in range(args.rounds):
        prompts = [list(islice(cycle(random.choices(TOKENS, k=PHRASE)), args.prompt)) for _ in range(args.clients)]
        for address, figures in rounds.items():
            figures.append(asyncio.run(crowd(address, prompts, args.reply)))
    for address, figures in rounds.items():
        medians = {name: round(statistics.median(each[name] for each in figures), 3) for name in figures[0]}
        print(json.dumps({"address": address} | medians))


if __name__ == "__main__":
    main()
