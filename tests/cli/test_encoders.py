"""`embed`, and the other commands on encoders."""

import json
import subprocess
import sys

import numpy as np
import pytest

import tensorlift
from tensorlift.encoding import inputs
from tensorlift.runtime.encoding import EncoderEngine
from tests import encoders
from tests.encoders import TEXTS, WIDTH


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return encoders.write_embedder(tmp_path_factory.mktemp("embedder"), settings={"prompts": {"query": "query: "}})


@pytest.fixture
def embed(command, embedder, tmp_path):
    def run(data, *flags):
        (tmp_path / "in.txt").write_bytes(data)
        return command("embed", embedder, tmp_path / "in.txt", "--out", tmp_path / "out.npy", "--threads", 1, *flags)

    return run


@pytest.mark.parametrize(("start", "between", "end"), [("", "\n", "\n"), ("\ufeff", "\r\n", "")])
def test_each_line_gets_a_row(embed, embedder, tmp_path, monkeypatch, start, between, end):
    monkeypatch.setattr(inputs, "SLICE_INPUTS", 2)
    lines = [*TEXTS, "sky\u2028blue", "sky " * 100]
    code, out, err = embed((start + between.join(lines) + end).encode(), "--prompt-name", "query", "--json")
    values, lengths, _ = tensorlift.load_encoder(embedder, threads=1).run("embed", lines, prompt="query: ")
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), values)
    assert (code, json.loads(out)["tokens"]) == (0, lengths.sum())
    assert "warning: 1 of 7 texts was cut to the model's context of 48 tokens." in err
    assert "warning: 1 of 7 lines had no text." in err


def test_an_empty_file_gets_no_rows(embed, tmp_path):
    assert embed(b"")[0] == 0
    assert np.load(tmp_path / "out.npy").shape == (0, WIDTH)


@pytest.mark.parametrize(("data", "line"), [("a\ncafé".encode("latin-1"), 2), ("a\nb".encode("utf-16-le"), 1)])
def test_another_encoding_is_refused(embed, tmp_path, data, line):
    assert f"line {line} of {tmp_path / 'in.txt'} is not UTF-8" in embed(data)[0]
    assert [x.name for x in tmp_path.iterdir()] == ["in.txt"]


def test_no_file_is_overwritten_or_left_half_written(embed, tmp_path, monkeypatch):
    def interrupt(*arguments, **marks):
        raise KeyboardInterrupt

    monkeypatch.setattr(EncoderEngine, "encode", interrupt)
    assert embed(b"sky")[0] == 130
    assert [x.name for x in tmp_path.iterdir()] == ["in.txt"]
    (tmp_path / "out.npy").write_text("mine")
    assert "never overwrites" in embed(b"sky")[0]
    assert (tmp_path / "out.npy").read_text() == "mine"


def test_a_warm_start_reads_a_pipe_without_torch(embedder, tmp_path):
    expected = tensorlift.load_encoder(embedder, threads=1).embed(TEXTS)
    script = "import sys; sys.modules.update(torch=None, transformers=None); from tensorlift.cli import main; main()"
    arguments = [sys.executable, "-c", script, "embed", embedder, "-", "--out", tmp_path / "out.npy"]
    subprocess.run(arguments, input="\n".join(TEXTS).encode(), check=True)
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), expected)


def test_explain_and_bench(command, embedder):
    assert "Pool" in {x["spec"] for x in json.loads(command("explain", embedder, "--json")[1])["specs"]}
    result = json.loads(command("bench", embedder, "--texts", 3, "--repeats", 1, "--profile", "--json")[1])
    assert (result["batch"]["tokens"], result["query"]["tokens"]) == (3 * 48, 16)
    assert result["batch"]["kernels"]


@pytest.mark.parametrize("weights", ["auto", "bfloat16", "int8"])
def test_verify(command, embedder, weights):
    code, out, _ = command("verify", embedder, "--tokens", 300, "--weights", weights, "--threads", 1)
    assert (code, out[:4]) == (0, "PASS")


def test_verify_fails_on_wrong_token_types(command, tmp_path, monkeypatch):
    arguments = "verify", encoders.write_classifier(tmp_path), "--tokens", 100, "--threads", 1
    assert command(*arguments)[0] == 0
    encode = EncoderEngine.encode
    monkeypatch.setattr(EncoderEngine, "encode", lambda *x, token_types: encode(*x, token_types=0 * token_types))
    assert command(*arguments)[0] == 1


def test_export(command, embedder, tmp_path):
    assert command("export", embedder, "--out", tmp_path / "export", "--weights", "int8")[0] == 0
    exported, original = (tensorlift.load_encoder(x, "int8", 1) for x in (tmp_path / "export", embedder))
    np.testing.assert_array_equal(*(x.embed(TEXTS, prompt_name="query") for x in (exported, original)))
    assert "use tensorlift.load_encoder" in command("run", tmp_path / "export", "Hi")[0]


def test_flags_for_language_models_are_refused(command, embedder):
    assert "--kv is for language models" in command("bench", embedder, "--kv", "int8")[0]
    assert "--depth are for language models" in command("bench", embedder, "--depth", 4)[0]
