"""Turns a plan into an image and the LLVM IR of its kernels."""

from collections.abc import Callable
from typing import NamedTuple

from tensorlift.backends.cpu.builder import Module
from tensorlift.backends.cpu.dispatch import add_team_functions
from tensorlift.backends.cpu.launches import KernelDescription, Launcher
from tensorlift.backends.cpu.targets import Target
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
    names: dict[tuple[KernelDescription, int], str] = {}
    calls = []
    for position, step in enumerate(ordered):
        in_head, waits = position >= len(plan.body), step in plan.schedule.waits
        for kernel, arguments, cost, stream in launcher.launches(step, Argument("wanted_count" if in_head else "rows")):
            if (key := (kernel, len(arguments))) not in names:
                names[key] = module.kernel(kernel.name, kernel.emit, [x.is_pointer for x in arguments])
            calls.append(Call(names[key], tuple(arguments), waits, tuple(step.specs), cost, in_head, stream))
            waits = True
        progress(position + 1, len(ordered))
    add_team_functions(module)
    body = [(call.cost, target.operations_per_cycle(call.cost.dtype)) for call in calls if not call.in_head]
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
