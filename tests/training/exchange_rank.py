"""One of three ranks. It exits with an error if an exchange differs from the same work in one process."""

from functools import partial

import pytest
import torch
import torch.distributed as dist

from tensorlift import TensorliftError, ops
from tensorlift.training.exchange import through_owners
from tensorlift.training.ranks import joined
from tests.pytorch import naive

EXPERTS, HIDDEN, INNER = 8, 9, 7


def compare(group, ownership, counts, highest=EXPERTS, tracked=(0, 1, 2), training=(0, 1, 2)):
    """Two layers. Rank r has counts[r] rows. `tracked` ranks want their gradient, and `training` ones the cubes'."""
    torch.manual_seed(0)
    rank, shapes = dist.get_rank(group), ((INNER, HIDDEN), (INNER, HIDDEN), (HIDDEN, INNER))
    x, dy = torch.randn(2, sum(counts), HIDDEN)
    cubes, layers = [torch.randn(EXPERTS, *shape) / 2 for shape in shapes], torch.randint(highest, (2, sum(counts)))
    mine, owned = slice(sum(counts[:rank]), sum(counts[: rank + 1])), slice(*ownership[rank : rank + 2])

    wide = [tensor.double().requires_grad_() for tensor in (x, *cubes)]
    own = [x[mine].requires_grad_(rank in tracked), *(cube[owned].requires_grad_(rank in training) for cube in cubes)]
    experts = partial(ops.received_experts, gate=own[1], up=own[2], down=own[3], expert_start=owned.start)
    expected, y = wide[0], own[0]
    for ids in layers:
        expected = naive.received_experts(expected, ids, *wide[1:])
        y = through_owners(y, ids[mine], ownership, experts, group)
    expected.backward(dy.double())
    y.backward(dy[mine])
    naive.assert_near(y, expected[mine], 1e-5)
    for leaf, whole, part in zip(own, wide, (mine, owned, owned, owned), strict=True):
        assert (leaf.grad is not None) == leaf.requires_grad
        if leaf.requires_grad:
            naive.assert_near(leaf.grad, whole.grad[part], 1e-5)


with joined(timeout=60, threads=1) as ranks:
    one, two = dist.new_group([0]), dist.new_group([0, 1])
    if ranks.rank < 1:
        compare(one, [0, 8], [11])
    if ranks.rank < 2:
        compare(two, [0, 4, 8], [11, 30])
        compare(two, [0, 4, 8], [11, 0], highest=4)
    uneven = partial(compare, None, [0, 3, 3, 8])
    uneven([5, 17, 40])
    uneven([5, 0, 40], highest=3)
    uneven([0, 0, 0])
    uneven([5, 17, 40], tracked=[1], training=[])
    uneven([5, 17, 40], tracked=[], training=[2])

    rows, ids = torch.zeros(2, HIDDEN, requires_grad=True), torch.tensor([0, 8 if ranks.rank == 1 else 7])
    with pytest.raises(TensorliftError, match="`expert_ids` on rank 1"):
        through_owners(rows, ids, [0, 3, 3, 8], lambda x, _: x)
    with pytest.raises(TensorliftError, match="under no_grad"), torch.set_grad_enabled(ranks.rank != 2):
        through_owners(rows, ids % 8, [0, 3, 3, 8], lambda x, _: x)
