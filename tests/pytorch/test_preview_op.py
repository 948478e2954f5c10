import json
from pathlib import Path

import pytest
import torch

from tensorlift import GdnPreviewWeights, TensorliftError, ops
from tests.pytorch import naive

CASES = json.loads(Path(__file__).with_name("gdn_preview.json").read_text())
WEIGHTS = ("conv_right", "logit_scale", "history_bias", "history_c")


def gdn_preview(**given):
    return ops.gdn_preview(weights=GdnPreviewWeights(*map(given.pop, WEIGHTS)), **given)


def arguments(batch=2, tokens=9, key_heads=2, heads=6, key_size=21, value_size=10, taps=4):
    channels = 2 * key_heads * key_size + heads * value_size
    shapes = {
        "qkv": (batch, tokens, channels),
        "conv_weight": (channels, taps),
        "conv_state": (batch, channels, taps - 1),
        "state": (batch, heads, key_size, value_size),
        "conv_right": (channels * (taps - 1),),
    } | dict.fromkeys(WEIGHTS[1:], (heads,))
    return {name: torch.randn(shape) for name, shape in shapes.items()} | {"g": -torch.rand(batch, tokens, heads)}


@pytest.mark.parametrize("function", [gdn_preview, naive.gdn_preview])
@pytest.mark.parametrize("case", CASES, ids=[case["name"] for case in CASES])
def test_the_vectors_in_both_history_modes(case, function):
    given = {name: torch.tensor(x) for name, x in case.items() if name != "name"}
    expected = {True: given.pop("out_decayed"), False: given.pop("out_undecayed")}
    for decay_history, y in expected.items():
        actual = function(**given | {"valid": given["valid"].bool()}, decay_history=decay_history)
        torch.testing.assert_close(actual, y, rtol=0, atol=1e-5)


@pytest.mark.parametrize("sizes", [{}, {"tokens": 1, "taps": 2}, {"batch": 1, "tokens": 32, "heads": 2}])
def test_results_and_gradients(sizes):
    naive.check(gdn_preview, arguments(**sizes))


def test_padding_rows_reach_nothing():
    given, valid = arguments(batch=3), torch.arange(9) < torch.tensor([[9], [4], [0]])
    y, *_ = naive.check(gdn_preview, given, [x for x in given if x != "g"], valid=valid, decay_history=False)
    given["qkv"][~valid] = given["g"][~valid] = torch.nan
    assert torch.equal(gdn_preview(**given, valid=valid, decay_history=False), y)
    assert gdn_preview(**given, valid=valid).isfinite().all() and not y[~valid].any()


def test_it_compiles_whole():
    given = arguments()
    compiled = torch.compile(gdn_preview, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(**given), gdn_preview(**given))


@pytest.mark.parametrize("name", [*WEIGHTS, "g", "conv_state"])
def test_a_wrong_size_is_refused_by_name(name):
    given = arguments()
    with pytest.raises(TensorliftError, match=f"`{name}`"):
        gdn_preview(**given | {name: given[name][..., 1:]})


def test_weights_check_themselves_and_copy_nothing():
    vectors = [torch.ones(size) for size in (48, 2, 2, 2)]
    assert GdnPreviewWeights(*vectors).conv_right is vectors[0]
    with pytest.raises(TensorliftError, match="`history_bias` must have 2 elements, not 3"):
        GdnPreviewWeights(*vectors[:2], torch.ones(3), vectors[3])
    with pytest.raises(TensorliftError, match="`conv_right` must be flat"):
        GdnPreviewWeights(torch.ones(16, 1, 3), *vectors[1:])
