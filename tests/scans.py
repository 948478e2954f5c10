"""Scans for the kernels' tests, from one-token steps over the frontend's nodes."""

from tensorlift import specs
from tensorlift.frontend import canonical, ops, scans
from tensorlift.frontend.graph import Graph
from tests.sketch import Sketch, T


def scanned(tokens, step, rows, states, shared=(), scale=1.0):
    """`step(*rows, *shared, *states)` gives the output and then the next states. The other arguments are shapes."""
    sketch, graph = Sketch(tokens), Graph(canonical.simplify)
    symbols = {}

    def leaf(shape, symbol):
        symbols[node := graph.node("input", (), shape, symbol.name)] = symbol
        return node

    def per_token(shape):
        return leaf((T, *shape), sketch.reshape(sketch.rows(specs.product(shape), scale=scale), T, *shape))

    inputs, constants = [per_token(x) for x in rows], [leaf(x, sketch.weight(*x, scale=scale)) for x in shared]
    carried = [scans.carried(leaf(x, sketch.weight(*x, scale=n % 2)), 0, n) for n, x in enumerate(states)]
    output, *following = step(*(scans.row_of(x, 0, 0) for x in inputs), *constants, *carried)
    node = scans.over_tokens(output, dict(zip(carried, following, strict=True)), T, 0)
    operands, count = tuple(symbols[x] for x in node.inputs), len(node.attr.operands)
    sketch.add(lambda y: specs.ScanSpec(operands[:count], operands[count:], y, node.attr), *node.shape)
    return sketch


def delta_rule(tokens, heads, keys, values):
    def step(q, k, v, beta, state):
        state = state * 0.9 + k * ((v - ops.fold("sum", state * k, 1)) * beta)
        return ops.fold("sum", state * q, 1), state

    rows = (heads, keys, 1), (heads, keys, 1), (heads, 1, values), (heads, 1, 1)
    return scanned(tokens, step, rows, [(heads, keys, values)], scale=0.5 * keys**-0.5)


def running_softmax(tokens, channels):
    """Each state reads the others' old values."""

    def step(k, v, top, total, peak):
        largest = ops.maximum(peak - 0.1, k)
        kept, added = ops.exp(peak - 0.1 - largest), ops.exp(k - largest)
        top, total = top * kept + v * added, ops.maximum(total, 0) * kept + added
        return top / total + peak, top, total, largest

    return scanned(tokens, step, [(channels,)] * 2, [(channels,)] * 3)


def coupled(tokens, width):
    """Nothing is independent: it multiplies, transposes, slices and joins its states."""

    def step(x, weight, hidden, square):
        mixed = ops.tanh(ops.reshape(ops.unsqueeze(hidden, 0) @ weight, (2 * width,)) + x)
        hidden = ops.concat([ops.narrow(mixed, 0, 1, width - 1, step=2), ops.fold("amax", mixed, 0)], 0)
        square = ops.reshape(ops.transpose(square), (3, width)) * 0.5 + hidden
        return ops.fold("sum", square, 0) + ops.take(hidden, 0, [0, *range(width - 1)]), hidden, square

    return scanned(tokens, step, [(2 * width,)], [(width,), (3, width)], [(width, 2 * width)], scale=width**-0.5)
