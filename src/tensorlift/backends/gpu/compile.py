"""Turns a plan into an image and the descriptions of its kernels. Triton compiles each at its first launch."""

from collections.abc import Callable

from tensorlift.backends.gpu.arena import MAX_ROWS
from tensorlift.backends.gpu.kernels import AnyKernel
from tensorlift.backends.gpu.launches import Launch, Launcher
from tensorlift.backends.gpu.layout import RowStore
from tensorlift.backends.image import Argument, Call, Image
from tensorlift.plan import Plan


def compile_plan(
    plan: Plan, store: RowStore, weights: str, progress: Callable[[int, int], None]
) -> tuple[Image, dict[str, AnyKernel]]:
    launcher, ordered = Launcher(plan, store, weights), plan.body + plan.head
    names: dict[AnyKernel, str] = {}

    def call(launch: Launch, specs: list[int], in_head: bool) -> Call:
        if (kernel := launch.kernel) not in names:
            namesakes = sum(other.name == kernel.name for other in names)
            names[kernel] = f"{kernel.name}.{namesakes}" if namesakes else kernel.name
        return Call(names[kernel], tuple(launch.arguments), True, tuple(specs), launch.cost, in_head)

    calls = [call(launcher.inputs(), [], False)]
    for position, step in enumerate(ordered):
        in_head = position >= len(plan.body)
        launches = launcher.launches(step, Argument("wanted_count" if in_head else "rows"))
        calls += [call(launch, step.specs, in_head) for launch in launches]
        progress(position + 1, len(ordered))
    image = Image(
        target="cuda",
        calls=tuple(calls),
        pools=launcher.state.pools,
        recurrent_bytes=launcher.state.recurrent_bytes,
        context=plan.context,
        vocabulary=plan.logits.width,
        id_limit=plan.id_limit,
        max_rows=MAX_ROWS,
        arena_bytes=launcher.arena.bytes,
        previews=plan.previews,
    )
    return image, {name: kernel for kernel, name in names.items()}
