"""Throughput with one client and with eight, beside llama.cpp's server, and how long a prompt holds up a stream.

python -m benchmarks.serving MODEL --llama-bench PATH
"""

import argparse
import itertools
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from benchmarks.llama_cpp_peer import LlamaCpp
from benchmarks.servers import CHAT, Server, chunks, started, tensorlift_server

CLIENTS, REPLY_TOKENS = 8, 128
TOPICS = ("rain", "bread", "chess", "ships", "bees", "glass", "maps", "salt")
_numbers = itertools.count()


def arrivals(server: Server, text: str, tokens: int = REPLY_TOKENS) -> list[float]:
    """When each chunk of a reply came. The number keeps a server from reusing more than the system message."""
    body = {
        "messages": [{"role": "user", "content": f"{next(_numbers)}. {text}"}],
        "max_tokens": tokens,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    with server.open(CHAT, body) as response:
        timed = [(time.perf_counter(), chunk) for chunk in chunks(response)]
    if (count := timed[-1][1]["usage"]["completion_tokens"]) != tokens:
        raise RuntimeError(f"asked for {tokens} tokens and got {count}")
    return [moment for moment, _ in timed]


def throughput(server: Server, clients: int) -> float:
    """Reply tokens per second, from the first request to the last chunk."""
    started_at = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(lambda topic: arrivals(server, f"Write a long essay about {topic}."), TOPICS[:clients]))
    return clients * REPLY_TOKENS / (time.perf_counter() - started_at)


def longest_pause(server: Server) -> float:
    """Milliseconds between a stream's chunks, while a prompt of about 2,000 tokens is read."""
    with ThreadPoolExecutor(1) as pool:
        stream = pool.submit(arrivals, server, "Write a long essay about rain.")
        time.sleep(0.2)
        arrivals(server, " ".join(TOPICS * 250), tokens=1)
        return 1000 * max(later - earlier for earlier, later in itertools.pairwise(stream.result()))


def measure(options: argparse.Namespace, weights: str) -> None:
    with ExitStack() as stack:
        ours = tensorlift_server(options.model, "--weights", weights, "--threads", options.threads)
        servers = {"tensorlift": stack.enter_context(ours)}
        if options.llama_bench:
            gguf = LlamaCpp(options.llama_bench).gguf(options.model, weights)
            command = options.llama_bench.with_name("llama-server"), "-m", gguf, "-t", options.threads
            for flash in ("on", "off"):
                flags = "--parallel", CLIENTS, "--ctx-size", CLIENTS * 4096, "--flash-attn", flash
                servers[f"llama.cpp, flash attention {flash}"] = stack.enter_context(started(*command, *flags))
        runs = defaultdict(list)
        for _ in range(options.repeats + 1):
            for name, server in servers.items():
                runs[name].append((throughput(server, 1), throughput(server, CLIENTS)))
                time.sleep(0.3)  # for its threads to stop spinning
        for name, server in servers.items():
            # The first round warms up.
            cells = [f"{median(x):.0f} ({min(x):.0f}–{max(x):.0f})" for x in zip(*runs[name][1:], strict=True)]
            print(f"| {weights} | {name} | {' | '.join(cells)} | {longest_pause(server):.0f} ms |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    parser.add_argument("--llama-bench", type=Path, help="a native build, with llama-server beside it")
    parser.add_argument("--weights", nargs="+", default=["auto", "int8", "int4"])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    print(f"| Weights | Server | 1 client | {CLIENTS} clients | Longest pause |\n|---|---|---|---|---|")
    for weight_type in arguments.weights:
        measure(arguments, weight_type)
