"""A checkpoint as transformers loads it, whole, for comparing logits."""

from pathlib import Path

import torch
from transformers import PreTrainedModel

from tensorlift.checkpoint.files import CONFIG, INDEX, weight_files
from tensorlift.frontend.checkpoint.adapter import Adapter
from tensorlift.frontend.checkpoint.config import ChooseClass, model_class, read_config
from tensorlift.frontend.checkpoint.quantised.layout import Layout
from tensorlift.frontend.checkpoint.quantised.schemes import read_schemes
from tensorlift.frontend.checkpoint.quiet import quietly
from tensorlift.frontend.checkpoint.reader import Checkpoint
from tensorlift.frontend.checkpoint.tensors import as_plain_utf8, stored_tensors

_OPTIONS = {
    "attn_implementation": "eager",  # The fused default leaves out some models' soft caps.
    "experts_implementation": None,
    "use_kernels": False,
    "trust_remote_code": False,
    "local_files_only": True,
}


def load_reference(
    folder: Path,
    dtype: torch.dtype,
    adapter: Path | None = None,
    trusts_code: bool = False,
    choose: ChooseClass = model_class,
) -> torch.nn.Module:
    config = read_config(folder, trusts_code)
    stored_tensors(folder)  # Names a missing or truncated file, which from_pretrained does not.
    files = [CONFIG, INDEX, "generation_config.json", *weight_files(folder)]
    with quietly(f"transformers cannot load the model in {folder}"), as_plain_utf8(folder, files) as plain:
        if read_schemes(folder):
            model = _dequantised(Checkpoint(folder, None, trusts_code, choose), dtype)
        else:
            auto = choose(folder, config, trusts_code)
            model = auto.from_pretrained(plain, config=config, dtype=dtype, use_safetensors=True, **_OPTIONS)
    if adapter:
        base = model.state_dict()
        merger = Adapter(adapter, model, folder)
        for name, tensor in model.state_dict(keep_vars=True).items():
            tensor.data = merger.merged(name, base.pop(name).detach).to(tensor.dtype)
    return model


def _dequantised(checkpoint: Checkpoint, dtype: torch.dtype) -> PreTrainedModel:
    """transformers gets each stored matrix in floats, and renames, stacks and ties them itself."""
    stored = {key: x.read().to(dtype) if isinstance(x, Layout) else x.read() for key, x in checkpoint.tensors.items()}
    skeleton = checkpoint.model
    return type(skeleton).from_pretrained(None, config=skeleton.config, state_dict=stored, dtype=dtype, **_OPTIONS)
