"""Fuses maps into maps, maps into the matmuls before them, norms into the matmuls after them, and sibling matmuls."""

from collections import defaultdict
from dataclasses import replace
from typing import TypeGuard

import numpy as np

from tensorlift.plan.formula import Formula, X
from tensorlift.plan.steps import ConvStep, LookupStep, MatmulStep, Matrix, Rows, RowStep, Step
from tensorlift.plan.views import Buffer, Operands, View

# Bounds a kernel's size, and the work of building its formula.
MAX_TERMS = 96


def fuse(steps: list[Step]) -> list[Step]:
    for rewrite in (_inline_maps, _add_epilogues, _add_prologues, _stack_matmuls):
        steps = rewrite(steps)
    _link_gated_matmuls(steps)
    return steps


def _readers(steps: list[Step]) -> dict[Buffer, set[Step]]:
    readers = defaultdict(set)
    for step in steps:
        for view in step.inputs:
            readers[view.buffer].add(step)
    return readers


def _is_map(step: Step) -> TypeGuard[RowStep]:
    return isinstance(step, RowStep) and not step.formula.has_folds


def _views_of(step: RowStep, *buffers: Buffer) -> Operands:
    """The different views that the step has of these buffers."""
    views = Operands()
    for view in step.inputs:
        if view.buffer in buffers:
            views.read(view)
    return views


def _inline_maps(steps: list[Step]) -> list[Step]:
    """Goes backwards, so that a value with several uses in one formula has one reader by the time it is met."""
    readers, kept = _readers(steps), []
    for step in reversed(steps):
        match list(readers[step.output.buffer]):
            case [reader] if _is_map(step) and _is_map(reader) and step.output.is_whole and _inline(step, reader):
                for view in step.inputs:
                    readers[view.buffer] = readers[view.buffer] - {step} | {reader}
            case _:
                kept.append(step)
    return kept[::-1]


def _inline(step: RowStep, reader: RowStep) -> bool:
    parts = _views_of(reader, step.output.buffer).values()
    computed_twice = sum(part.size for part in parts) > step.output.size
    if computed_twice or len(parts) * len(step.formula.terms) + len(reader.formula.terms) > MAX_TERMS:
        return False
    operands = Operands()

    def read(view: View) -> Formula:
        if view.buffer is not step.output.buffer:
            return operands.read(view)
        through = {name: View(x.buffer, x.columns.ravel()[view.columns]) for name, x in step.operands.items()}
        return step.formula.substituted({name: operands.read(x) for name, x in through.items()})

    reader.formula = reader.formula.substituted({name: read(view) for name, view in reader.operands.items()})
    reader.operands, reader.specs = operands, step.specs + reader.specs
    return True


def _add_epilogues(steps: list[Step]) -> list[Step]:
    readers = _readers(steps)
    sole_writers = {step.output.buffer: step for step in steps if step.output.is_whole}
    fused: dict[Step, Step | None] = {}
    for step in steps:
        if not (_is_map(step) and step.output.is_whole and step.output.buffer.dtype == "float32"):
            continue
        sources = dict.fromkeys(sole_writers.get(x.buffer) for x in step.inputs if readers[x.buffer] == {step})
        matmuls = [source for source in sources if isinstance(source, MatmulStep)]
        matmuls = [matmul for matmul in matmuls if matmul.has_rows_of(matmuls[-1])]
        conv = next((source for source in sources if isinstance(source, ConvStep)), None)
        if matmuls and (product := _matmul_with_epilogue(matmuls, step)):
            fused |= dict.fromkeys(matmuls) | {step: product}
        elif conv and (convolution := _with_epilogue(conv, Operands(x=conv.output), step)):
            fused |= {conv: None, step: convolution}
    return [kept for step in steps if (kept := fused.get(step, step))]


def _with_epilogue(source: MatmulStep | ConvStep, results: Operands, step: RowStep) -> Step | None:
    """The source followed by the map, if its kernel can read the map's other operands beside its own `results`."""
    inputs = Operands(results)
    epilogue = step.formula.substituted({name: inputs.read(view) for name, view in step.operands.items()})
    operands = Operands({name: view for name, view in inputs.items() if name not in results})
    produced = {result.buffer for result in results.values()}
    for view in operands.values():
        if view.buffer in produced or view.buffer.dtype != "float32" or not (view.is_shared or view.is_contiguous):
            return None
    return replace(source, epilogue=epilogue, operands=operands, output=step.output, specs=source.specs + step.specs)


def _matmul_with_epilogue(matmuls: list[MatmulStep], step: RowStep) -> Step | None:
    """A view of a product's columns becomes a choice of its weight's rows, so that gate and up may share a weight."""
    weights = {matmul.output.buffer: matmul.matrices["x"] for matmul in matmuls}
    products, repeat = _views_of(step, *weights), matmuls[0].repeat
    computed_twice = sum(view.size for view in products.values()) > sum(buffer.width for buffer in weights)
    if computed_twice or step.output.size % repeat:
        return None
    matrices: dict[str, Matrix] = {}
    for name, view in products.items():
        (weight,) = weights[view.buffer]
        outputs = view.buffer.width // repeat
        chosen = view.columns.reshape(repeat, -1) - outputs * np.arange(repeat)[:, None]
        if (chosen != chosen[0]).any() or chosen.max() >= outputs:
            return None  # A token's rows would need different rows of the weight.
        matrices[name] = (weight if view.is_whole else Rows(weight.symbol, tuple(chosen[0].tolist())),)
    specs = [spec for matmul in matmuls for spec in matmul.specs]
    return _with_epilogue(replace(matmuls[0], matrices=matrices, specs=specs), products, step)


def _add_prologues(steps: list[Step]) -> list[Step]:
    """A matmul copies its rows into its own format anyway, and can normalise them on the way."""
    readers, kept = _readers(steps), []
    for step in steps:
        users = readers[step.output.buffer]
        matmuls = [user for user in users if isinstance(user, MatmulStep) and _only_multiplies(user, step.output)]
        if not (isinstance(step, RowStep) and _can_be_prologue(step) and users and len(matmuls) == len(users)):
            kept.append(step)
            continue
        for matmul in matmuls:
            matmul.x, matmul.prologue, matmul.specs = step.operands["x"], step.formula, step.specs + matmul.specs
            matmul.vectors = Operands({name: view for name, view in step.operands.items() if name != "x"})
    return kept


def _can_be_prologue(step: RowStep) -> bool:
    own = [name for name, view in step.operands.items() if not view.is_shared]
    return step.cols == step.output.size and not step.formula.is_fold and own == ["x"]


def _only_multiplies(matmul: MatmulStep, x: View) -> bool:
    in_epilogue = any(view.buffer is x.buffer for view in matmul.operands.values())
    return matmul.is_plain and matmul.x.same_as(x) and not in_epilogue


def _stack_matmuls(steps: list[Step]) -> list[Step]:
    """Projections of one input, such as q, k and v, become one matmul and one stream of weights."""
    families: dict[Buffer, list[list[MatmulStep]]] = defaultdict(list)
    for step in steps[:-1]:
        if isinstance(step, MatmulStep) and step.is_plain and all(x.is_shared for x in step.operands.values()):
            candidates = families[step.x.buffer]
            if family := next((family for family in candidates if _stackable(family[0], step)), None):
                family.append(step)
            else:
                candidates.append([step])

    stacked: dict[Step, Step | None] = {}
    moved: dict[Buffer, View] = {}
    for family in (family for candidates in families.values() for family in candidates if len(family) > 1):
        combined = _stacked(family)
        stacked |= dict.fromkeys(family) | {family[0]: combined}
        ends = np.cumsum([member.output.size for member in family])
        for member, columns in zip(family, np.split(combined.output.columns, ends[:-1]), strict=True):
            moved[member.output.buffer] = View(combined.output.buffer, columns)
    steps = [kept for step in steps if (kept := stacked.get(step, step))]
    for step in steps:
        step.replace_inputs(lambda x: View(new.buffer, new.columns[x.columns]) if (new := moved.get(x.buffer)) else x)
    return steps


def _stackable(first: MatmulStep, second: MatmulStep) -> bool:
    same_form = (first.epilogue, list(first.matrices)) == (second.epilogue, list(second.matrices))
    return same_form and first.has_rows_of(second)


def _stacked(family: list[MatmulStep]) -> MatmulStep:
    first = family[0]
    vectors = {name: np.concatenate([x.operands[name].shared_values for x in family]) for name in first.operands}
    return replace(
        first,
        matrices={name: sum((member.matrices[name] for member in family), ()) for name in first.matrices},
        operands=Operands({name: View.shared(values) for name, values in vectors.items()}),
        output=View.fresh(sum(member.output.size for member in family)),
        specs=list(dict.fromkeys(spec for member in family for spec in member.specs)),
    )


def _link_gated_matmuls(steps: list[Step]) -> None:
    """Tells each matmul whose rows are exactly a gated matmul's results which matrices made them.

    A matrix is packed once, so all the steps that read it must agree.
    """
    matmuls = [step for step in steps if isinstance(step, MatmulStep) and not step.coding]
    gated = {step.output.buffer: step for step in matmuls if len(step.matrices) == 2}

    def gate_and_up(step: MatmulStep) -> tuple[Matrix, ...]:
        source = gated.get(step.x.buffer)
        is_fed = source and source.repeat == step.repeat and step.x.is_whole and step.prologue == X
        return tuple(source.matrices.values()) if source and is_fed else ()

    links: dict[tuple[Matrix, ...], tuple[Matrix, ...]] = {(x.table,): () for x in steps if isinstance(x, LookupStep)}
    for step in matmuls:
        matrices, own = tuple(step.matrices.values()), gate_and_up(step)
        links[matrices] = own if links.get(matrices, own) == own else ()
    for step in matmuls:
        step.gate_and_up = links[tuple(step.matrices.values())]
