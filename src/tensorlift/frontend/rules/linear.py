"""Linear layers and embeddings."""

from tensorlift.frontend import ops
from tensorlift.frontend.matcher import variables
from tensorlift.frontend.rule import Match, NoMatch, rule
from tensorlift.specs import EmbeddingSpec, LinearSpec, token_axes

x, matrix, bias, table, ids = variables("x matrix bias table ids")


@rule("LinearSpec", "a linear layer", x @ matrix + bias, x @ matrix)
def linear(match: Match) -> LinearSpec:
    right, offset = match[matrix], None
    if right.rank != 2 or token_axes(right.shape) or right.pooled:
        raise NoMatch
    if bias in match:
        vector, outputs = match[bias], right.shape[1]
        if vector.shape[::-1] != (outputs, *[1] * (vector.rank - 1)) or vector.rank > match[x].rank or vector.pooled:
            raise NoMatch
        offset = match.operand(ops.reshape(vector, (outputs,)), vector)
    return LinearSpec(match.operand(match[x]), match.operand(ops.transpose(right), right), match.output(), offset)


@rule("EmbeddingSpec", "an embedding", ops.embedding(table, ids))
def embedding(match: Match) -> EmbeddingSpec:
    if match[table].rank != 2:
        raise NoMatch
    return EmbeddingSpec(match.operand(match[ids]), match.operand(match[table]), match.output())


RULES = (linear, embedding)
