"""AdamW on float32 copies, since a 16-bit weight would lose most updates to rounding."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tensorlift.errors import TensorliftError, reporting
from tensorlift.training.folder import Folder, write_tensors
from tensorlift.training.ranks import Ranks
from tensorlift.training.trainables import Trainable


class Optimiser:
    """Backward passes add into the values' gradients, until `reduce` and `step`."""

    def __init__(self, trainables: Sequence[Trainable], ranks: Ranks) -> None:
        self.trainables, self._ranks = trainables, ranks
        self._states: dict[Trainable, dict[str, Tensor]] = {}
        for x in trainables:
            master = x.tensor.detach().float().contiguous()
            self._states[x] = {"value": master, "mean": torch.zeros_like(master), "variance": torch.zeros_like(master)}
        # An expert's gradient is complete on its owner. The others are summed over the ranks, in one message.
        self._replicated = self._gradients([x for x in trainables if x.experts is None])
        self._owned = self._gradients([x for x in trainables if x.experts is not None])

    def _gradients(self, members: Sequence[Trainable]) -> Tensor:
        sizes = [x.tensor.numel() for x in members]
        flat = torch.zeros(sum(sizes), device=self._ranks.device)
        for x, piece in zip(members, flat.split(sizes), strict=True):
            gradient = self._states[x]["value"].grad = piece.view(x.tensor.shape)
            x.tensor.register_post_accumulate_grad_hook(partial(_move_gradient, gradient))
        return flat

    def reduce(self, tokens: int) -> float:
        """Turns the sums over this rank's tokens into means over all ranks', and returns their global norm."""
        replicated, owned = (x.div_(tokens) for x in (self._ranks.sum(self._replicated), self._owned))
        return float((_sum_of_squares(replicated) + self._ranks.sum(_sum_of_squares(owned))).sqrt())

    def step(self, number: int, rate: float, factor: float) -> None:
        """Steps count from 1. `factor` clips the gradients."""
        for flat in (self._replicated, self._owned) if factor != 1 else ():
            flat.mul_(factor)
        values = [state["value"] for state in self._states.values()]
        adam = torch.optim.AdamW(values, rate, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.0, fused=True)
        for state in self._states.values():
            moments = {"exp_avg": state["mean"], "exp_avg_sq": state["variance"]}
            adam.state[state["value"]] = moments | {"step": torch.tensor(number - 1.0, device=self._ranks.device)}
        adam.step()
        self._replicated.zero_()
        self._owned.zero_()
        self._publish()

    def whole(self, x: Trainable, name: str = "value") -> Tensor:
        """A part of its state, gathered from all ranks and on the CPU."""
        own = self._states[x][name]
        if x.experts is None or self._ranks.size == 1:
            return own.detach().cpu()
        whole = own.new_empty(x.whole_shape)
        whole[x.share(self._ranks.rank)] = own
        for rank in range(self._ranks.size):
            self._ranks.broadcast(whole[x.share(rank)], rank)
        return whole.cpu()

    def save(self, folder: Folder, step: int) -> None:
        """A checkpoint has a safetensors file for each trained tensor, whole, whichever ranks held its parts."""
        self._ranks.on_first(folder.start_staging)
        for x, state in self._states.items():
            whole = {name: self.whole(x, name) for name in state}
            self._ranks.on_first(partial(write_tensors, folder.staging / x.file, whole, step=str(step)))
        self._ranks.on_first(partial(folder.keep_checkpoint, step))

    def restore(self, folder: Folder, step: int) -> None:
        for x, state in self._states.items():
            whole = {name: torch.empty(x.whole_shape) for name in state}
            self._ranks.on_first(partial(_read_into, whole, step, folder.checkpoint(step) / x.file))
            for name, own in state.items():
                own.copy_(self._ranks.broadcast(whole[name])[x.share(self._ranks.rank)])
        self._publish()

    @torch.no_grad()
    def _publish(self) -> None:
        """Rounds the float32 values into the tensors that the model reads."""
        for x, state in self._states.items():
            x.tensor.copy_(state["value"])


def _read_into(tensors: dict[str, Tensor], step: int, path: Path) -> None:
    with reporting(f"{path} is missing or damaged", SafetensorError, OSError), safe_open(path, "pt") as file:
        stored, metadata = {name: file.get_tensor(name) for name in file.offset_keys()}, file.metadata() or {}
    if metadata.get("step") != str(step):
        raise TensorliftError(f"{path} is from step {metadata.get('step')}, not from step {step}")
    if {name: x.shape for name, x in stored.items()} != {name: x.shape for name, x in tensors.items()}:
        raise TensorliftError(f"{path} does not fit this model")
    for name, x in tensors.items():
        x.copy_(stored[name])


def _move_gradient(total: Tensor, leaf: Tensor) -> None:
    assert leaf.grad is not None
    total += leaf.grad
    leaf.grad = None


def _sum_of_squares(flat: Tensor) -> Tensor:
    """In pieces, since one float32 sum over a billion elements drifts."""
    return torch.stack([piece.norm() for piece in flat.split(1 << 20)]).double().square().sum()
