"""Compiles mutants with `tensorlift.load`, and judges their results by eager PyTorch's."""

import logging
import re
import traceback
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch

import tensorlift
from benchmarks.mutants.programs import SCALES, Bundle, Mutant, mutant
from tensorlift.reference.contract import FLOAT32_LIMIT
from tensorlift.specs import ConcatSpec, Program

IDIOM, GENERIC, REFUSED, WRONG, CRASHED, INVALID = "idiom", "generic", "refused", "WRONG", "CRASHED", "invalid"
# Past a page of keys and every window. The chunks must give the same bits as one pass.
IDS = np.random.default_rng(0).integers(len(SCALES), size=140)
CHUNK_ENDS = (1, 2, 5, 127, 128, 129)
CONTEXT = 256
# How many times PyTorch's own float32 error a row may be off, where that is more than the contract allows.
ROUNDING_MARGIN = 8
# Values this large, such as a mask's -1e9, are judged apart, or they would excuse any error in the rest of their row.
HUGE = 1e8
BUNDLE_SIZE = 50
# A bundle's final concatenation keeps some fusions from happening, so every so many mutants go alone.
ALONE_EVERY = 41


class Verdict(NamedTuple):
    mutant: Mutant
    outcome: str
    detail: str = ""


class Case(NamedTuple):
    """`allowed` is each value's greatest error, and is infinite where PyTorch gives nothing to agree with."""

    mutant: Mutant
    expected: np.ndarray
    allowed: np.ndarray
    doubtful: bool


@torch.no_grad()
def eager_case(candidate: Mutant) -> Case | None:
    """None if the mutant does not run, or is NaN, infinite or mostly rounding on over half of the tokens."""
    ids = torch.from_numpy(IDS)[None]
    try:
        module = Bundle([candidate])
        start, single = module(ids[:, :7]), module(ids)
        double = module.double()(ids)
    except (RuntimeError, IndexError, TypeError, ValueError):
        return None
    if single.shape[:2] != ids.shape or start.shape != (1, 7, single.shape[2]) or not single.numel():
        return None
    is_huge = double[0].abs() >= HUGE
    size, rounding = (_largest_alike(x[0].abs(), is_huge) for x in (double, single - double))
    judged = double[0].isfinite().all(-1, keepdim=True) & (ROUNDING_MARGIN * rounding <= 1e-2 * size)
    if judged.any(-1).sum() < len(IDS) / 2:
        return None
    # Kernels flush what is nearly subnormal.
    allowed = torch.maximum(FLOAT32_LIMIT * size, ROUNDING_MARGIN * rounding).clamp(min=1e-36)
    mixes_tokens = not torch.allclose(start, single[:, :7], 1e-3, 1e-5, equal_nan=True)
    return Case(
        candidate, double[0].numpy(), allowed.where(judged, torch.inf).numpy(), candidate.doubtful or mixes_tokens
    )


def _largest_alike(x: torch.Tensor, is_huge: torch.Tensor) -> torch.Tensor:
    """For each value, the largest in its row among those on its side of HUGE."""
    return torch.where(is_huge, *(x.where(side, 0).amax(-1, keepdim=True) for side in (is_huge, ~is_huge)))


def run(numbers: Iterable[int], seen: set[str] | None = None) -> Iterator[Verdict]:
    """Skips each mutant whose source is among those `seen`, and adds the others to them."""
    cases, seen = [], set() if seen is None else seen
    for candidate in map(mutant, numbers):
        if candidate.source not in seen:
            seen.add(candidate.source)
            if case := eager_case(candidate):
                cases.append(case)
            else:
                yield Verdict(candidate, INVALID)
    for _, group in groupby(sorted(cases, key=lambda case: (_kind(case), case.mutant.operands)), _kind):
        alike = list(group)
        for start in range(0, len(alike), BUNDLE_SIZE):
            yield from check(alike[start : start + BUNDLE_SIZE])


def _kind(case: Case) -> tuple[object, ...]:
    """One refusal costs the rest of its bundle another trace, and so does one op that must be decomposed."""
    x = case.mutant
    # A trace ends at the first loop that is refused.
    is_alone = x.number % ALONE_EVERY == 0 or (case.doubtful and "for " in x.body)
    return x.idiom, case.doubtful, is_decomposed(x), x.number if is_alone else -1


def is_decomposed(x: Mutant) -> bool:
    return bool(re.search(r"_\(|roll", x.body))


def check(cases: Sequence[Case]) -> list[Verdict]:
    """Compiles the mutants as one module."""
    mutants = [case.mutant for case in cases]
    logging.getLogger(__name__).info("compiling %s", _numbers(mutants))
    try:
        with torch.no_grad():
            model = tensorlift.load(Bundle(mutants), threads=1, context=CONTEXT)
        whole, sequence = model.sequence().commit(IDS, all_logits=True), model.sequence()
        chunked = np.vstack([sequence.commit(ids, all_logits=True) for ids in np.split(IDS, CHUNK_ENDS)])
    except tensorlift.RefusedError as error:
        reasons = {refusal.location.partition(":")[0]: str(refusal) for refusal in error.refusals}
        if len(cases) == 1:
            return [Verdict(mutants[0], REFUSED, str(error.refusals[0]))]
        named = [Verdict(x, REFUSED, reasons[x.file]) for x in mutants if x.file in reasons]
        rest = [case for case in cases if case.mutant.file not in reasons]
        return named + (check(rest) if rest else []) if named else _apart(cases)
    except Exception:
        crash = [Verdict(x, CRASHED, _among(mutants) + traceback.format_exc()) for x in mutants]
        apart = _apart(cases) if len(cases) > 1 else []
        return apart if any(verdict.outcome == CRASHED for verdict in apart) else crash

    verdicts, ends = [], np.cumsum([case.expected.shape[1] for case in cases])[:-1]
    results = np.split(whole, ends, 1), np.split(chunked, ends, 1), _titles(model.program, len(cases))
    for case, actual, in_chunks, titles in zip(cases, *results, strict=True):
        if fault := _difference(case, actual, in_chunks):
            verdicts.append(Verdict(case.mutant, WRONG, _among(mutants) + fault))
        else:
            verdicts.append(Verdict(case.mutant, IDIOM if case.mutant.idiom in titles else GENERIC))
    return verdicts


def _apart(cases: Sequence[Case]) -> list[Verdict]:
    return [verdict for case in cases for verdict in check([case])]


def _numbers(mutants: Sequence[Mutant]) -> str:
    return " ".join(str(x.number) for x in mutants)


def _among(mutants: Sequence[Mutant]) -> str:
    return f"in the bundle {_numbers(mutants)}\n" if len(mutants) > 1 else ""


def _difference(case: Case, actual: np.ndarray, in_chunks: np.ndarray) -> str | None:
    with np.errstate(invalid="ignore"):
        errors = np.abs(actual - case.expected)
    for token, column in np.argwhere(np.isfinite(case.allowed) & ~(errors <= case.allowed)):
        error, allowed = errors[token, column], case.allowed[token, column]
        return f"token {token}, of scale {SCALES[IDS[token]]:g}, is off by {error:.3g}; {allowed:.3g} is allowed"
    return None if np.array_equal(actual, in_chunks, equal_nan=True) else "chunks give other bits than one pass"


def _titles(program: Program, count: int) -> list[set[str]]:
    """The titles of the specs that each mutant's result depends on."""
    titles = {}
    for spec in program.specs:
        titles[spec.outputs[0]] = {spec.title}.union(*(titles.get(x, ()) for x in spec.inputs))
    last = program.specs[-1]
    parts = last.parts if count > 1 and isinstance(last, ConcatSpec) else program.outputs
    return [titles[part] for part in parts]
