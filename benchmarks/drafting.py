"""Decode speed of `auto` against `causal`, on ten editing and quoting prompts and ten of free prose.

python benchmarks/drafting.py MODEL [--weights int8] [--draft MODEL]

The two replies to a prompt are made side by side, a few tokens of each in turn, so both meet the same machine.
"""

import argparse
import tomllib
from itertools import islice
from pathlib import Path

import tensorlift

PROMPTS = tomllib.loads(Path(__file__).with_name("drafting_prompts.toml").read_text())
PIECES_PER_TURN = 8


def side_by_side(*generations):
    while sum(len(list(islice(each, PIECES_PER_TURN))) for each in generations):
        pass
    return [each.result() for each in generations]


def compare(model, prompts, max_tokens, draft):
    pairs = []
    for prompt in prompts:
        messages = [{"role": "user", "content": prompt}]
        causal, auto = side_by_side(
            model.stream(messages, max_tokens, decode="causal"), model.stream(messages, max_tokens, draft=draft)
        )
        assert auto.token_ids == causal.token_ids
        causal, auto = causal.timings, auto.timings
        pairs.append((causal, auto))
        print(
            f"  {causal.decode_seconds / auto.decode_seconds:5.2f}×  {auto.generated_tokens:3} tokens, "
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
    parser.add_argument("--draft", help="a smaller model, loaded in int4")
    parser.add_argument("--max-tokens", type=int, default=160)
    parser.add_argument("--only", choices=list(PROMPTS))
    arguments = parser.parse_args()
    model = tensorlift.load(arguments.model, arguments.weights)
    draft = arguments.draft and tensorlift.load(arguments.draft, "int4")
    model.generate("Warm up", 8, decode="causal")
    for kind in [arguments.only] if arguments.only else PROMPTS:
        print(f"{kind}: {compare(model, PROMPTS[kind], arguments.max_tokens, draft)}", flush=True)
