"""From a plan to an image, on any backend: where operands and state lie, and each entry point's calls."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import BinaryIO, ClassVar, Generic, NamedTuple, TypeVar

from tensorlift.arithmetic import round_up
from tensorlift.backends import costs
from tensorlift.backends.arguments import Given, Named
from tensorlift.backends.image import Argument, Call, Cost, Entry, Image, Pool, Stream
from tensorlift.plan import EntryPoint, Plan
from tensorlift.plan.steps import AttentionStep, LookupStep, MatmulStep, Step
from tensorlift.plan.views import Buffer, Operands, View
from tensorlift.weights.precision import quantised_bits
from tensorlift.weights.store import Placed, Stack, WeightFile

_WORKSPACE_ALIGNMENT = 256
# A kernel's sizes and options. Equal layers have equal ones, and share their code.
K = TypeVar("K")


class Launch(NamedTuple, Generic[K]):
    """One that `waits` does so even if its step need not."""

    kernel: K
    arguments: Named[Argument]
    cost: Cost = Cost()
    stream: Stream = Stream()
    waits: bool = False


class Launcher(ABC, Generic[K]):
    """Chooses the kernels for each step, and gives them their weights and state."""

    max_rows: ClassVar[int]
    cache_line: ClassVar[int]

    def __init__(self, plan: Plan, weights: str, places: Mapping[Stack, Placed], file: BinaryIO) -> None:
        self.plan, self.file, self._places = plan, WeightFile(file), places
        self.bits = quantised_bits(plan, weights)
        self._page_bytes: dict[int | None, int] = {}  # by the reach of a pool
        self._sharers, self._page_offsets = _sharers(plan), dict[Step, Argument]()
        self._recurrent_bytes = 0
        self._launches: list[Launch[K]] = []  # of the step at hand
        self._row_bytes = 4 * plan.schedule.width
        self._buffer_bytes = self._arena_bytes = self._arena_used = self.max_rows * self._row_bytes

    @abstractmethod
    def choose(self, step: Step, rows: Argument, y: Argument) -> None:
        """Calls `add` for each of the kernels that fill so many rows of the buffer y."""

    @abstractmethod
    def define(self, launch: Launch[K]) -> str:
        """Adds the launch's kernel to the model's code unless it is there, and returns its name."""

    def launches(self, step: Step) -> list[Launch[K]]:
        self._launches, self._arena_used = [], self._buffer_bytes
        self.choose(step, Argument(step.output.buffer.space), self.address(step.output.buffer))
        return self._launches

    def add(
        self, kernel: K, cost: Cost | None = None, stream: Stream | None = None, /, **arguments: Given[Argument]
    ) -> None:
        """A launch waits for its step's earlier ones. If the step has taken a workspace, the first one waits too."""
        waits = bool(self._launches) or self._arena_used > self._buffer_bytes
        self._launches.append(Launch(kernel, arguments, cost or Cost(), stream or Stream(), waits))

    def lay_out(self) -> dict[Step, list[Launch[K]]]:
        """Writes the small weights to the file as it meets them, and generates no code."""
        launches = {step: self.launches(step) for step in self.plan.steps}
        self.file.finish()
        return launches

    def image(self, target: str) -> Image:
        plan, launches = self.plan, self.lay_out()
        return Image(
            target=target,
            entries={name: self._entry(entry, launches) for name, entry in plan.entries.items()},
            pools=tuple(Pool(reach, size) for reach, size in self._page_bytes.items()),
            recurrent_bytes=self._recurrent_bytes,
            context=plan.context,
            id_limit=plan.id_limit,
            max_rows=self.max_rows,
            arena_bytes=self._arena_bytes,
            arena_growth=self._row_bytes,
            previews=plan.previews,
            padding=plan.padding,
            encoding=plan.encoding,
        )

    def _entry(self, entry: EntryPoint, launches: dict[Step, list[Launch[K]]]) -> Entry:
        calls = []
        for step in entry.steps:
            specs, space = tuple(step.specs), step.output.buffer.space
            for number, x in enumerate(launches[step]):
                waits = x.waits or step in entry.waits
                calls.append(Call(self.define(x), dict(x.arguments), waits, specs, x.cost, space, x.stream, not number))
        return Entry(tuple(calls), entry.output.width)

    def place(self, step: LookupStep | MatmulStep) -> Placed:
        return self._places[Stack.of(step, self.bits)]

    def address(self, buffer: Buffer, column: int = 0) -> Argument:
        stride = 4 * buffer.width if buffer.space == "tokens" else 0
        if buffer.port:
            return Argument(buffer.port, 4 * column, stride)
        before = 4 * self.plan.schedule.offsets[buffer]
        return Argument("arena", self.max_rows * before + 4 * column, stride, growth=before)

    def start(self, view: View) -> Argument:
        """The address of a view's first element. A shared view is stored contiguously."""
        if view.is_shared:
            return Argument("vectors", self.file.vector(view.shared_values))
        return self.address(view.buffer, int(view.columns.flat[0]))

    def starts(self, operands: Operands) -> dict[str, Argument]:
        return {name: self.start(view) for name, view in operands.items()}

    def workspace(self, size: int) -> Argument:
        """Memory between the launches of one step. All steps share it."""
        start = self._arena_used
        self._arena_used += round_up(size, _WORKSPACE_ALIGNMENT)
        self._arena_bytes = max(self._arena_bytes, self._arena_used)
        return Argument("arena", start, growth=self._row_bytes)

    def stores_keys(self, step: AttentionStep) -> bool:
        """Of the layers that share keys and values, only the first does."""
        return self._sharers[step][0] is step

    def pool(self, step: AttentionStep) -> int:
        """The number of the pool that holds its keys and values."""
        self._page_bytes.setdefault(reach := self._reach(step), 0)
        return list(self._page_bytes).index(reach)

    def reserve_in_pages(self, step: AttentionStep, size: int) -> Argument:
        """An offset in bytes into each of that pool's pages."""
        first, reach = self._sharers[step][0], self._reach(step)
        if first not in self._page_offsets:
            offset = self._page_bytes.get(reach, 0)
            self._page_bytes[reach], self._page_offsets[first] = offset + size, Argument("integer", offset)
        return self._page_offsets[first]

    def _reach(self, step: AttentionStep) -> int | None:
        """The furthest that any reader of its keys looks back."""
        return max(map(costs.reach, self._sharers[step]), key=lambda reach: reach or math.inf)

    def reserve_recurrent(self, floats: int) -> Argument:
        """An offset in floats into a sequence's recurrent state, on a cache line of its own."""
        offset = self._recurrent_bytes // 4
        self._recurrent_bytes += round_up(4 * floats, self.cache_line)
        return Argument("integer", offset)


def _sharers(plan: Plan) -> dict[Step, list[AttentionStep]]:
    """For each attention, all those that would cache the same bytes, in order."""
    families: dict[Hashable, list[AttentionStep]] = defaultdict(list)
    for step in plan.steps:
        if isinstance(step, AttentionStep):
            cached = (x and (x.buffer, x.shape, x.columns.tobytes()) for x in (step.k, step.v, step.key_bias))
            families[step.cache_type, *cached].append(step)
    return {step: family for family in families.values() for step in family}
