"""What a prediction head costs: a draft and a verification in decode steps, and whole replies beside causal ones.

python benchmarks/hybrid.py FOLDER --head
python benchmarks/heads.py FOLDER
"""

import argparse
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from statistics import median

import numpy as np

import tensorlift
from tensorlift.arithmetic import ceil_div
from tensorlift.backends.image import SHORTLIST_CHUNK
from tensorlift.decoding.modes import Modes
from tensorlift.plan import HIDDEN_STATES
from tensorlift.runtime import speed
from tensorlift.runtime.engine import Engine, Work
from tensorlift.runtime.hidden import HiddenStates
from tensorlift.runtime.state import State

DEPTH = 200
Action = Callable[[], object]


def seconds(action: Action) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def report(name: str, ratios: list[float]) -> None:
    lower, middle, upper = np.percentile(ratios, [25, 50, 75])
    print(f"{name}: {middle:.3f}, with quartiles of {lower:.3f} and {upper:.3f}", flush=True)


def commit(engine: Engine, state: State, rows: int, wanted: int, kept: int, width: int = 0, **options: object) -> None:
    """A pass that gives all its hidden states, and of which so many rows stay. A head's takes rows of some width."""
    start, hidden = state.length, np.ones((rows, width), np.float32) if width else None
    work = Work(state, [1] * rows, wanted, rows - kept, hidden_in=hidden, hidden_out=HiddenStates(0, 0))
    engine.run([work._replace(**options)])
    state.rewind(start + kept)


def passes(engine: Engine, head: Engine, repeats: int) -> None:
    """The step after a verification is timed too, since it repeats the kept rows' recurrence."""
    width, state, head_state = engine.image.entries[HIDDEN_STATES].width, engine.new_state(), head.new_state()
    commit(engine, state, DEPTH, 0, DEPTH)
    commit(head, head_state, DEPTH, 0, DEPTH, width)
    step = partial(commit, engine, state, 1, 1, 1, hidden_out=None)
    draft = partial(commit, head, head_state, 1, 1, 0, width)
    chunks = np.arange(ceil_div(head.image.vocabulary, SHORTLIST_CHUNK))
    actions = {"A step that gives its hidden state": partial(commit, engine, state, 1, 1, 1), "A draft": draft}
    for parts in 4, 8:
        actions[f"A draft from 1/{parts} of the vocabulary"] = partial(draft, shortlist=chunks < len(chunks) / parts)
    for rows in 2, 4, 8:
        actions[f"Verifying {rows} rows"] = partial(commit, engine, state, rows, rows, rows // 2)
    actions["A step"] = step
    times: dict[str, list[float]] = defaultdict(list)
    for _ in range(repeats):
        for name, action in actions.items():
            is_verifying = name.startswith("Verifying")
            times[name].append(seconds(action) + (seconds(step) - seconds(step) if is_verifying else 0))
    print(f"A step takes {1e3 * median(times['A step']):.1f} ms")
    for name, each in times.items():
        report(f"{name}, in steps", [x / median(times["A step"]) for x in each])


def replies(model: tensorlift.Model, repeats: int, prompt_tokens: int, tokens: int) -> None:
    """A first reply finds a model that has learnt nothing about its head, and a later one what the first has left."""
    prompt, ratios = speed.random_ids(model.engine, prompt_tokens), defaultdict(list)
    # Sampled and penalised, so that the reply does not repeat itself for lookup.
    generate = partial(model.generate, prompt, tokens, 1.0, 0, frequency_penalty=2.0, top_k=20, ignore_eos=True)
    for _ in range(repeats):
        model.modes = Modes(model.modes.blocks)
        first, causal, later = (generate(decode=mode).timings for mode in ("auto", "causal", "auto"))
        for name, auto in ("first", first), ("later", later):
            print(f"A {name} reply accepts {auto.accepted_tokens} of {auto.drafted_tokens} drafts")
            ratios[f"A {name} prefill"].append(auto.prefill_seconds / causal.prefill_seconds)
            ratios[f"A {name} reply's decoding"].append(auto.decode_seconds / causal.decode_seconds)
    for name, each in ratios.items():
        report(f"{name}, in causal's time", each)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    parser.add_argument("--weights", default="auto")
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--replies", action="store_true", help="time whole replies instead of single passes")
    arguments = parser.parse_args()
    loaded = tensorlift.load(arguments.model, arguments.weights)
    if not loaded.engine.head:
        parser.error("this model has no prediction head")
    elif arguments.replies:
        replies(loaded, arguments.repeats, prompt_tokens=256, tokens=64)
    else:
        passes(loaded.engine, loaded.engine.head, arguments.repeats)
