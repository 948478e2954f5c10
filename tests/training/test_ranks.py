"""Real processes over gloo, against one process. Each has a time limit, since the usual fault is a hang."""

import subprocess
import sys
from threading import Timer

import pytest
import torch
from safetensors.torch import load_file

from tensorlift import TensorliftError
from tensorlift.frontend.checkpoint.tensors import StoredTensor
from tensorlift.training.network import Network
from tensorlift.training.ranks import Ranks
from tests.pytorch.naive import assert_near
from tests.training.support import TIME_LIMIT, finetune, metrics, start_ranks

ALL = "gate,up,down,router,attention"


@pytest.fixture
def started(port):
    processes = []

    def start(count, *arguments):
        processes.extend(start_ranks(count, port, *arguments))
        return processes

    def stop():
        for process in processes:
            process.kill()
            process.wait()

    limit = Timer(TIME_LIMIT, stop)
    limit.start()
    yield start
    limit.cancel()
    stop()


def assert_all_succeed(processes):
    assert [process.stderr.read() for process in processes if process.wait()] == []


def assert_same_runs(actual, expected):
    """Adam's running means are sums of the gradients, so they show every one of them."""
    for name in ("loss", "grad_norm", "held_out_loss"):
        assert metrics(actual, name) == pytest.approx(metrics(expected, name), rel=1e-5)
    paths = list(expected.glob("tensorlift-checkpoint-*/*"))
    assert any("experts" in path.name for path in paths) and any("mlp.gate" in path.name for path in paths)
    for path in paths:
        assert_near(load_file(actual / path.relative_to(expected))["mean"], load_file(path)["mean"], 1e-4, path.name)
    for path in expected.glob("*.safetensors"):
        torch.testing.assert_close(load_file(actual / path.name), load_file(path), rtol=0, atol=1e-4)


def test_exchanges_with_empty_frozen_and_idle_ranks(started):
    assert_all_succeed(started(3, "-m", "tests.training.exchange_rank"))


def test_two_ranks_under_torchrun(moe, sums, tmp_path):
    options = "--steps", 2, "--train", ALL, "--top-experts", 5, "--batch-size", 5, "--pass-tokens", 90, "--clip", 0.01
    finetune(moe, sums, tmp_path / "one", *options)
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [*launch, "--nproc-per-node", 2, "-m", "tensorlift", "finetune", moe, sums, "--out", tmp_path / "two"]
    done = subprocess.run(list(map(str, [*command, *options])), capture_output=True, text=True, timeout=TIME_LIMIT)
    assert done.stdout == f"Saved the adapter in {tmp_path / 'two'}\n", done.stderr
    assert_same_runs(tmp_path / "two", tmp_path / "one")


def test_three_ranks_resume_one_with_a_rank_that_owns_nothing_and_one_without_examples(moe, sums, tmp_path, started):
    options = "--full", "--batch-size", 2, "--experts", "0,2,5", "--save-every", 1, "--resume"
    finetune(moe, sums, tmp_path / "one", *options, "--steps", 3)
    finetune(moe, sums, tmp_path / "three", *options, "--steps", 1)
    command = "-m", "tensorlift", "finetune", moe, sums, "--out", tmp_path / "three", "--threads", 1
    assert_all_succeed(started(3, *command, *options, "--steps", 3, "--ownership", "0,3,3,8"))
    assert_same_runs(tmp_path / "three", tmp_path / "one")


def test_when_a_rank_is_killed_the_other_says_so_and_the_run_resumes(moe, sums, tmp_path, started):
    options = "--train", ALL, "--save-every", 1, "--batch-size", 4
    command = "-m", "tensorlift", "finetune", moe, sums, "--out", tmp_path / "cut", "--threads", 1
    first, second = started(2, *command, *options, "--steps", 999)
    assert any(line.startswith("step 3/") for line in first.stderr)
    second.kill()
    assert "error: another rank has stopped" in first.stderr.read()
    assert first.wait() == 1
    steps = len(metrics(tmp_path / "cut")) + 2
    assert "Resuming after step" in finetune(moe, sums, tmp_path / "cut", *options, "--steps", steps, "--resume")
    finetune(moe, sums, tmp_path / "whole", *options, "--steps", steps)
    assert_same_runs(tmp_path / "cut", tmp_path / "whole")


@pytest.mark.parametrize("model_type", ["qwen3_moe", "granitemoe"])
def test_a_rank_reads_only_its_own_experts(checkpoint, monkeypatch, model_type):
    folder, read, sizes = checkpoint(model_type), StoredTensor.read, []

    def counted(stored, *rows):
        tensor = read(stored, *rows)
        sizes.append(tensor.numel() * ("experts" in stored.key or tensor.dim() == 3))
        return tensor

    whole = Network(folder, Ranks())
    count = next(iter(whole.layers.values())).ownership[-1]
    monkeypatch.setattr(StoredTensor, "read", counted)
    part = Network(folder, Ranks(1, 3), [0, 2, 5, count])
    cubes = [
        (x, whole.layers[path].cubes[name]) for path, layer in part.layers.items() for name, x in layer.cubes.items()
    ]
    assert all(torch.equal(own, everyones[2:5]) for own, everyones in cubes)
    assert sum(sizes) == sum(own.numel() for own, _ in cubes)


def test_a_world_size_without_torchrun_is_named(moe, sums, tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(TensorliftError, match=r"cannot join the ranks .* RANK"):
        finetune(moe, sums, tmp_path)


def test_ranks_with_other_options_stop(moe, sums, tmp_path, started):
    script = "import os, sys; sys.argv += ['--seed', os.environ['RANK']]; from tensorlift.cli import main; main()"
    for process in started(2, "-c", script, "finetune", moe, sums, "--out", tmp_path):
        assert "the ranks do not all have the same options" in process.stderr.read()
