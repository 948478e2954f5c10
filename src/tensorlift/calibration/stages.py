"""From a model's parameters to its calibrated weights stage."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from tensorlift import specs
from tensorlift.arithmetic import ceil_div
from tensorlift.backends.cpu.backend import CpuBackend
from tensorlift.backends.protocol import Progress
from tensorlift.calibration import sensitivity, texts
from tensorlift.calibration.budget import CHOICES, Budget, Size
from tensorlift.calibration.network import Matmul, Network, Values
from tensorlift.calibration.rounding import Inputs, Rounder
from tensorlift.calibration.sensitivity import Sensitivity
from tensorlift.compiler import cache
from tensorlift.compiler.generate import Unpacked, build_image
from tensorlift.compiler.holdings import reading_specs
from tensorlift.compiler.settings import silent
from tensorlift.errors import BadValueError
from tensorlift.plan import LOGITS
from tensorlift.plan.steps import LookupStep, MatmulStep
from tensorlift.runtime.engine import Engine
from tensorlift.specs import shape_at
from tensorlift.weights.precision import quantised_bits
from tensorlift.weights.store import Cubes, Stack, pack_stacks, read_cubes

_TEXT_TOKENS = 256
# A model writes so many tokens for each column of its deepest matrix, within these bounds.
_TOKENS_PER_COLUMN, _LEAST_TOKENS, _MOST_TOKENS = 8, 2048, 16384
# Sensitivities need fewer: the starts of some of the texts.
_MEASURED_TEXTS, _MEASURED_TOKENS = 16, 128
_BATCH_ROWS = 1024
# The time that each pass takes for a token, relative to the others.
_WRITING, _MEASURING, _ROUNDING = 1, 3, 2

# For each stack, the positions in the Program of the matmuls and lookups that read it, step by step.
Uses = dict[Stack, list[list[int]]]


def inputs(model: Unpacked) -> object:
    return texts.openings(model.directory), _text_tokens(model), model.settings.long_rope


@torch.no_grad()
def calibrate(model: Unpacked, bits: float | None, directory: Path) -> None:
    backend, (_, statics, stacks, _) = model.settings.backend, model.planned
    assert isinstance(backend, CpuBackend)
    _refuse_quantised(model)
    uses, network = _uses(model), Network(model.trace, model.traced, statics)
    if not uses:
        raise BadValueError("this model has no matrix to quantise, so there is nothing to calibrate")
    sizes = {stack: _size(model, stack, steps) for stack, steps in uses.items()}
    budget = Budget(sizes, backend.target, model.settings.weights, bits)

    tokens = _text_tokens(model)
    # Each expert sees only some of the tokens.
    columns = max(size.depth * (size.matrices // len(stack.matrices)) for stack, size in sizes.items())
    count = ceil_div(min(max(_TOKENS_PER_COLUMN * columns, _LEAST_TOKENS), _MOST_TOKENS), tokens)
    measured = min(count, _MEASURED_TEXTS) * min(tokens, _MEASURED_TOKENS)
    meter = _Meter(model.settings.progress, (_WRITING + _ROUNDING) * count * tokens + _MEASURING * measured)

    # The cache's disk is known to have room for weights, whereas the system's temporary folder may be in memory.
    with TemporaryDirectory(dir=directory, ignore_cleanup_errors=True) as scratch:
        ids = _written(model, Path(scratch), count, meter)
    with TemporaryDirectory(dir=directory) as scratch:
        batches = _in_batches(ids[:_MEASURED_TEXTS, :_MEASURED_TOKENS])
        wanted = {position for steps in uses.values() for step in steps for position in step}
        share = _MEASURING * measured / (len(wanted) * len(batches))
        found = sensitivity.measure(network, batches, wanted, Path(scratch), lambda: meter.advance(share))

    def effect(stack: Stack) -> float:
        group = backend.target.quantised_panels(CHOICES[0], sizes[stack].depth).group_depth
        return sum(found[position].effect(group) for step in uses[stack] for position in step)

    chosen, rounder = budget.spend({stack: effect(stack) for stack in uses}), Rounder(backend.target, backend.threads)
    met = _met(network, ids, uses, found)
    ready: dict[Stack, Inputs] = {}
    weights = sum(size.weights for size in sizes.values())

    def read(stack: Stack) -> Cubes:
        cubes = read_cubes(statics, stack.matrices)
        if stack not in uses:
            return cubes
        while stack not in ready:
            ready.update([next(met)])
        panels = backend.target.quantised_panels(chosen[stack], sizes[stack].depth)
        rounded = rounder([cube for cube in cubes if isinstance(cube, np.ndarray)], ready.pop(stack), panels)
        meter.advance(_ROUNDING * ids.size * sizes[stack].weights / weights)
        return rounded

    pack_stacks(stacks, statics, backend.packer(), directory, lambda done, total: None, read)
    meter.finish()


class _Meter:
    """Reports all three passes as one stage, in thousandths, so that the time left is that of the whole."""

    def __init__(self, progress: Progress, total: float) -> None:
        self._progress, self._total, self._done = progress, total, 0.0
        self.advance(0)

    def advance(self, work: float) -> None:
        self._done += work
        self._progress("Calibrating", min(int(1000 * self._done / self._total), 999), 1000)

    def finish(self) -> None:
        self._progress("Calibrating", 1000, 1000)


def _text_tokens(model: Unpacked) -> int:
    return min(_TEXT_TOKENS, model.planned.plan.context)


def _refuse_quantised(model: Unpacked) -> None:
    for tensor in model.trace.program.tensors:
        for coding in model.planned.statics.coding(tensor.symbol) if tensor.role == "parameter" else ():
            raise BadValueError(
                f"calibrate needs a checkpoint in floating point, and this one is already in {coding.format.name}"
            )


def _uses(model: Unpacked) -> Uses:
    uses = defaultdict(list)
    for step in (bits := quantised_bits(model.planned.plan, model.settings.weights)):
        assert isinstance(step, LookupStep | MatmulStep)
        uses[Stack.of(step, bits)].append(reading_specs(model.trace.program, step))
    return {stack: uses[stack] for stack in model.planned.stacks if stack in uses}


def _size(model: Unpacked, stack: Stack, steps: list[list[int]]) -> Size:
    program = model.trace.program
    shapes = [(shape_at(program.shape(symbol), 0), rows) for symbol, rows in stack.matrices[0]]
    outputs = sum(shape[-2] if rows is None else len(rows) for shape, rows in shapes)
    *experts, _, depth = shapes[0][0]
    multiplies = any(isinstance(program.specs[step[0]], Matmul) for step in steps)
    is_head = multiplies and outputs == model.planned.plan.entries[LOGITS].output.width
    return Size(len(stack.matrices) * math.prod(experts), outputs, depth, is_head)


def _written(model: Unpacked, scratch: Path, count: int, meter: _Meter) -> np.ndarray:
    plain = model.settings._replace(weights="int4", kv="auto", calibrator=None, progress=silent)
    build_image(model.traced, model.read_parameter, scratch, plain, cache.uncached(scratch))
    engine, starts = Engine(scratch, plain.backend), texts.openings(model.directory)
    return texts.write_texts(engine, starts, count, _text_tokens(model), lambda rows: meter.advance(_WRITING * rows))


def _in_batches(ids: np.ndarray) -> list[np.ndarray]:
    return np.array_split(ids, ceil_div(ids.size, _BATCH_ROWS))


def _met(
    network: Network, ids: np.ndarray, uses: Uses, found: Mapping[int, Sensitivity]
) -> Iterator[tuple[Stack, Inputs]]:
    """Each stack's inputs, as soon as they are complete. Nothing is computed beyond the last stack that is taken."""
    readers = {min(step): stack for stack, steps in uses.items() for step in steps}
    batches = [network.inputs(batch) for batch in _in_batches(ids)]
    rows: dict[Stack, list[tuple[torch.Tensor, torch.Tensor | None]]] = defaultdict(list)
    for position, spec in network.specs.items():
        if stack := readers.pop(position, None):
            if isinstance(spec, Matmul):
                rows[stack] += [_rows_of(spec, values) for values in batches]
            if all(min(step) not in readers for step in uses[stack]):
                yield stack, Inputs(rows.pop(stack, []), _lookup_costs(network, uses[stack], found))
        network.run(position, batches, ids.shape[1])
        network.forget(position, batches)


def _rows_of(spec: Matmul, values: Values) -> tuple[torch.Tensor, torch.Tensor | None]:
    experts = values[spec.ids].flatten() if isinstance(spec, specs.ExpertLinearSpec) else None
    return values[spec.x].flatten(end_dim=-2), experts


def _lookup_costs(network: Network, steps: list[list[int]], found: Mapping[int, Sensitivity]) -> torch.Tensor | None:
    """For each column, as a share of what errors cost in the stack's products. If it has none, the shares add to 1."""
    positions = [position for step in steps for position in step]
    looked_up = [found[n].by_column for n in positions if not isinstance(network.specs[n], Matmul)]
    if not looked_up:
        return None
    costs = torch.stack(looked_up).sum(0)
    in_products = sum(float(found[n].by_column.sum()) for n in positions if isinstance(network.specs[n], Matmul))
    return costs / (in_products or float(costs.sum()) or 1)
