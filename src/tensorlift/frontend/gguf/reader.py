"""A GGUF file, as a model to trace and a source of its weights."""

import math
import re
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import torch
from gguf import GGMLQuantizationType, dequantize

from tensorlift.checkpoint.coded import Coded, Format
from tensorlift.errors import TensorliftError
from tensorlift.frontend.checkpoint.config import model_class
from tensorlift.frontend.checkpoint.quiet import quietly
from tensorlift.frontend.checkpoint.skeleton import allocate_parameters, build_on_meta, compute_buffers
from tensorlift.frontend.gguf.blocks import BLOCK_TYPES, FLOAT_TYPES
from tensorlift.frontend.gguf.config import read_config
from tensorlift.frontend.gguf.conversion import loader_conversion, separated
from tensorlift.frontend.gguf.header import GgufTensor, read_header
from tensorlift.frontend.gguf.moves import Move, find_move, moved_format, read_floats, read_moved
from tensorlift.frontend.gguf.rope import ROPE_TENSORS, finish_rope


class GgufCheckpoint:
    """`model` is the float32 causal LM with real buffers and unwritten parameters; `parameter` gives their values."""

    def __init__(self, path: Path) -> None:
        self.path, self.header = path, read_header(path)
        self.fields, config = read_config(self.header)
        with quietly(f"transformers cannot build the model in {path}"):
            self.model = build_on_meta(model_class(path, config), config)
            self._conversion = loader_conversion(self.header.architecture, self.fields, self.model)
            self.model.tie_weights(recompute_mapping=False)
            self._targets = self._match_tensors()
            compute_buffers(self.model)
            finish_rope(self.model, self.header)
            allocate_parameters(self.model)
        self._shapes = {name: tuple(x.shape) for name, x in self.model.state_dict().items()}
        self._moves: dict[str, Move | None] = {}
        for name, buffer in self.model.named_buffers():
            if name in self._targets:
                buffer.copy_(self.dequantised(name))

    @property
    def note(self) -> str | None:
        """Any other tensor that the model has no place for is refused."""
        if not self.header.metadata.get(f"{self.header.architecture}.nextn_predict_layers"):
            return None
        return "has a prediction head, which makes no drafts: heads are read only from safetensors checkpoints."

    def dtype(self, name: str) -> torch.dtype:
        """The type that `parameter` gives, or float32 for a quantised matrix."""
        target, sources = self._targets[name]
        is_plain = sources[0].type in FLOAT_TYPES and self._move(target) is not None
        return getattr(torch, FLOAT_TYPES[sources[0].type].name) if is_plain else torch.float32

    def format_of(self, name: str) -> Format | None:
        """That of the matrix that `parameter` gives, or None for floats. It reads no weights."""
        target, sources = self._targets[name]
        move = self._move(target) if sources[0].type in BLOCK_TYPES else None
        return None if move is None else moved_format(sources[0], move)

    def parameter(self, name: str) -> torch.Tensor | Coded:
        """One parameter, by any of its names. A matrix keeps its stored type, and anything else becomes float32."""
        target, sources = self._targets[name]
        if (move := self._move(target)) is None:
            return self._converted(name, {x.name: read_floats(x) for x in sources})
        stored = read_moved(sources, move)
        self._check_shape(name, stored.shape)
        shape = self._shapes[name]
        if isinstance(stored, Coded):
            return stored.rearranged(lambda x: x.reshape(x.shape[-len(shape) :]))
        return torch.from_numpy(stored.view(np.uint8)).view(self.dtype(name)).view(shape)

    def dequantised(self, name: str) -> torch.Tensor:
        """The same values by the gguf library and transformers' conversion, with none of our decoding or moving."""
        _, sources = self._targets[name]
        floats = {x.name: dequantize(x.read(range(x.rows)), GGMLQuantizationType[x.type]) for x in sources}
        return self._converted(name, {x.name: floats[x.name].reshape(x.shape) for x in sources})

    def _converted(self, name: str, floats: dict[str, np.ndarray]) -> torch.Tensor:
        target, _ = self._targets[name]
        with quietly(f"{self.path}: transformers cannot make {target} of {' and '.join(floats)}"):
            values = self._conversion.convert(target, floats)
        self._check_shape(name, values.shape)
        return torch.from_numpy(np.ascontiguousarray(values)).view(self._shapes[name])

    def _move(self, target: str) -> Move | None:
        _, sources = self._targets[target]
        if target not in self._moves and len(sources[0].shape) > 1:
            with quietly(f"{self.path}: transformers cannot make {target} of {sources[0].name}"):
                self._moves[target] = find_move(sources, partial(self._conversion.convert, target))
        return self._moves.get(target)

    def _check_shape(self, name: str, shape: tuple[int, ...]) -> None:
        """The loader puts back a leading axis that older converters dropped, even where it is still there."""
        if shape not in (self._shapes[name], (1, *self._shapes[name])):
            raise self._misshapen(name, self._targets[name][1], self._shapes[name])

    def _misshapen(self, name: str, sources: list[GgufTensor], shape: tuple[int, ...]) -> TensorliftError:
        stored = " and ".join(f"{x.name} has the shape {list(x.shape)}" for x in sources)
        return TensorliftError(f"In {self.path}, {stored}, but the metadata implies {list(shape)} for {name}.")

    def _match_tensors(self) -> dict[str, tuple[str, list[GgufTensor]]]:
        """For each name in the state dict, the one that it is stored under, and the tensors that make it."""
        state = self.model.state_dict(keep_vars=True)
        tensors = separated(self.header)
        stored = self._conversion.sources(name for name in tensors if name not in ROPE_TENSORS)
        ignored = self.model._keys_to_ignore_on_load_unexpected or ()  # such as layers that predict further tokens
        for name, sources in stored.items():
            if name not in state and not any(re.search(pattern, name) for pattern in ignored):
                raise TensorliftError(
                    f"{self.path} has the tensor {sources[0]:.100}, which transformers' GGUF loader would drop. "
                    "Use the safetensors checkpoint."
                )
        aliases = defaultdict(list)
        for name, tensor in state.items():
            aliases[tensor].append(name)
        targets: dict[str, tuple[str, list[GgufTensor]]] = {}
        for tensor, names in aliases.items():
            if (target := next((name for name in names if name in stored), None)) is None:
                raise TensorliftError(f"{self.path} has no tensor for {names[0]}.")
            parts = [tensors[name] for name in stored[target]]
            self._check_sources(target, parts, tuple(tensor.shape))
            targets |= dict.fromkeys(names, (target, parts))
        return targets

    def _check_sources(self, target: str, sources: list[GgufTensor], shape: tuple[int, ...]) -> None:
        if sum(math.prod(x.shape) for x in sources) != math.prod(shape) or len({x.shape for x in sources}) > 1:
            raise self._misshapen(target, sources, shape)
        if len({x.type for x in sources}) > 1:
            stored = " and ".join(f"{x.name} in {x.type}" for x in sources)
            raise TensorliftError(f"{self.path} stores {stored}. They make one matrix, so they must have one type.")


def load_gguf_reference(path: Path, dtype: torch.dtype) -> torch.nn.Module:
    """The whole model on dequantised weights, for comparing logits."""
    checkpoint = GgufCheckpoint(path)
    for name, parameter in checkpoint.model.named_parameters():
        parameter.data = checkpoint.dequantised(name).to(dtype)
    return checkpoint.model
