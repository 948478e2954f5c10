"""Which of a plan's matrices are quantised, and to how many bits."""

from tensorlift.plan import LOGITS, Plan
from tensorlift.plan.steps import AttentionStep, LookupStep, MatmulStep, Step, TopKStep
from tensorlift.plan.views import Buffer
from tensorlift.weights.quantised import BLOCK

# The bits of most matrices, and of those whose errors count most: the embedding, the head and attention's values.
BITS = {"int8": (8, 8), "int4": (4, 6)}
WEIGHT_TYPES = ("auto", "bfloat16", *BITS)
ENCODER_WEIGHT_TYPES = ("auto", "bfloat16", "int8")


def quantised_as(weights: str) -> str:
    """Once they are rounded to bfloat16, weights are like those of any checkpoint in that type."""
    return weights if weights in BITS else "auto"


def quantised_bits(plan: Plan, weights: str) -> dict[Step, int]:
    """Steps that are left out keep their stored type: routers, and tables of positions, biases or a few numbers."""
    if weights not in BITS:
        return {}
    (usual, wider), steps, vocabulary = BITS[weights], plan.steps, plan.entries[LOGITS].output.width
    # A small error in a router would swap a whole expert.
    routers = _matmuls_behind(steps, {step.x.buffer for step in steps if isinstance(step, TopKStep)})
    values = _value_projections(steps)
    matmuls = [step for step in steps if isinstance(step, MatmulStep) and step not in routers]
    if plan.encoding:  # Its tables are only looked up, which takes little time.
        return dict.fromkeys(matmuls, usual)
    heads = [step for step in matmuls if step.output.size >= vocabulary and step.output.buffer.space == "wanted"][-1:]
    lookups = [step for step in steps if isinstance(step, LookupStep) and step.output.buffer.width >= BLOCK]
    tables = [step for step in lookups if step.table[0].symbol in plan.embeddings]
    return dict.fromkeys(matmuls, usual) | dict.fromkeys([*heads, *tables, *values - routers], wider)


def _value_projections(steps: list[Step]) -> set[Step]:
    """Latent attention has absorbed its one projection of keys and values: into the queries, and into the output."""
    attentions = [step for step in steps if isinstance(step, AttentionStep)]
    latent = [step for step in attentions if step.is_latent]
    outputs = {step.output.buffer for step in latent}
    beside = _matmuls_behind(steps, {step.q.buffer for step in latent})
    beside |= {step for step in steps if isinstance(step, MatmulStep) and step.x.buffer in outputs}
    by_head = {step for step in beside if isinstance(step, MatmulStep) and step.expert_ids}
    return by_head | _matmuls_behind(steps, {step.v.buffer for step in attentions if not step.is_latent})


def _matmuls_behind(steps: list[Step], buffers: set[Buffer]) -> set[Step]:
    """The last matmul on each path to these buffers."""
    matmuls: set[Step] = set()
    for step in reversed(steps):
        if isinstance(step, MatmulStep) and step.output.buffer in buffers:
            matmuls.add(step)
        elif step.output.buffer in buffers:
            buffers = buffers | {view.buffer for view in step.inputs}
    return matmuls
