"""The ops' results and gradients against float64 autograd. Most of the cases are the CPU's."""

import math
from contextlib import nullcontext

import pytest
import torch

from tensorlift import TensorliftError, ops
from tensorlift.pytorch.ops import launch
from tensorlift.pytorch.ops.linear import linear
from tensorlift.pytorch.ops.loss import cross_entropy
from tensorlift.pytorch.ops.routing import combine_rows, spread_rows
from tests.pytorch import test_conv_op as conv
from tests.pytorch import test_delta_op as delta
from tests.pytorch import test_experts_op as experts
from tests.pytorch import test_preview_op as preview
from tests.pytorch import test_row_ops as rows
from tests.pytorch.naive import TOLERANCE, check

TYPES = [torch.float32, torch.bfloat16]


@pytest.fixture(autouse=True)
def on_gpu(monkeypatch):
    """Fresh tensors hold NaN, and no CPU kernel can be had."""
    monkeypatch.setattr(launch, "target", None)
    is_real = torch.cuda.is_available()
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True, warn_only=True)
    with torch.device("cuda" if is_real else "cpu"), nullcontext() if is_real else ops.interpreted():
        yield
    torch.use_deterministic_algorithms(False)


test_extreme_values_stay_finite = rows.test_extreme_values_stay_finite
test_one_gradient_of_a_row_op = rows.test_one_gradient_alone
test_strided_convolutions = conv.test_strided_inputs
test_one_gradient_of_a_convolution = conv.test_one_gradient_alone
test_packed_convolutions = conv.test_packed_sequences_do_not_reach_each_other
test_empty_delta_rules = delta.test_empty_inputs
test_a_scale_and_no_normalisation_or_states = delta.test_a_scale_and_no_normalisation_or_states
test_a_decay_of_zero_starts_afresh = delta.test_a_decay_of_zero_starts_afresh
test_no_experts_and_no_rows = experts.test_no_experts_and_no_rows


@pytest.mark.parametrize("dtype", TYPES)
def test_row_ops(dtype):
    for shape in [(7,), (2, 5, 131), (2, 2051), (0, 8), (3, 0)]:
        rows.check_all(lambda shape=shape: torch.randn(shape), dtype)
    rows.check_all(lambda: torch.randn(2, 5, 384)[..., 128:256], dtype)


@pytest.mark.parametrize(("channels_last", "dtype"), [(False, torch.float32), (True, torch.bfloat16)])
def test_causal_conv(channels_last, dtype):
    for sizes in [(1, 2, 1), (2, 67, 35), (0, 4, 4), (2, 4, 0)]:
        check(ops.causal_conv, conv.operands(*sizes, dtype=dtype, channels_last=channels_last), activation="silu")


def test_gated_delta():
    check(ops.gated_delta, delta.operands(1, 70, 1, 2, 19, 40), **delta.USUAL)


def test_gated_delta_in_bfloat16(monkeypatch):
    """Its products round their factors, so the float32 state and gradients are as near as bfloat16 ones."""
    monkeypatch.setitem(TOLERANCE, torch.float32, TOLERANCE[torch.bfloat16])
    check(ops.gated_delta, delta.operands(2, 70, 1, 1, 128, 32, torch.bfloat16), **delta.USUAL)


@pytest.mark.parametrize("wanted", [*delta.PER_TOKEN, "initial_state"])
def test_one_gradient_of_a_delta_rule(wanted):
    check(ops.gated_delta, delta.operands(1, 35, 1, 1, 5, 3), [wanted], **delta.USUAL)


def test_packed_delta_rules():
    bounds = torch.tensor([0, 3, 3, 40], dtype=torch.int32)
    check(ops.gated_delta, delta.operands(1, 40, 1, 1, sequences=3), cu_seqlens=bounds, **delta.USUAL)


@pytest.mark.parametrize("decay", [1e-12, 1.0])
def test_equal_keys_and_extreme_decays(decay):
    tensors = delta.operands(1, 64, 1, 1)
    tensors["k"] = tensors["k"][:, :1] + 0.05 * tensors["k"]
    tensors["g"].fill_(math.log(decay))
    check(ops.gated_delta, tensors, **delta.USUAL)


def test_a_key_past_the_limit_is_refused():
    with pytest.raises(TensorliftError, match="at most 256"):
        ops.gated_delta(**delta.operands(1, 1, key_size=257))


def test_gdn_preview():
    check(preview.gdn_preview, preview.arguments(1, 9, 1, 2))


@pytest.mark.parametrize("selection", experts.SELECTIONS, ids=experts.label)
def test_each_selection_of_the_experts_gradients(selection):
    experts.test_the_explicit_passes_compute_and_keep_only_what_is_selected(selection, torch.float32)


def test_experts_in_several_tiles():
    tensors, ids = experts.operands(150, 2, 140, 5, torch.bfloat16)
    check(ops.received_experts, tensors, slack=experts.SLACK, expert_ids=ids, expert_start=experts.START)


def test_factors_and_overrides():
    tracked = "a", "b", "matrices", "x", "cube"
    experts.test_factors_and_overrides_equal_a_folded_cube(("gate", "down"), tracked, torch.float32)


@pytest.mark.parametrize("dtype", TYPES)
def test_routing_and_the_loss(dtype):
    places = torch.randperm(21).view(3, 7).T
    check(combine_rows, {"rows": torch.randn(21, 37).to(dtype), "weights": torch.rand(7, 3)}, places=places)
    check(spread_rows, {"x": torch.randn(7, 37).to(dtype)}, places=places)
    check(cross_entropy, {"logits": (100 + 3 * torch.randn(3, 2101)).to(dtype)}, labels=torch.tensor([5, -100, 2100]))


def test_an_op_without_a_gpu_kernel_is_refused():
    with pytest.raises(TensorliftError, match="matmul has no GPU kernel"):
        linear(torch.ones(3, 4), torch.ones(5, 4))
