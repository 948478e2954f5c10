"""Cross entropy, without the float32 copies of the logits that PyTorch makes."""

from typing import Any

import torch
from torch import Tensor

from tensorlift.backends.cpu.ops import loss as kernels
from tensorlift.errors import BadValueError
from tensorlift.pytorch.ops.checks import expect, given
from tensorlift.pytorch.ops.launch import launch, threads_for, with_rows
from tensorlift.pytorch.ops.registry import Gradients, define, define_backward, differentiate


def cross_entropy(logits: Tensor, labels: Tensor, ignore_index: int = -100) -> Tensor:
    """The float32 loss of each row of logits [N, V] for its label [N]. It is zero where the label is ignored."""
    given(logits=logits, labels=labels)
    return _LOSS(logits, labels, ignore_index)[0]


def _new_outputs(logits: Tensor, labels: Tensor, ignore_index: int) -> tuple[Tensor, Tensor]:
    expect("logits", logits, "NV")
    rows = logits.shape[0]
    expect("labels", labels, [rows], logits, [torch.int64])
    return logits.new_empty(rows, dtype=torch.float32), logits.new_empty(rows, 2, dtype=torch.float32)


def _operands(logits: Tensor, labels: Tensor, ignore_index: int) -> tuple[Tensor, Tensor]:
    ignored = labels == ignore_index
    if len(outside := labels[~ignored & ((labels < 0) | (labels >= logits.shape[1]))]):
        raise BadValueError(f"`labels` holds {outside[0]}, which is none of the {logits.shape[1]} classes")
    return with_rows(logits), labels.masked_fill(ignored, -1)


def _fill_outputs(results: tuple[Tensor, Tensor], logits: Tensor, *others: Any) -> None:
    launch(kernels.cross_entropy, threads_for(logits.numel()), *results, *_operands(logits, *others))


def _new_gradients(dlosses: Tensor, moments: Tensor, logits: Tensor, *others: Any) -> Gradients:
    for name, x, like in zip(
        ("dlosses", "moments"), (dlosses, moments), _new_outputs(logits, *others[:2]), strict=True
    ):
        expect(name, x, like.shape, logits, [like.dtype])
    return [logits.new_empty(logits.shape)]


def _fill_gradients(gradients: Gradients, dlosses: Tensor, moments: Tensor, logits: Tensor, *others: Any) -> None:
    operands = dlosses, moments.contiguous(), *_operands(logits, *others)
    launch(kernels.cross_entropy_backward, threads_for(logits.numel()), *gradients, *operands)


def _save(ctx: Any, results: tuple[Tensor, Tensor], logits: Tensor, labels: Tensor, ignore_index: int) -> None:
    ctx.mark_non_differentiable(results[1])
    ctx.save_for_backward(results[1], logits, labels)
    ctx.ignore_index = ignore_index


_LOSS = define(
    "cross_entropy(Tensor logits, Tensor labels, int ignore_index) -> (Tensor, Tensor)", _new_outputs, _fill_outputs
)
_backward = define_backward(
    "cross_entropy_backward(Tensor dlosses, Tensor moments, Tensor logits, Tensor labels, int ignore_index,"
    " bool[1] wanted) -> Tensor[]",
    _new_gradients,
    _fill_gradients,
)
differentiate(_LOSS, _save, lambda ctx, dlosses, _: _backward(dlosses, *ctx.saved_tensors, ctx.ignore_index, [True]))
