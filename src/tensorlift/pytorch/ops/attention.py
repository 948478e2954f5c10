"""Attention on the CPU, for training."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tensorlift.backends.cpu.ops import attention as kernels
from tensorlift.errors import BadValueError
from tensorlift.pytorch.ops.checks import FLOATS, expect, given, number, required
from tensorlift.pytorch.ops.devices import uses_gpu
from tensorlift.pytorch.ops.launch import launch, threads_for, with_rows
from tensorlift.pytorch.ops.registry import Gradients, define, define_backward, differentiate

# Each thread holds a few blocks of tokens of this size. Models have 512 at the most.
MOST_HEAD_SIZE = 1024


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
    return _ATTENTION(query, key, value, mask, is_causal, None if scale is None else number("scale", scale))[0]


def broadcasts(mask: Tensor, query: Tensor, key: Tensor) -> bool:
    scores = *query.shape[:3], key.shape[2]
    return 1 <= mask.dim() <= 4 and all(x == 1 or x == y for x, y in zip(mask.shape[::-1], scores[::-1], strict=False))


class _Operands(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor | None
    mask: Tensor | None
    is_causal: bool
    scale: float | None

    def check(self) -> None:
        query, key, value, mask, *_ = self
        expect("query", query, "BHTD")
        if uses_gpu(query):
            raise BadValueError("`query` must be on the CPU: on a GPU, attention is PyTorch's")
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

    def run(self, moments: Tensor, *calls: tuple[Any, ...]) -> None:
        """Each call is a kernel, and the arguments that it takes before those that all share."""
        query, key, value, mask, is_causal, scale = self
        size, keys = query.shape[3], key.shape[2]
        if mask is not None:
            mask = with_rows(mask.expand(*mask.shape[:-1], keys)).expand(*query.shape[:3], keys)
        shared = size**-0.5 if scale is None else scale, *map(with_rows, (query, key, value)), mask, *moments
        threads, shape = threads_for(query.numel() * keys // 16), kernels.AttentionShape(size, is_causal)
        for emit, *own in calls:
            launch(emit, threads, shape, *own, *shared)


def _like(x: Tensor) -> Tensor:
    """In the same memory order, as PyTorch's result is, so that the heads of a token are joined without a copy."""
    like = torch.empty_like(x)
    return like if like.stride(3) == 1 else x.new_empty(x.shape)


def _new_outputs(query: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    _Operands(query, *others).check()
    return _like(query), query.new_empty(2, *query.shape[:3], dtype=torch.float32)


def _fill_outputs(results: tuple[Tensor, Tensor], *arguments: Any) -> None:
    y, moments = results
    _Operands(*arguments).run(moments, (kernels.attention, y))


def _new_gradients(dy: Tensor, y: Tensor | None, moments: Tensor, *arguments: Any) -> Gradients:
    operands, wanted = _Operands(*arguments[:-1]), arguments[-1]
    operands.check()
    query, key = operands[:2]
    expect("dy", dy, query.shape, query, [query.dtype])
    expect("y", y, query.shape, query, [query.dtype])
    expect("moments", moments, (2, *query.shape[:3]), query, [torch.float32])
    required("y", y, any(wanted[:2]))
    required("value", operands.value, any(wanted[:2]))
    by_token = [x.transpose(1, 2) for x in (query, key, key)]  # As PyTorch's are, for the projections that made them.
    return [
        x.new_empty(x.shape).transpose(1, 2) if needed else None for x, needed in zip(by_token, wanted, strict=True)
    ]


def _fill_gradients(gradients: Gradients, dy: Tensor, y: Tensor | None, moments: Tensor, *arguments: Any) -> None:
    (dquery, dkey, dvalue), dy, means = gradients, with_rows(dy), None
    if dquery is not None or dkey is not None:
        means = moments.new_empty(moments.shape[1:])
        launch(kernels.attention_means, threads_for(dy.numel()), means, dy, with_rows(y))
    calls: list[tuple[Any, ...]] = []
    if dquery is not None:
        calls.append((kernels.attention_query_backward, dquery, dy, means))
    if dkey is not None or dvalue is not None:
        calls.append((kernels.attention_key_backward, dkey, dvalue, dy, means))
    _Operands(*arguments).run(moments.contiguous(), *calls)


def _save(ctx: Any, results: tuple[Tensor, Tensor], *arguments: Any) -> None:
    (y, moments), (query, key, value, mask, ctx.is_causal, ctx.scale) = results, arguments
    ctx.mark_non_differentiable(moments)
    # The gradient of the values depends on neither them nor the result.
    through_scores = any(ctx.needs_input_grad[:2])
    ctx.save_for_backward(y if through_scores else None, moments, query, key, value if through_scores else None, mask)


def _gradients(ctx: Any, dy: Tensor, _: Tensor) -> Gradients:
    return _backward(dy, *ctx.saved_tensors, ctx.is_causal, ctx.scale, ctx.needs_input_grad[:3])


_ATTENTION = define(
    "attention(Tensor query, Tensor key, Tensor value, Tensor? mask, bool is_causal, float? scale) -> (Tensor, Tensor)",
    _new_outputs,
    _fill_outputs,
)
_backward = define_backward(
    "attention_backward(Tensor dy, Tensor? y, Tensor moments, Tensor query, Tensor key, Tensor? value, Tensor? mask,"
    " bool is_causal, float? scale, bool[3] wanted) -> (Tensor, Tensor, Tensor)",
    _new_gradients,
    _fill_gradients,
)
differentiate(_ATTENTION, _save, _gradients)
