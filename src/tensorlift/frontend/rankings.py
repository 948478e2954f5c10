"""Finds the traced values that depend on scores for pairs of tokens only through the order of their top k.

While a top k has room for all of a query's candidates, no score matters to which keys it chooses. Such values are
therefore taken for constants, computed from equal scores. `frontend/sparse.py` then finds how far that holds.
"""

import math
from collections.abc import Container

import torch
from torch import fx

from tensorlift.frontend.trace import name_of

_MASKING = ("masked_fill", "where", "add")
_PRODUCTS = ("matmul", "bmm", "einsum")
# These give finite results for finite operands.
_FINITE = frozenset(
    {"relu", "sigmoid", "tanh", "softmax", "_softmax", "sum", "mean", "amax", "add", "mul", "div", "to", "_to_copy"}
    | {"view", "_unsafe_view", "reshape", "squeeze", "unsqueeze", "permute", "transpose", "contiguous", "clone"}
)


def equal_scores(like: torch.Tensor) -> torch.Tensor:
    return torch.zeros(like.shape, dtype=like.dtype)


def has_tokens(node: fx.Node, axes: int = 1) -> bool:
    """Whether the size of so many of its axes is symbolic."""
    return sum(isinstance(size, torch.SymInt) for size in getattr(node.meta.get("val"), "shape", ())) >= axes


class Rankings:
    """Is shown each node that is not static, in the graph's order."""

    def __init__(self) -> None:
        self._scores: dict[object, fx.Node] = {}  # before any masking, by the top k that ranks them

    def is_scores(self, node: fx.Node) -> bool:
        return node in self._scores.values()

    def follows_from_order(self, node: fx.Node, static: Container[fx.Node]) -> bool:
        match name_of(node.target), node.args:
            case "topk", (fx.Node() as x, _, *options) if _is_for_keys(x, static):
                settings = dict(zip(("dim", "largest"), options, strict=False)) | node.kwargs
                if settings.get("dim", -1) in (-1, x.meta["val"].ndim - 1) and settings.get("largest", True):
                    self._scores[node] = _unmasked(x, static)
            case "getitem", (top_k, 1):
                return top_k in self._scores
            case "eq" | "ne" | "gt", (fx.Node(args=(top_k, 0)) as best, float(bound)) if bound == -math.inf:
                # A finite score is among the best as −∞ only where a mask hid it.
                return name_of(best.target) == "getitem" and top_k in self._scores and _is_finite(self._scores[top_k])
        return False


def _is_for_keys(scores: fx.Node, static: Container[fx.Node]) -> bool:
    """In a trace for a few tokens, groups of keys may number exactly one."""
    if has_tokens(scores, axes=2):
        return True
    return has_tokens(scores) and str(scores.meta["val"].shape[-1]) == "1" and _unmasked(scores, static) is not scores


def _unmasked(node: fx.Node, static: Container[fx.Node]) -> fx.Node:
    match name_of(node.target), [x for x in node.all_input_nodes if x not in static]:
        case name, [inner] if name in _MASKING and _form(inner) == _form(node):
            return _unmasked(inner, static)
    return node


def _form(node: fx.Node) -> object:
    return str(node.meta["val"].shape), node.meta["val"].dtype


def _is_finite(node: fx.Node) -> bool:
    """Whether nothing can have masked a score since the products of queries and keys."""
    name, numbers = name_of(node.target), [x for x in node.args if isinstance(x, float)]
    if name in _PRODUCTS:
        return True
    tensors = [x for x in node.all_input_nodes if isinstance(x.meta.get("val"), torch.Tensor)]
    # A product may be weighted by values for each query.
    checked = [x for x in tensors if name != "mul" or has_tokens(x, axes=2)]
    return name in _FINITE and all(map(math.isfinite, numbers)) and bool(checked) and all(map(_is_finite, checked))
