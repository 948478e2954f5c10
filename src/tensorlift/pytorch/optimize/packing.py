"""Gives a recurrent layer `seq_idx`, the sequence of each token, in whichever way the caller described a packing."""

import inspect
import warnings
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from transformers.masking_utils import find_packed_sequence_indices

from tensorlift.pytorch.ops.checks import unsupported

# What a hook returns: the arguments, if it has changed them. Those that are read here are tensors.
Changed = tuple[Sequence[Tensor], dict[str, Tensor]] | None

# It travels down the model among the caller's keyword arguments.
_FROM_POSITIONS = "seq_idx_from_positions"


def install(model: nn.Module, path: str) -> None:
    model.get_submodule(path).register_forward_pre_hook(_name_sequences, with_kwargs=True)
    while path:
        path = path.rpartition(".")[0]
        stack = model.get_submodule(path)
        names = tuple(inspect.signature(stack.forward).parameters)
        if {"inputs_embeds", "position_ids"} <= set(names):
            if not any(getattr(x, "func", None) is _read_positions for x in stack._forward_pre_hooks.values()):
                masks_by_position = "create_causal_mask" in inspect.unwrap(type(stack).forward).__code__.co_names
                stack.register_forward_pre_hook(partial(_read_positions, names, masks_by_position), with_kwargs=True)
            return


def _read_positions(
    names: Sequence[str], masks_by_position: bool, stack: nn.Module, args: Sequence[Tensor], kwargs: dict[str, Tensor]
) -> Changed:
    """transformers' causal mask takes positions that jump for a packing, if there is neither a mask nor a cache."""
    given = dict(zip(names, args, strict=False)) | kwargs
    positions = given.get("position_ids")
    if given.get("attention_mask") is not None or positions is None:
        return None
    if positions.dim() == 3 and len(positions) == 4:
        positions = positions[0]  # The text's, before an image's three axes.
    if positions.dim() != 2 or (sequences := find_packed_sequence_indices(positions)) is None:
        return None
    if masks_by_position:
        return args, kwargs | {_FROM_POSITIONS: sequences}
    if given.get("cu_seq_lens_q") is None and not torch.compiler.is_compiling():
        warnings.warn("this model does not keep sequences apart by their positions; pass cu_seq_lens_q", stacklevel=1)
    return None


def _name_sequences(layer: nn.Module, args: Sequence[Tensor], kwargs: dict[str, Tensor]) -> Changed:
    x = args[0] if args else kwargs["hidden_states"]
    if kwargs.get("seq_idx") is not None or unsupported(x):
        return None
    if (bounds := kwargs.get("cu_seq_lens_q")) is not None:
        tokens = torch.arange(x.shape[0] * x.shape[1], device=x.device).view(x.shape[:2])
        return args, kwargs | {"seq_idx": torch.searchsorted(bounds, tokens, right=True)}
    if kwargs.get(_FROM_POSITIONS) is not None and kwargs.get("cache") is None:
        return args, kwargs | {"seq_idx": kwargs[_FROM_POSITIONS].expand(x.shape[:2])}
    return None
