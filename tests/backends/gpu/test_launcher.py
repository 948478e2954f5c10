"""A GPU on which Triton cannot build its launcher. The build is Triton's own, and the GPU's tensors are fake."""

import sysconfig

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode

import tensorlift
from tensorlift import TensorliftError, ops
from tensorlift.backends.gpu import device
from tensorlift.pytorch.ops import devices


class Norm(nn.Module):
    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


@pytest.fixture
def nvidia(monkeypatch, tmp_path):
    """Triton's driver for an Ampere GPU, before anything has been built."""
    from triton.backends.nvidia import driver as nvidia
    from triton.runtime import build, driver

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    monkeypatch.setattr(driver, "_active", None)
    monkeypatch.setattr(driver, "_default", None)
    monkeypatch.setattr(nvidia.CudaDriver, "is_active", lambda: True)
    monkeypatch.setattr(nvidia, "library_dirs", list)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (8, 6))
    monkeypatch.setattr(device, "interprets", lambda: False)
    caches = [x for module in (device, devices, build) for x in vars(module).values() if hasattr(x, "cache_clear")]
    for cache in caches:
        cache.cache_clear()
    yield nvidia
    for cache in caches:
        cache.cache_clear()


@pytest.fixture
def no_headers(nvidia, monkeypatch, tmp_path):
    """A compiler that only fails stands in, so that the test needs none."""
    paths = sysconfig.get_paths() | {"include": str(tmp_path)}
    monkeypatch.setattr(sysconfig, "get_paths", lambda *arguments, **options: paths)
    monkeypatch.setenv("CC", "false")


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"PATH": ""}, "C compiler"),
        ({"CC": "/absent/cc"}, "No such file or directory: '/absent/cc'"),
        ({"CC": "false"}, "false ended with status 1"),
        ({"TRITON_CACHE_DIR": "/dev/null/triton"}, "Not a directory: '/dev/null/triton"),
    ],
)
def test_each_cause_is_named(nvidia, monkeypatch, tmp_path, variables, cause):
    (tmp_path / "Python.h").touch()
    monkeypatch.setattr(nvidia, "include_dirs", [str(tmp_path)])
    monkeypatch.delenv("CC", raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert cause in device.obstacle_on(0)


def test_a_missing_libcuda_is_named(nvidia, monkeypatch):
    monkeypatch.setattr(nvidia, "library_dirs", nvidia.libcuda_dirs.__wrapped__)
    monkeypatch.setattr(nvidia.subprocess, "check_output", lambda command: b"")
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)
    assert "libcuda.so" in device.obstacle_on(0)


def test_load_and_the_ops_give_one_error(no_headers, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(devices, "_interpreting", [None])  # which sends a CPU tensor the GPU's way
    for call in lambda: tensorlift.load("any/model", device="cuda"), lambda: ops.softmax(torch.ones(2, 3)):
        with pytest.raises(TensorliftError, match=r"^device 'cuda' needs Triton's launcher.* Python\.h is missing"):
            call()


ways_in = pytest.mark.parametrize(
    "prepare",
    [
        tensorlift.optimize,
        lambda module: torch.compile(module, backend="tensorlift"),
        lambda module: torch.compile(tensorlift.optimize(module), backend="eager"),
    ],
    ids=["optimize", "backend", "compiled optimize"],
)


def is_on_our_kernels(prepare):
    torch._dynamo.reset()
    module = prepare(Norm())
    with FakeTensorMode() as mode:
        called, dispatch = [], mode.dispatch
        mode.dispatch = lambda op, *others: called.append(op) or dispatch(op, *others)
        module(torch.empty(2, 5, 8, device="cuda"))
    return torch.ops.tensorlift.rms_norm.default in called


@ways_in
def test_pytorch_takes_over_with_a_warning(no_headers, prepare):
    with pytest.warns(UserWarning, match=r"to PyTorch: .* Python\.h is missing"):
        assert not is_on_our_kernels(prepare)


@ways_in
@pytest.mark.filterwarnings("error:tensorlift")
def test_a_driver_that_starts_is_used(nvidia, monkeypatch, prepare):
    monkeypatch.setattr(nvidia.CudaDriver, "__init__", lambda driver: None)
    monkeypatch.setattr(nvidia.CudaDriver, "get_current_target", lambda driver: None)
    assert is_on_our_kernels(prepare)
