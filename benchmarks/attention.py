"""Attention's forward and backward passes, beside PyTorch's fused kernel.

python benchmarks/attention.py
"""

import argparse
from collections.abc import Callable
from functools import partial
from statistics import median

import torch
import torch.nn.functional as F
from delta_rule import milliseconds

from tensorlift.pytorch.ops.attention import attention

# Batch, heads, key heads, tokens and head size. The first two are the dense and the hybrid model's.
SHAPES = [(1, 9, 3, 512, 64), (1, 8, 2, 512, 256), (1, 4, 1, 4096, 128), (16, 8, 8, 64, 64)]


def in_float32(*tensors: torch.Tensor, is_causal: bool) -> torch.Tensor:
    y = F.scaled_dot_product_attention(*(x.float() for x in tensors), is_causal=is_causal, enable_gqa=True)
    return y.to(tensors[0].dtype)


SIDES: dict[str, Callable[..., torch.Tensor]] = {
    "tensorlift": attention,
    "PyTorch": partial(F.scaled_dot_product_attention, enable_gqa=True),
    "PyTorch in float32": in_float32,
}


def job(side: str, dtype: torch.dtype, batch: int, heads: int, key_heads: int, tokens: int, size: int) -> Callable:
    torch.manual_seed(0)
    counts = heads, heads, key_heads, key_heads
    dy, *inputs = (torch.randn(batch, tokens, n, size, dtype=dtype).transpose(1, 2).requires_grad_() for n in counts)
    return lambda: torch.autograd.grad(SIDES[side](*inputs, is_causal=True), inputs, dy)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16", "float32"])
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES))
    parser.add_argument("--repeats", type=int, default=9)
    options = parser.parse_args()
    columns = ["Type", "Shape", *(f"{side}, ms" for side in options.sides)]
    print(f"| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
    for dtype in options.dtypes:
        for shape in SHAPES:
            jobs = [job(side, getattr(torch, dtype), *shape) for side in options.sides]
            rounds = [[milliseconds(run) for run in jobs] for _ in range(1 + options.repeats)][1:]
            cells = " | ".join(f"{median(x):,.1f} ({min(x):,.1f}–{max(x):,.1f})" for x in zip(*rounds, strict=True))
            print(f"| {dtype} | {shape} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
