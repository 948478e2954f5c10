"""Times a layer of latent attention at DeepSeek-V2-Lite's sizes, with its cache expanded and absorbed."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from statistics import median
from time import perf_counter
from unittest.mock import patch

import torch
from transformers import AutoModelForCausalLM, DeepseekV2Config

import tensorlift
from tensorlift.backends.image import PAGE_TOKENS
from tensorlift.compiler import traced
from tensorlift.model import Model

# Several layers, so that the CPU's caches do not hold them.
LAYERS, DEPTHS, REPEATS, DECODED = 4, (512, 4096), 3, 30


def models() -> dict[str, Model]:
    """The feed-forward layers and the vocabulary are too small to count."""
    config = DeepseekV2Config(
        hidden_size=2048,
        num_attention_heads=16,
        num_key_value_heads=16,
        q_lora_rank=None,
        num_hidden_layers=LAYERS,
        first_k_dense_replace=LAYERS,
        intermediate_size=32,
        vocab_size=32,
        max_position_embeddings=max(DEPTHS) + DECODED,
    )
    torch.manual_seed(0)
    module, loaded = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval(), {}
    for name in "expanded", "latent":
        with patch.object(traced, "absorbed", lambda program: (program, {})) if name == "expanded" else nullcontext():
            loaded[name] = tensorlift.load(module)
    return loaded


def milliseconds(sequence: tensorlift.Sequence, ids: Sequence[int]) -> float:
    start = perf_counter()
    sequence.commit(ids)
    return 1e3 * (perf_counter() - start) / LAYERS


def report(loaded: dict[str, Model]) -> None:
    times: dict[tuple[str, str], list[float]] = defaultdict(list)
    for depth in DEPTHS * REPEATS:
        for name, model in loaded.items():
            sequence = model.sequence()
            times[f"prompt of {depth}", name].append(milliseconds(sequence, [n % 32 for n in range(depth)]))
            times[f"token at {depth}", name] += [milliseconds(sequence, [n % 32]) for n in range(DECODED)]
    for name, model in loaded.items():
        page_bytes = sum(pool.page_bytes for pool in model.engine.image.pools)
        print(f"{name}: {page_bytes // (PAGE_TOKENS * LAYERS):,} bytes for each token and layer")
    for (what, name), values in sorted(times.items()):
        print(f"{what}, {name}: {median(values):.2f} ms for each layer")


if __name__ == "__main__":
    report(models())
