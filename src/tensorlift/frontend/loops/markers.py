"""The ops that stand for a loop over tokens in a trace. One turn lies between them, and `scans.py` reads it."""

from collections.abc import Callable, Sequence
from itertools import count

import torch
from torch import Tensor

_LIBRARY = torch.library.Library("tensorlift", "FRAGMENT")
_numbers = count()


def _define(schema: str, shaped: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """They exist only in traces, and so have no kernels. What calls itself random is never taken for a constant."""
    name = _LIBRARY.define(schema, tags=(torch.Tag.nondeterministic_seeded,))
    torch.library.register_fake(f"tensorlift::{name}", shaped, lib=_LIBRARY)
    return getattr(torch.ops.tensorlift, name).default


at_token = _define(
    "at_token(Tensor x, int axis, int loop) -> Tensor",
    lambda x, axis, loop: x.new_empty((*x.shape[:axis], *x.shape[axis + 1 :])),
)
carried = _define(
    "carried(Tensor initial, int loop, int number) -> Tensor",
    lambda initial, loop, number: initial.new_empty(initial.shape),
)
# [tokens, ...]: each token's y. `positions` has one element for each token.
over_tokens = _define(
    "over_tokens(Tensor y, Tensor[] states, Tensor[] following, Tensor positions, int loop) -> Tensor",
    lambda y, states, following, positions, loop: y.new_empty((*positions.shape, *y.shape)),
)

Step = Callable[[list[Tensor], list[Tensor]], tuple[Sequence[Tensor], Tensor]]


def new_loop() -> int:
    return next(_numbers)


def scan(step: Step, initial: Sequence[Tensor], xs: Sequence[Tensor], axis: int = 1) -> Tensor:
    """`step(states, rows)` gives a token's next states and its output. The tokens lie along `axis`, in xs and in y."""
    loop = new_loop()
    states = [carried(x, loop, number) for number, x in enumerate(initial)]
    following, y = step([x.clone() for x in states], [at_token(x, axis, loop) for x in xs])
    following = [x.expand_as(state) for state, x in zip(states, following, strict=True)]
    return over_tokens(y, states, following, torch.arange(xs[0].shape[axis]), loop).movedim(0, axis)
