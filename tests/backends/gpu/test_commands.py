"""`--device cuda`, and what is said when it cannot be had."""

import json

import pytest
import torch
from typer.testing import CliRunner

import tensorlift
from benchmarks import gpu as benchmark
from tensorlift import TensorliftError
from tensorlift.backends.gpu import device
from tensorlift.cli import app
from tests.training.support import finetune, metrics, save_checkpoint, save_sums

SIZES = {"num_attention_heads": 1, "num_key_value_heads": 1, "hidden_size": 16, "num_experts": 3}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    options = SIZES | {"num_experts_per_tok": 2, "moe_intermediate_size": 8, "num_hidden_layers": 1}
    return save_checkpoint(tmp_path_factory.mktemp("moe"), "qwen3_moe", **options)


def command(name, folder, *options):
    arguments = [name, folder, *options, "--json", "--device", "cuda", "--context", 64]
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_run_verify_explain_and_bench(folder):
    assert len(command("run", folder, "ab", "--raw", "--max-tokens", 2)["token_ids"]) == 2
    assert command("verify", folder, "--tokens", 2)["passed"]
    explained = command("explain", folder)
    assert explained["target"] == "cuda" and any("expert_matmul" in x["kernel"] for x in explained["specs"])
    bench = command("bench", folder, "--prompt-tokens", 1, "--max-tokens", 1, "--repeats", 1, "--profile")
    assert "attention_float32" in {x["kernel"] for x in bench["decode"]["kernels"]}


def test_finetune_follows_the_cpu(folder, tmp_path):
    data, options = save_sums(tmp_path / "sums.jsonl", 2), ["--steps", 2, "--batch-size", 1, "--lr", 0.01]
    for name in "cpu", "cuda":
        finetune(folder, data, tmp_path / name, *options, "--device", name)
    assert metrics(tmp_path / "cuda") == pytest.approx(metrics(tmp_path / "cpu"), rel=1e-4)
    assert (tmp_path / "cuda" / "adapter_model.safetensors").exists()


def test_the_benchmark_runs(capsys):
    benchmark.main(["toy"])
    assert "toy: prefill" in capsys.readouterr().out


def test_first_use_says_that_no_gpu_has_run_it(capsys):
    device._tell_once.cache_clear()
    device.open_device(), device.open_device()
    assert capsys.readouterr().err.count("has not run on a real GPU") == 1


def test_a_missing_extra(monkeypatch):
    monkeypatch.setattr(device, "find_spec", lambda name: None)
    with pytest.raises(TensorliftError, match=r"needs the gpu extra.*\[gpu\]"):
        tensorlift.load("any/model", device="cuda")


def test_a_missing_gpu(monkeypatch):
    monkeypatch.setattr(device, "interprets", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(TensorliftError, match=r"needs a GPU, and PyTorch .*(no GPU|without CUDA)"):
        tensorlift.load("any/model", device="cuda")


def test_an_old_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (7, 5))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "Tesla T4")
    assert device.obstacle_on.__wrapped__(0) == "an NVIDIA GPU from Ampere on, not Tesla T4"


def test_a_model_that_is_too_large(folder, monkeypatch):
    monkeypatch.setattr(device, "free_bytes", lambda _: 1000)
    with pytest.raises(TensorliftError, match=r"too large for the device: it needs .* GB for weights.*'int4'"):
        tensorlift.load(folder, device="cuda", context=64)


def test_memory_that_runs_out_later(folder, monkeypatch):
    def refuse(*arguments, **options):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 MiB. GPU 0 has a total capacity of")

    sequence = tensorlift.load(folder, device="cuda", context=64).sequence()
    monkeypatch.setattr(torch, "empty", refuse)
    with pytest.raises(TensorliftError, match=r"no room for a sequence's state: .*2\.00 MiB$"):
        sequence.commit([1])
    assert not len(sequence)
