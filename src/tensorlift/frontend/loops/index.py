"""A loop's index. It has no value that Python could read, which proves that every turn runs the same code."""

import inspect
import operator
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

import torch
from torch import Tensor

from tensorlift.frontend.locations import is_library, source_line
from tensorlift.specs import Refusal, RefusedError


def user_frame() -> FrameType:
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return next(frame for frame in frames if not is_library(frame.f_code.co_filename))


def refuse(reason: str) -> NoReturn:
    frame = user_frame()
    raise RefusedError([Refusal(reason, source_line(frame.f_code.co_filename, frame.f_lineno), "ScanSpec")])


def _operator(op: Callable[..., Any], swapped: bool = False) -> Callable[..., Any]:
    def apply(self: "Index", other: object) -> object:
        if not isinstance(other, Index | int | float | torch.SymInt):
            return NotImplemented
        return _simplified(Index(op, other, self) if swapped else Index(op, self, other))

    return apply


class Index:
    """The present token's position, or with an `op`, a number that is computed from it."""

    def __init__(self, op: Callable[..., Any] | None = None, *operands: Any) -> None:
        self._op, self._operands = op, operands
        self.is_past = False  # Its turn is over, so it is no longer the present token's position.

    __add__, __sub__, __mul__ = map(_operator, (operator.add, operator.sub, operator.mul))
    __radd__, __rsub__, __rmul__ = (_operator(op, True) for op in (operator.add, operator.sub, operator.mul))
    __truediv__, __floordiv__, __mod__ = map(_operator, (operator.truediv, operator.floordiv, operator.mod))
    __rtruediv__, __pow__ = _operator(operator.truediv, True), _operator(operator.pow)
    __lt__, __le__, __gt__, __ge__ = map(_operator, (operator.lt, operator.le, operator.gt, operator.ge))
    __eq__, __ne__, __rpow__ = _operator(operator.eq), _operator(operator.ne), _operator(operator.pow, True)

    def __neg__(self) -> "Index":
        return Index(operator.neg, self)

    def _has_no_value(self, *_: object) -> NoReturn:
        refuse(
            "Python reads the loop's index here, so the turns could differ. Choose with torch.where on tensors, "
            "and give the state a value before the loop in place of a first turn of its own."
        )

    __bool__ = __index__ = __int__ = __float__ = __hash__ = __format__ = __str__ = _has_no_value

    @classmethod
    def __torch_function__(cls, *_: object, **__: object) -> NoReturn:
        """It lets PyTorch take an index for a tensor, and is reached only when the loop is over."""
        refuse("this reads a loop's index after the loop, when it depends on the total number of tokens.")

    def __repr__(self) -> str:
        return f"{self._op.__name__}{self._operands}" if self._op else "t"

    @property
    def shift(self) -> int | None:
        """The n for which it is the position plus n, if there is one."""
        match self._op, self._operands:
            case None, _:
                self._check_present()
                return 0
            case (operator.add, (Index() as x, int(n)) | (int(n), Index() as x)) if x.shift is not None:
                return x.shift + n
            case (operator.sub, (Index() as x, int(n))) if x.shift is not None:
                return x.shift - n
            case (operator.mul, (Index() as x, int(1)) | (int(1), Index() as x)):
                return x.shift
        return None

    def at(self, positions: Tensor) -> Tensor:
        """Its value for each token, in Python's own precision."""
        if self._op is None:
            self._check_present()
            return positions
        operands = [x.at(positions) if isinstance(x, Index) else x for x in self._operands]
        if self._op in (operator.mod, operator.floordiv) and "pow(" in repr(self):
            refuse("a power of the loop's index outgrows what divides exactly. Keep the remainder in a tensor.")
        is_real = self._op in (operator.truediv, operator.pow) or any(isinstance(x, float) for x in operands)
        # Python counts with truth values, where PyTorch would take their "or".
        least = torch.double if is_real else torch.long
        return self._op(*(x.to(torch.promote_types(x.dtype, least)) if isinstance(x, Tensor) else x for x in operands))

    def _check_present(self) -> None:
        if self.is_past:
            refuse("this reads the index of an earlier turn, or of an earlier loop. Keep that number in a tensor.")


def _simplified(index: Index) -> Index | int:
    match index._op, index._operands:
        case operator.sub, (Index(shift=int(first)), Index(shift=int(second))):
            return first - second
    return index
