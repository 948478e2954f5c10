"""A saved model opens as the same model."""

import copy
import os
import pickle
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import tensorlift
from tensorlift import TensorliftError
from tensorlift.backends.cpu.targets import select_target
from tensorlift.checkpoint.coded import BY_ROW
from tensorlift.exports import writing
from tensorlift.exports.bits import pack_bits, unpack_bits
from tensorlift.exports.reading import Export
from tensorlift.exports.tensors import as_tensors, read_coded
from tensorlift.reference.contract import relative_rms_error
from tensorlift.weights.store import Placed, in_panels
from tensorlift.weights.unpacking import unpacked
from tests.formats import FORMATS, random_coded
from tests.previews import small_previewer
from tests.support import random_ids, small_model

IDS = random_ids(40)
RELEASED = Path(__file__).with_name("format1")
HELLO = [{"role": "user", "content": "Hello"}]


def logits(model, ids=IDS):
    return model.sequence().commit(ids, all_logits=True)


def reopened(model, folder, **options):
    model.save(folder)
    return tensorlift.load(folder, threads=1, **options)


def contents(folder):
    return {x.name: x.read_bytes() for x in folder.iterdir()}


@pytest.fixture(scope="module")
def module():
    return small_model("phi3", num_hidden_layers=1, tie_word_embeddings=True).bfloat16()


@pytest.fixture(scope="module")
def model(module):
    return tensorlift.load(module, threads=1, context=64)


@pytest.fixture(scope="module")
def saved(model, tmp_path_factory):
    model.save(folder := tmp_path_factory.mktemp("saved"))
    return folder


@given(st.sampled_from([np.uint8, np.int8]).flatmap(lambda x: arrays(x, st.integers(1, 40))), st.integers(0, 7))
def test_integers_take_their_own_bits_and_lose_none(values, shift):
    packed = pack_bits(values >> shift)
    assert packed.shape[1] <= 8 - shift
    np.testing.assert_array_equal(unpack_bits(packed, len(values)), values >> shift)


@pytest.mark.parametrize("name", FORMATS)
def test_a_publishers_codes_come_back_from_the_panels_and_the_files(name):
    cubes, target = [random_coded(FORMATS[name], 2, 37, 320, seed=seed) for seed in range(2)], select_target()
    place = Placed.of(0, cubes, None)
    packed = np.concatenate([x.view(np.uint8).ravel() for x in in_panels(target, None, cubes, place, None)])
    for cube, found in zip(cubes, unpacked(packed, place, 2, target), strict=True):
        stored = read_coded("w", cube.format, cube.shape, dict(as_tensors("w", found)).__getitem__)
        for field in (*BY_ROW, "order"):
            expected, actual = getattr(cube, field), getattr(stored, field)
            assert actual is expected is None or (actual.dtype, actual.tobytes()) == (
                expected.dtype,
                expected.tobytes(),
            )


def test_an_export_gives_the_same_bits_and_can_be_saved_again(model, saved, tmp_path):
    again = tensorlift.load(saved, threads=1)
    np.testing.assert_array_equal(logits(again), logits(model))
    np.testing.assert_array_equal(logits(pickle.loads(pickle.dumps(again))), logits(model))
    again.save(tmp_path / "again")
    assert contents(tmp_path / "again") == contents(saved)
    assert len({x.stat().st_mode for x in saved.iterdir()}) == 1


@pytest.mark.parametrize(
    ("model_type", "options", "weights"),
    [
        ("gpt_oss", {"layer_types": ["sliding_attention"]}, "int4"),
        ("gpt2", {}, "int8"),
        ("mamba", {}, "auto"),
    ],
)
def test_other_kinds_of_model(model_type, options, weights, tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "SHARD_BYTES", 20_000)
    model = tensorlift.load(small_model(model_type, num_hidden_layers=1, **options), weights, threads=1, context=64)
    np.testing.assert_array_equal(logits(reopened(model, tmp_path)), logits(model))
    assert Export(tmp_path, "").manifest.shards > 1


def test_a_block_diffusion_model_keeps_its_previews(tmp_path):
    module = small_previewer(layer_types=["linear_attention", "full_attention"], num_hidden_layers=2)
    module.config.mask_token_id, module.config.block_size = 7, 4
    model = tensorlift.load(module, threads=1, context=64)
    again = reopened(model, tmp_path)
    assert again.modes.blocks == model.modes.blocks and again.modes.blocks.block_size == 4
    first, second = (x.generate(IDS[:5].tolist(), 8, decode="denoise").token_ids for x in (model, again))
    assert first == second


def test_it_saves_the_weights_and_stop_ids_that_it_holds(module, tmp_path):
    trained = copy.deepcopy(module)
    model = tensorlift.load(trained, threads=1, context=64)
    before = logits(model)
    with torch.no_grad():
        for parameter in trained.parameters():
            parameter.mul_(1.5)
    np.testing.assert_array_equal(logits(reopened(model, tmp_path / "before")), before)
    copy.copy(model).update_weights(trained.state_dict())
    model.stop_ids = frozenset({5, 10**6})
    after = reopened(model, tmp_path / "after")
    np.testing.assert_array_equal(logits(after), logits(model))
    assert after.stop_ids == {5} and not np.allclose(logits(after), before)


def test_a_16_bit_export_can_be_quantised_and_shortened(module, saved, tmp_path):
    quantised = tensorlift.load(saved, "int8", threads=1, context=40)
    assert quantised.context == 40
    np.testing.assert_array_equal(logits(quantised), logits(tensorlift.load(module, "int8", threads=1, context=40)))
    np.testing.assert_array_equal(logits(reopened(quantised, tmp_path, weights="int8")), logits(quantised))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"context": 65}, "context cannot be 65 tokens: .* exported with 64"),
        ({"weights": "int8"}, "weights cannot be 'int8': .* exported as int4"),
        ({"long_rope": True}, "long_rope is chosen when exporting"),
        ({"adapter": Path(__file__).parents[1] / "training/released_adapter"}, "adapter cannot be merged"),
    ],
)
def test_an_option_that_an_export_cannot_honour_is_refused(options, message):
    with pytest.raises(TensorliftError, match=message):
        tensorlift.load(RELEASED, **options)


def test_saving_never_overwrites_and_a_failure_leaves_nothing(model, saved, tmp_path):
    before = contents(saved)
    for taken in saved, saved / "program.json":
        with pytest.raises(TensorliftError, match="never overwrites"):
            model.save(taken)
    assert contents(saved) == before

    def interrupt(stage, done, total):
        if done:
            raise KeyboardInterrupt

    for folder in tmp_path, tmp_path / "new":
        with pytest.raises(KeyboardInterrupt):
            model.save(folder, progress=interrupt)
        assert not list(tmp_path.iterdir())

    (folder := tmp_path / "raced").mkdir()
    with pytest.raises(TensorliftError, match="other files have appeared"):
        model.save(folder, progress=lambda *_: (folder / "program.json").write_text("mine"))
    assert contents(folder) == {"program.json": b"mine"}


def test_the_first_format_still_opens():
    model = tensorlift.load(RELEASED, threads=1)
    assert relative_rms_error(logits(model, model.encode(HELLO))[-1], np.load(RELEASED.with_suffix(".npy"))) < 0.03
    with pytest.raises(TensorliftError, match="cannot change an export"):
        model.update_weights({})


def test_it_runs_on_another_target_without_torch_or_a_cache(tmp_path):
    script = f"""
import importlib.metadata, sys
missing = "torch", "transformers", "gguf", "sentencepiece", "google"
sys.modules.update(dict.fromkeys(missing))
installed = importlib.metadata.version
importlib.metadata.version = lambda name: installed("no such package" if name in missing else name)
import numpy, tensorlift, tensorlift.cli, tensorlift.server.listener
model = tensorlift.load({str(RELEASED)!r}, threads=1)
numpy.save({str(tmp_path / "logits.npy")!r}, model.sequence().commit(model.encode({HELLO})))
print(model.engine.image.target, model.generate({HELLO}, 4, regex="[ab]{{3}}").text)
"""
    (tmp_path / "file").touch()
    variables = {"TENSORLIFT_CACHE": str(tmp_path / "file/cache"), "TENSORLIFT_CPU": "generic"}
    result = subprocess.run([sys.executable, "-c", script], env=os.environ | variables, capture_output=True, text=True)
    assert result.stdout.startswith("generic") and set(result.stdout.split()[-1]) <= set("ab"), result.stderr
    assert "<string>:8: UserWarning: Cannot store" in result.stderr
    assert relative_rms_error(np.load(tmp_path / "logits.npy"), np.load(RELEASED.with_suffix(".npy"))) < 0.03


def test_the_requirements_are_the_packages_own_less_those_that_read_checkpoints():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    declared = {*project["dependencies"], *project["optional-dependencies"]["serve"]}
    listed = {line for line in writing.PACKAGES.splitlines() if line and not line.startswith("#")}
    assert listed <= declared
    left_out = {line.partition(">")[0] for line in declared - listed}
    assert left_out == {"torch", "transformers", "gguf", "protobuf", "sentencepiece"}


def test_a_modules_warning_points_at_the_caller_and_an_export_repeats_it(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.5] * 11, "long_factor": [4.0] * 11, "rope_theta": 1e4}
    rope |= {"factor": 4.0, "original_max_position_embeddings": 32}
    with pytest.warns(UserWarning, match="The context is 32 tokens") as caught:
        reopened(tensorlift.load(small_model(num_hidden_layers=1, rope_parameters=rope), threads=1), tmp_path)
    assert [x.filename for x in caught if "context" in str(x.message)] == [__file__] * 2
