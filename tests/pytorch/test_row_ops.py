import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorlift import ops
from tensorlift.pytorch.ops import launch
from tests.pytorch.naive import check

TYPES = [torch.float32, torch.bfloat16]


def check_all(make, dtype):
    x = make().to(dtype)
    check(ops.swiglu, {"gate": x, "up": make().to(dtype)})
    check(ops.l2norm, {"x": x})
    check(ops.rms_norm, {"x": x, "weight": torch.randn(2 * x.shape[-1]).to(dtype)[::2]}, offset=1.0)
    # Its gradient starts from the rounded result, as PyTorch's does.
    check(ops.softmax, {"x": x}, slack=3)


@pytest.mark.parametrize("dtype", TYPES)
def test_odd_and_empty_sizes(on_target, dtype):
    for shape in [(7,), (3, 17), (2, 5, 131), (9, 4099), (0, 8), (3, 0), (2, 0, 5)]:
        check_all(lambda shape=shape: torch.randn(shape), dtype)


def test_float16():
    check_all(lambda: torch.randn(5, 37), torch.float16)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[..., 128:256],
        lambda x: x[..., ::3],
        lambda x: x.transpose(0, 1),
        lambda x: x.transpose(1, 2),
        lambda x: x[:, 1:4, 5:],
        lambda x: x[:1].expand(3, 5, 384),
    ],
)
def test_strided_inputs(view, dtype):
    check_all(lambda: view(torch.randn(2, 5, 384, dtype=dtype)), dtype)


@settings(max_examples=40)
@given(st.lists(st.integers(0, 9), max_size=3), st.integers(3, 150), st.data())
def test_any_shape_in_any_order(leading, cols, data):
    shape = *leading, cols
    order = data.draw(st.permutations(range(len(shape))))
    check_all(lambda: torch.empty_permuted(shape, order).normal_(), torch.float32)


@pytest.mark.parametrize("eps", [1e-5, 1e-6])
@pytest.mark.parametrize("size", [1, 1e-3, 1e-4, 0])
def test_eps_shows_on_small_rows(size, eps):
    x = torch.randn(3, 128) * size
    check(ops.l2norm, {"x": x}, eps=eps, heads=4)
    check(ops.rms_norm, {"x": x}, eps=eps)


@pytest.mark.parametrize("offset", [0.0, 1.0])
@pytest.mark.parametrize("weight", [0, 0.001])
def test_the_offset_is_added_in_float32(weight, offset):
    check(ops.rms_norm, {"x": torch.randn(3, 64), "weight": torch.full([64], weight).bfloat16()}, offset=offset)


def test_one_kernel_serves_any_eps_and_offset():
    tensors = {"x": torch.randn(3, 9), "weight": torch.randn(9)}
    check(ops.rms_norm, tensors)
    kernels = len(launch._kernels)
    check(ops.rms_norm, tensors, eps=0.25, offset=-3.0)
    assert len(launch._kernels) == kernels


def test_extreme_values_stay_finite():
    x = torch.tensor([[-1e4, -100, 0, 100, 1e4]] * 2)
    check(ops.swiglu, {"gate": x, "up": torch.randn(2, 5)})
    masked = torch.randn(3, 40).masked_fill(torch.rand(3, 40) < 0.5, -torch.inf)
    check(ops.softmax, {"x": masked + 1e3})


@pytest.mark.parametrize("wanted", [0, 1])
def test_one_gradient_alone(wanted):
    check(ops.swiglu, {"gate": torch.randn(3, 9), "up": torch.randn(3, 9)}, [("gate", "up")[wanted]])
    check(ops.rms_norm, {"x": torch.randn(3, 9), "weight": torch.randn(9)}, [("x", "weight")[wanted]])


def test_results_are_laid_out_like_pytorchs():
    x = torch.randn(2, 5, 3, 8).transpose(1, 2)
    assert ops.rms_norm(x).stride() == ops.swiglu(x, x).stride() == (x * 2).stride()
