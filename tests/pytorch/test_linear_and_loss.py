import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorlift import TensorliftError
from tensorlift.pytorch.ops.linear import linear
from tensorlift.pytorch.ops.loss import cross_entropy
from tests.pytorch.naive import check

every_type = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])


def operands(rows, inputs, outputs, dtype=torch.float32):
    shapes = {"x": (rows, inputs), "weight": (outputs, inputs), "bias": (outputs,)}
    return {name: torch.randn(shape).to(dtype) for name, shape in shapes.items()}


@every_type
def test_linear_at_odd_and_empty_sizes(on_target, dtype):
    for sizes in [(1, 1, 1), (5, 31, 3), (7, 33, 65), (531, 515, 259), (0, 4, 4), (4, 0, 4), (4, 4, 0)]:
        check(linear, operands(*sizes, dtype))


def test_our_kernels_and_pytorchs_take_turns_on_the_same_threads(on_target, threads):
    """With AMX, each side loads its own configuration of the tiles, and ours releases them."""
    threads(2)
    x, weight, bias = operands(70, 130, 300, torch.bfloat16).values()
    exact = torch.nn.functional.linear(x.double(), weight.double(), bias.double())
    for _ in range(2):
        for multiply in linear, torch.nn.functional.linear:
            torch.testing.assert_close(multiply(x, weight, bias).double(), exact, rtol=2**-7, atol=1e-3)


@settings(max_examples=25)
@given(st.integers(1, 600), st.integers(1, 600), st.integers(1, 600))
def test_linear_at_any_size(rows, inputs, outputs):
    check(linear, operands(rows, inputs, outputs, torch.bfloat16))


@pytest.mark.parametrize("view", [lambda x: x[:30, 5:45], lambda x: x.T[:30, :40], lambda x: x[:60:2, ::2]])
def test_linear_on_strided_inputs(view):
    x, weight = (view(torch.randn(80, 80)) for _ in range(2))
    check(linear, {"x": x.unflatten(0, (5, 6)), "weight": weight, "bias": torch.randn(60)[::2]})


@pytest.mark.parametrize("wanted", ["x", "weight", "bias"])
def test_one_gradient_of_linear(wanted):
    check(linear, operands(9, 8, 7), [wanted])


def test_linear_has_a_second_derivative():
    x, weight, bias = (x.requires_grad_() for x in operands(9, 8, 7).values())
    found = []
    for multiply in linear, torch.nn.functional.linear:
        first = torch.autograd.grad(multiply(x, weight, bias).sin().sum(), [x, weight], create_graph=True)
        found.append(torch.autograd.grad(sum(gradient.square().sum() for gradient in first), [x, weight, bias]))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-3)


@every_type
def test_cross_entropy(on_target, dtype):
    for rows, classes in [(3, 2), (5, 67), (9, 5003), (0, 4)]:
        labels = torch.randint(classes, [rows]).masked_fill(torch.arange(rows) == 1, -100)
        check(cross_entropy, {"logits": (100 + 3 * torch.randn(rows, classes + 2)).to(dtype)[:, 2:]}, labels=labels)


@pytest.mark.parametrize("label", [-1, 4])
def test_a_label_outside_the_classes_is_refused(label):
    with pytest.raises(TensorliftError, match=f"`labels` holds {label}"):
        cross_entropy(torch.zeros(2, 4), torch.tensor([0, label]))


def test_opcheck():
    x, weight, bias = (x.requires_grad_() for x in operands(5, 8, 7).values())
    torch.library.opcheck(torch.ops.tensorlift.linear, (x, weight, bias))
    torch.library.opcheck(torch.ops.tensorlift.cross_entropy, (x, torch.tensor([0, 7, -100, 3, 3]), -100))
