"""The targets that kernels are tested on. Nothing here needs torch, so that kernel tests can run under an emulator."""

from tensorlift.backends.cpu import system
from tensorlift.backends.cpu.targets import Amx, Avx2, Avx512, Neon, Target, host_features
from tensorlift.backends.cpu.values import I32
from tests import tiles


class EmulatedAvx512(Avx512):
    """The avx512 kernels, with LLVM splitting each vector in two and with the dot products spelled out."""

    has_bfloat16_dot = has_byte_dot = True
    vector_constraint = None
    bfloat16_dot, pair_products, pair_sums = Target.bfloat16_dot, Target.pair_products, Target.pair_sums
    look_up = Target.look_up

    def byte_dot(self, total, codes, x):
        for shift in range(0, 32, 8):
            total += ((codes >> shift) & 0xFF) * (x << (24 - shift)).shifted_keeping_sign(24)
        return total


class EmulatedNeon(Neon):
    """The kernels for dotprod and i8mm on another CPU's vectors, with those instructions spelled out."""

    has_fma = False
    from_float16, to_float16, look_up = Target.from_float16, Target.to_float16, Target.look_up

    @staticmethod
    def multiply_bytes(instruction, total, left, right):
        def byte(x, number, signed):
            moved = x.split(I32) << (24 - 8 * number)
            return moved.shifted_keeping_sign(24) if signed else moved >> 24

        if instruction == "sdot":
            return sum((byte(left, n, True) * byte(right, n, True) for n in range(4)), total)
        for half in 0, 1:
            rows = left.split(I32).shuffled([half, half, 2 + half, 2 + half])
            columns = right.split(I32).shuffled([half, 2 + half] * 2)
            total = sum((byte(rows, n, False) * byte(columns, n, True) for n in range(4)), total)
        return total


class EmulatedDotprod(EmulatedNeon):
    name, has_dot, has_matrices = "emulated-dotprod", True, False


class EmulatedI8mm(EmulatedNeon):
    name, has_dot, has_matrices = "emulated-i8mm", True, True


def _targets():
    features, targets = host_features(), {"generic": Target()}
    if Avx2.needs <= features:
        targets["avx2"] = Avx2.given(features)
        widest = Avx512.given(features) if Avx512.needs <= features else EmulatedAvx512(Avx2.needs)
        targets["avx512" if Avx512.needs <= features else "avx512-emulated"] = widest
        if Amx.needs <= features and not system.request_amx():
            targets["amx"] = Amx.given(features)
        elif tiles.EMULATOR:
            targets["amx-emulated"] = tiles.emulated_amx(features)
        else:
            targets["amx-portable"] = tiles.portable_amx(widest)
    if Neon.needs <= features:
        targets["neon"] = Neon.given(features)
    return targets


def _without_extras(targets):
    """The same instruction sets, on CPUs that lack some or all of their optional features."""
    lesser = (
        type(target)(target.features - missing)
        for target in targets
        for missing in (target.may_use, target.may_use - {"dotprod"})
        if not target.unit("int8").has_tile_registers
    )
    return [target for target in dict.fromkeys(lesser) if target not in targets]


TARGETS = _targets()
INTEGER_TARGETS = [*TARGETS.values(), *_without_extras(TARGETS.values())]
if "neon" not in TARGETS:
    INTEGER_TARGETS += [EmulatedDotprod(), EmulatedI8mm()]
# The relative size of one rounding to each type.
ROUNDING = {"float32": 2e-5, "bfloat16": 2**-7, "float16": 2**-10}


def matmul_tolerance(target, dtype):
    return ROUNDING[target.unit(dtype).dtype]
