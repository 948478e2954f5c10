"""Lowerings of the convolution and the held delta rule."""

from collections.abc import Sequence

from tensorlift.frontend import ops
from tensorlift.frontend.graph import Node
from tensorlift.frontend.lowering.table import Result, Unlowerable, fixed_size, lowers


@lowers("conv1d.default")
def _conv1d(
    out: Result,
    x: Node,
    weight: Node,
    bias: Node | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
) -> Node:
    if x.rank == 3 and weight.shape[1] != 1 and {weight.shape[2], *stride} == {1} and not any(padding):
        y = _mixing_channels(x, weight, groups)
        return y if bias is None else y + ops.unsqueeze(bias, -1)
    if x.rank != 3 or weight.shape[:2] != (x.shape[1], 1) or groups != x.shape[1] or {*stride, *dilation} != {1}:
        raise Unlowerable("it is not a convolution of each channel on its own, with a stride and a dilation of 1")
    before = padding[0]
    match x:
        case Node("concat", (Node("expand", (Node("scalar", (), 0),)) as zeros, unpadded), 2):
            x, before = unpadded, before + fixed_size(zeros.shape[2])
    y = x.graph.node("conv", (x, ops.reshape(weight, (groups, weight.shape[2]))), out.shape, before)
    return y if bias is None else y + ops.unsqueeze(bias, -1)


def _mixing_channels(x: Node, weight: Node, groups: int) -> Node:
    """A convolution with one tap is a linear layer for each group of channels."""
    (batch, _, tokens), outputs, depth = x.shape, fixed_size(weight.shape[0]), weight.shape[1]
    rows = ops.transpose(ops.reshape(x, (batch, groups, depth, tokens)))
    y = rows @ ops.transpose(ops.reshape(weight, (groups, outputs // groups, depth)))
    return ops.reshape(ops.transpose(y), (batch, outputs, tokens))


@lowers("tensorlift::held_gated_delta")
def _gated_delta(out: Result, q: Node, k: Node, v: Node, g: Node, beta: Node, scale: float) -> Node:
    return q.graph.node("gated_delta", (q, k, v, g, beta), out.shape, scale)
