"""Saves the hybrid benchmark model: the shape of Qwen3.5-0.8B, with seeded random weights.

python benchmarks/hybrid.py FOLDER [--previews]

It shows speed and agreement with transformers, never quality. The tokenizer is SmolLM2's.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3_5TextConfig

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


def save_hybrid(folder: Path, previews: bool = False) -> None:
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(hybrid()).bfloat16()
    if previews:
        clover.add_preview_weights(model)
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--previews", action="store_true", help="add preview weights at their initial values")
    save_hybrid(**vars(parser.parse_args()))
