"""Whether GGUF files compute what the checkpoints that they were converted from do.

python benchmarks/gguf_survey.py LLAMA_CPP_SOURCE [--only NAME ...] [--eager]

Tiny random checkpoints go through llama.cpp's converter in float32, and their logits are compared with transformers'
on the originals. Tokenizers are compared with the ids that llama.cpp's tests record from the real ones.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from small_models import VOCABULARY, small_model
from tables import header, row

import tensorlift
from tensorlift.errors import TensorliftError
from tensorlift.frontend.gguf import GgufCheckpoint
from tensorlift.frontend.gguf.header import read_header
from tensorlift.frontend.gguf.tokenizer import read_tokenizer
from tensorlift.reference.contract import FLOAT32_LIMIT, relative_rms_error

TOKENS = 60
# The converter needs the gguf package in its own source tree, and so a process of its own.
CONVERT = """
import logging, sys
from pathlib import Path
logging.disable(logging.WARNING)
source, *folders = map(Path, sys.argv[1:])
sys.path[:0] = [str(source), str(source / "gguf-py")]
import conversion, gguf
for folder in folders:
    kind = conversion.get_model_class(conversion.ModelBase.load_hparams(folder, False)["architectures"][0])
    kind.set_vocab, kind.no_mtp = kind._set_vocab_none, kind.supports_mtp_export
    try:
        kind(folder, gguf.LlamaFileType.ALL_F32, folder.with_suffix(".gguf"), eager=True).write()
    except Exception as error:
        print(f"{folder.name} was not converted: {error!r}", file=sys.stderr)
"""


def rope(kind: str = "default", **fields: object) -> dict[str, object]:
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **fields}}


SCALED = dict(factor=4.0, original_max_position_embeddings=128)
GEMMA = dict(head_dim=256, query_pre_attn_scalar=256, final_logit_softcapping=3.0)
DEEP_GEMMA = dict(hidden_size=64, num_attention_heads=4, head_dim=8, query_pre_attn_scalar=16, layer_types=None)
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 700.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 90.0},
}
LONG_ROPE = rope("longrope", short_factor=[1.1] * 6, long_factor=[3.0] * 6, partial_rotary_factor=0.75)
# Each differs from its class's defaults, so that a dropped key shows.
CASES = {
    "llama": ("llama", rope() | dict(head_dim=24, rms_norm_eps=0.01)),
    "llama-tied": ("llama", dict(tie_word_embeddings=True)),
    "llama-3-rope": ("llama", rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **SCALED)),
    "llama-linear": ("llama", rope("linear", factor=4.0)),
    "llama-biases": ("llama", dict(attention_bias=True, mlp_bias=True)),
    "mistral": ("mistral", rope() | dict(sliding_window=None)),
    # The converter does not write the window, so this one differs.
    "mistral-window": ("mistral", {}),
    "mixtral": ("mixtral", {}),
    "qwen2": ("qwen2", rope() | dict(rms_norm_eps=0.01)),
    "qwen2-yarn": ("qwen2", rope("yarn", beta_fast=16.0, **SCALED)),
    "qwen2_moe": ("qwen2_moe", rope()),
    "qwen3": ("qwen3", rope() | dict(head_dim=24)),
    "qwen3_moe": ("qwen3_moe", rope() | dict(norm_topk_prob=True)),
    "qwen3_5": ("qwen3_5_text", dict(head_dim=32, layer_types=["linear_attention"] * 3 + ["full_attention"])),
    "qwen3_5_moe": ("qwen3_5_moe_text", dict(head_dim=32, layer_types=["linear_attention"] * 3 + ["full_attention"])),
    "gemma2": ("gemma2", GEMMA | dict(attn_logit_softcapping=2.0)),
    "gemma2-narrow": ("gemma2", dict(query_pre_attn_scalar=20)),
    # The 27B models' depths, at which llama.cpp scales attention by the model's width over its heads.
    "gemma2-46": ("gemma2", DEEP_GEMMA | dict(num_hidden_layers=46)),
    "gemma3-62": ("gemma3_text", DEEP_GEMMA | dict(num_hidden_layers=62)),
    "gemma3": ("gemma3_text", GEMMA | dict(num_hidden_layers=6, layer_types=None, rope_parameters=GEMMA3_ROPE)),
    "gemma4": ("gemma4_text", {}),
    "phi3": ("phi3", rope() | dict(sliding_window=24)),
    "phi3-longrope": ("phi3", LONG_ROPE | dict(original_max_position_embeddings=128, tie_word_embeddings=True)),
    "lfm2": ("lfm2", rope() | dict(norm_eps=0.01)),
    "stablelm": ("stablelm", rope(rope_theta=1e4, partial_rotary_factor=0.5) | dict(use_qkv_bias=True)),
    "starcoder2": ("starcoder2", rope() | dict(norm_epsilon=0.01)),
    "nemotron": ("nemotron", rope(partial_rotary_factor=0.25) | dict(norm_eps=0.01)),
    "gpt2": ("gpt2", dict(n_ctx=512, layer_norm_epsilon=0.01)),
    "bloom": ("bloom", dict(layer_norm_epsilon=0.01)),
    "falcon": ("falcon", dict(num_kv_heads=1, ffn_hidden_size=256)),
    "mamba": ("mamba", dict(layer_norm_epsilon=0.01)),
    "minimax_m2": ("minimax_m2", rope(partial_rotary_factor=0.5) | dict(rotary_dim=8, scoring_func="sigmoid")),
    "gpt_oss": ("gpt_oss", {}),
}


@torch.no_grad()
def save_original(folder: Path, ids: np.ndarray) -> np.ndarray:
    """Returns its logits."""
    model_type, fields = CASES[folder.name]
    model = small_model(model_type, **fields)
    model.save_pretrained(folder)
    # The converter counts Gemma's tokens.
    (folder / "tokenizer.json").write_text(json.dumps({"model": {"vocab": [0] * VOCABULARY}, "added_tokens": []}))
    return model(torch.tensor(ids)[None], use_cache=False).logits[0].numpy()


@torch.no_grad()
def logits_verdict(path: Path, ids: np.ndarray, expected: np.ndarray, is_eager: bool) -> str:
    if is_eager:
        checkpoint = GgufCheckpoint(path)
        for name, parameter in checkpoint.model.named_parameters():
            parameter.copy_(checkpoint.parameter(name))
        actual = checkpoint.model(torch.tensor(ids)[None], use_cache=False).logits[0].numpy()
    else:
        actual = tensorlift.load(path, threads=1, context=128).sequence().commit(ids, all_logits=True)
    error = relative_rms_error(actual, expected)
    return f"{'Equal' if error <= FLOAT32_LIMIT else 'DIFFERS'}: relative RMS error {error:.1e}"


def tokens_verdict(path: Path) -> str:
    tokenizer = read_tokenizer(read_header(path))
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    expected = [list(map(int, line.split())) for line in Path(f"{path}.out").read_text().splitlines()]
    equal = sum(tokenizer.encode(x, add_special_tokens=False) == ids for x, ids in zip(texts, expected, strict=False))
    return f"{'Equal' if equal == len(expected) else 'DIFFERS'}: {equal} of {len(expected)} texts"


def report(name: str, verdict, path: Path, *arguments: object) -> None:
    try:
        result = verdict(path, *arguments)
    except TensorliftError as error:
        result = f"Refused: {str(error).replace(str(path), 'it')}"
    print(row([name, result]), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("llama_cpp", type=Path, help="the folder of its source")
    parser.add_argument("--only", nargs="+", help="names of cases, or of llama.cpp's vocabularies")
    parser.add_argument("--eager", action="store_true", help="run what was read in transformers, without compiling")
    options = parser.parse_args()
    ids = np.random.default_rng(0).integers(VOCABULARY, size=TOKENS)
    print(header(["Case", "Result"]))
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(scratch, name) for name in CASES if name in (options.only or CASES)]
        expected = {folder: save_original(folder, ids) for folder in folders}
        subprocess.run([sys.executable, "-c", CONVERT, options.llama_cpp, *folders], check=True)
        for folder in folders:
            report(folder.name, logits_verdict, folder.with_suffix(".gguf"), ids, expected[folder], options.eager)
    for texts in sorted(options.llama_cpp.glob("models/ggml-vocab-*.gguf.inp")):
        name = texts.name.removeprefix("ggml-").removesuffix(".gguf.inp")
        if not options.only or name in options.only:
            report(name, tokens_verdict, texts.with_suffix(""))


if __name__ == "__main__":
    main()
