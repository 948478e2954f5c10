"""Trained adapters open in stock PEFT and here, whatever the checkpoint calls its layers or however it stores them."""

from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

import tensorlift
from benchmarks.small_models import small_model
from tensorlift.training.network import Network
from tensorlift.training.parts import parts_of
from tensorlift.training.ranks import Ranks
from tensorlift.training.settings import TrainingRecipe
from tensorlift.training.trainables import choose_trainables
from tests.frontend.test_adapter import assert_gives_logits_of
from tests.frontend.test_checkpoint import CONFIGS, save
from tests.support import assert_matches_eager, random_ids
from tests.training.support import finetune, metrics, tokenizer
from tests.training.test_finetune import WHOLE, stock_loss

# PEFT only warns of keys that it does not find.
pytestmark = pytest.mark.filterwarnings("ignore:Found unexpected", "error:Found missing|fan_in_fan_out")


def opened(auto, folder, adapter):
    return peft.PeftModel.from_pretrained(auto.from_pretrained(folder), adapter)


def test_gpt2_takes_lora(checkpoint, sums, tmp_path):
    folder, out = checkpoint("gpt2"), tmp_path / "out"
    finetune(folder, sums, out, *WHOLE, "--steps", 1)
    adapted = opened(AutoModelForCausalLM, folder, out)
    assert len(load_file(out / "adapter_model.safetensors")) == 2 * 4 * 2  # layers, matrices and factors
    assert_matches_eager(tensorlift.load(folder, adapter=out), adapted, random_ids(20))
    finetune(folder, sums, out, "--resume", "--steps", 2)
    first, second = metrics(out)
    assert second == pytest.approx(stock_loss(adapted, folder, sums).item(), rel=1e-5) and second < first


def test_other_still_covers_the_layers_of_gpt2(checkpoint):
    network = Network(checkpoint("gpt2"), Ranks())
    trainables = choose_trainables(network, TrainingRecipe(full=True, train=("other",)), {})
    assert [x.weight for x in trainables] == list(network.parts)


def test_the_parts_of_gpt2():
    parts = parts_of(small_model("gpt2", num_hidden_layers=1, n_inner=32))
    names = ["attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"]
    assert [parts[f"transformer.h.0.{x}.weight"] for x in names] == [("attention",), ("attention",), ("up",), ("down",)]


@pytest.mark.parametrize(
    ("model_type", "parts"), [("qwen3_5", "attention,down"), ("qwen3_5_moe", "gate,up,down,router,attention")]
)
def test_an_adapter_opens_on_the_published_class_and_on_its_text_model(sums, tmp_path, monkeypatch, model_type, parts):
    monkeypatch.setitem(CONFIGS[model_type]["text_config"], "vocab_size", 260)
    folder, out = save(tmp_path / "model", model_type, dtype=torch.float32), tmp_path / "out"
    tokenizer().save_pretrained(folder)
    finetune(folder, sums, out, "--steps", 1, "--batch-size", 2, "--lr", 0.1, "--held-out", 0, "--train", parts)
    for auto in AutoModelForImageTextToText, AutoModelForCausalLM:
        assert_gives_logits_of(opened(auto, folder, out), folder, out)


def test_an_adapter_that_the_first_release_saved_still_opens(tmp_path):
    """It has the text model's names."""
    folder, adapter = save(tmp_path, "qwen3_5_moe", dtype=torch.float32), Path(__file__).with_name("released_adapter")
    assert_gives_logits_of(opened(AutoModelForCausalLM, folder, adapter), folder, adapter)
