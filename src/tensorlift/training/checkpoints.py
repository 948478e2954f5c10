"""Training checkpoints: a safetensors file for each trained tensor, whole, whichever ranks held its parts."""

from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from tensorlift.errors import TensorliftError, reporting
from tensorlift.training.folder import Folder
from tensorlift.training.optimiser import Optimiser
from tensorlift.training.ranks import Ranks


def write_tensors(path: Path, tensors: dict[str, Tensor], **metadata: str) -> None:
    with reporting(f"Cannot write {path}", SafetensorError):
        save_file({name: x.contiguous() for name, x in tensors.items()}, path, {"format": "pt", **metadata})
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors leaves a file to its owner alone.


def save(folder: Folder, step: int, optimiser: Optimiser, ranks: Ranks) -> None:
    ranks.on_first(folder.start_staging)
    for x, state in optimiser.states.items():
        whole = {name: x.gathered(own, ranks) for name, own in state.items()}
        ranks.on_first(partial(write_tensors, folder.staging / f"{x.name}.safetensors", whole, step=str(step)))
    ranks.on_first(partial(folder.keep_checkpoint, step))


def restore(folder: Folder, step: int, optimiser: Optimiser, ranks: Ranks) -> None:
    for x, state in optimiser.states.items():
        whole = {name: torch.empty(x.whole_shape) for name in state}
        ranks.on_first(partial(_read_into, whole, step, folder.checkpoint(step) / f"{x.name}.safetensors"))
        for name, own in state.items():
            own.copy_(ranks.broadcast(whole[name])[x.share(ranks.rank)])
    optimiser.publish()


def _read_into(tensors: dict[str, Tensor], step: int, path: Path) -> None:
    with reporting(f"{path} is missing or damaged", SafetensorError, OSError), safe_open(path, "pt") as file:
        stored, metadata = {name: file.get_tensor(name) for name in file.offset_keys()}, file.metadata() or {}
    if metadata.get("step") != str(step):
        raise TensorliftError(f"{path} is from step {metadata.get('step')}, not from step {step}")
    if {name: x.shape for name, x in stored.items()} != {name: x.shape for name, x in tensors.items()}:
        raise TensorliftError(f"{path} does not fit this model")
    for name, x in tensors.items():
        x.copy_(stored[name])
