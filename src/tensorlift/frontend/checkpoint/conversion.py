"""Which stored tensors make up each of a model's tensors, according to transformers' conversion mapping."""

import copy
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from operator import methodcaller
from typing import Protocol

import torch
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    WeightTransform,
    dot_natural_key,
    rename_source_key,
)

_MULTI_TOKEN_PREDICTION = re.compile(r"\.(eh_proj|enorm|hnorm|shared_head|\w*(mtp|nextn)\w*)\.")
_read_whole = methodcaller("read")

# None stands for those that transformers has registered for the model.
Transforms = list[WeightTransform] | None


class Stored(Protocol):
    """A tensor in a file, or a quantised matrix that several of them make."""

    @property
    def key(self) -> str: ...

    @property
    def shape(self) -> tuple[int, ...]: ...

    def read(self, rows: range | None = None) -> torch.Tensor: ...


@dataclass
class Assembly:
    """Stored tensors, each with the converter's pattern that it matched. Without a converter, only the name changes."""

    first_target: str
    converter: WeightConverter | None
    sources: list[tuple[Stored, str | None]] = field(default_factory=list)

    def run(
        self, model: PreTrainedModel, read: Callable[[Stored], torch.Tensor] = _read_whole
    ) -> dict[str, torch.Tensor]:
        """Everything the assembly makes, by the model's names: several tensors when it splits a fused one."""
        if self.converter is None:
            return {self.first_target: read(self.sources[0][0])}
        converter = copy.deepcopy(self.converter)  # A converter collects its inputs in itself.
        for stored, pattern in self.sources:
            converter.add_tensor(self.first_target, stored.key, pattern, read(stored))
        made = converter.convert(self.first_target, model=model, config=model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}

    def write_back(self, model: PreTrainedModel, name: str, value: torch.Tensor, to: dict[str, torch.Tensor]) -> None:
        """Changes those stored tensors that are in `to`, so that the assembly would make `value` of them."""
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
            return self.run(model)[name][rows.start : rows.stop].clone()
        # One tensor for each entry. An empty part takes its shape from the first.
        kept = [source for group in groups for source in group[rows.start : rows.stop] or group[:1]]
        return replace(self, sources=kept).run(model)[name][: len(rows)]


class Renamer:
    """From a key as a checkpoint has it to the model's name for that tensor."""

    def __init__(self, model: PreTrainedModel, transforms: Transforms = None) -> None:
        transforms = transforms or get_model_conversion_mapping(model)
        self._renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
        self._converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
        self._prefix = model.base_model_prefix
        self.converters = {pattern: x for x in self._converters for pattern in x.source_patterns}
        self.state = model.state_dict()

    def rename(self, key: str) -> tuple[str, str | None]:
        """The name, which the model may lack, and the pattern of the converter that the tensor goes through."""
        name, pattern = rename_source_key(key, self._renamings, self._converters, self._prefix, self.state)
        return (key, None) if name not in self.state and key in self.state else (name, pattern)


def plan_assemblies(
    model: PreTrainedModel, tensors: Mapping[str, Stored], transforms: Transforms = None
) -> dict[str, Assembly]:
    """An assembly for each name in the model's state dict that the checkpoint supplies. Reads no weights."""
    renamer = Renamer(model, transforms)
    assemblies: dict[str, Assembly] = {}
    # Experts are stacked in the order they are added, so expert 2 must come before expert 10.
    for key in sorted(tensors, key=dot_natural_key):
        name, pattern = renamer.rename(key)
        if name in renamer.state:
            assembly = assemblies.setdefault(name, Assembly(name, renamer.converters.get(pattern)))
            assembly.sources.append((tensors[key], pattern))

    # A key is renamed to its converter's first target only. A dry run gives the names of the others.
    for assembly in list(assemblies.values()):
        if assembly.converter is not None and _has_several_targets(assembly.converter):
            made = assembly.run(model, lambda stored: torch.empty(stored.shape, device="meta"))
            assemblies.update({name: assembly for name in made if name in renamer.state})
    return assemblies


def unused_parts(model: PreTrainedModel, keys: Iterable[str]) -> list[str]:
    """The stored layers past the end of a stack in the decoder, and the biases of layers that it builds without one.

    Layers that predict further tokens do not count.
    """
    renamer, decoder = Renamer(model), set(model.get_decoder().modules())
    modules = {path: x for path, x in model.named_modules() if x in decoder}
    stacks = {path: len(x) for path, x in modules.items() if isinstance(x, torch.nn.ModuleList)}
    bare = {f"{path}.bias" for path, x in modules.items() if isinstance(x, torch.nn.Linear) and x.bias is None}
    extra: dict[str, list[str]] = defaultdict(list)
    biases = []
    for key in sorted(keys, key=dot_natural_key):
        name = renamer.rename(key)[0]
        if name in bare:
            biases.append(key)
        for number in re.finditer(r"\.(\d+)\.", name):
            stack = name[: number.start()]
            if int(number[1]) >= stacks.get(stack, stacks.get(f"{model.base_model_prefix}.{stack}", math.inf)):
                extra[f"{stack}.{number[1]}"].append(name)
    layers = [layer for layer, names in extra.items() if not any(map(_MULTI_TOKEN_PREDICTION.search, names))]
    return layers + biases


def _has_several_targets(converter: WeightConverter) -> bool:
    return len(converter.target_patterns) > 1 or "*" in converter.target_patterns[0]
