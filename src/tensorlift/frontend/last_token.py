"""A model that gives only its last token's logits gives each token those of the prefix that ends with it."""

from tensorlift.frontend import ops, scans
from tensorlift.frontend.graph import Node, ancestors
from tensorlift.frontend.rewriting import rewritten
from tensorlift.specs import Tokens, token_axes


def for_every_token(outputs: list[Node]) -> list[Node]:
    """What follows the choice of the last token is a loop over the tokens that carries no state."""
    following: set[Node] = set()
    for node in ancestors(outputs):
        if _takes_last(node) or following.intersection(node.inputs):
            following.add(node)
    match outputs:
        case [Node(shape=(*ones, int(vocabulary))) as logits] if logits in following and set(ones) <= {1}:
            if not any(token_axes(x.shape) or x.op == "unlowered" for x in following):
                (row,) = rewritten(outputs, _as_row)
                return [ops.reshape(scans.over_tokens(row, {}, Tokens(), for_every_token), (1, Tokens(), vocabulary))]
    return outputs


def _takes_last(node: Node) -> bool:
    return node.op == "take" and node.attr[1] == (-1,) and node.only_input.shape[node.attr[0]] == Tokens()


def _as_row(node: Node) -> Node | None:
    if not _takes_last(node):
        return None
    return ops.reshape(scans.row_of(node.only_input, node.attr[0], for_every_token), node.shape)
