"""An encoder's export. `released/2-encoder` is a tiny DeBERTa with every pooling mode, a prompt and a dense layer."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tensorlift
from tensorlift import TensorliftError
from tests.exports.test_refusals import editing, first

RELEASED = Path(__file__).with_name("released") / "2-encoder"
# embeddings.npy has what sentence-transformers gave for these.
TEXTS = ["Why is the sky blue?", "", "grass is green " * 9]


def test_the_released_one_runs_on_any_cpu_without_torch_or_a_cache(tmp_path):
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["torch", "transformers", "sentence_transformers"]))
import numpy, tensorlift
numpy.save(sys.argv[2], tensorlift.load_encoder(sys.argv[1], threads=1).embed({TEXTS}))
"""
    (tmp_path / "file").touch()
    variables = {"TENSORLIFT_CACHE": str(tmp_path / "file/cache"), "TENSORLIFT_CPU": "generic"}
    subprocess.run(
        [sys.executable, "-c", script, RELEASED, tmp_path / "out.npy"], env=os.environ | variables, check=True
    )
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), np.load(RELEASED / "embeddings.npy"), atol=1e-5)


def test_it_can_be_quantised_shortened_and_saved_with_other_prompts(tmp_path, monkeypatch):
    encoder = tensorlift.load_encoder(RELEASED, "int8", threads=1, context=20)
    encoder.prompts["mine"] = "query: "
    encoder.save(tmp_path / "again")
    monkeypatch.setenv("TENSORLIFT_CPU", "generic")
    again = tensorlift.load_encoder(tmp_path / "again", threads=1)
    assert again.context == 20
    cosines = (again.embed(TEXTS[:2], prompt_name="mine") * np.load(RELEASED / "embeddings.npy")[:2]).sum(1)
    assert cosines.min() > 0.995


def test_each_kind_of_export_names_its_own_loader():
    with pytest.raises(TensorliftError, match=r"use tensorlift\.load_encoder"):
        tensorlift.load(RELEASED)
    with pytest.raises(TensorliftError, match=r"is a language model, and no encoder\. Use tensorlift\.load$"):
        tensorlift.load_encoder(RELEASED.with_name("1-specs"))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("tensorlift.json", lambda x: x.update(format=1), "format 1 holds no encoder"),
        ("tensorlift.json", lambda x: x.pop("encoder"), "disagree on whether this is an encoder"),
        ("tensorlift.json", lambda x: x["encoder"].update(task="tag"), "do not suit the task tag"),
        ("tensorlift.json", lambda x: x["encoder"].update(task="classify"), "0 labels, and must have 8"),
        ("tensorlift.json", lambda x: x["encoder"].update(default_prompt_name="x"), "default_prompt_name"),
        ("tensorlift.json", lambda x: x["encoder"].update(more=1), "unknown field `more`"),
        ("tensorlift.json", lambda x: x["text"].update(has_tokenizer=False), "an encoder has a tokenizer"),
        ("program.json", lambda x: x["inputs"].reverse(), "no tokenizer gives the input input0"),
        ("program.json", lambda x: first(x, "Attention").update(buckets=[0, 99, 0]), "a bucket is outside"),
    ],
)
def test_a_damaged_one_is_refused(tmp_path, name, change, message):
    with editing(shutil.copytree(RELEASED, tmp_path / "export") / name) as fields:
        change(fields)
    with pytest.raises(TensorliftError, match=f"cannot be opened.*{message}"):
        tensorlift.load_encoder(tmp_path / "export", threads=1)
