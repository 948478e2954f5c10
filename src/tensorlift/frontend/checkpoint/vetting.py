"""Refuses a model from its config alone, before its weights are downloaded."""

from pathlib import Path

import torch

from tensorlift.frontend.checkpoint.config import auto_class, read_config
from tensorlift.frontend.checkpoint.quiet import quietly
from tensorlift.frontend.checkpoint.skeleton import allocate_parameters, build_on_meta, compute_buffers

# Fewer parameters than this download in about the time that tracing takes.
WORTH_TRACING = 500_000_000


def vet_config(folder: Path) -> torch.nn.Module:
    """The model on the meta device, if the config is that of a causal language model that transformers can build."""
    config = read_config(folder)
    with quietly(f"transformers cannot build the model in {folder}"):
        return build_on_meta(auto_class(folder, config), config)


def stand_in(folder: Path) -> torch.nn.Module | None:
    """A model that traces as the checkpoint will. None if it is small, or has buffers that only the weights supply."""
    model = vet_config(folder)
    stored = model.state_dict().keys() & dict(model.named_buffers())
    if stored or sum(x.numel() for x in model.parameters()) < WORTH_TRACING:
        return None
    with quietly(f"transformers cannot build the model in {folder}"):
        compute_buffers(model)
        allocate_parameters(model)
    return model
