"""Keeps the time and memory that an export takes in proportion to its files. A few bytes can ask for any shape."""

import math
from collections.abc import Iterator

from tensorlift import specs
from tensorlift.backends.cpu import system
from tensorlift.backends.image import Image
from tensorlift.errors import TensorliftError
from tensorlift.plan.scan_items import Items
from tensorlift.specs import Program, Shape, Spec, shape_at, token_axes
from tensorlift.specs.operands import matrix_of
from tensorlift.specs.shapes import need

# For each token: a fixed allowance, and so much more for each stored weight. Real models use a few percent of it.
VALUES, VALUES_PER_WEIGHT = 1 << 23, 2
PRODUCTS, PRODUCTS_PER_WEIGHT = 1 << 26, 64
# Kernels count a row's columns in 32 bits.
MOST_WIDTH = 1 << 24
# The values that a delta rule computes for each element of its state.
_DELTA_VALUES = 6
# Short prompts touch little of a real model's working memory, so it may run where this much is not free.
_ALWAYS_ALLOWED_BYTES = 1 << 30


def check_limits(program: Program) -> None:
    """Of a Program that is valid, and whose static values the files hold."""
    weights = sum(_size(x.shape) for x in program.tensors if x.role != "value" and not token_axes(x.shape))
    for x in program.tensors:
        is_narrow = not token_axes(x.shape) or _size(x.shape) <= MOST_WIDTH
        need(is_narrow, f"{x.symbol} has more than {MOST_WIDTH:,} values for each token")
    for unit, count, limit in (
        ("values", _values, VALUES + VALUES_PER_WEIGHT * weights),
        ("products", _products, PRODUCTS + PRODUCTS_PER_WEIGHT * weights),
    ):
        total = 0
        for part in (part for spec in program.specs for part in count(program, spec)):
            total += part
            need(total <= limit, f"a token takes more than {limit:,} {unit}, the limit for {weights:,} weights")


def check_memory(image: Image, threads: int, name: str) -> None:
    """Kernels pad small sizes, and keep hundreds of rows of each, so only the compiled model shows what it takes."""
    state = image.recurrent_bytes + sum(pool.page_bytes for pool in image.pools)
    needed = image.arena_bytes + threads * image.scratch_bytes + state
    if needed > _ALWAYS_ALLOWED_BYTES and needed > (available := system.available_memory()):
        raise TensorliftError(
            f"The export {name} needs {needed / 1e9:,.1f} GB besides its weights to run one sequence, "
            f"and {available / 1e9:,.1f} GB are available."
        )


def _size(shape: Shape) -> int:
    return math.prod(shape_at(shape, 1))


def _values(program: Program, spec: Spec) -> Iterator[int]:
    """Each count is checked before the next is made. Operands count too, since a spec may copy them."""
    yield max(_size(program.shape(x)) for x in (spec.output, *spec.inputs) if x != matrix_of(spec))
    match spec:
        case specs.GatedDeltaSpec():
            yield _DELTA_VALUES * _size(program.shape(spec.v)) * _size(program.shape(spec.k)[-1:])
        case specs.ScanSpec(body=body):
            yield sum(math.prod(shape) for _, shape in body.shapes)
            # An item has its own copy of each value that lacks one of the items' axes.
            items = Items(body)
            yield sum(items.count * math.prod(items.shape(x)) - math.prod(shape) for x, shape in body.shapes) // 4


def _products(program: Program, spec: Spec) -> Iterator[int]:
    match spec:
        case specs.LinearSpec() | specs.ExpertLinearSpec():
            products = _size(program.shape(spec.y)) * _size(program.shape(spec.x)[-1:])
            # A token meets few experts, but each spec that reads them may pack them all again.
            yield max(products, _size(program.shape(spec.weight)))
        case specs.TopKSpec():
            yield _size(program.shape(spec.x)) * spec.k
        case specs.ReductionSpec(specs.ReductionKind.SOFTMAX, rows=specs.Tokens(1, 0)) if program.preview:
            yield spec.cols**2  # A coreset compares each expert with all the others.
