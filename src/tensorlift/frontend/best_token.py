"""The row of the token with the highest score, as a causal classifier takes the last one that is no padding.

No kernel gives a token's position. A scan instead keeps the best row so far, and the text's last token has the answer.
"""

from tensorlift.frontend import ops, scans
from tensorlift.frontend.graph import Node, Unlowered, apply
from tensorlift.specs import Tokens
from tensorlift.specs.indices import MAX_INDEX

_ONLY_AS_INDEX = Unlowered("argmax", "along the tokens, it may only pick a token's row, as in x[arange(1), best]", None)


def best_position(scores: Node) -> Node:
    """Of integer scores [1, T]. It is refused like any op without a lowering, unless only `row_at` reads it."""
    return scores.graph.node("unlowered", (scores,), (1,), _ONLY_AS_INDEX)


def is_best_position(index: Node) -> bool:
    return index.attr is _ONLY_AS_INDEX


def row_at(x: Node, position: Node) -> Node:
    """[1, ...] of x [1, T, ...]. Equal scores go to the earlier token, as in PyTorch."""
    graph, loop = x.graph, (x, position)
    row = scans.row_of(x, 1, loop)
    score = ops.reshape(scans.row_of(position.only_input, 1, loop), (1,) * row.rank)
    # No integer that compiles is as low.
    best = scans.carried(ops.expand(graph.lift(-2 * MAX_INDEX), score.shape), loop, 0)
    kept = scans.carried(ops.expand(graph.lift(0), row.shape), loop, 1)
    chosen = ops.where(apply("lt", best, score), row, kept)
    so_far = scans.over_tokens(chosen, {best: ops.maximum(best, score), kept: chosen}, Tokens(), loop)
    return ops.reshape(ops.pool("last", so_far), row.shape)
