"""Export a checkpoint's tokenizer, so that later starts need no transformers."""

from pathlib import Path
from typing import Any

import msgspec
from transformers import AutoTokenizer, TokenizersBackend

from tensorlift.errors import TensorliftError
from tensorlift.frontend.checkpoint.quiet import quietly
from tensorlift.frontend.checkpoint.tensors import read_json
from tensorlift.specs.text import SETTINGS_FILE, TOKENIZER_FILE, TextSettings

# Any one of these groups holds a whole vocabulary.
_VOCABULARIES = (
    ("tokenizer.json",),
    ("vocab.json", "merges.txt"),
    ("tokenizer.model",),
    ("spiece.model",),
    ("tekken.json",),
    ("vocab.txt",),
)
_COMPANIONS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja")
_TOKENIZER_FILES = (*(name for group in _VOCABULARIES for name in group), *_COMPANIONS)


def export_text(folder: Path, entry: Path) -> None:
    """Write the tokenizer, chat template and stop ids of the checkpoint in `folder` into the directory `entry`."""
    if (tokenizer := read_tokenizer(folder)) is not None:
        (entry / TOKENIZER_FILE).write_text(tokenizer.backend_tokenizer.to_str(), encoding="utf-8")
        template = tokenizer.chat_template
        settings = TextSettings(
            stop_ids=stop_ids(folder, tokenizer),
            has_tokenizer=True,
            chat_template=template.get("default") if isinstance(template, dict) else template,
            special_tokens=tokenizer.special_tokens_map,
            split_special_tokens=tokenizer.split_special_tokens,
        )
    else:
        settings = TextSettings(stop_ids(folder, None))
    (entry / SETTINGS_FILE).write_bytes(msgspec.json.encode(settings, order="deterministic"))


def read_tokenizer(folder: Path) -> Any:
    """None if the checkpoint has no tokenizer."""
    if not (present := [name for name in _TOKENIZER_FILES if (folder / name).is_file()]):
        return None
    _check_files(folder, present)
    tokenizer = _build_tokenizer(folder, present)
    # transformers turns these off on each call, whatever the checkpoint saved.
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    return tokenizer


class _StopConfig(msgspec.Struct):
    eos_token_id: int | list[int] | None = None
    text_config: "_StopConfig | None" = None

    def stop_ids(self) -> set[int]:
        own = {self.eos_token_id} if isinstance(self.eos_token_id, int) else set(self.eos_token_id or ())
        return own | self.text_config.stop_ids() if self.text_config else own


def stop_ids(folder: Path, tokenizer: Any) -> frozenset[int]:
    found: set[int] = set() if tokenizer is None else {tokenizer.eos_token_id} - {None}
    for path in (folder / "generation_config.json", folder / "config.json"):
        if path.is_file():
            try:
                found |= msgspec.convert(read_json(path), _StopConfig).stop_ids()
            except msgspec.ValidationError as error:
                raise TensorliftError(f"{path} is invalid: {error}") from error
    return frozenset(found)


def _check_files(folder: Path, present: list[str]) -> None:
    """transformers fills in for missing files in silence, and does not say which file it failed to parse."""
    vocabulary = next((group for group in _VOCABULARIES if set(group) <= set(present)), None)
    if vocabulary is None:
        begun = next((group for group in _VOCABULARIES if set(group) & set(present)), _VOCABULARIES[0])
        missing = next(name for name in begun if name not in present)
        raise TensorliftError(f"{folder / missing} is missing: {', '.join(present)} is only part of a tokenizer")
    if "special_tokens_map.json" in present and "tokenizer_config.json" not in present:
        raise TensorliftError(f"{folder / 'tokenizer_config.json'} is missing: special_tokens_map.json belongs with it")
    if "chat_template.jinja" in present and not (folder / "chat_template.jinja").stat().st_size:
        raise TensorliftError(f"{folder / 'chat_template.jinja'} is empty")
    documents = {name: read_json(folder / name) for name in present if name.endswith(".json")}
    if "merges.txt" in vocabulary:
        _check_merges(folder / "merges.txt", documents["vocab.json"])


def _check_merges(path: Path, vocabulary: dict[str, int]) -> None:
    """A cut list of merges still parses, but leaves the rest of the vocabulary out of reach."""
    merged = {line.replace(" ", "") for line in path.read_text(encoding="utf-8", errors="replace").splitlines()}
    unreachable = sum(len(token) > 1 and token not in merged for token in vocabulary)
    if unreachable > 512 + len(vocabulary) // 100:  # special, byte and filler tokens have no merge
        raise TensorliftError(f"{path} is truncated: no merge produces {unreachable} of the tokens in vocab.json")


def _build_tokenizer(folder: Path, present: list[str]) -> TokenizersBackend:
    described = f"the tokenizer in {folder} ({', '.join(present)})"
    with quietly(f"cannot load {described}"):
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    if not isinstance(tokenizer, TokenizersBackend):
        raise TensorliftError(f"{described} is a {type(tokenizer).__name__}, which the tokenizers library cannot run")
    # A class that finds none of the files it reads starts from its special tokens and at most a word marker.
    if len(tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys()) <= 1:
        expected = " or ".join(tokenizer.vocab_files_names.values())
        raise TensorliftError(f"{described} has an empty vocabulary: {type(tokenizer).__name__} reads {expected}")
    return tokenizer
