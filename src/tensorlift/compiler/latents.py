"""Latent attention: each head's values, and its own part of the keys, are linear in one narrow row c for each token.

With r as the part of the key that all heads share, and q cut to match, the up-projections K and V can be absorbed:

    score   q₁·(K c) + q₂·r  =  (Kᵀq₁)·c + q₂·r
    output  Σ weight·(V c)   =  V (Σ weight·c)

Attention then has one key head [c, r] whose values are c, and a cache need hold no more. Each head's Kᵀ and V run as
experts that are always chosen, so they are quantised, calibrated and exported as any others are.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from tensorlift import specs
from tensorlift.compiler.rewriting import Rewriter
from tensorlift.reference.layout import rearrange
from tensorlift.specs import AttentionSpec, ExpertLinearSpec, LinearSpec, Program, Symbol, Tokens, token_axes

T = Tokens()
# An element's place is the number of its source, above so many bits for its column there.
_COLUMN_BITS = 32


def absorbed(program: Program) -> tuple[Program, dict[Symbol, np.ndarray]]:
    """With the constants that it gains. An encoder has no cache to make smaller, so it stays as it is."""
    if program.is_encoder:
        return program, {}
    edit = Rewriter(program)
    sources = _Sources(edit)
    for spec in edit.specs():
        if isinstance(spec, AttentionSpec) and (found := _recognise(edit, sources, spec)):
            edit.replace_with(_absorb(edit, spec, found))
    return edit.finish()[0], edit.constants


def expanded(program: Program, read: Callable[[Symbol], object]) -> tuple[Program, list[int]]:
    """The reverse, for a backend without kernels for so wide a head. With the old position of each spec."""
    edit = Rewriter(program)
    for spec in edit.specs():
        if isinstance(spec, ExpertLinearSpec) and (y := _expand(edit, spec, read)):
            edit.replace_with(y)
    return edit.finish()


class _Part(NamedTuple):
    """Some of the elements that one token has of a value, counted in row-major order."""

    source: Symbol
    columns: np.ndarray


class _Sources:
    """Follows each element back through the layout specs, to the value that it was taken from."""

    def __init__(self, edit: Rewriter) -> None:
        self._edit = edit
        self._symbols: list[Symbol] = []
        self._places: dict[Symbol, np.ndarray] = {}

    def places(self, symbol: Symbol) -> np.ndarray:
        """In the symbol's shape for one token."""
        edit, pending = self._edit, [symbol]
        while pending:  # A chain of layout specs may be longer than Python's stack.
            spec, shape = edit.writers.get(x := pending.pop()), edit.sizes(x)
            if x in self._places:
                continue
            if not (isinstance(spec, specs.LayoutSpec) and all(token_axes(edit.shape(y)) for y in spec.inputs)):
                self._places[x] = (len(self._symbols) << _COLUMN_BITS) + np.arange(math.prod(shape)).reshape(shape)
                self._symbols.append(x)
            elif missing := [y for y in spec.inputs if y not in self._places]:
                pending += [x, *missing]
            else:
                self._places[x] = rearrange(spec, self._places.__getitem__, shape)
        return self._places[symbol]

    def parts(self, places: np.ndarray) -> list[_Part]:
        """Cut along the last axis wherever the source changes."""
        numbers, columns = np.divmod(places.ravel(), 1 << _COLUMN_BITS)
        starts = np.flatnonzero(np.diff(numbers, prepend=-1))
        return list(map(_Part, (self._symbols[n] for n in numbers[starts]), np.split(columns, starts[1:])))


class _Latent(NamedTuple):
    row: Symbol
    keys: _Part  # rows of a weight, head after head
    values: _Part
    shared: list[_Part]
    is_shared: np.ndarray  # for each column of a key


def _recognise(edit: Rewriter, sources: _Sources, spec: AttentionSpec) -> _Latent | None:
    keys, values = (sources.places(x).reshape(-1, edit.sizes(x)[-1]) for x in (spec.k, spec.v))
    is_shared = (keys == keys[0]).all(0)
    if is_shared.all() or not is_shared.any():
        return None

    own = keys[:, ~is_shared]

    def is_narrow(row: Symbol) -> bool:
        return math.prod(edit.sizes(row)) < own.size + values.size

    key_parts, value_parts = sources.parts(own), sources.parts(values)
    match [edit.writers.get(part.source) for part in key_parts], [edit.writers.get(x.source) for x in value_parts]:
        case [LinearSpec(row, key_weight, bias=None)], [LinearSpec(other, value_weight, bias=None)] if (
            row == other and specs.product(edit.shape(row)[:-1]) == T
        ):
            up = _Part(key_weight, key_parts[0].columns), _Part(value_weight, value_parts[0].columns)
            return _Latent(row, *up, sources.parts(keys[0, is_shared]), is_shared) if is_narrow(row) else None
    if (root := _linear_root(edit, [part.source for part in key_parts + value_parts])) and is_narrow(root):
        edit.notify(
            "this latent attention caches its expanded keys and values, since they are not plain projections.",
            "Make each of them one linear layer of the latent, with no bias. Merge any adapter into it.",
        )
    return None


def _linear_root(edit: Rewriter, symbols: list[Symbol]) -> Symbol | None:
    """The one value of the tokens that these are affine in, if there is one."""
    roots, seen = set(), set(symbols)
    while symbols:
        spec = edit.writers.get(symbol := symbols.pop())
        operands = [x for x in spec.inputs if token_axes(edit.shape(x))] if spec else []
        is_affine = isinstance(spec, specs.MapSpec) and (spec.op == "add" or (spec.op == "mul" and len(operands) == 1))
        if is_affine or isinstance(spec, LinearSpec | specs.LayoutSpec):
            symbols += set(operands) - seen
            seen.update(operands)
        else:
            roots.add(symbol)
    return roots.pop() if len(roots) == 1 else None


def _absorb(edit: Rewriter, spec: AttentionSpec, latent: _Latent) -> Symbol:
    *heads, _, _ = edit.sizes(spec.q)
    key_heads, size = math.prod(heads) // spec.group, edit.sizes(latent.row)[-1]
    ids = edit.expand(edit.integers(_key_heads(heads, spec.group)), *heads, T)

    def cube(rows: _Part) -> Symbol:
        return edit.reshape(edit.take(*rows, axis=0), key_heads, len(rows.columns) // key_heads, size)

    def by_head(x: Symbol, weight: Symbol) -> Symbol:
        _, outputs, depth = edit.sizes(weight)
        make = partial(ExpertLinearSpec, edit.reshape(x, *heads, T, 1, depth), ids, weight)
        return edit.reshape(edit.add(make, *heads, T, 1, outputs), *heads, T, outputs)

    parts = [edit.reshape(latent.row, T, size), *(_columns(edit, part) for part in latent.shared)]
    joined = edit.concat(parts)
    # The copy is contiguous wherever the parts lie, so that the values are a view of the keys.
    k = edit.add(partial(specs.MapSpec, "mul", (joined, 1.0)), *edit.shape(joined))
    own, shared = (edit.take(spec.q, np.flatnonzero(x)) for x in (~latent.is_shared, latent.is_shared))
    q = edit.concat([by_head(own, edit.permute(cube(latent.keys), 0, 2, 1)), shared])
    attention = partial(replace, spec, q=q, k=k, v=edit.take(k, np.arange(size)), group=math.prod(heads))
    return by_head(edit.add(attention, *heads, T, size), cube(latent.values))


def _key_heads(heads: list[int], group: int) -> np.ndarray:
    """Of each query head."""
    return np.arange(math.prod(heads)).reshape(*heads, 1) // group


def _columns(edit: Rewriter, part: _Part) -> Symbol:
    """As [T, columns]."""
    sizes, (axis,) = edit.sizes(part.source), token_axes(edit.shape(part.source))
    before, after = math.prod(sizes[:axis]), math.prod(sizes[axis:])
    by_token = edit.permute(edit.reshape(part.source, before, T, after), 1, 0, 2)
    return edit.take(edit.reshape(by_token, T, before * after), part.columns)


def _expand(edit: Rewriter, up: ExpertLinearSpec, read: Callable[[Symbol], object]) -> Symbol | None:
    """The result of `up`, if it ends what `_absorb` makes. An export may hold anything, so all of that is checked."""

    def before_reshape(symbol: Symbol) -> specs.Spec | None:
        spec = edit.writers.get(symbol)
        return edit.writers.get(spec.x) if isinstance(spec, specs.ReshapeSpec) else None

    if not isinstance(spec := before_reshape(up.x), AttentionSpec):
        return None
    *heads, _, width = edit.sizes(spec.q)
    key_heads, value_size, size = edit.sizes(up.weight)
    match edit.writers.get(spec.q), edit.writers.get(spec.v), edit.writers.get(up.ids):
        case specs.ConcatSpec((first, rest), _, axis), specs.SliceSpec(spec.k, _, 1, 0, 1), specs.ExpandSpec(ids):
            down, group = before_reshape(first), math.prod(heads) // key_heads
        case _:
            return None
    if not (
        isinstance(down, ExpertLinearSpec)
        and (down.ids, edit.sizes(down.weight)[:2]) == (up.ids, (key_heads, size))
        and (edit.shape(up.ids), edit.shape(spec.k)) == ((*heads, T), (T, width))
        and (axis, edit.sizes(first)[-1], group * key_heads) == (len(heads) + 1, size, spec.group)
        and edit.program[ids].role == "constant"
        and not token_axes(edit.shape(ids))
        and np.array_equal(np.asarray(read(ids)), _key_heads(heads, group))
    ):
        return None

    def projected(cube: Symbol) -> Symbol:
        outputs = edit.sizes(cube)[1]
        weight = edit.reshape(cube, key_heads * outputs, size)
        y = edit.add(partial(LinearSpec, edit.take(spec.k, np.arange(size)), weight), T, key_heads * outputs)
        return edit.permute(edit.reshape(y, T, key_heads, outputs), 1, 0, 2)

    q = edit.concat([edit.reshape(down.x, *heads, T, edit.sizes(down.x)[-1]), rest])
    shared = edit.expand(edit.take(spec.k, np.arange(size, width)), key_heads, T, width - size)
    k, v = edit.concat([projected(edit.permute(down.weight, 0, 2, 1)), shared]), projected(up.weight)
    times = key_heads * (edit.sizes(k)[-1] + value_size) / width
    edit.notify(
        f"on this device, latent attention caches its expanded keys and values, {times:.1f} times the latent's size.",
        "On the CPU, it caches only the latent.",
    )
    return edit.add(partial(replace, spec, q=q, k=k, v=v, group=group), *heads, T, value_size)
