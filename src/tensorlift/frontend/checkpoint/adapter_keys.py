"""Which tensor a key of a PEFT adapter is about, whatever the class or the version of transformers it came from."""

import re
from collections.abc import Collection, Mapping
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

from transformers import PreTrainedModel
from transformers.core_model_loading import Concatenate, MergeModulelist, WeightConverter

from tensorlift.frontend.checkpoint.conversion import Renamer
from tensorlift.frontend.checkpoint.wrapper import build_wrapper, counterpart, decoder_path

PREFIX = "base_model.model."
_FACTOR = re.compile(
    r"(?P<path>.+?)(?P<wraps>(\.base_layer)*)\.lora_(?P<side>[AB](?=\.weight)|embedding_[AB])(\.weight)?"
)
_WRAPPERS = re.compile(r"\.(base_layer|original_module|modules_to_save)(?=\.)")
# A factor, the model's own tensor, or that of a module in modules_to_save.
Role = Literal["A", "B", "base", "copy"]


class Place(NamedTuple):
    """A tensor of the model, or one expert's matrix in it, which is one of `parts` if gate and up are fused."""

    name: str
    expert: int | None = None
    part: int = 0
    parts: int = 1


# In the published class but not in its text model, as a vision tower is.
OUTSIDE_TEXT = Place("")


class Located(NamedTuple):
    name: str  # of the tensor, in the model that the adapter was trained on
    role: Role
    place: Place | None


class Places:
    def __init__(self, model: PreTrainedModel, config: Mapping[str, Collection[str] | None], checkpoint: Path) -> None:
        self._model, self._config, self._checkpoint = model, config, checkpoint
        self._renamer, self._decoder = Renamer(model), decoder_path(model)
        self._parameters, self._copied = (config.get(x) or () for x in ("target_parameters", "modules_to_save"))

    def locate(self, key: str) -> Located:
        own = self._locate(key.removeprefix(PREFIX))
        if own.place or not self._wrapper:
            return own
        name, role, place = self._wrapper.locate(key)
        if place is None:
            return own
        if (text_name := counterpart(place.name, self._wrapper._model, self._model)) is None:
            return Located(name, role, OUTSIDE_TEXT)
        return Located(name, role, place._replace(name=text_name) if text_name in self._renamer.state else None)

    def setting_name(self, name: str) -> str:
        """What rank_pattern and alpha_pattern are matched against."""
        return name if _is_listed(name, self._parameters) else name.removesuffix(".weight")

    @cached_property
    def _wrapper(self) -> "Places | None":
        wrapper = build_wrapper(self._checkpoint, self._model)
        return None if wrapper is None else Places(wrapper, self._config, self._checkpoint)

    def _locate(self, key: str) -> Located:
        role: Role
        if found := _FACTOR.fullmatch(key):
            name = self._adapted(found["path"], found["wraps"].count("."))
            role = "A" if found["side"].endswith("A") else "B"
        else:
            name = _WRAPPERS.sub("", key)
            is_copy = ".original_module." not in key and any(f"{module}." in name for module in self._copied)
            role = "copy" if is_copy else "base"
        return Located(name, role, self._find(name))

    def _find(self, name: str) -> Place | None:
        found, pattern = self._renamer.rename(name)
        if found not in self._renamer.state:
            # The adapter of a text model, on a checkpoint that has the same one inside a wrapper.
            inner = name.removeprefix(f"{self._model.base_model_prefix}.")
            found, pattern = self._renamer.rename(f"{self._decoder}.{inner}")
        if found not in self._renamer.state:
            return None
        if pattern is None:
            return Place(found)
        converter = self._renamer.converters[pattern]
        if not _stacks_experts(converter):
            return None
        sources = converter.source_patterns
        return Place(found, int(re.findall(r"\.(\d+)\.", name)[-1]), sources.index(pattern), len(sources))

    def _adapted(self, path: str, wraps: int) -> str:
        """PEFT wraps a module once for each parameter that it adapts, so the last one is outermost."""
        names = {f"{path}.{target.rpartition('.')[2]}" for target in self._parameters}
        places = {name: place for name in names if (place := self._find(name))}
        targets = [name for name, x in places.items() if any(_is_listed(y, self._parameters) for y in (name, x.name))]
        if wraps >= len(targets):
            return f"{path}{'.base_layer' * wraps}.weight"
        order = list(self._renamer.state)
        return sorted(targets, key=lambda name: order.index(places[name].name))[-1 - wraps]


def _is_listed(name: str, suffixes: Collection[str]) -> bool:
    return any(f".{name}".endswith(f".{suffix}") for suffix in suffixes)


def _stacks_experts(converter: WeightConverter) -> bool:
    """transformers 4 had a linear layer for each matrix of each expert."""
    operations = [(type(x), getattr(x, "dim", None)) for x in converter.operations]
    return operations in ([(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)])
