"""A loop over blocks of tokens is traced with blocks of one, if a probe finds that their size changes nothing.

That makes it a loop over tokens, whatever it computes and however much other code shares its function.
"""

import ast
import inspect
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial, reduce
from types import CodeType
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.utils._pytree import tree_leaves

from tensorlift.frontend.holding.recurrences.calls import Call, Unsuitable, Watch
from tensorlift.frontend.holding.recurrences.probes import LONGEST_PROBE, agree
from tensorlift.frontend.untouched import untouched

# A parameter's name, and then those of attributes: ("self", "block_size").
Path = tuple[str, ...]

_STAND_IN_RANK = 16


def block_sizes(code: CodeType) -> list[Path]:
    """What a `range` steps by, what its end is divided by, and what its index is multiplied by."""
    if "range" not in code.co_names:
        return []
    try:
        nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(code)))))
    except (OSError, SyntaxError):
        return []
    sizes: list[ast.expr] = []
    aliases = dict(pair for x in nodes if isinstance(x, ast.Assign) for pair in _assigned(x.targets[0], x.value))
    for loop in nodes:
        match loop:
            case ast.For(ast.Name(index), ast.Call(ast.Name("range"), bounds)):
                sizes += bounds[2:]
                sizes += [right for _, right in _operands(ast.FloorDiv, *bounds)]
                for pair in _operands(ast.Mult, loop):
                    sizes += [size for factor, size in (pair, pair[::-1]) if ast.unparse(factor) == index]
    parameters = inspect.getargs(code).args
    spellings = (spelling for size in sizes for spelling in (size, aliases.get(ast.unparse(size), size)))
    paths = dict.fromkeys(tuple(ast.unparse(spelling).split(".")) for spelling in spellings)
    return [path for path in paths if path[0] in parameters and all(map(str.isidentifier, path))]


def _assigned(target: ast.expr, value: ast.expr) -> Iterator[tuple[str, ast.expr]]:
    if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
        return zip(map(ast.unparse, target.elts), value.elts, strict=False)
    return iter([(ast.unparse(target), value)])


def _operands(operator: type[ast.operator], *trees: ast.AST) -> list[tuple[ast.expr, ast.expr]]:
    nodes = (node for tree in trees for node in ast.walk(tree))
    return [(x.left, x.right) for x in nodes if isinstance(x, ast.BinOp) and isinstance(x.op, operator)]


@contextmanager
def blocks_of_one(call: Call, path: Path) -> Iterator[Call]:
    arguments, (name, *attributes) = _bound(call), path
    if attributes:
        with mock.patch.object(reduce(getattr, attributes[:-1], arguments.arguments[name]), attributes[-1], 1):
            yield call
    else:
        arguments.arguments[name] = 1
        yield replace(call, args=arguments.args, kwargs=arguments.kwargs)


def is_free_block_size(call: Call, path: Path) -> bool:
    """Whether the path leads to a number of tokens that has no effect on the results. Call this `eagerly`."""
    # The number may be a property, or belong to a frozen object.
    with suppress(AttributeError, Unsuitable), _with_stand_in_weights(call):
        block = reduce(getattr, path[1:], _bound(call).arguments[path[0]])
        if type(block) is not int or not 1 < block < LONGEST_PROBE / 2:
            return False
        with blocks_of_one(call, path) as single:
            if _ops_for(single, tokens=3) <= _ops_for(single, tokens=2):
                return False
        _ops_for(call, tokens=2)
        short = 2 * block + block // 2
        probes = (short, 1e-3), (short, 30.0), (LONGEST_PROBE, 1.0)
        return all(_is_unchanged(call, path, tokens, size) for tokens, size in probes)
    return False


def _bound(call: Call) -> inspect.BoundArguments:
    return inspect.signature(call.function).bind(*call.args, **call.kwargs)


def _ops_for(call: Call, tokens: int) -> int:
    call.repeat(_operands_for(call, tokens, 1.0), tokens, watch := Watch())
    return watch.ops


def _is_unchanged(call: Call, path: Path, tokens: int, size: float) -> bool:
    operands = _operands_for(call, tokens, size)
    expected = tree_leaves(call.repeat(operands, tokens))
    with blocks_of_one(call, path) as single:
        actual = tree_leaves(single.repeat(operands, tokens))
    return len(actual) == len(expected) and all(map(_is_same, actual, expected))


def _is_same(actual: object, expected: object) -> bool:
    if isinstance(actual, Tensor) and isinstance(expected, Tensor):
        return actual.shape == expected.shape and agree(actual.double(), expected.double())
    return actual is expected


def _operands_for(call: Call, tokens: int, size: float) -> list[Tensor]:
    return [size * _normal(*layout.shape(tokens)) for layout in call.layouts]


def _normal(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.float32, device="cpu")


@contextmanager
def _with_stand_in_weights(call: Call) -> Iterator[None]:
    """Parameters get random values, since theirs may change after the trace. Buffers get their own back."""
    modules = [x for x in call.options if isinstance(x, nn.Module)]
    torch.default_generator.manual_seed(0)
    with untouched(modules):
        for module in (part for x in modules for part in x.modules()):
            if type(module) is nn.Linear:  # A thin one is as good for a probe, and far smaller.
                vars(module)["forward"] = partial(_thin_linear, *_thin_factors(module))
                continue
            parameters: dict[str, Any] = module._parameters
            parameters.update({name: _normal(*x.shape) for name, x in parameters.items() if x is not None})
            module._buffers.update({name: _real(x) for name, x in module._buffers.items() if isinstance(x, FakeTensor)})
        yield


def _thin_factors(linear: nn.Linear) -> list[Tensor]:
    shapes = (_STAND_IN_RANK, linear.in_features), (linear.out_features, _STAND_IN_RANK)
    return [_normal(outputs, inputs) / inputs**0.5 for outputs, inputs in shapes]


def _thin_linear(down: Tensor, up: Tensor, x: Tensor) -> Tensor:
    return F.linear(F.linear(x, down), up)


def _real(buffer: FakeTensor) -> Tensor:
    """A copy of the tensor that export replaced. If the traced code made this one, the probe fails on it."""
    converter = buffer.fake_mode.fake_tensor_converter
    for real, number in converter.meta_converter.describer.lookup_tensor.items():
        if converter.tensor_memo.get(number) is buffer:
            copy: Tensor = real.to("cpu", torch.float32 if real.is_floating_point() else real.dtype, copy=True)
            return copy
    return buffer
