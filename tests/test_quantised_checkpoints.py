"""Published formats from the folder to the logits. tests/frontend/test_quantised.py checks their weights."""

import json

import numpy as np
import peft
import pytest
import torch
from typer.testing import CliRunner

import tensorlift
from tensorlift.cli import app
from tensorlift.errors import TensorliftError
from tensorlift.frontend.checkpoint import load_reference
from tensorlift.frontend.eager import eager_logits
from tensorlift.reference.contract import kl_divergences
from tensorlift.runtime.sequence import Sequence
from tests.frontend.quantised_files import FUSED_EXPERTS, GPT_OSS, METHODS, quantise, save_plain
from tests.support import logits_in_chunks, random_ids

IDS = random_ids(120)
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
# The other methods store the same kinds of matrix in other layouts.
DISTINCT = ["awq", "fp8 block", "modelopt fp8", "compressed nvfp4", "compressed mxfp8", "gptq int8 act-order"]
DISTINCT += ["compressed int4", "compressed int4 channel", "compressed int8 packed", "compressed int8 channel"]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_plain(tmp_path_factory.mktemp("llama"), attention_bias=True, tie_word_embeddings=True)


def assert_meets_contract(model, twin, adapter=None):
    """int8's allowance, against transformers on the weights that the format's own library dequantised."""
    (expected,) = eager_logits(twin, "float32", [IDS.tolist()], adapter=adapter)
    (rounded,) = eager_logits(twin, "bfloat16", [IDS.tolist()], bits=8, adapter=adapter)
    whole = model.sequence().commit(IDS, all_logits=True)
    assert kl_divergences(whole, expected).mean() <= 2 * kl_divergences(rounded, expected).mean()
    np.testing.assert_array_equal(logits_in_chunks(model, IDS, [40, 2, 1, 1]), whole)


def coded_matmuls(model):
    """A matrix that was widened would run on a float32 kernel."""
    return sum("matmul" in x.kernel and "float32" not in x.kernel for x in model.engine.image.calls)


@pytest.mark.parametrize("method", DISTINCT)
def test_a_published_format_meets_the_contract(llama, tmp_path, method):
    folder, twin = quantise(llama, tmp_path / "model", METHODS[method])
    assert_meets_contract(model := tensorlift.load(folder, threads=1), twin)
    assert coded_matmuls(model) >= 8


def test_gpt_oss_runs_in_its_published_layout(tmp_path):
    plain = save_plain(tmp_path / "plain", "gpt_oss", **EXPERTS)
    folder, twin = quantise(plain, tmp_path / "model", GPT_OSS, FUSED_EXPERTS)
    assert_meets_contract(model := tensorlift.load(folder, threads=1), twin)
    assert coded_matmuls(model) == 4


@pytest.mark.parametrize(
    ("model_type", "method"), [("mixtral", "modelopt nvfp4"), ("phi3", "gptq int4 act-order"), ("qwen3_next", "awq")]
)
def test_stacked_and_fused_matrices_run(tmp_path, model_type, method):
    plain = save_plain(tmp_path / "plain", model_type, **EXPERTS)
    folder, twin = quantise(plain, tmp_path / "model", METHODS[method])
    assert_meets_contract(model := tensorlift.load(folder, threads=1), twin)
    assert coded_matmuls(model) >= 8


def test_an_adapter_on_a_quantised_base_runs_with_a_notice(llama, tmp_path):
    folder, twin = quantise(llama, tmp_path / "model", METHODS["awq"])
    config = peft.LoraConfig(init_lora_weights=False, target_modules=["up_proj", "q_proj"])
    peft.get_peft_model(load_reference(twin, torch.float32), config).save_pretrained(adapter := tmp_path / "adapter")
    with pytest.warns(UserWarning, match="changes 4 of its int4 matrices"):
        assert_meets_contract(tensorlift.load(folder, adapter=adapter, threads=1), twin, adapter)


def test_verify_gives_int8s_allowance_and_new_weights_are_refused(llama, tmp_path, monkeypatch):
    folder, twin = quantise(llama, tmp_path / "model", METHODS["awq"])

    def verify():
        return json.loads(CliRunner().invoke(app, ["verify", str(folder), "--tokens", "100", "--json"]).stdout)

    assert verify().items() >= {"passed": True, "dtype": "int8"}.items()
    commit = Sequence.commit
    monkeypatch.setattr(Sequence, "commit", lambda *arguments, **options: commit(*arguments, **options) * 1.2)
    assert not verify()["passed"]

    with pytest.raises(TensorliftError, match=r"update_weights.* int4"):
        tensorlift.load(folder).update_weights(load_reference(twin, torch.float32).state_dict())
    arguments = ["finetune", folder, folder / "config.json", "--out", tmp_path / "out"]
    with pytest.raises(TensorliftError, match="quantised to int4 in groups of 32, and fine-tuning needs"):
        CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
