"""Time and peak memory of the gated delta rule, beside transformers' chunked form. Linux only.

python benchmarks/delta_rule.py
"""

import argparse
import multiprocessing
import re
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch
from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

from tensorlift import ops

HEADS, HEAD_SIZE = 16, 128
RULES = {"tensorlift": ops.gated_delta, "transformers": torch_chunk_gated_delta_rule}


def job(rule: str, tokens: int, backward: bool = True) -> Callable[[], None]:
    torch.manual_seed(0)
    q, k, v, dy = (torch.randn(1, tokens, HEADS, HEAD_SIZE) for _ in range(4))
    g, beta = -0.1 * torch.rand(1, tokens, HEADS), torch.rand(1, tokens, HEADS)
    inputs = [x.requires_grad_(backward) for x in (q, k, v, g, beta)]

    def run() -> None:
        y, _ = RULES[rule](*inputs, use_qk_l2norm_in_kernel=True)
        if backward:
            torch.autograd.grad(y, inputs, dy)

    return run


def milliseconds(run: Callable[[], None]) -> float:
    started = time.perf_counter()
    run()
    return 1e3 * (time.perf_counter() - started)


def peak_megabytes(rule: str, tokens: int) -> float:
    """Above the inputs. It needs a process that has no freed memory to reuse."""

    def status(name: str) -> float:
        return int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6

    job(rule, 8)()
    run = job(rule, tokens)
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    run()
    return status("VmHWM") - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--tokens", type=int, nargs="+", default=[1024, 10240])
    parser.add_argument("--repeats", type=int, default=7)
    options = parser.parse_args()
    print("| Tokens | Rule | Forward, ms | With backward, ms | Peak, MB |\n|---|---|---|---|---|")
    for tokens in options.tokens:
        jobs = {(rule, backward): job(rule, tokens, backward) for rule in RULES for backward in (False, True)}
        rounds = [{key: milliseconds(run) for key, run in jobs.items()} for _ in range(1 + options.repeats)][1:]
        for rule in RULES:
            with multiprocessing.get_context("spawn").Pool(1) as fresh:
                peak = fresh.apply(peak_megabytes, (rule, tokens))
            times = ([one[rule, backward] for one in rounds] for backward in (False, True))
            cells = " | ".join(f"{median(x):,.1f} ({min(x):,.1f}–{max(x):,.1f})" for x in times)
            print(f"| {tokens:,} | {rule} | {cells} | {peak:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
