"""Which stored tensors make up each of a model's tensors, according to transformers' conversion mapping."""

import copy
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import torch
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from tensorlift.frontend.checkpoint.tensors import StoredTensor


@dataclass
class Recipe:
    """Stored tensors, each with the converter's pattern that it matched. Without a converter, only the name changes."""

    first_target: str
    converter: WeightConverter | None
    sources: list[tuple[StoredTensor, str | None]] = field(default_factory=list)

    def run(self, model: PreTrainedModel, read: Callable[[StoredTensor], torch.Tensor]) -> dict[str, torch.Tensor]:
        """Everything the recipe makes, by the model's names: several tensors when it splits a fused one."""
        if self.converter is None:
            return {self.first_target: read(self.sources[0][0])}
        converter = copy.deepcopy(self.converter)  # A converter collects its inputs in itself.
        for stored, pattern in self.sources:
            converter.add_tensor(self.first_target, stored.key, pattern, read(stored))
        made = converter.convert(self.first_target, model=model, config=model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}

    def write_back(self, model: PreTrainedModel, name: str, value: torch.Tensor, to: dict[str, torch.Tensor]) -> None:
        """Changes those stored tensors that are in `to`, so that the recipe would make `value` of them."""
        if self.converter is None:
            to[self.sources[0][0].key].copy_(value)
            return
        # A conversion only moves elements, so running it on their numbers shows where each came from.
        sizes = {stored.key: math.prod(stored.shape) for stored, _ in self.sources}
        numbers = dict(zip(sizes, torch.arange(sum(sizes.values())).split([*sizes.values()]), strict=True))
        origins = self.run(model, lambda stored: numbers[stored.key].view(stored.shape))[name].flatten()
        whole = torch.cat([to[key].flatten() if key in to else value.new_empty(size) for key, size in sizes.items()])
        whole[origins] = value.flatten().to(whole.dtype)
        for key, part in zip(sizes, whole.split([*sizes.values()]), strict=True):
            if key in to:
                to[key].copy_(part.view_as(to[key]))

    def run_part(self, model: PreTrainedModel, name: str, count: int, rows: range) -> torch.Tensor:
        """Some of the `count` entries along the first axis, such as experts. Where it can, it reads no others."""
        if self.converter is None:
            return self.sources[0][0].read(rows)
        patterns = dict.fromkeys(pattern for _, pattern in self.sources)
        groups = [[source for source in self.sources if source[1] == pattern] for pattern in patterns]
        if any(len(group) != count for group in groups):
            return self.run(model, StoredTensor.read)[name][rows.start : rows.stop].clone()
        # One tensor for each entry. An empty part takes its shape from the first.
        kept = [source for group in groups for source in group[rows.start : rows.stop] or group[:1]]
        return replace(self, sources=kept).run(model, StoredTensor.read)[name][: len(rows)]


def plan_recipes(model: PreTrainedModel, tensors: Mapping[str, StoredTensor]) -> dict[str, Recipe]:
    """A recipe for each name in the model's state dict that the checkpoint supplies. Reads no weights."""
    transforms = get_model_conversion_mapping(model)
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    converter_of = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    state = model.state_dict()

    recipes: dict[str, Recipe] = {}
    # Experts are stacked in the order they are added, so expert 2 must come before expert 10.
    for key in sorted(tensors, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        if name not in state and key in state:
            name, pattern = key, None
        if name in state:
            recipes.setdefault(name, Recipe(name, converter_of.get(pattern))).sources.append((tensors[key], pattern))

    # A key is renamed to its converter's first target only. A dry run gives the names of the others.
    for recipe in list(recipes.values()):
        if recipe.converter is not None and _has_several_targets(recipe.converter):
            made = recipe.run(model, lambda stored: torch.empty(stored.shape, device="meta"))
            recipes.update({name: recipe for name in made if name in state})
    return recipes


def _has_several_targets(converter: WeightConverter) -> bool:
    return len(converter.target_patterns) > 1 or "*" in converter.target_patterns[0]
