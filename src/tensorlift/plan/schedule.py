"""Decides which rows each step runs on, where threads must wait, and which buffers share memory."""

from dataclasses import dataclass

from tensorlift.plan.steps import Buffer, MixerStep, SelectStep, Step, View


@dataclass(frozen=True)
class Schedule:
    """Offsets and `width` are in floats per row: a pass of up to R rows needs R times as much."""

    offsets: dict[Buffer, int]
    width: int
    waits: set[Step]  # these read what an earlier step may still be writing


def select_rows_for_head(steps: list[Step]) -> tuple[list[Step], list[Step]]:
    """Splits the steps after the last one that mixes tokens. From there on, only wanted rows matter."""
    cut = max((position + 1 for position, step in enumerate(steps) if isinstance(step, MixerStep)), default=0)
    body, head = steps[:cut], steps[cut:]
    if not head:
        whole = View.fresh(steps[-1].output.buffer.width)
        return body, [SelectStep([View(steps[-1].output.buffer, whole.columns)], whole)]
    in_body = {step.output.buffer for step in body}
    in_head = {step.output.buffer for step in head} - in_body
    selected: dict[Buffer, Buffer] = {}

    def narrowed(view: View) -> View:
        if view.is_shared or view.buffer in in_head:
            return view
        return View(selected.setdefault(view.buffer, Buffer(view.buffer.width)), view.columns)

    for step in head:
        step.inputs, step.output = [narrowed(view) for view in step.inputs], narrowed(step.output)
    selects: list[Step] = []
    for source, target in selected.items():
        columns = View.fresh(source.width).columns
        selects.append(SelectStep([View(source, columns)], View(target, columns)))
    return body, selects + head


def schedule(steps: list[Step], inputs: list[Buffer], output: Buffer) -> Schedule:
    """A buffer's memory is reused only after a wait, so that reuse never adds one. `output` lies elsewhere."""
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
        if target not in offsets and target is not output:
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
