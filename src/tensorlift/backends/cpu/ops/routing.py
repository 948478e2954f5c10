"""Between tokens [T, H] and their experts' rows x [T·K, H]. The rows x[places[t]] belong to token t alone."""

from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.kernels.matrices import dot
from tensorlift.backends.cpu.ops.arrays import Array
from tensorlift.backends.cpu.values import Int, Variable


def combine_rows(k: Kernel, y: Array, x: Array, places: Array, weights: Array | None, choices: Int) -> None:
    for token in k.share(y.shape[0]):
        for lanes in k.vectors(y.shape[1]):
            total = Variable(k.vector(0.0))
            for choice in k.range(choices):
                row = x.at(places.at(token, choice)[0])[lanes]
                total.value += row * weights.at(token, choice)[0] if weights else row
            y.at(token)[lanes] = total.value


def combine_rows_backward(
    k: Kernel,
    dx: Array | None,
    dweights: Array | None,
    dy: Array,
    x: Array | None,
    places: Array,
    weights: Array | None,
    choices: Int,
) -> None:
    tokens, cols = dy.shape
    for token in k.share(tokens):
        for choice in k.range(choices):
            place, gradient = places.at(token, choice)[0], dy.at(token)
            if dweights and x:
                dweights.at(token, choice)[0] = dot(k, cols, gradient, x.at(place))
            if dx:
                weight = weights.at(token, choice)[0] if weights else 1.0
                for lanes in k.vectors(cols):
                    dx.at(place)[lanes] = gradient[lanes] * weight
