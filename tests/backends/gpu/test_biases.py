"""Attention's biases, against the reference."""

import pytest

from tests.backends.cpu.test_biases import CASES, biased


@pytest.mark.parametrize(("tokens", "case"), [(40, CASES[0]), (3, CASES[1])])
def test_biases(target, tokens, case):
    assert "attention_float32" in biased(tokens, *case).check(target)
