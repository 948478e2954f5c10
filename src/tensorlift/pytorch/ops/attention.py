"""Attention on the CPU, for training."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from tensorlift.backends.cpu.ops import attention as kernels
from tensorlift.backends.cpu.ops.attention_scores import AttentionOperands, AttentionShape
from tensorlift.errors import BadValueError
from tensorlift.pytorch.ops.checks import FLOATS, expect, given, number, required
from tensorlift.pytorch.ops.launch import launch, threads_for, with_rows
from tensorlift.pytorch.ops.registry import Gradients, Wanted, define, define_backward, differentiate

# Each thread holds a few blocks of tokens of this size. Models have 512 at the most.
MOST_HEAD_SIZE = 1024
# Only their gradients depend on the values and on the result.
_SCORES = {"query", "key"}


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """softmax(scale·query·keyᵀ + mask)·value, for query [B, H, T, D] and key and value [B, Hk, S, D] of one type.

    `mask` broadcasts to [B, H, T, S], and has no gradient. If it is boolean, it says which scores count. With
    `is_causal`, query t sees the keys up to t. `scale` defaults to 1/√D.
    """
    given(["mask"], query=query, key=key, value=value, mask=mask)
    if mask is not None and mask.requires_grad and torch.is_grad_enabled():
        raise BadValueError("`mask` requires a gradient, and attention has none for it")
    if mask is not None and mask.dtype == torch.bool:
        mask = mask.clone()  # PyTorch saves a copy too, so callers may change theirs, or make it in inference mode.
    y, _ = _attention(query, key, value, mask, is_causal, None if scale is None else number("scale", scale))
    return y


def broadcasts(mask: Tensor, query: Tensor, key: Tensor) -> bool:
    scores = *query.shape[:3], key.shape[2]
    return 1 <= mask.dim() <= 4 and all(x == 1 or x == y for x, y in zip(mask.shape[::-1], scores[::-1], strict=False))


def _check(query: Tensor, key: Tensor, value: Tensor | None, mask: Tensor | None) -> None:
    expect("query", query, "BHTD")
    batch, heads, _, size = query.shape
    if not 1 <= size <= MOST_HEAD_SIZE:
        raise BadValueError(f"`query` must have heads of 1 to {MOST_HEAD_SIZE} elements, not {size}")
    expect("key", key, (batch, "Hk", "S", size), query, [query.dtype])
    if not key.shape[1] or heads % key.shape[1]:
        raise BadValueError(f"`key` must have heads that divide the {heads} of the query, not {key.shape[1]}")
    expect("value", value, key.shape, query, [query.dtype])
    expect("mask", mask, None, query, [torch.bool, *FLOATS])
    if mask is not None and not broadcasts(mask, query, key):
        scores = [*query.shape[:3], key.shape[2]]
        raise BadValueError(f"`mask` must broadcast to the scores {scores}, and has shape {list(mask.shape)}")


def _launcher(
    moments: Tensor, query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None
) -> Callable[..., None]:
    """For the kernels that find the scores. It takes one of them, and that one's own arguments."""
    size, keys, (peaks, shares) = query.shape[3], key.shape[2], moments.contiguous()
    if mask is not None:
        mask = with_rows(mask.expand(*mask.shape[:-1], keys)).expand(*query.shape[:3], keys)
    shape = AttentionShape(size, is_causal)
    x = AttentionOperands(shape, query=with_rows(query), key=with_rows(key), mask=mask, peaks=peaks, shares=shares)
    threads, scale = threads_for(query.numel() * keys // 16), size**-0.5 if scale is None else scale
    return lambda emit, **own: launch(emit, threads, **own, scale=scale, x=x)


@define
def _attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None
) -> Iterator[tuple[Tensor, Tensor]]:
    _check(query, key, value, mask)
    # In the same memory order, as PyTorch's result is, so that the heads of a token are joined without a copy.
    y = torch.empty_like(query)
    y = y if y.stride(3) == 1 else query.new_empty(query.shape)
    yield y, (moments := query.new_empty(2, *query.shape[:3], dtype=torch.float32))
    _launcher(moments, query, key, mask, is_causal, scale)(kernels.attention, y=y, value=with_rows(value))


@define_backward("query", "key", "value", batchable=True)
def _attention_backward(
    dy: Tensor,
    y: Tensor | None,
    moments: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor | None,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    wanted: Wanted,
) -> Iterator[Gradients]:
    _check(query, key, value, mask)
    expect("dy", dy, query.shape, query, [query.dtype])
    expect("y", y, query.shape, query, [query.dtype])
    expect("moments", moments, (2, *query.shape[:3]), query, [torch.float32])
    through_scores = bool(wanted & _SCORES)
    required("y", y, through_scores)
    required("value", value, through_scores)
    # As PyTorch's are, for the projections that made them.
    by_token = {name: (query if name == "query" else key).transpose(1, 2) for name in wanted}
    yield (d := {name: x.new_empty(x.shape).transpose(1, 2) for name, x in by_token.items()})
    dy, value, means = with_rows(dy), with_rows(value), None
    if through_scores:
        means = moments.new_empty(moments.shape[1:])
        launch(kernels.attention_means, threads_for(dy.numel()), means=means, dy=dy, y=with_rows(y))
    run = _launcher(moments, query, key, mask, is_causal, scale)
    if "query" in wanted:
        run(kernels.attention_query_backward, dquery=d["query"], dy=dy, means=means, value=value)
    if wanted & {"key", "value"}:
        run(kernels.attention_key_backward, dkey=d.get("key"), dvalue=d.get("value"), dy=dy, means=means, value=value)


differentiate(
    _attention, _attention_backward, ["y", "moments"], only_for=dict(y=_SCORES, value=_SCORES), constant=["moments"]
)
