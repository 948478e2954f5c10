"""Training checkpoints: a safetensors file for each trained tensor, whole, whichever ranks held its parts."""

from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from tensorlift.errors import TensorliftError
from tensorlift.training.folder import Folder
from tensorlift.training.optimiser import Optimiser
from tensorlift.training.ranks import Ranks


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    try:
        save_file({name: x.contiguous() for name, x in tensors.items()}, path, {"format": "pt"})
    except SafetensorError as error:
        raise TensorliftError(f"Cannot write {path}: {error}") from error


def save(folder: Folder, step: int, optimiser: Optimiser, ranks: Ranks) -> None:
    ranks.on_first(folder.start_staging)
    for x, state in optimiser.states.items():
        whole = {name: x.gathered(own, ranks) for name, own in state.items()}
        ranks.on_first(partial(write_tensors, folder.staging / f"{x.name}.safetensors", whole))
    ranks.on_first(partial(folder.keep_checkpoint, step))


def restore(folder: Folder, step: int, optimiser: Optimiser, ranks: Ranks) -> None:
    for x, state in optimiser.states.items():
        whole = {name: torch.empty(x.whole_shape) for name in state}
        ranks.on_first(partial(_read_into, whole, folder.checkpoint(step) / f"{x.name}.safetensors"))
        for name, own in state.items():
            own.copy_(ranks.broadcast(whole[name])[x.share(ranks.rank)])
    optimiser.publish()


def _read_into(tensors: dict[str, Tensor], path: Path) -> None:
    try:
        stored = load_file(path)
    except (SafetensorError, OSError) as error:
        raise TensorliftError(f"{path} is missing or damaged: {error}") from error
    if {name: x.shape for name, x in stored.items()} != {name: x.shape for name, x in tensors.items()}:
        raise TensorliftError(f"{path} does not fit this model")
    for name, x in tensors.items():
        x.copy_(stored[name])
