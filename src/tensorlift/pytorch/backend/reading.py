"""Reads a graph of Dynamo's into the canonical graph that rules match.

Dynamo's nodes are Python calls. Each one is run again on fake tensors, to see the ATen ops that it stands for.
"""

import logging
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import torch
from torch import fx
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tensorlift.frontend import canonical, ops
from tensorlift.frontend.graph import Graph, Node
from tensorlift.frontend.locations import is_library, source_line
from tensorlift.frontend.lowering.table import TAKES_SIZES, Result, Unlowerable, call_lowering, lowering_of
from tensorlift.frontend.trace import name_of

SYMBOLS = torch.SymInt, torch.SymFloat, torch.SymBool
# The lowerings of the first two are right for inference only. The others are in no idiom that has an op.
_OPAQUE = frozenset({"detach", "_safe_softmax", "linear", "matmul", "einsum", "scaled_dot_product_attention"})
_PURE_MODULES = ("torch", "_operator", "operator", "math", "builtins")
_FRAME = re.compile(r'File "(.*)", line (\d+)')


def example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def hint(size: Any) -> Any:
    """A symbol's value in this call, without a guard. One that was read out of a tensor has none."""
    return size.node.hint if isinstance(size, SYMBOLS) else size


def arguments(node: fx.Node, value: Callable[[fx.Node], Any]) -> Any:
    """Its args and kwargs, with a value in place of each node."""
    return fx.map_arg((node.args, node.kwargs), value)


def name(node: fx.Node) -> str:
    return name_of(node.target)


def location(node: fx.Node) -> str:
    frames = reversed(_FRAME.findall(node.stack_trace or ""))
    return next((source_line(path, line) for path, line in frames if not is_library(path)), "<torch.nn>:0")


def storages(*nodes: fx.Node) -> set[StorageWeakRef]:
    tensors = (x for x in tree_leaves([example(node) for node in nodes]) if _is_plain(x))
    return {StorageWeakRef(x.untyped_storage()) for x in tensors}


def _is_plain(x: object) -> TypeGuard[FakeTensor]:
    return type(x) is FakeTensor and x.layout == torch.strided and not x.is_nested


def _is_readable(x: object) -> TypeGuard[FakeTensor]:
    return _is_plain(x) and x.is_floating_point() and None not in map(hint, x.shape)


class Reading:
    """No expression reaches across a barrier: a write in place, a change of mode, or a call that is not understood."""

    def __init__(self, graph: fx.Graph) -> None:
        self.values: dict[fx.Node, Node] = {}  # of the nodes that are understood
        self.reads: dict[fx.Node, dict[fx.Node, Node]] = {}  # their operands, with the values that those had
        self.numbers: dict[fx.Node, list[object]] = {}  # the symbols that they computed with
        self.last_write: dict[StorageWeakRef, fx.Node] = {}
        # What leaves the graph, or goes to a barrier, may get a hook on its gradient.
        self.exposed = storages(*graph.output_node().all_input_nodes)
        self._graph, self._fakes = Graph(canonical.simplify), FakeTensorMode()
        self._current: dict[fx.Node, Node] = {}
        self._barriers = 0
        with torch.inference_mode(), torch.autocast("cpu", enabled=False):
            for node in graph.nodes:
                if node.op.startswith("call") and not isinstance(example(node), SYMBOLS):
                    self._read(node)

    def _read(self, node: fx.Node) -> None:
        fakes = {source: self._fake(example(source)) for source in node.all_input_nodes}
        calls = self._replayed(node, fakes)
        if calls is None or calls.writes or name(node).endswith("_") or example(node) is None:
            self._current.clear()
            self._barriers += 1
            self.exposed |= storages(*fakes)
            # A higher-order op may not change its operands.
            if not isinstance(node.target, torch._ops.HigherOrderOperator):
                written = [x for x in fakes if calls and any(fakes[x] is y for y in calls.writes)]
                self.last_write |= dict.fromkeys(storages(*(written or fakes)), node)
            return
        tensors = [source for source, fake in fakes.items() if not isinstance(fake, int | float)]
        if not all(_is_readable(example(x)) for x in (node, *tensors)):
            return
        reads = {source: self._value(source) for source in tensors}
        self._graph.location = location(node)
        try:
            value = calls.lowered({id(fakes[source]): value for source, value in reads.items()})
        except Unlowerable:
            return
        if value.shape == tuple(map(hint, example(node).shape)):
            self.values[node] = self._current[node] = value
            # The second operand of `type_as` and its like gives no values.
            self.reads[node] = dict(list(reads.items())[:1]) if name(node).endswith("_as") else reads
            computes = not TAKES_SIZES.issuperset(name_of(op) for op, *_ in calls.made)
            self.numbers[node] = [example(x) for x in fakes if computes and x not in reads]

    def _value(self, node: fx.Node) -> Node:
        if node not in self._current:
            shape = map(hint, example(node).shape)
            self._current[node] = self._graph.node("input", (), shape, f"{node.name}.{self._barriers}")
        return self._current[node]

    def _fake(self, value: object) -> object:
        """Floats become float32, since outside its autocast block a call may not take the types that it had."""

        def fresh(x: torch.Tensor) -> torch.Tensor | None:
            if not _is_plain(x) or None in map(hint, x.shape):
                return None
            with self._fakes:
                return torch.empty([*map(hint, x.shape)], dtype=torch.float32 if x.is_floating_point() else x.dtype)

        return tree_map_only(SYMBOLS, hint, tree_map_only(torch.Tensor, fresh, value))

    def _replayed(self, node: fx.Node, fakes: dict[fx.Node, object]) -> "_Calls | None":
        target: Any = node.target
        module = (getattr(target, "__module__", None) or "torch").partition(".")[0]
        if isinstance(target, torch._ops.HigherOrderOperator) or node.op == "call_module":
            return None
        if node.op == "call_function" and (module not in _PURE_MODULES or not tree_leaves(example(node))):
            return None
        if any(x is None for x in tree_leaves(list(fakes.values()))):
            return None
        args, kwargs = arguments(node, fakes.__getitem__)
        log = logging.getLogger(FakeTensor.__module__)
        was_disabled, log.disabled = log.disabled, True
        try:
            with self._fakes, _Calls() as calls:
                method = node.op == "call_method"
                calls.result = getattr(args[0], target)(*args[1:], **kwargs) if method else target(*args, **kwargs)
        except Exception:  # Whatever the cause, the call stays as it is.
            return None
        finally:
            log.disabled = was_disabled
        return calls


class _Calls(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.made: list[tuple[OpOverload, Sequence[object], dict[str, object], object]] = []
        self.writes: list[object] = []
        self.result: Any = None

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Sequence[object] = (), kwargs: dict[str, object] | None = None
    ) -> object:
        result = op(*args, **(kwargs := kwargs or {}))
        if op.namespace != "prim":
            self.made.append((op, args, kwargs, result))
        given = dict(zip((x.name for x in op._schema.arguments), args, strict=False)) | kwargs
        self.writes += [given.get(x.name) for x in op._schema.arguments if x.alias_info and x.alias_info.is_write]
        return result

    def lowered(self, values: dict[int, Node]) -> Node:
        """`values` holds the operands by their identities."""

        def value(x: torch.Tensor) -> Node:
            if id(x) not in values:
                raise Unlowerable("it makes a tensor of its own")
            return values[id(x)]

        for op, args, kwargs, result in self.made:
            if name_of(op) in _OPAQUE or op.namespace != "aten" or not _is_readable(result):
                raise Unlowerable("it is in no idiom")
            out = Result(tuple(result.shape), "float32")
            lowered = call_lowering(lowering_of(op), out, *tree_map_only(torch.Tensor, value, (args, kwargs)))
            values[id(result)] = ops.expand(lowered, out.shape)
        return value(self.result)
