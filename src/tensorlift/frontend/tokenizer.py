"""Reads a checkpoint's tokenizer and chat template."""

import copy
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase, TokenizersBackend

from tensorlift.checkpoint.files import TEMPLATES
from tensorlift.errors import BadValueError, TensorliftError
from tensorlift.frontend.checkpoint.config import read_config
from tensorlift.frontend.checkpoint.quiet import quietly
from tensorlift.frontend.checkpoint.tensors import as_plain_utf8, read_json, read_text, reading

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


def read_tokenizer(folder: Path, adapter: Path | None = None, trusts_code: bool = False) -> TokenizersBackend | None:
    """None if there is none. Trainer saves a tokenizer beside an adapter, and that is the one it was trained with."""
    has_own = adapter is not None and any((adapter / name).is_file() for group in _VOCABULARIES for name in group)
    home = adapter if adapter and has_own else folder
    if not (present := [name for name in _TOKENIZER_FILES if (home / name).is_file()]):
        return None
    _check_files(home, present)
    # The model's type has a say in the tokenizer's class, and an adapter has no config of its own.
    config = read_config(folder, trusts_code) if (folder / "config.json").is_file() else None
    tokenizer = _build_tokenizer(home, present, config)
    if adapter and not has_own:
        _take_special_tokens(tokenizer, adapter)
        tokenizer.chat_template = _saved_template(adapter) or tokenizer.chat_template
    elif has_own and "tokenizer_config.json" not in present:
        _take_special_tokens(tokenizer, folder)
    tokenizer.chat_template = tokenizer.chat_template or _saved_template(home) or _saved_template(folder)
    return _unbounded(tokenizer)


def given_tokenizer(tokenizer: object) -> TokenizersBackend:
    """A copy, so that the caller's stays as it is."""
    if not isinstance(tokenizer, TokenizersBackend):
        raise BadValueError(f"tokenizer must be one from transformers' AutoTokenizer, not {type(tokenizer).__name__}")
    return _unbounded(copy.deepcopy(tokenizer))


def chat_template(tokenizer: TokenizersBackend, name: str = "default") -> str | None:
    templates = tokenizer.chat_template
    return (templates if isinstance(templates, dict) else {"default": templates}).get(name)


def _unbounded(tokenizer: TokenizersBackend) -> TokenizersBackend:
    """transformers turns these off on each call, whatever the checkpoint saved."""
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    return tokenizer


def _saved_template(folder: Path) -> str | dict[str, str] | None:
    """In the order of transformers' tokenizers, and then of its processors. Several come as a dict, by name."""
    paths = {path.stem: path for path in folder.glob(f"{TEMPLATES}/*.jinja")}
    if (path := folder / "chat_template.jinja").is_file():
        paths["default"] = path
    if "default" in paths:
        templates = {name: read_text(path) for name, path in paths.items()}
        return templates if len(templates) > 1 else templates["default"]
    for name in "tokenizer_config.json", "processor_config.json", "chat_template.json":
        with reading(path := folder / name):
            if found := _fields(path).get("chat_template"):
                found = {x["name"]: x["template"] for x in found} if isinstance(found, list) else found
                return msgspec.convert(found, str | dict[str, str])
    return None


def _take_special_tokens(tokenizer: TokenizersBackend, folder: Path) -> None:
    """For a vocabulary and a config of which one is an adapter's, and the other its base model's."""

    def spelling(token: str | dict[str, str] | None) -> str | None:
        return token["content"] if isinstance(token, dict) else token

    with reading(path := folder / "tokenizer_config.json"):
        saved, added = (_fields(x) for x in (path, folder / "added_tokens.json"))
        named = {name: spelling(saved[name]) for name in ("bos_token", "eos_token", "unk_token") if saved.get(name)}
        needed = [*named.values(), *added]
        for name in "added_tokens_decoder", "extra_special_tokens", "additional_special_tokens":
            tokens = saved.get(name) or ()
            needed += map(spelling, tokens.values() if isinstance(tokens, dict) else tokens)
        # Padding never reaches a prompt.
        for token in set(needed) - {spelling(saved.get("pad_token"))} | set(named.values()):
            if tokenizer.backend_tokenizer.token_to_id(token) is None:
                raise TensorliftError(f"{path} goes with a vocabulary that has {token!r}, and that is missing")
    for name, token in named.items():
        setattr(tokenizer, name, token)


def _fields(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}


def _check_files(folder: Path, present: list[str]) -> None:
    """transformers fills in for missing files in silence, and does not say which file it failed to parse."""
    vocabulary = next((group for group in _VOCABULARIES if set(group) <= set(present)), None)
    if vocabulary is None:
        begun = next((group for group in _VOCABULARIES if set(group) & set(present)), _VOCABULARIES[0])
        missing = next(name for name in begun if name not in present)
        raise TensorliftError(f"{folder / missing} is missing: {', '.join(present)} is only part of a tokenizer")
    if "special_tokens_map.json" in present and "tokenizer_config.json" not in present:
        raise TensorliftError(f"{folder / 'tokenizer_config.json'} is missing: special_tokens_map.json belongs with it")
    if "chat_template.jinja" in present and not read_text(folder / "chat_template.jinja"):
        raise TensorliftError(f"{folder / 'chat_template.jinja'} is empty")
    documents = {name: read_json(folder / name) for name in present if name.endswith(".json")}
    if "merges.txt" in vocabulary:
        _check_merges(folder / "merges.txt", documents["vocab.json"])


def _check_merges(path: Path, vocabulary: dict[str, int]) -> None:
    """A cut list of merges still parses, but leaves the rest of the vocabulary out of reach."""
    merged = {line.replace(" ", "") for line in read_text(path).splitlines()}
    unreachable = sum(len(token) > 1 and token not in merged for token in vocabulary)
    if unreachable > 512 + len(vocabulary) // 100:  # special, byte and filler tokens have no merge
        raise TensorliftError(f"{path} is truncated: no merge produces {unreachable} of the tokens in vocab.json")


def _build_tokenizer(folder: Path, present: list[str], config: PreTrainedConfig | None) -> TokenizersBackend:
    described = f"the tokenizer in {folder} ({', '.join(present)})"
    # A tokenizer's own code is never run, since none of it would be there in a later start.
    build = partial(AutoTokenizer.from_pretrained, config=config, trust_remote_code=False, local_files_only=True)
    files = [*present, "config.json", *(f"{TEMPLATES}/{path.name}" for path in folder.glob(f"{TEMPLATES}/*.jinja"))]
    with quietly(f"cannot load {described}"), as_plain_utf8(folder, files) as plain:
        tokenizer = build(plain)
        if _needs_regex_fix(tokenizer):
            tokenizer = build(plain, fix_mistral_regex=True)
    if not isinstance(tokenizer, TokenizersBackend):
        raise TensorliftError(f"{described} is a {type(tokenizer).__name__}, which the tokenizers library cannot run")
    # A class that finds none of the files it reads starts from its special tokens and at most a word marker.
    if len(tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys()) <= 1:
        expected = " or ".join(tokenizer.vocab_files_names.values())
        raise TensorliftError(f"{described} has an empty vocabulary: {type(tokenizer).__name__} reads {expected}")
    return tokenizer


def _needs_regex_fix(tokenizer: PreTrainedTokenizerBase) -> bool:
    """transformers marks any large tokenizer of an older Mistral-shaped model, but only Mistral's own is wrong."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None or getattr(backend, "fix_mistral_regex", None) is not False:
        return False
    # Other large vocabularies have no byte-level pieces, or do not begin a text with <s>.
    return "<s>" in tokenizer.get_added_vocab() and backend.token_to_id("Ġ") is not None
