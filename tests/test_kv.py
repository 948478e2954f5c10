"""`load(kv="int8")`, and whole models whose layers share keys and values."""

import pickle

import numpy as np
import pytest

import tensorlift
from tensorlift import TensorliftError
from tensorlift.reference.contract import relative_rms_error
from tests.support import assert_matches_eager, logits_in_chunks, random_ids, small_model

IDS = random_ids(140)


def logits(model):
    return model.sequence().commit(IDS, all_logits=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    small_model(num_hidden_layers=1, head_dim=32).save_pretrained(path := tmp_path_factory.mktemp("model"))
    return path


def test_it_is_part_of_the_caches_key_and_of_a_pickle(folder):
    plain, model = (tensorlift.load(folder, threads=1, kv=kv) for kv in ("auto", "int8"))
    whole = logits(model)
    assert 0 < relative_rms_error(whole, logits(plain)) < 2**-6
    assert model.engine.image.pools[0].page_bytes < plain.engine.image.pools[0].page_bytes / 3
    assert all(model.engine.image.stages[x] == plain.engine.image.stages[x] for x in ("program", "weights"))
    np.testing.assert_array_equal(logits_in_chunks(pickle.loads(pickle.dumps(model)), IDS, [1, 2, 125, 1]), whole)


def test_an_export_takes_it_when_loaded(folder, tmp_path):
    (model := tensorlift.load(folder, threads=1, kv="int8")).save(tmp_path)
    np.testing.assert_array_equal(logits(tensorlift.load(tmp_path, kv="int8")), logits(model))
    np.testing.assert_array_equal(logits(tensorlift.load(tmp_path)), logits(tensorlift.load(folder)))


def test_new_weights_and_a_models_own_copy_use_the_same_pages():
    first, second = (small_model(seed=seed, num_hidden_layers=1, hidden_size=66) for seed in (0, 1))
    model = tensorlift.load(first, threads=1, kv="int8")
    model.update_weights(second.state_dict())
    np.testing.assert_array_equal(logits(model), logits(tensorlift.load(second, threads=1, kv="int8")))
    drafted, plain = model.generate([5, 6, 7], 24, draft="self"), model.generate([5, 6, 7], 24, decode="causal")
    assert drafted.token_ids == plain.token_ids


def test_calibrated_weights_do_not_depend_on_it(tmp_path):
    module = small_model(num_hidden_layers=1, hidden_size=66, max_position_embeddings=160)
    for kv in "auto", "int8":
        tensorlift.load(module, "int4", threads=1, calibrate=True, kv=kv).save(tmp_path / kv)
    (first,), (second,) = (list((tmp_path / kv).glob("*.safetensors")) for kv in ("auto", "int8"))
    assert first.read_bytes() == second.read_bytes()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kv": "int4"}, "kv must be 'auto' or 'int8', not 'int4'"),
        ({"kv": None}, "kv must be"),
        ({"kv": "int8", "device": "cuda"}, "kv='int8' works only on the CPU"),
    ],
)
def test_refusals_come_before_the_model_is_looked_for(options, message):
    with pytest.raises(TensorliftError, match=message):
        tensorlift.load("no-such-folder", **options)


@pytest.mark.parametrize("model_type", ["gemma3n_text", "gemma4_text"])
def test_a_model_whose_last_layers_share(model_type):
    kinds = ["sliding_attention", "full_attention"] * 2
    module = small_model(model_type, num_hidden_layers=4, layer_types=kinds, num_kv_shared_layers=2)
    model = tensorlift.load(module, threads=1)
    kernels = [call.kernel.partition("_")[0] for call in model.engine.image.calls]
    assert (kernels.count("attention"), kernels.count("store")) == (4, 2)
    assert_matches_eager(model, module, IDS)
