"""A whole LoRA training step in eager PyTorch, under Inductor, and with tensorlift.

python benchmarks/training.py MODEL ...

Inductor needs a C++ compiler, and minutes for its first step.
"""

import argparse
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import peft
import torch
from transformers import AutoModelForCausalLM

import tensorlift

WAYS: dict[str, Callable[[Any], Any]] = {
    "eager": lambda model: model,
    "inductor": torch.compile,
    "backend": lambda model: torch.compile(model, backend="tensorlift"),
    "optimize": tensorlift.optimize,
    "optimize+inductor": lambda model: torch.compile(tensorlift.optimize(model)),
}


def stepper(source: str, way: str, dtype: str, tokens: int) -> Callable[[], float]:
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(source, dtype=dtype)
    model = WAYS[way](peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules="all-linear")).train())
    optimiser = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], 1e-4)
    ids = torch.randint(base.config.vocab_size, (1, tokens))

    def step() -> float:
        started = time.perf_counter()
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        return time.perf_counter() - started

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("models", nargs="+")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=["eager", "inductor", "optimize"])
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    print("| Model | Way | First step, s | Later steps, s |\n|---|---|---|---|")
    for source in options.models:
        torch._dynamo.reset()
        steps = {way: stepper(source, way, options.dtype, options.tokens) for way in options.ways}
        first, *rounds = ({way: step() for way, step in steps.items()} for _ in range(1 + options.repeats))
        for way in steps:
            times = [one[way] for one in rounds]
            later = f"{median(times):.2f} ({min(times):.2f}–{max(times):.2f})"
            print(f"| {source} | {way} | {first[way]:.1f} | {later} |", flush=True)


if __name__ == "__main__":
    main()
