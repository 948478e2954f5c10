"""Forward and backward passes through experts, beside transformers with PEFT. Linux only.

python benchmarks/experts.py MODEL
"""

import argparse
import multiprocessing
import resource
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from statistics import median

import peft
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import tensorlift
from tensorlift import MoeReceivedSelection, ops

TOKENS = 512
CASES = {"LoRA": ["gate_up_proj", "down_proj"], "All cubes": ["gate_up_proj", "down_proj"], "Only down": ["down_proj"]}
SIDES = ("transformers", "tensorlift")


def seconds(run: Callable[[], object]) -> float:
    started = time.perf_counter()
    run()
    return time.perf_counter() - started


def spread(values: list[float]) -> str:
    return f"{median(values):.1f} ({min(values):.1f}–{max(values):.1f})"


def selections(source: str, repeats: int) -> None:
    """One layer of the model's size."""
    config = AutoConfig.from_pretrained(source)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    count, hidden, inner = next(x.shape for name, x in model.named_parameters() if name.endswith("experts.down_proj"))
    rows = TOKENS * config.num_experts_per_tok
    x, dy = torch.randn(2, rows, hidden, dtype=torch.bfloat16)
    gate, up = torch.randn(2, count, inner, hidden, dtype=torch.bfloat16) / hidden**0.5
    operands = x, torch.randint(count, (rows,)), gate, up, gate.mT.contiguous()

    def both_passes(selection: MoeReceivedSelection) -> None:
        ops.received_experts_backward(ops.received_experts_forward(*operands, selection)[1], dy)

    chosen = {"input": MoeReceivedSelection(input=True), "all four": MoeReceivedSelection(True, True, True, True)}
    rounds = [{name: seconds(partial(both_passes, x)) for name, x in chosen.items()} for _ in range(1 + repeats)][1:]
    print("| Selection | Forward and backward, ms |\n|---|---|")
    for name in chosen:
        print(f"| {name} | {spread([1e3 * one[name] for one in rounds])} |", flush=True)


@cache
def prepared(source: str, case: str, side: str) -> torch.nn.Module:
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    if case == "LoRA":
        model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=[], target_parameters=CASES[case]))
    else:
        for name, weight in model.named_parameters():
            weight.requires_grad_(name.rpartition(".")[2] in CASES[case])
    return (tensorlift.optimize(model) if side == "tensorlift" else model).train()


def step(source: str, case: str, side: str) -> tuple[float, float]:
    """Tokens per second, and this process's peak in GB."""
    model = prepared(source, case, side)
    model.zero_grad()
    ids = torch.randint(model.config.vocab_size, (1, TOKENS), generator=torch.Generator().manual_seed(0))
    speed = TOKENS / seconds(lambda: model(input_ids=ids, labels=ids, use_cache=False).loss.backward())
    return speed, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    parser.add_argument("--cases", nargs="*", choices=CASES, default=list(CASES))
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    selections(options.model, 5 * options.repeats)
    print("\n| Trained | Engine | Tokens/s | Peak, GB |\n|---|---|---|---|")
    for case in options.cases:
        with ExitStack() as stack:
            workers = {side: stack.enter_context(multiprocessing.get_context("spawn").Pool(1)) for side in SIDES}
            _, *rounds = (
                {side: worker.apply(step, (options.model, case, side)) for side, worker in workers.items()}
                for _ in range(1 + options.repeats)
            )
        for side in SIDES:
            print(
                f"| {case} | {side} | {spread([x[side][0] for x in rounds])} | {rounds[-1][side][1]:.1f} |", flush=True
            )


if __name__ == "__main__":
    main()
