"""How a constant is computed: the model's own ops, run by PyTorch for a few positions at a time.

An op is positionwise if each position of its result reads only that position of its operands. Such ops run on the
positions asked for. Any other op, such as a running sum, runs once for all tokens, and so does all that it reads.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import cast

import torch
from torch.utils._pytree import tree_leaves

from tensorlift.frontend.trace import UNKNOWN_SIZE, name_of
from tensorlift.specs import Shape, Size, Tokens, product, shape_at, token_axes
from tensorlift.specs.causality import size_before_tokens

# What makes these positionwise is that the token axis is still there in their result. Where two operands have that
# axis, a product could sum over one of them, or an index pick from the other.
_OF_ONE_OPERAND = frozenset(
    {"permute", "transpose", "swapaxes", "movedim", "t", "mT", "numpy_T", "slice", "select", "repeat", "tile"}
    | {"split", "split_with_sizes", "chunk", "unbind", "getitem", "sum", "mean", "amax", "amin"}
    | {"matmul", "mm", "bmm", "outer", "ger", "einsum", "linear", "index", "index_select", "embedding"}
    | {"view_as_real", "view_as_complex", "real", "imag"}
)
# An operand without the token axis could be written to one position.
_OF_ALL_OPERANDS = frozenset({"cat", "concat", "concatenate", "stack", "slice_scatter", "select_scatter"})
_RESHAPES = frozenset(
    {"view", "_unsafe_view", "view_as", "reshape", "reshape_as"} | {"flatten", "unflatten", "squeeze", "unsqueeze"}
)
# These broadcast, as do the ops that PyTorch tags as pointwise.
_BROADCASTS = frozenset(
    {"to", "_to_copy", "type_as", "copy", "contiguous", "detach", "alias", "expand", "expand_as", "broadcast_to"}
    | {"polar", "complex", "where", "masked_fill", "floor_divide", "__and__", "__or__", "fill"}
    | {"zeros", "ones", "full", "new_zeros", "new_ones", "new_full", "zeros_like", "ones_like", "full_like"}
)
_EXACT_COUNTERS = (torch.int32, torch.int64, torch.float32, torch.float64)


@dataclass(frozen=True)
class Count:
    """An argument that the number of tokens decides."""

    name: str
    at: Callable[[int], float] = field(repr=False)


@dataclass(frozen=True)
class Blank:
    """An operand of which only the shape and type are read."""

    shape: tuple[int | Count, ...]
    dtype: torch.dtype


@dataclass(eq=False, repr=False)
class Recipe:
    """One op and its arguments, among which are other recipes. Nothing here keeps the trace alive."""

    op: Callable[..., object]
    args: tuple[object, ...]
    kwargs: dict[str, object]
    shape: Shape  # of the first result, if there are several
    dtype: torch.dtype | None = None

    def __repr__(self) -> str:
        return f"%{id(self)}"

    @cached_property
    def operands(self) -> list[Recipe]:
        return [x for x in self._arguments if isinstance(x, Recipe)]

    @cached_property
    def _arguments(self) -> list[object]:
        return tree_leaves((self.args, self.kwargs))

    @cached_property
    def varies(self) -> bool:
        """Whether the token count has a part in it."""
        sources = (Count, Blank) if UNKNOWN_SIZE in self.shape else Count
        counted = any(isinstance(x, sources) for x in self._arguments)
        return counted or bool(token_axes(self.shape)) or any(x.varies for x in self.operands)

    @cached_property
    def has_rows(self) -> bool:
        """Whether one axis counts the tokens, and the others have fixed sizes."""
        return [size for size in self.shape if not _is_fixed(size)] == [Tokens()]

    @cached_property
    def has_pairs(self) -> bool:
        """Whether two axes count the tokens, as in a mask, and the others have fixed sizes."""
        return [size for size in self.shape if not _is_fixed(size)] == [Tokens(), Tokens()]

    @cached_property
    def counts_positions(self) -> bool:
        """Whether it is 0, 1, 2 … from some whole number on."""
        if name_of(self.op) != "arange" or not self.has_rows or self.dtype not in _EXACT_COUNTERS:
            return False
        step = self.kwargs.get("step", self.args[2] if self.args[2:] else 1)
        return len(self.args) == 1 or (type(self.args[0]) is int and step == 1)

    @cached_property
    def is_positionwise(self) -> bool:
        name = name_of(self.op)
        if self.has_pairs:
            return self._is_pairwise
        with_rows = [x for x in self.operands if x.has_rows]
        fixed = [x for x in self.operands if all(map(_is_fixed, x.shape))]
        if not self.has_rows or len(with_rows) + len(fixed) < len(self.operands):
            return False
        if name in _RESHAPES:
            return len(with_rows) == 1 and size_before_tokens(with_rows[0].shape) == size_before_tokens(self.shape)
        if name in _OF_ONE_OPERAND or self.op is torch.ops.aten.repeat_interleave.self_int:
            return len(with_rows) == 1 and (name != "getitem" or with_rows[0].is_positionwise)
        if name in _OF_ALL_OPERANDS:
            return not fixed
        return self.counts_positions or self._broadcasts

    @property
    def _broadcasts(self) -> bool:
        is_tagged = torch.Tag.pointwise in getattr(self.op, "tags", ())
        return (
            is_tagged
            or name_of(self.op) in _BROADCASTS
            or self.op in (torch.ops.aten.max.other, torch.ops.aten.min.other)
        )

    @property
    def _is_pairwise(self) -> bool:
        """Both token axes are then cut to the same positions."""
        name, varying = name_of(self.op), [x for x in self.operands if not all(map(_is_fixed, x.shape))]
        if self._broadcasts:
            return all(x.has_rows or x.has_pairs for x in varying)
        if len(varying) != 1 or not varying[0].has_pairs:
            return False
        if name in _RESHAPES:
            return _around_tokens(varying[0].shape) == _around_tokens(self.shape)
        if name in ("pad", "constant_pad_nd"):
            return token_axes(self.shape[-2:]) == [0, 1] and not any(cast(list[object], self.args[1])[:4])
        return name in _OF_ONE_OPERAND - {"getitem"}

    @property
    def reads_length(self) -> bool:
        """Whether a positionwise op takes the token count as a number, and not only as a size."""
        if name_of(self.op) == "slice" and self.has_pairs and self.operands[0].shape == self.shape:
            return False
        return not self.counts_positions and any(isinstance(x, Count) for x in (*self.args, *self.kwargs.values()))

    def compute(self, values: Mapping[Recipe, object], tokens: int, positions: torch.Tensor | None = None) -> object:
        """The result in a pass of so many tokens: whole, or for the positions that `values` are cut to."""
        if positions is not None and self.counts_positions:
            start = self.args[0] if len(self.args) > 1 else 0
            assert isinstance(start, int)
            return (positions + start).to(self.dtype)
        rows = tokens if positions is None else len(positions)
        given = partial(_argument, values=values, count=tokens, rows=rows)
        result = self.op(*map(given, self.args), **{name: given(x) for name, x in self.kwargs.items()})
        if positions is None or not isinstance(result, torch.Tensor):
            return result
        # A single position may have been squeezed away, and a later view may not fit the strides of a few rows.
        return result.reshape(shape_at(self.shape, rows)).contiguous()


class Evaluation:
    """A recipe in a pass of so many tokens. It holds only the values that positionwise ops start from."""

    def __init__(self, root: Recipe, tokens: int) -> None:
        self.tokens = tokens
        self._root = root
        self._positionwise, starts = split(root)
        self._starts = _run(in_order(starts), {}, starts, tokens)

    def whole(self) -> torch.Tensor:
        return self.at(torch.arange(self.tokens)) if self._positionwise else _tensor(self._starts[self._root])

    def at(self, positions: torch.Tensor) -> torch.Tensor:
        """The value with every token axis cut down to the given positions."""
        given = {start: self._cut(value, start.shape, positions) for start, value in self._starts.items()}
        return _tensor(_run(self._positionwise, given, [self._root], self.tokens, positions)[self._root])

    def _cut(self, value: object, shape: Shape, positions: torch.Tensor) -> object:
        for axis in token_axes(shape):
            per_token = (whole := _tensor(value)).shape[axis] // self.tokens
            value = whole.index_select(axis, (positions[:, None] * per_token + torch.arange(per_token)).ravel())
        return value


def split(root: Recipe) -> tuple[list[Recipe], list[Recipe]]:
    """The positionwise ops that end in the root, operands first, and the values that they start from."""
    reached = in_order([root], lambda recipe: recipe.is_positionwise)
    return [x for x in reached if x.is_positionwise], [x for x in reached if not x.is_positionwise]


def computed_whole(root: Recipe) -> list[Recipe]:
    """The ops that take memory for all tokens at once."""
    return [x for x in in_order(split(root)[1]) if token_axes(x.shape) and not getattr(x.op, "is_view", False)]


def computed_from(root: Recipe, tokens: int, given: Mapping[Recipe, torch.Tensor]) -> torch.Tensor:
    """The whole value, if some of the recipes behind it had these values."""
    steps = [x for x in in_order([root]) if x not in given]
    return _tensor(_run(steps, dict(given), [root], tokens)[root])


def in_order(roots: Iterable[Recipe], enters: Callable[[Recipe], bool] = lambda recipe: True) -> list[Recipe]:
    """The roots and all that they read, operands first."""
    ordered: dict[Recipe, None] = {}
    pending = list(roots)
    while pending:
        recipe = pending[-1]
        if waiting := [x for x in recipe.operands if enters(recipe) and x not in ordered]:
            pending += waiting
        else:
            ordered.setdefault(pending.pop())
    return list(ordered)


@torch.no_grad()
def _run(
    steps: Sequence[Recipe],
    values: dict[Recipe, object],
    wanted: Sequence[Recipe],
    tokens: int,
    positions: torch.Tensor | None = None,
) -> dict[Recipe, object]:
    """Adds the steps' results to `values`, and drops each unwanted one after its last use."""
    last_reader = {operand: step for step in steps for operand in step.operands}
    for step in steps:
        values[step] = step.compute(values, tokens, positions)
        for operand in set(step.operands).difference(wanted):
            if last_reader[operand] is step:
                del values[operand]
    return values


def _argument(x: object, values: Mapping[Recipe, object], count: int, rows: int) -> object:
    """A count on its own is a number that the op computes with. In a list it is a size, and so follows `rows`."""
    match x:
        case Recipe():
            return values[x]
        case Count():
            return x.at(count)
        case Blank():
            sizes = [int(size.at(rows)) if isinstance(size, Count) else size for size in x.shape]
            return torch.zeros((), dtype=x.dtype).expand([max(0, size) for size in sizes])
        case list() | tuple():
            return [_argument(item, values, rows, rows) for item in x]
    return x


def _tensor(value: object) -> torch.Tensor:
    assert isinstance(value, torch.Tensor)
    return value


def _around_tokens(shape: Shape) -> list[Size]:
    """The number of values before, between and after its two token axes."""
    first, second = token_axes(shape)
    return [product(part) for part in (shape[:first], shape[first + 1 : second], shape[second + 1 :])]


def _is_fixed(size: Size) -> bool:
    return isinstance(size, int) and size != UNKNOWN_SIZE
