"""Exports a model's tokenizer, template and endings, so that later starts need no transformers."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np
from msgspec.structs import replace
from transformers import GenerationConfig, PreTrainedConfig, TokenizersBackend

from tensorlift.checkpoint.text import SETTINGS_FILE, TOKENIZER_FILE, TextSettings
from tensorlift.errors import reporting
from tensorlift.frontend.checkpoint.tensors import read_json
from tensorlift.frontend.gguf import tokenizer as gguf_tokenizer
from tensorlift.frontend.gguf.header import Header
from tensorlift.frontend.tokenizer import chat_template, given_tokenizer, read_tokenizer

T = TypeVar("T")
Documents = Mapping[str, object]  # configs' fields, each under the name that an error gives it

_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")


class _Config(msgspec.Struct):
    eos_token_id: int | list[int] | None = None
    text_config: "_Config | None" = None

    def stop_ids(self) -> set[int]:
        own = set(_listed(self.eos_token_id))
        return own | self.text_config.stop_ids() if self.text_config else own


class _Generation(_Config):
    stop_strings: str | list[str] | None = None
    suppress_tokens: list[Annotated[int, msgspec.Meta(ge=0)]] | None = None
    # One that transformers derived from config.json repeats its mistakes.
    is_derived: object = msgspec.field(default=False, name="_from_model_config")


def export_text(folder: Path, entry: Path, adapter: Path | None = None, trusts_code: bool = False) -> None:
    """Writes what the checkpoint in `folder` says about text into the directory `entry`."""
    tokenizer = read_tokenizer(folder, adapter, trusts_code)
    write_text(tokenizer, read_settings(folder, tokenizer, adapter), entry)


def export_gguf_text(header: Header, entry: Path) -> None:
    tokenizer = gguf_tokenizer.read_tokenizer(header)
    write_text(tokenizer, _settings({}, {str(header.path): gguf_tokenizer.generation_fields(header)}, tokenizer), entry)


def export_module_text(module: object, given: object, stop_ids: Iterable[int] | None, entry: Path) -> None:
    """The same for a module, whose own stop ids give way to any that the caller names."""
    tokenizer = None if given is None else given_tokenizer(given)
    config, generation = (
        {f"the model's {name}": _plain(x)} if isinstance(x := getattr(module, name, None), kind) else {}
        for name, kind in (("config", PreTrainedConfig), ("generation_config", GenerationConfig))
    )
    settings = _settings(config, generation, tokenizer)
    write_text(tokenizer, settings if stop_ids is None else replace(settings, stop_ids=frozenset(stop_ids)), entry)


def read_settings(folder: Path, tokenizer: TokenizersBackend | None, adapter: Path | None = None) -> TextSettings:
    def documents(*paths: Path | None) -> Documents:
        return {str(path): read_json(path) for path in paths if path and path.is_file()}

    generation = documents(folder / "generation_config.json", adapter and adapter / "generation_config.json")
    return _settings(documents(folder / "config.json"), generation, tokenizer)


def _settings(configs: Documents, generation_configs: Documents, tokenizer: TokenizersBackend | None) -> TextSettings:
    """The union of what each says."""
    generations = list(_checked(generation_configs, _Generation))
    of_model = frozenset(x for config in _checked(configs, _Config) for x in config.stop_ids())
    stop_ids = of_model.union(*(x.stop_ids() for x in generations))
    sampling = {name: x for fields in generation_configs.values() for name, x in _sampling(fields).items()}
    suppressed = tuple(sorted({token for x in generations for token in x.suppress_tokens or ()}))
    if tokenizer is None:
        # Stop strings cannot be seen without text.
        return TextSettings(stop_ids, suppress_tokens=suppressed, sampling=sampling)
    # config.json often keeps its class's default, such as 2, which another vocabulary spells as "#".
    ordinary = {x for x in of_model if 0 <= x < len(tokenizer) and x not in tokenizer.added_tokens_decoder}
    stale = ordinary.difference(*(x.stop_ids() for x in generations if not x.is_derived))
    return TextSettings(
        stop_ids=(stop_ids - stale).union(_listed(tokenizer.eos_token_id)),
        has_tokenizer=True,
        chat_template=chat_template(tokenizer),
        special_tokens=tokenizer.special_tokens_map,
        split_special_tokens=tokenizer.split_special_tokens,
        control_tokens=None if tokenizer.chat_control_tokens is None else tuple(tokenizer.chat_control_tokens),
        stop_strings=tuple(dict.fromkeys(text for x in generations for text in _listed(x.stop_strings) if text)),
        suppress_tokens=suppressed,
        sampling=sampling,
        tool_template=chat_template(tokenizer, "tool_use"),
        response_template=x if isinstance(x := tokenizer.response_template, dict) else None,
    )


def _sampling(fields: Any) -> dict[str, int | float]:
    """A value that is no number is passed over, since few callers ask for these."""
    implied = {"temperature": 1.0} if fields.get("do_sample") else {}
    given = {name: x for name in _SAMPLING if type(x := fields.get(name)) in (int, float)}
    return implied | given | ({"temperature": 0.0} if fields.get("do_sample") is False else {})


def _checked(documents: Documents, kind: type[T]) -> Iterator[T]:
    for name, fields in documents.items():
        with reporting(f"{name} is invalid", msgspec.ValidationError):
            yield msgspec.convert(fields, kind)


def _listed(value: T | list[T] | None) -> list[T]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _plain(config: PreTrainedConfig | GenerationConfig) -> dict[str, object]:
    """Scripts set ids from NumPy, or from a tokenizer that gave None for a token."""
    fields = config.to_dict()
    for name in "eos_token_id", "suppress_tokens":
        fields[name] = [int(x) for x in np.ravel(fields.get(name, ())) if x is not None]
    return fields


def write_text(tokenizer: TokenizersBackend | None, settings: TextSettings, entry: Path) -> None:
    if tokenizer is not None:
        (entry / TOKENIZER_FILE).write_text(tokenizer.backend_tokenizer.to_str(), encoding="utf-8")
    (entry / SETTINGS_FILE).write_bytes(msgspec.json.encode(settings, order="deterministic"))
