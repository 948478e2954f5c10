"""A sentence-transformers folder on the hub."""

import json

import pytest

from tensorlift import TensorliftError
from tensorlift.checkpoint.source import locate
from tensorlift.loading import is_encoder
from tests.checkpoint.test_source import NEEDED, REPO, SHARDS, UNNEEDED, hub  # noqa: F401

KINDS = {"": "Transformer", "pool": "Pooling", "2_Dense": "Dense", "3_Normalize": "Normalize"}
MODULES = {
    "modules.json": json.dumps([{"path": path, "type": f"sentence_transformers.{x}"} for path, x in KINDS.items()]),
    "config_sentence_transformers.json": "{}",
    "sentence_bert_config.json": "{}",
    "pool/config.json": "pooling",
    "2_Dense/config.json": "dense",
    "2_Dense/model.safetensors": "dense weights",
}


def test_the_modules_files_are_downloaded_and_fingerprinted(hub):  # noqa: F811
    hub.files = NEEDED | MODULES | UNNEEDED | {"2_Dense/pytorch_model.bin": "unneeded"}
    assert is_encoder(REPO)
    assert not any(path.endswith(SHARDS[0]) for path in hub.requests)
    source = locate(REPO)
    downloaded = {x.relative_to(source.folder).as_posix() for x in source.folder.rglob("*") if x.is_file()}
    assert downloaded == source.fingerprint.keys() == NEEDED.keys() | MODULES.keys()
    for name in "modules.json", "pool/config.json":  # As transformers would leave the snapshot.
        (source.folder / name).unlink()
        assert locate(REPO).fingerprint.keys() == downloaded


def test_a_model_without_a_transformer_is_refused_by_its_module(hub):  # noqa: F811
    hub.files = {"modules.json": '[{"path": "0_Static", "type": "sentence_transformers.models.StaticEmbedding"}]'}
    with pytest.raises(TensorliftError, match="StaticEmbedding"):
        locate(REPO)
