import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorlift import ops
from tests.pytorch.naive import assert_near, check

USUAL = {"use_qk_l2norm_in_kernel": True, "output_final_state": True}
PER_TOKEN = ["q", "k", "v", "g", "beta"]


def operands(batch, tokens, key_heads=2, heads=2, key_size=19, value_size=22, dtype=torch.float32, sequences=None):
    q, k = torch.randn(2, batch, tokens, key_heads, key_size).to(dtype)
    return {
        "q": q,
        "k": k,
        "v": torch.randn(batch, tokens, heads, value_size).to(dtype),
        "g": -0.3 * torch.rand(batch, tokens, heads),
        "beta": (2 * torch.rand(batch, tokens, heads)).to(dtype),
        "initial_state": torch.randn(sequences or batch, heads, key_size, value_size),
    }


def test_odd_sizes(on_target):
    for batch, tokens in [(1, 1), (2, 5), (1, 32), (1, 33), (2, 97)]:
        check(ops.gated_delta, operands(batch, tokens), **USUAL)


@settings(max_examples=15)
@given(st.integers(1, 3), st.integers(1, 100), st.integers(1, 3), st.integers(1, 3))
def test_any_size_with_shared_key_heads(batch, tokens, key_heads, group):
    check(ops.gated_delta, operands(batch, tokens, key_heads, key_heads * group), **USUAL)


def test_bfloat16_at_a_models_head_size():
    check(ops.gated_delta, operands(1, 70, key_size=128, value_size=128, dtype=torch.bfloat16), **USUAL)


@pytest.mark.parametrize("sizes", [(0, 5), (2, 0)])
def test_empty_inputs(sizes):
    check(ops.gated_delta, operands(*sizes), **USUAL)


def test_a_scale_and_no_normalisation_or_states():
    tensors = operands(2, 45, key_size=5, value_size=3)
    del tensors["initial_state"]
    check(ops.gated_delta, tensors | {"k": 0.3 * tensors["k"]}, scale=0.3)
    assert ops.gated_delta(**tensors)[1] is None


def test_strided_inputs():
    tensors = operands(2, 80)
    tensors = {name: x[:, ::2] if name in PER_TOKEN else x.mT.contiguous().mT for name, x in tensors.items()}
    tensors["q"], tensors["k"] = torch.randn(2, 40, 2, 57)[..., 19:38], torch.randn(2, 19, 2, 40).transpose(1, 3)
    check(ops.gated_delta, tensors, **USUAL)


@pytest.mark.parametrize("wanted", [*PER_TOKEN, "initial_state"])
def test_one_gradient_alone(wanted):
    check(ops.gated_delta, operands(1, 70, key_size=5, value_size=3), [wanted], **USUAL)


@pytest.mark.parametrize("decay", [1e-12, 1e-3, 1.0])
def test_extreme_decays(decay):
    tensors = operands(1, 64)
    tensors["g"].fill_(math.log(decay))
    check(ops.gated_delta, tensors, **USUAL)


def test_a_decay_of_zero_starts_afresh():
    tensors = operands(1, 50)
    tensors["g"][:, [7, 32]] = -math.inf
    check(ops.gated_delta, tensors, **USUAL)


@pytest.mark.parametrize("pieces", [(63, 2, 65), (129, 1)])
def test_a_continuation_keeps_the_state(pieces):
    tensors = operands(1, 130)
    whole, final = ops.gated_delta(**tensors, **USUAL)
    state, outputs = tensors["initial_state"], []
    for piece in zip(*(tensors[name].split(pieces, 1) for name in PER_TOKEN), strict=True):
        output, state = ops.gated_delta(*piece, initial_state=state, **USUAL)
        outputs.append(output)
    assert_near(torch.cat(outputs, 1), whole, 1e-5)
    assert_near(state, final, 1e-5)


def test_packed_sequences_do_not_reach_each_other():
    tensors, bounds = operands(1, 73, sequences=3), torch.tensor([0, 3, 3, 73], dtype=torch.int32)
    y, final, *_ = check(ops.gated_delta, tensors, cu_seqlens=bounds, **USUAL)
    tensors["v"][:, :3] = math.nan
    changed = ops.gated_delta(**tensors, cu_seqlens=bounds, **USUAL)
    assert torch.equal(changed[0][:, 3:], y[:, 3:])
    assert torch.equal(changed[1][1:], final[1:])


def test_a_loss_on_the_final_state_alone():
    tensors = {name: x.requires_grad_() for name, x in operands(1, 40).items()}
    ops.gated_delta(**tensors, **USUAL)[1].sum().backward()
    assert not tensors["q"].grad.any()
    assert tensors["v"].grad.all()
