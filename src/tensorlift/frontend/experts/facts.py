"""What a node's own structure says of its values."""

from math import prod

import numpy as np

from tensorlift import reference
from tensorlift.frontend.evaluate import evaluate
from tensorlift.frontend.graph import FOLD_OPS, LAYOUT_OPS, Node, ancestors
from tensorlift.frontend.rule import generic_spec
from tensorlift.specs import shape_at, token_axes

COMPARISONS = frozenset({"lt", "le", "eq"})
# Routing is a few ops deep. Looking further would walk the whole residual stream.
_DEPTH = 12


def sample_shape(node: Node) -> tuple[int, ...]:
    """Two tokens are enough to tell one token's elements from another's."""
    return shape_at(node.shape, 2)


def only_moves(node: Node) -> bool:
    """Whether this is a layout op on one tensor that treats all tokens alike."""
    if node.op in ("slice", "take"):
        return node.attr[0] not in token_axes(node.only_input.shape)
    return node.op in ("reshape", "expand", "permute")


def moved(node: Node, values: np.ndarray) -> np.ndarray:
    """Applies the node's layout op to a sample of its input."""
    return reference.apply(generic_spec(node), lambda _: values, sample_shape(node))


def source(node: Node) -> Node:
    """The node that layout ops made this one from."""
    return source(node.only_input) if only_moves(node) else node


def origins(node: Node) -> tuple[Node, np.ndarray]:
    """The node's source, and for each element its flat index there."""
    chain = []
    while only_moves(node):
        chain.append(node)
        node = node.only_input
    indices = np.arange(prod(sample_shape(node))).reshape(sample_shape(node))
    for layout in reversed(chain):
        indices = moved(layout, indices)
    return node, indices


def same_elements(first: Node, second: Node) -> bool:
    (root, indices), (other_root, other_indices) = origins(first), origins(second)
    return root is other_root and bool((indices == other_indices).all())


def known_values(node: Node) -> np.ndarray | None:
    """Of a constant that is the same for any number of tokens."""
    if not node.fixed or any(token_axes(x.shape) or (x.op == "constant" and x.attr.varies) for x in ancestors([node])):
        return None
    return evaluate(node, {})


def candidates(ids: Node) -> int | None:
    """If every element is an index that a top k gave, how many there were to choose from."""
    if ids.op == "top_k":
        *rows, count = ids.only_input.shape
        has_every_token = all(size > 0 if isinstance(size, int) else not size.plus for size in rows)
        return count if isinstance(count, int) and has_every_token else None
    sources = ids.inputs if ids.op in LAYOUT_OPS else ids.inputs[:1] if ids.op == "gather" else ()
    counts = [candidates(x) for x in sources]
    return max(filter(None, counts)) if counts and all(counts) else None


def are_distinct(ids: Node, axis: int) -> bool:
    """Whether the values along this axis are different places of one top k."""
    if ids.shape[axis] == 1:
        return True
    if source(ids).op != "top_k":
        return False
    root, indices = origins(ids)
    indices = np.sort(indices, axis)
    return bool(np.diff(indices, axis=axis).all() and not np.diff(indices // root.attr, axis=axis).any())


def negated(node: Node) -> Node | None:
    """The truth value of which this node is the opposite."""
    match node:
        case Node("add", (Node("mul", (truth, Node("scalar", (), -1))), Node("scalar", (), 1))) if is_truth(truth):
            return truth
    return None


def is_truth(node: Node) -> bool:
    if node.op in LAYOUT_OPS or node.op in ("amax", "min", "max"):
        return all(map(is_truth, node.inputs))
    return node.op in COMPARISONS or negated(node) is not None


def is_never_negative(node: Node, depth: int = _DEPTH) -> bool:
    match node:
        case Node("scalar", (), value):
            return value >= 0
        case Node("exp" | "sigmoid" | "abs" | "top_k"):
            return True
        case _ if is_truth(node):
            return True
        case Node("where", (_, *sources)):
            pass
        case Node("pow" | "gather", (base, _)):
            sources = [base]
        case Node(op) if op in LAYOUT_OPS | FOLD_OPS or op in ("add", "mul", "min", "max"):
            sources = list(node.inputs)
        case _:
            return False
    return depth > 0 and all(is_never_negative(x, depth - 1) for x in sources)


def is_whole(node: Node, depth: int = _DEPTH) -> bool:
    match node:
        case Node("scalar", (), value):
            return float(value).is_integer()
        case Node(op) if op in COMPARISONS or op == "top_k":
            return True
        case Node("where", (_, *sources)):
            pass
        case Node(op) if op in LAYOUT_OPS or op in ("add", "mul", "sum"):
            sources = list(node.inputs)
        case _:
            return False
    return depth > 0 and all(is_whole(x, depth - 1) for x in sources)
