"""Runs specs, and whole Programs, on their references."""

from collections.abc import Callable, Mapping

import numpy as np

from tensorlift import specs
from tensorlift.errors import TensorliftError
from tensorlift.reference import experts, mixers, rows
from tensorlift.reference.layout import rearrange
from tensorlift.reference.pointwise import apply_fold, apply_map, silu
from tensorlift.specs import Program, Spec, Symbol, shape_at

Reader = Callable[[Symbol], np.ndarray]


def apply(spec: Spec, read: Reader, shape: tuple[int, ...]) -> np.ndarray:
    """The spec's output, which has the given shape, from the float64 operands that `read` supplies."""
    if isinstance(spec, specs.LayoutSpec):
        return rearrange(spec, read, shape)
    with np.errstate(all="ignore"):
        return _compute(spec, read).reshape(shape)


def evaluate(program: Program, given: Mapping[Symbol, np.ndarray], tokens: int = 0) -> list[np.ndarray]:
    """The Program's outputs, given its inputs, parameters and constants."""
    values = {symbol: np.asarray(value, np.float64) for symbol, value in given.items()}
    for spec in program.specs:
        (output,) = spec.outputs
        values[output] = apply(spec, values.__getitem__, shape_at(program.shape(output), tokens))
    return [values[output] for output in program.outputs]


def _compute(spec: Spec, read: Reader) -> np.ndarray:
    def optional(symbol: Symbol | None, default: float) -> np.ndarray | float:
        return default if symbol is None else read(symbol)

    match spec:
        case specs.MapSpec():
            return apply_map(spec.op, *(read(x) if isinstance(x, Symbol) else x for x in spec.operands))
        case specs.FoldSpec():
            return apply_fold(spec.op, read(spec.x))
        case specs.SwiGluSpec():
            return silu(read(spec.gate)) * read(spec.up)
        case specs.L2NormSpec():
            return rows.l2_norm(read(spec.x).reshape(-1, spec.cols), float(spec.eps))
        case specs.ReductionSpec(eps=None):
            return rows.softmax(read(spec.x).reshape(-1, spec.cols))
        case specs.ReductionSpec(eps=specs.Epsilon(eps)):
            return rows.rms_norm(read(spec.x).reshape(-1, spec.cols), eps) * (spec.offset + optional(spec.weight, 1))
        case specs.LayerNormSpec():
            normal = rows.layer_norm(read(spec.x).reshape(-1, spec.cols), float(spec.eps))
            return normal * optional(spec.weight, 1) + optional(spec.bias, 0)
        case specs.LinearSpec():
            return read(spec.x) @ read(spec.weight).T + optional(spec.bias, 0)
        case specs.EmbeddingSpec():
            return read(spec.table)[read(spec.ids).astype(np.int64)]
        case specs.RopeSpec():
            return rows.rope(read(spec.x), read(spec.cos), read(spec.sin), spec.interleaved)
        case specs.AttentionSpec():
            sinks = None if spec.sinks is None else read(spec.sinks)
            return mixers.attention(spec, read(spec.q), read(spec.k), read(spec.v), sinks)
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
    raise TensorliftError(f"{spec} has no reference")
