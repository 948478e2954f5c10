"""An image with its files mapped and its code open: what a language model and an encoder both begin with."""

import threading
from functools import cached_property
from pathlib import Path

import msgspec
import numpy as np

from tensorlift.backends import files
from tensorlift.backends.cpu import system
from tensorlift.backends.image import Image
from tensorlift.backends.protocol import Backend, Executable
from tensorlift.forks import freed_in_children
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
        shared_matrices: np.ndarray | None = None,
    ) -> None:
        """It runs on the threads of the image `beside` it, and so takes turns with that one."""
        self.image, self.threads = image, backend.threads
        traced, packed, code = (directory / image.stages[stage] for stage in ("program", "weights", "code"))
        # Mapped now, since the directory may be gone by the time it is read.
        self._program = system.map_file(traced / files.PROGRAM)
        paths = {"matrices": packed / MATRICES, "tables": traced / files.TABLES, "vectors": directory / files.VECTORS}
        stored = {kind: system.map_file(path) for kind, path in paths.items()}
        self._stored_bytes = {kind: len(values) for kind, values in stored.items()}
        self.weight_bytes = sum(self._stored_bytes.values())
        if shared_matrices is not None:
            stored |= {"matrices": shared_matrices, "head_matrices": stored["matrices"]}
        self._lock: threading.Lock = beside._lock if beside else freed_in_children(threading.Lock())
        with self._lock:
            self.executable: Executable = backend.open(image, stored, code, beside and beside.executable)

    @cached_property
    def program(self) -> Program:
        return Program.from_json(self._program.tobytes())
