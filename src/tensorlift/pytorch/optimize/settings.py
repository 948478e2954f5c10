"""What a replacement has built in, such as an eps or an activation, and whether that still holds."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import nn

from tensorlift.pytorch.optimize.forwards import has_hooks
from tensorlift.pytorch.optimize.stand_ins import PLAIN, attributes, is_projection


class Setting(NamedTuple):
    owner: nn.Module
    name: str
    value: object  # for a projection, which an adapter may wrap later, its number of outputs


def settings_of(module: nn.Module) -> Iterator[Setting]:
    for name, x in attributes(module).items():
        if name != "forward" and (isinstance(x, PLAIN) or callable(x)):
            yield Setting(module, name, x)
    for name, child in module.named_children():
        if is_projection(child):
            yield Setting(module, name, child.out_features)
        else:
            yield Setting(module, name, child)
            yield from settings_of(child)


def change_in(settings: Sequence[Setting]) -> str | None:
    for owner, name, value in settings:
        now = getattr(owner, name, None)
        if isinstance(value, nn.Module):
            if has_hooks(value) or now is not value:
                return f"`{name}` was replaced, or has hooks"
        elif (now.out_features if isinstance(now, nn.Module) and is_projection(now) else now) != value:
            return f"`{name}` has changed since optimize()"
    return None
