"""How many tokens a traced model is exact for, going by its tables."""

from bisect import bisect_left
from collections.abc import Iterator

import numpy as np

from tensorlift.frontend.evaluate import evaluate
from tensorlift.frontend.graph import Node
from tensorlift.specs import Refusal, RefusedError, token_axes

# Short enough for any model's context, and unlike the sizes that models have.
TRACED_TOKENS = 7
# A mask that only PyTorch can compute is checked whole, which is practical up to here.
WHOLE_MASK_TOKENS = 8192


def exact_length(nodes: list[Node], context: int) -> int:
    return _steady_length(nodes, _defined_length(nodes, context))


def length_dependence(nodes: list[Node], context: int) -> Iterator[Refusal]:
    reason = "this depends on the total number of tokens, so it cannot run one token at a time."
    return (Refusal(reason, node.location) for node in _varying(nodes) if not node.attr.ignores_length(context))


def _varying(nodes: list[Node]) -> list[Node]:
    return [node for node in nodes if node.op == "constant" and node.attr.varies]


def _defined_length(nodes: list[Node], context: int) -> int:
    """The greatest length for which no table is read past its end."""
    constants = [node.attr for node in _varying(nodes)]
    if any(len(token_axes(constant.shape)) > 1 for constant in constants):
        context = min(context, WHOLE_MASK_TOKENS)
    lookups = [node.inputs for node in nodes if node.op == "embedding" and node.inputs[1].fixed]

    def fails(length: int) -> bool:
        try:
            for constant in constants:
                constant.at(length)
        except (IndexError, RuntimeError):
            return True
        rows = ((evaluate(ids, {}, np.arange(length), length), table.shape[0]) for table, ids in lookups)
        return any(isinstance(size, int) and ((read < 0) | (read >= size)).any() for read, size in rows)

    if not fails(context):
        return context
    if length := bisect_left(range(1, context), True, key=fails):
        return length
    raise RefusedError([Refusal("a table is read outside its rows.", node.location) for _, node in lookups])


def _steady_length(nodes: list[Node], context: int) -> int:
    """The length past which a table changes for the earlier positions too, as a RoPE that rescales does."""
    constants = [node.attr for node in _varying(nodes)]

    def changes(length: int) -> bool:
        return not all(constant.ignores_length(length) for constant in constants)

    if context <= TRACED_TOKENS or not changes(context) or changes(TRACED_TOKENS):
        return context
    return bisect_left(range(context), True, lo=TRACED_TOKENS, key=changes) - 1
