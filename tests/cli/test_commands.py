import json
import re
import shutil
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch

import tensorlift
from tensorlift import ops
from tensorlift.runtime.sequence import Sequence


def test_run_takes_its_prompt_from_an_argument_or_stdin(command, folder):
    code, out, err = command("run", folder, "one\ntwo", "--max-tokens", 5)
    assert code == 0 and "5 tokens" in err
    for saved in (b"one\ntwo", b"\xef\xbb\xbfone\r\ntwo\r\n"):
        result = json.loads(command("run", folder, "--max-tokens", 5, "--json", stdin=saved)[1])
        assert result["text"] + "\n" == out and len(result["token_ids"]) == 5


def test_a_chat_keeps_its_state_between_turns(command, folder):
    code, out, _ = command("run", folder, "--max-tokens", 3, "--json", stdin=b"Hello\n\nAgain\n", terminal=True)
    first, second = (json.loads(line.strip("> "))["timings"] for line in out.splitlines()[:2])
    assert code == 0
    assert first["reused_tokens"] == 0 and second["reused_tokens"] >= first["prompt_tokens"] - 1


def test_explain_names_every_specs_kernel(command, folder):
    specs = json.loads(command("explain", folder, "--json")[1])["specs"]
    assert {"Attention", "SwiGlu", "RmsNorm", "Rope"} <= {line["spec"] for line in specs}
    assert all(line["location"].startswith("modeling_llama.py:") for line in specs)
    assert all(line["kernel"].startswith("none") == (line["spec"] == "Layout") for line in specs)
    assert "Nothing was refused" in command("explain", folder)[1]
    assert "define void @attention_float32" in command("explain", folder, "--ir")[1]
    assert "attention_float32:" in command("explain", folder, "--assembly")[1]


def test_verify_passes_and_can_fail(command, folder, monkeypatch):
    code, out, _ = command("verify", folder, "--tokens", 100)
    assert code == 0 and out.startswith("PASS")
    commit = Sequence.commit
    monkeypatch.setattr(Sequence, "commit", lambda *arguments, **options: commit(*arguments, **options) * 1.001)
    code, out, _ = command("verify", folder, "--tokens", 100, "--json")
    assert code == 1 and not json.loads(out)["passed"]


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_verify_judges_a_quantised_model_by_its_bits(command, folder, weights, monkeypatch):
    code, out, _ = command("verify", folder, "--tokens", 200, "--weights", weights)
    assert code == 0 and f"rounded to {weights}" in out
    commit = Sequence.commit
    monkeypatch.setattr(Sequence, "commit", lambda *arguments, **options: commit(*arguments, **options) * 2)
    assert command("verify", folder, "--tokens", 200, "--weights", weights)[0] == 1


def test_verify_takes_random_ids_without_a_tokenizer(command, folder, tmp_path):
    for name in ("config.json", "model.safetensors"):
        shutil.copy(folder / name, tmp_path)
    code, out, _ = command("verify", tmp_path, "--tokens", 40)
    assert code == 0 and "over 40 tokens" in out


def test_bench_reports_both_phases_and_each_kernel(command, folder):
    options = "--prompt-tokens", 20, "--max-tokens", 3, "--depth", 5, "--repeats", 1, "--profile", "--json"
    result = json.loads(command("bench", folder, *options)[1])
    for phase in (result["prefill"], result["decode"]):
        assert "attention_float32" in [kernel["kernel"] for kernel in phase["kernels"]]
        assert sum(kernel["seconds"] for kernel in phase["kernels"]) == pytest.approx(
            phase["tokens"] / phase["tokens_per_second"]
        )


def test_cache_lists_and_clears(command, folder, tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORLIFT_CACHE", str(tmp_path))
    command("explain", folder, "--context", 64)
    assert str(folder) in command("cache")[1]
    assert command("cache", "--clear", folder)[0] == 0
    assert json.loads(command("cache", "--json")[1]) == []
    assert "not in the cache" in command("cache", "--clear", folder)[0]


def test_cache_shows_the_ops_kernels_as_one_row(command, tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORLIFT_CACHE", str(tmp_path))
    monkeypatch.setattr("tensorlift.pytorch.ops.launch._kernels", {})
    ops.softmax(ops.l2norm(torch.ones(3)))
    assert "2 kernels" in command("cache")[1]
    assert command("cache", "--clear")[0] == 0
    assert json.loads(command("cache", "--json")[1]) == []


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def pickle_only(path):
    (path / "model.safetensors").unlink()
    torch.save({}, path / "pytorch_model.bin")


def configured(**fields):
    return lambda path: (path / "config.json").write_text(
        json.dumps(json.loads((path / "config.json").read_text()) | fields)
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "exist"),
        (lambda path: (path / "config.json").unlink(), "config.json"),
        (lambda path: (path / "model.safetensors").unlink(), "safetensors"),
        (lambda path: truncate(path / "model.safetensors"), "model.safetensors"),
        (lambda path: truncate(path / "tokenizer.json"), "tokenizer.json"),
        (lambda path: (path / "chat_template.jinja").write_text(""), "chat_template.jinja is empty"),
        (pickle_only, "pickle"),
        (configured(architectures=["Novel"], auto_map={"AutoModelForCausalLM": "code.Novel"}), "remote code"),
        (configured(hidden_act="SILU"), "does not know 'SILU'"),
        (configured(model_type="novel", auto_map={"AutoConfig": "code.Config"}), "remote code"),
        (
            configured(rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}),
            "modeling_rope_utils.py:",
        ),
        (configured(max_position_embeddings=16), "context is 16"),
    ],
)
def test_a_failure_is_one_message(command, folder, tmp_path, damage, message):
    damage(copy := shutil.copytree(folder, tmp_path / "model"))
    error, out, _ = command("run", copy, "Hello")
    assert error.startswith("error: ") and message in error and not out


def test_ctrl_c_stops_a_long_prefill_without_a_traceback(command, folder):
    command("explain", folder)
    arguments = [sys.executable, "-m", "tensorlift", "run", folder, "1" * 99_000]

    def as_in_a_terminal():
        # A shell's background job ignores SIGINT, and so would its children.
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with subprocess.Popen(
        arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, preexec_fn=as_in_a_terminal
    ) as process:
        assert process.stderr.readline() == "Reading the prompt...\n"
        process.send_signal(signal.SIGINT)
        out, err = process.communicate()
    assert (process.returncode, out) == (130, "") and "Traceback" not in err


def test_files_follow_the_prompt(command, folder, tmp_path):
    def reply(*arguments, **options):
        return command("run", folder, *arguments, "--max-tokens", 5, **options)[:2]

    (notes := tmp_path / "notes.txt").write_bytes(b"\xef\xbb\xbfone\r\ntwo\r\n")
    expected = reply("Summarise\n\none\ntwo")
    assert reply("Summarise", "--file", notes) == reply("Summarise", "--file", "-", stdin=b"one\ntwo") == expected
    assert reply("--file", notes) == reply("one\ntwo") != expected
    for saved, message in [
        ("one".encode("utf-16"), "not UTF-8"),
        ("one".encode("utf-16-le"), "UTF-16"),
        (b"", "empty"),
    ]:
        notes.write_bytes(saved)
        assert message in reply("Summarise", "--file", notes)[0]
    assert "absent.txt" in reply("--file", tmp_path / "absent.txt")[0]


def test_an_ignored_pipe_is_reported_and_left_unread_and_stdout_may_be_closed(command, folder):
    command("run", folder, "hi", "--max-tokens", 1)
    script = '"$0" -m tensorlift run "$1" hi --max-tokens 1 >&- && cat'
    result = subprocess.run(["sh", "-c", script, sys.executable, folder], input="rest", capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "rest") and "Add --file -" in result.stderr


def test_the_version_is_the_packages(command):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert command("--version")[:2] == (0, f"tensorlift {project['version']}\n")
    assert tensorlift.__version__ == project["version"]


def test_run_follows_a_schema_a_regex_or_a_grammar(command, folder, tmp_path):
    (schema := tmp_path / "schema.json").write_bytes(b'\xef\xbb\xbf{"enum":\r\n[[1], [2]]}')
    (grammar := tmp_path / "answer.lark").write_text('start: "yes" | "no"')
    assert command("run", folder, "Hi", "--schema", schema)[1] in ("[1]\n", "[2]\n")
    assert command("run", folder, "Hi", "--grammar", grammar)[1] in ("yes\n", "no\n")
    assert re.fullmatch(r"\d{3}\n", command("run", folder, "Hi", "--regex", r"\d{3}")[1])


def test_bad_flags_are_named_before_the_model_is_loaded(command, tmp_path):
    (broken := tmp_path / "broken.json").write_text("{")
    for flags, message in [
        (["--schema", broken], "broken.json is not JSON"),
        (["--tools", tmp_path / "absent.json"], "absent.json"),
        (["--template-args", "[]"], "must be a JSON object"),
        (["--template-args", "[" * 100_000], "--template-args is not JSON"),
        (["--regex", "a", "--grammar", broken], "only one of"),
        (["--top-p", 2], "top_p must be"),
    ]:
        assert message in command("run", tmp_path / "no model", "Hi", *flags)[0]


def test_the_checkpoints_sampling_is_used_only_if_asked_for_and_flags_win(command, folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "model")
    (copy / "generation_config.json").write_text('{"do_sample": true, "temperature": 3.0, "top_k": 40}')

    def reply(*flags):
        return command("run", copy, "Hi", "--max-tokens", 6, "--seed", 1, *flags)[1]

    assert reply("--sampling", "checkpoint") == reply("--temperature", 3, "--top-k", 40) != reply()
    assert reply("--sampling", "checkpoint", "--temperature", 0) == reply()


def test_an_error_cannot_command_the_terminal(command, tmp_path):
    (folder := tmp_path / "a\x1b[2J").mkdir()
    message, *_ = command("explain", folder)
    assert "a\ufffd[2J has no config.json" in message
