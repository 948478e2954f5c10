"""A GGUF file's tokenizer, chat templates and stop tokens.

transformers' loader builds the tokenizer. Where that would give other ids than the original's, it is corrected here.
"""

import json
from typing import Any, NamedTuple

from gguf import TokenType
from tokenizers import Tokenizer
from transformers import TokenizersBackend
from transformers.integrations.gguf import convert_gguf_tokenizer, get_gguf_tokenizer
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

from tensorlift.errors import TensorliftError
from tensorlift.frontend.checkpoint.quiet import quietly
from tensorlift.frontend.gguf.header import EMBEDDING, Header

_TEMPLATE = "tokenizer.chat_template"
_ADDED_TYPES = (TokenType.CONTROL, TokenType.USER_DEFINED)
# A file has room for few stop tokens, and often leaves out the one that ends a turn. llama.cpp knows these by sight.
_ENDINGS = {
    "<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>", "<turn|>",
    "<eos>", "<｜end▁of▁sentence｜>",
}  # fmt: skip
# In the Harmony format these end a reply, and <|end|> ends only the reasoning that comes before the answer.
_HARMONY_ENDINGS = {"<|return|>", "<|call|>"}
_SAMPLING = dict(temperature="temp", top_k="top_k", top_p="top_p", min_p="min_p", repetition_penalty="penalty_repeat")


class _ByteLevel(NamedTuple):
    """What the name of a pre-tokenizer implies, beyond the loader's pattern for it."""

    split: str | None  # its name in the loader's table, or None for GPT-2's pattern
    isolates_digits: bool = False
    composes: bool = False  # to NFC
    ignores_merges: bool = False  # for a word that is a token
    adds_bos: bool = False  # unless the file says


_BYTE_LEVELS = {name: _ByteLevel(name) for name in GGUF_PRE_TOKENIZER_SPLITS} | {
    name: kind
    for names, kind in {
        "gpt-2 phi-2": _ByteLevel(None),
        "mpt olmo": _ByteLevel(None, composes=True),
        "smollm starcoder refact": _ByteLevel(None, isolates_digits=True),
        "stablelm2": _ByteLevel("qwen2"),
        "qwen2 deepseek-r1-qwen": _ByteLevel("qwen2", composes=True),
        "qwen35": _ByteLevel("qwen35", composes=True),
        "llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 lfm2": _ByteLevel(
            "llama3", ignores_merges=True, adds_bos=True
        ),
        "tekken pixtral": _ByteLevel("tekken", ignores_merges=True, adds_bos=True),
    }.items()
    for name in names.split()
}


def read_tokenizer(header: Header) -> TokenizersBackend | None:
    """None if the file has none."""
    if not _has_tokenizer(header):
        return None
    with quietly(f"cannot load the tokenizer in {header.path}"):
        _check_vocabulary(header)
        architecture, vocabulary, options = get_gguf_tokenizer(str(header.path))
        if vocabulary["tokenizer_type"] == "gpt2":
            kind = _byte_level(header, vocabulary.get("pre_tokenizer_type"))
            described = _describe(architecture, vocabulary | {"pre_tokenizer_type": kind.split})
            _correct_byte_level(described, vocabulary, kind)
            options.setdefault("add_bos_token", kind.adds_bos)
            composes = kind.composes
        else:
            described = _describe(architecture, vocabulary)
            _correct_sentencepiece(described, vocabulary, header)
            composes = False
        if header.metadata.get("tokenizer.ggml.normalizer.nfc", composes):
            steps = [{"type": "NFC"}, *filter(None, [described["normalizer"]])]
            described["normalizer"] = {"type": "Sequence", "normalizers": steps}
        options["chat_template"] = _templates(header)
        return TokenizersBackend(tokenizer_object=Tokenizer.from_str(json.dumps(described)), **options)


def generation_fields(header: Header) -> dict[str, object]:
    """As a generation_config.json would have them."""
    metadata = header.metadata
    named = [metadata.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom")]
    tokens = metadata["tokenizer.ggml.tokens"] if _has_tokenizer(header) else ()
    endings = (_ENDINGS - {"<|end|>"}) | _HARMONY_ENDINGS if _HARMONY_ENDINGS.issubset(tokens) else _ENDINGS
    spelled = [index for index, token in enumerate(tokens) if token in endings]
    stated: dict[str, Any] = {field: metadata.get(f"general.sampling.{key}") for field, key in _SAMPLING.items()}
    # They are stored in float32, in which 0.6 is 0.6000000238.
    sampling = {field: round(x, 6) for field, x in stated.items() if type(x) in (int, float)}
    stop_ids = [x for x in named if x is not None] + spelled
    return dict(eos_token_id=stop_ids, suppress_tokens=metadata.get("tokenizer.ggml.suppress_tokens"), **sampling)


def _has_tokenizer(header: Header) -> bool:
    return header.metadata.get("tokenizer.ggml.model", "none") not in ("none", "no_vocab")


def _check_vocabulary(header: Header) -> None:
    metadata, prefix = header.metadata, "tokenizer.ggml."
    count = len(metadata[f"{prefix}tokens"])
    if (table := header.tensors.get(EMBEDDING)) and count > table.shape[0]:
        raise TensorliftError(f"{header.path} has {count:,} tokens, but its embedding has {table.shape[0]:,} rows.")
    for key, value in metadata.items():
        if key.startswith(f"{prefix}normalizer.") and value and not key.endswith(".nfc"):
            raise TensorliftError(f"{header.path} sets {key:.100}, which transformers' GGUF loader would ignore.")
        if key in (f"{prefix}scores", f"{prefix}token_type") and len(value) != count:
            raise TensorliftError(f"{header.path} has {count:,} tokens, but {len(value):,} entries in {key}.")
        if key.startswith(prefix) and key.endswith("_token_id") and value not in range(count):
            raise TensorliftError(f"{header.path} sets {key} to {value!r:.50}, but it has {count:,} tokens.")


def _byte_level(header: Header, name: object) -> _ByteLevel:
    if name not in _BYTE_LEVELS:
        raise TensorliftError(
            f"{header.path} has the pre-tokenizer {name or 'default'!r:.100}, which transformers' GGUF loader does "
            "not know, so text would get the wrong tokens. Use the safetensors checkpoint."
        )
    return _BYTE_LEVELS[name]


def _describe(architecture: str, vocabulary: dict[str, Any]) -> dict[str, Any]:
    """The loader's tokenizer, as a tokenizer.json."""
    return json.loads(convert_gguf_tokenizer(architecture, vocabulary)[0].to_str())


def _correct_byte_level(described: dict[str, Any], vocabulary: dict[str, Any], kind: _ByteLevel) -> None:
    tokens = vocabulary["tokens"]
    # The loader respells an added token that has a space or a wide letter, and then never matches it.
    described["model"]["vocab"] = {token: index for index, token in enumerate(tokens)}
    flags = dict(single_word=False, lstrip=False, rstrip=False, normalized=False)
    described["added_tokens"] = [
        dict(id=index, content=tokens[index], special=token_type == TokenType.CONTROL, **flags)
        for index, token_type in enumerate(vocabulary.get("token_type", ()))
        if token_type in _ADDED_TYPES
    ]
    described["model"]["ignore_merges"] = kind.ignores_merges
    if kind.isolates_digits:
        digits = {"type": "Digits", "individual_digits": True}
        described["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [digits, described["pre_tokenizer"]]}


def _correct_sentencepiece(described: dict[str, Any], vocabulary: dict[str, Any], header: Header) -> None:
    # The loader's classes add their usual special tokens to a vocabulary that lacks them, past the embedding's end.
    described["added_tokens"] = [x for x in described["added_tokens"] if x["id"] < len(vocabulary["tokens"])]
    implied = "never" if vocabulary.get("add_prefix_space") is False else None
    if scheme := header.metadata.get("tokenizer.ggml.metaspace.prepend_scheme", implied):
        described["normalizer"] = None
        described["pre_tokenizer"] = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
        strip = [] if scheme == "never" else [{"type": "Strip", "content": " ", "start": 1, "stop": 0}]
        described["decoder"]["decoders"] = [x for x in described["decoder"]["decoders"] if x["type"] != "Strip"] + strip


def _templates(header: Header) -> dict[str, str] | None:
    found = {key: x for key, x in header.metadata.items() if key == _TEMPLATE or key.startswith(f"{_TEMPLATE}.")}
    if wrong := [key for key, x in found.items() if not isinstance(x, str)]:
        raise TensorliftError(f"{header.path} is damaged: its {wrong[0]:.100} is not text.")
    return {key[len(_TEMPLATE) + 1 :] or "default": x for key, x in found.items()} or None
