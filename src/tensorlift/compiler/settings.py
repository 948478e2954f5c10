"""What a user chooses when a model is compiled."""

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

from tensorlift.backends.cpu.backend import CpuBackend
from tensorlift.backends.cpu.targets import Target
from tensorlift.backends.protocol import Backend, Progress
from tensorlift.errors import BadValueError

if TYPE_CHECKING:
    from tensorlift.compiler.generate import Unpacked

DEVICES = ("cpu", "cuda")
KV_TYPES = ("auto", "int8")


def silent(stage: str, done: int, total: int | None) -> None:
    pass


class Calibrator(Protocol):
    """Makes the weights stage by running the model, which takes packages that come after the compiler."""

    @property
    def label(self) -> str:
        """For the cache's list."""

    @property
    def key(self) -> object:
        """Stands for its options and its code."""

    def inputs(self, model: "Unpacked") -> object:
        """Stands for what it reads of a model beside the parameters."""

    def pack(self, model: "Unpacked", directory: Path) -> None: ...


class Settings(NamedTuple):
    backend: Backend
    weights: str = "auto"
    context: int | None = None
    progress: Progress = silent
    trusts_code: bool = False
    long_rope: bool = False
    calibrator: Calibrator | None = None
    kv: str = "auto"
    with_head: bool = True  # the prediction head, if the checkpoint has one
    is_encoder: bool = False


def check_kv(kv: str, device: str) -> None:
    if kv != "auto" and device != "cpu":
        raise BadValueError(f"kv={kv!r} works only on the CPU, and not with device={device!r}")


def backend_for(device: str, target: Target, threads: int) -> Backend:
    """Fails at once if the device cannot be had."""
    if device == "cpu":
        return CpuBackend(target, threads)
    from tensorlift.backends.gpu.device import open_device

    opened = open_device()
    # This imports Triton, which must come after the device has chosen between it and its interpreter.
    from tensorlift.backends.gpu.backend import GpuBackend

    return GpuBackend(opened, target, threads)
