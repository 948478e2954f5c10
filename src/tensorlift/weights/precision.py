"""Which of a plan's matrices are quantised, and to how many bits."""

from tensorlift.plan import Plan
from tensorlift.plan.steps import Buffer, LookupStep, MatmulStep, Step, TopKStep

# The bits of most matrices, and of the embedding and the head, whose errors reach the logits directly.
BITS = {"int8": (8, 8), "int4": (4, 6)}
WEIGHT_TYPES = ("auto", *BITS)


def quantised_bits(plan: Plan, weights: str) -> dict[Step, int]:
    """Steps that are left out keep their stored type: routers, and tables of positions or biases."""
    if weights not in BITS:
        return {}
    (usual, wider), steps = BITS[weights], plan.body + plan.head
    routers = _routers(steps)
    matmuls = [step for step in steps if isinstance(step, MatmulStep) and step not in routers]
    heads = [step for step in matmuls if step.output.buffer.width >= plan.logits.width and step in plan.head][-1:]
    tables = [step for step in steps if isinstance(step, LookupStep) and step.table[0].symbol in plan.embeddings]
    return dict.fromkeys(matmuls, usual) | dict.fromkeys([*heads, *tables], wider)


def _routers(steps: list[Step]) -> set[Step]:
    """The matmuls whose results choose experts. A small error there would swap a whole expert."""
    deciding: set[Buffer] = set()
    routers: set[Step] = set()
    for step in reversed(steps):
        if isinstance(step, MatmulStep) and step.output.buffer in deciding:
            routers.add(step)
        elif isinstance(step, TopKStep) or step.output.buffer in deciding:
            deciding.update(view.buffer for view in step.inputs)
    return routers
