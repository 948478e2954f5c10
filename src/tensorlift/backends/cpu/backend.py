"""The CPU's backend: kernels in LLVM IR, compiled to one object file."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec
import numpy as np

from tensorlift.backends import files
from tensorlift.backends.cpu import jit, system
from tensorlift.backends.cpu.executable import CpuExecutable
from tensorlift.backends.cpu.targets import Target
from tensorlift.backends.image import Image
from tensorlift.plan import Plan
from tensorlift.weights.store import Packer, Placed, Stack, in_panels


class CpuBackend(NamedTuple):
    target: Target
    threads: int = 1
    caches_latents: bool = True

    @property
    def name(self) -> str:
        return str(self.target)

    def packer(self) -> Packer:
        from tensorlift.backends.cpu.quantiser import Quantiser  # A warm start does without the kernels' modules.

        return partial(in_panels, self.target, Quantiser(self.target, self.threads))

    def generate(self, plan: Plan, weights: str, places: Mapping[Stack, Placed], file: BinaryIO) -> tuple[Image, bytes]:
        from tensorlift.backends.cpu.launches import CpuLauncher

        launcher = CpuLauncher(plan, weights, places, file, self.target)
        image, module = launcher.image(self.name), launcher.module
        return msgspec.structs.replace(image, scratch_bytes=module.scratch_bytes), str(module.ir).encode()

    def write_vectors(self, plan: Plan, weights: str, places: Mapping[Stack, Placed], file: BinaryIO) -> None:
        from tensorlift.backends.cpu.launches import CpuLauncher

        CpuLauncher(plan, weights, places, file, self.target).lay_out()

    def compile(self, source: bytes, directory: Path) -> None:
        (directory / files.CODE).write_bytes(jit.object_code(source.decode(), self.target))
        (directory / files.SOURCE).write_bytes(source)

    def open(
        self, image: Image, stored: Mapping[str, np.ndarray], directory: Path, beside: CpuExecutable | None = None
    ) -> CpuExecutable:
        code, source = (directory / files.CODE).read_bytes(), system.map_file(directory / files.SOURCE)
        return CpuExecutable(image, code, source, stored, self.target, beside.team if beside else self.threads)
