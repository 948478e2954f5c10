"""Export a block-diffusion model's settings for decoding."""

from pathlib import Path

import msgspec
import torch

from tensorlift.checkpoint.blocks import BLOCKS_FILE, BlockSettings
from tensorlift.errors import BadValueError, reporting
from tensorlift.frontend.checkpoint.clover import TENSORS
from tensorlift.frontend.checkpoint.config import text_fields
from tensorlift.frontend.checkpoint.tensors import read_json


def export_blocks(module: torch.nn.Module, folder: Path | None, entry: Path) -> None:
    """A checkpoint in `folder` has its generation config in a file, and any other module as an attribute."""
    if not any(name.endswith(TENSORS) for name, _ in module.named_parameters()):
        return
    if folder and (path := folder / "generation_config.json").is_file():
        generation = read_json(path)
    else:
        generation = getattr(getattr(module, "generation_config", None), "__dict__", {})
    given = {name: x for name, x in [*text_fields(module).items(), *generation.items()] if x is not None}
    with reporting("the model's settings for blocks are invalid", msgspec.ValidationError, kind=BadValueError):
        settings = msgspec.convert(given, BlockSettings)
    (entry / BLOCKS_FILE).write_bytes(msgspec.json.encode(settings))
