"""An encoder's checkpoint, as one module to trace, a source of its weights, and its tokenizer."""

from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import torch
import transformers
from tokenizers import normalizers
from transformers import PreTrainedConfig, TokenizersBackend

from tensorlift.checkpoint.coded import Coded, Format
from tensorlift.checkpoint.encoder import ENCODER_FILE
from tensorlift.checkpoint.files import CONFIG
from tensorlift.checkpoint.pipeline import Head, Pipeline, read_pipeline
from tensorlift.checkpoint.text import TextSettings
from tensorlift.errors import BadValueError, TensorliftError
from tensorlift.frontend.checkpoint.config import context_length, read_config
from tensorlift.frontend.checkpoint.own_code import own_class
from tensorlift.frontend.checkpoint.reader import Checkpoint
from tensorlift.frontend.checkpoint.reference import load_reference
from tensorlift.frontend.checkpoint.stages import Whole
from tensorlift.frontend.text import write_text
from tensorlift.frontend.tokenizer import chat_template, read_tokenizer

# For each head, transformers' auto classes and the configs that they know. The first that fits counts.
_AUTO_CLASSES: dict[Head, tuple[tuple[str, str], ...]] = {
    "none": (("AutoModelForTextEncoding", "MODEL_FOR_TEXT_ENCODING_MAPPING"), ("AutoModel", "MODEL_MAPPING")),
    "sequence": (("AutoModelForSequenceClassification", "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING"),),
    "token": (("AutoModelForTokenClassification", "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING"),),
}
# transformers writes a huge number for a tokenizer without a limit.
_MOST_LENGTH = 1 << 30
# For a checkpoint that states no limit at all.
UNSTATED_CONTEXT = 8192


class EncoderCheckpoint:
    """`model` is the whole encoder. Its transformers model has unwritten parameters, which `parameter` reads."""

    def __init__(self, folder: Path, trusts_code: bool = False) -> None:
        self.pipeline = pipeline = read_pipeline(folder)
        self._tokenizer = _tokenizer(pipeline, trusts_code)
        self._trunk = Checkpoint(pipeline.trunk, None, trusts_code, partial(encoder_class, pipeline.head))
        self.model = Whole(folder, pipeline, self._trunk.model, _token_types(pipeline, self._tokenizer))
        self._own = dict(self.model.after_model.named_parameters("after_model"))

    @property
    def note(self) -> str | None:
        return self._trunk.note

    def context(self, asked: int | None) -> int:
        """By default the folder's maximum length, or else the tokenizer's, within the model's positions."""
        positions = context_length(self._trunk.model.config)
        if asked and positions and asked > positions:
            raise BadValueError(f"the context cannot be {asked} tokens: the model has {positions} positions")
        limits = self.pipeline.max_length or self._tokenizer.model_max_length, positions
        return asked or min((int(x) for x in limits if x and 0 < x < _MOST_LENGTH), default=UNSTATED_CONTEXT)

    def parameter(self, name: str) -> torch.Tensor | Coded:
        return self._own[name] if name in self._own else self._trunk.parameter(name)

    def format_of(self, name: str) -> Format | None:
        return None if name in self._own else self._trunk.format_of(name)

    def export_text(self, entry: Path, width: int) -> None:
        """Writes all that turns texts into the Program's inputs, and its output of this width into a result."""
        tokenizer, settings = self._tokenizer, self.pipeline.settings
        text = TextSettings(
            stop_ids=frozenset(),
            has_tokenizer=True,
            chat_template=chat_template(tokenizer) if self.pipeline.uses_template else None,
            special_tokens=tokenizer.special_tokens_map,
            split_special_tokens=tokenizer.split_special_tokens,
        )
        write_text(tokenizer, text, entry)
        names = self._trunk.model.config.id2label if self.pipeline.head != "none" else {}
        settings = msgspec.structs.replace(
            settings,
            labels=() if settings.task == "embed" else tuple(str(names.get(x, f"LABEL_{x}")) for x in range(width)),
            special_ids=tuple(sorted(x for x in tokenizer.all_special_ids if x is not None)),
            cuts_start=tokenizer.truncation_side == "left",
        )
        (entry / ENCODER_FILE).write_bytes(msgspec.json.encode(settings))


def encoder_class(head: Head, folder: Path, config: PreTrainedConfig, trusts_code: bool = False) -> Any:
    """The class, or transformers' auto class, for the model with this head. A decoder that follows it is left out."""
    choices = _AUTO_CLASSES[head]
    usual = choices[-1][0]
    if trusts_code and (own := own_class(folder, getattr(config, "auto_map", None), usual)):
        return own
    for name, mapping in choices:
        if type(config) in getattr(transformers, mapping) and not (name == "AutoModel" and config.is_encoder_decoder):
            return getattr(transformers, name)
    raise TensorliftError(f"{folder / CONFIG} describes a {config.model_type} model, which has no encoder for {usual}.")


def vet_encoder(folder: Path, trusts_code: bool = False) -> None:
    """Raises what a folder without the model's weights can show."""
    pipeline = read_pipeline(folder)
    encoder_class(pipeline.head, pipeline.trunk, read_config(pipeline.trunk, trusts_code), trusts_code)


def load_encoder_reference(folder: Path, dtype: torch.dtype, trusts_code: bool = False) -> Whole:
    """With the model as transformers loads it."""
    pipeline = read_pipeline(folder)
    model = load_reference(pipeline.trunk, dtype, None, trusts_code, partial(encoder_class, pipeline.head))
    whole = Whole(folder, pipeline, model, _token_types(pipeline, _tokenizer(pipeline, trusts_code)))
    whole.after_model.to(dtype)
    return whole


def _tokenizer(pipeline: Pipeline, trusts_code: bool) -> TokenizersBackend:
    if (tokenizer := read_tokenizer(pipeline.trunk, None, trusts_code)) is None:
        raise TensorliftError(
            f"{pipeline.trunk} has no tokenizer files, such as tokenizer.json. An encoder needs them."
        )
    if pipeline.lowers_case:
        backend = tokenizer.backend_tokenizer
        own: list[Any] = [] if backend.normalizer is None else [backend.normalizer]
        is_sequence = isinstance(backend.normalizer, normalizers.Sequence)
        steps = list(own[0]) if is_sequence else own
        if not any(isinstance(x, normalizers.Lowercase) for x in steps):
            backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *steps])
    return tokenizer


def _token_types(pipeline: Pipeline, tokenizer: TokenizersBackend) -> list[int]:
    """Those of a sample input. An embedder never reads a pair, so its types are usually a constant."""
    if "token_type_ids" not in tokenizer.model_input_names:
        return []
    texts = ["a"] if pipeline.settings.task == "embed" else ["a", "b"]
    return tokenizer.backend_tokenizer.encode(*texts).type_ids or [0]
