"""Choosing tokens where the logits are. The rules are those of docs/decoding.md."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tensorlift.backends.gpu.device import room_for

_NAN, _INFINITE = -1, -2
# Weights are summed as integers, since a GPU's running sums of floats differ from run to run.
_UNIT = 2.0**38
_FLOAT32 = torch.finfo(torch.float32)


def draw_rows(
    logits: Tensor, sampling: Any, earlier: Sequence[int], drafts: Sequence[int], uniforms: list[float]
) -> Tensor:
    """A token for each row of logits [1 + drafts, vocab], as if the drafts before it stood, or −1 or −2."""
    with room_for("sampling"):
        if (sampling.frequency_penalty, sampling.presence_penalty, sampling.repetition_penalty) != (0, 0, 1):
            logits = _penalised(logits, sampling, earlier, drafts)
        peak, tokens = logits.max(1)
        if sampling.temperature:
            tokens = _drawn(logits, sampling, _sent(uniforms, torch.float64, logits))
        return torch.where(peak.isfinite(), tokens, torch.where(peak.isnan(), _NAN, _INFINITE))


def _sent(values: Sequence[float], dtype: torch.dtype, beside: Tensor) -> Tensor:
    host = torch.tensor(values, dtype=dtype, pin_memory=beside.is_cuda)
    return host.to(beside.device, non_blocking=True)


def _penalised(logits: Tensor, sampling: Any, earlier: Sequence[int], drafts: Sequence[int]) -> Tensor:
    vocabulary = logits.shape[1]
    first_seen = [*earlier, *(row * vocabulary + x for row, x in enumerate(drafts, 1) if x < vocabulary)]
    places = _sent(first_seen, torch.int64, logits)
    counts = logits.new_zeros(logits.numel()).index_add_(0, places, logits.new_ones(len(places)))
    counts = counts.view(logits.shape).cumsum(0)
    seen = logits - sampling.frequency_penalty * counts - sampling.presence_penalty
    seen = torch.where(seen < 0, seen * sampling.repetition_penalty, seen / sampling.repetition_penalty)
    return torch.where(counts > 0, seen, logits)


def _drawn(logits: Tensor, sampling: Any, uniforms: Tensor) -> Tensor:
    ordered, ids = logits.sort(dim=1, descending=True, stable=True)
    scale = min(max(1 / sampling.temperature, _FLOAT32.tiny), _FLOAT32.max)
    shares = ((ordered - ordered[:, :1]) * scale).exp().nan_to_num(0)
    weights = (shares * _UNIT).long()
    if 0 < sampling.top_k < logits.shape[1]:
        weights *= ordered >= ordered[:, sampling.top_k - 1, None]
    if sampling.top_p < 1:
        reached = weights.cumsum(1).double()
        weights[:, 1:] *= reached[:, :-1] < sampling.top_p * reached[:, -1:]
    reached = (weights * (shares >= sampling.min_p)).cumsum(1)
    places = torch.searchsorted(reached, (uniforms[:, None] * reached[:, -1:]).long(), right=True)
    return ids.gather(1, places.clamp(max=logits.shape[1] - 1))[:, 0]
