"""From a plan to an image, on any backend: where operands lie, and each entry point's calls."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import ClassVar, Generic, NamedTuple, Protocol, TypeVar

from tensorlift.arithmetic import round_up
from tensorlift.backends.arguments import Named
from tensorlift.backends.image import Argument, Call, Cost, Entry, Image, Stream
from tensorlift.backends.state import StateLayout
from tensorlift.plan import EntryPoint, Plan
from tensorlift.plan.steps import Step
from tensorlift.plan.views import Buffer, Operands, View
from tensorlift.weights.precision import quantised_bits
from tensorlift.weights.store import WeightFile

_WORKSPACE_ALIGNMENT = 256


class Description(Hashable, Protocol):
    """A kernel's sizes and options. Equal layers have equal descriptions, and share their code."""

    @property
    def name(self) -> str: ...


K = TypeVar("K", bound=Description)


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

    def __init__(self, plan: Plan, store: WeightFile, weights: str) -> None:
        self.plan, self._vector = plan, store.vector
        self.bits = quantised_bits(plan, weights)
        self.state = StateLayout(self.cache_line)
        self._buffer_bytes = self._arena_bytes = self._arena_used = 4 * self.max_rows * plan.schedule.width

    @abstractmethod
    def launches(self, step: Step) -> list[Launch[K]]: ...

    @abstractmethod
    def define(self, launch: Launch[K]) -> str:
        """Adds the launch's kernel to the model's code unless it is there, and returns its name."""

    def first_launches(self) -> list[Launch[K]]:
        return []

    def image(self, target: str) -> Image:
        plan = self.plan
        launches: dict[Step, list[Launch[K]]] = {}
        for step in plan.steps:
            self._arena_used = self._buffer_bytes
            launches[step] = self.launches(step)
        return Image(
            target=target,
            entries={name: self._entry(entry, launches.__getitem__) for name, entry in plan.entries.items()},
            inputs={name: self.address(buffer).value for name, buffer in plan.inputs.items()},
            pools=self.state.pools,
            recurrent_bytes=self.state.recurrent_bytes,
            context=plan.context,
            id_limit=plan.id_limit,
            max_rows=self.max_rows,
            arena_bytes=self._arena_bytes,
            previews=plan.previews,
        )

    def _entry(self, entry: EntryPoint, launches: Callable[[Step], list[Launch[K]]]) -> Entry:
        calls = [
            Call(self.define(x), dict(x.arguments), True, (), x.cost, "tokens", x.stream) for x in self.first_launches()
        ]
        for step in entry.steps:
            for x in launches(step):
                waits, space = x.waits or step in entry.waits, step.output.buffer.space
                calls.append(Call(self.define(x), dict(x.arguments), waits, tuple(step.specs), x.cost, space, x.stream))
        return Entry(tuple(calls), entry.output.width)

    def address(self, buffer: Buffer, column: int = 0) -> Argument:
        if buffer not in self.plan.schedule.offsets:
            return Argument("output")
        return Argument("arena", 4 * (self.max_rows * self.plan.schedule.offsets[buffer] + column))

    def start(self, view: View) -> Argument:
        """The address of a view's first element. A shared view is stored contiguously."""
        if view.is_shared:
            return Argument("vectors", self._vector(view.shared_values))
        return self.address(view.buffer, int(view.columns.flat[0]))

    def starts(self, operands: Operands) -> dict[str, Argument]:
        return {name: self.start(view) for name, view in operands.items()}

    def workspace(self, size: int) -> Argument:
        """Memory between the launches of one step. All steps share it, so a launch that writes it must wait."""
        start = self._arena_used
        self._arena_used += round_up(size, _WORKSPACE_ALIGNMENT)
        self._arena_bytes = max(self._arena_bytes, self._arena_used)
        return Argument("arena", start)
