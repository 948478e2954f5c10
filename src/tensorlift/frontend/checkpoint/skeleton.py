"""A transformers model that can be traced, built without the time or the memory that its weights would take."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel, initialization

from tensorlift.frontend.checkpoint.own_code import is_own, parameters_on_meta


def build_on_meta(model_class: Any, config: PreTrainedConfig) -> PreTrainedModel:
    """The model with no storage and nothing tied yet: what to tie depends on what the checkpoint holds."""
    # A config could otherwise name an experts' kernel to fetch from the hub.
    options = dict(dtype=torch.float32, attn_implementation="eager", experts_implementation=None)
    without_storage = parameters_on_meta() if is_own(model_class) else torch.device("meta")
    with without_storage, initialization.no_tie_weights(), initialization.meta_device_safe_creation_ops():
        if issubclass(model_class, PreTrainedModel):
            return model_class._from_config(config, **options).eval()
        return model_class.from_config(config, trust_remote_code=False, **options).eval()


def compute_buffers(model: PreTrainedModel) -> None:
    """Fill the buffers, such as RoPE's frequencies, by running the initialisers while the parameters are on meta."""
    unfilled = [(name, x) for name, x in model.named_buffers(remove_duplicate=False) if x.is_meta]
    if is_own(type(model)) and (lost := sorted(dict(unfilled).keys() - model.state_dict().keys())):
        raise ValueError(f"its buffer {lost[0]} is computed from a parameter, and is not saved")
    _replace(model, unfilled, lambda meta: torch.zeros(meta.shape, dtype=meta.dtype))
    for parameter in model.parameters():
        parameter._is_hf_initialized = True  # Even on meta, a random initialiser takes a millisecond.
    with torch.random.fork_rng(devices=[]):
        model.initialize_weights()


def allocate_parameters(model: PreTrainedModel) -> None:
    """Move the parameters to the CPU. Pages that are never written take address space, but no memory."""
    _replace(
        model,
        model.named_parameters(remove_duplicate=False),
        lambda meta: torch.nn.Parameter(torch.empty(meta.shape, dtype=meta.dtype), meta.requires_grad),
    )


def _replace(
    model: torch.nn.Module, named: Iterable[tuple[str, torch.Tensor]], make: Callable[[torch.Tensor], torch.Tensor]
) -> None:
    """Swap each tensor for a new one, keeping shared tensors shared."""
    made: dict[torch.Tensor, torch.Tensor] = {}
    for name, old in list(named):
        if old not in made:
            made[old] = make(old)
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, made[old])
