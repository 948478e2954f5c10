"""The result of a run, as PEFT or transformers would have saved it."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import torch
from peft import LoraConfig
from torch import Tensor
from transformers import TokenizersBackend

from tensorlift.checkpoint.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, INDEX, WEIGHTS
from tensorlift.checkpoint.source import Source
from tensorlift.frontend.checkpoint.adapter import flat_factors, is_transposed
from tensorlift.frontend.checkpoint.adapter_keys import PREFIX
from tensorlift.frontend.checkpoint.quiet import quietly
from tensorlift.frontend.checkpoint.tensors import read_text
from tensorlift.frontend.checkpoint.wrapper import build_wrapper, counterpart
from tensorlift.training.folder import write_tensors
from tensorlift.training.network import Network
from tensorlift.training.optimiser import Optimiser
from tensorlift.training.ranks import Ranks
from tensorlift.training.settings import TrainingRecipe
from tensorlift.training.trainables import Trainable

SHARD_BYTES = 2 << 30
_COPIED = ("config.json", "generation_config.json", "preprocessor_config.json", "processor_config.json")
_TOKENIZER = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")


def result_names(recipe: TrainingRecipe, out: Path) -> list[str]:
    """The files that the result would replace or be confused with, so that a clash shows before any training."""
    if not recipe.full:
        return [ADAPTER_CONFIG, ADAPTER_WEIGHTS, "config.json"]
    shards = [path.name for path in out.glob("model-*.safetensors")]
    return [*_COPIED, *_TOKENIZER, ADAPTER_CONFIG, WEIGHTS, INDEX, *shards]


def write_adapter(
    to: Path, source: Source, network: Network, recipe: TrainingRecipe, optimiser: Optimiser, ranks: Ranks
) -> None:
    factors: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for x in optimiser.trainables:
        value = optimiser.whole(x)
        if x.experts is not None:
            count, outputs, _ = network.checkpoint.shape(x.weight)
            # With b at zero, a frozen expert or half is unchanged.
            whole = value.new_zeros(count, outputs if x.role == "b" else value.shape[1], value.shape[2])
            value = _placed(whole, x, value)
        factors[x.weight][x.role] = value
    tensors: dict[str, Tensor] = {}
    modules: list[str] = []
    parameters: list[str] = []
    wrapper = build_wrapper(network.checkpoint.folder, network.model)
    for own, pair in reversed(factors.items()):
        is_module = network.parts[own] != ("router",) and own.rpartition(".")[0] not in network.layers
        # PEFT does not rename keys between a multimodal class and its text model, so each gets its own.
        for name in filter(None, (own, wrapper and counterpart(own, network.model, wrapper))):
            path = name.rpartition(".")[0]
            (modules if is_module else parameters).append(path if is_module else name)
            _add_factors(tensors, path, flat_factors(pair["a"], pair["b"]))
    transposed = any(is_transposed(network.model.get_submodule(name.rpartition(".")[0])) for name in factors)
    config = LoraConfig(
        task_type="CAUSAL_LM",
        base_model_name_or_path=source.name,
        revision=source.revision,
        inference_mode=True,
        r=recipe.lora_rank,
        lora_alpha=recipe.lora_alpha,
        fan_in_fan_out=transposed,
        target_modules=modules[::-1],
        target_parameters=parameters[::-1] or None,
    )
    ranks.on_first(partial(write_tensors, to / ADAPTER_WEIGHTS, tensors))
    ranks.on_first(partial(config.save_pretrained, str(to)))


def _add_factors(tensors: dict[str, Tensor], path: str, factors: Iterable[Tensor]) -> None:
    """PEFT wraps a module once for each of its parameters, so the last is outermost and must be added first."""
    while f"{PREFIX}{path}.lora_A.weight" in tensors:
        path += ".base_layer"
    for side, factor in zip("AB", factors, strict=True):
        tensors[f"{PREFIX}{path}.lora_{side}.weight"] = factor.clone()  # safetensors refuses shared memory


def write_checkpoint(
    to: Path, network: Network, tokenizer: TokenizersBackend, optimiser: Optimiser, ranks: Ranks
) -> None:
    """Every stored tensor keeps its key and type, also one that the text model does not read."""
    checkpoint = network.checkpoint
    shards: list[list[str]] = [[]]
    size = 0
    for key, stored in checkpoint.stored.items():
        if shards[-1] and size >= SHARD_BYTES:
            shards, size = [*shards, []], 0
        shards[-1].append(key)
        size += math.prod(stored.shape) * network.dtype.itemsize
    files = [f"model-{n + 1:05}-of-{len(shards):05}.safetensors" for n in range(len(shards))]

    def write_shard(file: str, keys: list[str], values: dict[Trainable, Tensor]) -> None:
        tensors = {key: checkpoint.stored[key].read() for key in keys}
        for x, value in values.items():
            checkpoint.write_back(x.weight, _placed(checkpoint.read(x.weight), x, value), tensors)
        write_tensors(to / (file if len(files) > 1 else WEIGHTS), tensors)

    def write_the_rest() -> None:
        if len(files) > 1:
            places = {key: file for file, keys in zip(files, shards, strict=True) for key in keys}
            (to / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": places}, indent=2))
        for name in _COPIED:
            if (checkpoint.folder / name).exists():
                (to / name).write_bytes(read_text(checkpoint.folder / name).encode())
        with quietly("Cannot save the tokenizer"):
            tokenizer.save_pretrained(to)

    for file, keys in zip(files, shards, strict=True):
        chosen = [x for x in optimiser.trainables if not checkpoint.keys_of(x.weight).isdisjoint(keys)]
        values = {x: optimiser.whole(x) for x in chosen}
        ranks.on_first(partial(write_shard, file, keys, values))
    ranks.on_first(write_the_rest)


def _placed(whole: Tensor, x: Trainable, value: Tensor) -> Tensor:
    if x.experts is None:
        return value.to(whole.dtype)
    whole[torch.tensor(x.experts), x.rows or slice(None)] = value.to(whole.dtype)
    return whole
