"""Replaces some of a Program's specs with others, and drops those that nothing reads any more."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count

import numpy as np
from msgspec.structs import replace

from tensorlift import specs
from tensorlift.specs import Program, Refusal, Shape, Size, Spec, Symbol, Tensor, shape_at
from tensorlift.specs.operands import runs_on_tokens


class Rewriter:
    """What is added while `specs` yields a spec comes before that one, and has its source line."""

    def __init__(self, program: Program) -> None:
        self.program, self.writers = program, {spec.output: spec for spec in program.specs}
        self.constants: dict[Symbol, np.ndarray] = {}  # the new ones
        self._tensors, self._refusals = {x.symbol: x for x in program.tensors}, list(program.refusals)
        self._specs: list[tuple[int, Spec]] = []  # each after the position of the spec that it stands for
        self._position, self._is_replaced = 0, False
        self._made: dict[object, Symbol] = {}
        self._names = (name for number in count() if (name := Symbol(f"%r{number}")) not in self._tensors)

    def specs(self) -> Iterator[Spec]:
        for position, spec in enumerate(self.program.specs):
            self._position, self._is_replaced = position, False
            yield spec
            if not self._is_replaced:
                self._specs.append((position, spec))

    def replace_with(self, x: Symbol) -> None:
        """The spec at hand gives x instead, in its own shape."""
        self._specs.append((self._position, specs.ReshapeSpec(x, self.program.specs[self._position].output)))
        self._is_replaced = True

    def notify(self, reason: str, advice: str) -> None:
        """Every load will warn of the spec at hand."""
        nearest = type(self.program.specs[self._position]).__name__
        if (notice := Refusal(reason, self.program.locations[self._position], nearest, advice)) not in self._refusals:
            self._refusals.append(notice)

    def finish(self) -> tuple[Program, list[int]]:
        """With the old position that each spec stands for."""
        program, tensors, kept = self.program, dict(self._tensors), []
        were_read, are_read = {x for spec in program.specs for x in spec.inputs}, set(program.outputs)
        whole = replace(program, tensors=tuple(tensors.values()))
        for position, spec in reversed(self._specs):
            if spec.output in were_read and spec.output not in are_read and runs_on_tokens(whole, spec):
                del tensors[spec.output]
            else:
                are_read.update(spec.inputs)
                kept.append((position, spec))
        origins = [position for position, _ in reversed(kept)]
        return replace(
            program,
            tensors=tuple(tensors.values()),
            specs=tuple(spec for _, spec in reversed(kept)),
            locations=tuple(program.locations[position] for position in origins),
            refusals=tuple(self._refusals),
        ), origins

    def shape(self, symbol: Symbol) -> Shape:
        return self._tensors[symbol].shape

    def sizes(self, symbol: Symbol) -> tuple[int, ...]:
        """Its shape for one token."""
        return shape_at(self.shape(symbol), 1)

    def add(self, make: Callable[..., Spec], *shape: Size) -> Symbol:
        """`make` takes the result as `y`. Equal specs are added once, so layers that shared a value still do."""
        if (key := (make(y=Symbol("")), shape)) not in self._made:
            y = self._made[key] = next(self._names)
            spec = make(y=y)
            self._tensors[y] = Tensor(y, shape, self._tensors[spec.inputs[0]].dtype, "value")
            self._specs.append((self._position, spec))
        return self._made[key]

    def integers(self, values: np.ndarray) -> Symbol:
        if (key := (values.tobytes(), values.shape)) not in self._made:
            y = self._made[key] = next(self._names)
            self._tensors[y] = Tensor(y, values.shape, "int64", "constant")
            self.constants[y] = values.astype(np.float32)
        return self._made[key]

    def reshape(self, x: Symbol, *shape: Size) -> Symbol:
        return x if shape == self.shape(x) else self.add(partial(specs.ReshapeSpec, x), *shape)

    def expand(self, x: Symbol, *shape: Size) -> Symbol:
        return self.add(partial(specs.ExpandSpec, x), *shape)

    def permute(self, x: Symbol, *axes: int) -> Symbol:
        return self.add(partial(specs.PermuteSpec, x, axes=axes), *(self.shape(x)[axis] for axis in axes))

    def take(self, x: Symbol, indices: np.ndarray, axis: int = -1) -> Symbol:
        """Neighbours become a slice."""
        axis, chosen = axis % len(self.shape(x)), tuple(indices.ravel().tolist())
        shape = self._resized(x, axis, len(chosen))
        if (np.diff(chosen) == 1).all():
            return self.add(partial(specs.SliceSpec, x, axis=axis, start=chosen[0], step=1), *shape)
        return self.add(partial(specs.TakeSpec, x, axis=axis, indices=chosen), *shape)

    def concat(self, parts: Sequence[Symbol]) -> Symbol:
        """Along the last axis."""
        axis, size = len(self.shape(parts[0])) - 1, sum(self.sizes(part)[-1] for part in parts)
        return self.add(partial(specs.ConcatSpec, tuple(parts), axis=axis), *self._resized(parts[0], axis, size))

    def _resized(self, x: Symbol, axis: int, size: int) -> Shape:
        return *self.shape(x)[:axis], size, *self.shape(x)[axis + 1 :]
