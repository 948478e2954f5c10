"""Gives one module another forward, and leaves its class alone."""

import inspect
from collections.abc import Callable
from functools import partial
from types import MethodType

from torch import nn


class _Forward(partial):
    """A partial can be copied, pickled and traced by Dynamo. Its first argument is the module."""

    @property
    def __signature__(self) -> inspect.Signature:
        """The original's, from which Trainer chooses a data set's columns, and torch.export names the inputs."""
        module = self.args[0]
        return inspect.signature(MethodType(type(module).forward, module))


def replace_forward(module: nn.Module, forward: Callable[..., object], *first: object) -> None:
    """`forward` takes the module, then `first`, and then the call's arguments."""
    module.forward = _Forward(forward, module, *first)


def runs(module: nn.Module, forward: Callable[..., object]) -> bool:
    """Whether this function of ours stands in for the module's forward."""
    return getattr(vars(module).get("forward"), "func", None) is forward


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_pre_hooks or module._forward_hooks or module._backward_pre_hooks or module._backward_hooks
    )
