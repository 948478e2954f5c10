"""Latent attention is absorbed and expanded again without changing what a Program means, or what a model can do."""

import numpy as np
import peft
import pytest
import torch

import tensorlift
from benchmarks.small_models import small_model
from tensorlift import reference
from tensorlift.compiler import traced
from tensorlift.compiler.latents import absorbed, expanded
from tensorlift.frontend.checkpoint import load_reference
from tensorlift.plan.statics import widened
from tensorlift.reference.contract import kl_divergences, relative_rms_error
from tensorlift.specs import Program
from tests.frontend.quantised_files import METHODS, quantise
from tests.latents import latent_attention, state_bytes
from tests.support import assert_matches_eager, eager_logits, random_ids, titled
from tests.test_quantised_checkpoints import assert_meets_contract

IDS = random_ids(150)
SIZES = dict(heads=3, group=2, latent=11, own=5, shared=3, value_size=7)


def latent_model(model_type="deepseek_v2", seed=0):
    return small_model(model_type, seed, num_hidden_layers=1, kv_lora_rank=64)


def logits(model):
    return model.sequence().commit(IDS, all_logits=True)


def test_both_rewrites_keep_the_meaning():
    sketch = latent_attention(6, "float32", **SIZES, softcap=2.0, sinks=True)
    narrow, constants = absorbed(sketch.program())
    wide, positions = expanded(narrow, constants.__getitem__)
    given = {x: widened(values) for x, values in sketch._weights.items()} | constants | {sketch.input: sketch.ids[None]}
    for program, group in (narrow, 6), (wide, 2):
        assert titled(program, "Attention")[0].group == group and Program.from_json(program.to_json()) == program
        np.testing.assert_allclose(reference.evaluate(program, given, 6)[0], sketch.value(), atol=1e-12)
    assert not titled(wide, "ExpertLinear") and len(positions) == len(wide.specs)
    assert absorbed(narrow) == (narrow, {})


def test_heads_that_choose_other_matrices_are_not_expanded():
    narrow, constants = absorbed(latent_attention(6, "float32", **SIZES).program())
    assert expanded(narrow, lambda x: constants[x][:, ::-1])[0] == narrow


@pytest.mark.parametrize("model_type", ["deepseek_v2", "minicpm3", "glm4_moe_lite"])
def test_a_model_caches_its_latent_through_an_update(model_type):
    module, other = (latent_model(model_type, seed) for seed in (0, 1))
    model = tensorlift.load(module)
    assert state_bytes(model) == 4 * (64 + module.config.qk_rope_head_dim)
    assert_matches_eager(model, module, IDS)
    model.update_weights(dict(other.named_parameters()))
    module.load_state_dict(dict(other.named_parameters()), strict=False)
    assert_matches_eager(model, module, IDS)


@pytest.mark.parametrize(("weights", "calibrate"), [("auto", False), ("int8", False), ("int4", True)])
def test_an_export_gives_the_same_bits(weights, calibrate, tmp_path):
    module = latent_model().bfloat16()
    model, in_bfloat16 = tensorlift.load(module, weights, calibrate=calibrate), eager_logits(module, IDS)
    model.save(tmp_path)
    opened = tensorlift.load(tmp_path)
    np.testing.assert_array_equal(logits(opened), logits(model))
    assert state_bytes(opened) == state_bytes(model) <= 2 * (64 + 32)
    exact = eager_logits(module.to(torch.float32), IDS)
    ours, theirs = (kl_divergences(x, exact).mean() for x in (logits(model), in_bfloat16))
    assert ours <= {"auto": theirs, "int8": 1e-3, "int4": 0.05}[weights]


@pytest.mark.parametrize(("weights", "limit"), [("auto", 1e-5), ("int8", 0.03)])
def test_an_export_of_the_expanded_form_is_absorbed_as_it_opens(weights, limit, tmp_path, monkeypatch):
    """Earlier releases wrote those."""
    with monkeypatch.context() as patch:
        patch.setattr(traced, "absorbed", lambda program: (program, {}))
        model = tensorlift.load(latent_model(), weights)
    model.save(tmp_path)
    opened = tensorlift.load(tmp_path)
    assert state_bytes(opened) == 4 * (64 + 8) < state_bytes(model)
    assert relative_rms_error(logits(opened), logits(model)) <= limit


def test_block_fp8_with_an_adapter_and_without(tmp_path):
    latent_model("deepseek_v3").save_pretrained(tmp_path / "plain")
    folder, twin = quantise(tmp_path / "plain", tmp_path / "model", METHODS["fp8 block"], r".*\.(kv_b|o)_proj\.weight")
    assert_meets_contract(model := tensorlift.load(folder), twin)
    assert state_bytes(model) == 4 * (64 + 8)
    config = peft.LoraConfig(init_lora_weights=False, target_modules=["kv_b_proj"])
    peft.get_peft_model(load_reference(twin, torch.float32), config).save_pretrained(adapter := tmp_path / "adapter")
    with pytest.warns(UserWarning, match="changes 1 of its"):
        assert_meets_contract(adapted := tensorlift.load(folder, adapter=adapter), twin, adapter)
    assert state_bytes(adapted) == state_bytes(model)


def test_a_model_drafts_for_itself_on_its_latents():
    model, prompt = tensorlift.load(latent_model("minicpm3"), draft="self"), IDS[:130].tolist()
    drafted = model.generate(prompt, 20, decode="draft", draft="self", draft_width=3, temperature=0)
    assert drafted.token_ids == model.generate(prompt, 20, decode="causal", temperature=0).token_ids
    assert drafted.timings.accepted_tokens > 0
