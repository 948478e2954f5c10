"""A compiled model on a GPU. Importing this imports torch and Triton."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from tensorlift.backends.cpu.quantiser import Quantiser
from tensorlift.backends.gpu import ceilings, sampling
from tensorlift.backends.gpu.compile import compile_plan
from tensorlift.backends.gpu.device import open_device
from tensorlift.backends.gpu.executable import Executable
from tensorlift.backends.gpu.kernels import AnyKernel
from tensorlift.backends.gpu.layout import RowStore
from tensorlift.backends.gpu.memory import DeviceMemory
from tensorlift.backends.gpu.pass_table import SegmentWork
from tensorlift.backends.image import Image
from tensorlift.plan import Plan
from tensorlift.plan.statics import Statics
from tensorlift.runtime import files
from tensorlift.runtime.engine import Engine, Meter, Work
from tensorlift.runtime.settings import Settings


def write_kernels(plan: Plan, statics: Statics, directory: Path, settings: Settings) -> Image:
    with (directory / files.WEIGHTS).open("wb") as weights:
        store = RowStore(weights, statics, Quantiser(settings.target, settings.threads))
        image, kernels = compile_plan(plan, store, settings.weights, partial(settings.progress, settings.packing))
        store.finish()
    # JSON has no infinity, which a formula may hold.
    (directory / files.DESCRIPTIONS).write_bytes(msgspec.msgpack.encode(kernels))
    return image


class GpuEngine(Engine):
    draw_rows = staticmethod(sampling.draw_rows)

    def _open(self, directory: Path, weights: np.ndarray) -> None:
        self.device = open_device()
        self.memory = DeviceMemory(self.device)
        kernels = msgspec.msgpack.decode((directory / files.DESCRIPTIONS).read_bytes(), type=dict[str, AnyKernel])
        self.executable = Executable(self.image, kernels, weights, self.device)

    def _execute(self, batch: Sequence[Work], profile: np.ndarray | None) -> Any:
        return self.executable.run(
            [SegmentWork(x.ids, x.wanted, x.begin(), x.state.page_tables) for x in batch], profile
        )

    def pass_rows(self, position: int, share: float = 1.0) -> int:
        return self.image.max_rows

    def to_host(self, logits: Any) -> np.ndarray:
        return logits if isinstance(logits, np.ndarray) else logits.cpu().numpy()

    def meters(self, dtypes: Sequence[str]) -> tuple[Meter, dict[str, Meter]]:
        return ceilings.bandwidth(self.device), {dtype: ceilings.arithmetic(self.device, dtype) for dtype in dtypes}

    def listing(self, assembly: bool) -> str:
        return self.executable.listing("ptx" if assembly else "ttir")
