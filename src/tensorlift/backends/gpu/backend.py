"""The GPU's backend: descriptions of kernels, each of which Triton compiles at its first launch."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec
import numpy as np
import torch

from tensorlift.backends import files
from tensorlift.backends.cpu.quantiser import Quantiser
from tensorlift.backends.cpu.targets import Target
from tensorlift.backends.gpu.executable import GpuExecutable
from tensorlift.backends.gpu.kernels import AnyKernel
from tensorlift.backends.gpu.launches import GpuLauncher
from tensorlift.backends.gpu.layout import in_rows
from tensorlift.backends.image import Image
from tensorlift.plan import Plan
from tensorlift.weights.store import Packer, Placed, Stack


class GpuBackend(NamedTuple):
    """The `host` CPU's threads quantise the weights."""

    device: torch.device
    host: Target
    threads: int = 1
    name: str = "cuda"
    caches_latents: bool = False  # a head has at most MOST_HEAD_SIZE elements

    def packer(self) -> Packer:
        return partial(in_rows, Quantiser(self.host, self.threads))

    def generate(self, plan: Plan, weights: str, places: Mapping[Stack, Placed], file: BinaryIO) -> tuple[Image, bytes]:
        launcher = GpuLauncher(plan, weights, places, file)
        image = launcher.image(self.name)
        # JSON has no infinity, which a formula may hold.
        return image, msgspec.msgpack.encode({name: kernel for kernel, name in launcher.names.items()})

    def write_vectors(self, plan: Plan, weights: str, places: Mapping[Stack, Placed], file: BinaryIO) -> None:
        GpuLauncher(plan, weights, places, file).lay_out()

    def compile(self, source: bytes, directory: Path) -> None:
        (directory / files.DESCRIPTIONS).write_bytes(source)

    def open(
        self, image: Image, stored: Mapping[str, np.ndarray], directory: Path, beside: object = None
    ) -> GpuExecutable:
        kernels = msgspec.msgpack.decode((directory / files.DESCRIPTIONS).read_bytes(), type=dict[str, AnyKernel])
        return GpuExecutable(image, kernels, stored, self.device)
