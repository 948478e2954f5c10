"""Writes small quantised checkpoints, and says what weights each stands for.

A packer takes a matrix, and gives its tensors by their names in its module, and its dequantised values.
compressed-tensors and transformers do both where they can. The other packers are written out here, code by code.
"""

import json
import re
from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.lifecycle.forward import dequantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support import small_model

SIZES = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16, "num_attention_heads": 4, "vocab_size": 224}
PROJECTIONS = r".*layers\.\d+\..*(_proj|\.w\d)\.weight"


class Method(NamedTuple):
    config: dict
    pack: Callable


def _by_block(weight, rows, columns):
    """[row blocks, column blocks, elements], with zeros past the edges."""
    rows, columns = rows or weight.shape[0], columns or weight.shape[1]
    padded = torch.nn.functional.pad(weight, (0, -weight.shape[1] % columns, 0, -weight.shape[0] % rows))
    return padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows)).transpose(1, 2).flatten(2)


def compressed(stored_as, scale_type=torch.float32, **fields):
    args = QuantizationArgs(**fields)
    scheme, compressor = (
        QuantizationScheme(targets=["Linear"], weights=args),
        BaseCompressor.get_value_from_registry(stored_as),
    )
    block = args.block_structure or (0 if args.strategy == "tensor" else 1, args.group_size)

    def pack(weight):
        blocks = _by_block(weight, *block)
        low, high = (blocks.view(1, -1) if args.strategy == "tensor" else blocks).aminmax(dim=-1)
        state = {"weight": weight}
        if args.strategy == "tensor_group":
            state["weight_global_scale"] = generate_gparam(*weight.aminmax())
        scale, zero = calculate_qparams(low, high, args, state.get("weight_global_scale"))
        tensors = compressor.compress(state | {"weight_scale": scale.to(scale_type), "weight_zero_point": zero}, scheme)
        if args.strategy == "tensor_group":  # Its decompress rounds to bfloat16.
            levels = unpack_fp4_from_uint8(tensors["weight_packed"], *weight.shape, torch.float32)
            scales, whole = tensors["weight_scale"].float(), tensors["weight_global_scale"]
            return tensors, dequantize(levels, scales, args=args, global_scale=whole)
        wide = {"weight_scale": x.float()} if (x := tensors["weight_scale"]).is_floating_point() else {}
        return tensors, compressor.decompress(tensors | wide, scheme)["weight"].float()

    groups = {"group_0": scheme.model_dump(mode="json")}
    return Method({"quant_method": "compressed-tensors", "format": stored_as, "config_groups": groups}, pack)


def with_act_order(method):
    """As releases of compressed-tensors that had it stored it: the codes stay in the matrix's own order."""

    def pack(weight):
        order = _order(weight)
        tensors, values = method.pack(weight[:, order])
        codes = unpack_from_int32(tensors["weight_packed"], 4, weight.shape)[:, order.argsort()]
        tensors |= {"weight_packed": pack_to_int32(codes, 4), "weight_g_idx": (order.argsort() // 32).int()}
        return tensors, values[:, order.argsort()]

    return method._replace(pack=pack)


def _order(weight):
    """Another for each matrix."""
    return weight[0].argsort()


def transformers_fp8(block):
    config = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block}
    quantiser = SimpleNamespace(quantization_config=FineGrainedFP8Config(weight_block_size=block))

    def pack(weight):
        made = Fp8Quantize(quantiser)._quantize_one("x.weight", weight)
        codes, scales = made["x.weight"], made["x.weight_scale_inv"]
        values = Fp8Dequantize(quantiser)._dequantize_one(codes, scales, torch.float32)
        return {"weight": codes, "weight_scale_inv": scales if block else scales.reshape(())}, values

    return Method(config, pack)


def respelt(config, method, scale_shape):
    """The same numbers as `method`, with the scales in another library's shape."""

    def pack(weight):
        tensors, values = method.pack(weight)
        return tensors | {
            "weight_scale": tensors["weight_scale"].reshape(scale_shape(*tensors["weight_scale"].shape))
        }, values

    return Method(config, pack)


def _transformers_mxfp8(weight):
    tensors, _ = METHODS["compressed mxfp8"].pack(weight)
    codes, scales = tensors["weight"], tensors["weight_scale"]
    values = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
    return {"weight": codes, "weight_scale_inv": scales}, values


def _modelopt_nvfp4(weight):
    tensors, _ = METHODS["compressed nvfp4"].pack(weight)
    codes, scales, whole = tensors["weight_packed"], tensors["weight_scale"], 1 / tensors["weight_global_scale"][0]
    values = unpack_fp4_from_uint8(codes, *weight.shape, torch.float32) * (scales.float() * whole).repeat_interleave(
        16, 1
    )
    return {"weight": codes, "weight_scale": scales, "weight_scale_2": whole, "input_scale": torch.ones(())}, values


def _rounded(weight, bits, group):
    """Codes [outputs, inputs], and float16 scales and zero points [outputs, groups]."""
    low, high = _by_block(weight, 1, group).aminmax(dim=-1)
    scales = ((high - low) / (2**bits - 1)).half()
    zeros = (-low / scales).round().clamp(0, 2**bits - 1).long()
    zeros[0, 0], zeros[2, 0] = 0, 2**bits - 1
    groups = torch.arange(weight.shape[1]) // (group or weight.shape[1])
    codes = ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, 2**bits - 1).long()
    return codes, scales, zeros, groups


def _words(codes, bits, places=None):
    """Along the last axis, as int64."""
    places = places or range(32 // bits)
    return sum(codes[:, place :: len(places)] << (bits * slot) for slot, place in enumerate(places))


def gptq(bits, group, version=1, desc_act=False):
    def pack(weight):
        order = _order(weight) if desc_act else torch.arange(weight.shape[1])
        codes, scales, zeros, groups = _rounded(weight[:, order], bits, max(group, 0))
        codes, groups = codes[:, order.argsort()], groups[order.argsort()]
        zero_words = _words(zeros.T, bits) - (_words(torch.ones_like(zeros.T), bits) if version == 1 else 0)
        tensors = {"qweight": _words(codes, bits).T.int(), "qzeros": zero_words.int(), "scales": scales.T}
        return tensors | {"g_idx": groups.int()}, scales.float()[:, groups] * (codes - zeros[:, groups])

    config = {"quant_method": "gptq", "bits": bits, "group_size": group, "desc_act": desc_act, "sym": False}
    return Method(config | ({"checkpoint_format": "gptq_v2"} if version == 2 else {}), pack)


def _awq(weight):
    codes, scales, zeros, groups = _rounded(weight, 4, 32)
    qweight, qzeros = (_words(x.T, 4, [0, 2, 4, 6, 1, 3, 5, 7]).int().contiguous() for x in (codes, zeros))
    codes, _, zeros = AutoAWQConverter()._convert_gemm_module(qweight, scales.T, qzeros)
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, scales.float()[:, groups] * (
        codes - zeros[:, groups]
    )


def modelopt(algorithm, **fields):
    return {"quant_method": "modelopt", "quant_algo": algorithm, **fields}


_FP8, _FP4 = {"num_bits": 8, "type": "float"}, {"num_bits": 4, "type": "float"}
_MX = {"strategy": "group", "group_size": 32, "scale_dtype": torch.uint8, "zp_dtype": torch.uint8}
METHODS = {
    "compressed int4": compressed("pack-quantized", torch.bfloat16, num_bits=4, group_size=32),
    "compressed int4 asymmetric": compressed(
        "pack-quantized", torch.float16, num_bits=4, group_size=32, symmetric=False
    ),
    "compressed int4 channel": compressed("pack-quantized", num_bits=4, strategy="channel", symmetric=False),
    "compressed int4 in bytes": compressed("int-quantized", num_bits=4, group_size=32),
    "compressed int8 packed": compressed("pack-quantized", num_bits=8, group_size=32, symmetric=False),
    "compressed int8 channel": compressed("int-quantized", torch.bfloat16, num_bits=8, strategy="channel"),
    "compressed int8 tensor": compressed("int-quantized", num_bits=8, strategy="tensor", symmetric=False),
    "compressed fp8 tensor": compressed("float-quantized", **_FP8, strategy="tensor"),
    "compressed fp8 channel": compressed("float-quantized", **_FP8, strategy="channel"),
    "compressed fp8 block": compressed("float-quantized", **_FP8, strategy="block", block_structure=[24, 64]),
    "compressed nvfp4": compressed(
        "nvfp4-pack-quantized", **_FP4, strategy="tensor_group", group_size=16, scale_dtype=torch.float8_e4m3fn
    ),
    "compressed mxfp4": compressed("mxfp4-pack-quantized", **_FP4, **_MX),
    "compressed mxfp8": compressed("mxfp8-quantized", **_FP8, **_MX),
    "fp8 block": transformers_fp8([16, 32]),
    "fp8 tensor": transformers_fp8(None),
    "mxfp8": Method({"quant_method": "mxfp8", "weight_block_size": [1, 32]}, _transformers_mxfp8),
    "modelopt nvfp4": Method(modelopt("NVFP4"), _modelopt_nvfp4),
    "gptq int4": gptq(4, 32),
    "gptq int4 v2": gptq(4, 64, version=2),
    "gptq int4 act-order": gptq(4, 64, desc_act=True),
    "gptq int8 act-order": gptq(8, 32, desc_act=True),
    "gptq int8 channel": gptq(8, -1),
    "awq": Method({"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM", "zero_point": True}, _awq),
}
METHODS |= {
    "compressed int4 act-order": with_act_order(METHODS["compressed int4 asymmetric"]),
    "fbgemm": METHODS["compressed fp8 channel"]._replace(config={"quant_method": "fbgemm_fp8"}),
    "modelopt fp8": respelt(modelopt("FP8"), METHODS["compressed fp8 tensor"], lambda _: ()),
    "modelopt fp8 channel": respelt(
        modelopt("FP8_PER_CHANNEL_PER_TOKEN"), METHODS["compressed fp8 channel"], lambda rows, _: (rows,)
    ),
    "modelopt fp8 block": respelt(
        modelopt("FP8_PB_WO", group_size=32),
        compressed("float-quantized", **_FP8, strategy="block", block_structure=[32, 32]),
        lambda rows, columns: (rows, 1, columns, 1),
    ),
}


def save_plain(folder, model_type="llama", **fields):
    small_model(model_type, **SIZES | fields).save_pretrained(folder)
    return folder


def quantise(plain, folder, method, keys=PROJECTIONS):
    """Writes `folder`, and beside it a float32 checkpoint of the values that it stands for. Gives both."""
    tensors, twin = {}, load_file(plain / "model.safetensors")
    for key, weight in twin.items():
        if re.fullmatch(keys, key):
            parts, twin[key] = method.pack(weight)
            module, _, own = key.rpartition(".")
            tensors |= {
                f"{module}.{name.replace('weight', own) if own != 'weight' else name}": x for name, x in parts.items()
            }
        else:
            tensors[key] = weight
    config = json.loads((plain / "config.json").read_text())
    return (
        _write(folder, tensors, config | {"quantization_config": method.config}),
        _write(folder.with_name(f"{folder.name}-dequantised"), twin, config),
    )


def _write(folder, tensors, config):
    folder.mkdir()
    save_file({key: x.contiguous().clone() for key, x in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _gpt_oss_experts(weight):
    """Random codes and exponents, since transformers needs a GPU to quantise."""
    experts, inputs, outputs = weight.shape
    random = torch.Generator().manual_seed(inputs + outputs)
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8, generator=random)
    scales = torch.randint(119, 123, blocks.shape[:-1], dtype=torch.uint8, generator=random)
    values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {"weight_blocks": blocks, "weight_scales": scales}, values


GPT_OSS = Method({"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}, _gpt_oss_experts)
FUSED_EXPERTS = r".*experts\.(gate_up|down)_proj"
