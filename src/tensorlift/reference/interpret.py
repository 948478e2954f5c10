"""Runs specs, and whole Programs, on their references."""

from collections.abc import Mapping

import numpy as np

from tensorlift import specs
from tensorlift.reference import experts, mixers, rows
from tensorlift.reference.layout import rearrange
from tensorlift.reference.pointwise import apply_fold, apply_map
from tensorlift.reference.rows import Reader
from tensorlift.reference.scan import scan
from tensorlift.specs import Program, Spec, Symbol, shape_at


def apply(spec: Spec, read: Reader, shape: tuple[int, ...]) -> np.ndarray:
    """The spec's output, which has the given shape, from the float64 operands that `read` supplies."""
    if isinstance(spec, specs.LayoutSpec):
        return rearrange(spec, read, shape)
    with np.errstate(all="ignore"):
        y = scan(spec, read, shape[0], apply) if isinstance(spec, specs.ScanSpec) else _compute(spec, read)
        return y.reshape(shape)


def evaluate(program: Program, given: Mapping[Symbol, np.ndarray], tokens: int = 0) -> list[np.ndarray]:
    """The Program's outputs, given its inputs, parameters and constants."""
    values = {symbol: np.asarray(value, np.float64) for symbol, value in given.items()}
    for spec in program.specs:
        if isinstance(spec, specs.PoolSpec):  # The values alone do not show which axis is the tokens'.
            values[spec.y] = mixers.pool(spec.op, values[spec.x], *specs.token_axes(program.shape(spec.x)))
        else:
            values[spec.output] = apply(spec, values.__getitem__, shape_at(program.shape(spec.output), tokens))
    return [values[output] for output in program.outputs]


def _compute(spec: Spec, read: Reader) -> np.ndarray:
    match spec:
        case specs.MapSpec():
            return apply_map(spec.op, *(read(x) if isinstance(x, Symbol) else x for x in spec.operands))
        case specs.FoldSpec():
            return apply_fold(spec.op, read(spec.x))
        case specs.AttentionSpec():
            return mixers.attention(spec, read)
        case specs.CausalConvSpec():
            return mixers.causal_conv(read(spec.x), read(spec.weight))
        case specs.GatedDeltaSpec():
            return spec.scale * mixers.gated_delta(*map(read, spec.inputs))
        case specs.TopKSpec():
            return experts.top_k(read(spec.x), spec.k)
        case specs.GatherSpec():
            return experts.gather(read(spec.x), read(spec.indices))
        case specs.ExpertLinearSpec():
            return experts.expert_linear(read(spec.x), read(spec.ids), read(spec.weight))
    return rows.compute(spec, read)
