"""Mixed requests from more clients than the server has room for: good, malformed, huge and abandoned, on every route.

python -m benchmarks.soak MODEL

It fails on any status that the request did not deserve, on a hang, and on anything left running or logged.
"""

import argparse
import json
import random
import re
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from statistics import median
from typing import Any, NamedTuple

from benchmarks.servers import CHAT, MESSAGES, RESPONSES, TEXT, Server, chunks, send, tensorlift_server

Json = dict[str, Any]

OPTIONS = "--slots", 8, "--queue", 8, "--prefix-cache-mb", 128, "--generic-tools"
WORDS = ["rain", "naïve", "日本語", "👩‍👩‍👧", "<|im_end|>", "{{ x }}", "\n", "\x00", "42", "the", "sea", "why"]
JUNK = [None, True, -1, 0, 2**70, 1e308, -0.5, "", "x" * 300, [], [[]], [None], {}, {"a": 1}, [2**31], [{"role": "x"}]]
LOGGED_REQUEST = re.compile(r"\S+ 127\.0\.0\.1 (GET|POST) \S+ [24]\d\d [\d.]+s( (?!error=5)\w+=\S+)*")


class Outcome(NamedTuple):
    kind: str
    status: int
    seconds: float


def text(draw: random.Random) -> str:
    return " ".join(draw.choices(WORDS, k=draw.choice([1, 2, 4, 8] * 10 + [150])))


def schema(draw: random.Random) -> Json:
    """Few are alike, so that a cache of grammars without a limit would show."""
    fields = {f"key{draw.randrange(10**6)}": {"type": draw.choice(["string", "integer", "boolean"])} for _ in range(2)}
    return {"type": "object", "properties": fields, "required": list(fields)}


def choices(draw: random.Random) -> Json:
    shapes = [{"regex": r"\d+"}, {"grammar": 'root ::= "a" root?'}, {"logit_bias": {"5": 3}}, *[{}] * 6]
    return {"n": draw.choice([1, 1, 1, 3]), "stop": draw.sample(WORDS, 2)} | draw.choice(shapes)


def completion(draw: random.Random, shape: Json) -> Json:
    return choices(draw) | {"prompt": text(draw), "logprobs": draw.choice([None, 2]), "echo": draw.random() < 0.3}


def chat(draw: random.Random, shape: Json) -> Json:
    messages = [{"role": "user", "content": text(draw)}]
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "a", "content": text(draw)}
    tools = {"tools": [{"type": "function", "function": {"name": "f", "parameters": shape}}]}
    more = [
        choices(draw) | {"logprobs": draw.random() < 0.3},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": shape}}},
        tools | {"tool_choice": draw.choice(["auto", "required", "none"])},
        tools | {"messages": [*messages, {"role": "assistant", "tool_calls": [call]}, result]},
    ]
    return {"messages": messages} | draw.choice(more)


def response(draw: random.Random, shape: Json) -> Json:
    items = [{"role": "user", "content": [{"type": "input_text", "text": text(draw)}]}]
    call = {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "a", "output": text(draw)}
    tools = {"tools": [{"type": "function", "name": "f", "parameters": shape}]}
    more = [
        {"instructions": text(draw), "reasoning": {"effort": "low"}},
        {"text": {"format": {"type": "json_schema", "name": "x", "schema": shape}}},
        tools | {"tool_choice": {"type": "function", "name": "f"}},
        tools | {"input": [*items, call, result]},
    ]
    return {"input": items} | draw.choice(more)


def message(draw: random.Random, shape: Json) -> Json:
    messages = [{"role": "user", "content": [{"type": "text", "text": text(draw)}]}]
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {}}]}
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": text(draw)}]}
    tools = {"tools": [{"name": "f", "input_schema": shape}]}
    more = [
        {"system": text(draw), "stop_sequences": draw.sample(WORDS, 2), "thinking": {"type": "adaptive"}},
        {"messages": [*messages, {"role": "assistant", "content": "Well,"}]},
        {"output_config": {"format": {"type": "json_schema", "schema": shape}}},
        tools | {"tool_choice": {"type": "any"}},
        tools | {"messages": [*messages, call, result]},
    ]
    return {"messages": messages} | draw.choice(more)


ROUTES = {TEXT: completion, CHAT: chat, RESPONSES: response, MESSAGES: message}
COUNTING = {CHAT: "/tokenize", RESPONSES: f"{RESPONSES}/input_tokens", MESSAGES: f"{MESSAGES}/count_tokens"}


def good_request(draw: random.Random, tokens: int = 0, shape: Json | None = None) -> tuple[str, Json]:
    path = draw.choice(list(ROUTES))
    return path, ROUTES[path](draw, shape or schema(draw)) | {
        "max_output_tokens" if path == RESPONSES else "max_tokens": tokens or draw.choice([1, 2, 4, 8] * 3 + [30]),
        "temperature": draw.choice([0, 0.7, 2]),
        "top_p": draw.choice([0, 0.9, 1]),
        "seed": draw.getrandbits(32),
    }


def endings(data: Json) -> int:
    """How many choices a whole answer or an event ends, in any dialect."""
    reasons = [x["finish_reason"] for x in data.get("choices", ())]
    reasons += [data.get("delta", data)["stop_reason"]] if data.get("type") in ("message", "message_delta") else []
    return sum(map(bool, reasons)) + (data.get("response", data).get("status") in ("completed", "incomplete"))


def whole(server: Server, draw: random.Random) -> int:
    path, body = good_request(draw)
    status, answer = server.call(path, body)
    assert status == 429 or endings(answer) == body.get("n", 1), (body, answer)
    return status


def streamed(server: Server, draw: random.Random) -> int:
    path, body = good_request(draw)
    with server.open(path, body | {"stream": True}) as response:
        if response.status != 429:
            assert response.status == 200, (body, response.read())
            assert sum(map(endings, found := list(chunks(response)))) == body.get("n", 1), (body, found)
        return response.status


def counted(server: Server, draw: random.Random) -> int:
    path, body = good_request(draw)
    tokens = {"tokens": draw.sample(range(1000), 9)}
    status, answer = server.call(COUNTING[path], body) if path in COUNTING else server.call("/detokenize", tokens)
    assert status in (200, 429), (body, answer)
    return status


def abandoned(server: Server, draw: random.Random) -> int:
    path, body = good_request(draw, tokens=4000)
    data = json.dumps(body | {"ignore_eos": draw.random() < 0.5, "stream": draw.random() < 0.5}).encode()
    with server.connect() as connection:
        send(connection, path, data[: draw.choice([len(data), len(data), 10])], **{"Content-Length": str(len(data))})
        time.sleep(draw.choice([0, 0.01, 0.1]))
    return 0


def oversized(server: Server, draw: random.Random) -> int:
    deep = reduce(lambda inner, _: {"items": inner}, range(draw.choice([70, 300])), {})
    shape = draw.choice([deep, deep, {"enum": [0] * 60_000}, {"enum": [[]] * 210_000}])
    path, body = good_request(draw, shape=shape)
    status, answer = server.call(path, body)
    has_shape = body.keys() & {"tools", "response_format", "text", "output_config"}
    assert status in (400 if has_shape else 200, 429), answer
    return status


def malformed(server: Server, draw: random.Random) -> int:
    path, body = good_request(draw)
    data = json.dumps(body).encode()
    broken = [
        data[: draw.randrange(len(data))],
        draw.randbytes(50),
        b'{"a":' * 5000,
        data.replace(b'"seed"', b'"\\ud800"'),
    ]
    status, answer = server.call(path, draw.choice(broken))
    assert status == 400 and answer["error"]["message"], answer
    return status


def mistyped(server: Server, draw: random.Random) -> int:
    path, body = good_request(draw)
    holder, key = draw.choice(list(places(body)))
    # Without its limit, a reply would run to the end of the context.
    holder[key] = draw.choice(JUNK[str(key).startswith("max_") :])
    status, answer = server.call(draw.choice([path, path, COUNTING.get(path, path)]), body)
    assert status in (200, 400, 429), (body, answer)
    return status


def places(value: Any) -> Iterator[tuple[Any, str | int]]:
    """Each field and item, however deep, with what holds it."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


KINDS = [*[whole, streamed, mistyped] * 4, *[abandoned, malformed] * 2, counted, oversized]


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
