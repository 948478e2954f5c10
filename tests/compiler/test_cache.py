import errno
import os
import shutil
import subprocess
import sys

import pytest

from tensorlift.backends.cpu import system
from tensorlift.checkpoint.source import locate
from tensorlift.compiler import cache
from tensorlift.errors import TensorliftError
from tests.compiler.entries import entry

OPTIONS = {"weights": "auto", "cpu": "avx2"}
LARGE = 8 << 20

# Stops half way through its build until it is sent a line.
BUILDER = f"""
import sys
from tensorlift.checkpoint.source import locate
from tests.compiler.entries import entry

def build(directory):
    (directory / "first").write_text("first")
    print("building", flush=True)
    sys.stdin.readline()
    (directory / "second").write_text("second")

print(entry(locate(sys.argv[1]), {OPTIONS!r}, build))
"""


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORLIFT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def checkpoint(folder):
    folder.mkdir()
    (folder / "config.json").write_text("{}")
    (folder / "model.safetensors").write_text("weights")
    return locate(folder)


@pytest.fixture
def source(tmp_path):
    return checkpoint(tmp_path / "model")


@pytest.fixture
def start_builder(source):
    processes = []

    def start():
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        processes.append(subprocess.Popen([sys.executable, "-c", BUILDER, source.name], text=True, **pipes))
        return processes[-1]

    yield start
    for process in processes:
        with process:
            process.kill()


def build(directory):
    assert not any(directory.iterdir())
    (directory / "kernels").mkdir()
    (directory / "kernels" / "code.o").write_text("code")
    with open(directory / "weights", "wb") as weights:
        weights.truncate(LARGE)


def must_not_build(directory):
    pytest.fail("expected a hit")


def test_hit_builds_nothing_and_writes_nothing(source, root):
    path = entry(source, OPTIONS, build)
    modified = root.stat().st_mtime_ns
    assert entry(source, dict(reversed(OPTIONS.items())), must_not_build) == path
    assert (list(root.iterdir()), root.stat().st_mtime_ns) == ([path], modified)
    [listed] = cache.entries()
    assert (listed.name, listed.options, listed.size, listed.path) == (source.name, OPTIONS, LARGE + 4, path)


def test_changed_checkpoint_supersedes_only_its_own_options(source, root):
    old, other = entry(source, OPTIONS, build), entry(source, OPTIONS | {"weights": "int8"}, build)
    (source.folder / "model.safetensors").write_text("new weights")
    new = entry(locate(source.folder), OPTIONS, build)
    assert new != old
    assert set(root.iterdir()) == {new, other}


def test_an_entry_that_windows_holds_stays_whole_and_does_not_stop_its_successor(source, monkeypatch):
    held, rename = entry(source, OPTIONS, build), os.rename

    def rename_unless_held(old, new):
        if old == held:
            raise PermissionError(errno.EACCES, "Access is denied")
        rename(old, new)

    with monkeypatch.context() as patch:
        patch.setattr(os, "rename", rename_unless_held)
        with pytest.raises(TensorliftError, match="Access is denied"):
            cache.clear()
        assert entry(source, OPTIONS, must_not_build) == held
        (source.folder / "model.safetensors").write_text("new weights")
        new = entry(locate(source.folder), OPTIONS, build)
    assert {removed.path for removed in cache.clear()} == {held, new}


def test_a_mapped_entry_does_not_stop_its_successor(source, root):
    mapped = system.map_file(entry(source, OPTIONS, build) / "kernels" / "code.o")
    (source.folder / "model.safetensors").write_text("new weights")
    assert entry(locate(source.folder), OPTIONS, build).is_dir()
    assert mapped.tobytes() == b"code"
    del mapped
    cache.clear()
    assert not any(root.iterdir())


def test_key_covers_the_source_code_and_the_libraries(source, monkeypatch):
    monkeypatch.setattr(cache, "_maker_digest", cache._maker_digest.__wrapped__)
    paths = set()
    for code, version in [("a = 1", "1"), ("a = 2", "1"), ("a = 2", "2")]:
        monkeypatch.setattr(cache, "source_digest", lambda modules, code=code: code)
        monkeypatch.setattr(cache, "version", lambda library, version=version: version)
        paths.add(entry(source, OPTIONS, build))
    assert len(paths) == 3
    assert len(cache.entries()) == 1


def with_stage(name, key="shared", fill=build, then=lambda: None):
    manifest = cache.Manifest(name)
    with cache.building(name) as builder:
        path = cache.entry_path(manifest, "image", None)
        return builder.entry(path, manifest, lambda _: (builder.stage("weights", key, fill), then()))


def test_a_stage_is_counted_once_and_goes_with_its_last_user(root):
    with_stage("first")
    second = with_stage("second", fill=must_not_build)
    assert [listed.size for listed in cache.entries()] == [LARGE + 4, 0]
    cache.clear("first")
    assert cache.intact(second) and cache.entries()[0].size == LARGE + 4
    cache.clear("second")
    assert not any(root.iterdir())


def test_a_stage_survives_clearing_while_its_user_is_being_built():
    assert cache.intact(with_stage("first", then=cache.clear))


def test_a_damaged_stage_is_rebuilt_for_all_its_users():
    users = with_stage("first"), with_stage("second")
    os.truncate(cache.stage_path("weights", "shared") / "weights", 1)
    assert not any(map(cache.intact, users))
    with_stage("first")
    assert all(map(cache.intact, users))


def test_unused_weights_make_room_before_new_ones_are_packed():
    shutil.rmtree(with_stage("first", "old"))
    seen = []
    with_stage("first", "new", lambda _: seen.append(cache.stage_path("weights", "old").exists()))
    assert seen == [False]


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda path: os.truncate(path / "weights", LARGE - 1), id="truncated"),
        pytest.param(lambda path: shutil.rmtree(path / "kernels"), id="missing"),
        pytest.param(lambda path: (path / "kernels" / "code.o").write_text("c0de"), id="same size"),
        pytest.param(lambda path: os.truncate(path / ".manifest.json", 20), id="truncated manifest"),
        pytest.param(lambda path: (path / ".manifest.json").unlink(), id="missing manifest"),
    ],
)
def test_damaged_entry_is_rebuilt(source, damage):
    damage(entry(source, OPTIONS, build))
    path = entry(source, OPTIONS, build)
    assert ((path / "kernels" / "code.o").read_text(), (path / "weights").stat().st_size) == ("code", LARGE)
    entry(source, OPTIONS, must_not_build)


def test_checkpoint_that_changes_during_the_build_is_not_stored(source, root):
    with pytest.raises(TensorliftError, match="changed while"):
        entry(source, OPTIONS, lambda directory: (source.folder / "config.json").write_text("{ }"))
    assert not any(root.iterdir())


@pytest.mark.parametrize(
    ("failure", "raised", "message"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), TensorliftError, "No space left.*TENSORLIFT_CACHE"),
        (TensorliftError("refused"), TensorliftError, "^refused$"),
        (KeyboardInterrupt(), KeyboardInterrupt, None),
    ],
)
def test_failed_build_leaves_nothing(source, root, failure, raised, message):
    def fail(directory):
        build(directory)
        raise failure

    with pytest.raises(raised, match=message):
        entry(source, OPTIONS, fail)
    assert not any(root.iterdir())


def test_unwritable_cache(source, root):
    root.write_text("a file, which stops even the superuser")
    with pytest.raises(TensorliftError, match="set TENSORLIFT_CACHE"):
        entry(source, OPTIONS, build)
    assert cache.entries() == cache.clear() == []


@pytest.mark.parametrize("next_step", ["same model", "other model", "clear"])
def test_killed_build_is_never_served_and_is_cleaned_up(source, root, tmp_path, start_builder, next_step):
    builder = start_builder()
    assert builder.stdout.readline() == "building\n"
    builder.kill()
    builder.wait()
    assert any(root.iterdir())
    assert cache.entries() == []
    if next_step == "clear":
        assert cache.clear() == list(root.iterdir()) == []
    else:
        path = entry(source if next_step == "same model" else checkpoint(tmp_path / "other"), OPTIONS, build)
        assert list(root.iterdir()) == [path]
        assert not (path / "first").exists()


def test_one_process_builds_while_the_other_waits(root, start_builder):
    first = start_builder()
    assert first.stdout.readline() == "building\n"
    second = start_builder()
    assert "Waiting" in second.stderr.readline()
    built, waited = first.communicate("\n")[0], second.communicate("\n")[0]
    [path] = root.iterdir()
    assert built == waited == f"{path}\n"
    assert (path / "second").exists()


def test_live_build_survives_other_builds_and_clearing(tmp_path, start_builder):
    builder = start_builder()
    assert builder.stdout.readline() == "building\n"
    entry(checkpoint(tmp_path / "other"), OPTIONS, build)
    cache.clear()
    builder.communicate("\n")
    [listed] = cache.entries()
    assert (listed.path / "first").exists()


def test_clear_by_name(source, tmp_path, monkeypatch):
    path, kept = entry(source, OPTIONS, build), entry(checkpoint(tmp_path / "other"), OPTIONS, build)
    assert cache.clear("someone/else") == cache.clear("") == []
    monkeypatch.chdir(tmp_path)
    assert [removed.path for removed in cache.clear("./model")] == [path]
    assert [listed.path for listed in cache.entries()] == [kept]


def test_clear_spares_what_it_did_not_create(source, root):
    path = entry(source, OPTIONS, build)
    shutil.copytree(path, root / f"{path.name}-backup")
    (root / f"tensorlift-{'0' * 16}-{'0' * 32}").symlink_to(source.folder)
    (root / "tensorlift-notes.partial").mkdir()
    (root / "poetry.lock").touch()
    others = {other for other in root.rglob("*") if not other.is_relative_to(path)}
    assert [removed.path for removed in cache.clear()] == [path]
    assert set(root.rglob("*")) == others
    assert locate(source.folder) == source
