"""The CPU's backend: kernels in LLVM IR, compiled to one object file."""

from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from tensorlift.backends import files
from tensorlift.backends.cpu import jit, system
from tensorlift.backends.cpu.executable import CpuExecutable
from tensorlift.backends.cpu.targets import Target
from tensorlift.backends.image import Image
from tensorlift.backends.protocol import Progress
from tensorlift.plan import Plan
from tensorlift.plan.statics import Statics
from tensorlift.weights.store import WeightStore


class CpuBackend(NamedTuple):
    target: Target
    threads: int = 1

    @property
    def name(self) -> str:
        return str(self.target)

    def compile(self, plan: Plan, statics: Statics, weights: str, directory: Path, progress: Progress) -> Image:
        # A warm start does without the kernels' modules.
        from tensorlift.backends.cpu.launches import CpuLauncher
        from tensorlift.backends.cpu.quantiser import Quantiser

        with (directory / files.WEIGHTS).open("wb") as file:
            store = WeightStore(file, statics, self.target, Quantiser(self.target, self.threads))
            launcher = CpuLauncher(plan, store, weights, self.target)
            image = launcher.image(self.name, progress)
            store.finish()
        progress("Generating code", 0, None)
        source = str(launcher.module.ir)
        (directory / files.CODE).write_bytes(jit.object_code(source, self.target))
        (directory / files.SOURCE).write_bytes(source.encode())
        return msgspec.structs.replace(image, scratch_bytes=launcher.module.scratch_bytes)

    def open(self, image: Image, weights: np.ndarray, directory: Path) -> CpuExecutable:
        code, source = (directory / files.CODE).read_bytes(), system.map_file(directory / files.SOURCE)
        return CpuExecutable(image, code, source, weights, self.target, self.threads)
