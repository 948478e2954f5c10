"""Each example of docs/own-model.md is refused at its line, with its section's advice, and loads once it is changed."""

import re

import pytest
import torch
from torch import nn

import tensorlift
from tensorlift import RefusedError
from tensorlift.frontend.advice import ADVICE, PAGE
from tensorlift.frontend.language_model import lift_language_model
from tests.support import assert_matches_eager, random_ids
from tests.test_guides import ROOT, blocks

TEXT = (ROOT / PAGE).read_text(encoding="utf-8")
DIFFS = {
    title.lower().replace(" ", "-"): diff.splitlines()
    for title, diff in re.findall(r"^### (.*?)\n.*?```diff\n(.*?)```", TEXT, re.MULTILINE | re.DOTALL)
}


def model_with(lines):
    (model,), names = blocks("own-model.md", "python"), {}
    exec(model, names)
    exec(compile("\n".join(line[1:] for line in lines), "model.py", "exec"), names)
    torch.manual_seed(0)
    return type("Changed", (names["Model"],), {"forward": names["forward"]})().eval()


def test_all_advice_has_its_section():
    assert {advice.section for advice in ADVICE} == DIFFS.keys()


@pytest.mark.parametrize("section", DIFFS)
def test_a_refusal_names_the_line_and_the_change(section):
    lines = [line for line in DIFFS[section] if line[0] != "+"]
    with pytest.raises(RefusedError) as raised:
        lift_language_model(model_with(lines), 64, has_weights=True)
    first = raised.value.refusals[0]
    assert first.location in [f"model.py:{number}" for number, line in enumerate(lines, 1) if line[0] == "-"], first
    assert f"({PAGE}#{section})" in str(first)


@pytest.mark.parametrize("section", DIFFS)
def test_the_change_works(section):
    module = model_with(line for line in DIFFS[section] if line[0] != "-")
    assert_matches_eager(tensorlift.load(module, threads=1, context=64), module, random_ids(20, 100))


def test_a_branch_inside_pytorch_is_refused_at_the_line_that_calls_it():
    body = ["x = self.embed(ids)", "x = x * ids[0, ::4].squeeze().dim()", "return self.head(x)"]
    with pytest.raises(RefusedError, match=r"model.py:3  the code branches on the number of tokens"):
        lift_language_model(model_with([" def forward(self, ids):", *(f"     {x}" for x in body)]), 64, False)


def test_a_model_without_code_of_its_own_is_refused_at_the_line_that_loads_it():
    with pytest.raises(RefusedError, match=r"test_advice.py:\d+ .*dropout is random"):
        tensorlift.load(nn.Sequential(nn.Embedding(5, 5), nn.Dropout()))
