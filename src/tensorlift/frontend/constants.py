"""Values that depend on neither inputs nor parameters: RoPE tables, masks, positions.

PyTorch computes them, with the model's own ops, so that any spelling works and rounds as it does in eager mode.
"""

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import fx

from tensorlift.frontend.trace import Trace, op_name
from tensorlift.specs import Shape, shape_at, token_axes

# For these ops, the position of an argument of which only the shape and type are read.
_SHAPE_ONLY = {
    **dict.fromkeys(("new_ones", "new_zeros", "new_full", "ones_like", "zeros_like", "full_like", "copy"), 0),
    **dict.fromkeys(("type_as", "expand_as", "view_as", "reshape_as"), 1),
}
_UNDEFINED = frozenset({"empty", "empty_like", "new_empty", "empty_strided", "empty_permuted"})


class Constant:
    """`compute` gives the value in a pass of so many tokens."""

    def __init__(self, compute: Callable[[int], np.ndarray], shape: Shape, varies: bool) -> None:
        self._compute = compute
        self._last: tuple[int, np.ndarray] | None = None
        self._ignores_length: dict[int, bool] = {}
        self.shape = shape
        self.varies = varies

    def at(self, tokens: int) -> np.ndarray:
        tokens *= self.varies
        if self._last is None or self._last[0] != tokens:
            self._last = tokens, self._compute(tokens)
        return self._last[1]

    def at_positions(self, positions: np.ndarray, context: int) -> np.ndarray:
        """The value with every token axis cut down to the given positions."""
        value = self.at(context)
        for axis in token_axes(self.shape):
            per_token = value.shape[axis] // context
            value = value.take((positions[:, None] * per_token + np.arange(per_token)).ravel(), axis)
        return value

    def ignores_length(self, context: int) -> bool:
        """Whether a position's value stays the same however many tokens follow it."""
        if context not in self._ignores_length:
            lengths = {min(length, context) for length in (2, 3, 67, context // 2 + 1, context - 1)} - {0}
            self._ignores_length[context] = all(self._is_prefix(tokens, context) for tokens in sorted(lengths))
        return self._ignores_length[context]

    def _is_prefix(self, tokens: int, context: int) -> bool:
        prefix = self.at(context)[tuple(map(slice, shape_at(self.shape, tokens)))]
        own = self._compute(tokens)
        if np.array_equal(own, prefix):
            return True
        # PyTorch's vectorised and scalar loops may round differently. A tiny value, such as an eps, gets less slack.
        size = min(1.0, np.abs(prefix[np.isfinite(prefix)]).max(initial=0))
        return np.allclose(own, prefix, rtol=1e-6, atol=1e-7 * size, equal_nan=True)


def counting(shape: Shape) -> Constant:
    """0, 1, 2 … along the one axis of `shape`."""
    return Constant(lambda tokens: np.arange(*shape_at(shape, tokens)), shape, bool(token_axes(shape)))


class StaticNodes:
    """Finds and computes the traced nodes that are constants."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._numbers: dict[fx.Node, int] = {}
        self._forms: dict[Hashable, int] = {}
        self._constants: dict[Hashable, Constant] = {}

    def __contains__(self, node: fx.Node) -> bool:
        return node in self._varies

    def constant(self, node: fx.Node, shape: Shape, part: Callable[[Any], torch.Tensor] = torch.as_tensor) -> Constant:
        """Equal computations, such as each layer's view of one RoPE table, give the same object."""

        def compute(tokens: int) -> np.ndarray:
            return to_numpy(part(self._compute(node, tokens)))

        return self._constants.setdefault((self._number(node), part), Constant(compute, shape, self._varies[node]))

    def is_scratch(self, name: str) -> bool:
        """Whether this names a buffer that the code overwrites unread, so that no call depends on the one before."""
        buffer = self._trace.buffer_named(name)
        return buffer is not None and not any(buffer in _read_by_value(user) for user in buffer.users)

    def _number(self, node: fx.Node) -> int:
        if node not in self._numbers:
            traced = node.meta["val"]
            if self._trace.is_size(traced):
                form: Any = traced.node.expr
            elif node not in self:
                form = str(traced.shape), traced.dtype
            else:
                arguments = fx.node.map_arg((node.args, node.kwargs), lambda source: f"%{self._number(source)}")
                form = node.target, repr(arguments)
            self._numbers[node] = self._forms.setdefault(form, len(self._forms))
        return self._numbers[node]

    @cached_property
    def _varies(self) -> dict[fx.Node, bool]:
        """For each static node, whether the token count has a part in it."""
        varies: dict[fx.Node, bool] = {}
        for node in self._trace.graph.nodes:
            if node in self._trace.buffers:
                varies[node] = False
            elif self._trace.is_size(node.meta.get("val")):
                varies[node] = True
            elif node.op == "call_function" and _is_deterministic(node):
                read = _read_by_value(node)
                if all(source in varies for source in read):
                    shape = getattr(node.meta.get("val"), "shape", ())
                    varies[node] = any(varies[source] for source in read) or any(map(self._trace.is_size, shape))
        return varies

    def _compute(self, root: fx.Node, tokens: int) -> Any:
        values: dict[fx.Node, Any] = {}

        def value_of(node: fx.Node) -> Any:
            traced = node.meta.get("val")
            if node in self._trace.buffers:
                return self._trace.buffers[node]
            if self._trace.is_size(traced):
                return self._trace.size_value(traced, tokens)
            if node not in self:
                shape = [self._trace.size_value(size, tokens) for size in node.meta["val"].shape]
                return torch.zeros((), dtype=node.meta["val"].dtype).expand(shape)
            if node not in values:
                arguments: Any = fx.node.map_arg((node.args, node.kwargs), value_of)
                values[node] = node.target(*arguments[0], **arguments[1])  # type: ignore[operator]
            return values[node]

        with torch.no_grad():
            return value_of(root)


def _is_deterministic(node: fx.Node) -> bool:
    tags = getattr(node.target, "tags", ())
    return torch.Tag.nondeterministic_seeded not in tags and op_name(node) not in _UNDEFINED


def _read_by_value(node: fx.Node) -> list[fx.Node]:
    skipped = _SHAPE_ONLY.get(op_name(node))
    read: list[fx.Node] = []
    fx.node.map_arg(([x for position, x in enumerate(node.args) if position != skipped], node.kwargs), read.append)
    return read


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """NumPy has no bfloat16, which float32 holds exactly."""
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).detach().cpu().numpy()
