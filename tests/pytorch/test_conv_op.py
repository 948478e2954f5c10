import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorlift import ops
from tests.pytorch.naive import check


def operands(batch, channels, tokens, taps=4, dtype=torch.float32, channels_last=False):
    x = torch.randn(batch, tokens, channels).mT if channels_last else torch.randn(batch, channels, tokens)
    return {"x": x.to(dtype), "weight": torch.randn(channels, taps).to(dtype), "bias": torch.randn(channels).to(dtype)}


@pytest.mark.parametrize(("channels_last", "dtype"), [(False, torch.float32), (True, torch.bfloat16)])
def test_odd_and_empty_sizes(on_target, channels_last, dtype):
    for sizes in [(1, 2, 1), (2, 5, 3), (2, 259, 131), (0, 4, 4), (2, 0, 4), (2, 4, 0)]:
        check(ops.causal_conv, operands(*sizes, dtype=dtype, channels_last=channels_last), activation="silu")


@settings(max_examples=25)
@given(st.integers(1, 3), st.integers(1, 600), st.integers(1, 200), st.booleans())
def test_any_size(batch, channels, tokens, channels_last):
    check(ops.causal_conv, operands(batch, channels, tokens, channels_last=channels_last), activation="silu")


@pytest.mark.parametrize("taps", [1, 19])
def test_other_taps_without_bias_or_activation(taps):
    tensors = operands(2, 9, 70, taps)
    del tensors["bias"]
    check(ops.causal_conv, tensors)


@pytest.mark.parametrize("view", [lambda x: x[:, 3:12, 2:42], lambda x: x[:, :18:2, ::2], lambda x: x.mT[:, :9, :40]])
def test_strided_inputs(view):
    tensors = {"x": view(torch.randn(2, 80, 80)), "weight": torch.randn(4, 9).T, "bias": torch.randn(18)[::2]}
    check(ops.causal_conv, tensors, activation="silu")


@pytest.mark.parametrize("wanted", ["x", "weight", "bias"])
def test_one_gradient_alone(wanted):
    check(ops.causal_conv, operands(2, 9, 70), [wanted])


def test_packed_sequences_do_not_reach_each_other():
    seq_idx, tensors = torch.tensor([[0] * 3 + [1] * 62 + [2] + [3] * 7]), operands(1, 9, 73, channels_last=True)
    y, *_ = check(ops.causal_conv, tensors, activation="silu", seq_idx=seq_idx)
    tensors["x"][..., :3] = torch.nan
    assert torch.equal(ops.causal_conv(**tensors, activation="silu", seq_idx=seq_idx)[..., 3:], y[..., 3:])
