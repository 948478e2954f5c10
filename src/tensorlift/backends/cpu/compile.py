"""Turns a plan into an image and the LLVM IR of its kernels."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

from tensorlift.backends.cpu.arguments import flattened, mapped
from tensorlift.backends.cpu.builder import Module
from tensorlift.backends.cpu.dispatch import add_team_functions
from tensorlift.backends.cpu.launches import KernelDescription, Launcher
from tensorlift.backends.cpu.targets import Target
from tensorlift.backends.cpu.values import Int, Pointer
from tensorlift.backends.image import MAX_ROWS, Argument, Call, Image
from tensorlift.plan import Plan
from tensorlift.weights.store import WeightStore


class Compiled(NamedTuple):
    image: Image
    source: str


def compile_plan(
    plan: Plan, target: Target, store: WeightStore, weights: str, progress: Callable[[int, int], None]
) -> Compiled:
    module, launcher, ordered = Module(target), Launcher(plan, target, store, weights), plan.body + plan.head
    # A kernel's code also depends on its optional arguments, such as attention's sinks.
    names: dict[tuple[KernelDescription, Hashable], str] = {}
    calls = []
    for position, step in enumerate(ordered):
        in_head = position >= len(plan.body)
        for launch in launcher.launches(step, Argument("wanted_count" if in_head else "rows")):
            kernel, types = launch.kernel, mapped(launch.arguments, lambda x: Pointer if x.is_pointer else Int)
            if (key := (kernel, tuple(types.items()))) not in names:
                names[key] = module.kernel(kernel.name, kernel.emit, types)
            arguments, waits = tuple(flattened(launch.arguments)), launch.waits or step in plan.schedule.waits
            calls.append(Call(names[key], arguments, waits, tuple(step.specs), launch.cost, in_head, launch.stream))
        progress(position + 1, len(ordered))
    add_team_functions(module)
    body = [(call.cost, target.unit(call.cost.dtype).operations_per_cycle) for call in calls if not call.in_head]
    image = Image(
        target=str(target),
        calls=tuple(calls),
        pools=launcher.state.pools,
        recurrent_bytes=launcher.state.recurrent_bytes,
        context=plan.context,
        vocabulary=plan.logits.width,
        id_limit=plan.id_limit,
        max_rows=MAX_ROWS,
        cycles_per_row=sum(cost.operations / rate for cost, rate in body),
        cycles_per_key=sum(cost.operations_per_key / rate for cost, rate in body),
        arena_bytes=launcher.arena_bytes,
        scratch_bytes=module.scratch_bytes,
        ids_offset=launcher.address(plan.ids).value,
        positions_offset=launcher.address(plan.positions).value,
        previews=plan.previews,
    )
    return Compiled(image, str(module.ir))
