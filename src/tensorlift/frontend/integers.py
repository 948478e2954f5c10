"""Kernels hold integers as float32, so arithmetic on token ids or chosen indices must stay small enough to be exact."""

import math
from collections.abc import Iterator

import numpy as np

from tensorlift.frontend.evaluate import evaluate_in_blocks
from tensorlift.frontend.graph import LAYOUT_OPS, Node
from tensorlift.specs import Refusal, size_at
from tensorlift.specs.indices import MAX_INDEX


def inexact_integers(nodes: list[Node], id_limit: int, context: int) -> Iterator[Refusal]:
    """`nodes` come after their inputs."""
    largest: dict[Node, float] = {}

    def magnitude(node: Node) -> float:
        if node.fixed:
            return max(float(np.abs(block, dtype=float).max(initial=0)) for block in evaluate_in_blocks(node, context))
        return largest.get(node, 1 if node.dtype == "bool" else math.inf)

    for node in nodes:
        if node.fixed or "int" not in node.dtype:
            continue
        match node.op, node.inputs:
            case "input", _:
                largest[node] = id_limit
            case "top_k", [x]:
                largest[node] = size_at(x.shape[-1], 1)
            case "lt" | "le" | "eq", _:
                largest[node] = 1
            case op, inputs if op in LAYOUT_OPS or op in ("where", "max", "min", "abs", "amax", "gather", "embedding"):
                largest[node] = max(map(magnitude, inputs))
            case "add", [x, y]:
                largest[node] = magnitude(x) + magnitude(y)
            case "mul", [x, y]:
                largest[node] = magnitude(x) * magnitude(y)
            case "pow", [base, exponent]:
                largest[node] = magnitude(base) ** min(magnitude(exponent), 32)
            case "sum", [x]:
                largest[node] = magnitude(x) * size_at(x.shape[node.attr], 1)
        if node.op in ("add", "mul", "pow", "sum") and largest[node] > min(MAX_INDEX, np.iinfo(node.dtype).max):
            yield Refusal("this integer may grow too large to be exact in float32.", node.location)
            return
