"""Packs other weights for an image. Neither a trace nor a kernel depends on a parameter's value, so both are kept."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import msgspec
import numpy as np

from tensorlift.backends import files
from tensorlift.backends.cpu import system
from tensorlift.backends.image import Image
from tensorlift.compiler.generate import plan_weights
from tensorlift.compiler.settings import Settings
from tensorlift.compiler.traced import Traced, map_trace, read_trace
from tensorlift.errors import reporting
from tensorlift.forks import freed_in_children
from tensorlift.weights.store import MATRICES, Packer, pack_stacks, read_places


class Repacker:
    def __init__(self, directory: Path, image: Image, settings: Settings) -> None:
        """What it needs is mapped now and read later, when the directory may be gone."""
        self._settings = settings
        self._trace_files = map_trace(directory / image.stages["program"])
        self._layout = system.map_file(directory / files.STATE_LAYOUT)
        self._lock = freed_in_children(threading.Lock())

    @cached_property
    def _traced(self) -> Traced:
        return read_trace(self._trace_files)

    @cached_property
    def _packer(self) -> Packer:
        """Kept, with the kernels that it compiles to quantise."""
        return self._settings.backend.packer()

    @contextmanager
    def packed(self, state_dict: object) -> Iterator[dict[str, np.ndarray]]:
        """The bytes of the stored files that hold parameters, laid out as the image's calls expect them."""
        from tensorlift.frontend.parameters import array_reader, parameter_name
        from tensorlift.frontend.state_dicts import StateLayout, tensor_reader

        backend, weights = self._settings.backend, self._settings.weights
        layout = msgspec.json.decode(self._layout.tobytes(), type=StateLayout)
        needed = [parameter_name(x.symbol) for x in self._traced.program.tensors if x.role == "parameter"]
        read = array_reader(tensor_reader(layout, state_dict, needed), finite=weights != "auto")
        plan, statics, stacks, places = plan_weights(self._traced, read, weights)
        with self._lock, reporting("Cannot store the new weights", OSError), system.temporary_folder() as folder:
            pack_stacks(stacks, statics, self._packer, folder, lambda done, total: None)
            places |= zip(stacks, read_places(folder), strict=True)
            with (folder / files.VECTORS).open("wb") as file:
                backend.write_vectors(plan, weights, places, file)
            yield {"matrices": system.map_file(folder / MATRICES), "vectors": system.map_file(folder / files.VECTORS)}
