"""Refuses a model from its config alone, before its weights are downloaded."""

from pathlib import Path

from transformers import PreTrainedModel

from tensorlift.frontend.checkpoint.config import model_class, read_config
from tensorlift.frontend.checkpoint.quiet import quietly
from tensorlift.frontend.checkpoint.skeleton import allocate_parameters, build_on_meta, compute_buffers

# Fewer parameters than this download in about the time that tracing takes.
WORTH_TRACING = 500_000_000


def vet_config(folder: Path, trusts_code: bool = False) -> PreTrainedModel:
    """The model on the meta device, if the config is that of a causal language model that transformers can build."""
    config = read_config(folder, trusts_code)
    with quietly(f"transformers cannot build the model in {folder}"):
        return build_on_meta(model_class(folder, config, trusts_code), config)


def stand_in(folder: Path, model: PreTrainedModel) -> bool:
    """Makes a vetted model trace as the checkpoint will, unless it is small or has buffers that only weights supply."""
    stored = model.state_dict().keys() & dict(model.named_buffers())
    if stored or sum(x.numel() for x in model.parameters()) < WORTH_TRACING:
        return False
    with quietly(f"transformers cannot build the model in {folder}"):
        model.tie_weights(recompute_mapping=False)
        compute_buffers(model)
        allocate_parameters(model)
    return True
