"""Checks a Program that no frontend has vouched for. Kernels may run one that passes."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import chain

import numpy as np
from msgspec import UNSET

from tensorlift import specs
from tensorlift.errors import BadValueError, reporting
from tensorlift.specs import Program, ScanBody, Shape, Spec, Symbol, size_at, token_axes
from tensorlift.specs.causality import token_mixing, unchecked_lookups
from tensorlift.specs.indices import MAX_INDEX
from tensorlift.specs.operands import runs_on_tokens
from tensorlift.specs.shapes import T, check_shapes, need, spelled

MOST_AXES, MOST_NAME = 16, 256
MOST_TENSORS, MOST_BODY_VALUES = 1 << 16, 1 << 12


def check_program(program: Program) -> None:
    """All that needs no values. What does not depend on the tokens must have been computed already."""
    need(program.context and 0 < program.context <= MAX_INDEX, f"its context must be 1 to {MAX_INDEX} tokens")
    need(len(program.tensors) <= MOST_TENSORS, f"it has more than {MOST_TENSORS} tensors")
    _check_tensors([(x.symbol, x.shape) for x in program.tensors])
    _check_ends(program)
    given = [x.symbol for x in program.tensors if x.role != "value"]
    _check_flow([x.symbol for x in program.tensors], given, program.specs, program.outputs)
    for position, spec in enumerate(program.specs):
        with reporting(f"spec {position} ({spec.title})", BadValueError, kind=BadValueError):
            need(runs_on_tokens(program, spec), f"{spec.output} has no token axis")
            if isinstance(spec, specs.ScanSpec):
                _check_body(spec.body)
            if isinstance(spec, specs.AttentionSpec):
                _check_attention(spec, program.is_encoder)
            check_shapes(spec, program.shape)
    for refusal in token_mixing(program):
        raise BadValueError(str(refusal))
    need(not program.pooled or program.outputs[0] in program.pooled, "it pools, so its one output must be [1, size]")
    if program.preview:
        with reporting("its preview", BadValueError, kind=BadValueError):
            need(not program.is_encoder, "an encoder has none")
            _check_preview(program, program.preview)


def check_indices(program: Program, read: Callable[[Symbol], np.ndarray]) -> None:
    """`read` gives the floats of a parameter, a constant or a table."""
    for refusal in unchecked_lookups(program, read):
        raise BadValueError(f"{refusal.location}  the indices of this {refusal.nearest} may be out of range")


def _check_tensors(tensors: Sequence[tuple[Symbol, Shape]]) -> None:
    for symbol, shape in tensors:
        is_plain = symbol.name.isprintable() and 0 < len(symbol.name) <= MOST_NAME
        need(is_plain, f"the name {symbol.name[:MOST_NAME]!r} is not 1 to {MOST_NAME} printable characters")
        need(len(shape) <= MOST_AXES, f"{symbol} has more than {MOST_AXES} axes")
        is_in_range = all(size_at(size, 0) in (0, size) and 0 < size_at(size, 1) <= MAX_INDEX for size in shape)
        rule = f"a size is 1 to {MAX_INDEX}, and only one may be a multiple of T"
        need(is_in_range and len(token_axes(shape)) < 2, f"{symbol} has the shape {spelled(shape)}, but {rule}")
    _check_once((symbol for symbol, _ in tensors), "declared")


def _check_once(symbols: Iterable[Symbol], verb: str) -> None:
    for symbol, count in Counter(symbols).items():
        need(count == 1, f"{symbol} is {verb} {count} times")


def _check_ends(program: Program) -> None:
    inputs = tuple(x.symbol for x in program.tensors if x.role == "input")
    are_rows = Counter(program.inputs) == Counter(inputs) and {program.shape(x) for x in inputs} == {(1, T)}
    outputs = [x.shape[:-1] for x in program.tensors if (x.symbol,) == program.outputs]
    if program.is_encoder:
        need(are_rows, "its inputs must be token ids and marks, each [1, T]")
        is_pooled = outputs == [(1,)] and program.outputs[0] in program.pooled
        need(is_pooled or outputs == [(1, T)], "its one output must be [1, T, size], or [1, size] after pooling")
    else:
        need(are_rows and len(inputs) == 1, "its one input must be token ids [1, T]")
        need(outputs in ([(1, T)], [(T,)]), "its one output must be logits [1, T, vocabulary]")
    for x in program.tensors:
        need(x.role != "parameter" or not token_axes(x.shape), f"the parameter {x.symbol} has a token axis")


def _check_attention(spec: specs.AttentionSpec, is_encoder: bool) -> None:
    if is_encoder:
        need(not spec.padding, "an encoder's texts may begin with any id, so it has no `padding`")
        has_sides = spec.mask.causal or spec.buckets or not spec.distance_bias
        need(has_sides, "it sees later tokens, so its `distance_bias` needs buckets")
    else:
        is_one_sided = spec.mask.ahead is None and spec.buckets is UNSET and spec.key_distance_bias is UNSET
        need(is_one_sided, "only an encoder has `ahead`, `buckets` and `key_distance_bias`")


def _check_flow(
    declared: Iterable[Symbol], given: Sequence[Symbol], steps: Sequence[Spec], results: Iterable[Symbol]
) -> None:
    """Each symbol is defined once, before its uses."""
    defined = [*given, *(spec.output for spec in steps)]
    _check_once(defined, "defined")
    for symbol in sorted(set(defined).symmetric_difference(declared), key=str):
        raise BadValueError(f"{symbol} is not both declared and defined")
    known = set(given)
    for reads, writes in chain(((spec.inputs, spec.outputs) for spec in steps), [(results, ())]):
        for symbol in reads:
            need(symbol in known, f"{symbol} is used before it is defined")
        known.update(writes)


def _check_body(body: ScanBody) -> None:
    need(len(body.shapes) <= MOST_BODY_VALUES, f"its body has more than {MOST_BODY_VALUES} values")
    _check_tensors(body.shapes)
    shapes = dict(body.shapes)
    _check_flow(shapes, body.operands + body.states, body.specs, (*body.next_states, body.output))
    for position, spec in enumerate(body.specs):
        with reporting(f"its body's spec {position} ({spec.title})", BadValueError, kind=BadValueError):
            check_shapes(spec, shapes.__getitem__)


def _check_preview(program: Program, preview: specs.Preview) -> None:
    writers = {spec.output: spec for spec in program.specs}
    previewed = {layer.y for layer in preview.layers}
    for spec in program.specs:
        is_partial = isinstance(spec, specs.AttentionSpec) and (spec.mask.window or spec.mask.chunk)
        need(not is_partial, "it is not defined for attention in windows or chunks")
        need(not isinstance(spec, specs.GatedDeltaSpec) or spec.y in previewed, "it leaves out a delta rule")
    for layer in preview.layers:
        conv, delta = writers.get(layer.conv), writers.get(layer.y)
        if not (isinstance(conv, specs.CausalConvSpec) and isinstance(delta, specs.GatedDeltaSpec)):
            raise BadValueError(f"{layer.conv} and {layer.y} are not written by a convolution and a delta rule")
        (channels, taps), heads = specs.shape_at(program.shape(conv.weight), 1), program.shape(delta.g)[-1]
        sizes = channels * (taps - 1), heads, heads, heads
        for symbol, size in zip(vars(layer.weights).values(), sizes, strict=True):
            need(specs.product(program.shape(symbol)) == size, f"{symbol} must have {size} elements")
    for coreset in preview.coresets:
        match writers.get(coreset.y):
            case specs.ReductionSpec(specs.ReductionKind.SOFTMAX, rows=specs.Tokens(1, 0), cols=experts):
                need(1 <= coreset.k <= experts, f"it takes the top {coreset.k} of {experts} experts")
                need(0 <= coreset.top_p <= 1, f"its top_p is {coreset.top_p}")
            case _:
                raise BadValueError(f"{coreset.y} is not written by a softmax with one row for each token")
