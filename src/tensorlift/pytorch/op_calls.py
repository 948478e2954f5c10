"""Which op computes a spec, for both `optimize` and the compile backend."""

from collections.abc import Callable, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from tensorlift import specs
from tensorlift.pytorch.ops.conv import causal_conv
from tensorlift.pytorch.ops.rows import l2norm, rms_norm, softmax, swiglu

T = TypeVar("T")

_OPS: dict[str, Callable[..., Tensor]] = {op.__name__: op for op in (causal_conv, l2norm, rms_norm, softmax, swiglu)}
# The other operands are activations.
PARAMETERS = ("weight", "bias")


class OpCall(NamedTuple, Generic[T]):
    """The op's arguments by name. An operand is the name of a spec's symbol, or in the backend a graph's node."""

    op: str
    operands: Mapping[str, T]
    options: Mapping[str, Any] = {}


def call_for(spec: specs.Spec) -> OpCall[str] | None:
    """A spec that has no op stays with PyTorch."""
    match spec:
        case specs.SwiGluSpec():
            return OpCall("swiglu", dict(gate=spec.gate.name, up=spec.up.name))
        case specs.L2NormSpec():
            return OpCall("l2norm", dict(x=spec.x.name), dict(eps=float(spec.eps)))
        case specs.ReductionSpec(specs.ReductionKind.RMSNORM, eps=specs.Epsilon(eps)):
            weight = dict(weight=spec.weight.name) if spec.weight else {}
            return OpCall("rms_norm", dict(x=spec.x.name, **weight), dict(eps=eps, offset=spec.offset))
        case specs.ReductionSpec(specs.ReductionKind.SOFTMAX):
            return OpCall("softmax", dict(x=spec.x.name))
        case specs.CausalConvSpec():
            return OpCall("causal_conv", dict(x=spec.x.name, weight=spec.weight.name))
    return None


def run_op(op: str, operands: Mapping[str, Tensor], options: Mapping[str, object]) -> Tensor:
    if op == "swiglu" and operands["gate"].dtype != operands["up"].dtype:
        wider = torch.promote_types(operands["gate"].dtype, operands["up"].dtype)
        operands = {name: x.to(wider) for name, x in operands.items()}
    return _OPS[op](**operands, **options)
