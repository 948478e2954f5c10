"""The frontend's entry points: `lift_function` for any function, and `lift_model` for a language model."""

from bisect import bisect_left
from collections.abc import Callable
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch

from tensorlift.errors import BadValueError
from tensorlift.frontend.causality import token_mixing, unchecked_lookups
from tensorlift.frontend.constants import Constant
from tensorlift.frontend.evaluate import evaluate
from tensorlift.frontend.graph import Node, ancestors
from tensorlift.frontend.integers import EXACT_UP_TO, inexact_integers
from tensorlift.frontend.lowering import Lowered, lower
from tensorlift.frontend.recognise import Recognised, recognise
from tensorlift.frontend.trace import trace
from tensorlift.specs import Program, Refusal, RefusedError, Symbol, Tokens, token_axes
from tensorlift.specs.indices import Indices

# Short enough for any model's context, and unlike the sizes that models have.
TRACED_TOKENS = 7
# A mask that only PyTorch can compute is checked whole, which is practical up to here.
WHOLE_MASK_TOKENS = 8192


class LiftedModel(NamedTuple):
    program: Program
    constants: dict[Symbol, np.ndarray]  # a token axis holds every position of the context


def lift_function(function: Callable[..., Any], *examples: torch.Tensor) -> Recognised:
    if not callable(function):
        raise BadValueError(f"lift takes a function or a module, not {type(function).__name__}")
    for position, example in enumerate(examples):
        if not isinstance(example, torch.Tensor):
            raise BadValueError(f"example {position} is {type(example).__name__}, not a tensor")
    return recognise(lower(trace(function, examples)))


def lift_model(module: torch.nn.Module, context: int) -> LiftedModel:
    """Recognises a map from token ids [1, T] to logits [1, T, vocab], for T up to at most `context`."""
    traced = trace(module, [torch.zeros(1, TRACED_TOKENS, dtype=torch.int64)], token_axis=1)
    context = traced.valid_length(context, TRACED_TOKENS)
    lowered = lower(traced)
    _check_logits(lowered)
    nodes = ancestors(lowered.outputs)
    context = _steady_length(nodes, _defined_length(nodes, context))
    program, constants, fatal = recognise(lowered, context)
    # Each stage relies on what the ones before it found.
    for stage in (
        chain(_length_dependence(nodes, context), fatal),
        chain(token_mixing(program), unchecked_lookups(program)),
        inexact_integers(nodes, Indices(program).id_limit or EXACT_UP_TO, context),
    ):
        if refusals := list(stage):
            raise RefusedError(refusals)
    tables = {symbol: constant.at(context) for symbol, constant in constants.items()}
    return LiftedModel(program, tables)


def _check_logits(lowered: Lowered) -> None:
    match [node.shape for node in lowered.outputs]:
        case [(1, Tokens(1, 0), int()) | (Tokens(1, 0), int())]:
            return
    if not any(node.op == "unlowered" for node in ancestors(lowered.outputs)):
        shapes = ", ".join(f"[{', '.join(map(str, node.shape))}]" for node in lowered.outputs) or "no tensor"
        raise BadValueError(f"a model maps token ids [1, T] to logits [1, T, vocab], and this one returns {shapes}")


def _defined_length(nodes: list[Node], context: int) -> int:
    """The greatest length for which no table is read past its end."""
    constants: list[Constant] = [node.attr for node in nodes if node.op == "constant" and node.attr.varies]
    if any(len(token_axes(constant.shape)) > 1 for constant in constants):
        context = min(context, WHOLE_MASK_TOKENS)
    lookups = [node.inputs for node in nodes if node.op == "embedding" and node.inputs[1].fixed]

    def fails(length: int) -> bool:
        try:
            for constant in constants:
                constant.at(length)
        except (IndexError, RuntimeError):
            return True
        rows = ((evaluate(ids, {}, np.arange(length), length), table.shape[0]) for table, ids in lookups)
        return any(isinstance(size, int) and ((read < 0) | (read >= size)).any() for read, size in rows)

    if not fails(context):
        return context
    if length := bisect_left(range(1, context), True, key=fails):
        return length
    raise RefusedError([Refusal("a table is read outside its rows.", node.location) for _, node in lookups])


def _steady_length(nodes: list[Node], context: int) -> int:
    """The length past which a table changes for the earlier positions too, as a RoPE that rescales does."""
    constants: list[Constant] = [node.attr for node in nodes if node.op == "constant" and node.attr.varies]

    def changes(length: int) -> bool:
        return not all(constant.ignores_length(length) for constant in constants)

    if context <= TRACED_TOKENS or not changes(context) or changes(TRACED_TOKENS):
        return context
    return bisect_left(range(context), True, lo=TRACED_TOKENS, key=changes) - 1


def _length_dependence(nodes: list[Node], context: int) -> list[Refusal]:
    reason = "this depends on the total number of tokens, so it cannot run one token at a time."
    varying = (node for node in nodes if node.op == "constant" and node.attr.varies)
    return [Refusal(reason, node.location) for node in varying if not node.attr.ignores_length(context)]
