"""An image with its files mapped and its code open: what a language model and an encoder both begin with."""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from weakref import WeakSet

import msgspec

from tensorlift.backends import files
from tensorlift.backends.cpu import system
from tensorlift.backends.cpu.executable import CpuExecutable
from tensorlift.backends.image import Image
from tensorlift.backends.protocol import Backend, Executable
from tensorlift.runtime.turns import Turns
from tensorlift.specs import Program
from tensorlift.weights.store import MATRICES


def read_image(directory: Path) -> Image:
    return msgspec.json.decode((directory / files.IMAGE).read_bytes(), type=Image)


class LoadedImage:
    def __init__(
        self,
        directory: Path,
        image: Image,
        backend: Backend,
        beside: "LoadedImage | None" = None,
        shares_matrices: bool = False,
    ) -> None:
        """It runs on the threads of the image `beside` it, and so takes turns with that one.

        If it `shares_matrices`, it also reads that one's, as a prediction head does.
        """
        self.image, self.threads = image, backend.threads
        traced, packed, code = (directory / image.stages[stage] for stage in ("program", "weights", "code"))
        # Mapped now, since the directory may be gone by the time it is read.
        self._program = system.map_file(traced / files.PROGRAM)
        paths = {"matrices": packed / MATRICES, "tables": traced / files.TABLES, "vectors": directory / files.VECTORS}
        stored = {kind: system.map_file(path) for kind, path in paths.items()}
        self._stored_bytes = {kind: len(values) for kind, values in stored.items()}
        self.weight_bytes = sum(self._stored_bytes.values())
        if beside and shares_matrices:
            assert isinstance(beside.executable, CpuExecutable), "heads run only on a CPU"
            stored |= {"matrices": beside.executable.stored["matrices"], "head_matrices": stored["matrices"]}
        self._lock: Turns = beside._lock if beside else Turns()
        # All that take turns by that lock, this one included.
        self._sharers: WeakSet[LoadedImage] = beside._sharers if beside else WeakSet()
        with self._lock:
            self.executable: Executable = backend.open(image, stored, code, beside and beside.executable)
            self._sharers.add(self)

    @property
    def turns(self) -> Turns:
        """Held for each native call. A caller that holds it for longer keeps the threads for several."""
        return self._lock

    @cached_property
    def program(self) -> Program:
        return Program.from_json(self._program.tobytes())

    def _join(self, host: "LoadedImage") -> None:
        if isinstance(self.executable, CpuExecutable) and isinstance(host.executable, CpuExecutable):
            host.executable.team.reserve(self.image.scratch_bytes)
            self.executable.team = host.executable.team
        self._lock, self._sharers, self.threads = host._lock, host._sharers, host.threads
        host._sharers.add(self)


def share_threads(images: Iterable[LoadedImage]) -> None:
    """Moves them to the team of the first, with their prediction heads and 4-bit copies. None may be running.

    Two teams would spin on each other's cores. Images on a GPU have no team, and take turns only among themselves.
    """
    hosts: dict[type, LoadedImage] = {}
    for image in images:
        host = hosts.setdefault(type(image.executable), image)
        for sharer in list(image._sharers):
            sharer._join(host)
