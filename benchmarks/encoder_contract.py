"""Compares a loaded encoder with the transformers model that was saved for it, for the survey and the tests."""

import inspect
from pathlib import Path

import numpy as np
import torch
from transformers import (
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    BertTokenizer,
    PreTrainedModel,
)

import tensorlift
from tensorlift.frontend.untouched import untouched
from tensorlift.reference.contract import FLOAT32_LIMIT, relative_rms_error

# A checkpoint without a head is an embedder with mean pooling.
HEADS = {"embedder": None, "classifier": AutoModelForSequenceClassification, "tagger": AutoModelForTokenClassification}
# Past the last bucket of distances and a page of keys, one token, a few, and around the reach of the windows.
LENGTHS = [150, 1, 2, 7, 13, 14, 25, 26, 64, 129]
_SPECIAL = ["[PAD]", "[CLS]", "[SEP]", "[UNK]", "[MASK]"]


def save_encoder(module: PreTrainedModel, folder: Path) -> Path:
    """With a tokenizer whose words are numbers."""
    module.save_pretrained(folder)
    words = [*_SPECIAL, *map(str, range(len(_SPECIAL), _vocabulary(module)))]
    BertTokenizer({word: number for number, word in enumerate(words)}).save_pretrained(folder)
    return folder


def _vocabulary(module: PreTrainedModel) -> int:
    """A model of characters states none."""
    return getattr(module.config.get_text_config(), "vocab_size", 128)


@torch.no_grad()
def eager_result(module: PreTrainedModel, ids: np.ndarray, token_types: np.ndarray | None) -> np.ndarray:
    """A row for the text or, from a tagger, for each token."""
    given = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    if "token_type_ids" in inspect.signature(module.forward).parameters:
        # The tokenizer gives zeros for a single text, and to some models those differ from no types at all.
        given["token_type_ids"] = np.zeros_like(ids) if token_types is None else token_types
    with untouched(module):  # A short text may switch a model to another kind of attention for good.
        result = module(**{name: torch.from_numpy(x)[None] for name, x in given.items()})
    return (result.logits.flatten(0, -2) if "logits" in result else result.last_hidden_state.mean(1)).numpy()


def encoder_fault(encoder: tensorlift.Encoder, module: PreTrainedModel) -> str | None:
    """Each text must meet the float32 contract, and give the same bits alone and in a batch."""
    random, engine = np.random.default_rng(0), encoder.engine
    lengths = np.minimum(LENGTHS, encoder.context)
    limits = {"ids": _vocabulary(module)} | dict.fromkeys(engine.encoding.marks, 2)
    texts = [{name: random.integers(limit, size=length) for name, limit in limits.items()} for length in lengths]
    # Padding that a text holds itself moves some models' positions, and the token that a causal classifier reads.
    texts[0]["ids"][[5, 6, -1]] = getattr(module.config, "pad_token_id", None) or 0
    alone = [engine.encode([length], **text) for length, text in zip(lengths, texts, strict=True)]
    for text, actual in zip(texts, alone, strict=True):
        error = relative_rms_error(actual, eager_result(module, text["ids"], text.get("token_types")))
        if not error <= FLOAT32_LIMIT:
            return f"relative RMS error {error:.1e} for {len(text['ids'])} tokens"
    together = engine.encode(lengths, **{name: np.concatenate([text[name] for text in texts]) for name in limits})
    return None if np.array_equal(together, np.vstack(alone)) else "its results depend on the batch"
