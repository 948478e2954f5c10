"""Whole models through each way in, against eager PyTorch."""

import warnings

import pytest
import torch

import tensorlift
from tensorlift.pytorch import linear
from tests.pytorch.models import assert_same, batch, fresh, loss_and_gradients
from tests.pytorch.naive import ops_run_by

pytestmark = pytest.mark.usefixtures("fresh_dynamo", "one_thread")

WAYS = {
    "backend": lambda model: torch.compile(model, backend="tensorlift"),
    "optimize": tensorlift.optimize,
    # The stages of Inductor that see our ops, without the minutes that its C++ takes.
    "compiled optimize": lambda model: torch.compile(tensorlift.optimize(model), backend="aot_eager"),
}
OPS = {
    "llama": {"rms_norm", "swiglu"},
    "gemma3_text": {"rms_norm"},
    "qwen3_next": {"rms_norm", "swiglu", "causal_conv"},
    "qwen3_moe": {"rms_norm"},
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("model_type", OPS)
def test_loss_and_gradients_are_eagers(model_type, way):
    eager, model = fresh(model_type), WAYS[way](fresh(model_type))
    for padding in ("left", "right"):
        inputs = batch(padding)
        assert_same(loss_and_gradients(model, inputs), loss_and_gradients(eager, inputs))
    expected = OPS[model_type] | {"softmax" if way == "backend" else "cross_entropy"}
    if model_type == "qwen3_next":
        expected |= {"l2norm" if way == "backend" else "gated_delta"}
    ran = ops_run_by(lambda: loss_and_gradients(model, inputs))
    assert ("grouped_outer" in ran) == (model_type.startswith("qwen") and way != "backend")
    assert ran >= expected | {f"{op}_backward" for op in expected}


def test_an_optimised_model_compiles_whole_and_for_any_length():
    eager = fresh("qwen3_next")
    model = torch.compile(tensorlift.optimize(fresh("qwen3_next")), backend="tensorlift", fullgraph=True, dynamic=True)
    for tokens, stance in ((70, "default"), (37, "fail_on_recompile")):
        inputs = batch("left", tokens=tokens)
        with torch.compiler.set_stance(stance):
            assert_same(loss_and_gradients(model, inputs), loss_and_gradients(eager, inputs))


@pytest.mark.parametrize("way", ["backend", "optimize"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(way, reentrant):
    model, inputs = fresh("qwen3_5_text"), batch("left", tokens=20)
    expected = loss_and_gradients(model, inputs)
    with warnings.catch_warnings(action="ignore"):  # The older of its two names, which most scripts use.
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same(loss_and_gradients(WAYS[way](model), inputs), expected)


@pytest.mark.parametrize("way", ["backend", "optimize"])
@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_is_about_as_near_float32_as_in_eager(way, autocast):
    inputs = batch("right")

    def gradients(model):
        with torch.autocast("cpu", enabled=autocast):
            loss = model(**inputs).loss
        return torch.cat([x.flatten().float() for x in torch.autograd.grad(loss, list(model.parameters()))])

    exact = torch.cat([x.flatten() for x in loss_and_gradients(fresh("qwen3_5_text").bfloat16().float(), inputs)[1:]])
    eager, model = (fresh("qwen3_5_text").bfloat16().to(torch.float32 if autocast else torch.bfloat16) for _ in "12")
    assert (gradients(WAYS[way](model)) - exact).norm() < 1.25 * (gradients(eager) - exact).norm()


@pytest.mark.parametrize("way", WAYS)
def test_attention_and_routers_avoid_slow_16_bit_matmuls(way, monkeypatch):
    monkeypatch.setattr(linear, "SLOW_TYPES", {torch.bfloat16})
    model_type = "llama" if way == "backend" else "qwen3_moe"
    eager, model = (fresh(model_type).bfloat16() for _ in "12")
    for each in (eager, model):
        each.set_attn_implementation("sdpa")
    model, inputs = WAYS[way](model), batch("left", tokens=20)
    torch.testing.assert_close(model(**inputs).loss, eager(**inputs).loss, atol=0, rtol=2**-8)
    with torch.profiler.profile(record_shapes=True) as profile:
        model(**inputs).loss.backward()
    ran = {x.name for x in profile.events()}
    assert ran >= {"tensorlift::attention", "tensorlift::attention_backward"}
    assert not any(name.startswith("aten::_scaled_dot_product") for name in ran)
    assert {x.input_dtypes[0] for x in profile.events() if x.name == "aten::mm"} <= {"float"}
