"""What all layouts share: the checks on a quantised matrix's tensors, and the way from them to a `Coded`.

In a tensor's name, {} stands for the matrix's own, which is `weight` except in fused experts.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import ClassVar, NamedTuple

import numpy as np
import torch

from tensorlift.arithmetic import ceil_div
from tensorlift.checkpoint.coded import E2M1, E4M3, Coded, Format, ScaleType, scale_dtype
from tensorlift.errors import TensorliftError
from tensorlift.frontend.checkpoint.tensors import StoredTensor

# As a side of a block: all rows, or all columns.
WHOLE = 0
FLOAT_SCALES: dict[str, ScaleType] = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
# What else a quantised module may hold. All but the bias describe activations, which we do not quantise.
_BESIDE = ("bias", "input_", "output_", "activation_scale", "k_scale", "v_scale", "k_bias", "v_bias")

Shape = tuple[int, ...]


class Element(NamedTuple):
    """What a code stands for. Without a codebook, it is an integer with half of its range added."""

    name: str
    bits: int
    codebook: tuple[float, ...] = ()


INTEGERS = {bits: Element(f"int{bits}", bits) for bits in (4, 8)}
FP8 = Element("fp8", 8, E4M3)
MXFP4 = Element("mxfp4", 4, E2M1)
MXFP8, NVFP4 = FP8._replace(name="mxfp8"), MXFP4._replace(name="nvfp4")


class Scheme(NamedTuple):
    layout: type["Layout"]
    element: Element
    block: tuple[int, int]  # the rows and columns that share a scale
    needs_zeros: bool = False
    needs_order: bool = False

    def __str__(self) -> str:
        rows, columns = self.block
        if columns == WHOLE:
            return f"{self.element.name} per {'tensor' if rows == WHOLE else 'channel'}"
        return f"{self.element.name} in " + (f"groups of {columns}" if rows == 1 else f"blocks of {rows} by {columns}")


class Layout(ABC):
    """One matrix, or a stack of them. `check` looks at the types and shapes, and reading at the values."""

    CODES: ClassVar[str] = "{}"
    SCALES: ClassVar[str] = "{}_scale"
    SCALE_TYPES: ClassVar[Mapping[str, ScaleType]] = FLOAT_SCALES
    ZEROS: ClassVar[str] = "{}_zero_point"
    GROUP_INDEX: ClassVar[str] = "{}_g_idx"
    TENSOR_SCALE: ClassVar[str | None] = None
    HAS_STACKS: ClassVar[bool] = False  # of fused experts

    is_transposed = False

    def __init__(self, scheme: Scheme, module: str, name: str, tensors: Mapping[str, StoredTensor]) -> None:
        """`tensors` are all of the module's, by their names in it."""
        self.scheme, self.key = scheme, f"{module}.{name}"
        self._module, self._name, self._tensors = module, name, tensors
        self._bits = scheme.element.bits
        self.parts: dict[str, StoredTensor] = {}

    def check(self) -> None:
        self._stack, self._rows, self._depth = self._measure()
        block_rows, block_columns = self.scheme.block
        self._block_rows = min(block_rows or self._rows, self._rows)
        self._group = min(block_columns or self._depth, self._depth)
        self._groups = ceil_div(self._depth, self._group)
        self._grid = (*self._stack, ceil_div(self._rows, self._block_rows), self._groups)
        scales = self._take(self.SCALES, self.SCALE_TYPES, self._scale_shapes())
        has_zeros = self.scheme.needs_zeros or self._has(self.ZEROS)
        if has_zeros:
            self._take_zeros()
        has_index = (self.scheme.needs_order and self._groups > 1) or self._has(self.GROUP_INDEX)
        self._order = self._read_order() if has_index else None
        if self.TENSOR_SCALE:
            self._take(self.TENSOR_SCALE, FLOAT_SCALES, [(), (1,)])
        self._refuse_other_tensors()
        name, bits, codebook = self.scheme.element
        has_zeros = has_zeros and not codebook
        self.format = Format(
            name,
            bits,
            self._group,
            self.SCALE_TYPES[scales.dtype],
            codebook,
            zero=0 if codebook or has_zeros else self._middle,
            has_zeros=has_zeros,
            has_row_scales=self.TENSOR_SCALE is not None,
            has_order=self._order is not None,
        )

    @property
    def shape(self) -> Shape:
        return (*self._stack, *((self._depth, self._rows) if self.is_transposed else (self._rows, self._depth)))

    @property
    def meaning(self) -> object:
        """Two schemes that agree in this read the same tensors alike."""
        return type(self), self.format, self.shape, self._block_rows

    def coded(self) -> Coded:
        codes, order = self._codes(), self._order
        zeros = self._zeros() if self.ZEROS in self.parts else None
        coded = Coded(
            self.format,
            self._depth,
            codes=codes if order is None else codes.take(order, -1),
            scales=self._by_row(self._scales()),
            zeros=None if zeros is None else self._by_row(zeros),
            row_scales=self._row_scales() if self.TENSOR_SCALE else None,
            order=order,
            is_transposed=self.is_transposed,
        )
        coded.check(f"{self.key} in {self.parts[self.CODES].path}")
        return coded

    def read(self, rows: range | None = None) -> torch.Tensor:
        """In float32."""
        values = torch.from_numpy(self.coded().values())
        return (values if rows is None else values[rows.start : rows.stop]).contiguous()

    def _read_order(self) -> np.ndarray | None:
        """With act-order, a group's columns lie scattered. This is the order that brings them together."""
        self._take(self.GROUP_INDEX, ("I32", "I64"), [(self._depth,)])
        groups = self._array(self.GROUP_INDEX)
        in_order = np.arange(self._depth) // self._group
        # compressed-tensors leaves an index that it does not use at -1.
        if np.array_equal(groups, in_order) or (groups == -1).all():
            return None
        if len(outside := groups[(groups < 0) | (groups >= self._groups)]):
            raise self._error(self.GROUP_INDEX, f"names the group {outside[0]}, but a row has {self._groups} groups")
        order = np.argsort(groups, kind="stable").astype(np.int32)
        if not np.array_equal(groups[order], in_order):
            raise self._error(self.GROUP_INDEX, f"does not give each group {self._group} columns")
        return order

    @abstractmethod
    def _measure(self) -> tuple[Shape, int, int]:
        """Takes the codes, and gives the axes of the stack, the rows and the depth."""

    @abstractmethod
    def _codes(self) -> np.ndarray: ...

    def _scale_shapes(self) -> list[Shape]:
        """Last axes of size 1 may be left out."""
        shapes = [self._grid]
        while shapes[-1][-1:] == (1,):
            shapes.append(shapes[-1][:-1])
        return shapes

    def _stored_scales(self) -> torch.Tensor:
        return self.parts[self.SCALES].read().reshape(self._grid)

    def _scales(self) -> np.ndarray:
        stored = self._stored_scales().flatten().view(torch.uint8).numpy()
        return stored.view(scale_dtype(self.format.scale_type)).reshape(self._grid)

    def _tensor_scale(self, stored: torch.Tensor) -> torch.Tensor:
        return stored

    def _row_scales(self) -> np.ndarray:
        assert self.TENSOR_SCALE
        stored = self.parts[self.TENSOR_SCALE].read().float()
        if not (stored.isfinite() and (scale := self._tensor_scale(stored)).isfinite()):
            raise self._error(self.TENSOR_SCALE, f"is {stored.item()}, which makes a NaN or infinite scale")
        return np.full((self._rows, 1), scale.item(), np.float32)

    def _take_zeros(self) -> None:
        self._take(self.ZEROS, ("F8_E4M3",) if self.scheme.element.codebook else ("I8",), self._scale_shapes())

    def _zeros(self) -> np.ndarray | None:
        if not self.scheme.element.codebook:
            return self._unsigned(self.ZEROS).reshape(self._grid)
        if self.parts[self.ZEROS].read().float().any():
            raise self._error(self.ZEROS, "gives floats a zero point, which tensorlift cannot read")
        return None

    @property
    def _middle(self) -> int:
        return 1 << (self._bits - 1)

    def _unsigned(self, part: str) -> np.ndarray:
        """Of signed integers, one in each byte."""
        codes = np.atleast_1d(self._array(part)).view(np.uint8) + np.uint8(self._middle)
        if codes.max() >= 1 << self._bits:
            raise self._error(part, f"holds a value outside {self.scheme.element.name}")
        return codes

    def _by_row(self, of_blocks: np.ndarray) -> np.ndarray:
        return of_blocks if self._block_rows == 1 else of_blocks.take(np.arange(self._rows) // self._block_rows, -2)

    def _array(self, part: str) -> np.ndarray:
        return self.parts[part].read().numpy()

    def _has(self, part: str) -> bool:
        return part.format(self._name) in self._tensors

    def _take(self, part: str, types: Collection[str], shapes: list[Shape] | None = None) -> StoredTensor:
        if not self._has(part):
            folder = next(iter(self._tensors.values())).path.parent
            raise TensorliftError(f"{folder} lacks the tensor {self._module}.{part.format(self._name)}.")
        stored = self.parts[part] = self._tensors[part.format(self._name)]
        if stored.dtype not in types:
            raise self._error(part, f"is {stored.dtype}, but {self.scheme} needs {' or '.join(types)}")
        if shapes is not None and stored.shape not in shapes:
            raise self._error(part, f"has the shape {list(stored.shape)}, but {self.scheme} needs {list(shapes[0])}")
        return stored

    def _take_codes(self, dtype: str, axes: Collection[int] = (2,)) -> Shape:
        shape = self._take(self.CODES, (dtype,)).shape
        if len(shape) not in axes or not math.prod(shape):
            raise self._error(self.CODES, f"has the shape {list(shape)}, which is no matrix of {self.scheme}")
        return shape

    def _refuse_other_tensors(self) -> None:
        """Such as a scale for each input, which changes what the matrix computes."""
        if self._name != "weight":  # Fused experts share their module with other parameters.
            return
        taken = {stored.key for stored in self.parts.values()}
        for name, stored in self._tensors.items():
            if stored.key not in taken and not name.startswith(_BESIDE):
                raise TensorliftError(
                    f"{stored.path}: {stored.key} is no part of {self.scheme} as tensorlift reads it."
                )

    def _error(self, part: str, fault: str) -> TensorliftError:
        return TensorliftError(f"{self.parts[part].path}: the tensor {self.parts[part].key} {fault}.")
