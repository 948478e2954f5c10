import copy
import inspect
import multiprocessing
import pickle
import shutil
from concurrent.futures import ProcessPoolExecutor

import pytest
from huggingface_hub import constants
from peft import LoraConfig, get_peft_model

import tensorlift
from tensorlift import TensorliftError, pickling
from tensorlift.backends.cpu import system
from tests.support import small_model

PROMPT = [5, 6, 7]


def reply(model):
    return model.generate(PROMPT, 8).token_ids


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("checkpoints")
    for name, seed in ("first", 0), ("second", 1):
        small_model(seed=seed).save_pretrained(root / name)
    return root


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved / "first", tmp_path / "model")


@pytest.mark.parametrize("method", [x for x in ("spawn", "fork") if x in multiprocessing.get_all_start_methods()])
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_worker_gives_the_same_reply(folder, method):
    model = tensorlift.load(folder, threads=2)
    expected = reply(model)
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        assert pool.submit(tensorlift.Model.generate, model, PROMPT, 8).result().token_ids == expected


def test_options_and_changed_attributes_survive_in_another_directory(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    model = tensorlift.load("model", weights="int8", context=64)
    whole = reply(model)
    model.stop_ids, model.note = frozenset(whole[-1:]), "mine"
    data = pickle.dumps(model)
    monkeypatch.chdir(folder)
    monkeypatch.setattr(system, "default_threads", lambda: 3)
    again = pickle.loads(pickle.dumps(pickle.loads(data)))
    assert len(data) < 2000 and (again.context, again.note, again.engine.threads) == (64, "mine", 3)
    assert reply(again) == reply(model) != whole
    assert again.engine.weight_bytes == model.engine.weight_bytes
    assert pickle.loads(pickle.dumps(tensorlift.load(folder, threads=1))).engine.threads == 1


def test_no_argument_of_load_is_forgotten(folder):
    _, (_, load, _, where, _), _ = tensorlift.load(folder).__reduce__()
    left_out = inspect.signature(tensorlift.load).parameters.keys() - load.keywords.keys() - where.keys()
    assert left_out == {"hub_id_or_folder", "progress", "tokenizer", "stop_ids"}


def test_files_count_by_their_contents(folder, saved, tmp_path, monkeypatch):
    model = tensorlift.load(folder)
    data = pickle.dumps(model)
    shutil.copy(saved / "first/model.safetensors", folder)
    assert reply(pickle.loads(pickle.dumps(model))) == reply(pickle.loads(data)) == reply(model)
    shutil.copy(saved / "second/model.safetensors", folder)
    with pytest.raises(TensorliftError, match=r"since the model was pickled \(model.safetensors\)"):
        pickle.loads(data)
    monkeypatch.setenv("TENSORLIFT_CACHE", str(tmp_path / "empty"))
    with pytest.raises(TensorliftError, match=r"since the model was loaded \(model.safetensors\)"):
        pickle.dumps(model)


def test_an_adapter_goes_along_and_must_not_change(folder, tmp_path):
    config = LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    get_peft_model(small_model(), config).save_pretrained(tmp_path / "adapter")
    model = tensorlift.load(folder, adapter=tmp_path / "adapter")
    data = pickle.dumps(model)
    assert (pickle.loads(data).sequence().commit(PROMPT) == model.sequence().commit(PROMPT)).all()
    get_peft_model(small_model(seed=1), config).save_pretrained(tmp_path / "adapter")
    with pytest.raises(TensorliftError, match=r"adapter/adapter_model\.safetensors"):
        pickle.loads(data)


def test_a_hub_model_stays_at_its_commit(saved, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "is_offline_mode", lambda: True)
    storage = tmp_path / "models--org--name"
    for name, commit in ("first", "a" * 40), ("second", "b" * 40):
        shutil.copytree(saved / name, storage / "snapshots" / commit)
    (storage / "refs").mkdir()
    (storage / "refs/main").write_text("a" * 40)
    model = tensorlift.load("org/name")
    (storage / "refs/main").write_text("b" * 40)
    assert reply(pickle.loads(pickle.dumps(model))) == reply(model) != reply(tensorlift.load("org/name"))


def test_a_copy_shares_the_weights_and_a_deep_copy_has_its_own(folder):
    model = tensorlift.load(folder)
    before, shallow, deep = reply(model), copy.copy(model), copy.deepcopy(model)
    model.update_weights(small_model(seed=1).state_dict())
    assert reply(shallow) == reply(model) != reply(deep) == before
    for updated in model, shallow:
        with pytest.raises(TensorliftError, match="after update_weights"):
            pickle.dumps(updated)
    deep.engine = model.engine
    with pytest.raises(TensorliftError, match="was replaced"):
        pickle.dumps(deep)


def test_a_module_and_a_later_format_are_refused():
    model = tensorlift.load(small_model())
    assert copy.copy(model).engine is model.engine
    with pytest.raises(TensorliftError, match="no checkpoint"):
        pickle.dumps(model)
    with pytest.raises(TensorliftError, match="format 2"):
        pickling.unpickled(2)
