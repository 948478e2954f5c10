"""Prefill and decode speed beside transformers, in alternation, on the same weights, tokens and threads.

python benchmarks/throughput.py MODEL
"""

import argparse
import time
from collections import defaultdict
from statistics import median

import numpy as np
import torch
from transformers import AutoModelForCausalLM

import tensorlift
from tensorlift.runtime import speed

TOKENS = {"prefill": 512, "decode": 64}


@torch.inference_mode()
def transformers_seconds(model: torch.nn.Module, phase: str, ids: np.ndarray) -> float:
    tokens, cache, started = torch.from_numpy(ids)[None], None, time.perf_counter()
    for piece in tokens.split(1, dim=1) if phase == "decode" else [tokens]:
        cache = model(piece, cache=cache, use_cache=True, logits_to_keep=1).cache
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--float32", action="store_true", help="also run transformers in float32")
    options = parser.parse_args()

    ours = tensorlift.load(options.model, threads=options.threads)
    torch.set_num_threads(ours.engine.threads)
    engines = {"tensorlift": lambda phase, ids: speed.seconds(phase, ours.sequence(), ids)}
    for dtype in ["bfloat16", *(["float32"] if options.float32 else [])]:
        peer = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)
        engines[f"transformers {dtype}"] = lambda phase, ids, peer=peer: transformers_seconds(peer, phase, ids)

    limits = speed.Limits.measure(ours.engine)
    rates = defaultdict(list)
    for repeat in range(options.repeats + 1):
        for phase, tokens in TOKENS.items():
            for name, timed in engines.items():
                time.sleep(0.3)  # Lets the last engine's threads stop spinning.
                # The first round is a short one that brings the weights into memory.
                count = tokens if repeat else 8
                rates[phase, name].append(count / timed(phase, speed.random_ids(ours.engine, count)))
        limits = limits.or_higher(speed.Limits.measure(ours.engine))

    arithmetic = ", ".join(f"{rate / 1e9:.0f} Gop/s" for rate in limits.operations_per_second.values())
    print(f"{ours.engine.image.target}, {ours.engine.threads} threads:", end=" ")
    print(f"{limits.bytes_per_second / 1e9:.1f} GB/s, {arithmetic}")
    for (phase, name), (_, *runs) in rates.items():
        limit = TOKENS[phase] / sum(limits.least_seconds(ours.engine, phase, 0, TOKENS[phase]).values())
        our_rate = median(rates[phase, "tensorlift"][1:])
        note = f"{our_rate / limit:.0%} of {limit:.0f}" if name == "tensorlift" else f"{our_rate / median(runs):.1f}x"
        print(f"{phase:8}{name:24}{median(runs):8.1f} tokens/s  ({min(runs):.1f} to {max(runs):.1f})  {note}")


if __name__ == "__main__":
    main()
