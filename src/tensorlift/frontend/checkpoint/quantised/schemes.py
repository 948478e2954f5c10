"""Reads a quantization_config as the schemes that a checkpoint's matrices may be in, and refuses any other by name.

Which matrix is in which is left to the tensors themselves, so the config's lists of modules are never matched.
"""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from tensorlift.checkpoint.files import CONFIG, MODELOPT_CONFIG
from tensorlift.errors import TensorliftError
from tensorlift.frontend.checkpoint.quantised import libraries
from tensorlift.frontend.checkpoint.quantised.layout import (
    FP8,
    INTEGERS,
    MXFP4,
    MXFP8,
    NVFP4,
    WHOLE,
    Element,
    Layout,
    Scheme,
)
from tensorlift.frontend.checkpoint.quiet import quietly
from tensorlift.frontend.checkpoint.tensors import read_json

Fields = Mapping[str, Any]
_TENSOR, _CHANNEL = (WHOLE, WHOLE), (1, WHOLE)


class _UnreadableError(Exception):
    """Names the variant of a method."""


def read_schemes(folder: Path) -> list[Scheme]:
    """There are none for a checkpoint in plain floats."""
    with quietly(f"{folder / CONFIG} is not a valid config"):
        if not (fields := _quantisation_fields(folder)):
            return []
        # Older bitsandbytes checkpoints have only their load_in_ flags.
        unnamed = "bitsandbytes" if any(key.startswith("load_in_") for key in fields) else "an unnamed method"
        method = fields.get("quant_method", unnamed)
        try:
            if (read := _METHODS.get(method.lower())) is None:
                raise _UnreadableError
            return list(dict.fromkeys(read(fields)))
        except KeyError as field:
            raise ValueError(f"its {method} settings lack {field}") from None
        except _UnreadableError as variant:
            named = f"{method} ({variant})" if variant.args else method
            raise TensorliftError(
                f"{folder} is quantised with {named}, which tensorlift cannot read. "
                "Use the unquantised checkpoint, or one in a format of docs/quantised-checkpoints.md."
            ) from None


def _quantisation_fields(folder: Path) -> Fields | None:
    config = read_json(folder / CONFIG)
    fields = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config")
    fields = fields or config.get("compression_config")  # compressed-tensors' first name for it
    if not fields and (folder / MODELOPT_CONFIG).is_file():
        return {"quant_method": "modelopt"} | read_json(folder / MODELOPT_CONFIG)
    # ModelOpt has not always written its name as the method.
    return {"quant_method": "modelopt"} | fields if fields and "quant_algo" in fields else fields


def _mxfp4(fields: Fields) -> Iterator[Scheme]:
    yield Scheme(libraries.GptOssBlocks, MXFP4, (1, 32))


def _fp8(fields: Fields) -> Iterator[Scheme]:
    _require(fields, "fmt", "e4m3")
    _require(fields, "expert_dtype", "fp8")
    if block := fields.get("weight_block_size"):
        yield Scheme(libraries.TransformersFp8, FP8, _block(block))
    else:
        yield Scheme(libraries.TransformersFp8, FP8, _TENSOR)
        if "weight_block_size" not in fields:
            yield Scheme(libraries.TransformersFp8, FP8, (128, 128))
    # AutoFP8's matrices and transformers' embeddings name their scale so.
    yield Scheme(libraries.Bytes, FP8, _TENSOR)


def _fbgemm(fields: Fields) -> Iterator[Scheme]:
    yield Scheme(libraries.Bytes, FP8, _CHANNEL)


def _modelopt(fields: Fields) -> Iterator[Scheme]:
    fields = fields.get("quantization", fields)
    match (fields.get("quant_algo") or "").upper():
        case "":  # Only the KV cache is quantised.
            pass
        case "FP8":
            yield Scheme(libraries.Bytes, FP8, _TENSOR)
        case "FP8_PER_CHANNEL_PER_TOKEN":
            yield Scheme(libraries.Bytes, FP8, _CHANNEL)
        case "FP8_PB_WO" | "FP8_BLOCK_SCALES":
            yield Scheme(libraries.ModelOptBlocks, FP8, _block([fields.get("group_size") or 128] * 2))
        case "MXFP8":
            yield Scheme(libraries.MxBytes, MXFP8, (1, 32))
        case "NVFP4" | "W4A16_NVFP4":
            _require(fields, "group_size", 16)
            yield Scheme(libraries.ModelOptNvfp4, NVFP4, (1, 16))
        case "MIXED_PRECISION":
            for layer in fields["quantized_layers"].values():
                yield from _modelopt(layer if isinstance(layer, dict) else {"quant_algo": layer})
        case other:
            raise _UnreadableError(other)


def _compressed_tensors(fields: Fields) -> Iterator[Scheme]:
    if fields.get("transform_config"):
        raise _UnreadableError("with the rotations of a transform_config")
    if fields.get("moe_sparsity_config"):
        raise _UnreadableError("with the experts that a moe_sparsity_config prunes or replaces")
    _require(fields.get("sparsity_config") or {}, "format", "dense")
    for group in (fields.get("config_groups") or {}).values():
        if weights := group.get("weights"):
            yield _compressed_scheme(group.get("format") or fields["format"], weights)


def _compressed_scheme(stored_as: str, weights: Fields) -> Scheme:
    kind, bits = weights.get("type", "int").lower(), weights.get("num_bits", 8)
    layout: type[Layout]
    match stored_as, kind, bits:
        case "pack-quantized", "int", _:
            layout, element = libraries.CompressedWords, _integers(bits)
        case "int-quantized" | "naive-quantized", "int", _:
            layout, element = libraries.Bytes, _integers(bits)
        case "float-quantized" | "naive-quantized", "float", 8:
            layout, element = libraries.Bytes, FP8
        case "mxfp8-quantized", "float", 8:
            layout, element = libraries.MxBytes, MXFP8
        case "mxfp4-pack-quantized", "float", 4:
            layout, element = libraries.MxNibbles, MXFP4
        case "nvfp4-pack-quantized", "float", 4:
            layout, element = libraries.CompressedNvfp4, NVFP4
        case _:
            raise _UnreadableError(f"{kind}{bits} in the format {stored_as}")
    size = weights.get("group_size")
    match (weights.get("strategy") or ("tensor" if size is None else "group")).lower():
        case "tensor":
            block = _TENSOR
        case "channel":
            block = _CHANNEL
        case "group" | "tensor_group":
            block = _group(size)
        case "block":
            sides = weights["block_structure"]
            block = _block([*map(int, sides.split("x"))] if isinstance(sides, str) else sides)
        case other:
            raise _UnreadableError(f"the strategy {other}")
    needs_order = weights.get("actorder") in (True, "group", "dynamic")
    return Scheme(layout, element, block, needs_zeros=not weights.get("symmetric", True), needs_order=needs_order)


def _gptq(fields: Fields) -> Iterator[Scheme]:
    stored_as = (fields.get("checkpoint_format") or fields.get("format") or "gptq").lower()
    if stored_as not in ("gptq", "gptq_v2"):
        raise _UnreadableError(f"the format {stored_as}")
    _require(fields, "is_marlin_format", False)
    _require(fields, "pack_dtype", "int32")
    _require(fields, "adapter", None)
    _require(fields, "rotation", None)
    layout = libraries.Gptq2 if stored_as == "gptq_v2" else libraries.Gptq1
    # `dynamic` gives some modules other settings.
    overrides: list[Fields | None] = [None, *(fields.get("dynamic") or {}).values()]
    for own in overrides:
        settings = {**fields, **(own or {})}
        element, block = _integers(settings["bits"]), _group(settings.get("group_size", 128))
        yield Scheme(layout, element, block, needs_zeros=True, needs_order=bool(settings.get("desc_act")))


def _awq(fields: Fields) -> Iterator[Scheme]:
    _require(fields, "bits", 4)
    _require(fields, "zero_point", True)
    _require(fields, "rotation", None)
    for name in ("version", "format", "checkpoint_format"):
        _require(fields, name, "gemm")
    if fields.get("backend") == "llm-awq":
        raise _UnreadableError("backend = llm-awq")
    yield Scheme(libraries.AwqGemm, INTEGERS[4], _group(fields.get("group_size", 128)), needs_zeros=True)


_METHODS: dict[str, Callable[[Fields], Iterator[Scheme]]] = {
    "mxfp4": _mxfp4,
    "fp8": _fp8,
    "mxfp8": _fp8,
    "fbgemm_fp8": _fbgemm,
    "modelopt": _modelopt,
    "modelopt_fp4": _modelopt,
    "compressed-tensors": _compressed_tensors,
    "gptq": _gptq,
    "awq": _awq,
}


def _require(fields: Fields, name: str, usual: object) -> None:
    """If the field is set at all."""
    value = fields.get(name)
    if (value.lower() if isinstance(value, str) else value) not in (None, usual):
        raise _UnreadableError(f"{name} = {value}")


def _integers(bits: int) -> Element:
    if bits not in INTEGERS:
        raise _UnreadableError(f"{bits} bits")
    return INTEGERS[bits]


def _group(size: object) -> tuple[int, int]:
    return _CHANNEL if size == -1 else _block([1, size])


def _block(sides: list[Any]) -> tuple[int, int]:
    if len(sides) != 2 or not all(type(side) is int and side > 0 for side in sides):
        raise ValueError(f"a scale cannot serve a block of {sides}")
    return sides[0], sides[1]
