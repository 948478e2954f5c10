"""Exports a model's tokenizer, template and endings, so that later starts need no transformers."""

from collections.abc import Iterable
from pathlib import Path

import msgspec
import numpy as np
from msgspec.structs import replace
from transformers import GenerationConfig, PreTrainedConfig, TokenizersBackend

from tensorlift.checkpoint.text import SETTINGS_FILE, TOKENIZER_FILE, TextSettings
from tensorlift.frontend.endings import endings_of, read_endings
from tensorlift.frontend.tokenizer import chat_template, given_tokenizer, read_tokenizer


def export_text(folder: Path, entry: Path, adapter: Path | None = None) -> None:
    """Writes what the checkpoint in `folder` says about text into the directory `entry`."""
    tokenizer = read_tokenizer(folder, adapter)
    _write(tokenizer, read_endings(folder, tokenizer, adapter), entry)


def export_module_text(module: object, given: object, stop_ids: Iterable[int] | None, entry: Path) -> None:
    """The same for a module, whose own stop ids give way to any that the caller names."""
    tokenizer = None if given is None else given_tokenizer(given)
    config, generation = (
        {f"the model's {name}": _plain(x)} if isinstance(x := getattr(module, name, None), kind) else {}
        for name, kind in (("config", PreTrainedConfig), ("generation_config", GenerationConfig))
    )
    endings = endings_of(config, generation, tokenizer)
    _write(tokenizer, endings if stop_ids is None else replace(endings, stop_ids=frozenset(stop_ids)), entry)


def text_settings(tokenizer: TokenizersBackend | None, endings: TextSettings) -> TextSettings:
    if tokenizer is None:
        # Stop strings cannot be seen without text.
        return replace(endings, stop_strings=())
    return replace(
        endings,
        has_tokenizer=True,
        chat_template=chat_template(tokenizer),
        special_tokens=tokenizer.special_tokens_map,
        split_special_tokens=tokenizer.split_special_tokens,
        control_tokens=None if tokenizer.chat_control_tokens is None else tuple(tokenizer.chat_control_tokens),
    )


def _plain(config: PreTrainedConfig | GenerationConfig) -> dict[str, object]:
    """Scripts set ids from NumPy, or from a tokenizer that gave None for a token."""
    fields = config.to_dict()
    for name in "eos_token_id", "suppress_tokens":
        fields[name] = [int(x) for x in np.ravel(fields.get(name, ())) if x is not None]
    return fields


def _write(tokenizer: TokenizersBackend | None, endings: TextSettings, entry: Path) -> None:
    if tokenizer is not None:
        (entry / TOKENIZER_FILE).write_text(tokenizer.backend_tokenizer.to_str(), encoding="utf-8")
    (entry / SETTINGS_FILE).write_bytes(msgspec.json.encode(text_settings(tokenizer, endings), order="deterministic"))
