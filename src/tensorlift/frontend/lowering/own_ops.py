"""Lowerings of `tensorlift.ops`, so that a model that trains with them also loads. Each is the op's formula."""

from tensorlift.frontend import ops
from tensorlift.frontend.graph import Node
from tensorlift.frontend.lowering.table import Result, Unlowerable, fixed_size, lowers

# The delta rule's, for `use_qk_l2norm_in_kernel`.
_L2_EPS = 1e-6


@lowers("tensorlift::swiglu")
def _swiglu(gate: Node, up: Node) -> Node:
    return ops.silu(gate) * up


@lowers("tensorlift::l2norm")
def _l2norm(x: Node, eps: float, heads: int = 1) -> Node:
    rows = x if heads == 1 else ops.reshape(x, (*x.shape[:-1], heads, fixed_size(x.shape[-1]) // heads))
    return ops.reshape(rows * ops.rsqrt(ops.fold("sum", rows * rows, -1) + eps), x.shape)


@lowers("tensorlift::rms_norm")
def _rms_norm(x: Node, weight: Node | None, eps: float, offset: float) -> Node:
    y = x * ops.rsqrt(ops.fold("sum", x * x, -1) / fixed_size(x.shape[-1]) + eps)
    return y if weight is None else y * (weight + offset if offset else weight)


@lowers("tensorlift::softmax")
def _softmax(x: Node) -> Node:
    powers = ops.exp(x - ops.fold("amax", x, -1))
    return powers / ops.fold("sum", powers, -1)


@lowers("tensorlift::causal_conv")
def _causal_conv(out: Result, x: Node, weight: Node, bias: Node | None, silu: bool, seq_idx: Node | None) -> Node:
    if seq_idx is not None:
        raise Unlowerable("a loaded model runs each sequence on its own, so `seq_idx` must be None")
    y = x.graph.node("conv", (x, weight), out.shape, fixed_size(weight.shape[1]) - 1)
    y = y if bias is None else y + ops.unsqueeze(bias, -1)
    return ops.silu(y) if silu else y


@lowers("tensorlift::gated_delta")
def _gated_delta(
    out: Result,
    q: Node,
    k: Node,
    v: Node,
    g: Node,
    beta: Node,
    initial_state: Node | None,
    cu_seqlens: Node | None,
    scale: float | None,
    normalises: bool,
    output_final_state: bool,
) -> list[Node]:
    """The final state is left out, so only code that goes on to use it is refused."""
    if initial_state is not None or cu_seqlens is not None:
        raise Unlowerable(
            "a loaded model keeps each sequence's state, so `initial_state` and `cu_seqlens` must be None"
        )
    if normalises:
        q, k = _l2norm(q, _L2_EPS), _l2norm(k, _L2_EPS)
    scale = fixed_size(k.shape[-1]) ** -0.5 if scale is None else scale
    return [q.graph.node("gated_delta", (q, k, v, g, beta), out.shape, scale)]
