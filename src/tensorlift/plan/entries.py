"""Entry points: the results that a pass can be asked for. They share a plan's steps, weights and state."""

from dataclasses import dataclass

from tensorlift.plan.steps import MatmulStep, MixerStep, RowStep, Step
from tensorlift.plan.views import Buffer, Operands, View

LOGITS, HIDDEN_STATES = "logits", "hidden_states"
# Both from one pass. Only a model with a prediction head has it, and so does the head.
LOGITS_AND_HIDDEN = "logits_and_hidden"


@dataclass(frozen=True)
class EntryPoint:
    output: Buffer
    steps: list[Step]
    waits: set[Step]


def entry_point(steps: list[Step], waits: set[Step], output: Buffer) -> EntryPoint:
    """The steps that the output needs, and every mixer, since a sequence's state must keep up with its tokens."""
    buffers, needed = {output}, set()
    for step in reversed(steps):
        if step.output.buffer in buffers or isinstance(step, MixerStep):
            needed.add(step)
            buffers.update(view.buffer for view in step.inputs)
    # Memory is shared on the strength of all the waits, so a step that is left out hands its wait to the next.
    entry, is_wait_due = EntryPoint(output, [step for step in steps if step in needed], set()), False
    for step in steps:
        is_wait_due |= step in waits
        if is_wait_due and step in needed:
            entry.waits.add(step)
            is_wait_due = False
    return entry


def hidden_states_step(steps: list[Step], logits: Buffer) -> RowStep | None:
    """Gives the rows that the head multiplies. There is no head unless the logits depend on one such set alone."""
    buffers, heads = {logits}, []
    for step in reversed(steps):
        match step:
            case _ if step.output.buffer not in buffers:
                pass
            case RowStep():
                buffers.update(view.buffer for view in step.inputs)
            case MatmulStep() if step.is_plain:
                buffers.update(view.buffer for view in step.operands.values())
                heads.append(step)
            case _:
                return None
    if not heads or not all(head.has_rows_of(heads[0]) for head in heads):
        return None
    head = heads[0]
    output = View.whole(Buffer(head.x.size, space="wanted"))
    return RowStep(head.prologue, Operands(head.vectors, x=head.x), output=output)
