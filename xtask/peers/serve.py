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

# Each is one token in the usual vocabularies. Random ids would draw broken UTF-8, which makes llama-server fail.
WORDS = """
    the of and to in is that it for on with as was at by from this have or had not but what all were when we there can
    use each which do how their if will up other about out many then them these so some would make like into time has
    look two more write go see number way could people than first water been call who now find long down day get come
"""


async def client(address: str, prompt: str, reply: int, temperature: float) -> list[float]:
    """Sends one request, and gives the time at which each chunk of its reply came."""
    fields = {"prompt": prompt, "max_tokens": reply, "ignore_eos": True, "temperature": temperature, "top_p": 0.95}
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


async def crowd(address: str, prompts: list[str], reply: int, temperature: float) -> dict[str, float]:
    start = time.perf_counter()
    replies = await asyncio.gather(*(client(address, prompt, reply, temperature) for prompt in prompts))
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
    parser.add_argument("--prompt", type=int, default=256, help="the random words that each client sends")
    parser.add_argument("--reply", type=int, default=128, help="the tokens that each client gets")
    parser.add_argument("--temp", type=float, default=0.0, help="the temperature, with a top-p of 0.95")
    parser.add_argument("--rounds", type=int, default=3, help="the figures are medians of these")
    args = parser.parse_args()

    rounds: dict[str, list[dict[str, float]]] = {address: [] for address in args.addresses}
    for _ in range(args.rounds):
        prompts = [" ".join(random.choices(WORDS.split(), k=args.prompt)) for _ in range(args.clients)]
        for address, figures in rounds.items():
            figures.append(asyncio.run(crowd(address, prompts, args.reply, args.temp)))
    for address, figures in rounds.items():
        medians = {name: round(statistics.median(each[name] for each in figures), 3) for name in figures[0]}
        print(json.dumps({"address": address} | medians))


if __name__ == "__main__":
    main()
