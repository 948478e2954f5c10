"""What a model's configs say about ending a reply, and about the tokens that it must never hold."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec
from transformers import TokenizersBackend

from tensorlift.checkpoint.text import TextSettings
from tensorlift.errors import reporting
from tensorlift.frontend.checkpoint.tensors import read_json

T = TypeVar("T")
Documents = Mapping[str, object]  # configs' fields, each under the name that an error gives it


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


def read_endings(folder: Path, tokenizer: TokenizersBackend | None, adapter: Path | None = None) -> TextSettings:
    def documents(*paths: Path | None) -> Documents:
        return {str(path): read_json(path) for path in paths if path and path.is_file()}

    generation = documents(folder / "generation_config.json", adapter and adapter / "generation_config.json")
    return endings_of(documents(folder / "config.json"), generation, tokenizer)


def endings_of(configs: Documents, generation_configs: Documents, tokenizer: TokenizersBackend | None) -> TextSettings:
    """The union of what each says."""
    generations = list(_checked(generation_configs, _Generation))
    stop_ids = {x for config in _checked(configs, _Config) for x in config.stop_ids()}
    stale = {x for x in stop_ids if _is_ordinary(x, tokenizer)}
    for generation in generations:
        stop_ids |= generation.stop_ids()
        if not generation.is_derived:
            stale -= generation.stop_ids()
    stop_ids -= stale
    if tokenizer is not None and tokenizer.eos_token_id is not None:
        stop_ids.add(tokenizer.eos_token_id)
    return TextSettings(
        frozenset(stop_ids),
        stop_strings=tuple(dict.fromkeys(text for x in generations for text in _listed(x.stop_strings) if text)),
        suppress_tokens=tuple(sorted({token for x in generations for token in x.suppress_tokens or ()})),
    )


def _is_ordinary(token_id: int, tokenizer: TokenizersBackend | None) -> bool:
    """config.json often keeps its class's default, such as 2, which another vocabulary spells as "#"."""
    return tokenizer is not None and 0 <= token_id < len(tokenizer) and token_id not in tokenizer.added_tokens_decoder


def _checked(documents: Documents, kind: type[T]) -> Iterator[T]:
    for name, fields in documents.items():
        with reporting(f"{name} is invalid", msgspec.ValidationError):
            yield msgspec.convert(fields, kind)


def _listed(value: T | list[T] | None) -> list[T]:
    return value if isinstance(value, list) else [] if value is None else [value]
