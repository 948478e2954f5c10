"""A slice of the mutation campaign, and faults that it must catch."""

from itertools import islice

import pytest

from benchmarks.mutants import campaign
from benchmarks.mutants.campaign import CRASHED, GENERIC, IDIOM, INVALID, REFUSED, WRONG
from benchmarks.mutants.programs import IDIOMS, mutant
from tensorlift import Epsilon
from tensorlift.frontend.probe import Prober
from tensorlift.frontend.rule import Match
from tensorlift.plan import rows


def cases(idiom, count, doubtful=False):
    """The idiom's first valid mutants. Those that would slow down the others of a bundle are passed over."""
    candidates = (x for x in map(mutant, range(1000)) if x.idiom == idiom and not campaign.is_decomposed(x))
    valid = filter(None, map(campaign.eager_case, candidates))
    return list(islice((case for case in valid if case.doubtful == doubtful), count))


def outcomes(bundle):
    return {verdict.outcome for verdict in campaign.check(bundle)}


def test_a_seeded_slice_has_no_miscompile():
    verdicts = campaign.check([case for idiom in IDIOMS for case in cases(idiom, 2)])
    assert not [verdict for verdict in verdicts if verdict.outcome not in (IDIOM, GENERIC)]
    assert {verdict.outcome for verdict in verdicts} == {IDIOM, GENERIC}


def test_a_refusal_does_not_count_against_the_rest_of_its_bundle():
    refused, compiled = campaign.check(cases("CausalConv", 1, doubtful=True) + cases("SwiGlu", 1))
    assert refused.outcome == REFUSED and refused.detail.startswith(f"{refused.mutant.file}:1")
    assert compiled.outcome in (IDIOM, GENERIC)


def test_a_source_is_run_once_and_only_if_pytorch_runs_it():
    invalid = next(x for x in map(mutant, range(160)) if not campaign.eager_case(x))
    assert list(campaign.run([invalid.number] * 2)) == [campaign.Verdict(invalid, INVALID)]


@pytest.fixture(scope="module")
def norms():
    return cases("RmsNorm", 3)


def test_a_rule_that_loses_eps_is_caught_once_no_probe_backs_it_up(norms, monkeypatch):
    monkeypatch.setattr(Match, "epsilon", lambda match, variable: Epsilon(0))
    assert outcomes(norms) == {GENERIC}
    monkeypatch.setattr(Prober, "disagreement", lambda prober, spec, match: None)
    assert WRONG in outcomes(norms)


@pytest.mark.parametrize(("change", "outcome"), [(lambda eps: 1.01 * eps, WRONG), (lambda eps: None, CRASHED)])
def test_a_broken_kernel_is_caught(norms, monkeypatch, change, outcome):
    rms_norm = rows.rms_norm
    monkeypatch.setattr(rows, "rms_norm", lambda x, eps: rms_norm(x, change(eps)))
    assert outcome in outcomes(norms)
