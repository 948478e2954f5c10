import pytest
import torch

from tensorlift import TensorliftError
from tensorlift.pytorch.ops.routing import combine_rows, spread_rows
from tests.pytorch.naive import check


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("tokens", "choices", "cols"), [(0, 2, 5), (3, 1, 1), (7, 3, 37), (130, 8, 65)])
def test_against_float64(on_target, dtype, tokens, choices, cols):
    places = torch.randperm(tokens * choices).view(choices, tokens).T
    tensors = {
        "rows": torch.randn(tokens * choices, cols + 3).to(dtype)[:, 3:],
        "weights": torch.rand(choices, tokens).T,
    }
    for wanted in (["rows"], ["weights"], ["rows", "weights"]):
        check(combine_rows, tensors, wanted, places=places)
    check(spread_rows, {"x": torch.randn(cols, tokens).to(dtype).T}, places=places)


def test_opcheck():
    places, rows, weights = torch.randperm(6).view(3, 2), torch.randn(6, 5), torch.rand(3, 2)
    torch.library.opcheck(torch.ops.tensorlift.combine_rows, (rows.requires_grad_(), places, weights.requires_grad_()))
    torch.library.opcheck(torch.ops.tensorlift.spread_rows, (weights, places))


@pytest.mark.parametrize("places", [[[0, 1], [2, 4]], [[0, 1], [2, -1]], [[0, 1], [1, 3]]])
def test_each_row_must_have_one_place(places):
    with pytest.raises(TensorliftError, match="`places` must name each of the 4 rows once"):
        combine_rows(torch.zeros(4, 3), torch.tensor(places), None)
    with pytest.raises(TensorliftError, match="`places` must name each of the 4 rows once"):
        spread_rows(torch.zeros(2, 3), torch.tensor(places))
