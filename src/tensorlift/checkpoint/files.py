"""Which of a folder's or a hub repository's files define a model."""

import json
import os
import re
from collections.abc import Collection
from pathlib import Path

import msgspec

from tensorlift.errors import TensorliftError, reporting

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
TEMPLATES = "additional_chat_templates"
_CONFIG_OR_TOKENIZER = re.compile(
    rf"""(generation_|processor_)?config\.json
    | (tokenizer[^/]*|special_tokens_map|added_tokens|tekken|emoji)\.json
    | [^/]*vocab[^/]*\.(json|txt) | merges\.txt | [^/]+\.(model(\.v\d+)?|spm|tiktoken)
    | chat_template\.(jinja|json) | {TEMPLATES}/[^/]+\.jinja""",
    re.VERBOSE,
)
_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def text_files(present: Collection[str]) -> list[str]:
    return sorted(filter(_CONFIG_OR_TOKENIZER.fullmatch, present))


def code_files(present: Collection[str]) -> list[str]:
    """transformers imports a checkpoint's code only from beside its config."""
    return sorted(name for name in present if name.endswith(".py") and "/" not in name)


def small_files(model: str, present: Collection[str], with_code: bool = False) -> list[str]:
    """The config, tokenizer, template and index among a checkpoint's files. Raises unless it is one we can read."""
    if CONFIG not in present:
        raise TensorliftError(f"{model} has no {CONFIG}, so it is not a transformers checkpoint.")
    names = text_files(present) + (code_files(present) if with_code else [])
    if WEIGHTS in present:
        return names
    if INDEX in present:
        return [*names, INDEX]
    if any(re.fullmatch(r"model.*-of-\d+\.safetensors", name) for name in present):
        raise TensorliftError(f"{model} has shards, but their index {INDEX} is missing.")
    if pickles := sorted(name for name in present if name.endswith(_PICKLE_SUFFIXES) and "training_args" not in name):
        raise TensorliftError(
            f"{model} has only pickled weights ({pickles[0]}), which can run code when loaded. "
            "Convert them to safetensors."
        )
    raise TensorliftError(f"{model} has no weights: {WEIGHTS} is missing.")


def weight_files(folder: Path, listed: Collection[str] = ()) -> list[str]:
    """`listed` stands for the folder's own files, where some are yet to be downloaded."""
    present = listed or os.listdir(folder)
    # As in transformers, a single file wins over an index beside it.
    if WEIGHTS in present or INDEX not in present:
        return [WEIGHTS]
    with reporting(f"{folder / INDEX} is truncated or damaged", ValueError):
        shards = sorted(set(msgspec.convert(json.loads((folder / INDEX).read_bytes()), _Index).weight_map.values()))
    for shard in shards:
        if not shard.endswith(".safetensors") or Path(shard).is_absolute() or ".." in Path(shard).parts:
            raise TensorliftError(f"{folder / INDEX} names {shard}, which is not a safetensors file in its folder.")
    return shards
