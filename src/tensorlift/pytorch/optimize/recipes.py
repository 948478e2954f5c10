"""Turns the `Recipe` of `Step`s in an older pickle of an optimized model into a rewrite, as it is loaded."""

from collections.abc import Sequence
from typing import Any

from tensorlift.pytorch.op_calls import OpCall
from tensorlift.pytorch.optimize.rewrites import Rewrite, forward  # noqa: F401  (Such a pickle names it here.)

_OPTIONS = {"rms_norm": ("eps", "offset"), "l2norm": ("eps",), "slice": ("start", "length")}


class Step:
    def __new__(cls, op: str, member: str | None, values: Sequence[float], places: Sequence[int], location: str) -> Any:
        """`places` count the module's inputs, and then the earlier steps' results."""
        names = ("gate", "up") if op == "swiglu" else ("x",)
        operands = {name: f"%{place}" for name, place in zip(names, places, strict=True)}
        if op == "projection":
            return OpCall(op, operands, dict(member=member))
        options = dict(zip(_OPTIONS.get(op, ()), values, strict=True))
        return OpCall(op, dict(operands, weight=member) if member else operands, options)


class Recipe:
    def __new__(cls, steps: Sequence[OpCall], count: int, width: int | None, ranks: tuple[int, ...], types: Any) -> Any:
        inputs = tuple(f"%{place}" for place in range(count))
        calls = {f"%{place}": call for place, call in enumerate(steps, count)}
        weights = tuple(call.operands["weight"] for call in steps if "weight" in call.operands)
        return Rewrite(calls, inputs, weights, findings=(), width=width, ranks=ranks, result_types=types)
