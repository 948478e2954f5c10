"""An image bound to its kernels, weights and memory on a device."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from triton import JITFunction
from triton.compiler import CompiledKernel

from tensorlift.backends.arguments import mapped
from tensorlift.backends.gpu import ceilings, memory, sampling
from tensorlift.backends.gpu import device as devices
from tensorlift.backends.gpu.graphs import graph_of
from tensorlift.backends.gpu.kernels import AnyKernel
from tensorlift.backends.gpu.kernels.base import SHORT_ROWS, PassSizes
from tensorlift.backends.gpu.maths import FUSED
from tensorlift.backends.gpu.pass_table import PassTable
from tensorlift.backends.image import Argument, Image
from tensorlift.backends.protocol import Meter, Pass
from tensorlift.errors import TensorliftError
from tensorlift.plan import LOGITS

# Enough for every width of verification and of preview.
_MOST_GRAPHS = 96


class Ready(NamedTuple):
    call: int  # its position in the image
    function: JITFunction
    grid: tuple[int, ...]
    arguments: Mapping[str, object]  # with Triton's options


def _launch(launches: Iterable[Ready]) -> None:
    for _, function, grid, arguments in launches:
        function[grid](**arguments)


class GpuExecutable:
    """Every value that differs between two passes of equal sizes is in the pass's table, so a graph can replay them."""

    draw_rows = staticmethod(sampling.draw_rows)

    @torch.inference_mode(False)  # Its tensors are written again outside that mode.
    def __init__(
        self, image: Image, kernels: Mapping[str, AnyKernel], stored: Mapping[str, np.ndarray], device: torch.device
    ) -> None:
        self._image, self._device = image, device
        self._short, self._long = kernels, {name: kernel.for_long_pass() for name, kernel in kernels.items()}
        self.memory = memory.DeviceMemory(device)
        width = max(entry.width for entry in image.entries.values())
        memory.check_room(device, sum(map(len, stored.values())), image.arena_bytes + 4 * SHORT_ROWS * width)
        with devices.room_for("this model"):
            self._stored = {kind: memory.uploaded(values, device) for kind, values in stored.items()}
            self._arena = torch.empty(image.arena_bytes // 4, dtype=torch.float32, device=device)
            self._short_output = torch.empty(SHORT_ROWS * width, dtype=torch.float32, device=device)
            self._table = PassTable(image, device)
        self._bound = {
            name: [mapped(x.arguments, self._bind) for x in entry.calls] for name, entry in image.entries.items()
        }
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._graphs: dict[tuple[str, PassSizes], Callable[[], None]] = {}

    def run(self, entry: str, batch: Pass, profile: np.ndarray | None) -> Tensor:
        """Queues a pass, and returns its output on the device without waiting for them."""
        with devices.launching_on(self._device), devices.room_for("a pass"):
            self._follow_last_pass()
            sizes = self._table.upload(batch)
            is_long, width = sizes.rows > SHORT_ROWS, self._image.entries[entry].width
            output = self._arena.new_empty(sizes.wanted * width) if is_long else self._short_output
            if profile is not None:
                self._profile(self._launches(entry, sizes, output), profile)
            elif replay := self._graphs.get((entry, sizes)):
                replay()
            else:
                launch = partial(_launch, list(self._launches(entry, sizes, output)))
                launch()
                if not is_long:
                    self._keep((entry, sizes), launch)
            return (output if is_long else output[: sizes.wanted * width].clone()).view(sizes.wanted, width)

    @torch.inference_mode(False)
    def replace_stored(self, stored: Mapping[str, np.ndarray]) -> None:
        """In place, so that the device needs no room for a second copy, and the graphs stay valid."""
        with devices.launching_on(self._device):
            self._follow_last_pass()
            for kind, values in stored.items():
                memory.upload(values, self._stored[kind])

    def pass_rows(self, position: int, share: float) -> int:
        return self._image.max_rows

    def to_host(self, values: Tensor | np.ndarray) -> np.ndarray:
        return values if isinstance(values, np.ndarray) else values.cpu().numpy()

    def meters(self, dtypes: Sequence[str]) -> tuple[Meter, dict[str, Meter]]:
        return ceilings.bandwidth(self._device), {dtype: ceilings.arithmetic(self._device, dtype) for dtype in dtypes}

    def listing(self, assembly: bool) -> str:
        if self._device.type != "cuda":
            raise TensorliftError("Triton's interpreter compiles nothing, so there is no code to print")
        with devices.launching_on(self._device):
            return "\n".join(dict.fromkeys(kernel.asm["ptx" if assembly else "ttir"] for kernel in self.compiled()))

    def compiled(self) -> Iterator[CompiledKernel]:
        """The kernels of a short pass and of a long one, without running them."""
        for rows in 1, self._image.max_rows:
            for _, function, grid, arguments in self._launches(LOGITS, PassSizes(rows, rows, 1, 1), self._short_output):
                yield function.warmup(grid=grid, **arguments)

    def _launches(self, entry: str, sizes: PassSizes, output: Tensor) -> Iterator[Ready]:
        counts = {"tokens": sizes.rows, "wanted": sizes.wanted}
        values = {**self._table.sections(sizes), **counts, "output": output}
        kernels = self._short if sizes.rows <= SHORT_ROWS else self._long
        for position, (call, bound) in enumerate(
            zip(self._image.entries[entry].calls, self._bound[entry], strict=True)
        ):
            if (kernel := kernels[call.kernel]) and counts[call.space]:
                named = mapped(bound, lambda x: values[x] if isinstance(x, str) else x)
                # Triton has no dictionaries. The description names the members of these tuples.
                arguments = {name: tuple(x.values()) if isinstance(x, dict) else x for name, x in named.items()}
                grid = kernel.grid(sizes._replace(rows=counts[call.space]))
                yield Ready(position, kernel.function, grid, {"K": kernel, **arguments, **kernel.options, **FUSED})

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

    def _keep(self, key: tuple[str, PassSizes], launch: Callable[[], None]) -> None:
        """Capturing runs nothing, and must not be a kernel's first use. The interpreter replays the same arguments."""
        replay = graph_of(launch) if self._device.type == "cuda" else launch
        self._graphs = dict(list(self._graphs.items())[1 - _MOST_GRAPHS :]) | {key: replay}

    def _bind(self, argument: Argument) -> Tensor | int | str:
        """What each pass supplies stays a name."""
        match argument.kind:
            case "integer":
                return argument.value
            case "arena":
                return self._arena[argument.value // 4 :]
            case kind if kind in self._stored:
                return self._stored[kind][argument.value :]
        return argument.kind
