"""Between tokens [T, H] and their experts' rows [T·K, H]. The rows places[t] belong to token t alone."""

from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.ops.arrays import Array
from tensorlift.backends.cpu.ops.rows import dot
from tensorlift.backends.cpu.values import Variable


def combine_rows(k: Kernel, y: Array, rows: Array, places: Array, weights: Array | None) -> None:
    tokens, choices = places.shape
    for token in k.share(tokens):
        for lanes in k.vectors(y.shape[1]):
            total = Variable(k.vector(0.0))
            for choice in k.range(choices):
                row = rows.at(places.at(token, choice)[0])[lanes]
                total.value += row * weights.at(token, choice)[0] if weights else row
            y.at(token)[lanes] = total.value


def combine_rows_backward(
    k: Kernel, drows: Array | None, dweights: Array | None, dy: Array, rows: Array, places: Array, weights: Array | None
) -> None:
    (tokens, choices), cols = places.shape, dy.shape[1]
    for token in k.share(tokens):
        for choice in k.range(choices):
            place, gradient = places.at(token, choice)[0], dy.at(token)
            if dweights:
                dweights.at(token, choice)[0] = dot(k, cols, gradient, rows.at(place))
            if drows:
                weight = weights.at(token, choice)[0] if weights else 1.0
                for lanes in k.vectors(cols):
                    drows.at(place)[lanes] = gradient[lanes] * weight
