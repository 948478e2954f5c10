"""Which op computes a value of the canonical graph, and how a rewritten graph calls it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tensorlift.frontend.graph import Node
from tensorlift.frontend.lowering.table import fixed_size
from tensorlift.frontend.matcher import matches, variables
from tensorlift.frontend.ops import silu
from tensorlift.frontend.probe import Prober
from tensorlift.frontend.recognise import Idiom, find_idiom
from tensorlift.frontend.rules import conv, norms, softmax, swiglu
from tensorlift.pytorch.ops import rows
from tensorlift.pytorch.ops.conv import MOST_TAPS, causal_conv
from tensorlift.specs import L2NormSpec, ReductionKind, ReductionSpec, Refusal, SwiGluSpec

_ROW_RULES = [rule for rule in (*norms.RULES, *softmax.RULES, *swiglu.RULES) if rule is not norms.layer_norm]

convolved, bias = variables("convolved bias")
_AROUND_CONV = {silu(convolved + bias): "silu", silu(convolved): "silu", convolved + bias: None, convolved: None}


class Call(NamedTuple):
    op: str
    operands: Sequence[Node]
    options: tuple[Any, ...] = ()
    axis: int = -1  # that the op works along


def call_for(value: Node, prober: Prober) -> Call | Refusal | None:
    found = find_idiom(_ROW_RULES, value, prober)
    if not isinstance(found, Idiom):
        return _conv_call(value, prober) or found
    spec, match = found
    x, *others = match.edge
    match spec:
        case SwiGluSpec():
            return Call("swiglu", match.edge)
        case L2NormSpec():
            return Call("l2norm", [x], (float(spec.eps),), match.axis)
        case ReductionSpec(ReductionKind.RMSNORM) if spec.eps is not None:
            return Call("rms_norm", [x, *map(_unshaped, others)], (float(spec.eps), spec.offset), match.axis)
        case ReductionSpec(ReductionKind.SOFTMAX):
            return Call("softmax", [x], (), match.axis)
    return None


def _conv_call(value: Node, prober: Prober) -> Call | Refusal | None:
    for pattern, activation in _AROUND_CONV.items():
        for bound in matches(pattern, value):
            if bound[convolved].op != "conv":
                continue
            channels, biases = bound[convolved].shape[1], [bound[bias]] if bias in bound else []
            if any(x.shape not in ((channels, 1), (1, channels, 1)) or x.op == "scalar" for x in biases):
                continue
            found = find_idiom(conv.RULES, bound[convolved], prober)
            if not isinstance(found, Idiom):
                return found
            x, weight = found.match.edge
            if fixed_size(weight.shape[1]) > MOST_TAPS:
                return Refusal(f"not causal_conv: it has more than {MOST_TAPS} taps.", value.location)
            return Call("causal_conv", [x, *map(_unshaped, [weight, *biases])], (activation,))
    return None


def _unshaped(parameter: Node) -> Node:
    """A lowering may have reshaped it, and `run` can do that again."""
    return parameter.inputs[0] if parameter.op == "reshape" else parameter


def run(
    op: str, operands: Sequence[Tensor], options: Sequence[Any], axis: int, dtype: torch.dtype, layout: Sequence[int]
) -> Tensor:
    x, *others = operands
    # An op's result has its first operand's type, and must not be rounded more than the code's was.
    if any(y.dtype != dtype for y in (operands if op == "swiglu" else [x])):
        x = x.float()
    if op == "swiglu":
        y = rows.swiglu(x, others[0].to(x.dtype))
    elif op == "causal_conv":
        weight, *biases = others
        y = causal_conv(x, weight.reshape(x.shape[1], -1), biases[0].flatten() if biases else None, *options)
    else:
        weights = [others[0].flatten() if others else None] if op == "rms_norm" else []
        along_rows = getattr(rows, op)
        y = (
            along_rows(x, *weights, *options)
            if axis == -1
            else along_rows(x.transpose(axis, -1), *weights, *options).transpose(axis, -1)
        )
    return _laid_out(y.to(dtype), layout)


def _laid_out(y: Tensor, layout: Sequence[int]) -> Tensor:
    if list(layout) == sorted(layout):
        return y.contiguous()
    in_memory = y.permute(*layout)
    return y if in_memory.is_contiguous() else in_memory.contiguous().movedim(tuple(range(y.dim())), tuple(layout))
