"""A GPU has no kernels for a latent's wide head, so it runs the expanded form."""

import pytest

import tensorlift
from benchmarks.small_models import small_model
from tensorlift.reference.contract import FLOAT32_LIMIT, relative_rms_error
from tests.latents import latent_attention, state_bytes
from tests.support import eager_logits, random_ids


def test_latent_attention_is_expanded_with_a_notice(target):
    sketch = latent_attention(5, "float32", heads=2, group=2, latent=9, own=5, shared=3, value_size=7)
    assert "attention_float32" in sketch.check(target)
    (notice,) = sketch.notices
    assert "caches its expanded keys and values, 2.5 times the latent's size" in notice


def test_a_model_and_its_export_run_with_a_latent_wider_than_any_head(tmp_path):
    sizes = dict(kv_lora_rank=260, qk_nope_head_dim=40, v_head_dim=40)
    module, other = (small_model("minicpm3", seed, num_hidden_layers=1, **sizes) for seed in (0, 1))
    on_cpu, ids = tensorlift.load(module, context=64), random_ids(5)
    on_cpu.save(tmp_path)
    assert state_bytes(on_cpu) == 4 * (260 + 8)
    for source in tmp_path, module:
        with pytest.warns(UserWarning, match="expanded keys and values"):
            model = tensorlift.load(source, device="cuda", context=64)
        error = relative_rms_error(model.sequence().commit(ids, all_logits=True), eager_logits(module, ids))
        assert error <= FLOAT32_LIMIT
    model.update_weights(other.state_dict())
    assert relative_rms_error(model.sequence().commit(ids, all_logits=True), eager_logits(other, ids)) <= FLOAT32_LIMIT
