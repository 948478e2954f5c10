"""An optimised model among the tools that people train and generate with."""

import copy
import inspect
import pickle
import warnings

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, DataCollatorWithFlattening, DynamicCache, Trainer, TrainingArguments

import tensorlift
from tensorlift.pytorch import linear
from tensorlift.pytorch.ops import launch
from tests.pytorch.models import assert_same, batch, fresh, loss_and_gradients
from tests.pytorch.naive import assert_near, ops_run_by

pytestmark = pytest.mark.usefixtures("one_thread")
TYPES = ["llama", "gemma3_text", "qwen3_next", "qwen3_moe"]
RECURRENT_TYPES = ["qwen3_next", "qwen3_5_text", "olmo_hybrid"]


def with_lora(model):
    torch.manual_seed(1)
    targets = ["q_proj", "gate_proj", "down_proj", "in_proj_qkv"]
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=targets, init_lora_weights=False))


@pytest.mark.parametrize("model_type", TYPES)
def test_fifty_steps_follow_eagers_curve(model_type):
    batches, curves = [batch("left", tokens=20) for _ in range(5)] * 10, []
    # Every token takes every expert. A near tie in a router would send even two eager runs apart.
    experts = {"num_experts": 3} if model_type.startswith("qwen") else {}
    for model in (tensorlift.optimize(fresh(model_type, **experts)), fresh(model_type, **experts)):
        optimiser, curve = torch.optim.AdamW(model.parameters(), 1e-3), []
        for inputs in batches:
            curve.append(loss_and_gradients(model, inputs)[0])
            optimiser.step()
        curves.append(torch.stack(curve))
    torch.testing.assert_close(*curves, rtol=1e-3, atol=0)
    assert curves[0][-1] < curves[0][0] - 1


@pytest.mark.parametrize("lora_first", [False, True])
def test_lora_is_added_before_or_after(lora_first):
    base, inputs = fresh("qwen3_5_text"), batch("left")
    model = tensorlift.optimize(with_lora(base)) if lora_first else with_lora(tensorlift.optimize(base))
    eager = with_lora(fresh("qwen3_5_text"))
    assert_same(loss_and_gradients(model, inputs), loss_and_gradients(eager, inputs))
    assert ops_run_by(lambda: model(**inputs)) >= {"gated_delta", "swiglu", "cross_entropy"}
    assert_near(model.merge_and_unload()(**inputs).logits, eager(**inputs).logits, 1e-4)


@pytest.mark.parametrize("cubes", [["gate_up_proj", "down_proj"], ["down_proj"]], ids="+".join)
def test_lora_on_experts_is_applied_to_the_rows(cubes):
    def adapted(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(target_modules=[], target_parameters=cubes, init_lora_weights=False)
        return peft.get_peft_model(model, config)

    inputs, eager = batch("left"), adapted(fresh("qwen3_moe"))
    expected = loss_and_gradients(eager, inputs)
    model = adapted(tensorlift.optimize(fresh("qwen3_moe")))
    with pytest.warns(UserWarning, match="folding of adapters"):
        assert_same(loss_and_gradients(model, inputs), expected)
    with warnings.catch_warnings(action="error"):
        assert_same(loss_and_gradients(tensorlift.optimize(model), inputs), expected)
    with model.disable_adapter(), eager.disable_adapter():
        assert_near(model(**inputs).logits, eager(**inputs).logits, 1e-4)


def test_other_experts_stay_with_pytorch():
    tensorlift.report(clear=True)
    for model_type, overrides in (("qwen3_moe", {"hidden_act": "gelu"}), ("gpt_oss", {})):
        model, inputs = tensorlift.optimize(fresh(model_type, **overrides)), batch(tokens=9)
        assert_same(loss_and_gradients(model, inputs), loss_and_gradients(fresh(model_type, **overrides), inputs))
        assert "not received_experts" in str(tensorlift.report(clear=True))


def test_a_saved_model_is_a_stock_one(tmp_path):
    eager, model = fresh("qwen3_next"), tensorlift.optimize(fresh("qwen3_next"))
    assert list(model.state_dict()) == list(eager.state_dict())
    eager.save_pretrained(tmp_path / "eager")
    model.save_pretrained(tmp_path / "ours")
    assert all((tmp_path / "ours" / x.name).read_bytes() == x.read_bytes() for x in (tmp_path / "eager").iterdir())
    assert not ops_run_by(lambda: AutoModelForCausalLM.from_pretrained(tmp_path / "ours")(**batch()))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_optimised_too(duplicate):
    model = duplicate(tensorlift.optimize(fresh("qwen3_next")))
    assert ops_run_by(lambda: model(**batch())) >= {"gated_delta", "causal_conv", "rms_norm", "cross_entropy"}


def test_forwards_keep_their_signatures(monkeypatch):
    def signatures(model):
        return {path: inspect.signature(module.forward) for path, module in model.named_modules()}

    monkeypatch.setattr(linear, "SLOW_TYPES", {torch.bfloat16})
    model = pickle.loads(pickle.dumps(tensorlift.optimize(fresh("qwen3_moe"))))
    replaced = {path.rpartition(".")[2] for path, module in model.named_modules() if "forward" in vars(module)}
    assert replaced >= {"norm", "self_attn", "experts", "lm_head"}
    assert signatures(model) == signatures(fresh("qwen3_moe"))


@pytest.mark.filterwarnings("error:tensorlift leaves")
def test_optimised_experts_are_lifted_as_the_originals():
    model = tensorlift.optimize(fresh("qwen3_moe").eval())
    program = tensorlift.lift(model.model.layers[1].mlp, torch.randn(1, 5, model.config.hidden_size))
    assert {type(spec) for spec in program.specs} >= {tensorlift.ExpertLinearSpec, tensorlift.SwiGluSpec}
    assert not program.refusals


def test_trainer_with_accumulation(tmp_path):
    rows = [{name: x[0] for name, x in batch("right", 1, 20, pads).items()} for pads in range(1, 9)]
    arguments = TrainingArguments(
        tmp_path, max_steps=4, per_device_train_batch_size=2, gradient_accumulation_steps=2, logging_steps=1,
        learning_rate=1e-3, save_steps=2, use_cpu=True, report_to=[], disable_tqdm=True,
    )  # fmt: skip
    logs = []
    for model in (tensorlift.optimize(fresh("qwen3_next")), fresh("qwen3_next")):
        trainer = Trainer(model, arguments, train_dataset=rows)
        trainer.train()
        logs.append([x[name] for x in trainer.state.log_history[:-1] for name in ("loss", "grad_norm")])
    assert logs[0] == pytest.approx(logs[1], rel=1e-4)


@pytest.mark.parametrize("model_type", RECURRENT_TYPES)
@pytest.mark.parametrize("rows", [1, 2])
def test_padding_does_not_leak_into_the_state(model_type, rows):
    inputs = batch("left", rows, tokens=8)
    padded = tensorlift.optimize(fresh(model_type))(**inputs).logits
    assert_near(padded[:1, 3:], fresh(model_type)(inputs["input_ids"][:1, 3:]).logits, 1e-4)


@pytest.mark.parametrize("model_type", RECURRENT_TYPES)
@pytest.mark.parametrize("told_by", [None, "return_seq_idx", "return_flash_attn_kwargs"])
def test_packed_sequences_do_not_affect_each_other(model_type, told_by):
    first, second = (batch(rows=1, tokens=tokens)["input_ids"] for tokens in (3, 70))
    collate = DataCollatorWithFlattening(**{told_by: True} if told_by else {})
    packed = dict(collate([{"input_ids": x[0].tolist()} for x in (first, second)]), use_cache=False)
    model = tensorlift.optimize(fresh(model_type))
    loss = sum(model(x, labels=x).loss * (x.shape[1] - 1) for x in (first, second)) / 71
    expected = [loss, *torch.autograd.grad(loss, list(model.parameters()))]
    assert_same(loss_and_gradients(model, packed), expected)


def test_a_packing_is_read_from_the_text_row_of_multimodal_positions():
    model, ids = tensorlift.optimize(fresh("qwen3_5_text")), batch(rows=1, tokens=20)["input_ids"]
    positions = torch.cat([torch.arange(8), torch.arange(12)]).expand(4, 1, 20)
    assert_near(model(ids, position_ids=positions, use_cache=False).logits[:, 8:], model(ids[:, 8:]).logits, 1e-4)


def test_a_delta_rule_that_fails_its_probe_stays_with_pytorch():
    with pytest.warns(UserWarning, match="delta rule"):
        model = tensorlift.optimize(fresh("kimi_linear"))
    inputs = batch(tokens=9)
    assert_same(loss_and_gradients(model, inputs), loss_and_gradients(fresh("kimi_linear"), inputs))


def test_experts_whose_activation_is_replaced_go_to_pytorch_aloud():
    models, ids = (tensorlift.optimize(fresh("qwen3_moe")), fresh("qwen3_moe")), batch()["input_ids"]
    for model in models:
        model.model.layers[1].mlp.experts.act_fn = torch.nn.GELU()
    with pytest.warns(UserWarning, match="`act_fn` was replaced"):
        assert_near(*(model(ids).logits for model in models), 1e-4)


@pytest.mark.parametrize("cuts", [(63, 2, 65), (129, 1)])
def test_a_cache_carries_the_state(cuts):
    ids, model = batch(tokens=130)["input_ids"], tensorlift.optimize(fresh("qwen3_next").eval())
    cache = DynamicCache(config=model.config)
    with torch.no_grad():
        logits = torch.cat([model(part, cache=cache).logits for part in ids.split(cuts, 1)], 1)
        assert_near(logits, fresh("qwen3_next")(ids).logits, 1e-4)


@pytest.mark.parametrize("model_type", ["llama", *RECURRENT_TYPES])
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"prompt_lookup_num_tokens": 3}], ids=str)
def test_generate(model_type, options):
    inputs = batch("left", rows=1 if "prompt_lookup_num_tokens" in options else 2, tokens=12)
    del inputs["labels"]
    inputs["input_ids"][:, 8:] = inputs["input_ids"][:, 3:7]
    models = tensorlift.optimize(fresh(model_type)), fresh(model_type)
    assert torch.equal(*(x.eval().generate(**inputs, max_new_tokens=8, do_sample=False, **options) for x in models))


def test_a_new_length_compiles_no_kernel():
    model = tensorlift.optimize(fresh("qwen3_5_text"))
    loss_and_gradients(model, batch(tokens=64) | {"use_cache": False})
    before = len(launch._kernels)
    for rows, tokens in ((1, 2), (3, 17), (1, 256)):
        loss_and_gradients(model, batch(rows=rows, tokens=tokens) | {"use_cache": False})
    assert len(launch._kernels) == before


def test_float64_goes_to_pytorch_aloud():
    inputs = batch(tokens=9)
    with pytest.warns(UserWarning, match="torch.float64 on cpu"):
        actual = loss_and_gradients(tensorlift.optimize(fresh("qwen3_5_text")).double(), inputs)
    assert_same(actual, loss_and_gradients(fresh("qwen3_5_text").double(), inputs), 0)
