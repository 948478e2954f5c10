"""The Clover layout: a model that transformers has, under another name and with four more tensors per delta rule.

Its publisher's code is never run. Any other checkpoint that stores these tensors can preview too.
"""

from collections.abc import Iterable, Mapping

import torch
from torch import nn
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel

MODEL_TYPE, TRUNK = "clover_moe", "qwen3_5_moe_text"
# In the order of GdnPreviewWeights.
TENSORS = ("conv_right_weight", "bd_softmax_logit_scale", "bd_softmax_history_bias", "bd_softmax_history_c")
_INITIAL_VALUES = (0.0, 10.0, 5.0, 1.0)


def trunk_config(fields: Mapping[str, object]) -> PreTrainedConfig:
    kept = {name: x for name, x in fields.items() if name not in ("model_type", "architectures", "auto_map")}
    return AutoConfig.for_model(TRUNK, **kept | {"previews": True})


def has_preview(config: PreTrainedConfig, keys: Iterable[str]) -> bool:
    return getattr(config, "previews", False) is True or any(key.endswith(TENSORS) for key in keys)


def add_preview_weights(model: PreTrainedModel) -> None:
    """Gives each recurrent layer the four parameters, at the values from which training starts."""
    for layer in model.modules():
        if isinstance(getattr(layer, "conv1d", None), nn.Conv1d) and hasattr(layer, "A_log"):
            like, (channels, _, taps) = layer.conv1d.weight, layer.conv1d.weight.shape
            shapes = (channels, 1, taps - 1), *[layer.A_log.shape] * 3
            for name, shape, value in zip(TENSORS, shapes, _INITIAL_VALUES, strict=True):
                layer.register_parameter(
                    name, nn.Parameter(torch.full(shape, value, dtype=like.dtype, device=like.device))
                )
