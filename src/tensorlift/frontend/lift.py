"""The frontend's entry points: `lift_function` for any function, and `lift_model` for a model of text."""

from collections.abc import Callable
from itertools import chain
from typing import NamedTuple

import torch
from msgspec.structs import replace

from tensorlift.errors import BadValueError
from tensorlift.frontend.biases import mild_masks
from tensorlift.frontend.branches import lower_longest
from tensorlift.frontend.constants import Constant
from tensorlift.frontend.graph import Node, ancestors
from tensorlift.frontend.integers import counted_length, inexact_integers
from tensorlift.frontend.lengths import exact_length
from tensorlift.frontend.lowering import Lowered, Marks, lower
from tensorlift.frontend.recognise import Recognised, recognise
from tensorlift.frontend.trace import trace
from tensorlift.specs import Program, Refusal, RefusedError, Symbol, Tokens
from tensorlift.specs.causality import token_mixing, unchecked_lookups
from tensorlift.specs.indices import MAX_INDEX, Indices


class LiftedModel(NamedTuple):
    program: Program
    constants: dict[Symbol, Constant]
    shortened_by: Refusal | None  # why the Program's context is less than the one given


class _NoLogitsError(RefusedError, BadValueError):
    """Such a module is also a bad argument of `load`."""


def lift_function(function: Callable[..., object], *examples: torch.Tensor) -> Recognised:
    if not callable(function):
        raise BadValueError(f"lift takes a function or a module, not {type(function).__name__}")
    for position, example in enumerate(examples):
        if not isinstance(example, torch.Tensor):
            raise BadValueError(f"example {position} is {type(example).__name__}, not a tensor")
    return recognise(lower(trace(function, examples)))


def lift_model(module: torch.nn.Module, context: int, long_rope: bool = False, marks: Marks = None) -> LiftedModel:
    """Recognises a map from token ids [1, T] to logits [1, T, vocab], for T up to at most `context`.

    With `marks`, even none, it is an encoder: a map from the ids and the marks to [1, T, size] or [1, size].
    """
    lowered, limit = lower_longest(module, context, marks)
    _check_result(lowered, is_encoder=marks is not None)
    nodes = ancestors(lowered.outputs)
    (context, shortened_by), length_dependent = exact_length(nodes, counted_length(nodes, limit), long_rope)
    program, constants, fatal = recognise(lowered, context)
    indices = Indices(program)
    limits = {program.inputs[0]: indices.id_limit or MAX_INDEX} | indices.mark_limits
    # Each stage relies on what the ones before it found.
    for stage in (
        chain(length_dependent, fatal),
        chain(token_mixing(program), unchecked_lookups(program)),
        inexact_integers(nodes, limits, context),
    ):
        if refusals := list(stage):
            raise RefusedError(refusals)
    notices = dict.fromkeys(mild_masks(nodes[0].graph))
    return LiftedModel(replace(program, refusals=(*program.refusals, *notices)), constants, shortened_by)


def _check_result(lowered: Lowered, is_encoder: bool) -> None:
    match lowered.outputs:
        case [Node(shape=(1, Tokens(1, 0), int())) | Node(shape=(1, int()), pooled=True)]:
            return
        case [Node(shape=(Tokens(1, 0), int()))] if not is_encoder:
            return
    if not any(node.op == "unlowered" for node in ancestors(lowered.outputs)):
        shapes = ", ".join(f"[{', '.join(map(str, node.shape))}]" for node in lowered.outputs) or "no tensor"
        wanted = "a model maps token ids [1, T] to logits [1, T, vocab]"
        if is_encoder:
            wanted = "an encoder maps token ids [1, T] to [1, T, size], or pools them to [1, size]"
        reason = f"{wanted}, and this one returns {shapes}."
        raise _NoLogitsError([Refusal(reason, next((node.location for node in lowered.outputs), ""))])
