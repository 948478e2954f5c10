"""Takes over transformers' causal language-model loss, through a model's `loss_function`."""

import inspect

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

from tensorlift.pytorch.findings import Finding, Report
from tensorlift.pytorch.notices import defined_at, leave_to_pytorch
from tensorlift.pytorch.ops.checks import unsupported
from tensorlift.pytorch.ops.loss import cross_entropy


def install(model: nn.Module, found: Report) -> None:
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and "labels" in inspect.signature(module.forward).parameters:
            default = LOSS_MAPPING.get(getattr(module, "loss_type", None), ForCausalLMLoss)
            if vars(module).get("_loss_function", default) is ForCausalLMLoss:
                module.loss_function = causal_lm_loss
                found.replaced[Finding(defined_at(ForCausalLMLoss), "cross_entropy")] += 1


def causal_lm_loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **others: object,
) -> Tensor:
    if reason := unsupported(logits):
        leave_to_pytorch("the loss", f"it is given {reason}")
        return ForCausalLMLoss(logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, **others)
    targets = F.pad(labels, (0, 1), value=ignore_index)[..., 1:] if shift_labels is None else shift_labels
    total = cross_entropy(logits.reshape(-1, vocab_size), targets.flatten(), ignore_index).sum()
    return total / ((targets != ignore_index).sum() if num_items_in_batch is None else num_items_in_batch)
