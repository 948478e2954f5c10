"""A language model's parameters, as the arrays that are packed."""

from collections.abc import Callable

import numpy as np
import torch

from tensorlift.checkpoint.coded import Coded, CodedReader, Format
from tensorlift.errors import BadValueError
from tensorlift.specs import Symbol


def check_module(model: object) -> torch.nn.Module:
    if not isinstance(model, torch.nn.Module):
        raise BadValueError(f"a model is a hub id, a folder or a PyTorch module, not {type(model).__name__}")
    if off_cpu := [name for name, x in model.named_parameters() if not x.is_cpu]:
        raise BadValueError(f"the parameter {off_cpu[0]} is not on the CPU")
    return model


def parameter_reader(
    model: torch.nn.Module,
    read_tensor: Callable[[str], torch.Tensor | Coded],
    finite: bool,
    format_of: Callable[[str], Format | None] = lambda name: None,
) -> Callable[[Symbol], np.ndarray | Coded]:
    """bfloat16 comes as uint16. Weights that are to be quantised must be `finite`."""
    # An infinite value is an ordinary one in a buffer that masks or clamps.
    if finite and (spoilt := [name for name, x in model.named_buffers() if x.is_cpu and x.isnan().any()]):
        raise BadValueError(f"the tensor {spoilt[0]} holds a NaN, so the model cannot be quantised")
    return CodedReader(array_reader(read_tensor, finite), lambda symbol: format_of(parameter_name(symbol)))


def array_reader(
    read_tensor: Callable[[str], torch.Tensor | Coded], finite: bool
) -> Callable[[Symbol], np.ndarray | Coded]:
    def read(symbol: Symbol) -> np.ndarray | Coded:
        if isinstance(stored := read_tensor(name := parameter_name(symbol)), Coded):
            return stored
        tensor = stored.detach()
        if finite and tensor.numel() and not all(extreme.isfinite() for extreme in tensor.aminmax()):
            raise BadValueError(f"the tensor {name} holds a NaN or infinite value, so it cannot be quantised")
        return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()

    return read


def parameter_name(symbol: Symbol) -> str:
    return symbol.name.removeprefix("model.")  # Where `Logits` holds it.
