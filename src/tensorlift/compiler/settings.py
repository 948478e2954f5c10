"""What a user chooses when a model is compiled."""

from typing import NamedTuple

from tensorlift.backends.cpu.backend import CpuBackend
from tensorlift.backends.cpu.targets import Target
from tensorlift.backends.protocol import Backend, Progress

DEVICES = ("cpu", "cuda")


def silent(stage: str, done: int, total: int | None) -> None:
    pass


class Settings(NamedTuple):
    backend: Backend
    weights: str = "auto"
    context: int | None = None
    progress: Progress = silent
    trusts_code: bool = False
    long_rope: bool = False


def backend_for(device: str, target: Target, threads: int) -> Backend:
    """Fails at once if the device cannot be had."""
    if device == "cpu":
        return CpuBackend(target, threads)
    from tensorlift.backends.gpu.device import open_device

    opened = open_device()
    # This imports Triton, which must come after the device has chosen between it and its interpreter.
    from tensorlift.backends.gpu.backend import GpuBackend

    return GpuBackend(opened, target, threads)
