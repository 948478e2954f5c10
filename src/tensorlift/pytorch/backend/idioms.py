"""Which op computes a value of the canonical graph, and how a rewritten graph calls it."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from tensorlift.frontend.graph import FOLD_OPS, Node
from tensorlift.frontend.lowering.table import fixed_size
from tensorlift.frontend.matcher import matches, variables
from tensorlift.frontend.ops import silu
from tensorlift.frontend.probe import Prober
from tensorlift.frontend.recognise import Idiom, find_idiom
from tensorlift.frontend.rules import conv, norms, softmax, swiglu
from tensorlift.pytorch.op_calls import PARAMETERS, OpCall, call_for, run_op
from tensorlift.pytorch.ops.conv import MOST_TAPS
from tensorlift.specs import Refusal

_ROW_RULES = [rule for rule in (*norms.RULES, *softmax.RULES, *swiglu.RULES) if rule is not norms.layer_norm]

convolved, bias = variables("convolved bias")
_AROUND_CONV = {silu(convolved + bias): "silu", silu(convolved): "silu", convolved + bias: None, convolved: None}


def replacement_for(value: Node, prober: Prober) -> OpCall[Node] | Refusal | None:
    found = find_idiom(_ROW_RULES, value, prober)
    if not isinstance(found, Idiom):
        return _around_conv(value, prober) or found
    return _replacement(found)


def _replacement(idiom: Idiom) -> OpCall[Node] | None:
    """A rule's variables have the names of the op's operands, and stand for them as the code has them."""
    if (call := call_for(idiom.spec)) is None:
        return None
    nodes = {name: idiom.match[variables(name)[0]] for name in call.operands}
    operands = {name: _unshaped(x) if name in PARAMETERS else x for name, x in nodes.items()}
    along = dict(axis=idiom.match.axis) if any(x.op in FOLD_OPS for x in idiom.match.bindings) else {}
    return OpCall(call.op, operands, dict(call.options, **along))


def _around_conv(value: Node, prober: Prober) -> OpCall[Node] | Refusal | None:
    for pattern, activation in _AROUND_CONV.items():
        for bound in matches(pattern, value):
            if bound[convolved].op != "conv":
                continue
            channels, added = bound[convolved].shape[1], bound.get(bias)
            if added and (added.shape not in ((channels, 1), (1, channels, 1)) or added.op == "scalar"):
                continue
            found = find_idiom(conv.RULES, bound[convolved], prober)
            if not isinstance(found, Idiom):
                return found
            if fixed_size(found.match[conv.weight].shape[1]) > MOST_TAPS:
                return Refusal(f"not causal_conv: it has more than {MOST_TAPS} taps.", value.location)
            if plain := _replacement(found):
                operands = dict(plain.operands, bias=_unshaped(added)) if added else plain.operands
                return plain._replace(operands=operands, options=dict(activation=activation))
    return None


def _unshaped(parameter: Node) -> Node:
    """A lowering may have reshaped it, and `run` can do that again."""
    return parameter.inputs[0] if parameter.op == "reshape" else parameter


def run(
    op: str,
    operands: Mapping[str, Tensor],
    dtype: torch.dtype,
    layout: Sequence[int],
    axis: int = -1,
    **options: object,
) -> Tensor:
    """The op works along `axis`, and takes the `options`."""
    # An op's result has its activations' type, and must not be rounded more than the code's was.
    given = {name: x if x.dtype == dtype else x.float() for name, x in operands.items() if name not in PARAMETERS}
    if axis != -1:
        given = {name: x.transpose(axis, -1) for name, x in given.items()}
    for name in operands.keys() & PARAMETERS:
        has_taps = op == "causal_conv" and name == "weight"
        given[name] = operands[name].reshape(given["x"].shape[1], -1) if has_taps else operands[name].flatten()
    y = run_op(op, given, options)
    return _laid_out((y if axis == -1 else y.transpose(axis, -1)).to(dtype), layout)


def _laid_out(y: Tensor, layout: Sequence[int]) -> Tensor:
    if list(layout) == sorted(layout):
        return y.contiguous()
    in_memory = y.permute(*layout)
    return y if in_memory.is_contiguous() else in_memory.contiguous().movedim(tuple(range(y.dim())), tuple(layout))
