"""How each library lays a quantised matrix out in a safetensors file."""

import numpy as np
import torch

from tensorlift.arithmetic import ceil_div
from tensorlift.checkpoint.coded import ScaleType
from tensorlift.frontend.checkpoint.quantised.layout import FLOAT_SCALES, Layout, Shape

_EXPONENTS: dict[str, ScaleType] = {"U8": "float8_e8m0fnu", "F8_E8M0": "float8_e8m0fnu"}
_FP8_SCALES: dict[str, ScaleType] = {"F8_E4M3": "float8_e4m3fn"}


class Bytes(Layout):
    """FP8 or signed integers, one in each byte."""

    def _measure(self) -> tuple[Shape, int, int]:
        dtype = "F8_E4M3" if self.scheme.element.codebook else "I8"
        *stack, rows, depth = self._take_codes(dtype, axes=[2, 3] if self.HAS_STACKS else [2])
        return tuple(stack), rows, depth

    def _codes(self) -> np.ndarray:
        if not self.scheme.element.codebook:
            return self._unsigned(self.CODES)
        return self.parts[self.CODES].read().view(torch.uint8).numpy()


class TransformersFp8(Bytes):
    """In spite of its name, the scale multiplies."""

    SCALES, SCALE_TYPES, HAS_STACKS = "{}_scale_inv", FLOAT_SCALES | _EXPONENTS, True


class ModelOptBlocks(Bytes):
    def _scale_shapes(self) -> list[Shape]:
        return [(self._grid[0], 1, self._grid[1], 1), self._grid]


class MxBytes(Bytes):
    SCALE_TYPES = _EXPONENTS


class MxNibbles(Layout):
    """Two 4-bit floats in each byte."""

    CODES, SCALE_TYPES = "{}_packed", _EXPONENTS

    def _measure(self) -> tuple[Shape, int, int]:
        rows, pairs = self._take_codes("U8")
        return (), rows, 2 * pairs

    def _codes(self) -> np.ndarray:
        return _unpacked(self._array(self.CODES), 4).reshape(*self._stack, self._rows, self._depth)


class GptOssBlocks(MxNibbles):
    """[experts, outputs, groups, 16 bytes], for a parameter that is [experts, inputs, outputs]."""

    CODES, SCALES, HAS_STACKS = "{}_blocks", "{}_scales", True
    is_transposed = True

    def _measure(self) -> tuple[Shape, int, int]:
        experts, rows, groups, _ = self._take_codes("U8", axes=[4])
        self._take(self.CODES, ("U8",), [(experts, rows, groups, 16)])
        return (experts,), rows, 32 * groups


class ModelOptNvfp4(MxNibbles):
    CODES, SCALE_TYPES, TENSOR_SCALE = "{}", _FP8_SCALES, "{}_scale_2"


class CompressedNvfp4(ModelOptNvfp4):
    CODES, TENSOR_SCALE = "{}_packed", "{}_global_scale"

    def _tensor_scale(self, stored: torch.Tensor) -> torch.Tensor:
        return 1 / stored


class CompressedWords(Layout):
    """Codes are packed along the rows into int32, and zero points down the columns."""

    CODES = "{}_packed"

    def _measure(self) -> tuple[Shape, int, int]:
        self._take_codes("I32")
        rows, depth = self._take("{}_shape", ("I64", "I32"), [(2,)]).read().tolist()
        self._take(self.CODES, ("I32",), [(rows, _words(depth, self._bits))])
        return (), rows, depth

    def _codes(self) -> np.ndarray:
        return _unpacked(self._array(self.CODES), self._bits)[:, : self._depth]

    def _take_zeros(self) -> None:
        # Older releases pack no zero points, and none packs a whole tensor's.
        if self._take(self.ZEROS, ("I32", "I8")).dtype == "I8":
            return super()._take_zeros()
        self._take(self.ZEROS, ("I32",), [(_words(self._grid[0], self._bits), self._groups)])

    def _zeros(self) -> np.ndarray | None:
        if self.parts[self.ZEROS].dtype == "I8":
            return super()._zeros()
        return _transposed(_unpacked(_transposed(self._array(self.ZEROS)), self._bits)[:, : self._grid[0]])


class ByInput(Layout):
    """The first axis runs over inputs or their groups, and zero points are packed along the outputs into int32."""

    CODES, SCALES, ZEROS, GROUP_INDEX = "qweight", "scales", "qzeros", "g_idx"

    def _scale_shapes(self) -> list[Shape]:
        return [(self._groups, self._rows)]

    def _stored_scales(self) -> torch.Tensor:
        return self.parts[self.SCALES].read().T.contiguous()

    def _take_zeros(self) -> None:
        self._take(self.ZEROS, ("I32",), [(self._groups, _words(self._rows, self._bits))])


class Gptq2(ByInput):
    """Codes are packed along the inputs."""

    def _measure(self) -> tuple[Shape, int, int]:
        words, rows = self._take_codes("I32")
        return (), rows, words * 32 // self._bits

    def _codes(self) -> np.ndarray:
        return _unpacked(_transposed(self._array(self.CODES)), self._bits)

    def _zeros(self) -> np.ndarray:
        return _transposed(_unpacked(self._zero_words(), self._bits)[:, : self._rows])

    def _zero_words(self) -> np.ndarray:
        return self._array(self.ZEROS)


class Gptq1(Gptq2):
    """Each zero point is stored less 1. GPTQModel subtracts from whole words, so a 0 borrows from its neighbour."""

    def _zero_words(self) -> np.ndarray:
        ones = 0xFFFFFFFF // ((1 << self._bits) - 1)  # 0x11111111, or 0x01010101
        return self._array(self.ZEROS).view(np.uint32) + np.uint32(ones)


class AwqGemm(ByInput):
    """Codes are packed along the outputs too. A word holds its four even outputs, and then its four odd ones."""

    def _measure(self) -> tuple[Shape, int, int]:
        if list(self._tensors) == [self.SCALES] and len(self._take(self.SCALES, FLOAT_SCALES).shape) == 1:
            raise self._error(self.SCALES, "rescales an activation, which tensorlift cannot do")
        depth, words = self._take_codes("I32")
        return (), 8 * words, depth

    def _codes(self) -> np.ndarray:
        return self._by_output(self.CODES)

    def _zeros(self) -> np.ndarray:
        return self._by_output(self.ZEROS)

    def _by_output(self, part: str) -> np.ndarray:
        interleaved = _transposed(_unpacked(self._array(part), 4))
        return interleaved.reshape(-1, 2, 4, interleaved.shape[1]).swapaxes(1, 2).reshape(interleaved.shape)


def _words(count: int, bits: int) -> int:
    return ceil_div(count * bits, 32)


def _unpacked(packed: np.ndarray, bits: int) -> np.ndarray:
    """Along the last axis, from the lowest bits up."""
    stored = packed.view(np.uint8)
    if bits == 8:
        return stored
    codes = np.empty((*stored.shape[:-1], 2 * stored.shape[-1]), np.uint8)
    np.bitwise_and(stored, 0xF, out=codes[..., 0::2])
    np.right_shift(stored, 4, out=codes[..., 1::2])
    return codes


def _transposed(matrix: np.ndarray) -> np.ndarray:
    """PyTorch copies in blocks that fit the cache, and NumPy does not."""
    return torch.from_numpy(matrix).T.clone(memory_format=torch.contiguous_format).numpy()
