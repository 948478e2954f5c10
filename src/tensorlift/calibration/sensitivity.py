"""Measures what each matrix's rounding errors do to the model's output.

To second order, a small change Δ of a layer's outputs adds ½·E[(g·Δ)²] to the KL divergence, where g is the gradient of
the log-probability of a token drawn from the model itself. So one backward pass measures every matrix.
Each token's change is taken as independent, which
underrates matrices whose errors add up over the tokens that attention mixes.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tensorlift import specs
from tensorlift.calibration.network import Matmul, Network, Values, as_tensor
from tensorlift.specs import Spec, Symbol

# A backward pass holds the weights and activations of so many matmuls, about a layer's.
_SEGMENT_MATMULS = 7
# Error feedback is judged on so many of a matrix's columns.
_SAMPLED_COLUMNS = 384
_DAMPING = 0.05


@dataclass
class Sensitivity:
    """Of one matmul or lookup, summed over the tokens."""

    # For each column: the divergence, if all of its errors had the variance of their own rows' weights.
    by_column: Tensor
    # The weights' mean square in each column, relative to that of all.
    column_sizes: Tensor
    # The share of the errors that is left after error feedback, summed over `batches`.
    left: float = 0.0
    batches: int = 0

    def effect(self, group: int) -> float:
        """The divergence for errors as large as the weights, given the best factors, and a step for each group."""
        sums = [part.sum() for part in (self.by_column * self.column_sizes).double().sqrt().split(group)]
        return float(torch.stack(sums).square().sum()) / min(group, len(self.by_column)) * self.left / self.batches


@torch.no_grad()
def measure(
    network: Network, texts: list[np.ndarray], wanted: set[int], scratch: Path, advance: Callable[[], None]
) -> dict[int, Sensitivity]:
    """Of the specs at the `wanted` positions, from batches of ids. `advance` is called for each spec and batch."""
    found: dict[int, Sensitivity] = {}
    segments, random = list(_segments(network.specs)), torch.Generator().manual_seed(0)
    for ids in texts:
        tokens, values = ids.shape[1], network.inputs(ids)
        # What crosses from one segment to the next waits on disk, and the rest is computed again.
        for number, segment in enumerate(segments):
            np.savez(scratch / f"{number}.npz", allow_pickle=False, **{x.name: y.numpy() for x, y in values.items()})
            for position in segment if number + 1 < len(segments) else ():
                network.run(position, [values], tokens)
                network.forget(position, [values])
        gradients: Values | None = None
        for number, segment in reversed(list(enumerate(segments))):
            with np.load(scratch / f"{number}.npz") as saved:
                entering = {Symbol(name): torch.from_numpy(x).requires_grad_() for name, x in saved.items()}
            values, measured = dict(entering), [position for position in segment if position in wanted]
            for position in segment:
                _run_recording(network, position, values, tokens, position in wanted)
            if gradients is None:
                gradients = {x: _drawn_gradient(values[x].detach(), random) for x in network.program.outputs[:1]}
            results = [network.specs[position].output for position in measured]
            gradients = _backward(values, gradients, [*entering, *results])
            for position, y in zip(measured, results, strict=True):
                dy = gradients.pop(y) if y in gradients else torch.zeros_like(values[y])
                _record(found, position, network, values, dy)
                advance()
    return found


def _segments(all_specs: Mapping[int, Spec]) -> Iterator[list[int]]:
    segment: list[int] = []
    matmuls = 0
    for position, spec in all_specs.items():
        if isinstance(spec, Matmul) and (matmuls := matmuls + 1) > _SEGMENT_MATMULS:
            yield segment
            segment, matmuls = [], 1
        segment.append(position)
    yield segment


@torch.enable_grad()
def _run_recording(network: Network, position: int, values: Values, tokens: int, is_wanted: bool) -> None:
    network.run(position, [values], tokens)
    if (y := values[network.specs[position].output]).requires_grad or is_wanted:
        # A root of 0, or the unused side of a `where`, has no finite gradient, which would spoil all earlier ones.
        y.requires_grad_().register_hook(lambda dy: None if dy is None else dy.nan_to_num(0, 0, 0))


def _drawn_gradient(logits: Tensor, random: torch.Generator) -> Tensor:
    """It has the covariance of a drawn token's gradient, diag(p) − p·pᵀ, but varies far less."""
    p = logits.softmax(-1)
    noise = torch.randint(2, p.shape, generator=random, dtype=torch.int8).mul_(2).sub_(1) * p.sqrt()
    return noise.addcmul_(p, noise.sum(-1, keepdim=True), value=-1)


def _backward(values: Values, given: Values, wanted: list[Symbol]) -> Values:
    """It leaves out the gradients that are zero."""
    outputs = [x for x in given if values[x].requires_grad]
    if not outputs:
        return {}
    found = torch.autograd.grad(
        [values[x] for x in outputs], [values[x] for x in wanted], [given[x] for x in outputs], allow_unused=True
    )
    return {x: gradient for x, gradient in zip(wanted, found, strict=True) if gradient is not None}


def _record(found: dict[int, Sensitivity], position: int, network: Network, values: Values, dy: Tensor) -> None:
    spec = network.specs[position]
    assert isinstance(spec, Matmul | specs.EmbeddingSpec)
    stored = network.statics.stored(spec.table if isinstance(spec, specs.EmbeddingSpec) else spec.weight)
    row_sizes, column_sizes = mean_squares(as_tensor(stored))
    squares = dy.reshape(-1, dy.shape[-1]).square()
    if not isinstance(spec, specs.LinearSpec):
        row_sizes = row_sizes[values[spec.ids].detach().flatten().long()]
    if isinstance(spec, specs.EmbeddingSpec):
        by_column, left = row_sizes @ squares, 1.0
    else:
        x = values[spec.x].detach().reshape(len(squares), -1)
        by_column, left = (squares * row_sizes).sum(-1) @ x.square(), _left_by_feedback(x)
    relative = column_sizes / column_sizes.mean().clamp(min=torch.finfo().tiny)
    own = found.setdefault(position, Sensitivity(torch.zeros(len(by_column)), relative))
    own.by_column += by_column / 2
    own.left, own.batches = own.left + left, own.batches + 1


def mean_squares(weights: Tensor) -> tuple[Tensor, Tensor]:
    """Of each row, and of each column. Only a piece is widened at a time."""
    rows, columns = [], torch.zeros(weights.shape[-1])
    for piece in weights.reshape(-1, weights.shape[-1]).split(256):
        squares = piece.float().square()
        rows.append(squares.mean(-1))
        columns += squares.sum(0)
    return torch.cat(rows).reshape(weights.shape[:-1]), columns / weights[..., 0].numel()


def _left_by_feedback(x: Tensor) -> float:
    """The mean share of a column's variance that the columns after it do not predict."""
    sample = torch.nn.functional.normalize(x, dim=1)[:, :: math.ceil(x.shape[1] / _SAMPLED_COLUMNS)]
    sample = torch.nn.functional.normalize(sample, dim=0).double()
    correlations = (sample.T @ sample).fill_diagonal_(1 + _DAMPING)
    return float(torch.linalg.cholesky_ex(correlations).L.diagonal().square().mean())
