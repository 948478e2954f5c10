"""Throughput with one client and with eight, beside llama.cpp's server, and how long a prompt holds up a stream.

python -m benchmarks.serving MODEL --llama-bench PATH
python -m benchmarks.serving MODEL --drafting --weights auto

The second sets `auto` beside `causal`, with what `generate` gains on the same prompts.
"""

import argparse
import itertools
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import tensorlift
from benchmarks.drafting import PROMPTS, side_by_side
from benchmarks.llama_cpp_peer import LlamaCpp
from benchmarks.servers import CHAT, Server, chunks, started, tensorlift_server

CLIENTS, REPLY_TOKENS = 8, 128
# With --drafting: the longest reply, and how many prompts a lone client sends.
DRAFTING_TOKENS, LONE_PROMPTS = 96, 4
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
        # llama.cpp makes no drafts here either.
        flags = "--weights", weights, "--threads", options.threads, "--decode", "causal"
        ours = tensorlift_server(options.model, *flags)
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


def timed_replies(server: Server, chats: list[list[dict[str, str]]]) -> tuple[list[str], int, float]:
    """One client for each chat, all at once. Gives their texts, and all their tokens and seconds."""

    def ask(messages: list[dict[str, str]]) -> tuple[str, int]:
        body = {"messages": messages, "max_tokens": DRAFTING_TOKENS, "temperature": 0, "stream": True}
        with server.open(CHAT, body | {"stream_options": {"include_usage": True}}) as response:
            *parts, last = chunks(response)
        return "".join(x["choices"][0]["delta"].get("content", "") for x in parts), last["usage"]["completion_tokens"]

    started_at = time.perf_counter()
    with ThreadPoolExecutor(len(chats)) as pool:
        texts, counts = zip(*pool.map(ask, chats), strict=True)
    return list(texts), sum(counts), time.perf_counter() - started_at


def in_turns(auto: Server, causal: Server, groups: list[list[list[dict[str, str]]]]) -> list[tuple[int, float, float]]:
    """For each group of chats, its tokens and each server's seconds. The servers take turns to go first."""
    runs = []
    for turn, chats in enumerate(groups):
        found = {server: timed_replies(server, chats) for server in ((causal, auto) if turn % 2 else (auto, causal))}
        (texts, tokens, auto_seconds), (expected, _, causal_seconds) = found[auto], found[causal]
        if texts != expected:
            raise RuntimeError("drafts changed a reply")
        runs.append((tokens, auto_seconds, causal_seconds))
    return runs


def generated(model: tensorlift.Model, messages: list[dict[str, str]]) -> tuple[int, float, float]:
    replies = side_by_side(*(model.stream(messages, DRAFTING_TOKENS, decode=x) for x in ("auto", "causal")))
    auto, causal = (reply.timings for reply in replies)
    return causal.decode_steps, auto.decode_seconds, causal.decode_seconds


def print_gain(label: str, runs: list[tuple[int, float, float]]) -> None:
    tokens, auto, causal = map(sum, zip(*runs, strict=True))
    ratios = [causal / auto for _, auto, causal in runs]
    spread = f"{median(ratios):.2f} ({min(ratios):.2f}–{max(ratios):.2f})"
    print(f"| {label} | {tokens / auto:.1f} | {tokens / causal:.1f} | {causal / auto:.2f} | {spread} |", flush=True)


def measure_drafting(options: argparse.Namespace, weights: str) -> None:
    model = tensorlift.load(options.model, weights, threads=options.threads)
    flags = options.model, "--weights", weights, "--threads", options.threads, "--decode"
    with tensorlift_server(*flags, "auto") as auto, tensorlift_server(*flags, "causal") as causal:
        for kind, prompts in PROMPTS.items():
            chats = [[{"role": "user", "content": prompt}] for prompt in prompts[:CLIENTS]]
            # This leaves the prompts in the prefix cache, so that only decoding is timed, as it is for `generate`.
            in_turns(auto, causal, [chats])
            label, lone = f"{weights} | {kind}", chats[:LONE_PROMPTS]
            print_gain(f"{label} | `generate`", [generated(model, messages) for messages in lone])
            print_gain(f"{label} | 1 client", in_turns(auto, causal, [[messages] for messages in lone]))
            print_gain(f"{label} | {CLIENTS} clients", in_turns(auto, causal, [chats] * options.repeats))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    parser.add_argument("--llama-bench", type=Path, help="a native build, with llama-server beside it")
    parser.add_argument("--weights", nargs="+", default=["auto", "int8", "int4"])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--drafting", action="store_true", help="compare --decode auto with causal instead")
    arguments = parser.parse_args()
    if arguments.drafting:
        print("| Weights | Prompts | Caller | `auto` | `causal` | Ratio | By run |\n|---|---|---|---|---|---|---|")
    else:
        print(f"| Weights | Server | 1 client | {CLIENTS} clients | Longest pause |\n|---|---|---|---|---|")
    for weight_type in arguments.weights:
        (measure_drafting if arguments.drafting else measure)(arguments, weight_type)
