"""What the kernels need to know about a CPU. Only this package names instruction sets."""

import os

from llvmlite import binding as llvm

from tensorlift.backends.cpu import system
from tensorlift.backends.cpu.targets.arm import Neon
from tensorlift.backends.cpu.targets.base import Target
from tensorlift.backends.cpu.targets.x86 import Avx2, Avx512
from tensorlift.errors import TensorliftError

# The best comes first.
TARGETS: dict[str, type[Target]] = {"avx512": Avx512, "avx2": Avx2, "neon": Neon, "generic": Target}


def host_features() -> frozenset[str]:
    """LLVM reports a feature only if the operating system saves its registers too."""
    if llvm.get_process_triple().startswith(("aarch64", "arm64")):
        return Neon.needs | system.arm_features()  # LLVM does not look for these.
    return frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)


def select_target() -> Target:
    """The best target that this CPU can run, or exactly the one that TENSORLIFT_CPU spells, such as `avx2+avxvnni`."""
    features, wanted = host_features(), os.environ.get("TENSORLIFT_CPU")
    if not wanted:
        return next(kind.given(features) for kind in TARGETS.values() if kind.needs <= features)
    name, *extras = wanted.split("+")
    if name not in TARGETS:
        raise TensorliftError(f"TENSORLIFT_CPU is {wanted!r}; it must be one of {', '.join(TARGETS)}")
    kind = TARGETS[name]
    if not kind.may_use.issuperset(extras):
        allowed = " and ".join(sorted(kind.may_use)) or "its name"
        raise TensorliftError(f"TENSORLIFT_CPU is {wanted!r}, but {name} takes only {allowed}")
    if missing := kind.needs.union(extras) - features:
        raise TensorliftError(f"TENSORLIFT_CPU is {wanted!r}, but this CPU lacks {', '.join(sorted(missing))}")
    return kind.given(frozenset(extras))
