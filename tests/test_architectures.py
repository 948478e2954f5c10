"""Small models of many types against transformers, with every weight and persistent buffer perturbed."""

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoModelForImageTextToText

import tensorlift
from benchmarks.encoder_contract import HEADS, encoder_fault, save_encoder
from benchmarks.small_models import WINDOW, perturbed, small_config, small_encoder, small_model
from tensorlift import Mask, RefusedError
from tests.support import assert_matches_eager, random_ids, titled

TOKENS = 150
WINDOWED = {"use_sliding_window": True, "sliding_window": WINDOW}
ATTENTION = {"Attention"}
EXPERTS = {"Attention", "TopK", "ExpertLinear"}
HYBRID = {"Attention", "CausalConv", "L2Norm", "GatedDelta"}


def two_layers(*kinds):
    return {"num_hidden_layers": 2} | ({"layer_types": list(kinds)} if kinds else {})


PLAIN = two_layers()
ONE = {"num_hidden_layers": 1}
FULL = two_layers("full_attention", "full_attention")
MIXED = two_layers("sliding_attention", "full_attention")
LINEAR = two_layers("linear_attention", "full_attention")

# For each type: the specs that it must become, and what turns its features on.
TYPES = {
    "llama": (ATTENTION, PLAIN),
    "mistral": (ATTENTION, PLAIN),
    "qwen2": (ATTENTION, MIXED | WINDOWED),
    "qwen3": (ATTENTION, MIXED | WINDOWED),
    "gemma": (ATTENTION, PLAIN),
    "gemma2": (ATTENTION, MIXED | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0}),
    "gemma3_text": (ATTENTION, MIXED),
    "phi3": (ATTENTION, PLAIN | {"sliding_window": WINDOW, "partial_rotary_factor": 0.75}),
    "granite": (ATTENTION, PLAIN | {"attention_multiplier": 0.3, "residual_multiplier": 0.2, "logits_scaling": 6.0}),
    "olmo2": (ATTENTION, PLAIN),
    "smollm3": (ATTENTION, FULL | {"no_rope_layers": [1, 0]}),
    "gpt2": (ATTENTION | {"LayerNorm"}, {"n_layer": 2, "scale_attn_by_inverse_layer_idx": True}),
    "gpt_neox": (ATTENTION | {"LayerNorm"}, PLAIN),
    "lfm2": (ATTENTION | {"CausalConv"}, two_layers("conv", "full_attention") | {"conv_bias": True}),
    "mixtral": (EXPERTS, PLAIN | {"sliding_window": WINDOW}),
    "qwen2_moe": (EXPERTS, MIXED | WINDOWED),
    "qwen3_moe": (EXPERTS, PLAIN | {"norm_topk_prob": True}),
    "olmoe": (EXPERTS, PLAIN | {"clip_qkv": 0.5}),
    "granitemoe": (EXPERTS, PLAIN),
    "gpt_oss": (EXPERTS, MIXED | {"swiglu_limit": 0.5}),
    "qwen3_next": (EXPERTS | HYBRID, LINEAR),
    "qwen3_5_text": (HYBRID, LINEAR),
    "qwen3_5_moe_text": (EXPERTS | HYBRID, LINEAR),
    # Latent attention, and sigmoid routing with a bias, groups and a scale.
    "deepseek_v3": (EXPERTS, PLAIN),
    # Interleaved RoPE and a parallel residual.
    "cohere": (ATTENTION | {"Rope"}, PLAIN),
    # A ReLU² MLP.
    "nemotron": (ATTENTION, PLAIN),
    "bloom": (ATTENTION, {"n_layer": 1}),
    "llama4_text": (EXPERTS, PLAIN),
    # Experts sorted by their rows.
    "jetmoe": (EXPERTS, ONE),
    # Positions that are a running sum.
    "roberta": (ATTENTION | {"Scan"}, ONE),
    # Loops over tokens.
    "mamba": ({"CausalConv", "Scan"}, ONE),
    "rwkv": ({"Scan"}, PLAIN),
    # Chunked recurrences.
    "mamba2": ({"CausalConv", "Scan"}, ONE),
    "kimi_linear": ({"Attention", "Scan"}, LINEAR),
    "minimax": ({"Attention", "Scan"}, LINEAR | {"block_size": 32}),
}


@pytest.mark.parametrize("model_type", TYPES)
def test_the_float32_contract(model_type, tmp_path):
    expected_specs, options = TYPES[model_type]
    module = small_model(model_type, **options)
    model = tensorlift.load(module, threads=2)
    assert {spec.title for spec in model.program.specs} >= expected_specs
    if "sliding_attention" in options.get("layer_types", ()) or "sliding_window" in options:
        assert titled(model.program, "Attention")[0].mask.window == WINDOW
    assert_matches_eager(model, module, random_ids(TOKENS))
    model.save(tmp_path)  # It raises unless the export passes the checks that opening makes.


# For each encoder: its head, its first layer's mask, the specs that it must become, and what turns its features on.
ENCODERS = {
    "bert": ("classifier", Mask(), {"LayerNorm", "Pool"}, ONE),
    # Positions that are a running sum.
    "xlm-roberta": ("tagger", Mask(), {"Scan"}, ONE),
    "modernbert": ("embedder", Mask(window=13, ahead=13), {"Rope"}, MIXED),
    # Buckets of distances: with a learned bias, and with one from the contents of queries and keys.
    "mpnet": ("embedder", Mask(), {"Pool"}, ONE),
    "deberta-v2": ("tagger", Mask(), {"ExpertLinear"}, ONE),
    # It picks the last token that is no padding.
    "qwen3": ("classifier", Mask(True), {"Scan", "Pool"}, ONE),
}


@pytest.mark.parametrize("model_type", ENCODERS)
def test_an_encoders_float32_contract(model_type, tmp_path):
    head, mask, expected_specs, options = ENCODERS[model_type]
    module = small_encoder(model_type, HEADS[head], **options)
    encoder = tensorlift.load_encoder(save_encoder(module, tmp_path / "checkpoint"), threads=2)
    assert {spec.title for spec in encoder.program.specs} >= expected_specs
    assert titled(encoder.program, "Attention")[0].mask == mask
    assert encoder_fault(encoder, module) is None
    encoder.save(tmp_path / "export")


def test_the_context_ends_where_an_encoder_turns_to_sparse_attention(tmp_path):
    module = small_encoder("big_bird", num_hidden_layers=1, block_size=4)
    with pytest.warns(UserWarning, match="The context is 44 tokens"):
        encoder = tensorlift.load_encoder(save_encoder(module, tmp_path))
    assert encoder_fault(encoder, module) is None


def with_rope(**parameters):
    return small_model("llama", num_hidden_layers=1, rope_parameters={"rope_theta": 1e4} | parameters)


@pytest.mark.parametrize(
    ("parameters", "context"),
    [
        ({"rope_type": "linear"}, 512),
        ({"rope_type": "yarn"}, 512),
        ({"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}, 512),
        # Past its original length, it turns the earlier positions by other angles too.
        ({"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [4.0] * 8}, 128),
    ],
)
def test_scaled_rope(parameters, context):
    module = with_rope(factor=4.0, original_max_position_embeddings=128, **parameters)
    model = tensorlift.load(module)
    assert model.context == context
    assert_matches_eager(model, module, random_ids(min(TOKENS, context)))


def test_a_rope_that_branches_on_its_positions_is_refused():
    with pytest.raises(RefusedError, match=r"modeling_rope_utils\.py:\d+"):
        tensorlift.load(with_rope(rope_type="dynamic", factor=2.0))


def test_a_routers_bias_counts():
    module, ids = small_model("deepseek_v3", num_hidden_layers=2), random_ids(20)
    (bias,) = (buffer for name, buffer in module.named_buffers() if "bias" in name)
    bias.copy_(torch.randn(len(bias), generator=torch.Generator().manual_seed(0)))
    assert_matches_eager(tensorlift.load(module), module, ids)


def test_sparse_attention_runs_as_far_as_it_is_plain():
    module = small_model("deepseek_v32", num_hidden_layers=1, index_topk=40)
    with pytest.warns(UserWarning, match="The context is 40 tokens"):
        model = tensorlift.load(module)
    assert_matches_eager(model, module, random_ids(40))


@pytest.mark.parametrize("model_type", ["gemma3", "qwen3_5"])
def test_the_text_model_of_a_sharded_multimodal_checkpoint(model_type, tmp_path):
    torch.manual_seed(0)
    config = small_config(CONFIG_MAPPING[model_type]())
    module = perturbed(AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval())
    module.save_pretrained(tmp_path, max_shard_size="2MB")
    assert_matches_eager(tensorlift.load(tmp_path), module, random_ids(40))
