"""Finds out what a function computes, by running it on real tensors beside each proposed recurrence."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from tensorlift.frontend.holding.recurrences.calls import Call, Layout, Unsuitable, Watch
from tensorlift.frontend.holding.recurrences.forms import Draw, Form
from tensorlift.frontend.holding.recurrences.results import Result
from tensorlift.frontend.holding.recurrences.roles import Proposal, Sizes, proposals
from tensorlift.frontend.loops.markers import Step

LONGEST_PROBE = 2100
# The functions compute in float32.
TOLERANCE = 1e-4


class _Probe(NamedTuple):
    tokens: int = 139  # These pass two of the usual chunks, and end inside a third.
    size: float = 1.0
    rate: float = 0.1
    step: float = 1.0
    flips_signs: bool = False


_PROBES = {
    "ordinary": _Probe(),
    "tiny": _Probe(size=1e-4, rate=1e-4, step=1e-6),
    "vanishing": _Probe(tokens=6, size=1e-9),
    "zero": _Probe(tokens=6, size=0.0, rate=0.0),
    "negative": _Probe(tokens=6, flips_signs=True),
    "large": _Probe(size=50.0, rate=3.0, step=100.0),
    "two large": _Probe(tokens=2, size=50.0),
    "steeply decaying": _Probe(rate=16.0),
    "long": _Probe(tokens=LONGEST_PROBE, rate=1e-3),
}


class Reading(NamedTuple):
    proposal: Proposal
    form: Form


class Trial:
    """Starts with one run on a few tokens, whose values suit any role. It must be used `eagerly`.

    That run has the call's own shapes. The later ones have fewer heads, if the function allows it.
    """

    def __init__(self, call: Call) -> None:
        self.call, self._seen = call, Watch()
        taken = {size for layout in call.layouts for size in layout.others}
        self._tokens = next(tokens for tokens in count(5, 2) if tokens not in taken)
        random = torch.Generator().manual_seed(0)
        self._operands = [0.2 + 0.7 * _uniform(x.shape(self._tokens), random).float() for x in call.layouts]
        self._example = call.repeat(self._operands, self._tokens, self._seen)
        leaves = tree_leaves(self._example)
        places = [n for n, x in enumerate(leaves) if isinstance(x, Tensor) and x.shape.count(self._tokens) == 1]
        if len(places) != 1 or not all(isinstance(x, Tensor | None) for x in leaves):
            raise Unsuitable
        (self._place,) = places  # of the output, among the leaves of the result
        self._output = leaves[self._place]
        self._layout = Layout.of(self._output.shape, self._output.shape.index(self._tokens), call.layouts[0].batch)

    def result(self) -> Result:
        """The structure and the types that the traced call's result would have."""
        operands = [x.to(traced.dtype) for x, traced in zip(self._operands, self.call.operands, strict=True)]
        is_float32 = all(x.dtype == torch.float32 for x in operands)
        example = self._example if is_float32 else self.call.repeat(operands, self._tokens)
        return Result(example, self._tokens, self._place, self._layout)

    def readings(self) -> Iterator[Reading]:
        """Those that explain the first run."""
        for proposal in proposals(self.call):
            sizes = proposal.sizes
            if math.prod(self._layout.row) != sizes.heads * sizes.value_width:
                continue
            expected = self._layout.to_standard(self._output.double(), sizes.row("HV"))
            operands = proposal.standard(self.call.layouts, [x.double() for x in self._operands])
            # One head is enough to rule out most.
            head = {role: operands[role].narrow(1 + shape.startswith("T"), 0, 1) for role, shape in proposal.cast}
            for form in proposal.kind.variants(operands, self._seen, sizes.key_width):
                scale = self._fitted_scale(form(_loop, head), expected[:, :, :1], sizes)
                if scale and agree((form := replace(form, scale=scale))(_loop, operands), expected):
                    yield Reading(proposal, form)

    def _fitted_scale(self, actual: Tensor, expected: Tensor, sizes: Sizes) -> float | None:
        scale = float((actual * expected).sum() / actual.square().sum())
        if not (math.isfinite(scale) and agree(scale * actual, expected)):
            return None
        numbers = [number for number in self._seen.numbers if number]
        exact = [1.0, sizes.key_width**-0.5, *numbers, *(1 / number for number in numbers)]
        return float(next((number for number in exact if math.isclose(number, scale, rel_tol=1e-5)), scale))

    def disagreement(self, reading: Reading) -> str | None:
        """The first kind of inputs on which the function computes something else."""
        reading = self._shrunk(reading)
        for kind, probe in _PROBES.items():
            operands = self._sample(reading, probe)
            try:
                expected = self._run(reading, operands, Watch() if probe == _Probe() else None)
            except Unsuitable:
                return kind
            # Where the function overflows, or takes the logarithm of a negative decay, there is nothing to compare.
            compared = expected.isfinite() | (probe == _Probe())
            if not agree(reading.form(_loop, operands)[compared], expected[compared]):
                return kind
        return None

    def loops_over_tokens(self, reading: Reading) -> bool:
        """Whether each token adds the same number of ops. In chunks, most add none."""
        reading, many = self._shrunk(reading), _Probe().tokens

        def ops(tokens: int) -> int:
            self._run(reading, self._sample(reading, _Probe(tokens)), watch := Watch())
            return watch.ops

        for_five = ops(5)
        each = ops(6) - for_five
        return each > 0 and ops(many) == for_five + each * (many - 5)

    def _shrunk(self, reading: Reading) -> Reading:
        small = reading._replace(proposal=reading.proposal._replace(sizes=reading.proposal.sizes.with_few_heads()))
        if small != reading:
            with suppress(Unsuitable):
                self._run(small, self._sample(small, _Probe(self._tokens)))
                return small
        return reading

    def _sample(self, reading: Reading, probe: _Probe) -> dict[str, Tensor]:
        random, operands = torch.Generator().manual_seed(0), {}
        for role, shape in reading.proposal.cast:
            leading = (self._layout.batch, probe.tokens) if shape.startswith("T") else (1,)
            sizes = *leading, *reading.proposal.sizes.row(shape)
            normal = torch.randn(sizes, generator=random, dtype=torch.float32, device="cpu").double()
            x = reading.form.sample(role, Draw(normal, _uniform(sizes, random), probe.size, probe.rate, probe.step))
            if probe.flips_signs:
                x = x * (_uniform((*sizes[:-1], 1), random) - 0.5).sign()
            operands[role] = x.float().double()
        return operands

    def _run(self, reading: Reading, operands: dict[str, Tensor], watch: Watch | None = None) -> Tensor:
        (_, sizes, cast), shape = reading.proposal, operands["v"].shape
        parts = zip(cast, self.call.layouts, strict=True)
        given = [layout.resized(sizes.row(row)).from_standard(operands[role].float()) for (role, row), layout in parts]
        try:
            output = tree_leaves(self.call.repeat(given, shape[1], watch))[self._place]
            return self._layout.to_standard(output.double(), shape[2:]).view(shape)
        except (AttributeError, IndexError, RuntimeError) as error:  # It returns something else than at first.
            raise Unsuitable from error


def agree(actual: Tensor, expected: Tensor) -> bool:
    return bool((actual - expected).norm() <= TOLERANCE * expected.norm())


def _uniform(shape: Sequence[int], random: torch.Generator) -> Tensor:
    return torch.rand(shape, generator=random, dtype=torch.float32, device="cpu").double()


@torch.inference_mode()
def _loop(step: Step, states: Sequence[Tensor], xs: Sequence[Tensor]) -> Tensor:
    outputs = []
    for rows in zip(*(x.unbind(1) for x in xs), strict=True):
        states, output = step(list(states), list(rows))
        outputs.append(output)
    return torch.stack(outputs, 1)
