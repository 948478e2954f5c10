"""Experts: each row times the matrix that its id picks out of a cube."""

from tensorlift.frontend import ops
from tensorlift.frontend.graph import Node, lookups
from tensorlift.frontend.matcher import variables
from tensorlift.frontend.rule import Match, NoMatch, rule
from tensorlift.specs import ExpertLinearSpec

left, right = variables("left right")


@rule("ExpertLinearSpec", "an expert's linear layer", left @ right)
def expert_linear(match: Match) -> ExpertLinearSpec:
    # x·W, or W·x with x as a column.
    as_column = _picked(match[right]) is None
    x, matrices = (match[right], match[left]) if as_column else (match[left], match[right])
    picked = _picked(matrices)
    rows = ops.transpose(x) if as_column else x
    if picked is None or rows.shape[-2] != 1 or picked.shape[:-2] != match.node.shape[:-2]:
        raise NoMatch
    cube, ids = picked.inputs
    weight = cube if as_column == (picked is matrices) else ops.transpose(cube)
    return ExpertLinearSpec(
        match.operand(ops.expand(rows, (*ids.shape, *rows.shape[-2:])), x),
        match.operand(ids),
        match.operand(weight, cube),
        match.output(ops.transpose(match.node), ops.transpose) if as_column else match.output(),
    )


def _picked(node: Node) -> Node | None:
    """cube[ids], if the node is that or its transpose."""
    candidates = (node, ops.transpose(node)) if node.op == "permute" else (node,)
    return next((x for x, cube, _ in lookups(candidates) if cube.rank == 3), None)


RULES = (expert_linear,)
