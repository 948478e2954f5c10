"""einx is no dependency, so a module that only notes its calls stands in for it."""

import sys
from types import SimpleNamespace

import pytest
import torch

from tensorlift.frontend.holding.einx import broadcasting
from tests.support import randn

X, Y = randn(2, 3), randn(2, 4, seed=1)


@pytest.fixture
def einx(monkeypatch):
    monkeypatch.setitem(sys.modules, "einx", module := SimpleNamespace(subtract=lambda *_, **__: "left to einx"))
    with broadcasting():
        yield module


@pytest.mark.parametrize(
    ("description", "operands", "expected"),
    [
        ("j, i -> 1 i j", (X[0], Y[0]), (X[0] - Y[0, :, None])[None]),
        ("... j, ... i -> ... i j", (X, Y), X[:, None] - Y[:, :, None]),
        ("b j, 1 i -> i j b", (X, Y[:1]), X.T - Y[0, :, None, None]),
        ("b j, -> j b", (X, 2), X.T - 2),
    ],
)
def test_axes_are_reordered_and_broadcast(einx, description, operands, expected):
    assert torch.equal(einx.subtract(description, *operands), expected)


@pytest.mark.parametrize("description", ["b j, b i -> (b i) j", "b j, b i", "b j, b i -> b j", "j j, b i -> b i j"])
def test_any_other_pattern_is_left_alone(einx, description):
    assert einx.subtract(description, X, Y) == "left to einx"
