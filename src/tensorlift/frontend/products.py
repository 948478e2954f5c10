"""Other spellings for the matrix products that no rule takes, and that mix no tokens."""

from math import prod

from tensorlift.frontend import ops
from tensorlift.frontend.constants import counting
from tensorlift.frontend.experts.picking import times_chosen
from tensorlift.frontend.graph import Node
from tensorlift.frontend.reshapes import ranked
from tensorlift.specs import shape_at, token_axes

# Of a product between one token's values. Its terms may be stored, for every token of a pass.
MOST_TERMS = 1 << 18


def within_tokens(product: Node) -> Node | None:
    left, right = product.inputs
    left_axes, right_axes = token_axes(left.shape), token_axes(right.shape)
    if len(token_axes(product.shape)) != 1 or left.rank - 1 in left_axes or right.rank - 2 in right_axes:
        return None
    if not right_axes:
        return _linear_layers(product)
    if not left_axes:
        return ops.transpose(ops.transpose(right) @ ops.transpose(left))
    if prod(shape_at(product.shape, 1)) * shape_at(left.shape, 1)[-1] > MOST_TERMS:
        return None
    terms = ops.unsqueeze(left, -2) * ops.unsqueeze(ops.transpose(right), -3)
    return ops.reshape(ops.fold("sum", terms, -1), product.shape)


def _linear_layers(product: Node) -> Node:
    """A matrix for each head or block is an expert that is always chosen."""
    x, weight = product.inputs
    if weight.op == "expand" and weight.only_input.shape[-2:] == weight.shape[-2:]:
        weight = weight.only_input
    batch = ranked(weight, product.rank).shape[:-2]
    count = prod(shape_at(batch, 0))
    if count == 1:
        return ops.expand(x @ ops.reshape(weight, weight.shape[-2:]), product.shape)
    ids = ops.reshape(x.graph.node("constant", (), (count,), counting(count)), (*batch, 1, 1))
    return ops.expand(times_chosen(x, ops.reshape(weight, (count, *weight.shape[-2:])), ids), product.shape)
