"""Saves a hybrid benchmark model, with seeded random weights.

python benchmarks/hybrid.py FOLDER [--previews] [--head]   # the shape of Qwen3.5-0.8B
python benchmarks/hybrid.py FOLDER --mamba2                # the shape of Granite 4.0 H 1B

It shows speed and agreement with transformers, never quality. The tokenizer is SmolLM2's.
"""

import argparse
import copy
import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GraniteMoeHybridConfig, PreTrainedModel, Qwen3_5TextConfig

from tensorlift.frontend.checkpoint import clover

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def hybrid(layers: int = 24, period: int = 4) -> Qwen3_5TextConfig:
    return Qwen3_5TextConfig(
        vocab_size=248_320,
        tie_word_embeddings=True,
        hidden_size=1024,
        intermediate_size=3584,
        num_hidden_layers=layers,
        layer_types=["linear_attention" if (layer + 1) % period else "full_attention" for layer in range(layers)],
        num_attention_heads=8,
        num_key_value_heads=2,
        head_dim=256,
        partial_rotary_factor=0.25,
        linear_num_key_heads=16,
        linear_num_value_heads=16,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
        linear_conv_kernel_dim=4,
    )


def mamba2_hybrid(layers: int = 40, period: int = 10) -> GraniteMoeHybridConfig:
    return GraniteMoeHybridConfig(
        vocab_size=100_352,
        tie_word_embeddings=True,
        max_position_embeddings=131_072,
        hidden_size=1536,
        intermediate_size=4096,
        shared_intermediate_size=4096,
        num_local_experts=0,
        num_experts_per_tok=0,
        num_hidden_layers=layers,
        layer_types=["full_attention" if n % period == period // 2 else "linear_attention" for n in range(layers)],
        num_attention_heads=12,
        num_key_value_heads=4,
        mamba_n_heads=48,
        mamba_d_head=64,
        mamba_d_state=128,
        mamba_n_groups=1,
        rms_norm_eps=1e-5,
        embedding_multiplier=12,
        attention_multiplier=1 / 128,
        residual_multiplier=0.22,
        logits_scaling=6,
    )


def save_mamba2_hybrid(folder: Path, config: GraniteMoeHybridConfig) -> None:
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder)
    # llama.cpp's converter finds the attention layers by the names in the published config. transformers reads both.
    published = {"linear_attention": "mamba", "full_attention": "attention"}
    fields = json.loads((path := folder / "config.json").read_text(encoding="utf-8"))
    fields["layer_types"] = [published[kind] for kind in config.layer_types]
    path.write_text(json.dumps(fields, indent=2), encoding="utf-8")


def head_tensors(model: PreTrainedModel) -> dict[str, torch.Tensor]:
    """A random prediction head, under the keys of Qwen3.5's. Its block is like the model's last layer."""
    block, size = copy.deepcopy(model.model.layers[-1]), model.config.hidden_size
    tensors = {f"layers.0.{name}": x for name, x in block.state_dict().items()}
    tensors |= {f"{name}.weight": torch.zeros(size) for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")}
    tensors["fc.weight"] = torch.randn(size, 2 * size) * model.config.initializer_range
    return {f"mtp.{name}": x.to(model.dtype) for name, x in tensors.items()}


def save_hybrid(folder: Path, previews: bool = False, head: bool = False) -> None:
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(hybrid()).bfloat16()
    if previews:
        clover.add_preview_weights(model)
    model.save_pretrained(folder, state_dict=model.state_dict() | (head_tensors(model) if head else {}))
    AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    kinds = parser.add_mutually_exclusive_group()
    kinds.add_argument("--previews", action="store_true", help="add preview weights at their initial values")
    kinds.add_argument("--mamba2", action="store_true", help="save the Mamba-2 hybrid, of 1.5B parameters")
    parser.add_argument("--head", action="store_true", help="add a prediction head to the Qwen3.5 shape")
    options = parser.parse_args()
    if options.mamba2:
        save_mamba2_hybrid(options.folder, mamba2_hybrid())
    else:
        save_hybrid(options.folder, options.previews, options.head)
