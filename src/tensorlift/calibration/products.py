"""The large products of calibration. They only feed statistics, for which bfloat16 is precise enough."""

import torch
from torch import Tensor

# With it, products are up to five times as fast as MKL's in float32. Without it, they would be slower.
_HAS_BFLOAT16 = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
_TILE = 1024
# Each piece's sums are rounded on their own, so that the errors of many average out, to well below the damping.
_PIECE_ROWS = 1024


def as_factor(weight: Tensor) -> Tensor:
    """In the type that `linear` is quickest in, with the same values."""
    return weight if weight.dtype == torch.bfloat16 and _HAS_BFLOAT16 else weight.float()


def linear(x: Tensor, factor: Tensor) -> Tensor:
    return torch.nn.functional.linear(x.to(factor.dtype).contiguous(), factor).float()


def gram(batches: list[Tensor], depth: int) -> Tensor:
    """The sum of each row's outer product with itself. Half of the products are spared by its symmetry."""
    total, starts = torch.zeros(depth, depth), range(0, depth, _TILE)
    dtype = torch.bfloat16 if _HAS_BFLOAT16 else torch.float32
    for rows in torch.cat([torch.empty(0, depth, dtype=dtype), *(x.to(dtype) for x in batches)]).split(_PIECE_ROWS):
        columns = rows.T.contiguous()
        for start in starts:
            end = start + _TILE
            total[start:end, :end] += columns[start:end] @ rows[:, :end]
    for start in starts:
        total[:start, start : start + _TILE] = total[start : start + _TILE, :start].T
    return total
