"""A PyTorch language model as the later stages see it: a Program, and its tensors one at a time."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import PreTrainedConfig

from tensorlift.errors import BadValueError
from tensorlift.frontend.checkpoint.config import context_length, text_fields
from tensorlift.frontend.constants import Constant
from tensorlift.frontend.lift import lift_model
from tensorlift.frontend.locations import source_line
from tensorlift.frontend.preview import with_preview
from tensorlift.frontend.untouched import on_copied_buffers
from tensorlift.specs import Program, Refusal, RefusedError, Symbol, token_axes

# Each constant table is stored for the whole context, so a longer one is for the user to ask for.
DEFAULT_CONTEXT_LIMIT = 131_072
_PREFIX = "model."


class LanguageModel(NamedTuple):
    program: Program
    read: Callable[[Symbol], np.ndarray]  # bfloat16 comes as uint16
    tables: dict[Symbol, Callable[[np.ndarray], np.ndarray]]  # each constant with a token axis, at given positions
    context_note: str | None


def lift_language_model(
    model: torch.nn.Module,
    context: int | None,
    read_parameter: Callable[[str], torch.Tensor] | None = None,
    finite: bool = False,
) -> LanguageModel:
    """`read_parameter` supplies the weights, if the module's own are placeholders. They may have to be `finite`."""
    if not isinstance(model, torch.nn.Module):
        raise BadValueError(f"a model is a hub id, a folder or a PyTorch module, not {type(model).__name__}")
    if read_parameter is None and (off_cpu := [name for name, x in model.named_parameters() if not x.is_cpu]):
        raise BadValueError(f"the parameter {off_cpu[0]} is not on the CPU")
    # An infinite value is an ordinary one in a buffer that masks or clamps.
    if finite and (spoilt := [name for name, x in model.named_buffers() if x.is_cpu and x.isnan().any()]):
        raise BadValueError(f"the tensor {spoilt[0]} holds a NaN, so the model cannot be quantised")
    config = getattr(model, "config", None)
    trained = context_length(config) if isinstance(config, PreTrainedConfig) else None
    if context and trained and context > trained:
        raise BadValueError(f"the context cannot be {context} tokens: the model has {trained} positions")
    wanted = context or min(trained or DEFAULT_CONTEXT_LIMIT, DEFAULT_CONTEXT_LIMIT)
    program, constants, shortened_by = lift_model(Logits(model), wanted)
    length = program.context or 0
    program = with_preview(program, Logits(model), text_fields(model))

    if read_parameter is None and length > 1:
        _check_single_token(model)

    def read(symbol: Symbol) -> np.ndarray:
        if symbol in constants:
            return _as_floats(constants[symbol].at(length))
        name = symbol.name.removeprefix(_PREFIX)
        tensor = (read_parameter or model.get_parameter)(name).detach()
        if finite and tensor.numel() and not all(extreme.isfinite() for extreme in tensor.aminmax()):
            raise BadValueError(f"the tensor {name} holds a NaN or infinite value, so it cannot be quantised")
        return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()

    tables = {symbol: partial(_rows, x, length) for symbol, x in constants.items() if token_axes(x.shape)}
    return LanguageModel(program, read, dict(tables), _context_note(length, context, trained, shortened_by))


def _rows(table: Constant, context: int, positions: np.ndarray) -> np.ndarray:
    return _as_floats(table.at_positions(positions, context))


def _as_floats(values: np.ndarray) -> np.ndarray:
    return values if values.dtype == np.float16 else values.astype(np.float32, copy=False)


def _context_note(context: int, asked: int | None, trained: int | None, cause: Refusal | None) -> str | None:
    expected = asked or trained or DEFAULT_CONTEXT_LIMIT
    if context >= expected:
        return None
    origin = "that were asked for" if asked else "of the model's config" if trained else "of the default"
    reason = cause or f"that is the default's limit. Ask for more with --context {expected} or context={expected}."
    return f"The context is {context:,} tokens, not the {expected:,} {origin}: {reason}"


@torch.no_grad()
def _check_single_token(model: torch.nn.Module) -> None:
    """Export assumes two tokens or more, and so never sees a branch for one. The limit allows for 16-bit rounding."""

    def first_logits(tokens: int) -> torch.Tensor:
        with on_copied_buffers(model):
            return Logits(model)(torch.zeros(1, tokens, dtype=torch.int64)).reshape(tokens, -1)[0]

    alone, first = first_logits(1), first_logits(2)
    if (alone - first).double().norm() > max(1e-3, 16 * torch.finfo(first.dtype).eps) * first.double().norm():
        code = inspect.unwrap(model.forward).__code__
        reason = "the code gives a single token other logits than the first of two."
        raise RefusedError([Refusal(reason, source_line(code.co_filename, code.co_firstlineno))])


class Logits(torch.nn.Module):
    """Calls a model without its cache, if it has one, and takes the logits out of its result."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model
        self._options = {"use_cache": False} if _takes_use_cache(model) else {}

    def forward(self, ids: torch.Tensor) -> Any:
        result = self.model(ids, **self._options)
        return getattr(result, "logits", result)


def _takes_use_cache(model: torch.nn.Module) -> bool:
    return "use_cache" in inspect.signature(model.forward).parameters or hasattr(model, "generation_config")
