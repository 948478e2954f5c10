"""A loaded model's Program and weights, kept within reach so that they can be saved."""

import threading
from collections.abc import Callable
from pathlib import Path

import msgspec
import numpy as np

from tensorlift.backends import files
from tensorlift.backends.cpu import system
from tensorlift.backends.cpu.backend import CpuBackend
from tensorlift.backends.image import Image
from tensorlift.compiler.holdings import HOLDINGS, LOOSE
from tensorlift.compiler.settings import Settings
from tensorlift.compiler.traced import map_trace
from tensorlift.errors import TensorliftError
from tensorlift.forks import freed_in_children
from tensorlift.weights.precision import quantised_as
from tensorlift.weights.store import MATRICES, read_places

# In the image of an export: the `weights` and `long_rope` that it stands for, whatever `load` was given.
EXPORTED_AS = "exported_as.json"


class Held:
    def __init__(self, directory: Path, image: Image, settings: Settings) -> None:
        """All is read or mapped now, since the directory may be gone by the time that the model is saved."""
        assert isinstance(settings.backend, CpuBackend)
        traced, packed = (directory / image.stages[stage] for stage in ("program", "weights"))
        self.image, self.target, self.places = image, settings.backend.target, read_places(packed)
        self.trace, self.tables = map_trace(traced), system.map_file(traced / files.TABLES)
        self.holdings = system.map_file(directory / HOLDINGS)
        self.weights, self.long_rope = quantised_as(settings.weights), settings.long_rope
        if (record := directory / EXPORTED_AS).is_file():
            self.weights, self.long_rope = msgspec.json.decode(record.read_bytes())
        self._values: tuple[np.ndarray, np.ndarray] | None
        self._values = system.map_file(packed / MATRICES), system.map_file(directory / LOOSE)
        self._lock = freed_in_children(threading.Lock())

    def values(self) -> tuple[np.ndarray, np.ndarray]:
        """The packed matrices and the loose values, of one version of the weights."""
        with self._lock:
            if self._values is None:
                raise TensorliftError("update_weights was interrupted as it swapped the weights. Call it again")
            return self._values

    def replace(self, matrices: np.ndarray, loose: np.ndarray, in_engine: Callable[[], None]) -> None:
        with self._lock:
            self._values = None
            in_engine()
            self._values = matrices, loose
