"""einx turns sizes into plain numbers, which would fix the token count. Its elementwise ops are traced as PyTorch's.

They are how x-transformers and others compute the distances between tokens.
"""

import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import torch
from torch import Tensor

from tensorlift.frontend.locations import Op

_ARITHMETIC = ("add", "subtract", "multiply", "divide", "maximum", "minimum")
_LOGIC = ("less", "less_equal", "greater", "greater_equal", "not_equal", "logical_and", "logical_or")
# By einx's names, with the number of their operands.
_OPS: dict[str, tuple[Op, int]] = {name: (getattr(torch, name), 2) for name in _ARITHMETIC + _LOGIC}
_OPS |= {"equal": (torch.eq, 2), "where": (torch.where, 3)}
_AXIS = re.compile(r"[A-Za-z_]\w*|1|\.\.\.")


@contextmanager
def broadcasting() -> Iterator[None]:
    with ExitStack() as undo:
        if einx := sys.modules.get("einx"):
            for name in _OPS.keys() & vars(einx).keys():
                undo.enter_context(mock.patch.object(einx, name, partial(_call, *_OPS[name], getattr(einx, name))))
        yield


def _call(op: Op, count: int, original: Op, description: str, /, *operands: object, **options: object) -> object:
    """Any pattern that does more than reorder and broadcast is left to einx."""
    sources, arrow, result = description.partition("->")
    terms = [term.split() for term in sources.split(",")]
    if arrow and not options and len(terms) == len(operands) == count and isinstance(operands[0], Tensor):
        pairs = list(zip(operands, terms, strict=True))
        spare = next((x.dim() - len(term) + 1 for x, term in pairs if "..." in term and isinstance(x, Tensor)), 0)
        aligned = [_aligned(x, term, result.split(), spare) for x, term in pairs]
        if all(x is not None for x in aligned):
            return op(*aligned)
    return original(description, *operands, **options)


def _aligned(x: object, term: list[str], result: list[str], spare: int) -> object:
    """With the result's axes, where an ellipsis stands for `spare` of them."""
    if not all(map(_AXIS.fullmatch, term + result)):
        return None
    own, wanted = (
        [axis for name in names for axis in (range(spare) if name == "..." else [name])] for names in (term, result)
    )
    if not isinstance(x, Tensor):
        return x if isinstance(x, int | float) and not own else None
    named = [axis for axis in own if axis != "1"]
    if len(own) != x.dim() or any(own.count(axis) != 1 or wanted.count(axis) != 1 for axis in named):
        return None
    x = x.view([size for axis, size in zip(own, x.shape, strict=True) if axis != "1"])
    x = x.permute([named.index(axis) for axis in wanted if axis in named])
    return x[tuple(slice(None) if axis in named else None for axis in wanted)]
