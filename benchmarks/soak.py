"""Mixed requests from more clients than the server has room for: good ones, malformed ones and abandoned ones.

python -m benchmarks.soak MODEL

It fails on any status that the request did not deserve, on a hang, and on anything left running or logged.
"""

import argparse
import json
import random
import re
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import Any, NamedTuple

from benchmarks.servers import CHAT, TEXT, Server, chunks, send, tensorlift_server

OPTIONS = "--slots", 8, "--queue", 8, "--prefix-cache-mb", 128
WORDS = ["rain", "naïve", "日本語", "👩‍👩‍👧", "<|im_end|>", "{{ x }}", "\n", "\x00", "42", "the", "sea", "why"]
JUNK = [None, True, -1, 0, 2**70, 1e308, -0.5, "", "x" * 300, [], [[]], [None], {}, {"a": 1}, [2**31], [{"role": "x"}]]
LOGGED_REQUEST = re.compile(r"\S+ 127\.0\.0\.1 \w+ \S+ [24]\d\d [\d.]+s( \w+=(?!5\d\d\b(?<=error=...))\S+)*")
FIELDS = ["messages", "prompt", "n", "stop", "seed", "max_tokens", "temperature", "top_p", "logprobs", "tools", "model"]


class Outcome(NamedTuple):
    kind: str
    status: int
    seconds: float


def good_request(draw: random.Random) -> tuple[str, dict[str, Any]]:
    text = " ".join(draw.choices(WORDS, k=draw.choice([1, 2, 4, 8] * 10 + [150])))
    body = {
        "max_tokens": draw.randint(1, 8),
        "temperature": draw.choice([0, 0.7, 2]),
        "top_p": draw.choice([0, 0.9, 1]),
        "n": draw.choice([1, 1, 1, 3]),
        "stop": draw.sample(WORDS, 2),
        "seed": draw.getrandbits(32),
    }
    if draw.random() < 0.5:
        return TEXT, body | {"prompt": text, "logprobs": draw.choice([None, 2])}
    return CHAT, body | {"messages": [{"role": "user", "content": text}], "logprobs": draw.random() < 0.3}


def whole(server: Server, draw: random.Random) -> int:
    path, body = good_request(draw)
    status, answer = server.call(path, body)
    assert status == 429 or len(answer["choices"]) == body["n"], answer
    return status


def streamed(server: Server, draw: random.Random) -> int:
    path, body = good_request(draw)
    with server.open(path, body | {"stream": True}) as response:
        if response.status != 429:
            assert sum(bool(chunk["choices"][0]["finish_reason"]) for chunk in chunks(response)) == body["n"]
        return response.status


def abandoned(server: Server, draw: random.Random) -> int:
    path, body = good_request(draw)
    data = json.dumps(body | {"max_tokens": 4000, "ignore_eos": True, "stream": draw.random() < 0.5}).encode()
    with server.connect() as connection:
        send(connection, path, data[: draw.choice([len(data), len(data), 10])], **{"Content-Length": str(len(data))})
        time.sleep(draw.choice([0, 0.01, 0.1]))
    return 0


def malformed(server: Server, draw: random.Random) -> int:
    path, body = good_request(draw)
    data = json.dumps(body).encode()
    broken = [
        data[: draw.randrange(len(data))],
        draw.randbytes(50),
        b'{"a":' * 5000,
        data.replace(b'"n"', b'"\\ud800"'),
    ]
    status, answer = server.call(path, draw.choice(broken))
    assert status == 400 and answer["error"]["message"], answer
    return status


def mistyped(server: Server, draw: random.Random) -> int:
    path, body = good_request(draw)
    changed = body | {draw.choice(FIELDS): draw.choice(JUNK)}
    status, answer = server.call(path, changed | ({"max_tokens": 1} if changed["max_tokens"] is None else {}))
    assert status in (200, 400, 404, 429), answer
    return status


KINDS: list[Callable[[Server, random.Random], int]] = [whole, whole, streamed, streamed, abandoned, malformed, mistyped]


def soak(server: Server, numbers: range, clients: int) -> list[Outcome]:
    """Each number seeds a request. Returns once the server is idle."""

    def one(number: int) -> Outcome:
        draw, started = random.Random(number), time.perf_counter()
        kind = draw.choice(KINDS)
        outcome = Outcome(kind.__name__, kind(server, draw), time.perf_counter() - started)
        if outcome.status == 429:
            time.sleep(0.05)  # or refusals would use up the requests
        return outcome

    with ThreadPoolExecutor(clients) as pool:
        outcomes = list(pool.map(one, numbers))
    deadline = time.monotonic() + 30
    while (metrics := server.metrics())["running"] or metrics["waiting"]:
        assert time.monotonic() < deadline, "abandoned requests are still running"
        time.sleep(0.05)
    assert not [name for name in metrics if 'status="5' in name]
    logged = server.log.partition("Serving")[2].splitlines()[1:]
    assert not (unexpected := [line for line in logged if not LOGGED_REQUEST.fullmatch(line)]), unexpected
    return outcomes


def main(model: str, requests: int) -> None:
    outcomes = []
    with tensorlift_server(model, *OPTIONS) as server:
        for turn, first in enumerate(range(0, requests, 1000)):
            outcomes += soak(server, range(first, min(first + 1000, requests)), clients=16 if turn % 3 == 2 else 8)
            metrics = server.metrics()
            memory, files = metrics["process_resident_memory_bytes"] / 1e6, metrics["process_open_fds"]
            print(f"{len(outcomes)} requests: {memory:.0f} MB resident, {files:.0f} open files", flush=True)
    for (kind, status), count in sorted(Counter((x.kind, x.status) for x in outcomes).items()):
        print(f"{kind:10} {status or '':4} {count:5}")
    if refusals := [1000 * x.seconds for x in outcomes if x.status == 429]:
        print(f"A 429 took {median(refusals):.1f} ms at the median, and {max(refusals):.0f} ms at most.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    parser.add_argument("--requests", type=int, default=10_000)
    main(**vars(parser.parse_args()))
