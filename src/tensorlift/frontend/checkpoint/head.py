"""A checkpoint's multi-token prediction head, which transformers leaves out of the model, as its `MtpModel`."""

import copy
import re

import torch
from transformers import PreTrainedModel
from transformers.modeling_layers import MtpLayer, MtpModel

from tensorlift.errors import TensorliftError
from tensorlift.frontend.checkpoint.quiet import quietly
from tensorlift.frontend.checkpoint.reader import Checkpoint, Weights
from tensorlift.frontend.checkpoint.skeleton import allocate_parameters, compute_buffers

# A head lies under a prefix of its own, as `mtp.*`, or else follows the decoder's layers with these tensors.
_OWN_PREFIX = re.compile(r"(model\.)?mtp[._]")
_AFTER_THE_LAYERS = re.compile(r"(?P<layer>.*\.)eh_proj\.")


def head_keys(checkpoint: Checkpoint) -> list[str]:
    """The stored tensors of its prediction head, if it has one."""
    layers = tuple(found["layer"] for found in map(_AFTER_THE_LAYERS.match, checkpoint.tensors) if found)
    return [key for key in checkpoint.tensors if _OWN_PREFIX.match(key) or key.startswith(layers)]


class Head(Weights):
    """`model` has the first of the head's layers, and the main model's own embedding and output modules."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        main = _with_head_config(checkpoint.model)
        shared = getattr(main, "_keys_shared_with_mtp", None) or ()
        keys = head_keys(checkpoint) + [key for key in checkpoint.tensors if any(re.search(x, key) for x in shared)]
        with quietly("transformers cannot build it"):
            with torch.device("meta"):
                model = MtpModel(main, num_mtp_layers=1).eval()
            if not isinstance(model.layers[0], MtpLayer):
                raise TensorliftError("it reads the hidden states from before the model's last mixing of its streams.")
            tensors = {key: checkpoint.tensors[key] for key in keys}
            super().__init__(checkpoint.folder, model, tensors, model.get_weight_conversions(main))
            self._find_aliases()
            compute_buffers(model)
            for path, part in model.named_children():
                if part not in set(main.modules()):
                    allocate_parameters(part)
                    for name, buffer in part.named_buffers(path):
                        if name in self._state:
                            buffer.copy_(self.read(name))


def _with_head_config(model: PreTrainedModel) -> PreTrainedModel:
    """A view of the model. Qwen's configs say nothing of their head, which is one layer of full attention."""
    view = copy.copy(model)
    view.config = copy.deepcopy(model.config)
    text = view.config.get_text_config(decoder=True)
    defaults: dict[str, object] = {"num_mtp_layers": 1}
    if getattr(text, "layer_types", None):
        defaults["mtp_layer_types"] = ["full_attention"]
    if mlp_types := getattr(text, "mlp_layer_types", None):
        defaults["mtp_mlp_layer_types"] = mlp_types[-1:]
    for name, value in defaults.items():
        if not getattr(text, name, None):
            setattr(text, name, value)
    return view
