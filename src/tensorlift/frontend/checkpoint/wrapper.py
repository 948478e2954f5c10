"""A multimodal checkpoint opens as its published class or as its text model, and they name its weights differently."""

from pathlib import Path

import transformers
from torch import nn
from transformers import PreTrainedModel

from tensorlift.frontend.checkpoint.config import read_config
from tensorlift.frontend.checkpoint.own_code import is_own
from tensorlift.frontend.checkpoint.quiet import quietly
from tensorlift.frontend.checkpoint.skeleton import build_on_meta


def build_wrapper(folder: Path, model: nn.Module) -> PreTrainedModel | None:
    """The published class on the meta device, or None unless `model` is only the text model of one."""
    if is_own(type(model)):
        return None
    config = read_config(folder)
    if transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), type(model)) is type(model):
        return None
    with quietly(f"transformers cannot build the multimodal model in {folder}"):
        return build_on_meta(transformers.AutoModelForImageTextToText, config)


def counterpart(name: str, source: PreTrainedModel, target: PreTrainedModel) -> str | None:
    """What `target` calls a module or tensor of `source`. None for one outside the decoder and the head."""
    for find_path in decoder_path, _head_path:
        old, new = find_path(source), find_path(target)
        if f"{name}.".startswith(f"{old}."):
            return new + name.removeprefix(old)
    return None


def decoder_path(model: PreTrainedModel) -> str:
    """The innermost model around the embedding. `get_decoder` gives some text models back whole, head and all."""
    embedding = path_of(model.get_input_embeddings(), model)
    models = (path for path, x in model.named_modules() if isinstance(x, PreTrainedModel))
    return max((path for path in models if embedding.startswith(f"{path}.")), key=len, default="")


def _head_path(model: PreTrainedModel) -> str:
    return path_of(model.get_output_embeddings(), model)


def path_of(module: nn.Module, model: nn.Module) -> str:
    return next(path for path, x in model.named_modules() if x is module)
