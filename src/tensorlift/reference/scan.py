"""The meaning of a scan."""

from collections.abc import Callable

import numpy as np

from tensorlift.reference.rows import Reader
from tensorlift.specs import ScanSpec, Spec


def scan(
    spec: ScanSpec, read: Reader, tokens: int, apply: Callable[[Spec, Reader, tuple[int, ...]], np.ndarray]
) -> np.ndarray:
    """`apply` gives the meaning of the body's specs."""
    body, shapes, outputs = spec.body, dict(spec.body.shapes), []
    operands = dict(zip(body.operands, map(read, spec.operands), strict=True))
    states = list(map(read, spec.initial))
    for token in range(tokens):
        values = {name: x[token] if x.ndim > len(shapes[name]) else x for name, x in operands.items()}
        values |= zip(body.states, states, strict=True)
        for part in body.specs:
            values[part.output] = apply(part, values.__getitem__, shapes[part.output])
        states = [values[name] for name in body.next_states]
        outputs.append(values[body.output])
    return np.stack(outputs)
