"""A PEFT LoRA adapter, merged into a model's weights as they are read."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from types import EllipsisType
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import PreTrainedModel

from tensorlift.checkpoint.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from tensorlift.errors import TensorliftError
from tensorlift.frontend.checkpoint.adapter_keys import OUTSIDE_TEXT, Place, Places
from tensorlift.frontend.checkpoint.tensors import read_json, reading
from tensorlift.frontend.checkpoint.wrapper import path_of

# Any other field that is set asks for something besides low-rank products and whole tensors.
_UNDERSTOOD = re.compile(
    "peft_(type|version)|task_type|base_model_name_or_path|revision|auto_mapping|inference_mode|r|lora_(alpha|dropout)|"
    "use_rslora|(rank|alpha|layers)_pattern|fan_in_fan_out|bias|init_lora_weights|target_(modules|parameters)|"
    "exclude_modules|layers_to_transform|megatron_core|qalora_group_size|eva_config|ensure_weight_tying|modules_to_save"
)
# The other ways to start an adapter also change the base model.
_PLAIN: dict[str, list[object]] = {
    "peft_type": ["LORA"],
    "init_lora_weights": [True, False, "gaussian", "eva", "orthogonal"],
}
_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
# A whole weight, one expert, or some of an expert's rows.
_Where = EllipsisType | int | tuple[int, slice]


def flat_factors(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """PEFT's layout: a [E, R, I] with the expert as the major index, and b [E, O, R] with it as the minor one."""
    return (a, b) if a.dim() == 2 else (a.flatten(0, 1), b.permute(1, 2, 0).flatten(1))


def is_transposed(module: nn.Module) -> bool:
    """Whether its matrix is [inputs, outputs], as in an embedding and in GPT-2's layers, which have an `nf`."""
    return isinstance(module, nn.Embedding) or hasattr(module, "nf")


class Product(NamedTuple):
    """weight[where] += scale * left @ right"""

    where: _Where
    scale: float
    left: Tensor
    right: Tensor

    def equals(self, other: "Product") -> bool:
        return self[:2] == other[:2] and self.left.equal(other.left) and self.right.equal(other.right)


class Adapter:
    """Reading one changes `model` to fit: it unties the weights that come to differ, and resizes the vocabulary."""

    def __init__(self, folder: Path, model: PreTrainedModel, checkpoint: Path) -> None:
        self._folder, self._model = folder, model
        self._state: dict[str, Tensor] = model.state_dict(keep_vars=True)
        self._products: dict[str, list[Product]] = {}
        self._saved: dict[str, Tensor] = {}
        with reading(folder / ADAPTER_CONFIG):
            self._config: dict[str, Any] = read_json(folder / ADAPTER_CONFIG)
            self._check_config()
        with reading(folder / ADAPTER_WEIGHTS):
            stored = load_file(folder / ADAPTER_WEIGHTS)
        self._check_values(stored)
        with reading(folder / ADAPTER_CONFIG):
            self._read(stored, Places(model, self._config, checkpoint))
        self._follow_tied_embedding()
        self._check_saved_shapes()
        self._fit_model()

    def merged(self, name: str, read_base: Callable[[], Tensor]) -> Tensor:
        """Summed in float32, and rounded to the weight's type once."""
        weight = self._saved[name] if name in self._saved else read_base()
        if name not in self._products:
            return weight
        total = weight.clone()
        for where, scale, left, right in self._products[name]:
            matrix = total[where].flatten(1)
            matrix.copy_(torch.addmm(matrix.float(), left.float(), right.float(), alpha=scale))
        return total

    def changes(self, name: str) -> bool:
        return name in self._products or name in self._saved

    def saved_type(self, name: str) -> torch.dtype | None:
        """Of a tensor that the adapter replaces whole."""
        return self._saved[name].dtype if name in self._saved else None

    def _error(self, fault: str) -> TensorliftError:
        return TensorliftError(f"{self._folder} {fault}.")

    def _check_config(self) -> None:
        for field, value in self._config.items():
            if (value and not _UNDERSTOOD.fullmatch(field)) or value not in _PLAIN.get(field, [value]):
                raise self._error(
                    f"sets {field} to {value!r}, and tensorlift reads plain LoRA adapters only. "
                    "Merge it with PEFT, and load the result"
                )

    def _check_values(self, stored: dict[str, Tensor]) -> None:
        if not stored:
            raise self._error(f"has no tensors in {ADAPTER_WEIGHTS}")
        for key, tensor in stored.items():
            if tensor.is_floating_point() and tensor.dtype not in _FLOATS:
                raise self._error(f"holds {key} as {tensor.dtype}, which tensorlift cannot read")
            if not tensor.isfinite().all():
                raise self._error(f"holds a NaN or infinite value in {key}")

    def _read(self, stored: dict[str, Tensor], places: Places) -> None:
        tensors: dict[Place, dict[str, Tensor]] = defaultdict(dict)
        setting_names: dict[Place, str] = {}
        for key, tensor in stored.items():
            name, role, place = places.locate(key)
            if place is None:
                raise self._error(f"adapts {name.removesuffix('.weight')}, which this model does not have")
            if place is OUTSIDE_TEXT:
                continue
            if not tensors[place].setdefault(role, tensor).equal(tensor):
                raise self._error(f"adapts {place.name} twice, under different names")
            if role in ("A", "B"):
                setting_names[place] = places.setting_name(name)
            elif place.expert is not None:
                raise self._error(f"holds the whole of {name}. Merge it with PEFT, and load the result")
            elif role == "copy":
                self._saved[place.name] = tensor
            else:
                self._saved = dict.fromkeys(self._aliases(place.name), tensor) | self._saved
        for place, name in setting_names.items():
            factors = {side: x for side, x in tensors[place].items() if side in ("A", "B")}
            self._products.setdefault(place.name, []).extend(self._products_of(place, name, factors))

    def _products_of(self, place: Place, setting_name: str, factors: dict[str, Tensor]) -> Iterator[Product]:
        module = self._model.get_submodule(place.name.rpartition(".")[0])
        if isinstance(module, nn.Embedding) and not _only_scales(module):
            raise self._error(f"adapts {place.name}, an embedding with code of its own, so it cannot be merged")
        shape = tuple(self._saved.get(place.name, self._state[place.name]).shape)
        # PEFT takes a matrix in target_parameters as it lies, and its setting's name keeps the parameter's.
        transposed = is_transposed(module) and not setting_name.endswith(".weight")
        wheres: list[_Where] = [...]
        if place.expert is not None:
            if place.expert >= shape[0]:
                raise self._error(f"adapts {setting_name}, which this model does not have")
            rows = shape[1] // place.parts
            wheres, shape = [(place.expert, slice(place.part * rows, (place.part + 1) * rows))], (rows, shape[2])
        elif len(shape) == 3 and not isinstance(module, nn.Conv1d):
            wheres, shape, transposed = list(range(shape[0])), shape[1:], getattr(module, "is_transposed", False)
        # Only a convolution, as in a vision tower, has a kernel.
        outputs, inputs, *kernel = shape[::-1] if transposed else shape
        count, (rank, scale) = len(wheres), self._rank_and_scale(setting_name)
        shapes = {"A": (count * rank, inputs, *kernel), "B": (outputs, rank * count, *[1] * len(kernel))}
        if {side: x.shape for side, x in factors.items()} != shapes:
            raise self._error(f"does not fit this model: {setting_name} needs factors of shapes {shapes}")
        all_a, all_b = factors["A"].view(count, rank, -1), factors["B"].view(outputs, rank, count).permute(2, 0, 1)
        for where, a, b in zip(wheres, all_a, all_b, strict=True):
            yield Product(where, scale, a.T, b.T) if transposed else Product(where, scale, b, a)

    def _rank_and_scale(self, name: str) -> tuple[int, float]:
        def setting(patterns: str, default: str) -> Any:
            listed = (self._config.get(patterns) or {}).items()
            return next((x for key, x in listed if re.fullmatch(rf"(.*\.)?({key})", name)), self._config[default])

        rank, alpha = setting("rank_pattern", "r"), setting("alpha_pattern", "lora_alpha")
        if not (rank > 0 and math.isfinite(alpha)):
            raise self._error(f"gives {name} an r of {rank} and a lora_alpha of {alpha}")
        return rank, alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank)

    def _follow_tied_embedding(self) -> None:
        """With ensure_weight_tying, a head that has nothing of its own in the file shares the embedding's."""
        if self._config.get("ensure_weight_tying"):
            embedding = f"{path_of(self._model.get_input_embeddings(), self._model)}.weight"
            for name in self._aliases(embedding):
                if embedding in self._products:
                    self._products.setdefault(name, self._products[embedding])
                if embedding in self._saved:
                    self._saved.setdefault(name, self._saved[embedding])

    def _check_saved_shapes(self) -> None:
        """Tokens may have been added, if all that has a row for each token was saved."""
        layers = self._model.get_input_embeddings(), self._model.get_output_embeddings()
        of_tokens = {x for layer in layers if layer is not None for x in layer.parameters(recurse=False)}
        added = {len(self._saved.get(name, x)) - len(x) for name, x in self._state.items() if x in of_tokens}
        for name, saved in self._saved.items():
            own = self._state[name]
            first_fixed = 1 if own in of_tokens and len(added) == 1 else 0
            if saved.dim() != own.dim() or saved.shape[first_fixed:] != own.shape[first_fixed:]:
                raise self._error(f"does not fit this model: {name} is {list(saved.shape)}, not {list(own.shape)}")
            if own.is_floating_point() and not saved.is_floating_point():
                raise self._error(f"holds {name} quantised to {saved.dtype}, which tensorlift cannot read")

    def _fit_model(self) -> None:
        """Gives each name a parameter of the right shape, which it shares only with names that stay equal."""
        changed = {self._state[name] for name in (*self._products, *self._saved)}
        successors: dict[Tensor, dict[str, nn.Parameter]] = defaultdict(dict)
        for name, old in self._state.items():
            if old in changed and isinstance(old, nn.Parameter):
                made = successors[old]
                twin = next((x for other, x in made.items() if self._are_equal(name, other)), None)
                made[name] = nn.Parameter(old.new_empty(self._saved.get(name, old).shape)) if twin is None else twin
                owner, _, attribute = name.rpartition(".")
                setattr(self._model.get_submodule(owner), attribute, made[name])

    def _are_equal(self, *names: str) -> bool:
        saved, other_saved = (self._saved.get(name) for name in names)
        products, others = (self._products.get(name, []) for name in names)
        same_base = saved is other_saved or (saved is not None and other_saved is not None and saved.equal(other_saved))
        return same_base and len(products) == len(others) and all(map(Product.equals, products, others))

    def _aliases(self, name: str) -> list[str]:
        return [alias for alias, x in self._state.items() if x is self._state[name]]


def _only_scales(embedding: nn.Module) -> bool:
    """PEFT follows an embedding's own code only as far as its `embed_scale`."""
    return type(embedding).forward is nn.Embedding.forward or hasattr(embedding, "embed_scale")
