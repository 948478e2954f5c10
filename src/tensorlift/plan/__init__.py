"""From a Program to fused steps over token-major buffers. Nothing here depends on a backend."""

from dataclasses import dataclass

from tensorlift.plan.encoding import Encoding, encoding_of
from tensorlift.plan.entries import HIDDEN_STATES, LOGITS, EntryPoint, entry_point, hidden_states_step
from tensorlift.plan.fusion import fuse
from tensorlift.plan.previews import with_previews
from tensorlift.plan.schedule import Schedule, narrow_after_pooling, narrow_to_wanted_rows, schedule
from tensorlift.plan.statics import Statics
from tensorlift.plan.steps import Step
from tensorlift.plan.translate import Translator
from tensorlift.specs import AttentionSpec, Program, Symbol
from tensorlift.specs.indices import MAX_INDEX, Indices


@dataclass(frozen=True)
class Plan:
    """A pass runs the steps of one entry point."""

    steps: list[Step]
    entries: dict[str, EntryPoint]
    schedule: Schedule
    context: int
    embeddings: set[Symbol]  # the tables that token ids index
    id_limit: int  # token ids from here on have no embedding
    previews: bool
    padding: tuple[int, ...]  # the ids that no sequence may begin with
    encoding: Encoding | None = None  # of an encoder
    kv: str = "auto"  # or "int8", which keeps keys and values in 8 bits


def make_plan(program: Program, statics: Statics) -> Plan:
    assert program.context is not None
    steps = Translator(program, statics).translate()
    if program.preview:
        steps = list(with_previews(steps, program, program.preview, statics))
    encoding = encoding_of(program) if program.is_encoder else None
    narrow = narrow_after_pooling if encoding and not encoding.token else narrow_to_wanted_rows
    steps = narrow(fuse(steps))
    outputs = {LOGITS: steps[-1].output.buffer}
    if not encoding and (hidden := hidden_states_step(steps, outputs[LOGITS])):
        steps.append(hidden)
        outputs[HIDDEN_STATES] = hidden.output.buffer
    for output in outputs.values():
        output.port = "output"
    memory, indices = schedule(steps), Indices(program)
    return Plan(
        steps=steps,
        entries={name: entry_point(steps, memory.waits, output) for name, output in outputs.items()},
        schedule=memory,
        context=program.context,
        embeddings=indices.embeddings,
        id_limit=min(MAX_INDEX, indices.id_limit or MAX_INDEX),
        previews=program.preview is not None,
        encoding=encoding,
        padding=tuple(
            sorted({x for spec in program.specs if isinstance(spec, AttentionSpec) for x in spec.padding or ()})
        ),
    )
