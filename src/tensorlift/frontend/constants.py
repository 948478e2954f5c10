"""Values that depend on neither inputs nor parameters: RoPE tables, masks, positions.

PyTorch computes them, with the model's own ops, so that any spelling works and rounds as it does in eager mode.
"""

import math
from collections.abc import Callable, Hashable, Iterator
from functools import cached_property, partial
from itertools import combinations

import numpy as np
import torch
from torch import fx
from torch.utils._pytree import tree_map_only

from tensorlift.frontend.rankings import Rankings, equal_scores, has_tokens
from tensorlift.frontend.recipes import Blank, Count, Evaluation, Recipe, split
from tensorlift.frontend.trace import UNKNOWN_SIZE, Trace, name_of
from tensorlift.specs import Shape, Size, shape_at, size_at, token_axes

# A block of positions has about this many values.
BLOCK_VALUES = 1 << 18

# For these ops, the position of an argument of which only the shape and type are read.
_SHAPE_ONLY = {
    **dict.fromkeys(("new_ones", "new_zeros", "new_full", "ones_like", "zeros_like", "full_like", "copy"), 0),
    **dict.fromkeys(("type_as", "expand_as", "view_as", "reshape_as"), 1),
}
_WRITES = ("slice_scatter", "index_put", "index_copy")
_UNDEFINED = frozenset({"empty", "empty_like", "new_empty", "empty_strided", "empty_permuted"})


class Constant:
    """A recipe's value in a pass of any number of tokens. One with a token axis is a table, and is read in blocks."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.shape, self.varies = recipe, recipe.shape, recipe.varies
        self._last: Evaluation | None = None
        self._ignores_length: dict[int, bool] = {}

    def at(self, tokens: int) -> np.ndarray:
        return to_numpy(self._evaluation(tokens).whole())

    def at_positions(self, positions: np.ndarray, context: int) -> np.ndarray:
        """The value with every token axis cut down to the given positions."""
        return to_numpy(self._evaluation(context).at(torch.from_numpy(positions)))

    def in_blocks(self, tokens: int) -> Iterator[np.ndarray]:
        if not self.recipe.has_rows:
            return iter([self.at(tokens)])
        return (self.at_positions(positions, tokens) for positions in position_blocks(self.shape, tokens))

    def ignores_length(self, context: int) -> bool:
        """Whether a position's value stays the same however many tokens follow it."""
        if context not in self._ignores_length:
            is_proven = self._never_reads_length or self.is_pairwise(context)
            lengths = [] if is_proven else checked_lengths(1, context - 1)
            self._ignores_length[context] = all(self._is_prefix(x, context) for x in lengths)
        return self._ignores_length[context]

    def holds_for_one_token(self, context: int) -> bool:
        """Whether a single token finds the first position's value, or else makes PyTorch fail."""
        try:
            return self._never_reads_length or self.is_pairwise(context) or self._is_prefix(1, context)
        except (IndexError, RuntimeError):
            return True

    def is_pairwise(self, context: int) -> bool:
        """Whether it is computed for each pair of tokens on its own, from tables that ignore the length."""
        positionwise, starts = split(self.recipe)
        if not self.recipe.has_pairs or any(x.reads_length for x in positionwise):
            return False
        return all(x.has_rows and Constant(x).ignores_length(context) for x in starts if x.varies)

    @cached_property
    def tables(self) -> list["Constant"]:
        """Itself if it has one token axis, and if it is computed for each pair of tokens, the tables that it reads."""
        if len(token_axes(self.shape)) == 1:
            return [self]
        read = (x for recipe in split(self.recipe)[0] if recipe.has_pairs for x in recipe.operands)
        return [Constant(x) for x in dict.fromkeys(read) if x.has_rows]

    @cached_property
    def _never_reads_length(self) -> bool:
        positionwise, starts = split(self.recipe)
        return not any(x.varies for x in starts) and not any(x.reads_length for x in positionwise)

    def _is_prefix(self, tokens: int, context: int) -> bool:
        own = Evaluation(self.recipe, tokens)
        if not self.recipe.has_rows:
            return agree(to_numpy(own.whole()), self.at(context)[tuple(map(slice, shape_at(self.shape, tokens)))])
        blocks = position_blocks(self.shape, tokens)
        return all(agree(to_numpy(own.at(torch.from_numpy(x))), self.at_positions(x, context)) for x in blocks)

    def _evaluation(self, tokens: int) -> Evaluation:
        tokens *= self.varies
        if self._last is None or self._last.tokens != tokens:
            self._last = Evaluation(self.recipe, tokens)
        return self._last


def counting(size: Size) -> Constant:
    """0, 1, 2 … along one axis."""
    end = size if isinstance(size, int) else Count(str(size), partial(size_at, size))
    return Constant(Recipe(torch.arange, (end,), {}, (size,), torch.int64))


def number(value: float) -> Constant:
    return Constant(Recipe(torch.tensor, (value,), {"dtype": torch.float64}, ()))


def stored(values: np.ndarray) -> Constant:
    return Constant(Recipe(partial(torch.from_numpy, np.ascontiguousarray(values)), (), {}, values.shape))


def position_blocks(shape: Shape, tokens: int) -> Iterator[np.ndarray]:
    """Sets of positions that together reach every element of this shape. With two token axes, every two blocks meet."""
    axes = len(token_axes(shape))
    if not axes:
        yield np.arange(0)
        return
    positions = BLOCK_VALUES / max(1, abs(math.prod(shape_at(shape, 1))))
    size = max(1, int(positions ** (1 / axes) / axes))
    starts = range(0, tokens, size)
    for chosen in combinations(starts, min(axes, len(starts))):
        yield np.concatenate([np.arange(start, min(start + size, tokens)) for start in chosen])


def checked_lengths(first: int, last: int) -> list[int]:
    """The numbers of tokens that stand for all from `first` to `last`."""
    return sorted({min(max(length, first), last) for length in (2, 3, 67, (last + 1) // 2 + 1, last)} - {0})


def agree(first: np.ndarray, second: np.ndarray) -> bool:
    if first.shape != second.shape:
        return False
    if np.array_equal(first, second):
        return True
    if first.dtype.kind != "f":
        return False
    # PyTorch's vectorised and scalar loops may round differently. A tiny value, such as an eps, gets less slack.
    size = min(1.0, np.abs(second[np.isfinite(second)]).max(initial=0))
    return np.allclose(first, second, rtol=1e-6, atol=1e-7 * size, equal_nan=True)


class StaticNodes:
    """Finds the traced nodes that are constants, and their recipes."""

    def __init__(self, trace: Trace) -> None:
        self._trace, self._rankings = trace, Rankings()
        self._recipes: dict[fx.Node, Recipe] = {}
        self._forms: dict[Hashable, Recipe] = {}
        self._constants: dict[Hashable, Constant] = {}

    def __contains__(self, node: fx.Node) -> bool:
        return node in self._static

    def constant(self, node: fx.Node, part: Callable[[torch.Tensor], torch.Tensor] | None = None) -> Constant:
        """Equal computations, such as each layer's view of one RoPE table, give the same object."""
        whole = self._recipe(node)
        recipe = Recipe(part, (whole,), {}, whole.shape) if part else whole
        return self._constants.setdefault((whole, part), Constant(recipe))

    def is_scratch(self, name: str) -> bool:
        """Whether this names a buffer that the code overwrites unread, so that no call depends on the one before."""
        buffer = self._trace.buffer_named(name)
        if buffer is None:
            return False
        return buffer in self._caches or not any(buffer in _read_by_value(user) for user in buffer.users)

    @cached_property
    def _caches(self) -> set[fx.Node]:
        """The buffers that tokens are written into. They are no constants, so to read what they held is refused."""
        written = self._trace.exported.graph_signature.buffers_to_mutate.values()
        return {x for x in map(self._trace.buffer_named, written) if x is not None and _takes_tokens(x)}

    @cached_property
    def _static(self) -> set[fx.Node]:
        static: set[fx.Node] = set()
        for node in self._trace.graph.nodes:
            is_buffer = node in self._trace.buffers and node not in self._caches
            is_leaf = is_buffer or self._trace.is_size(node.meta.get("val"))
            is_computed = node.op == "call_function" and _is_deterministic(node)
            if (
                is_leaf
                or (is_computed and static.issuperset(_read_by_value(node)))
                or (is_computed and self._rankings.follows_from_order(node, static))
            ):
                static.add(node)
        return static

    def _recipe(self, node: fx.Node) -> Recipe:
        if node not in self._recipes:
            shape, dtype = self._shape(node), getattr(node.meta.get("val"), "dtype", None)
            if node in self._trace.buffers:
                self._recipes[node] = Recipe(partial(torch.detach, self._trace.buffers[node]), (), {}, shape)
            elif self._rankings.is_scores(node):
                blank = self._blank(node)
                self._recipes[node] = self._forms.setdefault(
                    repr(blank), Recipe(equal_scores, (blank,), {}, shape, dtype)
                )
            else:
                args, kwargs = tree_map_only(fx.Node, partial(self._argument, node), (node.args, node.kwargs))
                assert callable(node.target)
                recipe = Recipe(node.target, args, kwargs, shape, dtype)
                self._recipes[node] = self._forms.setdefault((node.target, repr((args, kwargs))), recipe)
        return self._recipes[node]

    def _argument(self, reader: fx.Node, node: fx.Node) -> Recipe | Count | Blank:
        if self._trace.is_size(node.meta.get("val")):
            return self._count(node.meta["val"])
        if node in _read_by_value(reader) or (node in self and UNKNOWN_SIZE in self._shape(node)):
            return self._recipe(node)
        return self._blank(node)

    def _blank(self, node: fx.Node) -> Blank:
        sizes = (self._count(size) if self._trace.is_size(size) else size for size in node.meta["val"].shape)
        return Blank(tuple(sizes), node.meta["val"].dtype)

    def _count(self, size: torch.SymInt) -> Count:
        return Count(str(size.node.expr), self._trace.size_function(size))

    def _shape(self, node: fx.Node) -> Shape:
        """Of several results the first one's, unless they differ in their token axes."""
        traced = node.meta.get("val")
        results = traced if isinstance(traced, list | tuple) and traced else [traced]
        shapes = [tuple(map(self._trace.size, getattr(result, "shape", ()))) for result in results]
        counted = {tuple(size if not isinstance(size, int) else min(size, 0) for size in shape) for shape in shapes}
        return shapes[0] if len(counted) == 1 else (UNKNOWN_SIZE,)


def _is_deterministic(node: fx.Node) -> bool:
    tags = getattr(node.target, "tags", ())
    return torch.Tag.nondeterministic_seeded not in tags and name_of(node.target) not in _UNDEFINED


def _takes_tokens(node: fx.Node) -> bool:
    """Whether a value for each token is written into this tensor, or into a part of it."""
    for user in (x for x in node.users if x.args[0] is node):
        if name_of(user.target) in _WRITES and any(map(has_tokens, user.all_input_nodes[1:])):
            return True
        if name_of(user.target) in ("slice", "select", "alias", "to", "_to_copy") and _takes_tokens(user):
            return True
    return False


def _read_by_value(node: fx.Node) -> list[fx.Node]:
    skipped = _SHAPE_ONLY.get(name_of(node.target))
    read: list[fx.Node] = []
    fx.node.map_arg(([x for position, x in enumerate(node.args) if position != skipped], node.kwargs), read.append)
    return read


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """NumPy has no bfloat16, which float32 holds exactly."""
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).detach().cpu().numpy()
