"""Checks that a Program can run a few tokens at a time: only the specs that keep state may mix tokens.

An encoder has all of a text at once, so its attention may look ahead, and it may pool.
"""

from collections.abc import Callable, Iterator

import numpy as np

from tensorlift import specs
from tensorlift.specs import Program, Refusal, Shape, Spec, Tokens, product, size_at, token_axes
from tensorlift.specs.indices import Indices
from tensorlift.specs.operands import weights_of


def token_mixing(program: Program) -> Iterator[Refusal]:
    tainted: set[specs.Symbol] = set()
    outcome = "which an encoder's kernels cannot do" if program.is_encoder else "so it cannot run one token at a time"
    for spec, location in zip(program.specs, program.locations, strict=True):
        if tainted.intersection(spec.inputs):
            tainted.update(spec.outputs)
        elif reason := _fault(spec, program):
            tainted.update(spec.outputs)
            yield Refusal(f"{reason}, {outcome}.", location)


def unchecked_lookups(program: Program, read: Callable[[specs.Symbol], np.ndarray] | None = None) -> Iterator[Refusal]:
    """Token ids are checked before each pass and constants when compiling. A top k or a clamp stays within bounds.

    Constants that no trace has computed are checked here, by the values that `read` gives.
    """
    constant = {tensor.symbol for tensor in program.tensors if tensor.role == "constant" and not read}
    known = Indices(program, read)
    for spec, location in zip(program.specs, program.locations, strict=True):
        if constant.issuperset(spec.inputs):
            constant.update(spec.outputs)
        match spec:
            case specs.EmbeddingSpec() if spec.ids not in constant:
                indices, size = spec.ids, program.shape(spec.table)[0]
            case specs.ExpertLinearSpec() if spec.ids not in constant:
                indices, size = spec.ids, program.shape(spec.weight)[0]
            case specs.GatherSpec():
                indices, size = spec.indices, program.shape(spec.x)[-1]
            case _:
                continue
        if not known.stay_below(indices, size_at(size, 1)):
            reason = "these indices cannot be checked: they are neither token ids that fit nor a top k."
            yield Refusal(reason, location, type(spec).__name__)


def _fault(spec: Spec, program: Program) -> str | None:
    shape_of = program.shape
    shapes = list(map(shape_of, spec.inputs))
    for shape in (*shapes, *map(shape_of, spec.outputs)):
        sizes = [size for size in shape if isinstance(size, Tokens)]
        if len(sizes) > 1:
            return "this holds a value for each pair of tokens"
        if any(size.plus for size in sizes):
            return "this adds or drops tokens"
    if pooled := program.pooled.intersection(spec.inputs):
        if token_axes(shape_of(spec.output)):
            return "this hands a pooled value back to the tokens"
        if pooled.intersection(weights_of(spec)):
            return "this takes its weights from a pooled value"
    match spec:
        case specs.AttentionSpec(q=q, k=k, v=v):
            if not any(map(token_axes, shapes)):
                return "this attention reads no tokens"
            if any(token_axes(x) != [len(x) - 2] or x[-2] != Tokens() for x in map(shape_of, (q, k, v))):
                return "this attention does not run along the tokens"
            if not (spec.mask.causal or program.is_encoder):
                return "this attention lets tokens see later ones"
        case specs.PoolSpec() if not program.is_encoder:
            return "this reduces over the tokens"
        case specs.FoldSpec(x=x) if isinstance(shape_of(x)[-1], Tokens):
            return "this reduces over the tokens"
        case specs.SliceSpec(axis=axis) | specs.TakeSpec(axis=axis) | specs.ConcatSpec(axis=axis):
            if any(axis in token_axes(shape) for shape in shapes):
                return "this moves values between tokens"
        case specs.ReshapeSpec(x=x, y=y) if size_before_tokens(shape_of(x)) != size_before_tokens(shape_of(y)):
            return "this reshape interleaves the tokens with another axis"
        case specs.EmbeddingSpec(table=table) | specs.ExpertLinearSpec(weight=table):
            if token_axes(shape_of(table)):
                return "this looks up other tokens"
        case specs.CausalConvSpec() if shape_of(spec.x)[::2] != (1, Tokens()) or token_axes(shape_of(spec.weight)):
            return "this convolution does not run along the tokens"
        case specs.ScanSpec(y=y) if shape_of(y)[0] != Tokens():
            return "this recurrence does not run along the tokens"
        case specs.GatedDeltaSpec() if any(shape[:2] != (1, Tokens()) for shape in shapes):
            return "this delta rule does not run along the tokens"
    return None


def size_before_tokens(shape: Shape) -> specs.Size | None:
    axes = token_axes(shape)
    return product(shape[: axes[0]]) if axes else None
