import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorlift import TensorliftError
from tensorlift.pytorch.ops import launch
from tensorlift.pytorch.ops.attention import attention
from tests.pytorch import naive
from tests.pytorch.naive import assert_near, check

# In 16 bits, the weights are rounded for their product too, as PyTorch's are.
SLACK = 2
# Each head size is a kernel of its own, so most tests share this one.
SIZE = 19


def operands(queries=70, keys=100, dtype=torch.float32, size=SIZE, batch=2, heads=4, key_heads=2):
    """In the memory order that a model gives them."""
    shapes = {"query": (queries, heads), "key": (keys, key_heads), "value": (keys, key_heads)}
    return {name: torch.randn(batch, *shape, size).to(dtype).transpose(1, 2) for name, shape in shapes.items()}


def outcome(function, tensors, **options):
    leaves = [x.detach().requires_grad_() for x in tensors.values()]
    y = function(*leaves, **options)
    return y.detach(), *torch.autograd.grad(
        y, leaves, torch.arange(y.numel()).view(y.shape).sin().bfloat16().to(y.dtype)
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_odd_and_empty_sizes(on_target, dtype):
    for queries, keys in [(3, 3), (64, 96), (65, 97), (200, 200), (130, 7), (0, 5), (5, 0)]:
        check(attention, operands(queries, keys, dtype), slack=SLACK, is_causal=True)
    check(attention, operands(dtype=dtype, batch=0), is_causal=True)


@pytest.mark.parametrize("size", [1, 64, 130])
def test_other_head_sizes(size):
    check(attention, operands(dtype=torch.bfloat16, size=size), slack=SLACK)


@settings(max_examples=25)
@given(st.integers(1, 300), st.integers(2, 300), st.integers(1, 3), st.integers(1, 300), st.integers(0, 200))
def test_any_lengths_window_and_padding(queries, keys, group, window, pads):
    distance = torch.arange(queries)[:, None] + (keys - queries) - torch.arange(keys)
    mask = (distance >= 0) & (distance <= window) & (torch.arange(keys) >= torch.tensor([pads, 0]).view(2, 1, 1, 1))
    check(attention, operands(queries, keys, heads=2 * group), mask=mask)


@pytest.mark.parametrize("shape", [(100,), (70, 100), (70, 1), (2, 1, 1, 100), (1, 4, 70, 100), (2, 4, 70, 100)])
def test_masks_broadcast(shape):
    check(attention, operands(), mask=torch.rand(shape) < 0.7)
    check(attention, operands(), mask=torch.randn(shape).masked_fill(torch.rand(shape) < 0.3, -torch.inf), scale=-0.3)


def test_a_query_that_sees_nothing_gives_zeros():
    y, dquery, *others = outcome(attention, operands(), mask=torch.arange(70)[:, None] >= 66)
    assert not y[:, :, :66].any() and not dquery[:, :, :66].any()
    assert all(x.isfinite().all() and x.any() for x in (y, dquery, *others))


def test_the_lowest_float_hides_a_key_unless_it_hides_them_all():
    mask = torch.full((70, 100), torch.finfo(torch.float32).min).triu(-5)
    y, *_ = check(attention, tensors := operands(), mask=mask)
    assert_near(y[:, ::2, 0], tensors["value"].mean(2), 1e-5)


def test_scores_far_from_zero_and_far_apart():
    tensors = operands(70, 300)
    for x in tensors["query"], tensors["key"]:
        x.copy_(x.mul(4).round() + 8)  # Integers, whose products are exact.
    check(attention, tensors, scale=1.0, slack=SLACK)


def test_a_nan_is_not_lost():
    tensors, mask = operands(), torch.zeros(70, 100)
    tensors["query"][1, 3, 5, 0] = mask[68, 99] = torch.nan
    assert torch.equal(attention(**tensors, mask=mask).isnan(), naive.attention(**tensors, mask=mask).isnan())


def test_bfloat16_is_as_near_float64_as_pytorchs():
    tensors, options = operands(200, 200, torch.bfloat16, 64), {"is_causal": False}
    exact = outcome(naive.attention, {name: x.double() for name, x in tensors.items()}, **options)
    theirs = outcome(F.scaled_dot_product_attention, tensors, enable_gqa=True, **options)
    for ours, their, wanted in zip(outcome(attention, tensors, **options), theirs, exact, strict=True):
        assert (ours - wanted).norm() < 1.1 * (their - wanted).norm()


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[..., 3:22],
        lambda x: x[..., ::2],
        lambda x: x.mT[..., :19],
        lambda x: x[:1, ..., :19].expand(2, -1, -1, -1),
    ],
)
def test_strided_inputs(view):
    tensors = {name: view(torch.randn(2, 2, 38, 38)) for name in ("query", "key", "value")}
    check(attention, tensors, mask=torch.randn(38, 38).T)


def test_the_result_has_pytorchs_memory_order():
    for tensors in operands(), {name: x.contiguous() for name, x in operands().items()}:
        assert attention(**tensors).stride() == F.scaled_dot_product_attention(**tensors, enable_gqa=True).stride()


@pytest.mark.parametrize(("wanted", "launches", "kept"), [("query", 3, 5), ("key", 3, 5), ("value", 2, 3)])
def test_one_gradient_costs_only_what_it_needs(wanted, launches, kept, monkeypatch):
    calls, saved, call = [], [], launch.LoadedKernel.__call__
    monkeypatch.setattr(launch.LoadedKernel, "__call__", lambda *x: (calls.append(x), call(*x)))
    check(attention, operands(), [wanted])
    assert len(calls) == launches
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda x: x):
        attention(**{name: x.requires_grad_(name == wanted) for name, x in operands().items()})
    assert len(saved) == kept


def test_any_threads_give_the_same_bits_and_any_length_the_same_kernels(threads):
    outcome(attention, operands(5, 5), is_causal=True)
    tensors, kernels, results = operands(500, 500), len(launch._kernels), []
    for count in (1, 2, 5):
        threads(count)
        results.append(outcome(attention, tensors, is_causal=True))
    assert all(torch.equal(x, y) for other in results[1:] for x, y in zip(other, results[0], strict=True))
    assert len(launch._kernels) == kernels


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("query", torch.zeros(4, 70, SIZE)),
        ("query", torch.zeros(2, 4, 70, 1025)),
        ("query", torch.zeros(2, 4, 70, SIZE).double()),
        ("key", torch.zeros(2, 3, 100, SIZE)),
        ("key", torch.zeros(2, 0, 100, SIZE)),
        ("key", torch.zeros(2, 2, 100, SIZE).half()),
        ("value", torch.zeros(2, 2, 99, SIZE)),
        ("value", torch.zeros(2, 2, 100, SIZE, device="meta")),
        ("mask", torch.zeros(100, 70)),
        ("mask", torch.zeros(70, 100).long()),
        ("mask", torch.zeros(70, 100, requires_grad=True)),
        ("scale", float("nan")),
    ],
)
def test_a_wrong_argument_is_named(name, value):
    with pytest.raises(TensorliftError, match=f"^`{name}`"):
        attention(**operands() | {name: value})


def test_opcheck_and_double_backward():
    leaves = [x.requires_grad_() for x in operands(5, 7).values()]
    torch.library.opcheck(torch.ops.tensorlift.attention, (*leaves, torch.rand(5, 7) < 0.7, False, None))
    given = [x.detach() for x in leaves]
    y, moments = torch.ops.tensorlift.attention(*given, None, True, None)
    torch.library.opcheck(
        torch.ops.tensorlift.attention_backward, (y, y, moments, *given, None, True, None, [True, False, True])
    )
    (gradient,) = torch.autograd.grad(attention(*leaves).square().sum(), leaves[0], create_graph=True)
    with pytest.raises(TensorliftError, match="attention has no double backward"):
        gradient.sum().backward()
