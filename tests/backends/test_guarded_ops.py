"""The ops' kernels between guard pages, at awkward sizes, with their results checked against float64."""

import inspect
from functools import partial

import pytest
import torch

from tensorlift import ops
from tensorlift.backends.cpu import ops as kernels
from tensorlift.backends.cpu.targets import Target
from tensorlift.pytorch.ops.attention import attention
from tensorlift.pytorch.ops.launch import launch
from tensorlift.pytorch.ops.linear import linear
from tensorlift.pytorch.ops.loss import cross_entropy
from tensorlift.pytorch.ops.low_rank import low_rank
from tensorlift.pytorch.ops.routing import combine_rows
from tests.backends.guards.census import assert_guarded, members
from tests.backends.guards.fence import GuardFault
from tests.backends.guards.ops import guarded_ops
from tests.pytorch.naive import check

CASES = {}


def runs(*names):
    def register(case):
        CASES[case] = set(names)
        return case

    return register


@runs("row_op")
def rows(randn):
    for count, cols in [(1, 7), (3, 17), (2, 64), (5, 4099)]:
        check(ops.swiglu, {"gate": randn(count, cols), "up": randn(count, cols)})
        check(ops.l2norm, {"x": randn(count, cols)})
        check(ops.rms_norm, {"x": randn(count, cols), "weight": randn(cols)})
        check(ops.softmax, {"x": randn(count, cols)}, slack=3)


@runs("cross_entropy", "cross_entropy_backward")
def loss(randn):
    for classes in 3, 67, 5003:
        check(cross_entropy, {"logits": randn(5, classes)}, labels=torch.tensor([0, -100, 1, 1, classes - 1]))


@runs("combine_rows", "combine_rows_backward")
def routing(randn):
    for tokens, choices, cols in [(3, 1, 1), (7, 3, 37), (130, 8, 65)]:
        places = torch.randperm(tokens * choices).view(tokens, choices)
        check(combine_rows, {"rows": randn(tokens * choices, cols), "weights": torch.rand(places.shape)}, places=places)


@runs("matmul")
def matmuls(randn):
    for count, inputs, outputs in [(2, 3, 2), (5, 31, 3), (7, 33, 65), (528, 512, 256), (531, 515, 259), (4, 0, 4)]:
        check(linear, {"x": randn(count, inputs), "weight": randn(outputs, inputs), "bias": randn(outputs)})


@runs("low_rank", "low_rank_factor_backward")
def adapters(randn):
    for count, inputs, rank, outputs in [(1, 3, 1, 5), (24, 48, 8, 96), (77, 131, 5, 107)]:
        factors = {"a": torch.randn(rank, inputs), "b": torch.randn(outputs, rank)}
        check(low_rank, {"base": randn(count, outputs), "x": randn(count, inputs), **factors}, scale=0.3)


ATTENTION = "attention", "attention_means", "attention_query_backward", "attention_key_backward"


def attend(randn, masks, **options):
    for queries, keys in [(2, 3), (64, 96), (67, 193), (193, 65)]:
        tensors = {"query": randn(2, 4, queries, 37), "key": randn(2, 2, keys, 37), "value": randn(2, 2, keys, 37)}
        check(attention, tensors, slack=2, mask=masks(2, 1, queries, keys), **options)


@runs(*ATTENTION)
def causal_attention(randn):
    attend(randn, lambda *shape: torch.rand(shape) < 0.9, is_causal=True)


@runs(*ATTENTION)
def biased_attention(randn):
    attend(randn, randn)


@runs("product_sums")
def experts(randn):
    for count, hidden, inner in [(7, 3, 5), (61, 37, 19), (700, 259, 33)]:
        shapes = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
        cubes = {name: randn(3, *shape) * shape[1] ** -0.5 for name, shape in shapes.items()}
        ids = (torch.arange(count) % 7 > 0) * 2
        check(ops.received_experts, {"x": randn(count, hidden), **cubes}, slack=2, expert_ids=ids)


def convolution(channels_last, randn):
    for batch, channels, tokens in [(1, 2, 2), (2, 5, 3), (1, 256, 64), (2, 259, 131)]:
        x = randn(batch, tokens, channels).mT if channels_last else randn(batch, channels, tokens)
        names = torch.arange(batch * tokens).view(batch, tokens) // 50
        tensors = {"x": x, "weight": randn(channels, 4), "bias": randn(channels)}
        check(ops.causal_conv, tensors, activation="silu", seq_idx=names)


@runs("causal_conv", "causal_conv_backward")
def conv_by_channel(randn):
    convolution(False, randn)


@runs("causal_conv", "causal_conv_backward")
def conv_by_token(randn):
    convolution(True, randn)


def delta_rule(randn, tokens, bounds):
    tensors = {
        "q": randn(1, tokens, 2, 19),
        "k": randn(1, tokens, 2, 19),
        "v": randn(1, tokens, 2, 5),
        "g": -0.3 * torch.rand(1, tokens, 2),
        "beta": torch.rand(1, tokens, 2),
        "initial_state": torch.randn(1 if bounds is None else len(bounds) - 1, 2, 19, 5),
    }
    check(ops.gated_delta, tensors, cu_seqlens=bounds, use_qk_l2norm_in_kernel=True, output_final_state=True)


@runs("gated_delta", "gated_delta_backward")
def delta(randn):
    for tokens in 1, 5, 32, 33, 97:
        delta_rule(randn, tokens, None)


@runs("gated_delta", "gated_delta_backward")
def packed_delta(randn):
    delta_rule(randn, 73, torch.tensor([0, 3, 3, 73, 73]))


@pytest.fixture
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_no_op_touches_a_guard(target, case, dtype, three_threads):
    torch.manual_seed(0)
    with guarded_ops(target), assert_guarded(CASES[case]):
        case(partial(torch.randn, dtype=getattr(torch, dtype)))


def test_a_row_too_many_is_a_fault():
    def stray(k, y, x, row):
        y.at(0)[0] = x.at(row)[0]

    y, x = torch.zeros(1), torch.arange(40.0).view(4, 10)[:3, :5]
    with guarded_ops(Target()):
        with pytest.raises(GuardFault, match="stray touched byte 120 of x, which has 100"):
            launch(stray, 1, y=y, x=x, row=3)
        launch(stray, 1, y=y, x=x, row=2)
    assert y.item() == 20


def test_every_kernel_of_the_ops_has_a_case():
    """A kernel is a public function that takes a Kernel and arrays, and returns nothing."""

    def is_kernel(function):
        k, *others = (str(x.annotation) for x in inspect.signature(function).parameters.values())
        return "Kernel" in k and any("Array" in x for x in others) and function.__annotations__["return"] is None

    assert {x.__name__ for x in members(kernels, inspect.isfunction) if is_kernel(x)} == set().union(*CASES.values())
