"""Finding the GPU, or Triton's interpreter in its place. This file alone works without Triton."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

from tensorlift.backends.cpu import system
from tensorlift.errors import TensorliftError

UNPROVEN = "The GPU backend has not run on a real GPU yet. `tensorlift verify --device cuda` checks a model on yours."


def has_triton() -> bool:
    return find_spec("triton") is not None


def interprets() -> bool:
    import triton

    return bool(triton.knobs.runtime.interpret)


def open_device() -> torch.device:
    """The current GPU, or the CPU under TRITON_INTERPRET=1."""
    if not has_triton():
        raise TensorliftError(
            "device 'cuda' needs the gpu extra: in a clone, " + 'pip install -c constraints.txt ".[gpu]"'
        )
    if interprets():
        _tell_once("TRITON_INTERPRET is set, so the GPU's kernels run on the CPU, very slowly. " + UNPROVEN)
        return torch.device("cpu")
    if not torch.cuda.is_available():
        cause = "PyTorch finds no GPU" if torch.version.cuda else f"PyTorch {torch.__version__} is built without CUDA"
        raise TensorliftError(f"device 'cuda' needs a GPU, and {cause}. Use device 'cpu'")
    if obstacle := obstacle_on(torch.cuda.current_device()):
        raise TensorliftError(f"device 'cuda' needs {obstacle}")
    _tell_once(UNPROVEN)
    return torch.device("cuda", torch.cuda.current_device())


@cache
def obstacle_on(index: int) -> str | None:
    """What the kernels lack on a GPU that PyTorch has found."""
    if not has_triton():
        return "Triton"
    if torch.version.hip or torch.cuda.get_device_capability(index) < (8, 0):
        return f"an NVIDIA GPU from Ampere on, not {torch.cuda.get_device_name(index)}"
    return _launcher_obstacle()


@cache
def _launcher_obstacle() -> str | None:
    """Triton builds its launcher from C as its driver starts, or finds it in its cache. Only trying tells if it can."""
    try:
        import triton

        triton.runtime.driver.active.get_current_target()
    except subprocess.CalledProcessError as error:
        cause = _build_failure(error)
    except Exception as error:  # A missing libcuda is even an AssertionError.
        cause = " ".join(str(error).split()) or type(error).__name__
    else:
        return None
    return f"Triton's launcher, which cannot be built: {cause}"


def _build_failure(error: subprocess.CalledProcessError) -> str:
    includes = [Path(x.removeprefix("-I")) for x in error.cmd if x.startswith("-I")]
    if includes and not any((folder / "Python.h").exists() for folder in includes):
        package = f"python3.{sys.version_info.minor}-dev"
        return f"Python.h is missing. Install Python's headers, which Debian and Ubuntu call {package}"
    return f"{error.cmd[0]} ended with status {error.returncode}, and its messages are on stderr"


@cache
def _tell_once(text: str) -> None:
    print(text, file=sys.stderr)


@contextmanager
def launching_on(device: torch.device) -> Iterator[None]:
    """Triton launches on the current GPU. Its interpreter would warn of the NaN in lanes that are masked off."""
    from triton import OutOfResources

    try:
        with torch.cuda.device(device) if device.type == "cuda" else np.errstate(all="ignore"):
            yield
    except OutOfResources as error:
        raise TensorliftError(
            f"a kernel needs {error.required} of {error.name}, and this GPU has {error.limit}. Use the CPU"
        ) from error


def synchronise(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return system.memory_bytes()
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


@contextmanager
def room_for(what: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise TensorliftError(f"the GPU has no room for {what}: {str(error).partition('. GPU')[0]}") from error
