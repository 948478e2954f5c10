"""Expert parallelism: rows travel to the ranks that own their experts, and the results travel back."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tensorlift.errors import BadValueError
from tensorlift.training.ranks import in_contact

Group = dist.ProcessGroup | None
_BAD_IDS = -1


def check_ownership(ownership: Sequence[int], ranks: int, experts: int | None = None) -> None:
    bounds = list(ownership)
    if len(bounds) != ranks + 1 or bounds[0] != 0 or bounds != sorted(bounds) or experts not in (None, bounds[-1]):
        end = "the number of experts" if experts is None else experts
        raise BadValueError(f"the ownership for {ranks} ranks is {ranks + 1} bounds from 0 up to {end}, not {bounds}")


def through_owners(
    x: Tensor,
    expert_ids: Tensor,
    ownership: Sequence[int],
    experts: Callable[[Tensor, Tensor], Tensor],
    group: Group = None,
) -> Tensor:
    """Each row of x [N, H] through `experts(rows, ids)` on the rank r whose ownership[r] ≤ id < ownership[r + 1].

    Every rank of the group must call this, and then call `backward` on something that depends on the result.
    """
    size = dist.get_world_size(group)
    check_ownership(ownership, size)
    valid = expert_ids.shape == x.shape[:1] and bool(((expert_ids >= 0) & (expert_ids < ownership[-1])).all())
    ids, order = expert_ids.flatten().long().sort(stable=True)
    counts = torch.searchsorted(ids, ids.new_tensor(ownership)).diff() if valid else ids.new_full([size], _BAD_IDS)
    sent, received = counts.tolist(), _all_to_all(counts, [1] * size, [1] * size, group).tolist()
    # A rank that raised on its own would leave the others waiting.
    if _BAD_IDS in received:
        raise BadValueError(
            f"`expert_ids` on rank {received.index(_BAD_IDS)} must hold one id in [0, {ownership[-1]}) for each row"
        )
    rows = all_to_all(x.index_select(0, order), sent, received, group)
    results = experts(rows, _all_to_all(ids, sent, received, group))
    return all_to_all(results, received, sent, group).index_select(0, order.argsort())


def all_to_all(x: Tensor, sent: list[int], received: list[int], group: Group = None) -> Tensor:
    """If any rank tracks its rows, then all take part in the backward pass, even one that trains nothing."""
    enabled = torch.is_grad_enabled()
    votes = x.new_tensor([enabled and x.requires_grad, not enabled], dtype=torch.int32)
    with in_contact():
        dist.all_reduce(votes, group=group)
    tracked, disabled = votes.tolist()
    if tracked and disabled:
        raise BadValueError("some ranks need gradients, and others run under no_grad")
    return _AllToAll.apply(x, torch.empty(0, device=x.device, requires_grad=bool(tracked)), sent, received, group)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, anchor: Tensor, sent: list[int], received: list[int], group: Group) -> Tensor:
        ctx.way_back = received, sent, group
        return _all_to_all(x, sent, received, group)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return _all_to_all(dy, *ctx.way_back), None, None, None, None


def _all_to_all(x: Tensor, sent: list[int], received: list[int], group: Group) -> Tensor:
    y = x.new_empty(sum(received), *x.shape[1:])
    with in_contact():
        dist.all_to_all_single(y, x.contiguous(), received, sent, group)
    return y
