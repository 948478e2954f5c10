"""AdamW on float32 copies, since a 16-bit weight would lose most updates to rounding."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from tensorlift.training.ranks import Ranks
from tensorlift.training.trainables import Trainable


class Optimiser:
    """Backward passes add into `gradients`, until `reduce` and `step`."""

    def __init__(self, trainables: Sequence[Trainable], ranks: Ranks) -> None:
        self.trainables, self._ranks = trainables, ranks
        self.gradients: dict[Trainable, Tensor] = {}
        # An expert's gradient is complete on its owner. The others are summed over the ranks, in one message.
        self._replicated = self._allocate([x for x in trainables if x.experts is None])
        self._owned = self._allocate([x for x in trainables if x.experts is not None])
        self.states: dict[Trainable, dict[str, Tensor]] = {}
        for x in trainables:
            master = x.tensor.detach().float().contiguous()
            master.grad = self.gradients[x]
            self.states[x] = {"value": master, "mean": torch.zeros_like(master), "variance": torch.zeros_like(master)}
            x.tensor.register_post_accumulate_grad_hook(partial(_move_gradient, self.gradients[x]))

    def _allocate(self, members: Sequence[Trainable]) -> Tensor:
        sizes = [x.tensor.numel() for x in members]
        flat = torch.zeros(sum(sizes), device=self._ranks.device)
        self.gradients |= {x: piece.view(x.tensor.shape) for x, piece in zip(members, flat.split(sizes), strict=True)}
        return flat

    def reduce(self, tokens: int) -> float:
        """Turns the sums over this rank's tokens into means over all ranks', and returns their global norm."""
        replicated, owned = (x.div_(tokens) for x in (self._ranks.sum(self._replicated), self._owned))
        return float((_sum_of_squares(replicated) + self._ranks.sum(_sum_of_squares(owned))).sqrt())

    def step(self, number: int, rate: float, factor: float) -> None:
        """Steps count from 1. `factor` clips the gradients."""
        for flat in (self._replicated, self._owned) if factor != 1 else ():
            flat.mul_(factor)
        values = [state["value"] for state in self.states.values()]
        adam = torch.optim.AdamW(values, rate, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.0, fused=True)
        for state in self.states.values():
            moments = {"exp_avg": state["mean"], "exp_avg_sq": state["variance"]}
            adam.state[state["value"]] = moments | {"step": torch.tensor(number - 1.0, device=self._ranks.device)}
        adam.step()
        self._replicated.zero_()
        self._owned.zero_()
        self.publish()

    @torch.no_grad()
    def publish(self) -> None:
        """Rounds the float32 values into the tensors that the model reads."""
        for x, state in self.states.items():
            x.tensor.copy_(state["value"])


def _move_gradient(total: Tensor, leaf: Tensor) -> None:
    assert leaf.grad is not None
    total += leaf.grad
    leaf.grad = None


def _sum_of_squares(flat: Tensor) -> Tensor:
    """In pieces, since one float32 sum over a billion elements drifts."""
    return torch.stack([piece.norm() for piece in flat.split(1 << 20)]).double().square().sum()
