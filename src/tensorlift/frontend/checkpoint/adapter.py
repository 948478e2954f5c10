"""A PEFT LoRA adapter, merged into a model's weights as they are read."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from tensorlift.errors import TensorliftError
from tensorlift.frontend.checkpoint.tensors import read_json, reading
from tensorlift.specs.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS

PREFIX = "base_model.model."
_KEY = re.compile(rf"{re.escape(PREFIX)}(?P<module>.+?)(?P<wraps>(\.base_layer)*)\.lora_(?P<side>[AB])\.weight")
# Any other field that is set asks for something besides a sum of low-rank products.
_UNDERSTOOD = re.compile(
    "peft_(type|version)|task_type|base_model_name_or_path|revision|auto_mapping|inference_mode|r|lora_(alpha|dropout)|"
    "use_rslora|(rank|alpha|layers)_pattern|fan_in_fan_out|bias|init_lora_weights|target_(modules|parameters)|"
    "exclude_modules|layers_to_transform|megatron_core|qalora_group_size|eva_config|ensure_weight_tying"
)
# The other ways to start an adapter also change the base model.
_PLAIN: dict[str, list[Any]] = {
    "peft_type": ["LORA"],
    "bias": ["none"],
    "init_lora_weights": [True, False, "gaussian", "eva", "orthogonal"],
}


def flat_factors(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """PEFT's layout: a [E, R, I] with the expert as the major index, and b [E, O, R] with it as the minor one."""
    return (a, b) if a.dim() == 2 else (a.flatten(0, 1), b.permute(1, 2, 0).flatten(1))


class Adapter:
    def __init__(self, folder: Path, model: nn.Module) -> None:
        self._folder, self._model = folder, model
        with reading(folder / ADAPTER_CONFIG):
            self._config: dict[str, Any] = read_json(folder / ADAPTER_CONFIG)
            self._check_config()
        with reading(folder / ADAPTER_WEIGHTS):
            stored = load_file(folder / ADAPTER_WEIGHTS)
        sides: dict[str, dict[str, Tensor]] = defaultdict(dict)
        with reading(folder / ADAPTER_CONFIG):
            for key, factor in stored.items():
                if not (found := _KEY.fullmatch(key)):
                    raise TensorliftError(f"{folder} holds {key}, which is not a low-rank factor of a linear layer.")
                sides[self._weight(found["module"], found["wraps"].count("."))][found["side"]] = factor
            self._factors = {name: self._checked(name, pair) for name, pair in sides.items()}

    def merged(self, name: str, weight: Tensor) -> Tensor:
        """Summed in float32, and rounded to the weight's type once."""
        if name not in self._factors:
            return weight
        a, b = self._factors[name]
        total = torch.empty_like(weight)
        for merged, matrix, left, right in zip(
            *(x.view(len(a), *x.shape[-2:]) for x in (total, weight)), b, a, strict=True
        ):
            merged.copy_(torch.addmm(matrix.float(), left, right))
        return total

    def _check_config(self) -> None:
        for field, value in self._config.items():
            if (value and not _UNDERSTOOD.fullmatch(field)) or value not in _PLAIN.get(field, [value]):
                raise TensorliftError(
                    f"{self._folder} sets {field} to {value!r}, and tensorlift reads plain LoRA adapters only. "
                    "Merge it with PEFT, and load the result."
                )

    def _weight(self, path: str, wraps: int) -> str:
        """PEFT wraps a module once for each parameter that it adapts, so the last one is outermost."""
        try:
            names = [f"{path}.{name}" for name, _ in self._model.get_submodule(path).named_parameters(recurse=False)]
        except AttributeError:
            names = []
        adapted = list(filter(self._is_target_parameter, names)) or [name for name in names if name == f"{path}.weight"]
        if wraps >= len(adapted):
            raise TensorliftError(f"{self._folder} adapts {path}, which this model does not have.")
        return adapted[-1 - wraps]

    def _checked(self, name: str, pair: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """a [E, R, columns] and b [E, rows, R], scaled. A matrix counts as one expert."""
        path, weight = name.rpartition(".")[0], self._model.get_parameter(name)
        module = self._model.get_submodule(path)
        if sum(x is weight for _, x in self._model.named_parameters(remove_duplicate=False)) > 1:
            raise TensorliftError(f"{self._folder} adapts {name}, which is tied to another weight.")
        # GPT-2's layers, which PEFT knows by their `nf`, and some experts store a matrix as [inputs, outputs].
        transposed = getattr(module, "is_transposed", False) if weight.dim() == 3 else hasattr(module, "nf")
        *experts, outputs, inputs = weight.mT.shape if transposed else weight.shape
        count = experts[0] if experts else 1
        rank = self._setting("rank_pattern", "r", name)
        shapes = {"A": (count * rank, inputs), "B": (outputs, rank * count)}
        if {side: x.shape for side, x in pair.items()} != shapes:
            raise TensorliftError(f"{self._folder} does not fit this model: {name} needs factors of shapes {shapes}.")
        scale = self._setting("alpha_pattern", "lora_alpha", name) / rank ** (
            0.5 if self._config.get("use_rslora") else 1
        )
        a, b = pair["A"].float().view(count, rank, inputs), scale * pair["B"].float().view(outputs, rank, count)
        if not (a.isfinite().all() and b.isfinite().all()):
            raise TensorliftError(f"{self._folder} holds a NaN or infinite value for {name}.")
        b = b.permute(2, 0, 1)
        return (b.mT, a.mT) if transposed else (a, b)

    def _is_target_parameter(self, name: str) -> bool:
        return any(f".{name}".endswith(f".{target}") for target in self._config.get("target_parameters") or ())

    def _setting(self, patterns: str, default: str, name: str) -> Any:
        key = name if self._is_target_parameter(name) else name.removesuffix(".weight")
        listed = (self._config.get(patterns) or {}).items()
        return next((x for pattern, x in listed if re.fullmatch(rf"(.*\.)?({pattern})", key)), self._config[default])
