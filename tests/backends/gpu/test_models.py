"""Whole models against transformers, and decoding on the device."""

import numpy as np
import pytest

import tensorlift
from tensorlift import TensorliftError
from tensorlift.reference.contract import FLOAT32_LIMIT, relative_rms_error
from tensorlift.runtime.engine import Work
from tests.previews import plain_preview, small_previewer
from tests.support import eager_logits, random_ids, small_model

SMALL = {"vocab_size": 45, "hidden_size": 30, "num_attention_heads": 2, "num_key_value_heads": 1}
EXPERTS = {"num_hidden_layers": 1, "num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 13}
DELTA = {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "shared_expert_intermediate_size": 11}
HYBRID = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
MODULES = {
    "dense": lambda: small_model(num_hidden_layers=1, intermediate_size=21, tie_word_embeddings=True, **SMALL),
    "moe": lambda: small_model("qwen3_moe", **SMALL | EXPERTS),
    "hybrid": lambda: small_previewer(**SMALL | EXPERTS | DELTA | HYBRID),
}
IDS = random_ids(40, 45)


@pytest.fixture(scope="module")
def loaded():
    pytest.importorskip("triton")
    modules = {name: make() for name, make in MODULES.items()}
    return {name: (tensorlift.load(module, device="cuda", context=64), module) for name, module in modules.items()}


@pytest.mark.parametrize("kind", MODULES)
def test_the_float32_contract_in_prefill_decode_and_rewind(loaded, kind):
    model, module = loaded[kind]
    sequence, expected = model.sequence(), eager_logits(module, IDS)
    prefill = sequence.commit(IDS[:35], all_logits=True, rewindable=1)
    drafted = sequence.commit([IDS[35], 1, 2], all_logits=True)
    sequence.rewind(35)
    decoded = [sequence.commit([token]) for token in IDS[35:37]]
    np.testing.assert_array_equal(drafted[0], decoded[0])
    assert sequence.computed_tokens == 40
    assert relative_rms_error(prefill, expected[:35]) <= FLOAT32_LIMIT
    assert relative_rms_error(np.array(decoded), expected[35:37]) <= FLOAT32_LIMIT


def test_a_preview_shares_a_pass_and_leaves_no_trace(loaded):
    (model, module), prefix, block = loaded["hybrid"], IDS[:2].tolist(), IDS[2:6].tolist()
    engine, states = model.engine, [loaded["hybrid"][0].engine.new_state() for _ in range(2)]
    first = engine.to_host(engine.run([Work(states[0], prefix, 0), Work(states[1], block, 4, previews=True)]))
    assert relative_rms_error(first, plain_preview(module, [], block)) <= FLOAT32_LIMIT
    second = engine.to_host(engine.run([Work(states[0], block, 4, previews=True), Work(states[1], prefix, 2)]))
    assert relative_rms_error(second[:4], plain_preview(module, prefix, block)) <= FLOAT32_LIMIT
    third = engine.to_host(engine.run([Work(states[0], block[:1], 1)]))
    assert relative_rms_error(np.vstack([second[4:], third]), eager_logits(module, IDS[:3])) <= FLOAT32_LIMIT


def test_drafts_are_verified_and_sampled_on_the_device(loaded):
    model, _ = loaded["dense"]
    options = {"temperature": 0.05, "seed": 1, "top_p": 0.9, "frequency_penalty": 0.1}
    plain = model.generate([3, 4, 3], 5, decode="causal", **options)
    drafted = model.generate([3, 4, 3], 5, draft=model, draft_width=3, **options)
    assert drafted.token_ids == plain.token_ids and drafted.timings.drafted_tokens
    with pytest.raises(TensorliftError, match="no preview weights"):
        model.sequence().preview([1])
