"""What each spec asks of its operands' shapes and of its own fields. Plans and kernels take all this on trust."""

from collections.abc import Callable, Sequence
from itertools import zip_longest

from tensorlift import specs
from tensorlift.errors import BadValueError
from tensorlift.specs import Shape, Size, Spec, Symbol, Tokens, product, token_axes

ShapeOf = Callable[[Symbol], Shape]

T = Tokens()
_FLOAT32_MAX = 3.4028235e38
_ARITY = {"where": 3} | dict.fromkeys(("add", "mul", "pow", "max", "min", "lt", "le", "eq"), 2)
# Far above any real use. Kernels unroll powers and taps, and scale by a factor or by its inverse.
_MOST_EXPONENT, _MOST_TAPS, _MOST_FACTOR, _MOST_REACH = 1 << 16, 256, 1e30, 1 << 40


def need(condition: object, problem: str) -> None:
    if not condition:
        raise BadValueError(problem)


def spelled(shape: Shape) -> str:
    return f"[{', '.join(map(str, shape))}]"


def check_shapes(spec: Spec, shape_of: ShapeOf) -> None:
    """Every shape must have positive sizes, and one token axis at most. A scan's body is not looked into."""
    operands = _Operands(shape_of)
    operands.expect(spec.output, _result(spec, operands, shape_of(spec.output)))


class _Operands:
    def __init__(self, shape_of: ShapeOf) -> None:
        self.shape = shape_of

    def require(self, symbol: Symbol, condition: object, wanted: str) -> None:
        need(condition, f"{symbol} has the shape {spelled(self.shape(symbol))}, but must {wanted}")

    def expect(self, symbol: object, *shapes: Shape) -> None:
        """Of an operand that may be absent."""
        if isinstance(symbol, Symbol):
            self.require(symbol, self.shape(symbol) in shapes, f"be {' or '.join(map(spelled, shapes))}")

    def expect_size(self, symbol: Symbol | None, size: Size) -> None:
        if symbol:
            self.require(symbol, product(self.shape(symbol)) == size, f"have {size} elements")

    def fixed(self, symbol: Symbol, rank: int) -> list[int]:
        sizes = [size for size in self.shape(symbol) if isinstance(size, int)]
        self.require(symbol, len(sizes) == len(self.shape(symbol)) == rank, f"have {rank} axes of fixed size")
        return sizes

    def along(self, symbol: Symbol, axis: int) -> int:
        shape = self.shape(symbol)
        size = shape[axis] if -len(shape) <= axis < len(shape) else None
        self.require(symbol, isinstance(size, int), f"have a fixed size along axis {axis}")
        assert isinstance(size, int)
        return size

    def broadcast(self, symbols: Sequence[Symbol], *others: Shape) -> Shape:
        shapes = [*map(self.shape, symbols), *others]
        by_axis = [set(sizes) - {1} for sizes in zip_longest(*map(reversed, shapes), fillvalue=1)]
        need(all(len(sizes) < 2 for sizes in by_axis), f"{' and '.join(map(spelled, shapes))} do not broadcast")
        return tuple(sizes.pop() if sizes else 1 for sizes in reversed(by_axis))


def _result(spec: Spec, operands: _Operands, y: Shape) -> Shape:
    """The shape that the output must have. Where the operands leave some of that open, it is taken from y."""
    shape, along = operands.shape, operands.along
    match spec:
        case specs.LayoutSpec():
            return _layout(spec, operands, y)
        case specs.MapSpec():
            _check_map(spec)
            return operands.broadcast(spec.inputs)
        case specs.SwiGluSpec():
            operands.expect_size(spec.y, spec.total)
            return operands.broadcast(spec.inputs)
        case specs.FoldSpec(x=x):
            along(x, -1)
            return *shape(x)[:-1], 1
        case specs.L2NormSpec() | specs.ReductionSpec() | specs.LayerNormSpec():
            need(spec.cols > 0 and float(spec.eps or 0) <= _FLOAT32_MAX, "its `cols` or `eps` is out of range")
            for symbol in spec.x, spec.output:
                operands.expect_size(symbol, product([spec.rows, spec.cols]))
            for symbol in spec.inputs[1:]:
                operands.expect_size(symbol, spec.cols)
            return y
        case specs.RopeSpec(x=x):
            operands.require(x, along(x, -1) % 2 == 0, "end in an even size")
            operands.expect(x, operands.broadcast(spec.inputs))
            return shape(x)
        case specs.LinearSpec(x=x):
            outputs, depth = operands.fixed(spec.weight, 2)
            operands.expect(x, (*shape(x)[:-1], depth))
            operands.expect(spec.bias, (outputs,))
            return *shape(x)[:-1], outputs
        case specs.ExpertLinearSpec(ids=ids):
            _, outputs, depth = operands.fixed(spec.weight, 3)
            operands.expect(spec.x, (*shape(ids), 1, depth))
            return *shape(ids), 1, outputs
        case specs.EmbeddingSpec():
            return *shape(spec.ids), operands.fixed(spec.table, 2)[1]
        case specs.TopKSpec(x=x):
            need(1 <= spec.k <= along(x, -1), f"it takes the top {spec.k} of {along(x, -1)}")
            return *shape(x)[:-1], spec.k
        case specs.GatherSpec(x=x, indices=indices):
            along(x, -1)
            operands.expect(indices, (*shape(x)[:-1], along(indices, -1)))
            return shape(indices)
        case specs.AttentionSpec():
            return _attention(spec, operands)
        case specs.PoolSpec(x=x):
            operands.require(x, T in shape(x), "have an axis of size T")
            return tuple(1 if size == T else size for size in shape(x))
        case specs.CausalConvSpec():
            channels, taps = operands.fixed(spec.weight, 2)
            need(taps <= _MOST_TAPS, f"it has {taps} taps, and the limit is {_MOST_TAPS}")
            operands.expect(spec.x, (1, channels, T))
            return 1, channels, T
        case specs.GatedDeltaSpec():
            return _delta_rule(spec, operands)
        case specs.ScanSpec():
            return _scan(spec, operands)
    raise BadValueError("nothing is known of its operands, so it cannot be checked")


def _check_map(spec: specs.MapSpec) -> None:
    arity = _ARITY.get(spec.op, 1)
    need(len(spec.operands) == arity and spec.inputs, f"{spec.op} takes {arity} operands, not all of them numbers")
    need(all(isinstance(x, Symbol) or abs(x) <= _FLOAT32_MAX for x in spec.operands), "a number is beyond float32")
    if spec.op == "pow":
        exponent = spec.operands[1]
        is_usable = not isinstance(exponent, Symbol) and abs(exponent) <= _MOST_EXPONENT
        need(is_usable, f"an exponent must be a number of at most {_MOST_EXPONENT}")


def _layout(spec: specs.LayoutSpec, operands: _Operands, y: Shape) -> Shape:
    def resized(x: Symbol, axis: int, size: int) -> Shape:
        need(axis >= 0, f"its axis is {axis}")
        return *operands.shape(x)[:axis], size, *operands.shape(x)[axis + 1 :]

    match spec:
        case specs.ReshapeSpec():
            operands.expect_size(spec.x, product(y))
        case specs.ExpandSpec():
            return operands.broadcast([spec.x], y)
        case specs.PermuteSpec(x=x, axes=axes):
            need(sorted(axes) == list(range(len(operands.shape(x)))), f"its axes do not name each of {x}'s once")
            return tuple(operands.shape(x)[axis] for axis in axes)
        case specs.SliceSpec(x, _, axis, start, step):
            size, count = operands.along(x, axis), operands.along(spec.y, axis)
            is_inside = start >= 0 and 1 <= step <= _MOST_REACH and start + step * (count - 1) < size
            need(is_inside, f"{count} elements from {start} on, in steps of {step}, are not within {size}")
            return resized(x, axis, count)
        case specs.TakeSpec(x, _, axis, indices):
            size = operands.along(x, axis)
            need(all(0 <= index < size for index in indices), f"an index is outside 0 to {size - 1}")
            return resized(x, axis, len(indices))
        case specs.ConcatSpec(parts, _, axis):
            sizes = [operands.along(part, axis) for part in parts]
            for part, size in zip(parts, sizes, strict=True):
                operands.expect(part, resized(spec.y, axis, size))
            return resized(spec.y, axis, sum(sizes))
    return y


def _attention(spec: specs.AttentionSpec, operands: _Operands) -> Shape:
    q, k, v = map(operands.shape, (spec.q, spec.k, spec.v))
    for x in spec.q, spec.k, spec.v:
        operands.require(x, operands.shape(x)[-2:-1] == (T,), "be [..., T, size]")
    heads, key_heads = product(q[:-2]), product(k[:-2])
    need(heads == product([key_heads, spec.group]), f"{heads} query heads are not {key_heads} groups of {spec.group}")
    operands.expect(spec.k, (*k[:-1], q[-1]))
    operands.require(spec.v, product(v[:-2]) == key_heads, f"have {key_heads} heads")
    operands.expect(spec.sinks, (heads,), (heads, T))
    operands.expect(spec.slopes, (heads,))
    operands.expect(spec.key_bias, (heads, 1, T))
    if isinstance(spec.distance_bias, Symbol):
        distances = operands.along(spec.distance_bias, -1)
        operands.expect(spec.distance_bias, (heads, 1, distances), (heads, T, distances))
    if isinstance(spec.key_distance_bias, Symbol):
        need(spec.buckets, "its `key_distance_bias` has no buckets")
        operands.expect(spec.key_distance_bias, (heads, T, operands.along(spec.key_distance_bias, -1)))
    if isinstance(spec.buckets, tuple):
        _check_buckets(spec.buckets, [operands.along(x, -1) for x in (spec.distance_bias, spec.key_distance_bias) if x])
    for name, reach in ("window", spec.mask.window), ("chunk", spec.mask.chunk), ("reach ahead", spec.mask.ahead):
        need(reach is None or 1 <= reach <= _MOST_REACH, f"its {name} is {reach} tokens")
    need(abs(spec.scale) <= _MOST_FACTOR, f"its scale is {spec.scale}")
    need(spec.softcap is None or 1 / _MOST_FACTOR <= spec.softcap <= _MOST_FACTOR, f"its softcap is {spec.softcap}")
    return *q[:-1], v[-1]


def _check_buckets(buckets: tuple[int, ...], table_sizes: list[int]) -> None:
    need(len(buckets) % 2, f"it has {len(buckets)} buckets, and must have as many for each side of distance 0")
    need(len(set(table_sizes)) == 1, "its buckets need a table of distances, or two of one size")
    need(0 <= min(buckets) <= max(buckets) < table_sizes[0], f"a bucket is outside 0 to {table_sizes[0] - 1}")


def _delta_rule(spec: specs.GatedDeltaSpec, operands: _Operands) -> Shape:
    (key_heads, key_size), (heads, size) = ([operands.along(x, 2), operands.along(x, 3)] for x in (spec.k, spec.v))
    need(heads % key_heads == 0, f"{heads} value heads cannot share {key_heads} key heads")
    need(abs(spec.scale) <= _MOST_FACTOR, f"its scale is {spec.scale}")
    for x in spec.q, spec.k:
        operands.expect(x, (1, T, key_heads, key_size))
    for x in spec.g, spec.beta:
        operands.expect(x, (1, T, heads))
    operands.expect(spec.v, (1, T, heads, size))
    return 1, T, heads, size


def _scan(spec: specs.ScanSpec, operands: _Operands) -> Shape:
    body, shapes = spec.body, dict(spec.body.shapes)
    need(len(spec.operands) == len(body.operands), "it has not as many operands as its body")
    need(len(spec.initial) == len(body.states) == len(body.next_states) > 0, "its states do not pair up")
    for given, own in zip(spec.operands, body.operands, strict=True):
        operands.expect(given, (T, *shapes[own]) if token_axes(operands.shape(given)) else shapes[own])
    for first, state, following in zip(spec.initial, body.states, body.next_states, strict=True):
        operands.expect(first, shapes[state])
        need(shapes[following] == shapes[state], f"the state {state} changes its shape")
    return T, *shapes[body.output]
