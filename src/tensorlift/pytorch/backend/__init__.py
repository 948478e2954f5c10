"""The torch.compile backend. Recognised parts of a graph become ops, and the rest runs as it would eagerly."""

import warnings
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import fx

from tensorlift.frontend.graph import Node
from tensorlift.frontend.probe import Prober
from tensorlift.pytorch import attention, findings, linear
from tensorlift.pytorch.backend.idioms import replacement_for, run
from tensorlift.pytorch.backend.reading import Reading, arguments, example, location, name
from tensorlift.pytorch.backend.regions import Region
from tensorlift.pytorch.findings import Finding, Report
from tensorlift.pytorch.notices import leave_to_pytorch
from tensorlift.pytorch.ops.devices import gpu_obstacle
from tensorlift.specs import Refusal


def compile_graph(module: fx.GraphModule, example_inputs: Sequence[object], **options: object) -> Callable[..., object]:
    if options:
        warnings.warn(f"the tensorlift backend ignores torch.compile's {' and '.join(options)}", stacklevel=1)
    _warn_of_unusable_gpus(module.graph)
    found, prober = Report.empty(), Prober()
    # The body of a checkpoint, a branch or an autograd function is a graph of its own.
    for part in module.modules():
        if isinstance(part, fx.GraphModule):
            _replace_idioms(part.graph, prober, found)
            _sort_the_rest(part.graph, found)
            part.recompile()
    findings.record(found)
    return module.forward


def _warn_of_unusable_gpus(graph: fx.Graph) -> None:
    """The report has each idiom that this costs, but the cause is the machine's, and no line of the code shows it."""
    for gpu in {x.device for x in map(example, graph.nodes) if isinstance(x, torch.Tensor) and x.is_cuda}:
        if obstacle := gpu_obstacle(gpu.index):
            leave_to_pytorch(f"the code on {gpu}", f"the kernels need {obstacle}")


def _replace_idioms(graph: fx.Graph, prober: Prober, found: Report) -> None:
    """Works back from the outputs, so a value inside a match is computed again if something else reads it."""
    reading = Reading(graph)
    replaced: set[fx.Node] = set()
    # A cast shares its operand's value, so what is refused at one node may be taken at an earlier one.
    refusals: dict[Node, Finding] = {}
    for node, value in reversed(reading.values.items()):
        if node in replaced and not node.users:
            graph.erase_node(node)
        elif isinstance(call := replacement_for(value, prober), Refusal):
            refusals[value] = Finding(call.location, call.reason)
        elif call is not None and (region := Region.between(node, call.operands, reading)):
            if reason := region.obstacle(reading):
                refusals[value] = Finding(value.location, f"not {call.op}: {reason}.")
                continue
            region.guard(call, reading)
            refusals.pop(value, None)
            found.replaced[Finding(value.location, call.op)] += 1
            replaced |= region.inner
            node.op, node.target, node.kwargs = "call_function", run, dict(call.options)
            node.args = call.op, region.operands, example(node).dtype, region.layout()
    found.refused.update(refusals.values())


def _is_slow(call: fx.Node) -> bool:
    args, kwargs = arguments(call, example)
    weight = dict(zip(("input", "weight"), args, strict=False), **kwargs)["weight"]
    return example(call).is_cpu and linear.is_slow(example(call).dtype, weight.shape)


def _sort_attention(node: fx.Node, found: Report) -> None:
    args, kwargs = arguments(node, example)
    call, result = attention.Arguments(*args, **kwargs), example(node)
    if not (result.requires_grad and call.is_slow(result.dtype)):
        found.left[name(node)] += 1
    elif reason := call.obstacle():
        found.refused[Finding(location(node), f"not attention: it is given {reason}.")] += 1
    else:
        node.target = attention.attention
        found.replaced[Finding(location(node), "attention")] += 1


def _sort_the_rest(graph: fx.Graph, found: Report) -> None:
    for node in graph.nodes:
        if node.target is F.linear and _is_slow(node):
            node.target = linear.linear
            found.replaced[Finding(location(node), "linear")] += 1
        elif node.target is F.scaled_dot_product_attention:
            _sort_attention(node, found)
        elif getattr(node.target, "namespace", None) == "tensorlift":
            found.replaced[Finding(location(node), name(node))] += 1
        elif node.op.startswith("call") and node.target is not run and isinstance(example(node), torch.Tensor):
            found.left[name(node)] += 1
