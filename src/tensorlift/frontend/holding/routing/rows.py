"""Stand-ins for the rows that a mask selects or that a sort arranges, and how they are read and written."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tensorlift.frontend.holding.routing.claims import claim, refuse, selecting
from tensorlift.frontend.holding.routing.counts import Count, Source
from tensorlift.frontend.holding.routing.standins import PLAIN_LOOP, StandIn, same_sizes

_OTHER_ROWS = "these rows were picked by masks that are not provably the same."
_ONE_MASK = "Pick everything that belongs to an expert by one mask, or by one pair of indices from torch.where."


class Selection:
    """Some of the elements of a shape. Those of `mask` come in their own order, and all of them in that of `keys`."""

    __slots__ = "count", "keys", "mask", "pieces", "shape", "tallies", "whole"

    def __init__(self, mask: Tensor | None, keys: Tensor | None = None, whole: "Selection | None" = None) -> None:
        """A piece of a sorted `whole` holds the elements with one key."""
        self.mask, self.keys, self.whole = mask, keys, whole
        (self.shape,) = [tuple(x.shape) for x in (mask, keys) if x is not None]
        self.count: Any = self.shape[0] if mask is None else Count({(Source(mask), None): 1})
        self.pieces: dict[int, Selection] = {}
        self.tallies: list[Source] = []

    @property
    def rank(self) -> int:
        return len(self.shape)

    def piece(self, start: object, stop: object) -> "Selection":
        """Sorted rows from `start` up to `stop`, which must be those of one expert."""
        first, last = Count.of(0 if start is None else start), Count.of(stop)
        if self.keys is not None and first is not None and last is not None and first.constant == last.constant == 0:
            match list(last.plus(first, -1).terms.items()):
                case [((counts, int() as expert), 1)] if first.terms == {(counts, e): 1 for e in range(expert)}:
                    return self._piece(self.keys, counts, expert)
        advice = "Cut the sorted rows at the running sums of bincount(ids, minlength=experts), or split them by it."
        refuse("these bounds are not provably those of one expert's sorted rows.", advice)

    def _piece(self, keys: Tensor, counts: Source, expert: int) -> "Selection":
        if counts not in self.tallies:
            self.tallies.append(counts)
            advice = "Count with bincount(ids, minlength=experts), on the same ids that are sorted."
            claim("tally", counts.tensor, keys, reason="these are not provably the sorted ids' counts.", advice=advice)
        if expert not in self.pieces:
            self.pieces[expert] = Selection(keys == expert, whole=self)
        return self.pieces[expert]


class Position(NamedTuple):
    """A row's place along one axis of its selection, divided by a number."""

    axis: int
    divisor: int = 1


class Read(NamedTuple):
    """Which tensor rows were read from, as it was then, and what has been added to them since."""

    tensor: Tensor
    version: int
    positions: tuple[Position, ...]
    added: object = None

    def is_added_to(self, x: Tensor, positions: tuple[Position, ...]) -> bool:
        return self.added is not None and self.tensor is x and (self.version, self.positions) == (x._version, positions)


class Rows(StandIn):
    """A tensor [selected rows, *features]. `dense` holds every row, and broadcasts to [*selection, *features].

    Rows that are indices have `positions`: one for all of a row's elements, or one for each of `nonzero`'s columns.
    """

    __slots__ = "dense", "positions", "read", "seen_writes", "selection", "writes"

    def __init__(self, selection: Selection, dense: Tensor, positions: tuple[Position, ...] = ()) -> None:
        self.selection, self.dense, self.positions = selection, dense, positions
        self.read: Read | None = None
        # Views of the same rows share this list of the calls that wrote them.
        self.writes: list[str] = []
        self.seen_writes = 0

    @staticmethod
    def indices(selection: Selection, axis: int) -> "Rows":
        shape = [size if other == axis else 1 for other, size in enumerate(selection.shape)]
        return Rows(selection, torch.arange(selection.shape[axis]).view(shape), (Position(axis),))

    @property
    def features(self) -> tuple[int, ...]:
        return tuple(self.dense.shape[self.selection.rank :])

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.selection.count, *self.features

    @property
    def ndim(self) -> int:
        return 1 + len(self.features)

    @property
    def dtype(self) -> torch.dtype:
        return self.dense.dtype

    @property
    def device(self) -> torch.device:
        return self.dense.device

    def whole(self) -> Tensor:
        return self.dense.expand(*self.selection.shape, *self.features)

    def dense_for(self, target: Selection) -> Tensor:
        """The same rows, laid out for a selection that is spelled otherwise."""
        own = self.selection
        if self.seen_writes != len(self.writes):
            refuse(f"a view of these rows was changed by `{self.writes[-1]}`.", "Compute a new tensor instead.")
        if own is target:
            return self.dense
        # A sort need not be stable, so only rows of one sort are known to come in one order.
        if own.mask is None or target.mask is None or own.whole or target.whole:
            refuse(_OTHER_ROWS, _ONE_MASK)
        mask, dense = own.mask, self.dense
        if same_sizes([prod(own.shape[:-1])], [prod(target.shape)]) and not same_sizes(own.shape, target.shape):
            claim("once", mask, reason="a token may have several of these rows.", advice=_ONE_MASK)
            dense = torch.where(_widened(mask, dense), dense, 0).sum(own.rank - 1, dtype=dense.dtype)
            mask = mask.any(-1)
        if not same_sizes([mask.numel()], [target.mask.numel()]):
            refuse(_OTHER_ROWS, _ONE_MASK)
        if not same_sizes(mask.shape, target.shape):
            dense = dense.expand(*mask.shape, *self.features).reshape(*target.shape, *self.features)
        claim("same", mask.reshape(target.shape), target.mask, reason=_OTHER_ROWS, advice=_ONE_MASK)
        return dense


def _widened(mask: Tensor, like: Tensor) -> Tensor:
    return mask[(..., *[None] * (like.dim() - mask.dim()))]


class Index(NamedTuple):
    """Picks rows along a tensor's first axes."""

    selection: Selection
    positions: tuple[Position, ...]

    @staticmethod
    def of(indices: Sequence[Rows]) -> "Index":
        selection = indices[0].selection
        if any(x.selection is not selection or len(x.positions) != 1 for x in indices):
            refuse("these indices are not the places of one mask's true elements.", PLAIN_LOOP)
        return Index(selection, tuple(x.positions[0] for x in indices))

    @staticmethod
    def of_mask(mask: Tensor) -> "Index":
        return Index(Selection(mask.clone()), tuple(map(Position, range(mask.dim()))))

    @property
    def axes(self) -> list[int]:
        return [position.axis for position in self.positions]

    def _check(self, x: Tensor) -> None:
        sizes = [size * position.divisor for size, position in zip(x.shape, self.positions, strict=False)]
        if len(set(self.axes)) < len(self.axes) or not same_sizes(sizes, [self.selection.shape[a] for a in self.axes]):
            refuse("these indices count something else than this tensor's rows.", PLAIN_LOOP)

    def gather(self, x: Tensor) -> Rows:
        self._check(x)
        dense, count = x.clone(), len(self.positions)
        for place, position in enumerate(self.positions):
            dense = dense.repeat_interleave(position.divisor, place) if position.divisor > 1 else dense
        if self.axes != sorted(self.axes):
            dense = dense.permute(*sorted(range(count), key=self.axes.__getitem__), *range(count, x.dim()))
        spread = tuple(slice(None) if axis in self.axes else None for axis in range(self.selection.rank))
        rows = Rows(self.selection, dense[spread] if None in spread else dense)
        rows.read = Read(x, x._version, self.positions)
        return rows

    def added(self, x: Tensor, value: object) -> Tensor:
        """x, with each row of the value added at its index."""
        return x + self._totals(x, value)

    def assigned(self, x: Tensor, value: object) -> Tensor:
        """x, with each row of the value at its index. PyTorch leaves open which one stays if indices repeat."""
        self._check(x)
        mask = self.selection.mask
        slots = self._by_index(torch.ones(self.selection.shape, dtype=torch.bool) if mask is None else mask)
        is_single = same_sizes(slots.shape[-1:], [1])
        if not is_single:
            advice = "Add the rows up with index_add_, which allows for that."
            claim(
                "once", slots, reason="these indices may repeat, and then only one of their rows stays.", advice=advice
            )
        if isinstance(value, Rows) and (read := value.read) and read.is_added_to(x, self.positions):
            value.dense_for(self.selection)  # It must have been read by the same mask.
            return self.added(x, read.added)
        if not is_single:
            return torch.where(_widened(slots.any(-1), x), self._totals(x, value), x)
        new = self._by_index(self._values(x, value)).squeeze(len(self.positions))
        return new if mask is None else torch.where(selecting(_widened(slots.squeeze(-1), x)), new, x)

    def _values(self, x: Tensor, value: Any) -> Tensor:
        features = x.shape[len(self.positions) :]
        if isinstance(value, Rows) and len(value.features) == len(features):
            value = value.dense_for(self.selection)
        elif isinstance(value, StandIn) or (isinstance(value, Tensor) and value.dim() > len(features)):
            refuse("the value has no row for each of these indices.", PLAIN_LOOP)
        dense = value.to(x.dtype) if isinstance(value, Tensor) else x.new_full((), value)
        return dense.expand(*self.selection.shape, *features)

    def _totals(self, x: Tensor, value: object) -> Tensor:
        self._check(x)
        terms, mask = self._values(x, value), self.selection.mask
        terms = self._by_index(terms if mask is None else torch.where(selecting(_widened(mask, terms)), terms, 0))
        slots = len(self.positions)
        return terms.squeeze(slots) if same_sizes([terms.shape[slots]], [1]) else terms.sum(slots, dtype=x.dtype)

    def _by_index(self, dense: Tensor) -> Tensor:
        """From [*selection, ...] to [*indexed axes, the elements that share an index, ...]."""
        rank, count = self.selection.rank, len(self.positions)
        if (divisor := self.positions[0].divisor) > 1:
            return dense.unflatten(0, (-1, divisor))
        order = self.axes + [axis for axis in range(rank) if axis not in self.axes]
        dense = dense if order == sorted(order) else dense.permute(*order, *range(rank, dense.dim()))
        return dense.unsqueeze(count) if count == rank else dense.flatten(count, rank - 1)


def joined(pieces: Sequence[Rows]) -> Rows:
    """The pieces of sorted rows, put together again."""
    whole = pieces[0].selection.whole
    count = len(whole.tallies[0].tensor) if whole else 0
    if whole is None or [x.selection for x in pieces] != [whole.pieces.get(expert) for expert in range(count)]:
        refuse("these are not the sorted rows of every expert, in order.", PLAIN_LOOP)
    dense = torch.zeros((), dtype=pieces[0].dtype)
    for piece in pieces:
        assert piece.selection.mask is not None
        dense = torch.where(
            selecting(_widened(piece.selection.mask, piece.dense)), piece.dense_for(piece.selection), dense
        )
    return Rows(whole, dense)
