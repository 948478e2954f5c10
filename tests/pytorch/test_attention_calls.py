"""Which calls of scaled_dot_product_attention reach our kernels, and that the others are as they were."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

import tensorlift
from tensorlift.pytorch import attention, linear
from tests.pytorch.models import assert_same, batch, fresh, loss_and_gradients
from tests.pytorch.naive import assert_near, ops_run_by
from tests.pytorch.test_attention_op import SIZE, operands, outcome

pytestmark = pytest.mark.usefixtures("fresh_dynamo", "one_thread")


@pytest.fixture(autouse=True)
def pytorch_is_slow(monkeypatch):
    monkeypatch.setattr(linear, "SLOW_TYPES", {torch.float32, torch.bfloat16})


class Attend(nn.Module):
    def forward(self, query, key, value, **options):
        return F.scaled_dot_product_attention(query, key, value, **{"enable_gqa": True} | options)


def runs_ours(module, tensors, tolerance=1e-5, **options):
    """Also compares it with eager, from the same random numbers."""
    sides = []
    for each in module, Attend():
        torch.manual_seed(1)
        sides.append(outcome(each, tensors, **options))
    assert (sides[0][0].dtype, sides[0][0].stride()) == (sides[1][0].dtype, sides[1][0].stride())
    assert_same(*sides, tolerance)
    return "attention_backward" in ops_run_by(lambda: outcome(module, tensors, **options))


@pytest.mark.filterwarnings("error:tensorlift leaves")
@pytest.mark.parametrize("options", [{}, {"is_causal": True, "scale": 0.3}, {"attn_mask": torch.eye(70, 100) == 0}])
def test_a_call_that_trains(options):
    assert runs_ours(tensorlift.optimize(Attend()), operands(), **options)


def test_autocast_rounds_the_mask_too():
    module, options = tensorlift.optimize(Attend()), {"attn_mask": 1000 + 3 * torch.randn(70, 100)}
    with torch.autocast("cpu"):
        assert runs_ours(module, operands(), 2**-6, **options)


@pytest.mark.parametrize(
    ("reason", "changes", "options"),
    [
        ("dropout", {}, {"dropout_p": 0.5}),
        ("shapes other than", {"value": torch.randn(2, 2, 100, 8)}, {}),
        ("shapes other than", {name: x[0] for name, x in operands().items()}, {}),
        ("shapes other than", {name: torch.randn(1, 2, 100, SIZE) for name in ("key", "value")}, {}),
        ("heads that are not grouped", operands(key_heads=1), {"enable_gqa": False}),
        ("a mask that needs a gradient", {}, {"attn_mask": torch.randn(70, 100, requires_grad=True)}),
        ("a mask that is neither", {}, {"attn_mask": torch.randn(4, 70, 100)}),
        ("a special kind of tensor", operands(key_heads=4), {"attn_mask": causal_lower_right(70, 100)}),
    ],
)
def test_what_the_kernels_do_not_take_is_left_with_a_warning(reason, changes, options):
    with pytest.warns(UserWarning, match=f"leaves attention to PyTorch: it is given {reason}"):
        assert not runs_ours(tensorlift.optimize(Attend()), operands() | changes, 0, **options)


@pytest.mark.filterwarnings("error:tensorlift leaves")
def test_pytorch_keeps_what_it_is_not_slow_at(monkeypatch):
    module = tensorlift.optimize(Attend())
    assert not ops_run_by(lambda: module(**operands()))
    assert not runs_ours(module, operands(63, 63), 0)
    assert not runs_ours(module, operands(1, 100, torch.bfloat16), 0)
    assert not runs_ours(module, operands(dtype=torch.float64), 0)
    monkeypatch.setattr(linear, "SLOW_TYPES", set())
    monkeypatch.setattr(attention, "_BFLOAT16_IS_SLOW", True)
    assert not runs_ours(module, operands(), 0)
    assert runs_ours(module, operands(dtype=torch.bfloat16), 2**-6)


@pytest.mark.parametrize(
    "wrong", [{"key": torch.zeros(2, 2, 100, SIZE).half()}, {"attn_mask": torch.zeros(70, 100).half()}]
)
def test_pytorch_still_refuses_mixed_types(wrong):
    with pytest.raises(RuntimeError, match="dtype"):
        tensorlift.optimize(Attend())(**{name: x.requires_grad_() for name, x in operands().items()} | wrong)


def test_the_plain_formula_keeps_its_second_derivative():
    tensors, sides = operands(), []
    for module in tensorlift.optimize(Attend()), Attend():
        with sdpa_kernel(SDPBackend.MATH):
            y = module(tensors["query"].requires_grad_(), tensors["key"], tensors["value"])
        (gradient,) = torch.autograd.grad(y.square().sum(), tensors["query"], create_graph=True)
        sides += torch.autograd.grad(gradient.square().sum(), tensors["query"])
    assert_near(*sides, 0)


def test_the_backend_reports_both_kinds():
    module = torch.compile(Attend(), backend="tensorlift", fullgraph=True)
    assert runs_ours(module, operands(), is_causal=True)
    assert not runs_ours(module, operands(), dropout_p=0.5)
    replaced, refused, _ = tensorlift.report()
    assert [what for _, what in (*replaced, *refused)] == ["attention", "not attention: it is given dropout."]


def test_an_optimised_module_compiles_whole_and_for_any_length():
    module = torch.compile(tensorlift.optimize(Attend()), backend="aot_eager", fullgraph=True, dynamic=True)
    assert runs_ours(module, operands(), is_causal=True)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert runs_ours(module, operands(90, 130), is_causal=True)
    assert not runs_ours(module, operands(), dropout_p=0.5)


@pytest.mark.parametrize("model_type", ["llama", "gemma3_text", "qwen3_next"])
def test_a_model_has_eagers_loss_and_gradients(model_type):
    eager, model = fresh(model_type), fresh(model_type)
    for each in (eager, model):
        each.set_attn_implementation("sdpa")
    tensorlift.optimize(model).activation_checkpointing_enable()
    for padding in (None, "left", "right"):
        inputs = batch(padding)
        assert_same(loss_and_gradients(model, inputs), loss_and_gradients(eager, inputs))
        assert "attention_backward" in ops_run_by(lambda: loss_and_gradients(model, inputs))  # noqa: B023
    assert "attention" in {what for _, what in tensorlift.report().replaced}
