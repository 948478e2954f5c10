"""Decides which rows each step runs on, where threads must wait, and which buffers share memory."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from tensorlift.plan.steps import MixerStep, SelectStep, Step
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
        return View(selected.setdefault(view.buffer, replace(view.buffer, space="wanted")), view.columns)

    for step in head:
        step.replace_inputs(narrowed)
        step.output = narrowed(step.output)
        step.output.buffer.space = "wanted"
    if not head:
        narrowed(steps[-1].output)
    return [*body, *(SelectStep(View.whole(x), output=View.whole(y)) for x, y in selected.items()), *head]


def schedule(steps: list[Step], inputs: Collection[Buffer], outputs: Collection[Buffer]) -> Schedule:
    """A buffer's memory is reused only after a wait, so that reuse never adds one. The `outputs` lie elsewhere."""
    last_use = {view.buffer: position for position, step in enumerate(steps) for view in (*step.inputs, step.output)}
    offsets = {buffer: position for position, buffer in enumerate(inputs)}
    width = len(inputs)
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
        if target not in offsets and target not in outputs:
            offsets[target] = _first_gap(target.width, len(inputs), [(offsets[x], x.width) for x in live])
            width = max(width, offsets[target] + target.width)
            live.append(target)
    return Schedule(offsets, width, waits)


def _first_gap(width: int, start: int, taken: list[tuple[int, int]]) -> int:
    for offset, size in sorted(taken):
        if offset - start >= width:
            break
        start = offset + size
    return start
