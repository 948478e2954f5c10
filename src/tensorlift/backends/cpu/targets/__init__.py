"""What the kernels need to know about a CPU. Only this package names instruction sets."""

import os
import warnings
from contextlib import suppress

from llvmlite import binding as llvm

from tensorlift.backends.cpu import system
from tensorlift.backends.cpu.targets.amx import AMX_FEATURES, Amx
from tensorlift.backends.cpu.targets.arm import Neon
from tensorlift.backends.cpu.targets.base import Target
from tensorlift.backends.cpu.targets.x86 import Avx2, Avx512
from tensorlift.errors import TensorliftError

# The best comes first.
TARGETS: dict[str, type[Target]] = {"amx": Amx, "avx512": Avx512, "avx2": Avx2, "neon": Neon, "generic": Target}


def host_features() -> frozenset[str]:
    """LLVM reports a feature only if the operating system saves its registers too."""
    if llvm.get_process_triple().startswith(("aarch64", "arm64")):
        return Neon.needs | system.arm_features()  # LLVM does not look for these.
    return frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)


def select_target() -> Target:
    """The fastest target that this CPU can run, or exactly the one that TENSORLIFT_CPU spells, such as `avx2+avxvnni`.

    The choice follows from the CPU's features and is never timed, because the logits' bits depend on it.
    """
    features, wanted = host_features(), os.environ.get("TENSORLIFT_CPU")
    if wanted:
        return _named(wanted, features)
    if Amx.needs <= features:
        if not (refusal := _amx_refusal()):
            return Amx.given(features)
        warnings.warn(f"tensorlift runs without AMX, and so reads prompts far more slowly: {refusal}", stacklevel=1)
    # vdpbf16ps is twice as fast as FMA on AMD's CPUs, which alone have SSE4a, and half as fast on Intel's.
    return _widest(features if "sse4a" in features else features - {"avx512bf16"})


def host_targets() -> list[Target]:
    """Between them, these have every matrix unit that may be this CPU's fastest, whichever target is selected."""
    features = host_features()
    targets = [_widest(features), _widest(features - {"avx512bf16"})]
    with suppress(TensorliftError):
        targets.append(_named("amx", features))
    return list(dict.fromkeys(targets))


def _widest(features: frozenset[str]) -> Target:
    return next(kind.given(features) for kind in TARGETS.values() if kind.needs <= features - AMX_FEATURES)


def _amx_refusal() -> str | None:
    error = system.request_amx()
    return f"the operating system refused permission to use it ({os.strerror(error)})" if error else None


def _named(wanted: str, features: frozenset[str]) -> Target:
    name, *extras = wanted.split("+")
    if name not in TARGETS:
        raise TensorliftError(f"TENSORLIFT_CPU is {wanted!r}; it must be one of {', '.join(TARGETS)}")
    kind = TARGETS[name]
    if not kind.may_use.issuperset(extras):
        allowed = ", ".join(sorted(kind.may_use)) or "its name"
        raise TensorliftError(f"TENSORLIFT_CPU is {wanted!r}, but {name} takes only {allowed}")
    if missing := kind.needs.union(extras) - features:
        raise TensorliftError(f"TENSORLIFT_CPU is {wanted!r}, but this CPU lacks {', '.join(sorted(missing))}")
    if kind is Amx and (refusal := _amx_refusal()):
        raise TensorliftError(f"TENSORLIFT_CPU is {wanted!r}, but {refusal}")
    return kind.given(frozenset(extras))
