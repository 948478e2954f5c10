"""Which stages a change makes again. Whatever is reused, the logits must be those of the files on disk."""

import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import filelock
import grimp
import numpy as np
import peft
import pytest
import torch

import tensorlift
from tensorlift.backends import digest
from tensorlift.compiler import cache, driver
from tensorlift.frontend.checkpoint import Checkpoint, load_reference, vetting
from tensorlift.frontend.language_model import trace_key
from tensorlift.reference.contract import FLOAT32_LIMIT, relative_rms_error
from tests.frontend.test_checkpoint import EMBEDDING, ROUTER_BIAS, edit_config, edit_tensors, save
from tests.support import eager_logits, random_ids, small_model

IDS = random_ids(9)
PROJECTION = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    home = tmp_path_factory.mktemp("compiled")
    small_model(num_hidden_layers=1).save_pretrained(home / "model")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TENSORLIFT_CACHE", str(home / "cache"))
        tensorlift.load(home / "model", threads=1)
    return home


@pytest.fixture
def folder(compiled, tmp_path, monkeypatch):
    """A copy of the checkpoint, with a copy of its cache."""
    shutil.copytree(compiled, tmp_path, dirs_exist_ok=True)
    monkeypatch.setenv("TENSORLIFT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "model"


def stages():
    return {(path, x.created): x.name for path, x in cache.manifests().items() if x.is_stage}


def made_by_loading(folder, tolerance=FLOAT32_LIMIT, **options):
    before = stages()
    logits = tensorlift.load(folder, threads=1, **options).sequence().commit(IDS, all_logits=True)
    expected = eager_logits(load_reference(folder, torch.float32, options.get("adapter")), IDS)
    assert relative_rms_error(logits, expected) <= tolerance
    return {stage for key, stage in stages().items() if key not in before}


def progress_of_loading(folder):
    seen = []
    tensorlift.load(folder, threads=1, progress=lambda stage, done, total: seen.append(stage))
    return seen


def test_another_context_shares_the_weights(folder):
    assert "weights" not in made_by_loading(folder, context=100)


def test_other_weights_types_and_adapters_share_the_trace(folder, tmp_path):
    assert made_by_loading(folder, 0.05, weights="int8") == {"image", "weights", "code"}
    adapted = peft.get_peft_model(load_reference(folder, torch.float32), peft.LoraConfig(init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapter")
    assert made_by_loading(folder, adapter=tmp_path / "adapter") == {"image", "weights"}


def test_weights_rewritten_with_the_same_size_and_time_are_packed_again_and_replace_the_old(folder):
    assert made_by_loading(folder) == set()
    cache.clear(next(x.name for x in cache.entries() if x.name != str(folder)))
    path = folder / "model.safetensors"
    stat, data = path.stat(), path.read_bytes()
    while path.stat().st_ctime_ns == stat.st_ctime_ns:  # File clocks tick coarsely.
        header = 8 + int.from_bytes(data[:8], "little")
        path.write_bytes(data[:header] + (-np.frombuffer(data[header:], np.float32)).tobytes())
        os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert made_by_loading(folder) == {"image", "weights"}
    assert sorted(stages().values()) == sorted(cache.SHARED_STAGES)


def test_a_change_to_the_text_makes_only_the_image_again(folder):
    (folder / "generation_config.json").write_text('{"eos_token_id": 7}')
    assert made_by_loading(folder) == {"image"}
    assert 7 in tensorlift.load(folder).stop_ids


def test_a_comparison_is_made_once(folder):
    assert progress_of_loading(folder) == ["Hashing the checkpoint"]
    assert progress_of_loading(folder) == []


def test_a_read_only_copy_is_served_unless_it_has_changed(folder, monkeypatch):
    def refuse(*arguments, **options):  # Permissions would not stop the superuser.
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(filelock.FileLock, "acquire", refuse)
    assert progress_of_loading(folder) == progress_of_loading(folder) == ["Hashing the checkpoint"]
    edit_tensors(folder, lambda tensors: tensors[PROJECTION].neg_())
    with pytest.raises(tensorlift.TensorliftError, match="Read-only file system"):
        tensorlift.load(folder)


def test_a_large_checkpoint_is_refused_before_it_is_hashed_and_is_traced_once(folder, monkeypatch):
    monkeypatch.setattr(driver, "QUICK_TO_HASH", 0)
    assert progress_of_loading(folder) == ["Hashing the checkpoint"]
    edit_config(folder, rms_norm_eps=0.1)
    with monkeypatch.context() as patch, pytest.raises(tensorlift.TensorliftError, match="the context cannot be"):
        patch.setattr(driver, "content_hashes", lambda stamps: pytest.fail("hashed first"))
        tensorlift.load(folder, context=1 << 20)
    seen = progress_of_loading(folder)
    assert seen.count("Tracing") == 1 and seen.index("Tracing") < seen.index("Hashing the checkpoint")


def test_a_folder_with_the_name_of_a_vocabulary_is_no_part_of_the_checkpoint(folder):
    (folder / "best.model").mkdir()
    assert made_by_loading(folder) == set()


def test_a_copy_starts_without_torch(folder):
    script = "import sys, tensorlift; tensorlift.load(sys.argv[1]); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, folder], check=True)


def key_of(folder, context=None):
    return repr(trace_key(folder, Checkpoint(folder).model, context))


def test_a_trace_depends_on_the_config_the_buffers_and_the_ties(tmp_path):
    edit_config(save(tmp_path, "glm4_moe"), tie_word_embeddings=True)
    keys = [key_of(tmp_path), key_of(tmp_path, 16)]
    edit_tensors(tmp_path, lambda tensors: tensors[EMBEDDING].neg_())
    edit_config(tmp_path, transformers_version="5.0.0")
    assert key_of(tmp_path) == keys[0]
    for edit in (lambda tensors: tensors[ROUTER_BIAS].neg_(), lambda tensors: tensors.pop("lm_head.weight")):
        edit_tensors(tmp_path, edit)
        keys.append(key_of(tmp_path))
    edit_config(tmp_path, rms_norm_eps=0.1)
    assert len({*keys, key_of(tmp_path)}) == 5


def test_the_trace_before_a_download_is_the_checkpoints_own(tmp_path, monkeypatch):
    monkeypatch.setattr(vetting, "WORTH_TRACING", 0)
    model = vetting.vet_config(save(tmp_path, "llama"))
    assert vetting.stand_in(tmp_path, model)
    assert repr(trace_key(tmp_path, model, None)) == key_of(tmp_path)


@pytest.fixture(scope="module")
def imports():
    return grimp.build_graph("tensorlift", cache_dir=None)


@pytest.mark.parametrize("stage", cache.MAKERS)
def test_a_digest_covers_all_that_its_modules_import_and_nothing_that_comes_later(imports, stage):
    roots, _ = cache.MAKERS[stage]
    covered = set(digest.modules_behind(roots))
    assert {f"tensorlift.{root}" for root in roots} <= covered
    assert {x for module in covered for x in imports.find_modules_directly_imported_by(module)} <= covered
    assert not {module.split(".")[1] for module in covered} & {"server", "cli", "decoding", "training", "runtime"}


@pytest.mark.parametrize(
    ("module", "expected"),
    [
        ("server.app", set()),
        ("frontend.rules.norms", {"image", "program"}),
        ("backends.cpu.kernels.attention", {"image"}),
        ("weights.packing", {"image", "weights"}),
    ],
)
def test_an_edit_reaches_only_the_stages_that_run_it(monkeypatch, module, expected):
    def digests():
        return {
            stage: digest.source_digest.__wrapped__(cache.MAKERS[stage][0]) for stage in ("image", "program", "weights")
        }

    before = digests()
    monkeypatch.setitem(digest._sources(), f"tensorlift.{module}", digest._sources()[f"tensorlift.{module}"] + "\n")
    assert {stage for stage, after in digests().items() if after != before[stage]} == expected


def test_a_stage_runs_only_code_that_its_digest_covers(folder, monkeypatch):
    package, stage, ran = Path(tensorlift.__file__).parent, cache.Builder.stage, {}

    def watched_stage(builder, name, key, fill):
        def watched_fill(directory):
            files, outer = ran.setdefault(name, set()), sys.gettrace()
            sys.settrace(lambda frame, event, argument: files.add(frame.f_code.co_filename))
            try:
                fill(directory)
            finally:
                sys.settrace(outer)

        return stage(builder, name, key, watched_fill)

    monkeypatch.setattr(cache.Builder, "stage", watched_stage)
    cache.clear()
    tensorlift.load(folder, "int8", threads=1)
    assert ran.keys() == set(cache.SHARED_STAGES)
    # These only pass the calls on, or set the pace.
    callers = {"compiler.build", "compiler.generate", "compiler.settings", "backends.cpu.backend", "backends.collector"}
    for name, files in ran.items():
        paths = [Path(file).relative_to(package) for file in files if Path(file).is_relative_to(package)]
        modules = {".".join(path.with_suffix("").parts).removesuffix(".__init__") for path in paths}
        assert {f"tensorlift.{x}" for x in modules - callers} <= set(digest.modules_behind(cache.MAKERS[name][0]))
