"""Packs other weights for an image. Neither a trace nor a kernel depends on a parameter's value, so both are kept."""

import io
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path

import msgspec
import numpy as np

from tensorlift.backends import files
from tensorlift.backends.cpu import system
from tensorlift.backends.image import Image
from tensorlift.compiler.generate import plan_weights
from tensorlift.compiler.holdings import LOOSE, loose_values
from tensorlift.compiler.settings import Settings
from tensorlift.compiler.traced import Traced, map_trace, read_trace
from tensorlift.errors import BadValueError, TensorliftError
from tensorlift.forks import freed_in_children
from tensorlift.plan.statics import Statics, float_type
from tensorlift.weights.precision import BITS
from tensorlift.weights.store import MATRICES, Packer, Placed, Stack, read_cubes, read_places

# Packing only moves memory, which a few threads keep busy. Each of them holds a copy of one stack.
_MOST_THREADS = 4


class Repacker:
    def __init__(self, directory: Path, image: Image, settings: Settings) -> None:
        """What it needs is read or mapped now, since the directory may be gone by the first update."""
        self._settings = settings
        self._trace_files = map_trace(directory / image.stages["program"])
        packed = directory / image.stages["weights"]
        self._places, self._matrix_bytes = read_places(packed), (packed / MATRICES).stat().st_size
        self._layout = system.map_file(directory / files.STATE_LAYOUT)
        self._lock = freed_in_children(threading.Lock())

    @cached_property
    def _traced(self) -> Traced:
        return read_trace(self._trace_files)

    @cached_property
    def _packer(self) -> Packer:
        """Kept, with the kernels that it compiles to quantise."""
        return self._settings.backend.packer()

    def packed(self, state_dict: object) -> dict[str, np.ndarray]:
        """The bytes of the stored files that hold parameters, laid out as the image's calls expect them."""
        from tensorlift.frontend.parameters import array_reader, parameter_name
        from tensorlift.frontend.state_dicts import StateLayout, tensor_reader

        if self._settings.calibrator:
            raise BadValueError("update_weights cannot calibrate new weights. Load them, or load without calibrate")
        if form := next((place.format for place in self._places if place.format), None):
            raise BadValueError(
                f"update_weights cannot replace weights that were loaded in {form.name}. "
                "Load the unquantised checkpoint"
            )
        backend, weights = self._settings.backend, self._settings.weights
        layout = msgspec.json.decode(self._layout.tobytes(), type=StateLayout)
        needed = [parameter_name(x.symbol) for x in self._traced.program.tensors if x.role == "parameter"]
        read = array_reader(tensor_reader(layout, state_dict, needed), finite=weights in BITS)
        plan, statics, stacks, places = plan_weights(self._traced, read, weights, backend.caches_latents)
        places |= zip(stacks, self._places, strict=True)
        backend.write_vectors(plan, weights, places, vectors := io.BytesIO())
        stored = {"matrices": system.zeroed_memory(self._matrix_bytes), "vectors": system.zeroed_memory(vectors.tell())}
        stored["vectors"][:] = np.frombuffer(vectors.getbuffer(), np.uint8)
        # The quantiser has threads of its own, and serves one caller at a time.
        threads = min(backend.threads, _MOST_THREADS) if weights not in BITS else 1
        with self._lock, ThreadPoolExecutor(threads) as pool:
            list(pool.map(partial(_pack, self._packer, statics, stored["matrices"]), stacks, self._places))
        return stored | {LOOSE: loose_values(self._traced.program, statics)}


def _pack(packer: Packer, statics: Statics, target: np.ndarray, stack: Stack, place: Placed) -> None:
    cubes = read_cubes(statics, stack.matrices)
    if (float_type(cubes[0]), *cubes[0].shape) != (place.dtype, place.experts, place.outputs, place.depth):
        raise TensorliftError("the new weights do not fit the model's machine code. Load the model again")
    offset = place.offset
    for piece in packer(cubes, place, stack.factors(statics, cubes)):
        target[offset : offset + piece.nbytes] = piece.reshape(-1).view(np.uint8)
        offset += piece.nbytes
