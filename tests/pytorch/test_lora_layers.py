"""PEFT's LoRA layers under `optimize`, against PEFT's own code."""

import copy
import pickle
import sys
import warnings
from contextlib import nullcontext
from functools import partial

import peft
import pytest
import torch
from peft.tuners import lora
from torch import nn

import tensorlift
from tensorlift.pytorch.ops import devices
from tensorlift.pytorch.optimize import lora as fusion
from tests.pytorch.models import assert_same, batch, fresh, loss_and_gradients
from tests.pytorch.naive import assert_near, ops_run_by

pytestmark = [pytest.mark.usefixtures("fresh_dynamo", "one_thread"), pytest.mark.filterwarnings("error:tensorlift")]


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(fusion, "_FEWEST_ELEMENTS", 0)


def config(targets=("0",), **options):
    return peft.LoraConfig(target_modules=targets, init_lora_weights=False, **{"r": 5, "lora_alpha": 7} | options)


def pair(dtype=torch.float32, **options):
    """An optimised model and an eager one, each with the active adapter "default" and an idle "other"."""
    eager = peft.get_peft_model(nn.Sequential(nn.Linear(19, 27, dtype=dtype)), config(**options))
    eager.add_adapter("other", config(r=3))
    return tensorlift.optimize(copy.deepcopy(eager)), eager


def layer_of(model):
    return model.base_model.model[0]


def outcome(model, **arguments):
    torch.manual_seed(2)
    layer = layer_of(model)
    x = torch.randn(2, 9, 19, dtype=layer.weight.dtype, requires_grad=True)
    y = layer(x, **arguments)
    gradients = torch.autograd.grad(
        y.square().sum(), [x, *(x for x in model.parameters() if x.requires_grad)], materialize_grads=True
    )
    return [y, *gradients]


def compare(model, eager, fused, warning=None, tolerance=1e-5, **arguments):
    actual = []
    with pytest.warns(UserWarning, match=warning) if warning else nullcontext():
        ran = ops_run_by(lambda: actual.extend(outcome(model, **arguments)))
    expected = outcome(eager, **arguments)
    assert_same(actual, expected, tolerance)
    assert [x.dtype for x in actual] == [x.dtype for x in expected]
    assert ("low_rank" in ran) == fused


def on_layer(change):
    return lambda model: change(layer_of(model))


def doubled(module, inputs, output):
    return 2 * output


FOLLOWED = {
    "nothing": lambda model: None,
    "scaling": on_layer(lambda x: x.scale_layer(3)),
    "active adapter": lambda model: model.set_adapter("other"),
    "frozen factor": on_layer(lambda x: x.lora_A.default.requires_grad_(False)),
    "dropout": on_layer(lambda x: x.lora_dropout.update({"default": nn.Dropout(0.5)})),
    "hooked dropout": on_layer(lambda x: x.lora_dropout.default.register_forward_hook(doubled)),
    "hooked base": on_layer(lambda x: x.base_layer.register_forward_hook(doubled)),
}
LEFT_QUIETLY = {
    "disabled": lambda model: model.base_model.disable_adapter_layers(),
    "merged": lambda model: model.merge_adapter(),
    "absent": on_layer(lambda x: x.set_adapter([])),
    "broadcast base": on_layer(lambda x: x.base_layer.register_forward_hook(lambda module, inputs, y: y[:1])),
}
LEFT_ALOUD = [
    ("several adapters", lambda model: model.base_model.set_adapter(["default", "other"])),
    ("has hooks", on_layer(lambda x: x.lora_A.default.register_forward_hook(doubled))),
    ("has hooks", on_layer(lambda x: x.lora_B.default.register_full_backward_hook(lambda _, dx, dy: (2 * dx[0],)))),
    ("was replaced", on_layer(lambda x: x.lora_B.update({"default": nn.Sequential(x.lora_B.default, nn.Tanh())}))),
    ("was replaced", on_layer(lambda x: setattr(x.lora_A.default, "forward", lambda x: x[..., :5]))),
    ("not a number", on_layer(lambda x: x.scaling.update(default=torch.arange(27.0)))),
    ("torch.float64", lambda model: model.double()),
]


@pytest.mark.parametrize("name", FOLLOWED | LEFT_QUIETLY)
def test_a_later_change_is_followed(name):
    models = pair()
    for model in models:
        (FOLLOWED | LEFT_QUIETLY)[name](model)
    compare(*models, fused=name in FOLLOWED)


@pytest.mark.parametrize(("warning", "change"), LEFT_ALOUD)
def test_what_the_op_cannot_compute_goes_to_peft_aloud(warning, change):
    models = pair()
    for model in models:
        change(model)
    compare(*models, fused=False, warning=warning)


@pytest.mark.parametrize(("reason", "options"), [("variant", {"use_dora": True}), ("bias", {"lora_bias": True})])
def test_other_adapters_are_reported_or_warned_of(reason, options):
    compare(*pair(**options), fused=False)
    (finding,) = tensorlift.report().refused
    assert finding.what.startswith("not low_rank") and reason in finding.what
    models = pair()
    for model in models:
        torch.manual_seed(3)
        model.add_adapter("late", config(**options))
        model.set_adapter("late")
    compare(*models, fused=False, warning=reason)


def test_a_mixed_batch_and_global_hooks_go_to_peft_aloud():
    models = pair()
    compare(*models, fused=False, warning="adapter_names", adapter_names=["other", "__base__"])
    with nn.modules.module.register_module_forward_hook(doubled):
        compare(*models, fused=False, warning="hooks on all modules")


def test_another_forward_is_kept(monkeypatch):
    class Halved(lora.Linear):
        def forward(self, x):
            return super().forward(x) / 2

    _, eager = pair()
    layer_of(eager).__class__ = Halved
    compare(tensorlift.optimize(copy.deepcopy(eager)), eager, fused=False)
    before, original = pair(), lora.Linear.forward
    monkeypatch.setattr(lora.Linear, "forward", lambda layer, x: original(layer, x) / 2)
    compare(*before, fused=False, warning="another forward")
    compare(*pair(), fused=False)


def test_peft_keeps_high_ranks_small_inputs_and_gpus(monkeypatch):
    monkeypatch.undo()
    for rank, rows, fused in ((16, 6000, True), (17, 6000, False), (16, 5000, False)):
        model, _ = pair(r=rank)
        assert ("low_rank" in ops_run_by(partial(model, torch.randn(rows, 19)))) == fused
    model, eager = pair()
    monkeypatch.setattr(fusion, "_FEWEST_ELEMENTS", 0)
    monkeypatch.setattr(devices, "_interpreting", [None])
    compare(model, eager, fused=False)


@pytest.mark.parametrize("factors", [torch.float32, torch.bfloat16])
def test_bfloat16(factors):
    models = pair(torch.bfloat16)
    for model in models:
        layer_of(model).lora_A.to(factors)
        layer_of(model).lora_B.to(factors)
    compare(*models, fused=True, tolerance=2**-6)


def test_autocast():
    with torch.autocast("cpu"):
        compare(*pair(), fused=True, tolerance=2**-6)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_has_its_own_factors(duplicate):
    model, eager = pair()
    twin = duplicate(model)
    nn.init.zeros_(layer_of(model).lora_B.default.weight)
    compare(twin, eager, fused=True)


def test_compiled_code_is_one_graph_and_follows_changes():
    models = pair()
    layer_of(models[0]).compile(backend="aot_eager", fullgraph=True, dynamic=True)
    compare(*models, fused=True)
    for change, fused in ((FOLLOWED["scaling"], True), (LEFT_ALOUD[0][1], False)):
        for model in models:
            change(model)
        compare(*models, fused=fused)


def test_recorded_graphs_have_pytorchs_ops():
    model, eager = pair()
    x = torch.randn(20, 19)
    exported = torch.export.export(layer_of(model), (x,))
    assert "tensorlift" not in exported.graph_module.code
    assert_near(exported.module()(x), eager(x), 1e-5)
    with warnings.catch_warnings(action="ignore"):  # It is deprecated.
        assert "tensorlift::low_rank" not in str(torch.jit.trace(layer_of(model), x).inlined_graph)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_language_model_with_and_without_checkpoints(reentrant):
    eager = peft.get_peft_model(fresh("llama"), config("all-linear"))
    model, inputs = tensorlift.optimize(copy.deepcopy(eager)), batch("left", tokens=20)
    report = tensorlift.report()
    assert [count for finding, count in report.replaced.items() if finding.what == "low_rank"] == [14]
    assert report.left["Linear"] <= 15  # The frozen layers and the head, but no factors.
    if reentrant is not None:
        with warnings.catch_warnings(action="ignore"):
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same(loss_and_gradients(model, inputs), loss_and_gradients(eager, inputs))
    assert ops_run_by(lambda: loss_and_gradients(model, inputs)) >= {"low_rank", "low_rank_backward", "swiglu"}


def test_adapters_added_later_are_fused_by_another_call():
    model = peft.get_peft_model(tensorlift.optimize(nn.Sequential(nn.Linear(19, 27))), config())
    eager = copy.deepcopy(model)
    compare(model, eager, fused=False)
    compare(tensorlift.optimize(model), eager, fused=True)


def test_a_model_without_adapters_needs_no_peft(monkeypatch):
    for name in [name for name in sys.modules if name.partition(".")[0] == "peft"]:
        monkeypatch.delitem(sys.modules, name)
    tensorlift.optimize(nn.Linear(3, 3))
    assert "peft" not in sys.modules
