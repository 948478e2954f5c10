"""What an image records so that its weights can be saved: which spec reads which stack, and all other static values."""

from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np

from tensorlift.plan import Plan
from tensorlift.plan.statics import Statics
from tensorlift.plan.steps import LookupStep, MatmulStep, Matrix
from tensorlift.specs import Program
from tensorlift.specs.operands import loose_statics, matrix_of
from tensorlift.weights.precision import quantised_bits
from tensorlift.weights.store import Stack

HOLDINGS, LOOSE = "holdings.msgpack", "loose.safetensors"


class Holdings(msgspec.Struct):
    stacks: list[tuple[Matrix, ...]]  # in the order of their places
    readers: dict[int, int]  # the number of a stack, by the position of each spec that reads it


def write_holdings(
    directory: Path, program: Program, plan: Plan, statics: Statics, stacks: Sequence[Stack], weights: str
) -> None:
    bits, numbers = quantised_bits(plan, weights), {stack: number for number, stack in enumerate(stacks)}
    readers = {
        position: numbers[Stack.of(step, bits)]
        for step in plan.steps
        if isinstance(step, LookupStep | MatmulStep)
        for position in reading_specs(program, step)
    }
    (directory / HOLDINGS).write_bytes(msgspec.msgpack.encode(Holdings([x.matrices for x in stacks], readers)))
    (directory / LOOSE).write_bytes(loose_values(program, statics).data)


def reading_specs(program: Program, step: LookupStep | MatmulStep) -> list[int]:
    """The positions of those whose matrices the step reads. It may also add the bias of another matmul's spec."""
    symbols = {rows.symbol for matrix in Stack.of(step, {}).matrices for rows in matrix}
    return [position for position in step.specs if matrix_of(program.specs[position]) in symbols]


def loose_values(program: Program, statics: Statics) -> np.ndarray:
    """The bytes of a safetensors file. The image's own vectors are fused and rearranged past recognition."""
    from safetensors.numpy import save

    values = {symbol.name: np.array(statics.floats(symbol), order="C") for symbol in loose_statics(program)}
    return np.frombuffer(save(values), np.uint8)
