"""Reads config.json, and refuses what is not a plain causal language model that transformers itself implements."""

from pathlib import Path
from typing import Any

import transformers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, PreTrainedConfig

from tensorlift.checkpoint.files import CONFIG, INDEX, WEIGHTS
from tensorlift.errors import TensorliftError
from tensorlift.frontend.checkpoint import clover
from tensorlift.frontend.checkpoint.limits import check_numbers
from tensorlift.frontend.checkpoint.quiet import quietly
from tensorlift.frontend.checkpoint.tensors import as_plain_utf8, read_json, reading


def read_config(folder: Path) -> PreTrainedConfig:
    path = folder / CONFIG
    # The raw fields come first: transformers answers these cases with advice to trust the checkpoint's code.
    with reading(path):
        fields = read_json(path)
        if not isinstance(fields, dict):
            raise ValueError("expected a JSON object")
    with quietly(f"{path} is not a valid config"):
        _require_plain_weights(folder, fields)
        check_numbers(path, fields)
        if fields.get("model_type") == clover.MODEL_TYPE:
            return clover.trunk_config(fields)
        _require_known_type(folder, fields)
        with as_plain_utf8(folder, [CONFIG]) as plain:
            return AutoConfig.from_pretrained(plain, trust_remote_code=False, local_files_only=True)


def auto_class(folder: Path, config: PreTrainedConfig) -> type[AutoModel]:
    """The transformers auto class whose model maps token ids to next-token logits."""
    # Encoders are registered as causal models too, but attend both ways unless configured as decoders.
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    if not is_encoder and not config.is_encoder_decoder:
        if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            return AutoModelForCausalLM
        if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return transformers.AutoModelForImageTextToText
    raise TensorliftError(f"{folder} holds a {config.model_type} model, which is not a causal language model.")


def context_length(config: PreTrainedConfig) -> int | None:
    text = config.get_text_config(decoder=True)
    positions = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)
    return positions if isinstance(positions, int) and positions > 0 else None


def _require_known_type(folder: Path, fields: dict[str, Any]) -> None:
    model_type = fields.get("model_type")
    # A checkpoint may carry a copy of code that transformers has too. A class of its own computes something else.
    is_stock = "auto_map" not in fields or all(name in dir(transformers) for name in fields.get("architectures") or ())
    if model_type in transformers.CONFIG_MAPPING and is_stock:
        return
    if "auto_map" in fields:
        raise TensorliftError(
            f"{folder} needs remote code, and tensorlift never runs a checkpoint's code. "
            "If you trust it, build the module yourself and pass that to tensorlift.load."
        )
    if model_type is None:
        raise TensorliftError(f"{folder / CONFIG} has no model_type.")
    raise TensorliftError(
        f"{folder} has the model type {model_type!r}, which transformers {transformers.__version__} does not know."
    )


def _require_plain_weights(folder: Path, fields: dict[str, Any]) -> None:
    for section in (fields, fields.get("text_config") or {}):
        if quantisation := section.get("quantization_config"):
            # Older bitsandbytes checkpoints have only their load_in_ flags.
            unnamed = "bitsandbytes" if any(key.startswith("load_in_") for key in quantisation) else "an unnamed method"
            raise TensorliftError(
                f"{folder} is quantised with {quantisation.get('quant_method', unnamed)}, which tensorlift cannot "
                "read. Use the unquantised checkpoint."
            )
    # This field would point from_pretrained at a file that the cache's fingerprint does not cover.
    if (weights := fields.get("transformers_weights")) not in (None, WEIGHTS, INDEX):
        raise TensorliftError(f"{folder} keeps its weights in {weights}; tensorlift reads {WEIGHTS} or its shards.")


def text_fields(module: object) -> dict[str, object]:
    """What a transformers model's config says about its text decoder. Any other module has no fields."""
    config = getattr(module, "config", None)
    return vars(config.get_text_config(decoder=True)) if isinstance(config, PreTrainedConfig) else {}
