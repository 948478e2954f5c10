"""The LoRA op against float64. Its sizes and targets are covered between guard pages."""

from itertools import combinations

import pytest
import torch

from tensorlift import TensorliftError
from tensorlift.pytorch.ops.low_rank import low_rank
from tests.pytorch.naive import check


def operands(leading=(2, 13), inputs=37, rank=6, outputs=53, dtype=torch.float32):
    return {
        "base": torch.randn(*leading, outputs, dtype=dtype),
        "x": torch.randn(*leading, inputs, dtype=dtype),
        "a": torch.randn(rank, inputs),
        "b": torch.randn(outputs, rank),
    }


@pytest.mark.parametrize("count", range(5))
def test_each_choice_of_gradients(count):
    for wanted in combinations(["base", "x", "a", "b"], count):
        check(low_rank, operands(), wanted, scale=-1.5)


@pytest.mark.parametrize("sizes", [{"leading": ()}, {"leading": (3, 0)}, {"inputs": 0}, {"rank": 0}, {"outputs": 0}])
def test_a_single_row_and_empty_axes(sizes):
    check(low_rank, operands(**sizes))


def test_strided_operands_of_several_types():
    tensors = operands((26,)) | {"x": torch.randn(26, 37).bfloat16()}
    check(low_rank, {name: x.T.contiguous().T for name, x in tensors.items()})
    check(low_rank, {name: x.repeat(1, 2)[:, : x.shape[1]] for name, x in tensors.items()})


def test_the_threads_change_no_bit(threads):
    results = []
    for count in (1, 2, 5):
        threads(count)
        torch.manual_seed(0)
        results.append(check(low_rank, operands((301,))))
    assert all(torch.equal(x, y) for other in results[1:] for x, y in zip(results[0], other, strict=True))


@pytest.mark.parametrize(("wanted", "saved"), [("x", []), ("a", [(2, 13, 37)]), ("b", [(26, 6)])])
def test_only_the_needed_activations_are_saved(wanted, saved):
    tensors, kept = operands(dtype=torch.bfloat16), []
    tensors[wanted].requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda x: x):
        low_rank(**tensors)
    activations = [x for x in kept if x is not tensors["a"] and x is not tensors["b"]]
    assert [x.shape for x in activations] == saved
    assert wanted != "a" or activations[0] is tensors["x"]


def test_a_second_derivative_is_refused():
    tensors = operands()
    x, b = tensors["x"].requires_grad_(), tensors["b"].requires_grad_()
    (db,) = torch.autograd.grad(low_rank(**tensors).sum(), b, create_graph=True)
    with pytest.raises(TensorliftError, match="low_rank has no double backward"):
        torch.autograd.grad(db.square().sum() + x.sum(), x)


def test_a_wrong_argument_is_named():
    tensors = operands()
    for name, x in tensors.items():
        wrong = [x.double(), x.tolist(), x.sum()] + ([] if name == "base" else [x[None], x.to("meta")])
        for value in wrong:
            with pytest.raises(TensorliftError, match=f"^`{name}`"):
                low_rank(**tensors | {name: value})
