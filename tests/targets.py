"""The targets that kernels are tested on. Nothing here needs torch, so that kernel tests can run under an emulator."""

from tensorlift.backends.cpu.targets import Avx2, Avx512, Neon, Target, host_features


class EmulatedAvx512(Avx512):
    """The avx512 kernels, with LLVM splitting each vector in two and with the dot products spelled out."""

    has_bfloat16_dot = has_byte_dot = True
    bfloat16_dot, byte_dot = Target.bfloat16_dot, Target.byte_dot
    pair_products, pair_sums = Target.pair_products, Target.pair_sums


def _targets():
    features, targets = host_features(), {"generic": Target()}
    if Avx2.needs <= features:
        targets["avx2"] = Avx2.given(features)
        native = Avx512.needs <= features
        targets["avx512" if native else "avx512-emulated"] = (
            Avx512.given(features) if native else EmulatedAvx512(Avx2.needs)
        )
    if Neon.needs <= features:
        targets["neon"] = Neon.given(features)
    return targets


def _without_extras(targets):
    """The same instruction sets, on CPUs that lack some or all of their optional features."""
    lesser = (
        type(target)(target.features - missing)
        for target in targets
        for missing in (target.may_use, target.may_use - {"dotprod"})
    )
    return [target for target in dict.fromkeys(lesser) if target not in targets]


TARGETS = _targets()
INTEGER_TARGETS = [*TARGETS.values(), *_without_extras(TARGETS.values())]
# The relative size of one rounding to each type.
ROUNDING = {"float32": 2e-5, "bfloat16": 2**-7, "float16": 2**-10}


def matmul_tolerance(target, dtype):
    return ROUNDING[dtype if dtype == "bfloat16" and target.has_bfloat16_dot else "float32"]
