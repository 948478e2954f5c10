"""A multimodal checkpoint opens as its published class or as its text model, and they name its weights differently."""

from pathlib import Path
from typing import Any

import transformers
from torch import nn

from tensorlift.frontend.checkpoint.config import read_config
from tensorlift.frontend.checkpoint.quiet import quietly
from tensorlift.frontend.checkpoint.skeleton import build_on_meta


def build_wrapper(folder: Path, model: nn.Module) -> Any:
    """The published class on the meta device, or None unless `model` is only the text model of one."""
    config = read_config(folder)
    if transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), type(model)) is type(model):
        return None
    with quietly(f"transformers cannot build the multimodal model in {folder}"):
        return build_on_meta(transformers.AutoModelForImageTextToText, config)


def counterpart(name: str, source: Any, target: Any) -> str | None:
    """What `target` calls a module or tensor of `source`. None for one outside the decoder and the head."""
    for part in "get_decoder", "get_output_embeddings":
        old, new = (path_of(getattr(model, part)(), model) for model in (source, target))
        if f"{name}.".startswith(f"{old}."):
            return new + name.removeprefix(old)
    return None


def path_of(module: nn.Module, model: nn.Module) -> str:
    return next(path for path, x in model.named_modules() if x is module)
