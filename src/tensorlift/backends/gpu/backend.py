"""The GPU's backend: descriptions of kernels, each of which Triton compiles at its first launch."""

from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import torch

from tensorlift.backends import files
from tensorlift.backends.cpu.quantiser import Quantiser
from tensorlift.backends.cpu.targets import Target
from tensorlift.backends.gpu.executable import GpuExecutable
from tensorlift.backends.gpu.kernels import AnyKernel
from tensorlift.backends.gpu.launches import GpuLauncher
from tensorlift.backends.gpu.layout import RowStore
from tensorlift.backends.image import Image
from tensorlift.backends.protocol import Progress
from tensorlift.plan import Plan
from tensorlift.plan.statics import Statics


class GpuBackend(NamedTuple):
    """The `host` CPU's threads quantise the weights."""

    device: torch.device
    host: Target
    threads: int = 1
    name: str = "cuda"

    def compile(self, plan: Plan, statics: Statics, weights: str, directory: Path, progress: Progress) -> Image:
        with (directory / files.WEIGHTS).open("wb") as file:
            store = RowStore(file, statics, Quantiser(self.host, self.threads))
            launcher = GpuLauncher(plan, store, weights)
            image = launcher.image(self.name, progress)
            store.finish()
        kernels = {name: kernel for kernel, name in launcher.names.items()}
        # JSON has no infinity, which a formula may hold.
        (directory / files.DESCRIPTIONS).write_bytes(msgspec.msgpack.encode(kernels))
        return image

    def open(self, image: Image, weights: np.ndarray, directory: Path) -> GpuExecutable:
        kernels = msgspec.msgpack.decode((directory / files.DESCRIPTIONS).read_bytes(), type=dict[str, AnyKernel])
        return GpuExecutable(image, kernels, weights, self.device)
