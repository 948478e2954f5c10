"""Finds the small modules that the ops can stand in for: norms, gated norms and gated MLPs."""

import inspect
import warnings
from collections.abc import Hashable, Iterable

import torch
from torch import nn

from tensorlift.frontend.lift import lift_function
from tensorlift.pytorch.findings import Finding, Report
from tensorlift.pytorch.notices import defined_at
from tensorlift.pytorch.op_calls import PARAMETERS, OpCall, call_for
from tensorlift.pytorch.optimize.forwards import replace_forward, runs
from tensorlift.pytorch.optimize.probing import confirmed
from tensorlift.pytorch.optimize.rewrites import Rewrite, forward
from tensorlift.pytorch.optimize.settings import settings_of
from tensorlift.pytorch.optimize.stand_ins import (
    CONTAINERS,
    attributes,
    is_projection,
    stand_in,
    structure,
    symbolic_graph,
    unfilled_linear,
)
from tensorlift.specs import LinearSpec, Program, RefusedError, SliceSpec, Spec, Symbol

# PyTorch's own softmax and convolution are one kernel already.
_OPS = ("rms_norm", "l2norm", "swiglu")
# For a module that has no weight to tell its width. No code spells this one as a constant.
_ANY_WIDTH = 37


def install(model: nn.Module, found: Report) -> None:
    verdicts: dict[Hashable, Rewrite | Finding | None] = {}
    for module in model.modules():
        if runs(module, forward) or not _is_small(module):
            continue
        if (key := structure(module)) not in verdicts:
            with warnings.catch_warnings(action="ignore"):  # They would be about the stand-ins.
                verdicts[key] = _verdict(module)
        if isinstance(verdict := verdicts[key], Rewrite):
            replace_forward(module, forward, verdict, tuple(settings_of(module)))
            found.replaced.update(verdict.findings)
        elif verdict:
            found.refused[verdict] += 1


def _is_small(module: nn.Module) -> bool:
    """Either it has at most a vector of its own, or all its weights are in two or three projections."""
    own = list(module.parameters(recurse=False))
    inlined = [child for child in module.children() if not is_projection(child)]
    if is_projection(module) or module._buffers or any(map(nn.parameter.is_lazy, own)):
        return False
    if any(child._modules or child._buffers or child.state_dict() for child in inlined):
        return False
    if projections := len(list(module.children())) - len(inlined):
        return projections in (2, 3) and not own
    return [x.dim() for x in own] in ([], [1])


def _verdict(module: nn.Module) -> Rewrite | Finding | None:
    parameters = inspect.signature(type(module).forward).parameters.values()
    inputs = len(parameters) - 1
    if inputs not in (1, 2) or any(x.kind is not x.POSITIONAL_OR_KEYWORD for x in parameters):
        return None
    double = stand_in(module, unfilled_linear)
    vars(double).pop("forward", None)
    widths = dict.fromkeys(x.shape[-1] for x in double.parameters()) or [None]
    for width in widths:
        try:
            program = lift_function(double.eval(), *[torch.zeros(3, 5, width or _ANY_WIDTH).float()] * inputs).program
        except RefusedError:
            continue
        if (rewrite := _rewrite(program, width)) is None:
            near_misses = (x for x in program.refusals if x.nearest)
            return next((Finding(x.location, x.reason.partition(" Compiled as")[0]) for x in near_misses), None)
        verdict = _obstacle(module) or confirmed(module, rewrite, width or 2 * _ANY_WIDTH)
        if isinstance(verdict, Rewrite):
            return verdict
        idiom = " and ".join(x.what for x in rewrite.findings)
        return Finding(defined_at(type(module).forward), f"not {idiom}: {verdict}.")
    return None


def _rewrite(program: Program, width: int | None) -> Rewrite | None:
    """None unless every spec has a call, and one of those is an op."""
    inputs = tuple(x.name for x in program.inputs)
    calls, weights, findings = {}, [], []
    for spec, location in zip(program.specs, program.locations, strict=True):
        if (call := _call(spec, program)) is None:
            return None
        for name, value in call.operands.items():
            if name in PARAMETERS and program[Symbol(value)].role == "parameter":
                weights.append(value)
            elif name in PARAMETERS or not (value in inputs or value in calls):
                return None
        calls[spec.outputs[0].name] = call
        if call.op in _OPS:
            findings.append(Finding(location, call.op))
    return Rewrite(calls, inputs, tuple(weights), tuple(findings), width) if findings else None


def _call(spec: Spec, program: Program) -> OpCall[str] | None:
    match spec:
        case LinearSpec(bias=None) if program[spec.weight].role == "parameter":
            return OpCall("projection", dict(x=spec.x.name), dict(member=spec.weight.name.removesuffix(".weight")))
        case SliceSpec(axis=2, step=1):
            return OpCall("slice", dict(x=spec.x.name), dict(start=spec.start, length=program.shape(spec.y)[2]))
    return call if (call := call_for(spec)) and call.op in _OPS else None


def _obstacle(module: nn.Module) -> str | None:
    """A trace shows one path. A symbolic one succeeds only if no shape, type or value could choose another."""
    if "forward" in vars(module):
        return "something else has replaced its forward"
    paths = {}
    for training in (False, True):
        double = stand_in(module, unfilled_linear).train(training)
        before = _snapshot(double)
        if (graph := symbolic_graph(double)) is None:
            return "it branches on its tensors"
        if any("." in node.target for node in graph.find_nodes(op="get_attr")):
            return "it reads a projection's weight"
        if _snapshot(double) != before:
            return "it changes its own attributes"
        if any(node.target == "double" or torch.float64 in (*node.args, *node.kwargs.values()) for node in graph.nodes):
            return "it computes in float64"
        paths[training] = [x.format_node() for x in graph.nodes if x.kwargs.get("p") != 0]  # but idle dropout
    return "it runs other code in training" if paths[True] != paths[False] else None


def _snapshot(module: nn.Module) -> list[Hashable]:
    def contents(x: object) -> Iterable[object]:
        return x.values() if isinstance(x, dict) else x if isinstance(x, CONTAINERS) else ()

    return [(name, id(x), *map(id, contents(x))) for name, x in attributes(module).items()]
