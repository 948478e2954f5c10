"""What the compiler and the runtime ask of a backend. `cpu` and `gpu` implement it."""

from array import array
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Protocol, TypeAlias

import numpy as np

from tensorlift.backends.image import Image
from tensorlift.backends.segment import Segment
from tensorlift.plan import Plan
from tensorlift.weights.store import Packer, Placed, Stack

# In the memory of a backend's device: a NumPy array on the CPU, and a tensor on a GPU.
DeviceArray: TypeAlias = Any
# Gives a rate, as it is now.
Meter = Callable[[], float]
# The stage, the work done, and all of that stage's work if it is known.
Progress = Callable[[str, int, int | None], None]


class Pass(NamedTuple):
    """The plan's inputs for each row, which rows are wanted, and each sequence's segment and page tables."""

    ids: "array[int]"
    positions: "array[int]"
    wanted_rows: "array[int]"
    segments: list[Segment]
    page_tables: list[list["array[int]"]]
    # Whether each chunk of the logits is wanted, if not all are. A backend may give −∞ for the others.
    shortlist: np.ndarray | None = None
    hidden_in: np.ndarray | None = None  # for each row, if the plan takes hidden states
    hidden_out: np.ndarray | None = None  # to be filled for each wanted row
    unscored: int = 0  # so many of the last wanted rows get hidden states only


class Memory(Protocol):
    """For sequences' state."""

    def block(self, size: int) -> DeviceArray:
        """Bytes with no defined contents, which can be assigned to as a slice."""

    def pages(self, page_bytes: int) -> list[DeviceArray]:
        """At least one."""

    def address(self, block: DeviceArray) -> int: ...


class Executable(Protocol):
    """An image bound to its code, weights and working memory. It runs one pass at a time."""

    @property
    def memory(self) -> Memory: ...

    @property
    def draw_rows(self) -> Callable[..., DeviceArray] | None:
        """Where logits stay on a device, this chooses tokens there."""

    def run(self, entry: str, batch: Pass, profile: np.ndarray | None) -> DeviceArray:
        """The entry point's wanted rows, for a batch that has been checked. `profile` gets the time after each call."""

    def replace_stored(self, stored: Mapping[str, np.ndarray]) -> None:
        """Takes other bytes, in the same layout, for some of the stored files. No pass is running."""

    def pass_rows(self, position: int, share: float) -> int:
        """How many tokens to take at once from this position on, in a share of the usual time."""

    def to_host(self, values: DeviceArray) -> np.ndarray: ...

    def meters(self, dtypes: Sequence[str]) -> tuple[Meter, dict[str, Meter]]:
        """Of the bytes read per second, and of the operations per second in each type."""

    def listing(self, assembly: bool) -> str:
        """The kernels' optimised IR, or their assembly."""


class Backend(Protocol):
    @property
    def name(self) -> str:
        """Backends of one name compile alike."""

    @property
    def threads(self) -> int: ...

    @property
    def caches_latents(self) -> bool:
        """If not, latent attention is expanded for it."""

    def packer(self) -> Packer: ...

    def generate(self, plan: Plan, weights: str, places: Mapping[Stack, Placed], file: BinaryIO) -> tuple[Image, bytes]:
        """Also gives the kernels' source, and writes the weights that have no place yet to the file."""

    def write_vectors(self, plan: Plan, weights: str, places: Mapping[Stack, Placed], file: BinaryIO) -> None:
        """Only writes the file that `generate` does."""

    def compile(self, source: bytes, directory: Path) -> None: ...

    def open(self, image: Image, stored: Mapping[str, np.ndarray], directory: Path, beside: Any = None) -> Executable:
        """`stored` has the bytes of each `StoredFile`. The code's directory may be gone afterwards.

        It takes turns with the executable `beside` it, if any, and may use that one's threads.
        """
