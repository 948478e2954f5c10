"""The tokens that each step of a tool loop adds to its chat, and those that the server's scheduler computes for it.

    python -m benchmarks.tool_loop MODEL [--steps 10]

Calls are required and their arguments are bounded, so random weights will do, such as those of benchmarks/hybrid.py.
"""

import argparse
import json
from collections.abc import Callable, Iterator
from itertools import takewhile
from typing import Any, NamedTuple

import tensorlift
from benchmarks.tables import header, row
from tensorlift.decoding.batch import as_finished
from tensorlift.decoding.budget import Budget, default_bytes
from tensorlift.decoding.completion import Completion
from tensorlift.decoding.options import Options
from tensorlift.decoding.scheduler import Scheduler
from tensorlift.server.settings import Settings

CITIES = ["Oslo", "Lima", "Accra", "Hanoi"]
SCHEMA = {"type": "object", "properties": {"city": {"enum": CITIES}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "forecast", "description": "By the hour.", "parameters": SCHEMA}}]
OPTIONS: dict[str, Any] = {
    "tools": TOOLS,
    "tool_choice": "required",
    "parallel_tool_calls": False,
    "generic_tools": True,
    "decode": "causal",  # Rejected drafts would count as tokens that were read.
}

Chat = list[dict[str, Any]]


class Run(NamedTuple):
    reply: Completion
    computed: int  # tokens of the prompt
    reached: int  # tokens that the model has now read. A reply's last are not among them, since no logits follow


class Step(NamedTuple):
    prompt: int
    new: int  # of the prompt's tokens, those after the start that the last step read
    rewritten: int  # of the tokens that the last step read, those after that start
    computed: int


def through_scheduler(model: tensorlift.Model, **options: Any) -> Callable[[Chat], Run]:
    """As the server does, it knows a chat only by its tokens."""
    budget = Budget(model.engine.image, default_bytes(model.engine), Settings("").prefix_cache_mb << 20)
    scheduler = Scheduler(model.engine, model.modes.pacers, budget=budget)

    def reply_to(chat: Chat) -> Run:
        decoder = model.request(chat, Options(**OPTIONS | options)).decoder()
        ((_, reply),) = as_finished(scheduler, [(0, decoder)])
        if isinstance(reply, Exception):
            raise reply
        reached = decoder.reused + decoder.sequence.computed_tokens
        return Run(reply, scheduler.counts.pop("computed_prompt_tokens"), reached)

    return reply_to


def tool_loop(model: tensorlift.Model, reply_to: Callable[[Chat], Run], steps: int) -> Iterator[Step]:
    """The user speaks again after every third step, and many templates then drop the earlier reasoning."""
    chat: Chat = [{"role": "user", "content": "Where is it warmest?"}]
    earlier: list[int] = []
    for step in range(1, steps + 1):
        ids = model.request(chat, Options(**OPTIONS)).ids
        reply, computed, reached = reply_to(chat)
        shared = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(ids, earlier, strict=False))))
        yield Step(len(ids), len(ids) - shared, len(earlier) - shared, computed)
        if not reply.tool_calls:
            raise SystemExit(f"step {step} made no call: {reply.text!r}")
        earlier = (ids + reply.token_ids)[:reached]
        forecast = json.dumps({f"{hour}:00": (7 * step + hour) % 30 for hour in range(12)})
        chat += [reply.message, {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": forecast}]
        if step % 3 == 0:
            chat.append({"role": "user", "content": "Try the other cities too."})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--weights", default="auto")
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    model = tensorlift.load(options.model, weights=options.weights, threads=options.threads)
    print(header(["Step", *map(str.capitalize, Step._fields)]))
    for number, step in enumerate(tool_loop(model, through_scheduler(model, max_tokens=1024), options.steps), 1):
        print(row([str(x) for x in (number, *step)]), flush=True)


if __name__ == "__main__":
    main()
