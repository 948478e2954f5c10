"""Gives one module another forward, and leaves its class alone."""

import inspect
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

from torch import nn


class _Forward(partial):
    """A partial can be copied, pickled and traced by Dynamo. Its first argument is the module."""

    @property
    def __signature__(self) -> inspect.Signature:
        """The original's, from which Trainer chooses a data set's columns, and torch.export names the inputs."""
        module = self.args[0]
        return inspect.signature(MethodType(type(module).forward, module))


def replace_forward(module: nn.Module, forward: Callable[..., Any], *first: Any) -> None:
    """`forward` takes the module, then `first`, and then the call's arguments."""
    module.forward = _Forward(forward, module, *first)


def runs(module: nn.Module, forward: Callable[..., Any]) -> bool:
    """Whether this function of ours stands in for the module's forward."""
    return getattr(vars(module).get("forward"), "func", None) is forward
