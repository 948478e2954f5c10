"""How these kernels see a tensor."""

from typing import NamedTuple

from tensorlift.backends.cpu.kernels.maths import narrowed, widened
from tensorlift.backends.cpu.values import Float, Index, Int, Lanes, Pointer, Value


class Floats(Pointer):
    """Memory of any floating type, which is read and written as float32."""

    def __add__(self, offset: Index) -> "Floats":
        return Floats(self.k, super().__add__(offset).raw, self.dtype)

    def __getitem__(self, at: Lanes | Index) -> Float:
        return widened(super().__getitem__(at), self.dtype)

    def __setitem__(self, at: Lanes | Index, value: Value | float) -> None:
        super().__setitem__(at, narrowed(value, self.dtype) if isinstance(value, Float) else value)


class Array(NamedTuple):
    """Strides count elements. Vectors may be taken only along an axis whose stride the caller has made 1."""

    base: Pointer
    shape: tuple[Int, ...]
    strides: tuple[Int, ...]

    def at(self, *indices: Index) -> Pointer:
        """The first element that has these leading indices."""
        return self.base + sum((stride * index for index, stride in zip(indices, self.strides, strict=False)), 0)
