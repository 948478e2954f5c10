"""The loss of a pass, a few rows of logits at a time."""

from unittest import mock

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from tensorlift.errors import BadValueError, TensorliftError
from tensorlift.pytorch.ops.loss import cross_entropy
from tensorlift.training.batches import IGNORED, Pass

# Enough to hide the reading of the head's weights.
LOGIT_ROWS = 256


def summed_loss(model: PreTrainedModel, batch: Pass) -> float:
    """With gradients enabled, this runs the backward pass too. Dividing later keeps 16-bit gradients in range."""
    output = decoded(model, batch.ids, batch.positions)
    hidden = output.last_hidden_state[0]
    total, dhidden = 0.0, torch.zeros_like(hidden)
    learnt = (batch.targets != IGNORED).nonzero()[:, 0]
    for rows in learnt.split(LOGIT_ROWS) if len(learnt) else ():
        some = hidden.detach()[rows].requires_grad_(hidden.requires_grad)
        loss = cross_entropy(_logits(model, type(output), some), batch.targets[rows]).sum()
        if loss.requires_grad:
            loss.backward()
        if some.grad is not None:
            dhidden[rows] = some.grad
        total += loss.item()
    if hidden.requires_grad:
        hidden.backward(dhidden)
    return total


def decoded(model: PreTrainedModel, ids: Tensor, positions: Tensor) -> ModelOutput:
    return model.get_decoder()(input_ids=ids[None], position_ids=positions[None], use_cache=False)


def _logits(model: PreTrainedModel, output_type: type, hidden: Tensor) -> Tensor:
    """The model's own code scales or caps its logits, so it runs here with its layers taken out."""
    output = output_type(last_hidden_state=hidden[None])
    with mock.patch.object(model.get_decoder(), "forward", lambda *args, **kwargs: output):
        return model(input_ids=hidden.new_zeros(1, len(hidden), dtype=torch.int64), use_cache=False).logits[0]


@torch.no_grad()
def check_model(model: PreTrainedModel, packing: bool) -> None:
    """What the loss assumes of a model's code. Every rank reaches the same verdict."""
    positions = torch.arange(12, device=model.get_input_embeddings().weight.device)
    ids = positions + 3
    output = decoded(model, ids, positions)
    whole = model(input_ids=ids[None], use_cache=False).logits[0]
    hidden, rounding = getattr(output, "last_hidden_state", None), max(1e-4, torch.finfo(whole.dtype).eps)
    if hidden is None or _differ(_logits(model, type(output), hidden[0]), whole, rounding):
        raise TensorliftError("this model's logits do not follow from its last hidden state alone")
    first, second = (
        decoded(model, torch.cat([start, ids]), torch.cat([positions[:3], positions])).last_hidden_state[0, 3:]
        for start in (ids[:3], ids[-3:])
    )
    # Equal shapes round alike, and a leak can be smaller than a 16-bit rounding.
    if packing and _differ(first, second, 1e-5):
        raise BadValueError("this model lets packed examples see each other; give --no-packing")


def _differ(x: Tensor, y: Tensor, tolerance: float) -> bool:
    return bool((x.float() - y.float()).norm() > tolerance * y.float().norm())
