"""Fuses maps into maps, maps into the matmuls before them, norms into the matmuls after them, and sibling matmuls."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from tensorlift.plan.formula import Formula
from tensorlift.plan.steps import Buffer, ConvStep, MapStep, MatmulStep, Matrix, Rows, RowStep, Step, View

# Bounds a kernel's size, and the work of building its formula.
MAX_TERMS = 96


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
    parts: list[View] = []
    for view in reader.inputs:
        if view.buffer is step.output.buffer:
            _numbered(view, parts)
    computed_twice = sum(part.columns.size for part in parts) > step.output.columns.size
    if computed_twice or len(parts) * len(step.formula.terms) + len(reader.formula.terms) > MAX_TERMS:
        return False
    inputs: list[View] = []

    def operand(view: View) -> Formula:
        if view.buffer is not step.output.buffer:
            return _numbered(view, inputs)
        through = (View(x.buffer, x.columns.ravel()[view.columns]) for x in step.inputs)
        return step.formula.substituted([_numbered(x, inputs) for x in through])

    reader.formula, reader.inputs = reader.formula.substituted([operand(view) for view in reader.inputs]), inputs
    reader.specs = step.specs + reader.specs
    return True


def _add_epilogues(steps: list[Step]) -> list[Step]:
    readers, writers = _readers(steps), _sole_writers(steps)
    fused: dict[Step, Step | None] = {}
    for step in steps:
        if not isinstance(step, MapStep) or not step.output.is_whole:
            continue
        sources = dict.fromkeys(writers.get(view.buffer) for view in step.inputs if readers[view.buffer] == {step})
        matmuls = [source for source in sources if isinstance(source, MatmulStep)]
        matmuls = [matmul for matmul in matmuls if _same_rows(matmul, matmuls[-1])]
        conv = next((source for source in sources if isinstance(source, ConvStep)), None)
        if matmuls and (product := _matmul_with_epilogue(matmuls, step)):
            fused |= dict.fromkeys(matmuls) | {step: product}
        elif conv and (convolution := _conv_with_epilogue(conv, step)):
            fused |= {conv: None, step: convolution}
    return [kept for step in steps if (kept := fused.get(step, step))]


def _same_rows(first: MatmulStep, second: MatmulStep) -> bool:
    same_form = (first.repeat, first.routed, first.norm) == (second.repeat, second.routed, second.norm)
    return same_form and all(map(View.same_as, first.prologue_inputs, second.prologue_inputs))


def _as_epilogue(step: MapStep, results: list[View]) -> tuple[Formula, list[View]] | None:
    """The map's formula over `results` and then its other inputs, if a kernel can read those beside its output."""
    inputs = list(results)
    formula = step.formula.substituted([_numbered(view, inputs) for view in step.inputs])
    others = inputs[len(results) :]
    produced = {result.buffer for result in results}
    readable = all((view.is_shared or view.is_contiguous) and view.buffer not in produced for view in others)
    return (formula, others) if readable else None


def _conv_with_epilogue(conv: ConvStep, step: MapStep) -> ConvStep | None:
    if (epilogue := _as_epilogue(step, [conv.output])) is None:
        return None
    inputs, specs = conv.inputs + epilogue[1], conv.specs + step.specs
    return replace(conv, inputs=inputs, output=step.output, epilogue=epilogue[0], specs=specs)


def _matmul_with_epilogue(matmuls: list[MatmulStep], step: MapStep) -> MatmulStep | None:
    """A view of a product's columns becomes a choice of its weight's rows, so that gate and up may share a weight."""
    by_buffer, repeat = {matmul.output.buffer: matmul for matmul in matmuls}, matmuls[0].repeat
    products: list[View] = []
    for view in step.inputs:
        if view.buffer in by_buffer:
            _numbered(view, products)
    epilogue = _as_epilogue(step, products)
    computed_twice = sum(view.columns.size for view in products) > sum(buffer.width for buffer in by_buffer)
    if epilogue is None or computed_twice or step.output.buffer.width % repeat:
        return None
    matrices: list[Matrix] = []
    for view in products:
        ((whole,),), outputs = by_buffer[view.buffer].matrices, view.buffer.width // repeat
        chosen = view.columns.reshape(repeat, -1) - outputs * np.arange(repeat)[:, None]
        if (chosen != chosen[0]).any() or chosen.max() >= outputs:
            return None  # A token's rows would need different rows of the weight.
        matrices.append((whole if view.is_whole else Rows(whole.symbol, tuple(chosen[0].tolist())),))
    specs = [spec for source in (*matmuls, step) for spec in source.specs]
    inputs = matmuls[0].inputs + epilogue[1]
    return replace(matmuls[0], inputs=inputs, output=step.output, matrices=matrices, epilogue=epilogue[0], specs=specs)


def _add_prologues(steps: list[Step]) -> list[Step]:
    """A matmul copies its rows into its own format anyway, and can normalise them on the way."""

    def only_multiplies(reader: Step, norm: RowStep) -> bool:
        plain = isinstance(reader, MatmulStep) and reader.is_plain and reader.inputs[0].same_as(norm.output)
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
        if isinstance(step, MatmulStep) and step.is_plain and all(x.is_shared for x in step.epilogue_inputs):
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
    same_form = (first.epilogue, len(first.matrices)) == (second.epilogue, len(second.matrices))
    return same_form and _same_rows(first, second)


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
