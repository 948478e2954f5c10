"""A PyTorch language model as the later stages see it: a Program, and the values of its constants."""

import hashlib
import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from transformers import PreTrainedConfig

from tensorlift.checkpoint.files import CONFIG
from tensorlift.errors import BadValueError
from tensorlift.frontend.advice import advising
from tensorlift.frontend.checkpoint.config import context_length, text_fields
from tensorlift.frontend.checkpoint.tensors import read_json
from tensorlift.frontend.constants import Constant, position_blocks, to_numpy
from tensorlift.frontend.lift import lift_model
from tensorlift.frontend.locations import forward_line
from tensorlift.frontend.preview import with_preview
from tensorlift.frontend.results import logits_in
from tensorlift.frontend.untouched import on_copied_buffers
from tensorlift.specs import Program, Refusal, RefusedError, Symbol, token_axes

# Each constant table is stored for the whole context, so a longer one is for the user to ask for.
DEFAULT_CONTEXT_LIMIT = 131_072
_ABOUT_SAVING = ("_name_or_path", "transformers_version")


class LanguageModel(NamedTuple):
    program: Program
    constants: dict[Symbol, np.ndarray]
    tables: dict[Symbol, Iterator[np.ndarray]]  # the constants with a token axis, in blocks [positions, width]
    context_note: str | None


def trace_key(folder: Path, model: torch.nn.Module, context: int | None) -> object:
    """All that the trace of a checkpoint's model can read. Its parameters are never written, but its buffers are."""
    fields = {name: x for name, x in read_json(folder / CONFIG).items() if name not in _ABOUT_SAVING}
    tied_to = {x: name for name, x in model.named_parameters()}
    parameters = [(name, tied_to[x], x.shape, x.dtype) for name, x in model.named_parameters(remove_duplicate=False)]
    buffers = [
        (name, x.shape, x.dtype, hashlib.sha256(to_numpy(x).tobytes()).digest())
        for name, x in model.named_buffers(remove_duplicate=False)
    ]
    return context, fields, parameters, buffers


def lift_language_model(
    model: torch.nn.Module, context: int | None, has_weights: bool, long_rope: bool = False
) -> LanguageModel:
    """A model without weights has placeholders for parameters, and cannot be run."""
    config = getattr(model, "config", None)
    trained = context_length(config) if isinstance(config, PreTrainedConfig) else None
    if context and trained and context > trained:
        raise BadValueError(f"the context cannot be {context} tokens: the model has {trained} positions")
    wanted = context or min(trained or DEFAULT_CONTEXT_LIMIT, DEFAULT_CONTEXT_LIMIT)
    with advising(model):
        program, constants, shortened_by = lift_model(Logits(model), wanted, long_rope)
        length = program.context or 0
        program = with_preview(program, Logits(model), text_fields(model))
        if has_weights and length > 1:
            _check_single_token(model)
    return with_values(program, constants, context_note(length, context, trained, shortened_by))


def with_values(program: Program, constants: dict[Symbol, Constant], note: str | None) -> LanguageModel:
    length = program.context or 0
    tables = {symbol: _rows(x, length) for symbol, x in constants.items() if token_axes(x.shape)}
    values = {symbol: _as_floats(x.at(length)) for symbol, x in constants.items() if symbol not in tables}
    return LanguageModel(program, values, tables, note)


def _rows(table: Constant, context: int) -> Iterator[np.ndarray]:
    (axis,) = token_axes(table.shape)
    for positions in position_blocks(table.shape, context):
        values = _as_floats(table.at_positions(positions, context))
        by_position = values.reshape(*values.shape[:axis], len(positions), -1)
        yield np.moveaxis(by_position, axis, 0).reshape(len(positions), -1)


def _as_floats(values: np.ndarray) -> np.ndarray:
    return values if values.dtype == np.float16 else values.astype(np.float32, copy=False)


def context_note(context: int, asked: int | None, trained: int | None, cause: Refusal | None) -> str | None:
    expected = asked or trained or DEFAULT_CONTEXT_LIMIT
    if context >= expected:
        return None
    origin = "that were asked for" if asked else "of the model's config" if trained else "of the default"
    reason = cause or f"that is the default's limit. Ask for more with --context {expected} or context={expected}."
    return f"The context is {context:,} tokens, not the {expected:,} {origin}: {reason}"


@torch.no_grad()
def _check_single_token(model: torch.nn.Module) -> None:
    """Export assumes two tokens or more, and so never sees a branch for one. The limit allows for 16-bit rounding."""

    def logits(tokens: int) -> torch.Tensor:
        with on_copied_buffers(model):
            result = Logits(model)(torch.zeros(1, tokens, dtype=torch.int64))
        return result.reshape(-1, result.shape[-1])

    try:
        alone = logits(1)[0]
    except RuntimeError:  # As a shift by two tokens may. There is then no other result to differ from.
        return
    first, *later = logits(2)
    if not later:  # It gives only the last token's, so there is nothing to compare.
        return
    if (alone - first).double().norm() > max(1e-3, 16 * torch.finfo(first.dtype).eps) * first.double().norm():
        reason = "the code gives a single token other logits than the first of two."
        raise RefusedError([Refusal(reason, forward_line(model))])


class Logits(torch.nn.Module):
    """Calls a model without its cache, if it has one, and takes the logits out of its result."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model
        has_cache = "use_cache" in inspect.signature(model.forward).parameters or hasattr(model, "generation_config")
        self._options = {"use_cache": False} if has_cache else {}

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        result = self.model(ids, **self._options)
        return logits_in(result, self.model)
