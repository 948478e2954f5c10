"""Fuses maps into maps, maps into the matmuls before them, norms into the matmuls after them, and sibling matmuls."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from tensorlift.plan.formula import Formula
from tensorlift.plan.steps import Buffer, MapStep, MatmulStep, Matrix, Rows, RowStep, Step, View

# Bounds a kernel's size, and the work of building its formula.
MAX_TERMS = 64


def fuse(steps: list[Step]) -> list[Step]:
    for rewrite in (_inline_maps, _add_epilogues, _add_prologues, _stack_matmuls):
        steps = rewrite(steps)
    return steps


def _readers(steps: list[Step]) -> dict[Buffer, set[Step]]:
    readers = defaultdict(set)
    for step in steps:
        for view in step.inputs:
            readers[view.buffer].add(step)
    return readers


def _sole_writers(steps: list[Step]) -> dict[Buffer, Step]:
    return {step.output.buffer: step for step in steps if step.output.is_whole}


def _numbered(view: View, views: list[View]) -> Formula:
    """The formula input that reads the view, which joins `views` unless it is there already."""
    number = next((number for number, known in enumerate(views) if known.same_as(view)), len(views))
    views[number : number + 1] = [view]
    return Formula.input(number)


def _inline_maps(steps: list[Step]) -> list[Step]:
    """Goes backwards, so that a value with several uses in one formula has one reader by the time it is met."""
    readers, kept = _readers(steps), []
    for step in reversed(steps):
        match step, list(readers[step.output.buffer]):
            case MapStep(), [MapStep() as reader] if step.output.is_whole and _inline(step, reader):
                for view in step.inputs:
                    readers[view.buffer] = readers[view.buffer] - {step} | {reader}
            case _:
                kept.append(step)
    return kept[::-1]


def _inline(step: MapStep, reader: MapStep) -> bool:
    first, *others = [view for view in reader.inputs if view.buffer is step.output.buffer]
    computed_twice = first.columns.size > step.output.columns.size or not all(map(first.same_as, others))
    if computed_twice or len(step.formula.terms) + len(reader.formula.terms) > MAX_TERMS:
        return False
    inputs: list[View] = []
    through = [_numbered(View(x.buffer, x.columns.ravel()[first.columns]), inputs) for x in step.inputs]
    inner = step.formula.substituted(through)
    operands = [inner if view.buffer is first.buffer else _numbered(view, inputs) for view in reader.inputs]
    reader.formula, reader.inputs = reader.formula.substituted(operands), inputs
    reader.specs = step.specs + reader.specs
    return True


def _add_epilogues(steps: list[Step]) -> list[Step]:
    readers, writers = _readers(steps), _sole_writers(steps)
    fused: dict[Step, Step | None] = {}
    for step in steps:
        if not isinstance(step, MapStep) or not step.output.is_whole:
            continue
        sources = [writers.get(view.buffer) for view in step.inputs if readers[view.buffer] == {step}]
        matmuls = [source for source in dict.fromkeys(sources) if isinstance(source, MatmulStep) and source.repeat == 1]
        matmuls = [matmul for matmul in matmuls if matmul.inputs[0].same_as(matmuls[-1].inputs[0])]
        if matmuls and (combined := _with_epilogue(matmuls, step)):
            fused |= dict.fromkeys(matmuls) | {step: combined}
    return [kept for step in steps if (kept := fused.get(step, step))]


def _with_epilogue(matmuls: list[MatmulStep], step: MapStep) -> MatmulStep | None:
    """A view of a product's columns becomes a choice of its weight's rows, so that gate and up may share a weight."""
    by_buffer = {matmul.output.buffer: matmul for matmul in matmuls}
    products: list[View] = []
    for view in step.inputs:
        if view.buffer in by_buffer:
            _numbered(view, products)
        elif not (view.is_shared or view.is_contiguous):
            return None
    if sum(view.columns.size for view in products) > sum(buffer.width for buffer in by_buffer):
        return None

    def rows_of(view: View) -> Matrix:
        ((whole,),) = by_buffer[view.buffer].matrices
        return (whole if view.is_whole else Rows(whole.symbol, tuple(view.columns.ravel().tolist())),)

    inputs = list(products)
    epilogue = step.formula.substituted([_numbered(view, inputs) for view in step.inputs])
    return MatmulStep(
        [matmuls[0].inputs[0], *inputs[len(products) :]],
        step.output,
        [rows_of(view) for view in products],
        epilogue=epilogue,
        specs=[spec for source in (*matmuls, step) for spec in source.specs],
    )


def _add_prologues(steps: list[Step]) -> list[Step]:
    """A matmul copies its rows into its own format anyway, and can normalise them on the way."""

    def only_multiplies(reader: Step, norm: RowStep) -> bool:
        plain = isinstance(reader, MatmulStep) and reader.repeat == 1 and reader.inputs[0].same_as(norm.output)
        return plain and all(view.buffer is not norm.output.buffer for view in reader.inputs[1:])

    readers, kept = _readers(steps), []
    for step in steps:
        users = readers[step.output.buffer]
        if (
            isinstance(step, RowStep)
            and step.op.kind in ("l2", "rms", "layer")
            and step.op.cols == step.output.buffer.width
            and users
            and all(only_multiplies(reader, step) for reader in users)
        ):
            for reader in users:
                assert isinstance(reader, MatmulStep)
                reader.inputs[:1], reader.norm, reader.specs = step.inputs, step.op, step.specs + reader.specs
        else:
            kept.append(step)
    return kept


def _stack_matmuls(steps: list[Step]) -> list[Step]:
    """Projections of one input, such as q, k and v, become one matmul and one stream of weights."""
    families: dict[Buffer, list[list[MatmulStep]]] = defaultdict(list)
    for step in steps[:-1]:
        if isinstance(step, MatmulStep) and step.repeat == 1 and all(x.is_shared for x in step.epilogue_inputs):
            candidates = families[step.inputs[0].buffer]
            if family := next((family for family in candidates if _stackable(family[0], step)), None):
                family.append(step)
            else:
                candidates.append([step])

    stacked: dict[Step, Step | None] = {}
    moved: dict[Buffer, View] = {}
    for family in (family for candidates in families.values() for family in candidates if len(family) > 1):
        combined = _stacked(family)
        stacked |= dict.fromkeys(family) | {family[0]: combined}
        ends = np.cumsum([member.output.buffer.width for member in family])
        for member, columns in zip(family, np.split(combined.output.columns, ends[:-1]), strict=True):
            moved[member.output.buffer] = View(combined.output.buffer, columns)
    steps = [kept for step in steps if (kept := stacked.get(step, step))]
    for step in steps:
        step.inputs = [
            View(new.buffer, new.columns[x.columns]) if (new := moved.get(x.buffer)) else x for x in step.inputs
        ]
    return steps


def _stackable(first: MatmulStep, second: MatmulStep) -> bool:
    same_form = (first.norm, first.epilogue, len(first.matrices)) == (
        second.norm,
        second.epilogue,
        len(second.matrices),
    )
    return same_form and all(map(View.same_as, first.prologue_inputs, second.prologue_inputs))


def _stacked(family: list[MatmulStep]) -> MatmulStep:
    vectors = zip(*(member.epilogue_inputs for member in family), strict=True)
    shared = [View.shared(np.concatenate([view.shared_values for view in views])) for views in vectors]
    return replace(
        family[0],
        inputs=family[0].prologue_inputs + shared,
        output=View.fresh(sum(member.output.buffer.width for member in family)),
        matrices=[sum(parts, ()) for parts in zip(*(member.matrices for member in family), strict=True)],
        specs=list(dict.fromkeys(spec for member in family for spec in member.specs)),
    )
