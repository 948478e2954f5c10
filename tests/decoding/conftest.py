import shutil
from functools import cache
from pathlib import Path

import pytest
import tokenizers
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from tokenizers import decoders, models, normalizers

from tensorlift.checkpoint.text import TextSettings
from tensorlift.decoding.tokenizer import Tokenizer
from tensorlift.frontend.text import export_text

REPOSITORIES = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "gpt2": "openai-community/gpt2",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
COMMON_FILES = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]
FILES = {
    "smollm2": [*COMMON_FILES, "vocab.json", "merges.txt", "special_tokens_map.json"],
    "gpt2": [*COMMON_FILES, "vocab.json", "merges.txt"],
    "granite": [*COMMON_FILES, "vocab.json", "merges.txt", "special_tokens_map.json", "added_tokens.json"],
}


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """checkpoint(name) is a fresh folder with a model's tokenizer and config files."""

    def copy(name):
        folder = tmp_path_factory.mktemp(name)
        for file in FILES[name]:
            source = try_to_load_from_cache(REPOSITORIES[name], file) or hf_hub_download(REPOSITORIES[name], file)
            shutil.copyfile(Path(source), folder / file)
        return folder

    return copy


@pytest.fixture(scope="session")
def exported(checkpoint, tmp_path_factory):
    """exported(name) is a model's cache entry."""

    @cache
    def export(name):
        entry = tmp_path_factory.mktemp("entry")
        export_text(checkpoint(name), entry)
        return entry

    return export


@pytest.fixture(scope="session")
def byte_level(exported):
    return Tokenizer.load(exported("smollm2"))


@pytest.fixture(scope="session")
def byte_fallback():
    """A SentencePiece-style tokenizer: ▁ for a space, one in front of the text, and bytes for unknown characters."""
    merges = [("▁", "a"), ("▁a", "b"), ("b", "c"), ("▁", "▁")]
    tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcé\ufffd", *map("".join, merges)]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return Tokenizer(backend, TextSettings(frozenset(), has_tokenizer=True))
