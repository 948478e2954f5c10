"""Which calls of scaled_dot_product_attention reach our kernels, and that the others are as they were."""

import copy
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.utils.checkpoint import checkpoint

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
        ("a tensor as its scale", {}, {"scale": torch.tensor(0.3)}),
        ("a last axis that is not contiguous", {"value": torch.randn(2, 2, SIZE, 100).mT}, {}),
        ("keys or values that differ", {"value": torch.randn(2, 2, 100, 8)}, {}),
        ("tensors without four axes", {name: x[0] for name, x in operands().items()}, {}),
        ("keys or values that differ", {name: torch.randn(1, 2, 100, SIZE) for name in ("key", "value")}, {}),
        ("unequal numbers of heads that are not grouped", operands(key_heads=1), {"enable_gqa": False}),
        ("a mask that needs a gradient", {}, {"attn_mask": torch.randn(70, 100, requires_grad=True)}),
        ("a mask that is neither", {}, {"attn_mask": torch.randn(4, 70, 100)}),
        ("a subclass of Tensor", operands(key_heads=4), {"attn_mask": causal_lower_right(70, 100)}),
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
    assert not runs_ours(module, operands(dtype=torch.float64), 0)
    monkeypatch.setattr(linear, "SLOW_TYPES", set())
    monkeypatch.setattr(attention, "_BFLOAT16_IS_SLOW", True)
    assert not runs_ours(module, operands(), 0)
    assert runs_ours(module, operands(1, 100, torch.bfloat16), 2**-6)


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
    assert not runs_ours(module, operands(20, 20))
    torch._dynamo.reset()
    assert runs_ours(module, operands(), is_causal=True)
    assert not runs_ours(module, operands(), dropout_p=0.5)
    replaced, refused, _ = tensorlift.report()
    assert [what for _, what in (*replaced, *refused)] == ["attention", "not attention: it is given dropout."]


def test_an_optimised_module_compiles_whole_and_for_any_length():
    module = torch.compile(tensorlift.optimize(Attend()), backend="aot_eager", fullgraph=True, dynamic=True)
    assert runs_ours(module, operands(), is_causal=True)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert runs_ours(module, operands(30, 130), is_causal=True)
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


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_the_report_follows_the_models_choice(implementation):
    model = fresh("llama")
    model.set_attn_implementation(implementation)
    tensorlift.optimize(model)
    assert ("attention" in {what for _, what in tensorlift.report().replaced}) == (implementation == "sdpa")


class Checkpoints(nn.Module):
    """A square weight and its transpose look alike to the checks of a checkpoint."""

    def __init__(self):
        super().__init__()
        self.register_buffer("weight", torch.randn(64, 64) / 8)

    def part(self, x):
        return F.linear(x, self.weight).tanh()

    def forward(self, x):
        x = checkpoint(self.part, x, use_reentrant=False)
        x = checkpoint(F.scaled_dot_product_attention, x, x, x, use_reentrant=False)
        return F.linear(x, self.weight)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda module: module,
        lambda module: partial(checkpoint, module, use_reentrant=False),
        partial(torch.compile, backend="aot_eager"),
    ],
    ids=["plain", "checkpointed", "compiled"],
)
def test_a_checkpoint_inside_the_module(wrap):
    eager, tensors = Checkpoints(), {"x": torch.randn(1, 2, 70, 64)}
    module = wrap(tensorlift.optimize(copy.deepcopy(eager)))
    assert_same(outcome(module, tensors), outcome(eager, tensors), 1e-5)
    assert "linear" in ops_run_by(lambda: outcome(module, tensors))


def test_a_compiled_part_inside_such_a_checkpoint():
    eager, tensors = Checkpoints(), {"x": torch.randn(1, 2, 70, 64)}
    module = tensorlift.optimize(copy.deepcopy(eager))
    module.part = torch.compile(module.part, backend="eager")
    assert_same(outcome(module, tensors), outcome(eager, tensors), 1e-5)


def test_a_frozen_encoder_of_pytorchs_keeps_its_fused_path():
    class Head(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 16, batch_first=True), 1)

        def forward(self, x, padding):
            return F.linear(self.encoder(x, src_key_padding_mask=padding), torch.eye(16))

    eager, inputs = Head().eval().requires_grad_(False), (torch.randn(1, 5, 16), torch.arange(5)[None] > 2)
    with warnings.catch_warnings(action="ignore"):  # About its nested tensors.
        assert torch.equal(tensorlift.optimize(copy.deepcopy(eager))(*inputs), eager(*inputs))


def test_a_forward_that_takes_no_float_tensor():
    class Unpacks(nn.Module):
        def forward(self, tensors):
            return F.scaled_dot_product_attention(*tensors, enable_gqa=True)

    module = tensorlift.optimize(Unpacks())
    assert runs_ours(lambda *tensors: module(tensors), operands())


def test_a_boolean_mask_may_be_reused_or_come_from_inference():
    module, leaves = tensorlift.optimize(Attend()), [x.requires_grad_() for x in operands().values()]
    with torch.inference_mode():
        mask = torch.rand(70, 100) < 0.5
    expected = torch.autograd.grad(module(*leaves, attn_mask=mask).sum(), leaves)
    y = module(*leaves, attn_mask=(mask := mask.clone()))
    mask.fill_(True)
    assert_same(torch.autograd.grad(y.sum(), leaves), expected, 0)


def test_batched_gradients():
    (query, *others), seeds = operands().values(), torch.randn(3, 2, 4, 70, SIZE)
    results = [module(query.requires_grad_(), *others) for module in (tensorlift.optimize(Attend()), Attend())]
    assert_same(*(torch.autograd.grad(y, query, seeds, is_grads_batched=True) for y in results), 1e-5)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "error:tensorlift leaves")
def test_recorded_graphs_keep_pytorchs_attention():
    class Attends(nn.Module):
        def forward(self, x):
            return F.scaled_dot_product_attention(x, x, x)

    module, x = tensorlift.optimize(Attends()), torch.randn(1, 2, 70, SIZE, requires_grad=True)
    exported = torch.export.export(module, (x,), dynamic_shapes=[{2: torch.export.Dim("tokens", min=2, max=256)}])
    for graph in exported.graph, torch.jit.trace(module, x).graph:
        assert "scaled_dot_product_attention" in str(graph)
