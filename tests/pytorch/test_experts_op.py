from itertools import product

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from tensorlift import MoeReceivedSelection, TensorliftError, ops
from tests.pytorch import naive
from tests.pytorch.naive import TOLERANCE, assert_near, check

NAMES = ("x", "gate", "up", "down")
SELECTIONS = [MoeReceivedSelection(*flags) for flags in product((False, True), repeat=4)]
ROWS, HIDDEN, INNER, START = 61, 37, 19, 2
# A 16-bit gradient has been through the rounding of G, U, A, dA and dG.
SLACK = 2


def operands(rows=ROWS, experts=5, hidden=HIDDEN, inner=INNER, dtype=torch.float32):
    """The second expert gets no rows."""
    shapes = (rows, hidden), (experts, inner, hidden), (experts, inner, hidden), (experts, hidden, inner)
    tensors = {
        name: (torch.randn(shape) * shape[-1] ** -0.25).to(dtype) for name, shape in zip(NAMES, shapes, strict=True)
    }
    ids = torch.randint(max(1, experts), (rows,))
    return tensors, ids.masked_fill(ids == 1, 0) + START


def flags(selection):
    return selection.input, selection.gate, selection.up, selection.down


def label(selection):
    return "+".join(name for name, flag in zip(NAMES, flags(selection), strict=True) if flag) or "none"


class Matmuls(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += len(args[0]) if "grouped_matmul" in op.name() else "grouped_outer" in op.name()
        assert not any(name in op.name() for name in ("aten::mm", "aten::bmm", "aten::addmm"))
        return op(*args, **kwargs or {})


def budget(selection):
    """The backward matmuls, and the floats per row that may be kept."""
    return {
        "none": (0, 0),
        "down": (1, INNER),
        "up": (2, HIDDEN + INNER),
        "x": (3, 2 * INNER),
        "x+down": (4, 2 * INNER),
    }.get(label(selection), (1 + selection.input + sum(flags(selection)), HIDDEN + 2 * INNER))


def float_bytes(tensors, besides):
    storages = {
        x.untyped_storage().data_ptr(): x.untyped_storage() for x in tensors if x is not None and x.is_floating_point()
    }
    return sum(x.nbytes() for address, x in storages.items() if address not in [y.data_ptr() for y in besides])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("selection", SELECTIONS, ids=label)
def test_the_explicit_passes_compute_and_keep_only_what_is_selected(selection, dtype):
    tensors, ids = operands(dtype=dtype)
    x, *cubes = tensors.values()
    y, saved = ops.received_experts_forward(x, ids, *cubes, selection, START)
    dy = torch.randn_like(y)
    with Matmuls() as matmuls:
        gradients = ops.received_experts_backward(saved, dy)
    wide = [tensor.double().requires_grad_() for tensor in tensors.values()]
    expected = naive.received_experts(wide[0], ids, *wide[1:], START)
    assert_near(y, expected, SLACK * TOLERANCE[dtype])
    for name, flag, actual, exact in zip(
        NAMES, flags(selection), gradients, torch.autograd.grad(expected, wide, dy.double()), strict=True
    ):
        assert (actual is not None) == flag
        if flag:
            assert actual.dtype == (dtype if name == "x" else torch.float32)
            assert_near(actual, exact, SLACK * TOLERANCE[dtype], name)
            assert name == "x" or not actual[1].any()
    assert matmuls.count == budget(selection)[0]
    assert float_bytes(saved.kept.values(), cubes) <= budget(selection)[1] * ROWS * dtype.itemsize


@pytest.mark.parametrize("selection", SELECTIONS[1:], ids=label)
def test_under_autograd_the_selection_is_what_requires_a_gradient(selection):
    tensors, ids = operands()
    wanted = [name for name, flag in zip(NAMES, flags(selection), strict=True) if flag]
    check(ops.received_experts, tensors, wanted, expert_ids=ids, expert_start=START)
    leaves, kept = {name: x.requires_grad_(name in wanted) for name, x in tensors.items()}, []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        y = ops.received_experts(expert_ids=ids, expert_start=START, **leaves)
    with Matmuls() as matmuls:
        y.sum().backward()
    assert matmuls.count == budget(selection)[0]
    assert float_bytes(kept, [leaves[name] for name in NAMES[1:]]) <= budget(selection)[1] * ROWS * 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_several_blocks_on_each_target(on_target, dtype):
    tensors, ids = operands(600, 2, 270, 5, dtype)
    check(ops.received_experts, tensors, slack=SLACK, expert_ids=ids, expert_start=START)


@settings(max_examples=30)
@given(st.integers(0, 70), st.integers(1, 6), st.integers(1, 70), st.integers(1, 70), st.booleans())
def test_any_size_and_layout(rows, experts, hidden, inner, transposed):
    tensors, ids = operands(rows, experts, hidden, inner)
    tensors = {
        name: x.mT.contiguous().mT if transposed else torch.cat([x, x], -2)[..., ::2, :] for name, x in tensors.items()
    }
    check(ops.received_experts, tensors, expert_ids=ids.int(), expert_start=START)


def test_no_experts_and_no_rows():
    tensors, ids = operands(0, 0)
    y, *gradients = check(ops.received_experts, tensors, expert_ids=ids, expert_start=START)
    assert [x.shape for x in (y, *gradients)] == [(0, HIDDEN), *(x.shape for x in tensors.values())]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("cubes", [("gate",), ("up",), ("down",), NAMES[1:]], ids="+".join)
@pytest.mark.parametrize("tracked", [("a", "b", "matrices", "x", "cube"), ("a",), ("b",), ("matrices",)], ids="+".join)
def test_factors_and_overrides_equal_a_folded_cube(cubes, tracked, dtype):
    (tensors, ids), adapted, overridden = operands(dtype=dtype), [5, 2, 3], [6, 2]
    for name in cubes:
        _, outputs, inputs = tensors[name].shape
        shapes = {"a": (3, 4, inputs), "b": (3, outputs, 4), "matrices": (2, outputs, inputs)}
        tensors |= {f"{name} {part}": (0.4 * torch.randn(shape)).to(dtype).float() for part, shape in shapes.items()}
    wanted = [name for name in tensors if name.split()[-1] in tracked or ("cube" in tracked and name in cubes)]
    ours = {name: x.clone().requires_grad_(name in wanted) for name, x in tensors.items()}
    y = ops.received_experts(
        ours["x"], ids, ours["gate"], ours["up"], ours["down"], START,
        {name: (ours[f"{name} a"], ours[f"{name} b"], 0.5, adapted) for name in cubes},
        {name: ops.Override(torch.tensor(overridden), ours[f"{name} matrices"]) for name in cubes},
    )  # fmt: skip
    wide = {name: x.double().requires_grad_() for name, x in tensors.items()}
    folded = {name: wide[name].clone() for name in NAMES}
    for name in cubes:
        folded[name][torch.tensor(overridden) - START] = wide[f"{name} matrices"]
        folded[name][torch.tensor(adapted) - START] += 0.5 * wide[f"{name} b"] @ wide[f"{name} a"]
    expected, dy = naive.received_experts(expert_ids=ids, expert_start=START, **folded), torch.randn_like(y)
    sides = (
        [z, *torch.autograd.grad(z, [leaves[name] for name in wanted], dy.to(z))]
        for z, leaves in ((y, ours), (expected, wide))
    )
    for name, actual, exact in zip(["y", *wanted], *sides, strict=True):
        assert_near(actual, exact, SLACK * TOLERANCE[dtype], name)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"expert_start": 3}, r"`expert_ids` holds 2, outside the owned experts \[3, 8\)"),
        ({"expert_start": 0}, "`expert_ids` holds 6"),
        ({"expert_start": -1}, "`expert_start`"),
        ({"expert_ids": torch.zeros(ROWS)}, "`expert_ids` must be torch.int32"),
        ({"expert_ids": torch.zeros(3).long()}, "`expert_ids` must have shape"),
        ({"up": torch.zeros(5, INNER + 1, HIDDEN)}, "`up` must have shape"),
        ({"down": torch.zeros(5, INNER, HIDDEN)}, "`down` must have shape"),
        ({"gate": torch.zeros(5, INNER, HIDDEN).bfloat16()}, "`gate` must be torch.float32"),
        ({"down": torch.zeros(5, HIDDEN, INNER, device="meta")}, "`down` is on meta"),
        ({"adapters": {"router": None}}, "`adapters` must be a dict with keys among gate, up, down"),
        ({"adapters": {"up": (torch.zeros(5, 2, 3), torch.zeros(5, INNER, 2))}}, "`up's a` must have shape"),
        ({"overrides": {"up": ([2, 2], torch.zeros(2, INNER, HIDDEN))}}, "distinct experts"),
        ({"overrides": {"up": ([7], torch.zeros(1, INNER, HIDDEN))}}, r"in \[2, 7\)"),
    ],
)
def test_a_wrong_argument_is_named(change, message):
    tensors, ids = operands()
    with pytest.raises(TensorliftError, match=message):
        ops.received_experts(**tensors | {"expert_ids": ids, "expert_start": START} | change)


def test_double_backward_is_refused():
    tensors, ids = operands()
    y = ops.received_experts(**tensors | {"x": tensors["x"].requires_grad_()}, expert_ids=ids, expert_start=START)
    with pytest.raises(TensorliftError, match="no double backward"):
        torch.autograd.grad(y.sum(), tensors["x"], create_graph=True)


def test_the_registered_ops_pass_opcheck():
    (tensors, ids), own = operands(), torch.ops.tensorlift
    bounds = own.sort_by_expert(ids, START, 5)[2]
    torch.library.opcheck(own.sort_by_expert, (ids, START, 5))
    torch.library.opcheck(own.grouped_matmul, ([tensors["x"]], [tensors["up"]], [0, 1, -1, 4, 3], bounds, False))
    torch.library.opcheck(own.grouped_outer, (tensors["x"], tensors["x"], [3, -1], bounds, torch.float32))
    torch.library.opcheck(own.joined_swiglu_backward, (tensors["x"], tensors["x"], tensors["x"]))
    with pytest.raises(TensorliftError, match="`bounds` must rise"):
        own.grouped_outer(tensors["x"], tensors["x"], [3], bounds + 1, torch.float32)
