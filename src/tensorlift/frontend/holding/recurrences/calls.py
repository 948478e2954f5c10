"""A traced call of a function, and how to repeat it on real tensors."""

import gc
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple, Self
from unittest import mock

import torch
from torch import SymInt, Tensor
from torch._dispatch.python import no_python_dispatcher
from torch._subclasses import FakeTensor
from torch.fx._symbolic_trace import _orig_module_call, _orig_module_getattr
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from tensorlift.errors import TensorliftError
from tensorlift.frontend.checkpoint.quiet import quietly
from tensorlift.frontend.untouched import SYMBOLIC, untouched


class Layout(NamedTuple):
    """How a tensor holds its values. In standard form it is [batch, tokens, *row], or [1, *row] without tokens."""

    axis: int | None  # of the tokens
    others: tuple[int, ...]  # the sizes of its other axes
    batch: int = 1

    @classmethod
    def of(cls, shape: Sequence[int], axis: int | None, batch: int = 1) -> Self:
        return cls(axis, tuple(int(size) for place, size in enumerate(shape) if place != axis), batch)

    @property
    def row(self) -> tuple[int, ...]:
        """The sizes that are left without the batch and those of 1."""
        return without_ones(self.others[self.batch > 1 :])

    @property
    def _standard_axis(self) -> int:
        return int(bool(self.axis) and self.others[0] == self.batch)

    def resized(self, row: Sequence[int]) -> "Layout":
        sizes = iter(without_ones([self.batch, *row]))
        return self._replace(others=tuple(1 if size == 1 else next(sizes) for size in self.others))

    def shape(self, tokens: int, axis: int | None = None) -> list[int]:
        axis = self.axis if axis is None else axis
        return list(self.others) if axis is None else [*self.others[:axis], tokens, *self.others[axis:]]

    def to_standard(self, x: Tensor, row: Sequence[int]) -> Tensor:
        if self.axis is None:
            return x.reshape(1, *row)
        return _reshaped(_moved(x, self.axis, self._standard_axis), [self.batch, x.shape[self.axis], *row])

    def from_standard(self, x: Tensor) -> Tensor:
        if self.axis is None:
            return x.reshape(self.others)
        return _moved(_reshaped(x, self.shape(x.shape[1], self._standard_axis)), self._standard_axis, self.axis)


def without_ones(sizes: Sequence[int]) -> tuple[int, ...]:
    return tuple(size for size in sizes if size != 1)


def _reshaped(x: Tensor, shape: list[int]) -> Tensor:
    """Even an op that changes nothing takes time to trace. Comparing the sizes as numbers could add a guard."""
    return x if str(list(x.shape)) == str(shape) else x.reshape(shape)


def _moved(x: Tensor, source: int, target: int) -> Tensor:
    axes = [axis for axis in range(x.dim()) if axis != source]
    return x if source == target else x.permute(*axes[:target], source, *axes[target:])


def varies(size: object) -> bool:
    return isinstance(size, SYMBOLIC) and bool(size.node.expr.free_symbols)


class Unsuitable(Exception):
    """The function fails on a probe's inputs, or does more than compute its result from them."""


class Watch(TorchDispatchMode):
    """Notes the constants that a function computes with, and the memory that its operands flow into."""

    def __init__(self) -> None:
        super().__init__()
        self.ops = 0
        self.numbers: list[float] = []
        self.lower_limits: list[float] = []
        self.upper_limits: list[float] = []
        self._derived: set[StorageWeakRef] = set()

    def follow(self, values: object) -> None:
        self._derived |= _storages(values)

    def has_leaked(self) -> bool:
        """Whether anything that was computed from the operands is still kept somewhere."""
        if not all(storage.expired() for storage in self._derived):
            gc.collect(1)
        return not all(storage.expired() for storage in self._derived)

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        given = dict(zip((x.name for x in func._schema.arguments), args, strict=False)) | (kwargs or {})
        # A weight's value may change after the trace, so no probe may rely on it.
        tensors = [x for x in tree_leaves(given) if isinstance(x, Tensor)]
        if any(isinstance(x, FakeTensor | torch.nn.Parameter) or x.is_meta for x in tensors):
            raise Unsuitable
        self.ops += 1
        for name, value in given.items():
            if type(value) in (int, float) and math.isfinite(value) and name in ("other", "min", "max"):
                for noted in self.numbers, {"min": self.lower_limits, "max": self.upper_limits}.get(name, []):
                    noted += [value] * (value not in noted)
        result = func(*args, **(kwargs or {}))
        if _storages(given) & self._derived:
            self.follow(result)
        return result


def _storages(values: object) -> set[StorageWeakRef]:
    return {StorageWeakRef(x.untyped_storage()) for x in tree_leaves(values) if isinstance(x, Tensor)}


@dataclass(frozen=True)
class Call:
    function: Callable[..., object]
    args: Sequence[object]
    kwargs: dict[str, object]
    layouts: list[Layout]  # of its operands
    tokens: int
    is_of_any_length: bool  # as in a model that is loaded, and not in `lift`

    @classmethod
    def of(cls, function: Callable[..., object], args: Sequence[object], kwargs: dict[str, object]) -> Self | None:
        """None if an operand has two axes of tokens, or varies in another size than their number.

        Where nothing varies, they must all be [batch, tokens, ...].
        """
        leaves = tree_leaves((args, kwargs))
        with torch._C.DisableTorchFunction():
            operands = list(filter(_is_operand, leaves))
            shapes: list[Any] = [x.shape for x in operands]
        varying = [size for size in chain(leaves, *shapes) if varies(size)]
        tokens: Any = varying[0] if varying else _unrolled_length(operands)
        if varying and (len({size.node.expr for size in varying}) > 1 or not _is_token_count(tokens)):
            return None
        counts_tokens = varies if varying else lambda size: size == tokens
        axes = [[axis for axis, size in enumerate(shape) if counts_tokens(size)] for shape in shapes]
        if any(len(found) > 1 for found in axes):
            return None
        if any(axes):
            layouts = [Layout.of(shape, min(found, default=None)) for shape, found in zip(shapes, axes, strict=True)]
            return cls(function, args, kwargs, layouts, tokens, True)
        if varying or not shapes or any(len(shape) < 3 or shape[:2] != shapes[0][:2] for shape in shapes):
            return None
        batch, tokens = map(int, shapes[0][:2])
        return cls(function, args, kwargs, [Layout.of(shape, 1, batch) for shape in shapes], tokens, False)

    @cached_property
    def leaves(self) -> list[Any]:
        return tree_leaves((self.args, self.kwargs))

    @property
    def operands(self) -> list[Tensor]:
        return list(filter(_is_operand, self.leaves))

    @property
    def options(self) -> list[object]:
        return [x for x in self.leaves if not isinstance(x, (Tensor, *SYMBOLIC))]

    def repeat(self, operands: Sequence[Tensor], tokens: int, watch: Watch | None = None) -> object:
        """The function's result for other operands. This must be called `eagerly`."""
        with untouched([self.function, self.options]):
            copies = [x.clone(memory_format=torch.contiguous_format) for x in operands]
            args, kwargs = self._arguments_with(copies, tokens)
            if watch:
                watch.follow(copies)
            try:
                with quietly("a probe fails"), watch or nullcontext():
                    result = self.function(*args, **kwargs)
            except TensorliftError as error:
                raise Unsuitable from error
            if not all(map(torch.equal, copies, operands)) or len(tree_leaves((args, kwargs))) != len(self.leaves):
                raise Unsuitable
            result = tree_map_only(Tensor, torch.clone, result)
            del copies, args, kwargs
            if watch and watch.has_leaked():
                raise Unsuitable
        return result

    def _arguments_with(self, operands: Sequence[Tensor], tokens: int) -> Any:
        remaining = iter(operands)
        arguments = tree_map_only(_is_operand, lambda _: next(remaining), (self.args, self.kwargs))

        def counted(size: int | SymInt) -> int:
            return tokens if varies(size) else int(size)

        def shape_only(x: FakeTensor) -> Tensor:
            """To use its symbolic size would fix the token count of the trace."""
            return torch.empty(list(map(counted, x.shape)), dtype=x.dtype, device="meta")

        return tree_map_only(SymInt, counted, tree_map_only(FakeTensor, shape_only, arguments))


def _is_token_count(size: SymInt) -> bool:
    return bool(size.node.expr.is_Symbol and size.node.has_hint())


def _unrolled_length(operands: list[Tensor]) -> int | None:
    """The token count, if an earlier loop has fixed it. That trace must hold the same calls as the one that follows."""
    shapes = next((x.fake_mode.shape_env for x in operands if isinstance(x, FakeTensor)), None)
    symbols = shapes.backed_var_to_val if shapes else {}
    return next((int(size) for symbol, size in symbols.items() if shapes and shapes.replace(symbol).is_number), None)


def _is_operand(x: object) -> bool:
    """No probe could make up a mask or indices, so these stay as they were traced, and reading them is unsuitable."""
    with torch._C.DisableTorchFunction():
        return isinstance(x, Tensor) and x.is_floating_point()


# What `is_exporting` and `is_compiling` read: two flags, and from torch 2.16 on keys in thread-local storage.
_NOT_EXPORTING: dict[str, Any] = (
    {"_IS_KEY_IN_TLS": lambda key: False}
    if hasattr(torch.compiler, "_IS_KEY_IN_TLS")
    else {"_is_exporting_flag": False, "_is_compiling_flag": False}
)


@contextmanager
def eagerly() -> Iterator[None]:
    """Steps out of the trace. Code that asks whether it is being exported takes the path that its users run."""
    with (
        _disable_current_modes(),
        no_python_dispatcher(),
        torch._C.DisableTorchFunction(),
        torch.no_grad(),
        torch.random.fork_rng([]),
        mock.patch.multiple(torch.compiler, **_NOT_EXPORTING),
        # The tracer keeps a stack of the modules that are running, which an exception would leave in disorder.
        mock.patch.multiple(torch.nn.Module, __call__=_orig_module_call, __getattr__=_orig_module_getattr),
    ):
        yield
