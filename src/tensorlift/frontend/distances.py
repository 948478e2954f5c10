"""Turns a bias for each pair of tokens into a table over their distances.

Under a causal mask, a table's columns are the distances 0, 1, 2 …. With keys on both sides, they are buckets: sets of
distances that no fixed value in any of the attention's biases tells apart.
"""

from collections.abc import Callable

import numpy as np

from tensorlift.frontend import ops
from tensorlift.frontend.constants import stored
from tensorlift.frontend.evaluate import evaluate
from tensorlift.frontend.graph import Graph, Node
from tensorlift.frontend.pairs import is_pair, profile
from tensorlift.frontend.rewriting import NotResizable, resized, rewritten
from tensorlift.frontend.rule import NearMiss
from tensorlift.frontend.terms import fixed_pairs, operands_of, with_pairs_replaced
from tensorlift.specs import Mask, shape_at, size_at, token_axes

# Each token of a pass holds this many numbers for each head.
MOST_OWN_DISTANCES = 4096


def shared_constant(graph: Graph, values: np.ndarray, dtype: str = "float32") -> Node:
    """Layers with equal tables share one."""
    known, key = graph.facts, (stored, values.shape, values.tobytes(), dtype)
    if key not in known:
        graph.dtype = dtype
        known[key] = graph.node("constant", (), values.shape, stored(values))
    graph.dtype = "float32"
    return known[key]


def table_of(pairs: Node, key_axis: int, mask: Mask, context: int) -> np.ndarray:
    """Shaped as the fixed node, but with one query and with distances for keys."""
    query_axis = other_axis(pairs, key_axis)
    order = [*(axis for axis in range(pairs.rank) if axis not in (query_axis, key_axis)), query_axis, key_axis]
    ordered = ops.permute(pairs, order)
    values = profile(ordered, mask, context).values
    return values.reshape(*shape_at(ordered.shape[:-2], 1), 1, -1).transpose(np.argsort(order))


def other_axis(pairs: Node, token_axis: int) -> int:
    (other,) = set(token_axes(pairs.shape)) - {token_axis}
    return other


def over_distances(term: Node, mask: Mask, context: int) -> Node:
    """[heads or 1, queries or 1, distances], of a term under a causal mask."""
    count = max((table_of(x, axis, mask, context).shape[axis] for x, axis in fixed_pairs(term)), default=1)
    columns = np.arange(count)
    return _tabulated(term, count, lambda x, axis: table_of(x, axis, mask, context).take(columns, axis, mode="clip"))


class Buckets:
    """Of the biases of one attention that sees both sides. `of_distances` has the bucket of each from −n to n."""

    def __init__(
        self, tables: list[np.ndarray], of_queries: list[Node], of_keys: list[Node], mask: Mask, context: int
    ) -> None:
        """`tables` are [heads, distances]. The terms read the values of only the query, or of only the key."""
        self._mask, self._context = mask, context
        read = [(self._table(x, axis), axis) for term in of_queries for x, axis in fixed_pairs(term)]
        read += [(self._key_table(x, axis), axis) for term in of_keys for x, axis in fixed_pairs(ops.transpose(term))]
        rows = [np.zeros((1, 1)), *tables, *(np.moveaxis(x, axis, -1).reshape(-1, x.shape[axis]) for x, axis in read)]
        reach = max(x.shape[1] for x in rows) // 2
        distances = np.arange(-reach, reach + 1)
        columns = np.concatenate([_at(distances, x, 1) for x in rows])
        _, first, buckets = np.unique(columns, return_index=True, return_inverse=True, axis=1)
        self.of_distances: tuple[int, ...] = tuple(buckets.ravel().tolist())
        self._samples = distances[first]  # one distance of each bucket

    def of_table(self, table: np.ndarray) -> np.ndarray:
        return _at(self._samples, table, 1)

    def of_queries(self, term: Node) -> Node:
        """[heads or 1, queries or 1, buckets]"""
        return self._tabulated(term, self._table)

    def of_keys(self, term: Node) -> Node:
        """[heads or 1, keys, buckets]"""
        return self._tabulated(ops.transpose(term), self._key_table)

    def _tabulated(self, term: Node, table: Callable[[Node, int], np.ndarray]) -> Node:
        found = _tabulated(term, len(self._samples), lambda x, axis: _at(self._samples, table(x, axis), axis))
        return _scaled_early(found)

    def _table(self, pairs: Node, key_axis: int) -> np.ndarray:
        return table_of(pairs, key_axis, self._mask, self._context)

    def _key_table(self, pairs: Node, query_axis: int) -> np.ndarray:
        """With one key, and with distances for queries."""
        key_axis = other_axis(pairs, query_axis)
        return self._table(pairs, key_axis).swapaxes(query_axis, key_axis)


def _at(distances: np.ndarray, table: np.ndarray, axis: int) -> np.ndarray:
    """The table has distance 0 in its middle."""
    return table.take(distances + table.shape[axis] // 2, axis, mode="clip")


def _tabulated(term: Node, count: int, columns_of: Callable[[Node, int], np.ndarray]) -> Node:
    """The term with `count` columns for its last axis. `columns_of` gives those of each fixed value for pairs."""
    operands = [x for x in operands_of(term) if not is_pair(x)]
    is_per_token = any(token_axes(x.shape) for x in operands)
    if is_per_token and count > MOST_OWN_DISTANCES:
        raise NearMiss(f"each query has a bias of its own for more than {MOST_OWN_DISTANCES:,} distances. Clamp them")

    def tabulated(x: Node, axis: int) -> Node:
        return shared_constant(x.graph, columns_of(x, axis), x.dtype)

    (table,) = rewritten([with_pairs_replaced(term, -1, count, tabulated)], _gather_as_take, stop_at=operands)
    if is_per_token or table.shape[-2] == 1:
        return table
    return resized(table, -2, 1, lambda x, axis: None)


def _gather_as_take(node: Node) -> Node | None:
    match node:
        case Node("gather", (x, Node("expand", (indices,)))) if indices.fixed:
            values = evaluate(indices, {}).reshape(-1, size_at(node.shape[-1], 1))
            if (values != values[0]).any() or not 0 <= values.min() <= values.max() < size_at(x.shape[-1], 1):
                raise NearMiss("its table of distances is read differently in each head, or outside its rows")
            columns = values[0].astype(int).tolist()
            return _taken_early(x, columns) if x.graph.is_encoder else ops.take(x, -1, columns)
    return None


def _scaled_early(table: Node) -> Node:
    """Moves a factor from the product of each token with some weights to those weights."""
    match table:
        case Node("permute", (x,), axes):
            return ops.permute(_scaled_early(x), axes)
        case Node("mul", (Node("permute", (x,), axes), Node("scalar") as factor)):
            return ops.permute(_scaled_early(x * factor), axes)
        case Node("mul", (Node("reshape", (x,)), Node("scalar") as factor)):
            return ops.reshape(_scaled_early(x * factor), table.shape)
        case Node("mul", (Node("matmul", (x, weights)), Node("scalar") as factor)) if not token_axes(weights.shape):
            return x @ (weights * factor)
    return table


def _taken_early(x: Node, columns: list[int]) -> Node:
    """Takes the columns from the weights that x is made of, if it can, so that no token computes or copies others."""

    def of_weights(node: Node, axis: int) -> Node | None:
        return None if token_axes(node.shape) else ops.take(node, axis, columns)

    try:
        return resized(x, -1, len(columns), of_weights)
    except NotResizable:
        return ops.take(x, -1, columns)
