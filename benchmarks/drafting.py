"""Decode speed of `auto` against `causal`, on ten prompts each of editing and quoting, free prose and code.

python benchmarks/drafting.py MODEL [--weights int8] [--draft MODEL|self] [--temperature 0.7]

The two replies to a prompt are made side by side, a few tokens of each in turn, so both meet the same machine.
"""

import argparse
import tomllib
from functools import partial
from itertools import islice
from pathlib import Path

import tensorlift

PROMPTS = tomllib.loads(Path(__file__).with_name("drafting_prompts.toml").read_text())
PIECES_PER_TURN = 8


def side_by_side(*generations):
    while sum(len(list(islice(each, PIECES_PER_TURN))) for each in generations):
        pass
    return [each.result() for each in generations]


def paired(stream, draft, is_swapped):
    """The timings of `causal` and of `auto`."""
    generations = [stream(decode="causal"), stream(draft=draft)]
    side_by_side(*(generations[::-1] if is_swapped else generations))
    causal, auto = (each.result() for each in generations)
    assert auto.token_ids == causal.token_ids
    return causal.timings, auto.timings


def gain(pair):
    return pair[0].decode_seconds / pair[1].decode_seconds


def compare(model, prompts, max_tokens, draft, temperature, repeats=1):
    """Each prompt counts with its median pair."""
    pairs = []
    for seed, prompt in enumerate(prompts):
        stream = partial(model.stream, [{"role": "user", "content": prompt}], max_tokens, temperature, seed)
        runs = sorted((paired(stream, draft, is_swapped=(seed + n) % 2) for n in range(repeats)), key=gain)
        pairs.append(runs[(repeats - 1) // 2])
        auto = pairs[-1][1]
        print(
            f"  {gain(pairs[-1]):5.2f}×  {auto.generated_tokens:3} tokens, "
            f"{auto.tokens_per_pass:5.2f} per pass, {auto.accepted_tokens:3} of {auto.drafted_tokens:3} drafts  "
            f"{prompt.splitlines()[0][:50]}",
            flush=True,
        )
    tokens = sum(causal.decode_steps for causal, _ in pairs)
    causal, auto = (tokens / sum(each.decode_seconds for each in mode) for mode in zip(*pairs, strict=True))
    return f"{auto:.1f} against {causal:.1f} tokens/s, {auto / causal:.3f}×"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    parser.add_argument("--weights", default="auto")
    parser.add_argument("--draft", help="'self', or a smaller model, which is loaded in int4")
    parser.add_argument("--calibrate", action="store_true", help="the 4-bit copy of --draft self")
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--context", type=int)
    parser.add_argument("--max-tokens", type=int, default=160)
    parser.add_argument("--only", nargs="+", choices=list(PROMPTS), default=list(PROMPTS))
    arguments = parser.parse_args()
    load, draft = partial(tensorlift.load, context=arguments.context), arguments.draft
    own = {"draft": "self", "calibrate": arguments.calibrate} if draft == "self" else {}
    model = load(arguments.model, arguments.weights, **own)
    if draft and not own:
        draft = load(draft, "int4")
    model.generate("Warm up", 8, decode="draft", draft=draft, draft_width=2)
    for kind in arguments.only:
        result = compare(model, PROMPTS[kind], arguments.max_tokens, draft, arguments.temperature, arguments.repeats)
        print(f"{kind}: {result}", flush=True)
