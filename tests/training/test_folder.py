"""What a run's folder remembers, and folders from elsewhere."""

import json
import os
import shutil
import stat
from datetime import datetime
from pathlib import Path

import pytest

from tensorlift import TensorliftError
from tensorlift.training import finetune as run
from tensorlift.training import folder, format1, identity
from tensorlift.training.settings import Schedule, TrainingRecipe
from tests.training.support import finetune, metrics

# `out` is as the last release of format 1 left it after the first of its three steps. Today `data.jsonl` gives other
# tokens for several reasons: a system message that moves, arguments as JSON text, a spelt token and a stale stop id.
FORMAT_1 = Path(__file__).parent / "format1"


def test_a_run_of_format_1_resumes_with_a_notice_but_not_on_other_data(tmp_path):
    model, data, out = FORMAT_1 / "model", FORMAT_1 / "data.jsonl", shutil.copytree(FORMAT_1 / "out", tmp_path / "out")
    (other := tmp_path / "other.jsonl").write_text(data.read_text().replace("Oslo", "Rome"))
    with pytest.raises(TensorliftError, match="the data is not the same"):
        finetune(model, other, out, "--resume")
    (first,) = metrics(out)
    said = finetune(model, data, out, "--resume")
    assert "began in an earlier tensorlift" in said
    assert "Resuming after step 1" in said
    assert len(metrics(out)) == 3
    assert metrics(out)[0] == first
    assert "earlier tensorlift" not in finetune(model, data, out, "--resume", "--steps", 4)


def test_a_resumed_run_keeps_its_revision_and_its_columns(tmp_path, monkeypatch):
    asked, locate = [], run.locate
    monkeypatch.setattr(run, "locate", lambda _, revision, vet: asked.append(revision) or locate(FORMAT_1 / "model"))
    (data := tmp_path / "data.jsonl").write_text(json.dumps({"body": "some text"}))
    finetune("some/model", data, tmp_path / "out", "--steps", 1, "--revision", "v1", "--columns", "text=body")
    finetune("some/model", data, tmp_path / "out", "--steps", 2, "--resume")
    finetune(FORMAT_1 / "model", data, tmp_path / "out", "--resume")
    assert asked == ["v1", "v1", None]


def test_the_result_cannot_go_among_the_data(tmp_path):
    with pytest.raises(TensorliftError, match="holds the data"):
        finetune(FORMAT_1 / "model", tmp_path, tmp_path)


@pytest.mark.skipif(os.name == "nt", reason="Windows has these rules itself")
def test_a_folder_is_written_under_the_rules_of_windows(tmp_path, monkeypatch):
    import fcntl

    out, flushed, unlink = folder.Folder(tmp_path), [], Path.unlink

    def fsync(descriptor):
        assert stat.S_ISREG(os.fstat(descriptor).st_mode)
        assert fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
        flushed.append(descriptor)

    def unlink_closed(path, **options):
        assert not (out._lock.is_locked and str(path) == out._lock.lock_file)
        unlink(path, **options)

    monkeypatch.setattr(folder, "_IS_WINDOWS", True)
    monkeypatch.setattr(os, "fsync", fsync)
    monkeypatch.setattr(Path, "unlink", unlink_closed)
    out.open(folder.Run(recipe=TrainingRecipe(), schedule=Schedule(), started=""))
    out.start_staging()
    (out.staging / "tensor").write_text("1")
    out.keep_checkpoint(1)
    out.close()
    assert len(flushed) == 4
    assert (out.checkpoint(1) / "tensor").read_text() == "1"


def test_a_run_of_format_1_resumes_without_a_system_column_that_the_template_refuses(tmp_path):
    model, out = (shutil.copytree(FORMAT_1 / name, tmp_path / name) for name in ("model", "out"))
    template = model / "chat_template.jinja"
    template.write_text("{{ raise_exception('no system') if messages[0].role == 'system' }}" + template.read_text())
    (data := tmp_path / "data.jsonl").write_text(f"{json.dumps(dict(system='S', prompt='a', completion='b'))}\n" * 5)
    saved = json.loads((path := out / "tensorlift-run.json").read_text())
    examples = format1.examples(model, data, saved["recipe"]["max_length"], datetime.fromisoformat(saved["started"]))
    path.write_text(json.dumps(saved | {"data": identity.data_digest(examples)}))
    said = finetune(model, data, out, "--resume")
    assert "columns are ignored: system" in said and "Resuming after step 1" in said
    assert "Resuming" in finetune(model, data, out, "--resume", "--steps", 4)
