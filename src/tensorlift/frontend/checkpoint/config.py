"""Reads config.json, and refuses what is not a plain causal language model whose code we have, or may run."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tensorlift.checkpoint.encoder import ENCODER_ADVICE
from tensorlift.checkpoint.files import CONFIG, INDEX, WEIGHTS
from tensorlift.errors import TensorliftError
from tensorlift.frontend.checkpoint import clover
from tensorlift.frontend.checkpoint.limits import check_numbers
from tensorlift.frontend.checkpoint.own_code import own_class
from tensorlift.frontend.checkpoint.quantised.schemes import read_schemes
from tensorlift.frontend.checkpoint.quiet import quietly
from tensorlift.frontend.checkpoint.tensors import as_plain_utf8, read_json, reading

# Gives a folder's config its class or auto class, with or without trusting the folder's code.
ChooseClass = Callable[[Path, PreTrainedConfig, bool], Any]


def read_config(folder: Path, trusts_code: bool = False) -> PreTrainedConfig:
    """That of the unquantised model: we read the weights ourselves, so transformers must not swap its layers."""
    config = _whole_config(folder, trusts_code)
    for section in (config, getattr(config, "text_config", None)):
        getattr(section, "__dict__", {}).pop("quantization_config", None)
    return config


def _whole_config(folder: Path, trusts_code: bool) -> PreTrainedConfig:
    path = folder / CONFIG
    # The raw fields come first: transformers answers these cases with advice to trust the checkpoint's code.
    with reading(path):
        fields = read_json(path)
        if not isinstance(fields, dict):
            raise ValueError("expected a JSON object")
    with quietly(f"{path} is not a valid config"):
        read_schemes(folder)
        _require_usual_files(folder, fields)
        check_numbers(path, fields)
        if fields.get("model_type") == clover.MODEL_TYPE:
            return clover.trunk_config(fields)
        own = own_class(folder, fields.get("auto_map"), "AutoConfig") if trusts_code else None
        if not own:
            _require_known_type(folder, fields, trusts_code)
        with as_plain_utf8(folder, [CONFIG]) as plain:
            if own:
                return own.from_pretrained(plain, local_files_only=True)
            return AutoConfig.from_pretrained(plain, trust_remote_code=False, local_files_only=True)


def model_class(folder: Path, config: PreTrainedConfig, trusts_code: bool = False) -> Any:
    """The class, or transformers' auto class, whose model maps token ids to next-token logits."""
    if trusts_code and (auto_map := getattr(config, "auto_map", None)):
        if own := own_class(folder, auto_map, AutoModelForCausalLM.__name__):
            return own
        if not all(name in dir(transformers) for name in config.architectures or ()):
            raise TensorliftError(f"{folder / CONFIG} names no AutoModelForCausalLM in its auto_map.")
    # Encoders are registered as causal models too, but attend both ways unless configured as decoders.
    is_decoder = getattr(config, "is_decoder", False) or getattr(config, "causal", False)
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not is_decoder
    if not is_encoder and not config.is_encoder_decoder:
        if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            return AutoModelForCausalLM
        if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return transformers.AutoModelForImageTextToText
        # The text model of a multimodal type, saved on its own, is registered only under the whole type's config.
        for name in set(config.architectures or ()).intersection(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()):
            named = getattr(transformers, name)
            if type(config) in (named.config_class, *named.config_class.sub_configs.values()):
                return named
    advice = f" {ENCODER_ADVICE}" if is_encoder and folder.is_dir() else ""
    raise TensorliftError(f"{folder} holds a {config.model_type} model, which is not a causal language model.{advice}")


def context_length(config: PreTrainedConfig) -> int | None:
    text = config.get_text_config(decoder=True)
    positions = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)
    return positions if isinstance(positions, int) and positions > 0 else None


def _require_known_type(folder: Path, fields: dict[str, Any], trusts_code: bool) -> None:
    model_type = fields.get("model_type")
    # A checkpoint may carry a copy of code that transformers has too. A class of its own computes something else.
    is_stock = "auto_map" not in fields or all(name in dir(transformers) for name in fields.get("architectures") or ())
    if model_type in transformers.CONFIG_MAPPING and (is_stock or trusts_code):
        return
    if "auto_map" in fields and not trusts_code:
        raise TensorliftError(
            f"{folder} needs remote code, which tensorlift runs only when asked. If you have read its .py files and "
            "trust them, pass trust_remote_code=True or --trust-remote-code."
        )
    if model_type is None:
        raise TensorliftError(f"{folder / CONFIG} has no model_type.")
    raise TensorliftError(
        f"{folder} has the model type {model_type!r}, which transformers {transformers.__version__} does not know."
    )


def _require_usual_files(folder: Path, fields: dict[str, Any]) -> None:
    # This field would point from_pretrained at a file that the cache's fingerprint does not cover.
    if (weights := fields.get("transformers_weights")) not in (None, WEIGHTS, INDEX):
        raise TensorliftError(f"{folder} keeps its weights in {weights}; tensorlift reads {WEIGHTS} or its shards.")


def text_fields(module: object) -> dict[str, object]:
    """What a transformers model's config says about its text decoder. Any other module has no fields."""
    config = getattr(module, "config", None)
    return vars(config.get_text_config(decoder=True)) if isinstance(config, PreTrainedConfig) else {}
