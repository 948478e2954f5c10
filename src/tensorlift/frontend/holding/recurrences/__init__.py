"""Code that takes its tokens in chunks is traced as the recurrence that it computes.

A function that computes a known recurrence is held whole. Its operands' shapes propose their roles, and probes of it
on real tensors confirm them, so no name matters. Any other loop over blocks is traced with one token to a block.
"""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple, NoReturn

import torch
from torch._subclasses.fake_tensor import is_fake

from tensorlift.frontend.holding.recurrences import blocks
from tensorlift.frontend.holding.recurrences.calls import Call, Unsuitable, eagerly, varies
from tensorlift.frontend.holding.recurrences.forms import GatedDelta
from tensorlift.frontend.holding.recurrences.interception import Handler, intercepting
from tensorlift.frontend.holding.recurrences.probes import LONGEST_PROBE, Reading, Trial
from tensorlift.frontend.holding.recurrences.reach import Reach, fingerprint
from tensorlift.frontend.holding.recurrences.results import Result
from tensorlift.frontend.holding.recurrences.roles import proposals
from tensorlift.frontend.locations import Op, source_line
from tensorlift.frontend.loops import markers
from tensorlift.specs import Refusal, RefusedError

# For a query, a key and a value.
_FEWEST_PARAMETERS = 3
# A larger number is no count of tokens.
_MOST_TOKENS = 1 << 24
_UNKNOWN = "this takes its tokens in chunks, and is none of the recurrences that are known in that form."


@contextmanager
def held(function: Op) -> Iterator[None]:
    holder = _Holder()

    def handler_for(callee: FunctionType) -> Handler | None:
        code = callee.__code__
        block_sizes = blocks.block_sizes(code)
        has_room = code.co_argcount + code.co_kwonlyargcount >= _FEWEST_PARAMETERS
        return partial(holder.call, block_sizes) if has_room or block_sizes else None

    with intercepting(function, handler_for):
        yield


class _Match(NamedTuple):
    reading: Reading
    result: Result


class _Miss(NamedTuple):
    """Why a function is not held, in case it cannot be traced as it stands either."""

    reason: str
    is_near: bool = False


class _Holder:
    def __init__(self) -> None:
        # Beside each verdict is what its key has the addresses of.
        self._verdicts: dict[Hashable, tuple[_Match | _Miss | None, object]] = {}
        self._confirmed: set[tuple[Hashable, Reading]] = set()

    def call(self, block_sizes: list[blocks.Path], function: FunctionType, args: Any, kwargs: Any) -> object:
        call = Call.of(function, args, kwargs)
        if not (call and any(map(is_fake, call.operands))):
            return function(*args, **kwargs)
        verdict = self._verdict(call) if not _names_weights(function, call) and any(proposals(call)) else None
        if isinstance(verdict, _Match):
            _limit_to_the_probes(function, call)
            proposal, form = verdict.reading
            return verdict.result.around(form(markers.scan, proposal.standard(call.layouts, call.operands)))
        if not call.is_of_any_length:
            return function(*args, **kwargs)
        if path := _free_block_size(call, block_sizes):
            _limit_to_the_probes(function, call)
            with blocks.blocks_of_one(call, path) as single:
                return function(*single.args, **single.kwargs)
        with _explaining(verdict, function, call.tokens) if verdict and varies(call.tokens) else nullcontext():
            return function(*args, **kwargs)

    def _verdict(self, call: Call) -> _Match | _Miss | None:
        reached = Reach().extend(call.function, *call.options)
        # Layers share the long probes if their code and settings are equal. Each object gets a short one of its own.
        setup = fingerprint(reached), tuple(call.kwargs), tuple(call.layouts)
        key = setup, *(id(x) for x in call.options if hasattr(x, "__dict__")), *(x.dtype for x in call.operands)
        if key not in self._verdicts:
            verdict = None
            with eagerly(), suppress(Unsuitable):
                verdict = self._judge(Trial(call), setup)
            self._verdicts[key] = verdict, reached
        return self._verdicts[key][0]

    def _judge(self, trial: Trial, setup: Hashable) -> _Match | _Miss | None:
        misses = []
        for reading in trial.readings():
            if (setup, reading) not in self._confirmed:
                # Recovering a loop proves that its turns are alike, which no probe can.
                if not isinstance(reading.form, GatedDelta) and trial.loops_over_tokens(reading):
                    return None
                if inputs := trial.disagreement(reading):
                    reason = f"not {reading.form.TITLE}: it differs from one on {inputs} inputs."
                    misses.append(_Miss(reason, is_near=True))
                    continue
                self._confirmed.add((setup, reading))
            return _Match(reading, trial.result())
        # Without a gate it may as well be attention in blocks, which runs for as long as it needs only one.
        has_gate = len(trial.call.layouts) > _FEWEST_PARAMETERS
        return next(iter(misses), _Miss(_UNKNOWN) if has_gate else None)


def _names_weights(function: FunctionType, call: Call) -> bool:
    """A probe would find that out too, but most calls are a layer's `forward`, and this is quicker."""
    modules = [x for x in call.options if isinstance(x, torch.nn.Module)]
    names = function.__code__.co_names
    return any(name.partition(".")[0] in names for module in modules for name, _ in module.named_parameters())


def _limit_to_the_probes(function: FunctionType, call: Call) -> None:
    """Code that can read a number past the longest probe may compare a position with it, and change from there on."""
    numbers = [x for x in Reach().extend(function, *call.options) if isinstance(x, int | float)]
    # Comparing a symbolic count adds a guard, which is where the context ends.
    if any(LONGEST_PROBE - 1 <= x <= _MOST_TOKENS for x in numbers) and call.tokens > LONGEST_PROBE:
        _refuse(function, f"this recurrence is checked on {LONGEST_PROBE:,} tokens only.")


def _free_block_size(call: Call, candidates: list[blocks.Path]) -> blocks.Path | None:
    for path in candidates:
        with eagerly():
            if blocks.is_free_block_size(call, path):
                return path
    return None


@contextmanager
def _explaining(miss: _Miss, function: FunctionType, tokens: Any) -> Iterator[None]:
    """A function that counts its chunks is lost to the trace, and the miss is the cause that its author can act on."""
    guards = tokens.node.shape_env.guards
    before = len(guards)
    yield
    divides_tokens = any(sign in str(guard.expr) for guard in guards[before:] for sign in ("Mod", "//"))
    if divides_tokens or (miss.is_near and not varies(tokens)):
        _refuse(function, miss.reason)


def _refuse(function: FunctionType, reason: str) -> NoReturn:
    location = source_line(function.__code__.co_filename, function.__code__.co_firstlineno)
    raise RefusedError([Refusal(f"{reason} Write it as a plain loop over the tokens.", location)])
