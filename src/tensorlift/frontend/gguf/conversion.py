"""Which of a file's tensors make each of the model's, and how, according to transformers' GGUF loader."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import PreTrainedModel
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.integrations.gguf import get_gguf_conversion_mapping, is_gguf_arch_supported
from transformers.modeling_gguf_pytorch_utils import TENSOR_PROCESSORS, TensorProcessor, get_gguf_hf_weights_map

from tensorlift.frontend.gguf.header import GgufTensor, Header

# The two tensors that the loader knows, and the key that counts the second's rows.
_JOINED = {
    ".attn_qkv_gate.": (".attn_qkv.", ".attn_gate.", "ssm.inner_size"),
    ".ssm_beta_alpha.": (".ssm_beta.", ".ssm_alpha.", "ssm.time_step_rank"),
}

Arrays = Mapping[str, np.ndarray]  # by the file's names


class Conversion(NamedTuple):
    target_of: Callable[[str], str]  # the model's name for a tensor, which the model may lack
    convert: Callable[[str, Arrays], np.ndarray]  # makes that target, from floats

    def sources(self, names: Iterable[str]) -> dict[str, list[str]]:
        """By target."""
        found = defaultdict(list)
        for name in names:
            found[self.target_of(name)].append(name)
        return dict(found)


def separated(header: Header) -> dict[str, GgufTensor]:
    """The file's tensors, with those that newer converters join by rows taken apart again."""
    tensors = dict(header.tensors)
    for name, tensor in header.tensors.items():
        for joined, (first, second, key) in _JOINED.items():
            count = header.metadata.get(f"{header.architecture}.{key}")
            parts = name.replace(joined, first), name.replace(joined, second)
            if joined in name and type(count) is int and 0 < count < tensor.rows and not tensors.keys() & parts:
                del tensors[name]
                tensors[parts[0]] = tensor.part(parts[0], range(tensor.rows - count))
                tensors[parts[1]] = tensor.part(parts[1], range(tensor.rows - count, tensor.rows))
    return tensors


def loader_conversion(architecture: str, fields: dict[str, Any], model: PreTrainedModel) -> Conversion:
    """The loader has two paths, and each architecture takes one."""
    if is_gguf_arch_supported(architecture):
        return _by_transforms(architecture, model)
    return _by_processor(TENSOR_PROCESSORS.get(architecture, TensorProcessor)(config=fields), model)


def _by_transforms(architecture: str, model: PreTrainedModel) -> Conversion:
    transforms = get_gguf_conversion_mapping(architecture, model.config)
    renamings = [x for x in transforms if isinstance(x, WeightRenaming)]
    converters = [x for x in transforms if isinstance(x, WeightConverter)]
    by_pattern = {pattern: x for x in converters for pattern in x.source_patterns}

    def convert(target: str, arrays: Arrays) -> np.ndarray:
        patterns = {name: rename_source_key(name, renamings, converters)[1] for name in arrays}
        first = next(iter(arrays))
        if patterns[first] is None:
            return arrays[first]
        converter = copy.deepcopy(by_pattern[patterns[first]])  # A converter collects its inputs in itself.
        for name, values in arrays.items():
            converter.add_tensor(target, name, patterns[name], torch.tensor(values))
        made = converter.convert(target, model=model, config=model.config)[target]
        return (made[0] if isinstance(made, list) else made).numpy()

    return Conversion(lambda name: rename_source_key(name, renamings, converters)[0], convert)


def _by_processor(processor: TensorProcessor, model: PreTrainedModel) -> Conversion:
    names = get_gguf_hf_weights_map(_shallow(model, depth=1), processor)

    def target_of(name: str) -> str:
        # Stacked experts are parameters of no layer, so their names have no ".weight".
        return names.get(name) or names.get(name.removesuffix(".weight")) or name

    def convert(target: str, arrays: Arrays) -> np.ndarray:
        made: dict[str, Any] = {}
        for name, values in arrays.items():
            result = processor.process(
                weights=values, name=name, tensor_key_mapping=names, parsed_parameters={"tensors": made}
            )
            if result.name in names:
                made[names[result.name]] = result.weights
        return np.asarray(made[target])

    return Conversion(target_of, convert)


def _shallow(module: torch.nn.Module, depth: int) -> SimpleNamespace:
    """The loader lists every layer's names again for each submodule that it meets, which takes quadratic time."""
    children = [(name, _shallow(x, depth - 1)) for name, x in module.named_children()] if depth else []
    config = getattr(module, "config", None)
    return SimpleNamespace(config=config, state_dict=module.state_dict, named_children=lambda: children)
