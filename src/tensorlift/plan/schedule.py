"""Decides which rows each step runs on, where threads must wait, and which buffers share memory."""

from dataclasses import dataclass, replace

from tensorlift.plan.steps import MixerStep, PoolStep, SelectStep, Step
from tensorlift.plan.views import Buffer, View


@dataclass(frozen=True)
class Schedule:
    """Offsets and `width` are in elements per row: a pass of up to R rows needs R times as much."""

    offsets: dict[Buffer, int]
    width: int
    waits: set[Step]  # these read what an earlier step may still be writing


def narrow_to_wanted_rows(steps: list[Step]) -> list[Step]:
    """After the last step that mixes tokens, only the wanted rows matter. The last step gives just those."""
    cut = max((position + 1 for position, step in enumerate(steps) if isinstance(step, MixerStep)), default=0)
    body, head = steps[:cut], steps[cut:]
    in_head = {step.output.buffer for step in head} - {step.output.buffer for step in body}
    selected: dict[Buffer, Buffer] = {}

    def narrowed(view: View) -> View:
        if view.is_shared or view.buffer in in_head:
            return view
        return View(selected.setdefault(view.buffer, replace(view.buffer, space="wanted", port=None)), view.columns)

    for step in head:
        step.replace_inputs(narrowed)
        step.output = narrowed(step.output)
        step.output.buffer.space = "wanted"
    if not head:
        narrowed(steps[-1].output)
    return [*body, *(SelectStep(View.whole(x), output=View.whole(y)) for x, y in selected.items()), *head]


def narrow_after_pooling(steps: list[Step]) -> list[Step]:
    for step in steps:
        if isinstance(step, PoolStep) or any(view.buffer.space == "wanted" for view in step.inputs):
            step.output.buffer.space = "wanted"
    return steps


def schedule(steps: list[Step]) -> Schedule:
    """A buffer's memory is reused only after a wait, so that reuse never adds one. Ports lie elsewhere."""
    last_use = {view.buffer: position for position, step in enumerate(steps) for view in (*step.inputs, step.output)}
    offsets: dict[Buffer, int] = {}
    live: list[Buffer] = []
    unfinished: dict[Buffer, Step] = {}
    waits: set[Step] = set()
    for position, step in enumerate(steps):
        target = step.output.buffer
        if any(view.buffer in unfinished for view in step.inputs) or isinstance(unfinished.get(target), SelectStep):
            waits.add(step)
            unfinished.clear()
            live = [buffer for buffer in live if last_use[buffer] >= position]
        unfinished[target] = step
        if target not in offsets and not target.port:
            offsets[target] = _first_gap(target.width, [(offsets[x], x.width) for x in live])
            live.append(target)
    return Schedule(offsets, max((offset + x.width for x, offset in offsets.items()), default=0), waits)


def _first_gap(width: int, taken: list[tuple[int, int]]) -> int:
    start = 0
    for offset, size in sorted(taken):
        if offset - start >= width:
            break
        start = offset + size
    return start
