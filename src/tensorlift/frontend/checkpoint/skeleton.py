"""A transformers model that can be traced, built without the time or the memory that its weights would take."""

from collections.abc import Callable, Iterable

import torch
from transformers import AutoModel, PreTrainedConfig, PreTrainedModel, initialization


def build_on_meta(auto_class: type[AutoModel], config: PreTrainedConfig) -> PreTrainedModel:
    """The model with no storage and nothing tied yet: what to tie depends on what the checkpoint holds."""
    with torch.device("meta"), initialization.no_tie_weights(), initialization.meta_device_safe_creation_ops():
        model = auto_class.from_config(
            config,
            dtype=torch.float32,
            attn_implementation="eager",
            experts_implementation=None,  # A config could otherwise name a kernel to fetch from the hub.
            trust_remote_code=False,
        )
    return model.eval()


def compute_buffers(model: PreTrainedModel) -> None:
    """Fill the buffers, such as RoPE's frequencies, by running the initialisers while the parameters are on meta."""
    _replace(model, model.named_buffers(remove_duplicate=False), lambda meta: torch.zeros(meta.shape, dtype=meta.dtype))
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
