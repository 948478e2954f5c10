"""Takes quantised matrices through transformers' conversions, which stack, fuse, split and permute them.

A conversion only moves elements, so running it on the numbers of their rows and columns shows where each went.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from transformers import PreTrainedModel

from tensorlift.checkpoint.coded import BY_ROW, Coded
from tensorlift.frontend.checkpoint.conversion import Assembly, Stored
from tensorlift.frontend.checkpoint.quantised.layout import Layout


class Moves(NamedTuple):
    origins: np.ndarray  # [..., rows]: each row's number among those of all the sources
    is_transposed: bool


class Assembler:
    """Its errors are `ValueError`s, which say why a parameter's parts make no one quantised matrix."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self._moves: dict[object, Moves] = {}

    def coded(self, name: str, assembly: Assembly) -> Coded:
        matrices = _matrices(assembly)
        if assembly.converter is None:
            return matrices[0].coded()
        origins, is_transposed = self._moves_of(name, assembly, matrices)
        return replace(_gathered(matrices, origins), is_transposed=is_transposed)

    def _moves_of(self, name: str, assembly: Assembly, matrices: Sequence[Layout]) -> Moves:
        """A probe costs several conversions, so equal layers share one."""
        targets = assembly.run(self._model, lambda stored: torch.empty(stored.shape, device="meta"))
        sources = tuple((pattern, stored.shape) for stored, pattern in assembly.sources)
        key = id(assembly.converter), sources, tuple(x.shape for x in targets.values()), list(targets).index(name)
        if key not in self._moves:
            self._moves[key] = _probe(lambda read: assembly.run(self._model, read)[name], matrices)
        return self._moves[key]


def _matrices(assembly: Assembly) -> list[Layout]:
    matrices = [stored for stored, _ in assembly.sources if isinstance(stored, Layout)]
    if plain := [stored for stored, _ in assembly.sources if not isinstance(stored, Layout)]:
        raise ValueError(f"{matrices[0].key} is quantised and {plain[0].key} is not")
    return matrices


def _gathered(matrices: Sequence[Layout], origins: np.ndarray) -> Coded:
    """The sources are read one at a time, so a layer's experts are in memory only once."""
    by_origin = np.argsort(origins, axis=None)
    wanted, first_row, whole = origins.flatten()[by_origin], 0, None
    for matrix in matrices:
        part = matrix.coded().rearranged(lambda x: x.reshape(-1, x.shape[-1]))
        whole = whole or part.rearranged(lambda x: np.empty((origins.size, x.shape[-1]), x.dtype))
        if not part.stacks_with(whole):
            is_alike = (part.format, part.depth) == (whole.format, whole.depth)
            difference = "their order of columns (act-order)" if is_alike else "their format or width"
            raise ValueError(f"{matrices[0].key} and {matrix.key} differ in {difference}")
        own = slice(*np.searchsorted(wanted, [first_row, first_row + len(part.codes)]))
        for field in BY_ROW:
            if (values := getattr(part, field)) is not None:
                getattr(whole, field)[by_origin[own]] = values[wanted[own] - first_row]
        first_row += len(part.codes)
    assert whole
    return whole.rearranged(lambda x: x.reshape(*origins.shape, -1))


Conversion = Callable[[Callable[[Stored], torch.Tensor]], torch.Tensor]


def _probe(convert: Conversion, matrices: Sequence[Layout]) -> Moves:
    rows, columns, first_row = {}, {}, 0
    for matrix in matrices:
        shape, depth_axis = list(matrix.shape), -2 if matrix.is_transposed else -1
        depth = shape.pop(depth_axis)
        rows[matrix.key] = torch.arange(first_row, first_row + math.prod(shape)).view(shape).unsqueeze(depth_axis)
        columns[matrix.key] = torch.arange(depth)[:, None] if matrix.is_transposed else torch.arange(depth)
        first_row += math.prod(shape)
    origins, places = _converted(convert, rows), _converted(convert, columns)
    if places.dim() > 1 and torch.equal(places.flatten(), torch.arange(depth)):
        for depth_axis in (-1, -2):
            if places.shape[depth_axis] == depth and origins.shape[depth_axis] == 1:
                return Moves(origins.squeeze(depth_axis).numpy(), is_transposed=depth_axis == -2)
    raise ValueError("transformers moves their columns, which would break up the groups that share a scale")


def _converted(convert: Conversion, numbers: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """`numbers` and the result broadcast to the real shapes. They go a byte at a time, which saves memory."""

    def byte(shift: int) -> torch.Tensor:
        whole = convert(lambda x: (numbers[x.key] >> shift).to(torch.uint8).expand(x.shape))
        return _collapsed(whole).long() << shift

    bits = max(int(x.max()) for x in numbers.values()).bit_length()
    return sum(map(byte, range(8, bits, 8)), byte(0))


def _collapsed(values: torch.Tensor) -> torch.Tensor:
    """Each axis along which nothing changes gets the size 1."""
    for axis in range(values.dim()):
        if torch.equal(values, (first := values.narrow(axis, 0, 1)).expand_as(values)):
            values = first
    return values
