"""Canonical form, so that one rule covers many spellings. Every node passes through `simplify` as it is made.

Subtraction, division, negation and roots are already sums, products and powers. Sums and products stay binary, as
they were written, and the matcher looks through their association.
"""

import math

from tensorlift.frontend import ops
from tensorlift.frontend.graph import COMMUTATIVE_OPS, FOLD_OPS, LAYOUT_OPS, MAP_OPS, Node, apply
from tensorlift.frontend.recipes import Recipe
from tensorlift.frontend.reshapes import regrouped
from tensorlift.frontend.trace import name_of
from tensorlift.reference.pointwise import apply_map
from tensorlift.specs import Shape, token_axes
from tensorlift.specs.causality import size_before_tokens

_ZEROS = ("zeros", "new_zeros", "zeros_like")
_FILLS = ("full", "new_full", "full_like")
_KEEP_VALUES = ("clone", "alias", "view", "reshape", "flatten", "squeeze", "unsqueeze", "expand", "to", "_to_copy")


def simplify(node: Node) -> Node | None:
    if node.op in MAP_OPS:
        return _simplify_operands(node) or _simplify_arithmetic(node)
    if node.op in LAYOUT_OPS:
        return _simplify_layout(node)
    match node:
        case Node("constant") if "float" in node.dtype and token_axes(node.shape) and fill_value(node) == 0:
            # As a table over positions, what a loop adds its results to would be stored for the whole context.
            return ops.expand(node.graph.lift(0), node.shape)
        case Node("sum" | "matmul", (x, *_)) if 0 in x.shape and 0 not in node.shape:
            return ops.expand(node.graph.lift(0), node.shape)
        case Node("sum", (Node("mul", (Node("pow") as power, Node("scalar") as factor)),), axis):
            return ops.fold("sum", power, axis) * factor
    return None


def fill_value(node: Node) -> float | None:
    """The number that the code filled this tensor with, if that is a scalar, zero or minus infinity."""
    if node.op != "constant":
        return fill_value(node.only_input) if node.op == "expand" else node.attr if node.op == "scalar" else None
    recipe = node.attr.recipe
    while name_of(recipe.op) in _KEEP_VALUES and isinstance(recipe.args[0], Recipe):
        recipe = recipe.args[0]
    name = name_of(recipe.op)
    if name in _ZEROS:
        return 0.0
    # Any type holds these exactly.
    value = recipe.args[-1] if name in _FILLS and isinstance(recipe.args[-1], int | float) else None
    return value if value == 0 or (value == -math.inf and "float" in node.dtype) else None


def _simplify_operands(node: Node) -> Node | None:
    inputs = node.inputs
    if all(x.op == "scalar" for x in inputs):
        return node.graph.lift(float(apply_map(node.op, *(x.attr for x in inputs))))
    if any(x.op == "expand" for x in inputs):
        return ops.expand(apply(node.op, *(x.only_input if x.op == "expand" else x for x in inputs)), node.shape)
    if node.op in COMMUTATIVE_OPS:
        ordered = tuple(sorted(inputs, key=lambda x: (x.op.startswith("scalar"), x.index)))
        if ordered != inputs:
            return apply(node.op, *ordered)
    return None


def _simplify_arithmetic(node: Node) -> Node | None:
    match node:
        case Node("add", (x, Node("scalar", (), 0))) | Node("mul" | "pow", (x, Node("scalar", (), 1))):
            return x
        case Node("mul", (Node("mul", (x, Node("scalar") as first)), Node("scalar") as second)):
            return x * (first * second)
        case Node("mul", (x, y)) if x is y:
            return x**2
        case Node("pow", (Node("abs", (x,)), Node("scalar", (), 2))):
            return x**2
        case Node("pow", (Node("pow", (x, Node("scalar", (), p))), Node("scalar", (), q))):
            if -1 in (p, q) or _is_never_negative(x):
                return x ** (p * q)
        case Node("pow", (Node("add", (Node("exp", (x,)), Node("scalar", (), 1))), Node("scalar", (), -1))):
            return ops.sigmoid(-x)
    return None


def _is_never_negative(node: Node) -> bool:
    match node:
        case Node("scalar", (), value):
            return value >= 0
        case Node("pow", (_, Node("scalar", (), 2))):
            return True
        case Node("sum", operands) | Node("add" | "mul", (_, Node("scalar")) as operands):
            return all(map(_is_never_negative, operands))
    return False


def _simplify_layout(node: Node) -> Node | None:
    match node:
        case Node("reshape" | "expand" | "concat", (x,)) | Node("slice", (x,), (_, 0, 1)) if x.shape == node.shape:
            return x
        case Node("permute", (x,), axes) if list(axes) == sorted(axes):
            return x
        case Node(_, (Node("scalar") as x,)) if node.op != "expand":
            return ops.expand(x, node.shape)
        case Node(_, (Node("expand", (Node("scalar") as x,)),)):
            return ops.expand(x, node.shape)
        case Node("reshape", (Node("reshape", (x,)),)):
            return ops.reshape(x, node.shape)
        case Node("expand", (Node("expand", (x,)),)):
            return ops.expand(x, node.shape)
        case Node("permute", (Node("permute", (x,), inner),), outer):
            return ops.permute(x, (inner[axis] for axis in outer))
        case Node("reshape", (x,)) if x.op in MAP_OPS and (parted := _with_tokens_apart(x, node.shape)):
            return parted
        case Node("reshape", (x,)):
            return _with_kept_axis(x, node.shape)
        case Node("slice", (Node("conv", inputs, padding),), (2, 0, 1)):
            return node.graph.node("conv", inputs, node.shape, padding)
        case Node("slice", (x,), (2, 0, 1)) if _follows_conv(x):
            # Moves a cut of surplus tokens towards the convolution that made them.
            axis = 2 - x.rank
            cut = (
                ops.narrow(y, axis, 0, node.shape[axis]) if y.shape[axis:][:1] == x.shape[axis:][:1] else y
                for y in x.inputs
            )
            return apply(x.op, *cut)
        case Node("slice", (Node("permute", (x,), axes),), (axis, 0, 1)) if axes[axis] == 2 and _follows_conv(x):
            return ops.permute(ops.narrow(x, 2, 0, node.shape[axis]), axes)
        case Node("slice", (Node("concat") as x,), (axis, start, 1)) if axis == x.attr:
            count = node.shape[axis]
            return _within_parts(x, start, count) if isinstance(count, int) else None
        case Node("concat", parts, axis):
            return _rejoined(parts, axis, node.shape)
    return None


def _follows_conv(node: Node, depth: int = 6) -> bool:
    return node.op == "conv" or (
        depth > 0 and node.op in MAP_OPS and any(_follows_conv(x, depth - 1) for x in node.inputs)
    )


def _within_parts(joined: Node, start: int, count: int) -> Node | None:
    """A slice of a concatenation reads only the parts that it overlaps."""
    axis, pieces, end = joined.attr, [], start + count
    for part in joined.inputs:
        size = part.shape[axis]
        if not isinstance(size, int):
            return None
        if (overlap := min(end, size) - max(start, 0)) > 0:
            pieces.append(ops.narrow(part, axis, max(start, 0), overlap))
        start, end = start - size, end - size
    return ops.concat(pieces, axis) if pieces else None


def _with_tokens_apart(node: Node, shape: Shape) -> Node | None:
    """A map on [experts · tokens, width] that is then viewed as [experts, tokens, width] is a map on such views."""
    if len(token_axes(shape)) != 1 or len(token_axes(node.shape)) != 1:
        return None
    if size_before_tokens(node.shape) == size_before_tokens(shape):
        return None
    operands = []
    for x in node.inputs:
        expanded, reshaped = regrouped((1,) * (node.rank - x.rank) + x.shape, node.shape, shape)
        operands.append(x if x.op == "scalar" else ops.reshape(ops.expand(x, expanded), reshaped))
    return apply(node.op, *operands)


def _with_kept_axis(node: Node, shape: Shape) -> Node | None:
    """f(fold(x) with its axis dropped), given that axis back, is f(fold(x))."""
    match node:
        case Node("reshape", (x,)) if x.shape == shape and _is_of_fold(x):
            return x
        case Node(op, (x, *others)) if op in MAP_OPS and all(y.op == "scalar" for y in others):
            kept = _with_kept_axis(x, shape)
            return kept and apply(op, kept, *others)
    return None


def _is_of_fold(node: Node) -> bool:
    match node:
        case Node(op, (x, *others)) if op in MAP_OPS and all(y.op == "scalar" for y in others):
            return _is_of_fold(x)
    return node.op in FOLD_OPS


def _rejoined(parts: tuple[Node, ...], axis: int, shape: Shape) -> Node | None:
    """Adjacent slices of one tensor, joined again, are a slice of it."""
    if not all(part.op == "slice" and part.inputs == parts[0].inputs for part in parts):
        return None
    _, start, _ = parts[0].attr
    end = start
    for part in parts:
        count = part.shape[axis]
        if part.attr != (axis, end, 1) or not isinstance(count, int):
            return None
        end += count
    return ops.narrow(parts[0].only_input, axis, start, shape[axis])
