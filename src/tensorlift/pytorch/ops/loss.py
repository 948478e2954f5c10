"""Cross entropy, without the float32 copies of the logits that PyTorch makes."""

from collections.abc import Iterator

import torch
from torch import Tensor

from tensorlift.backends.cpu.ops import loss as kernels
from tensorlift.errors import BadValueError
from tensorlift.pytorch.ops.checks import expect, given
from tensorlift.pytorch.ops.launch import launch, threads_for, with_rows
from tensorlift.pytorch.ops.registry import Gradients, Wanted, define, define_backward, differentiate


def cross_entropy(logits: Tensor, labels: Tensor, ignore_index: int = -100) -> Tensor:
    """The float32 loss of each row of logits [N, V] for its label [N]. It is zero where the label is ignored."""
    given(logits=logits, labels=labels)
    losses, _ = _cross_entropy(logits, labels, ignore_index)
    return losses


def _check(logits: Tensor, labels: Tensor) -> None:
    expect("logits", logits, "NV")
    expect("labels", labels, logits.shape[:1], logits, [torch.int64])


def _operands(logits: Tensor, labels: Tensor, ignore_index: int) -> dict[str, Tensor]:
    ignored = labels == ignore_index
    if len(outside := labels[~ignored & ((labels < 0) | (labels >= logits.shape[1]))]):
        raise BadValueError(f"`labels` holds {outside[0]}, which is none of the {logits.shape[1]} classes")
    return dict(logits=with_rows(logits), labels=labels.masked_fill(ignored, -1))


@define
def _cross_entropy(logits: Tensor, labels: Tensor, ignore_index: int) -> Iterator[tuple[Tensor, Tensor]]:
    _check(logits, labels)
    losses = logits.new_empty(labels.shape, dtype=torch.float32)
    yield losses, (moments := losses.new_empty(*labels.shape, 2))
    operands = _operands(logits, labels, ignore_index)
    launch(kernels.cross_entropy, threads_for(logits.numel()), losses=losses, moments=moments, **operands)


@define_backward("logits")
def _cross_entropy_backward(
    dlosses: Tensor, moments: Tensor, logits: Tensor, labels: Tensor, ignore_index: int, wanted: Wanted
) -> Iterator[Gradients]:
    _check(logits, labels)
    expect("dlosses", dlosses, labels.shape, logits, [torch.float32])
    expect("moments", moments, (*labels.shape, 2), logits, [torch.float32])
    yield dict(logits=(dx := logits.new_empty(logits.shape)))
    operands = dict(dlosses=dlosses, moments=moments.contiguous(), **_operands(logits, labels, ignore_index))
    launch(kernels.cross_entropy_backward, threads_for(logits.numel()), dx=dx, **operands)


differentiate(_cross_entropy, _cross_entropy_backward, ["losses", "moments"], constant=["moments"])
