"""An export on the hub."""

import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants

import tensorlift
from tensorlift.checkpoint.source import locate
from tests.checkpoint.test_source import REPO, hub  # noqa: F401

RELEASED = Path(__file__).with_name("format1")
SHARD = "weights-00001.safetensors"


@pytest.fixture
def served(hub):  # noqa: F811
    """The mock serves only text."""
    hub.files = {x.name: "weights" if x.name == SHARD else x.read_text("utf-8") for x in RELEASED.iterdir()}
    return hub


def test_its_own_files_are_downloaded_and_then_load(served, monkeypatch):
    served.files["other.safetensors"] = "unneeded"
    snapshot = locate(REPO).folder
    assert {x.name for x in snapshot.iterdir()} == served.files.keys() - {"requirements.txt", "other.safetensors"}
    for file in RELEASED.iterdir():
        shutil.copyfile(file, snapshot / file.name)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    first, second = (tensorlift.load(name, threads=1).generate("Hi", 3).token_ids for name in (REPO, RELEASED))
    assert first == second


def test_a_later_format_is_refused_before_its_weights_are_downloaded(served):
    served.files["tensorlift.json"] = '{"format": 3}'
    with pytest.raises(tensorlift.TensorliftError, match="is an export of format 3"):
        tensorlift.load(REPO)
    assert not any(SHARD in path for path in served.requests)
