"""Attention that export cannot follow: a cache in an attribute, distances from einx, and FlexAttention.

The last is traced as the plain attention that it stands for, with its mods applied to all pairs of tokens.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch.nn.attention import flex_attention as flex

from tensorlift.frontend.holding import einx
from tensorlift.frontend.holding.caches import PlainCaches
from tensorlift.frontend.locations import Op, current_line
from tensorlift.specs import Refusal, RefusedError


class _BlockMask(NamedTuple):
    """The blocks only say where the mod need not be asked."""

    mask_mod: Callable[..., Tensor]


@contextmanager
def held(function: Op) -> Iterator[None]:
    with (
        _redirected(flex.flex_attention, _attention),
        _redirected(flex.create_block_mask, _block_mask),
        PlainCaches(),
        einx.broadcasting(),
    ):
        yield


@contextmanager
def _redirected(function: Any, to: Op) -> Iterator[None]:
    """The function itself changes, so it does not matter how the code imported, stored or compiled it."""

    def forward(*args: object, _to: Op = to, **kwargs: object) -> object:
        return _to(*args, **kwargs)

    own = function.__code__, function.__kwdefaults__
    function.__code__, function.__kwdefaults__ = forward.__code__, forward.__kwdefaults__
    try:
        yield
    finally:
        function.__code__, function.__kwdefaults__ = own


def _block_mask(mask_mod: Callable[..., Tensor], *sizes: object, **options: object) -> _BlockMask:
    return _BlockMask(mask_mod)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor] | None = None,
    block_mask: object = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: object = None,
    *,
    return_aux: flex.AuxRequest | None = None,
) -> object:
    if not isinstance(block_mask, _BlockMask | None):
        reason = "this block mask was made beforehand, for one length. Call create_block_mask in forward."
        raise RefusedError([Refusal(reason, current_line())])
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    indices = [torch.arange(size) for size in scores.shape]
    with TransformGetItemToIndex():
        if score_mod:
            scores = _for_each_score(score_mod, takes_scores=True)(scores, *indices)
        if block_mask:
            scores = torch.where(_for_each_score(block_mask.mask_mod, takes_scores=False)(*indices), scores, -torch.inf)
    y = scores.softmax(-1) @ value
    if return_aux:
        lse, highest = return_aux.lse, return_aux.max_scores
        return y, flex.AuxOutput(scores.logsumexp(-1) if lse else None, scores.amax(-1) if highest else None)
    return (y, scores.logsumexp(-1)) if return_lse else y


def _for_each_score(mod: Callable[..., Tensor], takes_scores: bool) -> Callable[..., Tensor]:
    """A mod is written for one score, and its batch, head, query and key."""
    for axis in reversed(range(4)):
        own = [0 if other == axis else None for other in range(4)]
        mod = torch.vmap(mod, in_dims=(0, *own) if takes_scores else tuple(own))
    return mod
