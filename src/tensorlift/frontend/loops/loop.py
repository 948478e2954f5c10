"""One loop over tokens, which runs three turns in a trace.

The first two show which tensors a turn hands to the next, and what the first one finds in their place. In the third,
markers stand for those. Every turn must make the same calls as the one before it.
"""

import inspect
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from tensorlift.frontend.locations import Args, Op
from tensorlift.frontend.loops import markers, python_state
from tensorlift.frontend.loops.index import refuse, user_frame
from tensorlift.frontend.loops.rows import Rows, storage_of, tensors_in

TURNS = 3
_LAST = TURNS - 1
# Only these may meet a first state that is a number, or has a smaller shape than the later ones.
_BROADCASTING = {"add", "sub", "mul", "__add__", "__sub__", "__mul__"}
_TURNS_DIFFER = (
    "this differs from what the loop's turn before did here. Give the state its full shape before the loop, "
    "and let every turn do the same."
)

Place = tuple[int, int]  # the number of a call in its turn, and of a tensor among its results


class _Call(NamedTuple):
    func: Op
    leaves: list[object]
    results: list[Tensor]


class Loop:
    def __init__(self, tokens: Any) -> None:
        self.tokens, self._number, self._positions = tokens, markers.new_loop(), torch.arange(tokens)
        self._turns: list[list[_Call]] = []
        self._rows: list[Rows] = []
        # By a tensor's identity. The calls keep each alive.
        self._made: dict[int, tuple[int, Place]] = {}
        self._copies: dict[int, Tensor] = {}  # of those from outside, as the loop found them
        self._versions: dict[int, int] = {}  # when they were found, or when their turn ended
        self._initial: dict[Place, Any] = {}
        self._markers: dict[Place, Tensor] = {}
        self._stand_ins: dict[int, Tensor] = {}
        self._states: list[Tensor] = []
        self._following: list[Tensor] = []
        self.is_in_turn = False

    @property
    def _turn(self) -> int:
        return len(self._turns) - 1

    def turns(self) -> Iterator[None]:
        frame = user_frame()
        if frame.f_code.co_flags & inspect.CO_GENERATOR:
            refuse("a generator hides what is done with each token. Write a `for` loop, or a list comprehension.")
        lengths, changed, states = python_state.list_lengths(frame), [], []
        for turn in range(TURNS):
            if turn == _LAST:
                changed = self._mark_states()
            self._turns.append([])
            self._rows.append(Rows(self._positions, self._number))
            self.is_in_turn = True
            yield
            self.is_in_turn = False
            if len(self._turns[-1]) != len(self._turns[0]):
                refuse(_TURNS_DIFFER)
            self._versions |= {id(x): x._version for x in self._tensors_of(turn) + self._rows[-1].tensors}
            growing = {
                name for name, size in python_state.list_lengths(frame).items() if size > lengths.get(name, size)
            }
            states.append(python_state.snapshot(frame, growing, self._described) if turn else {})
        if name := next((name for name, state in states[-1].items() if states[-2].get(name) != state), None):
            refuse(
                f"`{name}` changes in Python from turn to turn. Keep what changes in a tensor, from the turn before."
            )
        for name in growing:
            python_state.check_only_collected(frame, name)
        self._following = [x.clone() for x in (*(self._at(_LAST, place) for place in self._markers), *changed)]
        self._rows[-1].write_back(self._over_tokens)

    def call(self, func: Op, args: Args, kwargs: dict[str, object]) -> object:
        leaves, form = tree_flatten((args, kwargs))
        calls = self._turns[-1]
        before = self._turns[-2][len(calls) :][:1] if self._turn else []
        if self._turn and not (before and self._repeats(before[0], func, leaves)):
            refuse(_TURNS_DIFFER)
        for x in leaves:
            if isinstance(x, Tensor) and id(x) not in self._made and id(x) not in self._copies:
                self._versions[id(x)], self._copies[id(x)] = x._version, x.clone()
        given = [self._stand_ins.get(id(x), x) for x in leaves]
        versions = {id(x): x._version for x in given if isinstance(x, Tensor)}

        def own(result: Tensor) -> Tensor:
            """A cast that changes nothing gives its operand back, but may not in another turn."""
            if versions.get(id(result), result._version) != result._version:
                return next(x for x, stand_in in zip(leaves, given, strict=True) if stand_in is result)
            return result.view_as(result) if id(result) in versions or self._rows[-1].holds(result) else result

        result = self._rows[-1].call(func, *tree_unflatten(given, form))
        result = tree_map_only(Tensor, own, result) if tensors_in(result) else result
        results = tensors_in(result)
        if before and [str(x.shape) for x in results] != [str(x.shape) for x in before[0].results]:
            refuse(_TURNS_DIFFER)
        for number, x in enumerate(results):
            if id(x) not in self._copies:
                self._made.setdefault(id(x), (self._turn, (len(calls), number)))
        calls.append(_Call(func, leaves, results))
        return result

    def has_each_turn(self, items: Sequence[object]) -> bool:
        return len(items) == TURNS and [self._made.get(id(x), (None,))[0] for x in items] == list(range(TURNS))

    def stacked(self, collected: Sequence[Tensor]) -> Tensor | None:
        """[tokens, ...], if these are the same value of each turn."""
        origins = [self._made.get(id(x)) for x in collected]
        if len(origins) != TURNS or not origins[-1]:
            return None
        _, place = origins[-1]
        is_stale = self._rows[-1].is_stale(collected[-1])
        if is_stale or any(x._version != self._versions.get(id(x)) for x in collected):
            refuse("a value in this list is changed in place after it is appended. Append a clone of it.")
        if origins == [(turn, place) for turn in range(TURNS)]:
            return self._over_tokens(collected[-1])
        is_earlier = origins[1:] == [(turn, place) for turn in range(_LAST)] and collected[0] is self._initial.get(
            place
        )
        return self._over_tokens(self._markers[place]) if is_earlier else None

    def seen_afterwards(self, x: Tensor) -> Tensor:
        """A value of an earlier turn stands for one near the last token, so a model that reads it must be refused."""
        turn, _ = self._made.get(id(x), (_LAST, None))
        return x if turn == _LAST else markers.carried(x, markers.new_loop(), 0)

    def _over_tokens(self, y: Tensor) -> Tensor:
        return markers.over_tokens(y, self._states, self._following, self._positions, self._number)

    def _at(self, turn: int, place: Place) -> Tensor:
        call, result = place
        return self._turns[turn][call].results[result]

    def _tensors_of(self, turn: int) -> list[Tensor]:
        results = (x for call in self._turns[turn] for x in call.results if id(x) in self._made)
        return [x for x in results if self._made[id(x)][0] == turn]

    def _described(self, x: Tensor) -> object:
        made = self._made.get(id(x))
        return (self._turn - made[0], made[1]) if made else id(x)

    def _repeats(self, call: _Call, func: Op, leaves: list[object]) -> bool:
        if func != call.func or len(leaves) != len(call.leaves):
            return False
        return all(self._follows(func, now, before) for now, before in zip(leaves, call.leaves, strict=True))

    def _follows(self, func: Op, now: object, before: object) -> bool:
        """Whether an argument is to this turn what the other was to the turn before."""
        if not isinstance(now, Tensor):
            return type(now) is type(before) and repr(now) == repr(before)
        if id(now) not in self._made:
            return now is before
        turn, place = self._made[id(now)]
        if turn:
            return self._made.get(id(before)) == (turn - 1, place)
        if self._turn == _LAST:
            refuse("this reads a value from two turns before. Keep the earlier values together in one tensor.")
        is_whole = isinstance(before, Tensor) and before.shape == now.shape
        fits = is_whole or (isinstance(before, Tensor | int | float) and func.__name__ in _BROADCASTING)
        return fits and id(before) not in self._made and self._initial.setdefault(place, before) is before

    def _mark_states(self) -> list[Tensor]:
        """Returns the states that the turns change in place."""
        outside = {id(x): x for call in self._turns[-1] for x in call.leaves if id(x) in self._copies}.values()
        self._check_unshared([self._at(0, place) for place in self._initial], [*outside, *self._rows[0].tensors])
        self._check_unshared([x for x in self._initial.values() if isinstance(x, Tensor)], list(outside))
        for place, initial in self._initial.items():
            latest = self._at(self._turn, place)
            first = torch.zeros_like(latest) + self._copies.get(id(initial), initial)
            self._markers[place] = self._new_state(first.to(latest.dtype))
            self._stand_ins[id(latest)] = self._markers[place].clone()
        changed = [x for x in outside if isinstance(x, Tensor) and x._version != self._versions[id(x)]]
        self._check_unshared(changed, [])
        for x in changed:
            x.copy_(self._new_state(self._copies[id(x)]))
        return changed

    def _new_state(self, initial: Tensor) -> Tensor:
        self._states.append(markers.carried(initial, self._number, len(self._states)))
        return self._states[-1]

    def _check_unshared(self, states: list[Tensor], others: list[Any]) -> None:
        """A marker has memory of its own, so a change to it would not reach a view."""
        uses = Counter(map(storage_of, [*states, *others]))
        if any(x._version != self._versions[id(x)] and uses[storage_of(x)] > 1 for x in states):
            refuse(
                "this loop changes a state in place, and another tensor shares its memory. Write h = h + x for h += x."
            )
