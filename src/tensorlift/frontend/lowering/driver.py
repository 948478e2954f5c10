"""Walks a trace and lowers each op."""

import operator
from typing import Any, NamedTuple

import torch
from torch import fx

from tensorlift.frontend import canonical, ops
from tensorlift.frontend.constants import StaticNodes
from tensorlift.frontend.graph import Graph, Node, Unlowered, apply
from tensorlift.frontend.lowering import table
from tensorlift.frontend.lowering.scans import as_shift
from tensorlift.frontend.lowering.table import LOWERINGS, TAKES_SIZES, Complex, Result, Unlowerable
from tensorlift.frontend.trace import UNKNOWN_SIZE, Trace, name_of
from tensorlift.frontend.untouched import SYMBOLIC
from tensorlift.specs import Refusal, RefusedError, Tokens, token_axes

_FILLS = {"zeros": 0, "new_zeros": 0, "zeros_like": 0, "ones": 1, "new_ones": 1, "ones_like": 1}
_FILLS_BY_ARGUMENT = {"full": 1, "full_like": 1, "new_full": 2}
_ARITHMETIC = frozenset({"add", "sub", "mul", "div"})
_TAKES_COMPLEX = frozenset({"mul", "view_as_real", "clone", "contiguous"})
# A value that stays the same up to here is taken for a constant, which is then checked up to the context.
_COUNTED_TOKENS = 7
# What users call the ops that decomposing renames.
_SPELLINGS = {"_local_scalar_dense": "item", "_native_batch_norm_legit_functional": "batch_norm"}


# The names of an encoder's inputs after the ids. None for anything but an encoder.
Marks = tuple[str, ...] | None


class Lowered(NamedTuple):
    inputs: list[Node]
    outputs: list[Node]


def lower(trace: Trace, marks: Marks = None) -> Lowered:
    known = {name.partition(".")[0] for name in LOWERINGS} - {"copy"}
    return _Driver(trace.decomposed(keep=known) if _needs_decomposing(trace, known) else trace, marks).run()


def _needs_decomposing(trace: Trace, known: set[str]) -> bool:
    """Decomposing takes as long as tracing, and most models can do without."""
    static = StaticNodes(trace)
    for node in trace.graph.nodes:
        if node.op == "call_function" and node.target is not operator.getitem and node.meta.get("val") is not None:
            schema = getattr(node.target, "_schema", None)
            if schema is not None and schema.is_mutable:
                return True
            if node not in static and name_of(node.target) not in known:
                return True
        elif node.op == "get_attr":
            return True
    return False


def _dtype(value: torch.Tensor) -> str:
    return str(value.dtype).removeprefix("torch.")


class _Driver:
    def __init__(self, trace: Trace, marks: Marks) -> None:
        self._trace = trace
        self._static = StaticNodes(trace)
        self._graph = Graph(canonical.simplify, is_encoder=marks is not None)
        self._input_names = ["input0", *marks] if marks else [f"input{place}" for place in range(len(trace.inputs))]
        self._values: dict[fx.Node, Any] = {}
        # Rounding to a type that inputs or parameters already have is the working precision, not part of the maths.
        self._working_types = {_dtype(node.meta["val"]) for node in (*trace.inputs, *trace.parameters)}

    def run(self) -> Lowered:
        *nodes, output = self._trace.graph.nodes
        for node in nodes:
            if node.op != "get_attr" and node.meta.get("val") is not None:
                self._graph.location = node.stack_trace or self._graph.location
                self._values[node] = self._lower(node)
        for name, line in self._trace.replaced_buffers.items():
            if not self._static.is_scratch(name):
                raise RefusedError([Refusal(f"the code reads {name} and replaces it", line or self._graph.location)])
        results = []
        for spec, node in zip(self._trace.exported.graph_signature.output_specs, *output.args, strict=True):
            if spec.kind.name != "USER_OUTPUT":
                if not (self._static.is_scratch(spec.target) or spec.target in self._trace.settled):
                    raise RefusedError([Refusal(f"the code changes {spec.target} in place", node.stack_trace or "")])
            elif isinstance(node, fx.Node) and isinstance(node.meta["val"], torch.Tensor):
                results.append(self._as_output(node))
        return Lowered([self._values[node] for node in self._trace.inputs], results)

    def _as_output(self, node: fx.Node) -> Node:
        value = self._values[node]
        if isinstance(value, Complex):
            return self._unlowered(node, "its result is complex")
        if value.inputs:
            value.dtype = _dtype(node.meta["val"])
        return value

    def _result(self, traced: object) -> Result:
        first = traced[0] if isinstance(traced, list | tuple) and traced else traced
        if not isinstance(first, torch.Tensor):
            return Result((), "float64")
        return Result(tuple(map(self._trace.size, first.shape)), _dtype(first))

    def _lower(self, node: fx.Node) -> object:
        traced = node.meta["val"]
        if self._trace.is_size(traced):
            return self._trace.size(traced) if isinstance(traced, torch.SymInt) else traced
        out = self._result(traced)
        self._graph.dtype = out.dtype
        if node in self._trace.parameters:
            return self._graph.node("parameter", (), out.shape, self._trace.parameters[node])
        if node in self._trace.inputs:
            return self._graph.node("input", (), out.shape, self._input_names[self._trace.inputs.index(node)])
        static = node in self._static and UNKNOWN_SIZE not in out.shape
        # A mask stays in the graph where it can, since a whole one is too large to compute.
        if static and len(token_axes(out.shape)) < 2 and not self._counts_tokens(node, out):
            return self._constant(node, out)
        try:
            return self._lower_op(node, out)
        except Unlowerable as error:
            return self._constant(node, out) if static else self._unlowered(node, str(error))

    def _counts_tokens(self, node: fx.Node, out: Result) -> bool:
        """Whether an encoder must pool this for each text, as it must the sum of a table over positions."""
        if not self._graph.is_encoder or token_axes(out.shape) or not isinstance(node.meta["val"], torch.Tensor):
            return False
        constant = self._static.constant(node)
        try:
            is_steady = constant.ignores_length, constant.holds_for_one_token
            return constant.varies and not all(check(_COUNTED_TOKENS) for check in is_steady)
        except (IndexError, RuntimeError):  # Its tables are shorter.
            return True

    def _constant(self, node: fx.Node, out: Result) -> object:
        if not isinstance(node.meta["val"], torch.Tensor):
            return None  # Its parts are constants of their own.
        if "complex" in out.dtype:
            parts = (self._static.constant(node, part) for part in (torch.real, torch.imag))
            return Complex(*(self._graph.node("constant", (), out.shape, part) for part in parts))
        constant = self._static.constant(node)
        if not constant.varies and all(size == 1 for size in out.shape) and "float" in out.dtype:
            return ops.expand(self._graph.lift(constant.at(0).item()), out.shape)
        return self._graph.node("constant", (), out.shape, constant)

    def _lower_op(self, node: fx.Node, out: Result) -> object:
        name = name_of(node.target)
        arguments: Any = fx.node.map_arg((node.args, node.kwargs), self._values.get)
        args, kwargs = arguments
        if node.target is operator.getitem:
            results, place = args
            if not isinstance(results, list) or place >= len(results):
                raise Unlowerable("no idiom or generic kernel covers it")
            return results[place]
        if name in _FILLS or name in _FILLS_BY_ARGUMENT:
            value = _FILLS[name] if name in _FILLS else args[_FILLS_BY_ARGUMENT[name]]
            if isinstance(value, int | float):
                return ops.expand(self._graph.lift(value), out.shape)
        if isinstance(node.meta["val"], SYMBOLIC):
            raise Unlowerable("its result is a value read out of a tensor")
        lowering = table.lowering_of(node.target)
        self._check_operands(node, out)
        if self._takes_count(node):
            args = [self._count(x) if isinstance(x, Tokens) else x for x in args]
        return self._conformed(table.call_lowering(lowering, out, args, kwargs), out)

    def _takes_count(self, node: fx.Node) -> bool:
        """Whether the number of an encoder's tokens may be an operand, as in `x.sum(1) / x.shape[1]`."""
        is_arithmetic = name_of(node.target) in _ARITHMETIC and not node.kwargs
        return self._graph.is_encoder and is_arithmetic and not token_axes(self._result(node.meta["val"]).shape)

    def _count(self, size: Tokens) -> Node:
        ones = ops.expand(self._graph.lift(1), (Tokens(),))
        return ops.reshape(ops.pool("sum", ones), ()) * size.times + size.plus

    def _check_operands(self, node: fx.Node, out: Result) -> None:
        name = name_of(node.target)
        if UNKNOWN_SIZE in out.shape:
            sizes = getattr(node.meta["val"], "shape", ())
            if not all(isinstance(size, int) or self._trace.is_size(size) for size in sizes):
                raise Unlowerable("the size of its result depends on the values in a tensor")
            raise Unlowerable("the size of its result is no multiple of the token count")
        for source in node.all_input_nodes:
            value, traced = self._values.get(source), source.meta.get("val")
            if isinstance(value, Complex) and name not in _TAKES_COMPLEX:
                raise Unlowerable("it works on complex numbers")
            if isinstance(value, Node) and UNKNOWN_SIZE in value.shape:
                raise Unlowerable("the size of its operand is no multiple of the token count")
            if not isinstance(traced, torch.Tensor):
                is_size = isinstance(value, Tokens | int) and value != UNKNOWN_SIZE
                if not (is_size and (name in TAKES_SIZES or self._takes_count(node))):
                    cause = "the number of tokens" if self._trace.is_size(traced) else "a value read out of a tensor"
                    raise Unlowerable(f"it depends on {cause}")

    def _conformed(self, value: object, out: Result) -> object:
        if not isinstance(value, Node):
            return value
        if out.dtype in ("bfloat16", "float16") and out.dtype not in self._working_types and value.op != out.dtype:
            value = apply(out.dtype, value)
        elif out.dtype.startswith(("float8", "float4", "complex")):
            raise Unlowerable(f"its result is {out.dtype}")
        return ops.expand(as_shift(value), out.shape)

    def _unlowered(self, node: fx.Node, reason: str) -> Node:
        # One result of an op that has several takes that op's name and operands.
        op = node.all_input_nodes[0] if node.target is operator.getitem else node
        if op is not node and isinstance(self._values.get(op), Node):
            reason = self._values[op].attr.reason
        values = [self._values.get(source) for source in op.all_input_nodes]
        operands = [x for value in values for x in (value if isinstance(value, Complex) else [value])]
        inputs = [x for x in operands if isinstance(x, Node)]
        name = name_of(op.target)
        blameless = any(UNKNOWN_SIZE in x.shape for x in inputs)
        attr = Unlowered(_SPELLINGS.get(name, name), None if blameless else reason, node.name)
        return self._graph.node("unlowered", inputs, self._result(node.meta["val"]).shape, attr)
