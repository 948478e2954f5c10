"""Rounds a stack so that its products with its own inputs change least: GPTQ in the rotated basis."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from tensorlift.arithmetic import round_up
from tensorlift.backends.cpu.kernels.feedback import FeedbackKernel
from tensorlift.backends.cpu.standalone import Standalone
from tensorlift.backends.cpu.targets import Target
from tensorlift.calibration.network import as_tensor
from tensorlift.calibration.products import gram
from tensorlift.calibration.sensitivity import mean_squares
from tensorlift.checkpoint.coded import Coded, rotation, scale_dtype
from tensorlift.errors import TensorliftError
from tensorlift.plan.statics import float_type
from tensorlift.weights.quantised import SIGNS, QuantisedPanels
from tensorlift.weights.rotated import rotated_format

# Columns count as alike until about so many rows have shown otherwise.
_PRIOR_ROWS = 32
# Correlations are trusted less the fewer rows there are for each column.
_LEAST_DAMPING, _DAMPING_PER_COLUMN = 0.01, 1.5
# It stands for the rounding of the inputs to 8 bits, and keeps float32 enough for Cholesky.
_INPUT_NOISE = 1e-3
_LEAST_FACTOR = 2.0**-10
_PIECE_ROWS, _MOST_LANES = 2048, 16


class Inputs(NamedTuple):
    """What a stack has met."""

    batches: list[tuple[Tensor, Tensor | None]]  # rows [n, depth], and which expert each went to
    # What an error in each column costs beside the products, as a share of what it costs in them.
    # That is how a tied head stays a good embedding. Without any rows, it is the whole cost.
    other_costs: Tensor | None = None

    def of(self, expert: int) -> list[Tensor]:
        return [rows if ids is None else rows[ids == expert] for rows, ids in self.batches]


class Rounder:
    def __init__(self, target: Target, threads: int) -> None:
        self._compiled = cache(lambda kernel: Standalone(target, threads, kernel.emit))

    def __call__(self, cubes: Sequence[np.ndarray], inputs: Inputs, panels: QuantisedPanels) -> list[Coded]:
        """The cubes are [experts, outputs, depth]."""
        (experts, outputs, depth), weights = cubes[0].shape, list(map(as_tensor, cubes))
        variances = [_variances(inputs.of(expert), inputs.other_costs, depth) for expert in range(experts)]
        column_sizes = torch.stack([mean_squares(cube)[1] for cube in weights]).sum(0)
        factors = _factors(column_sizes, variances, panels)
        coded = [_empty(cube, panels, factors.numpy()) for cube in cubes]
        turn = torch.from_numpy(rotation(panels.group_depth))
        for expert in range(experts):
            covariance = _covariance(inputs.of(expert), variances[expert])
            feedback = _Feedback.of(_rotated_covariance(covariance, factors, turn), panels.group_depth)
            del covariance
            for cube, target in zip(weights, coded, strict=True):
                for start in range(0, outputs, _PIECE_ROWS):
                    rows = cube[expert, start : start + _PIECE_ROWS].float()
                    piece = pad(rows, (0, len(factors) - depth, 0, round_up(len(rows), _MOST_LANES) - len(rows)))
                    by_group = (piece / (panels.group_depth * factors)).T.reshape(panels.groups, len(turn), -1)
                    self._round(turn @ by_group[feedback.order], feedback, panels, target, expert, start)
        return coded

    def _round(
        self, weights: Tensor, feedback: "_Feedback", panels: QuantisedPanels, coded: Coded, expert: int, start: int
    ) -> None:
        """The rotated weights [groups, columns, rows] are in the order of rounding, and become the errors."""
        kernel = self._compiled(FeedbackKernel(panels._replace(depth=0, width=0)))
        (_, size, rows), errors = weights.shape, weights.flatten(0, 1)
        codes, multipliers = np.empty((size, rows), np.uint8), np.empty((panels.blocks, rows), np.float32)
        scales, kept = np.empty(rows, np.float32), min(rows, coded.codes.shape[1] - start)
        for turn, group in enumerate(feedback.order.tolist()):
            earlier, own = slice(turn * size), slice(turn * size, (turn + 1) * size)
            kernel(
                codes=codes,
                scales=scales,
                multipliers=multipliers,
                weights=weights[turn].numpy(),
                targets=weights[turn].addmm(feedback.shares[own, earlier], errors[earlier]).numpy(),
                feedback=feedback.shares[own, own].contiguous().numpy(),
                costs=feedback.costs[own].numpy(),
                rows=rows,
            )
            place = expert, slice(start, start + kept)
            coded.codes[(*place, slice(group * size, (group + 1) * size))] = codes.T[:kept]
            coded.scales[(*place, group)] = scales[:kept]
            if coded.multipliers is not None:
                blocks = slice(group * panels.blocks, (group + 1) * panels.blocks)
                coded.multipliers[(*place, blocks)] = multipliers.T[:kept]


class _Feedback(NamedTuple):
    """A covariance as M·D·Mᵀ, with its groups in the order of rounding."""

    order: Tensor
    shares: Tensor  # Mᵀ: how much of each earlier column's error a column takes on
    costs: Tensor  # D

    @staticmethod
    def of(covariance: Tensor, group: int) -> "_Feedback":
        """The group with the least inputs goes last, since nothing can make up for its errors."""
        order = covariance.diagonal().reshape(-1, group).sum(1).argsort(descending=True, stable=True)
        backwards = (order[:, None] * group + torch.arange(group)).flatten().flip(0)
        lower = torch.linalg.cholesky(covariance[backwards][:, backwards])
        roots = lower.diagonal().clone()
        return _Feedback(order, lower.div_(roots).T.flip(0, 1).contiguous(), (roots / roots.max()).square().flip(0))


class _Variances(NamedTuple):
    """The diagonal of a covariance, in two parts."""

    seen: Tensor  # the sum of the rows' squares
    assumed: Tensor
    rows: int

    @property
    def relative(self) -> Tensor:
        total = self.seen + self.assumed
        return total / total.median()


def _variances(batches: list[Tensor], other_costs: Tensor | None, depth: int) -> _Variances:
    count, seen = sum(map(len, batches)), sum((rows.square().sum(0) for rows in batches), torch.zeros(depth))
    others = torch.zeros(depth) if other_costs is None else other_costs * (seen.sum() if seen.any() else 1)
    if not (total := seen + others).isfinite().all():
        raise TensorliftError("the model's activations are not finite, so it cannot be calibrated")
    # The mean would be that of a few outliers.
    typical = float(total.median() + 1e-6 * total.mean()) or 1.0
    return _Variances(seen, others + typical * _PRIOR_ROWS / max(count, 1), count)


def _factors(column_sizes: Tensor, variances: list[_Variances], panels: QuantisedPanels) -> Tensor:
    """They balance each column's weights against its inputs. A rare expert has as much say as a busy one.

    An even balance suits the rounding of the inputs. Error feedback already spares the columns with large inputs, so
    4-bit codes, whose own error is far larger, do better with weights that are more alike.
    """
    lean = 3 / 4 if panels.bits == 4 else 1 / 2
    inputs = torch.stack([x.relative.sqrt() for x in variances]).mean(0)
    roots = column_sizes.sqrt() ** lean / inputs ** (1 - lean)
    roots = pad(roots / (float(roots.max()) or 1), (0, panels.groups * panels.group_depth - len(roots)))
    return roots.clamp(min=_LEAST_FACTOR) * torch.from_numpy(np.resize(SIGNS, len(roots))).float()


def _covariance(batches: list[Tensor], variances: _Variances) -> Tensor:
    """Shrunk towards its diagonal."""
    depth = len(variances.seen)
    total = gram(batches, depth)
    damping = _LEAST_DAMPING + _DAMPING_PER_COLUMN * depth / max(variances.rows, 1)
    total.diagonal().add_(variances.assumed).mul_(1 + damping)
    return total.div_(total.diagonal().max())


def _rotated_covariance(covariance: Tensor, factors: Tensor, turn: Tensor) -> Tensor:
    """Of the rows as the codes meet them."""
    size, group = len(factors), len(turn)
    balanced = pad(covariance, (0, size - len(covariance)) * 2).mul_(factors).mul_(factors[:, None])
    rotated = (turn @ (balanced.view(-1, group) @ turn).view(-1, group, size)).view(size, size)
    rotated.diagonal().mul_(1 + _INPUT_NOISE)
    return rotated


def _empty(cube: np.ndarray, panels: QuantisedPanels, factors: np.ndarray) -> Coded:
    rows, form = cube.shape[:2], rotated_format(panels.bits, panels.blocks)._replace(dtype=float_type(cube))
    return Coded(
        form,
        panels.depth,
        codes=np.empty((*rows, len(factors)), np.uint8),
        scales=np.empty((*rows, panels.groups), scale_dtype("bfloat16")),
        multipliers=np.empty((*rows, panels.groups * panels.blocks), np.int8) if panels.has_multipliers else None,
        factors=factors,
    )
