"""The ops by which a trace tells the lowering what it assumed."""

from typing import Literal, NoReturn

import torch
from torch import Tensor

from tensorlift.frontend.locations import current_line
from tensorlift.specs import Refusal, RefusedError

# new == old unless the test holds; never true; two masks are equal; one true at most in a row; counts of these ids.
Kind = Literal["unchanged", "never", "same", "once", "tally"]


# The tag keeps a claim on constants from becoming a constant, which nothing would check.
@torch.library.custom_op("tensorlift::claim", mutates_args=(), tags=(torch.Tag.nondeterministic_seeded,))
def _claim(kind: str, operands: list[Tensor], reason: str, advice: str, line: str) -> Tensor:
    return torch.zeros(())


@_claim.register_fake
def _(kind: str, operands: list[Tensor], reason: str, advice: str, line: str) -> Tensor:
    return torch.empty(())


torch.fx.node.has_side_effect(torch.ops.tensorlift.claim.default)


@torch.library.custom_op("tensorlift::selecting", mutates_args=())
def selecting(mask: Tensor) -> Tensor:
    """Marks a mask that the code used to pick rows, so that no expert under it runs on all rows unnoticed."""
    return mask.clone()


selecting.register_fake(torch.empty_like)


def claim(kind: Kind, *operands: Tensor, reason: str, advice: str, line: str = "") -> None:
    """If it cannot be proven, the model is refused in these words."""
    _claim(kind, list(operands), reason, advice, line or current_line())


def refuse(reason: str, advice: str, line: str = "") -> NoReturn:
    raise RefusedError([Refusal(reason, line or current_line(), "ExpertLinearSpec", advice)])
