"""A PyTorch language model as the later stages see it: a Program, and its tensors one at a time."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import PreTrainedConfig

from tensorlift.errors import BadValueError
from tensorlift.frontend.checkpoint.config import context_length, text_fields
from tensorlift.frontend.lift import lift_model
from tensorlift.frontend.locations import source_line
from tensorlift.frontend.preview import with_preview
from tensorlift.specs import Program, Refusal, RefusedError, Symbol

# Each constant table is computed for the whole context, so a longer one is for the user to ask for.
DEFAULT_CONTEXT_LIMIT = 131_072
_PREFIX = "model."


class LanguageModel(NamedTuple):
    program: Program
    read: Callable[[Symbol], np.ndarray]  # bfloat16 comes as uint16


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
    program, constants = lift_model(
        Logits(model), context or min(trained or DEFAULT_CONTEXT_LIMIT, DEFAULT_CONTEXT_LIMIT)
    )

    program = with_preview(program, Logits(model), text_fields(model))

    if read_parameter is None and (program.context or 0) > 1:
        _check_single_token(model)

    def read(symbol: Symbol) -> np.ndarray:
        if symbol in constants:
            return constants[symbol] if constants[symbol].dtype == np.float16 else constants[symbol].astype(np.float32)
        name = symbol.name.removeprefix(_PREFIX)
        tensor = (read_parameter or model.get_parameter)(name).detach()
        if finite and tensor.numel() and not all(extreme.isfinite() for extreme in tensor.aminmax()):
            raise BadValueError(f"the tensor {name} holds a NaN or infinite value, so it cannot be quantised")
        return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()

    return LanguageModel(program, read)


@torch.no_grad()
def _check_single_token(model: torch.nn.Module) -> None:
    """Export assumes two tokens or more, and so never sees a branch for one. The limit allows for 16-bit rounding."""
    alone, first = (Logits(model)(torch.zeros(1, n, dtype=torch.int64)).reshape(n, -1)[0] for n in (1, 2))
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
