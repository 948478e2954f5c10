"""From a Program to fused steps over token-major buffers. Nothing here depends on a backend."""

from dataclasses import dataclass

from tensorlift.plan.fusion import fuse
from tensorlift.plan.schedule import Schedule, schedule, select_rows_for_head
from tensorlift.plan.statics import Statics
from tensorlift.plan.steps import Buffer, Step
from tensorlift.plan.translate import Translator
from tensorlift.specs import Program, Symbol
from tensorlift.specs.indices import MAX_INDEX, Indices


@dataclass(frozen=True)
class Plan:
    """`body` runs on every row of a pass, and `head` on the rows whose logits are wanted."""

    body: list[Step]
    head: list[Step]
    ids: Buffer
    positions: Buffer
    logits: Buffer
    schedule: Schedule
    context: int
    embeddings: set[Symbol]  # the tables that token ids index
    id_limit: int  # token ids from here on have no embedding
    previews: bool


def make_plan(program: Program, statics: Statics) -> Plan:
    translator = Translator(program, statics)
    body, head = select_rows_for_head(fuse(translator.translate()))
    logits = head[-1].output.buffer
    inputs = [translator.ids, translator.positions]
    assert program.context is not None
    memory = schedule(body + head, inputs, logits)
    indices = Indices(program)
    id_limit = min(MAX_INDEX, indices.id_limit or MAX_INDEX)
    return Plan(
        body,
        head,
        translator.ids,
        translator.positions,
        logits,
        memory,
        program.context,
        indices.embeddings,
        id_limit,
        program.preview is not None,
    )
