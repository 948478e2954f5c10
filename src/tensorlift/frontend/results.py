"""Finds the logits among whatever a model returns."""

import dataclasses
from collections.abc import Mapping

import torch
from torch import Tensor

from tensorlift.frontend.locations import forward_line
from tensorlift.specs import Refusal, RefusedError


def logits_in(result: object, model: torch.nn.Module) -> Tensor:
    """What is named `logits`, or else the only part that can be them. No guess is made between two."""
    named = result.get("logits") if isinstance(result, Mapping) else getattr(result, "logits", result)
    if isinstance(named, Tensor):
        return named
    found = [x for x in _parts(result) if isinstance(x, Tensor) and x.is_floating_point() and x.dim() in (2, 3)]
    if len(candidates := list({id(x): x for x in found}.values())) > 1:
        vocabularies = {x.num_embeddings for x in model.modules() if isinstance(x, torch.nn.Embedding)}
        candidates = [x for x in candidates if isinstance(width := x.shape[-1], int) and width in vocabularies]
    if len(candidates) != 1:
        fault = f"{len(found)} tensors in it could be" if found else "nothing in it can be"
        reason = f"the result is of type {type(result).__name__}, and {fault} the logits."
        raise RefusedError([Refusal(reason, forward_line(model))])
    return candidates[0]


def _parts(result: object) -> list[object]:
    if isinstance(result, Mapping):
        return list(result.values())
    if dataclasses.is_dataclass(result):
        return [getattr(result, field.name) for field in dataclasses.fields(result)]
    return list(result) if isinstance(result, tuple | list) else []
