"""Makes the chosen weights train, through low-rank factors or in full."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from types import EllipsisType
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from transformers.pytorch_utils import Conv1D

from tensorlift.errors import BadValueError
from tensorlift.pytorch.linear import linear
from tensorlift.pytorch.ops.cubes import LowRank, Override
from tensorlift.pytorch.optimize.experts import CUBES, is_experts, refusal
from tensorlift.training.batches import Passes, of_step
from tensorlift.training.examples import Example
from tensorlift.training.network import ExpertLayer, Network
from tensorlift.training.parts import matrix_of
from tensorlift.training.ranks import Ranks
from tensorlift.training.settings import TrainingRecipe

COUNTED_EXAMPLES = 128


@dataclass(eq=False)
class Trainable:
    """A tensor that trains. One for experts has a first axis over the chosen ones that this rank owns."""

    weight: str  # the model's parameter that it changes
    role: Literal["a", "b", "whole"]
    tensor: Tensor
    experts: Sequence[int] | None = None  # the chosen ones, on all ranks
    ownership: Sequence[int] = ()
    rows: slice | None = None  # of each expert's matrix, if it covers only the gate or only the up

    def __post_init__(self) -> None:
        self.tensor.requires_grad_()

    @property
    def file(self) -> str:
        return f"{self.weight}.{self.role}.safetensors"

    @property
    def whole_shape(self) -> tuple[int, ...]:
        return self.tensor.shape if self.experts is None else (len(self.experts), *self.tensor.shape[1:])

    def share(self, rank: int) -> slice | EllipsisType:
        if self.experts is None:
            return ...
        return slice(*np.searchsorted(self.experts, self.ownership[rank : rank + 2]).tolist())


def choose_experts(
    network: Network, recipe: TrainingRecipe, examples: Sequence[Example], passes: Passes, ranks: Ranks
) -> dict[str, list[int]]:
    counts = {path: layer.ownership[-1] for path, layer in network.layers.items()}
    if recipe.chooses_experts and not counts:
        raise BadValueError("this model has no experts to choose from")
    fewest = min(counts.values(), default=0)
    if recipe.experts is not None:
        if not recipe.experts or not all(0 <= expert < fewest for expert in recipe.experts):
            raise BadValueError(f"--experts takes numbers from 0 to {fewest - 1}, not {list(recipe.experts)}")
        return {path: sorted(set(recipe.experts)) for path in counts}
    if recipe.top_experts is None:
        return {path: list(range(count)) for path, count in counts.items()}
    if recipe.top_experts > fewest:
        raise BadValueError(f"--top-experts is {recipe.top_experts}, and a layer has {fewest}")
    sample = of_step(examples, 1, min(len(examples), COUNTED_EXAMPLES), recipe.seed)
    uses = {path: ranks.sum(x) for path, x in network.count_uses(passes(sample)).items()}
    return {path: sorted((-x).argsort(stable=True)[: recipe.top_experts].tolist()) for path, x in uses.items()}


def choose_trainables(
    network: Network, recipe: TrainingRecipe, experts: Mapping[str, Sequence[int]]
) -> list[Trainable]:
    """`experts` holds the chosen ones of each layer, in order."""
    found: list[Trainable] = []
    for name, parts in network.parts.items():
        path, _, attribute = name.rpartition(".")
        module, chosen = network.model.get_submodule(path), [part for part in parts if part in recipe.train]
        if isinstance(module, Conv1D) and "other" in recipe.train:
            chosen = list(parts)  # The first release had them there, and its runs must resume whole.
        if not chosen:
            continue
        if path in network.layers:
            found += _of_experts(name, network.layers[path], "_".join(chosen), experts[path], recipe)
        elif is_experts(module) and parts != ("other",):
            raise BadValueError(f"these experts cannot be trained: {refusal(module)}. --train attention would work")
        elif len(chosen) < len(parts):
            raise BadValueError(f"{name} is gate and up in one matrix, so --train needs both or neither")
        elif recipe.full:
            found.append(Trainable(name, "whole", module.get_parameter(attribute)))
        else:
            weight = getattr(module, attribute) if parts == ("router",) else matrix_of(module)
            a, b = (x.to(network.device) for x in _factors(name, weight.shape, recipe))
            found += [Trainable(name, "a", a), Trainable(name, "b", b)]
            if parts == ("router",):
                parametrize.register_parametrization(module, attribute, _Folded(a, b, recipe.scale))
            else:
                module.forward = partial(_adapted, module, a, b, recipe.scale)
    if not found:
        raise BadValueError(
            f"this model has nothing that --train {','.join(recipe.train)} names. --full alone trains any"
        )
    return found


def _of_experts(
    name: str, layer: ExpertLayer, cube: str, chosen: Sequence[int], recipe: TrainingRecipe
) -> Iterator[Trainable]:
    rows = None
    if cube not in CUBES:
        layer.part_gate_from_up()
        half = layer.cubes[cube].shape[1]
        rows = slice(half) if cube == "gate" else slice(half, None)
    trainable = partial(Trainable, name, experts=chosen, ownership=layer.ownership)
    places = [place for place, expert in enumerate(chosen) if expert in layer.owned]
    mine, weights = [chosen[place] for place in places], layer.cubes[cube]
    if not recipe.full:
        a, b = (x[places].to(weights.device) for x in _factors(name, (len(chosen), *weights.shape[1:]), recipe))
        layer.adapters[cube] = LowRank(a, b, recipe.scale, mine)
        yield from (trainable("a", a), trainable("b", b, rows=rows))
    elif len(mine) == len(weights):
        layer.cubes[cube] = weights.detach()
        yield trainable("whole", layer.cubes[cube], rows=rows)
    else:
        layer.overrides[cube] = Override(mine, weights[[expert - layer.owned.start for expert in mine]])
        yield trainable("whole", layer.overrides[cube].matrices, rows=rows)


def _factors(name: str, shape: Sequence[int], recipe: TrainingRecipe) -> tuple[Tensor, Tensor]:
    """As PEFT starts them. The name seeds the draw, so that it is the same on every rank."""
    *experts, outputs, inputs = shape
    random = np.random.default_rng([recipe.seed, zlib.crc32(name.encode())])
    a = torch.from_numpy(random.uniform(-1, 1, (*experts, recipe.lora_rank, inputs)) * inputs**-0.5).float()
    return a, a.new_zeros(*experts, outputs, recipe.lora_rank)


def _adapted(layer: nn.Linear | Conv1D, a: Tensor, b: Tensor, scale: float, x: Tensor) -> Tensor:
    return linear(x, matrix_of(layer), layer.bias) + linear(linear(x, (a * scale).to(x.dtype)), b.to(x.dtype))


class _Folded(nn.Module):
    """A router reads its weight itself, and that weight is small."""

    def __init__(self, a: Tensor, b: Tensor, scale: float) -> None:
        super().__init__()
        self._a, self._b, self._scale = a, b, scale

    def forward(self, weight: Tensor) -> Tensor:
        return (weight + self._scale * self._b @ self._a).to(weight.dtype)
