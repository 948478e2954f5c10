"""Which checkpoints the commands take for encoders. It reads only their small files."""

import pytest
from transformers.models.auto import modeling_auto

from tensorlift.checkpoint.pipeline import causal_types, holds_encoder
from tests.encoders import write_json


@pytest.mark.parametrize(
    ("model_type", "architecture", "last_module", "expected"),
    [
        ("bert", "BertModel", None, True),
        ("bert", "BertForMaskedLM", None, True),
        ("t5", "T5EncoderModel", None, True),
        ("qwen3", "Qwen3ForSequenceClassification", None, True),
        ("qwen3", "Qwen3ForCausalLM", "Pooling", True),
        ("bert", "BertModel", "Dense", True),
        ("qwen3", "Qwen3ForCausalLM", None, False),
        ("qwen3", "Qwen3ForCausalLM", "LogitScore", False),
        ("gpt2", "GPT2Model", None, False),
        ("gpt2", "GPT2DoubleHeadsModel", None, False),
    ],
)
def test_a_language_model_stays_one_unless_it_pools(tmp_path, model_type, architecture, last_module, expected):
    write_json(tmp_path / "config.json", {"model_type": model_type, "architectures": [architecture]})
    if last_module:
        modules = [{"path": "", "type": f"sentence_transformers.{x}"} for x in ("Transformer", last_module)]
        write_json(tmp_path / "modules.json", modules)
    assert holds_encoder(tmp_path) == expected


def test_the_causal_types_are_transformers_own():
    causal, masked = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    assert causal_types() == causal.keys() - masked.keys()
