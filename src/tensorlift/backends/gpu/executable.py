"""An image bound to its kernels, weights and memory on a device."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tensorlift.backends.gpu import device as devices
from tensorlift.backends.gpu import memory
from tensorlift.backends.gpu.graphs import graph_of
from tensorlift.backends.gpu.kernels import AnyKernel
from tensorlift.backends.gpu.kernels.base import SHORT_ROWS, Counts
from tensorlift.backends.gpu.maths import FUSED
from tensorlift.backends.gpu.pass_table import PassSizes, PassTable, SegmentWork
from tensorlift.backends.image import Argument, Image
from tensorlift.errors import TensorliftError

# Enough for every width of verification and of preview.
_MOST_GRAPHS = 96


class Ready(NamedTuple):
    call: int  # its position in the image
    function: Any
    grid: tuple[int, ...]
    arguments: Sequence[Any]
    options: dict[str, int]


def _launch(launches: Iterable[Ready]) -> None:
    for _, function, grid, arguments, options in launches:
        function[grid](*arguments, **options)


class Executable:
    """Every value that differs between two passes of equal sizes is in the pass's table, so a graph can replay them."""

    @torch.inference_mode(False)  # Its tensors are written again outside that mode.
    def __init__(
        self, image: Image, kernels: Mapping[str, AnyKernel], weights: np.ndarray, device: torch.device
    ) -> None:
        self._image, self._device = image, device
        self._short, self._long = kernels, {name: kernel.for_long_pass() for name, kernel in kernels.items()}
        memory.check_room(device, len(weights), image.arena_bytes + 4 * SHORT_ROWS * image.vocabulary)
        with devices.room_for("this model"):
            self._weights = memory.uploaded(weights, device)
            self._arena = torch.empty(image.arena_bytes // 4, dtype=torch.float32, device=device)
            self._logits = torch.empty(SHORT_ROWS, image.vocabulary, dtype=torch.float32, device=device)
            self._table = PassTable(image, device)
        self._arguments = [[self._bound(x) for x in call.arguments] for call in image.calls]
        self._stream: Any = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._graphs: dict[PassSizes, Callable[[], None]] = {}

    def run(self, batch: Sequence[SegmentWork], profile: np.ndarray | None = None) -> Tensor:
        """Queues a pass, and returns its logits on the device without waiting for them."""
        with devices.launching_on(self._device), devices.room_for("a pass"):
            self._follow_last_pass()
            sizes = self._table.upload(batch)
            is_long = sizes.rows > SHORT_ROWS
            logits = self._logits.new_empty(sizes.wanted, self._image.vocabulary) if is_long else self._logits
            if profile is not None:
                self._profile(self._launches(sizes, logits), profile)
            elif replay := self._graphs.get(sizes):
                replay()
            else:
                launch = partial(_launch, list(self._launches(sizes, logits)))
                launch()
                if not is_long:
                    self._keep(sizes, launch)
            return logits if is_long else logits[: sizes.wanted].clone()

    def listing(self, stage: str) -> str:
        """Every kernel at one of Triton's stages."""
        if self._device.type != "cuda":
            raise TensorliftError("Triton's interpreter compiles nothing, so there is no code to print")
        with devices.launching_on(self._device):
            return "\n".join(dict.fromkeys(kernel.asm[stage] for kernel in self.compiled()))

    def compiled(self) -> Iterator[Any]:
        """The kernels of a short pass and of a long one, without running them."""
        for rows in 1, self._image.max_rows:
            for _, function, grid, arguments, options in self._launches(PassSizes(rows, rows, 1, 1), self._logits):
                yield function.warmup(*arguments, grid=grid, **options)

    def _launches(self, sizes: PassSizes, logits: Tensor) -> Iterator[Ready]:
        values = self._table.sections(sizes) | {"rows": sizes.rows, "wanted_count": sizes.wanted, "logits": logits}
        kernels = self._short if sizes.rows <= SHORT_ROWS else self._long
        for position, (call, bound) in enumerate(zip(self._image.calls, self._arguments, strict=True)):
            counts = Counts(sizes.wanted if call.in_head else sizes.rows, sizes.segments, sizes.tiles)
            if (kernel := kernels[call.kernel]) and counts.rows:
                arguments = [kernel, *(values[x] if type(x) is str else x for x in bound)]
                if (function := kernel.function).arg_names[-1] == "others":
                    named = len(function.arg_names) - 1
                    arguments[named:] = [tuple(arguments[named:])]
                yield Ready(position, function, kernel.grid(counts), arguments, kernel.options | FUSED)

    def _follow_last_pass(self) -> None:
        """Passes share their memory, and callers may be on different streams."""
        if self._stream is not None:
            last, self._stream = self._stream, torch.cuda.current_stream()
            if last != self._stream:
                self._stream.wait_stream(last)

    def _profile(self, launches: Iterable[Ready], profile: np.ndarray) -> None:
        self._stamp(profile, 0)
        for ready in launches:
            _launch([ready])
            self._stamp(profile, ready.call + 1)

    def _stamp(self, profile: np.ndarray, first: int) -> None:
        devices.synchronise(self._device)
        profile[first:] = time.perf_counter_ns()

    def _keep(self, sizes: PassSizes, launch: Callable[[], None]) -> None:
        """Capturing runs nothing, and must not be a kernel's first use. The interpreter replays the same arguments."""
        replay = graph_of(launch) if self._device.type == "cuda" else launch
        self._graphs = dict(list(self._graphs.items())[1 - _MOST_GRAPHS :]) | {sizes: replay}

    def _bound(self, argument: Argument) -> Any:
        """What each pass supplies stays a name."""
        match argument.kind:
            case "integer":
                return argument.value
            case "arena":
                return self._arena[argument.value // 4 :]
            case "weights":
                return self._weights[argument.value :]
        return argument.kind
