"""Random coded matrices in the shapes of the published formats, and sketches that hold them."""

import numpy as np

from tensorlift import specs
from tensorlift.arithmetic import ceil_div
from tensorlift.backends.cpu import system
from tensorlift.checkpoint.coded import E2M1, E4M3, Coded, CodedReader, Format, scale_dtype
from tensorlift.compiler.cache import uncached
from tensorlift.compiler.generate import build_image, plan_weights, read_notices
from tensorlift.compiler.settings import Settings
from tensorlift.compiler.traced import Traced, write_trace
from tensorlift.runtime.engine import Engine
from tests.sketch import Sketch, T

WHOLE_ROWS = 1 << 20
_UNEVEN = (-127, -100, -80, -60, -45, -30, -20, -9, 2, 11, 24, 40, 55, 70, 90, 112)
_K = dict(group=256, scale_type="float16")
_SINES = tuple(np.float32(np.sin(range(8))).tolist())
_EVERY_TERM = dict(has_zeros=True, has_offsets=True, has_row_scales=True)
_ALL = [
    Format("q8_0", 8, 32, "float16", zero=128),
    Format("q4_0", 4, 32, "float16", zero=8),
    Format("q4_1", 4, 32, "float16", has_offsets=True),
    Format("q5_0", 5, 32, "float16", zero=16),
    Format("q5_1", 5, 32, "float16", has_offsets=True),
    Format("q2_k", 2, **_K, block=16, multiplier_bits=4, has_offsets=True),
    Format("q3_k", 3, **_K, zero=4, block=16, multiplier_bits=6),
    Format("q4_k", 4, **_K, block=32, multiplier_bits=6, has_offsets=True),
    Format("q5_k", 5, **_K, block=32, multiplier_bits=6, has_offsets=True),
    Format("q6_k", 6, **_K, zero=32, block=16, multiplier_bits=8),
    Format("iq4_nl", 4, 32, "float16", _UNEVEN),
    Format("iq4_xs", 4, **_K, codebook=_UNEVEN, block=32, multiplier_bits=6),
    Format("mxfp4", 4, 32, "float8_e8m0fnu", E2M1),
    Format("nvfp4", 4, 16, "float8_e4m3fn", E2M1, has_row_scales=True),
    Format("fp8", 8, WHOLE_ROWS, "float32", E4M3),
    Format("fp8_block", 8, 128, "bfloat16", E4M3),
    Format("awq", 4, 128, "float16", has_zeros=True),
    Format("gptq", 4, 64, "bfloat16", zero=8, has_order=True),
    Format("int3", 3, 128, "float16", has_zeros=True),
    Format("int4", 4, WHOLE_ROWS, "bfloat16", zero=8),
    Format("int8", 8, WHOLE_ROWS, "float32", has_zeros=True),
    # Every term at once, with levels that no integer unit takes.
    Format("odd", 3, 64, "float32", _SINES, block=16, multiplier_bits=5, has_order=True, **_EVERY_TERM),
]
FORMATS = {form.name: form for form in _ALL}


def random_coded(form, *shape, seed=0, extreme=False):
    """Its weights are about depth^-½. With `extreme`, its first two rows hold only the least and the greatest level."""
    random, (*rows, depth) = np.random.default_rng(seed), shape
    by_group, by_block = ((*rows, ceil_div(depth, width or 1)) for width in (form.group, form.block))
    levels = np.array(form.codebook or range(1 << form.bits))
    codes = random.integers(0, 1 << form.bits, shape, np.uint8)
    if extreme:
        codes[..., :2, :] = [[levels.argmin()], [levels.argmax()]]
    if form.codebook == E4M3:
        codes[codes & 0x7F == 0x7F] -= 1
    size = 1 / (levels.std() * depth**0.5 * (2 ** (form.multiplier_bits - 1) if form.block else 1))

    def floats(factor):
        return (random.uniform(0.5, 2, by_group) * factor).astype(np.float32).astype(scale_dtype(form.scale_type))

    terms, limit = {}, 1 << form.multiplier_bits
    if form.has_row_scales:
        terms["row_scales"], size = (random.uniform(0.5, 2, (*rows, 1)) * size).astype(np.float32), 1
    if form.has_zeros:
        terms["zeros"] = random.integers(0, 1 << form.bits, by_group, np.uint8)
    if form.block:
        least = 0 if form.has_offsets else -limit // 2
        terms["multipliers"] = random.integers(least, least + limit, by_block).astype(np.int8)
    if form.has_offsets:
        terms["offsets"] = floats(size * levels.mean())
        terms["minima"] = random.integers(0, limit, by_block, np.uint8) if form.block else None
    if form.has_order:
        terms["order"] = np.random.default_rng(depth).permutation(depth).astype(np.int32)
    return Coded(form, depth, codes, floats(size), **terms)


class CodedSketch(Sketch):
    def coded(self, matrix):
        symbol = self._tensor(matrix.shape, "parameter")
        self._weights[symbol] = matrix
        return symbol

    def times(self, x, weight):
        return self.add(lambda y: specs.LinearSpec(x, weight, y), 1, T, self.shape(weight)[0])

    def reader(self):
        return CodedReader(self._weights.__getitem__, lambda x: getattr(self._weights[x], "format", None))

    def planned(self):
        return plan_weights(Traced(self.program(), {}, {}, None), self.reader(), self.weights)

    def _engine(self, backend):
        with system.temporary_folder() as directory:
            write_trace(directory, self.program(), constants={}, tables={}, context_note=None)
            build_image(directory, self.reader(), directory, Settings(backend, self.weights), uncached(directory))
            self.notices = read_notices(directory)
            return Engine(directory, backend)
