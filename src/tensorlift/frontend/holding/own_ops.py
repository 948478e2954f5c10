"""`tensorlift.ops.received_experts` sorts its rows by expert. It is traced as the batched products that it computes."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from tensorlift.frontend.locations import Op, current_line
from tensorlift.specs import Refusal, RefusedError


@contextmanager
def held(function: Op) -> Iterator[None]:
    # The ops are a later stage, which is not imported unless the model's own code has done so.
    ops = sys.modules.get("tensorlift.pytorch.ops.experts")
    with mock.patch.object(ops, "run_experts", partial(_batched, ops.run_experts)) if ops else nullcontext():
        yield


def _batched(original: Any, x: Tensor, ids: Tensor, cubes: dict[str, Tensor], start: int, *extras: object) -> object:
    if not is_fake(x) or cubes.keys() != {"gate", "up", "down"}:  # Another thread may be training.
        return original(x, ids, cubes, start, *extras)
    if start or any(extras):
        reason = "`received_experts` loads only with all of its experts, and without adapters or overrides."
        raise RefusedError([Refusal(reason, current_line(), "ExpertLinearSpec")])

    def project(name: str, rows: Tensor) -> Tensor:
        return torch.bmm(cubes[name][ids], rows.unsqueeze(-1)).squeeze(-1)

    return project("down", torch.nn.functional.silu(project("gate", x)) * project("up", x))
