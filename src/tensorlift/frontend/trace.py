"""Runs torch.export."""

import contextlib
import io
import logging
import math
import operator
import traceback
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import sympy
import torch
from torch import fx
from torch._guards import ShapeGuard
from torch.fx import traceback as fx_traceback
from torch.overrides import TorchFunctionMode

from tensorlift.frontend.holding import holding
from tensorlift.frontend.holding.values import buffers_readable
from tensorlift.frontend.locations import Args, Kwargs, Op, Origin, RecordLines, current_line, is_library, user_line
from tensorlift.frontend.loops.recovery import CallLog, Recovery
from tensorlift.frontend.untouched import SYMBOLIC, untouched
from tensorlift.specs import Refusal, RefusedError, Size, Tokens

UNKNOWN_SIZE = -1
_ROOT = "function."
_LENGTHS_PER_CHECK = 1 << 16


class LengthRange(NamedTuple):
    """The numbers of tokens for which the code takes the branches of a trace, and what ends them on each side."""

    first: int
    last: int
    before: Refusal | None
    after: Refusal | None
    is_fixed: bool = False  # the trace has no token axis


@dataclass(frozen=True)
class Trace:
    exported: torch.export.ExportedProgram
    replaced_buffers: dict[str, str]  # the source line, by name
    origins: dict[object, Origin]  # by the condition of each guard that arose while the code ran
    settled: list[str]  # the parameters that only the first call changes
    why_fixed: Refusal | None = None  # if its loops over tokens could not be recovered

    @property
    def graph(self) -> fx.Graph:
        return self.exported.graph

    @cached_property
    def inputs(self) -> list[fx.Node]:
        return [node for node, _ in self._placeholders("USER_INPUT")]

    @cached_property
    def parameters(self) -> dict[fx.Node, str]:
        return {node: name.removeprefix(_ROOT) for node, name in self._placeholders("PARAMETER")}

    @cached_property
    def buffers(self) -> dict[fx.Node, torch.Tensor]:
        stored: dict[str, Any] = self.exported.state_dict | self.exported.constants
        return {node: stored[name] for node, name in self._placeholders("BUFFER", "CONSTANT_TENSOR")}

    def buffer_named(self, name: str) -> fx.Node | None:
        return next((node for node, target in self._placeholders("BUFFER") if target == name), None)

    def _placeholders(self, *kinds: str) -> list[tuple[fx.Node, str]]:
        pairs = zip(self.graph.find_nodes(op="placeholder"), self.exported.graph_signature.input_specs, strict=True)
        return [(node, spec.target or "") for node, spec in pairs if spec.kind.name in kinds]

    @cached_property
    def _token_count(self) -> torch.SymInt | None:
        sizes = (size for node in self.inputs for size in node.meta["val"].shape)
        return next((size for size in sizes if isinstance(size, torch.SymInt)), None)

    @cached_property
    def _symbols(self) -> set[sympy.Symbol]:
        return set() if self._token_count is None else self._token_count.node.expr.free_symbols

    @property
    def has_token_axis(self) -> bool:
        return bool(self._symbols)

    def is_size(self, value: object) -> bool:
        """Whether the value is a number that the token count decides."""
        return isinstance(value, SYMBOLIC) and value.node.expr.free_symbols <= self._symbols

    def size_function(self, size: torch.SymInt | torch.SymFloat | torch.SymBool) -> Callable[[int], float]:
        """A size's value for any number of tokens."""
        kind, expression, symbols = size.node.pytype, size.node.expr, self._symbols
        return lambda tokens: kind(expression.xreplace(dict.fromkeys(symbols, sympy.Integer(tokens))))

    def size(self, size: int | torch.SymInt) -> Size:
        """The size as a number or as a·T + b, or else UNKNOWN_SIZE."""
        if isinstance(size, int):
            return size
        terms = size.node.expr.as_coefficients_dict()
        plus, times = terms.pop(1, 0), sum(terms.pop(symbol, 0) for symbol in self._symbols)
        if terms or times < 0 or times != int(times):
            return UNKNOWN_SIZE
        return Tokens(int(times), int(plus)) if times else int(plus)

    def lengths(self, traced: int, limit: int) -> LengthRange:
        """The lengths around the traced one, looking no further than `limit`."""
        if self._token_count is None or not self._symbols:
            only = self.why_fixed or Refusal("the code works for one number of tokens only", self._where_fixed())
            return LengthRange(traced, traced, only, only, is_fixed=True)
        (symbol,) = self._symbols
        span = LengthRange(2, max(traced, limit), None, None)
        for guard in self._token_count.node.shape_env.guards:
            line, is_in_op = self._origin(guard)
            # PyTorch's own "not equal" guards only choose between a view and a copy.
            bookkeeping = (
                isinstance(guard.expr, sympy.Ne) and is_library(guard.sloc.framework_loc.filename) and is_in_op
            )
            if guard.expr.free_symbols != {symbol} or bookkeeping:
                continue
            holds = sympy.lambdify(symbol, guard.expr, [_NUMPY_FORMS, "numpy"])
            condition = guard.expr.subs(symbol, sympy.Symbol("T"))
            try:
                holds(np.array([traced]))
            except (NameError, TypeError) as error:
                raise RefusedError([Refusal(f"cannot tell for which lengths {condition} holds", line)]) from error
            if failing := _first_failing(holds, range(traced - 1, span.first - 1, -1)):
                cause = Refusal(f"the code branches on the number of tokens: {condition}", line)
                span = span._replace(first=failing + 1, before=cause)
            if failing := _first_failing(holds, range(traced + 1, span.last + 1)):
                cause = Refusal(f"the code runs out of a table, or computes something else, unless {condition}.", line)
                span = span._replace(last=failing - 1, after=cause)
        return span

    def _where_fixed(self) -> str:
        """The line that turned the token count into a plain number. No guard follows that one."""
        guards = self.inputs[0].meta["val"].fake_mode.shape_env.guards
        return self._origin(guards[-1]).line if guards else ""

    def _origin(self, guard: ShapeGuard) -> Origin:
        return self.origins.get(guard.expr, Origin("", is_in_op=True))

    def decomposed(self, keep: Container[str]) -> "Trace":
        """The same computation with nothing done in place, and with ops broken up unless they are to be kept."""
        table = torch.export.default_decompositions().materialize()
        with _refusing_failures():
            exported = self.exported.run_decompositions({op: f for op, f in table.items() if name_of(op) not in keep})
        return replace(self, exported=exported)


_NUMPY_FORMS: dict[str, Op] = {"FloorDiv": operator.floordiv, "PythonMod": operator.mod, "Mod": operator.mod}
_NUMPY_FORMS |= {"IntTrueDiv": operator.truediv, "FloatTrueDiv": operator.truediv, "ToFloat": np.float64}
_NUMPY_FORMS |= {"CeilToInt": np.ceil, "FloorToInt": np.floor, "TruncToInt": np.trunc}


def _first_failing(holds: Callable[[np.ndarray], np.ndarray], lengths: range) -> int | None:
    for start in range(0, len(lengths), _LENGTHS_PER_CHECK):
        part = lengths[start : start + _LENGTHS_PER_CHECK]
        block = np.arange(part.start, part.stop, part.step)
        if (failing := block[~np.broadcast_to(holds(block), block.shape)]).size:
            return int(failing[0])
    return None


def trace(
    function: Op, examples: Sequence[torch.Tensor], token_axis: int | None = None, most_guards: float = math.inf
) -> Trace:
    """`token_axis` names an axis that the examples share, whose size then stays symbolic.

    A loop over tokens fixes that size. The code is then traced again with its loops recovered, which the first trace
    confirms.
    """
    unrolled = _exported(function, examples, token_axis, log := CallLog(), most_guards)
    if token_axis is None or unrolled.has_token_axis:
        return unrolled
    try:
        recovered = _exported(function, examples, token_axis, recovery := Recovery(log), most_guards)
        if recovery.loops and recovered.has_token_axis:
            recovery.confirm(examples[0].shape[token_axis])
        return recovered if recovery.loops else unrolled
    except RefusedError as error:
        return replace(unrolled, why_fixed=error.refusals[0])


def _exported(
    function: Op, examples: Sequence[torch.Tensor], token_axis: int | None, calls: CallLog, most_guards: float
) -> Trace:
    # Export would take one tensor given twice for one input.
    examples = tuple(example.detach() for example in examples)
    dynamic = None if token_axis is None else (({token_axis: torch.export.Dim.AUTO},) * len(examples),)
    located = _Located(function, calls, token_axis, most_guards)
    replaced, origins, settled = located.replaced_buffers, located.origins, located.settled
    with _refusing_failures(), fx_traceback.preserve_node_meta(), torch.no_grad():
        # Export swaps a module's lists and dicts for copies.
        with untouched(function):
            exported = torch.export.export(located, examples, dynamic_shapes=dynamic, strict=False)
        return Trace(exported, replaced, origins, settled)


def name_of(target: object) -> str:
    """A custom op keeps its namespace, since it may compute anything under the name of one of PyTorch's."""
    if not (hasattr(target, "overloadpacket") and hasattr(target, "namespace")):
        return getattr(target, "__name__", str(target))
    name: str = target.overloadpacket.__name__
    return name if target.namespace in ("aten", "prims") else f"{target.namespace}::{name}"


class _Located(torch.nn.Module):
    def __init__(self, function: Op, calls: CallLog, token_axis: int | None, most_guards: float) -> None:
        super().__init__()
        self.function, self._call_log, self._token_axis = function, calls, token_axis
        self._most_guards = most_guards
        # Only a model that is loaded has a token axis. Code that goes on running in PyTorch may see its buffers change.
        real = dict(self.named_buffers(remove_duplicate=False)) if token_axis is not None else {}
        self._constants = partial(buffers_readable, self, real) if real else contextlib.nullcontext
        self.replaced_buffers: dict[str, str] = {}
        self.origins: dict[object, Origin] = {}
        self.settled: list[str] = []

    def forward(self, *inputs: torch.Tensor) -> object:
        if (axis := self._token_axis) is not None:
            for x in inputs[1:]:  # Export gives each input a symbol of its own.
                torch._check(x.shape[axis] == inputs[0].shape[axis])
        sizes: list[object] = [size for x in inputs for size in x.shape]
        shapes = next((size.node.shape_env for size in sizes if isinstance(size, torch.SymInt)), None)
        recorder = RecordLines(_Located.forward.__code__, shapes, self.origins, self._most_guards)
        buffers = dict(self.named_buffers(remove_duplicate=False))
        # Export fails on a submodule that replaces a buffer, so it is shown neither that nor any other assignment.
        hooks = torch.nn.modules.module._global_buffer_registration_hooks
        assigned_at: dict[int, str] = {}
        noting = {"lines": lambda module, name, tensor: assigned_at.__setitem__(id(tensor), current_line())}
        with untouched(self.function), mock.patch.dict(hooks, noting, clear=True), _Casts() as casts, recorder:
            with self._constants(), holding(self.function):
                result, changed = self._call(inputs)
                if changed:
                    # Code may rescale its weights on first use. Every later call must then leave them alone.
                    result, changed_again = self._call(inputs)
                    self.settled += changed - changed_again
            kept = dict(self.named_buffers(remove_duplicate=False))
        for name, x in buffers.items():
            if casts.origin(kept.get(name)) is not x:
                self.replaced_buffers[name] = assigned_at.get(id(kept.get(name)), "")
        return result

    def _call(self, inputs: Sequence[torch.Tensor]) -> tuple[object, set[str]]:
        """With the parameters that it changes in place."""
        versions = {name: x._version for name, x in self.named_parameters()}
        # Code may change its arguments in place, and a Program never does.
        copies = [x.clone() for x in inputs]
        with self._call_log:
            result = self.function(*copies)
        return result, {name for name, x in self.named_parameters() if x._version != versions.get(name)}


class _Casts(TorchFunctionMode):
    """A buffer that is replaced by a cast of itself is the same in every later call."""

    _NAMES = ("to", "type", "type_as", "float", "double", "half", "bfloat16")

    def __init__(self) -> None:
        super().__init__()
        self._origins: dict[object, object] = {}

    def __torch_function__(self, func: Op, types: object, args: Args = (), kwargs: Kwargs = None) -> object:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") in self._NAMES and isinstance(result, torch.Tensor):
            self._origins[result] = self.origin(args[0])
        return result

    def origin(self, tensor: object) -> object:
        return self._origins.get(tensor, tensor)


@contextlib.contextmanager
def _refusing_failures() -> Iterator[None]:
    """Turns a failed export into a refusal, and keeps export's own report of it off the terminal."""
    was_disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            yield
    except RefusedError:
        raise
    except Exception as error:
        location = user_line(reversed(list(traceback.walk_tb(error.__traceback__))), _Located.forward.__code__)
        if isinstance(error, fx.experimental.symbolic_shapes.GuardOnDataDependentSymNode):
            reason = "the code's control flow or shapes depend on the values in a tensor"
        else:
            reason = f"cannot be traced: {type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        raise RefusedError([Refusal(reason, location)]) from error
    finally:
        logging.disable(was_disabled)
