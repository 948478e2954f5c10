"""What macOS says about the CPU."""

import ctypes
import sys

_ARM_FEATURES = {"dotprod": "FEAT_DotProd", "i8mm": "FEAT_I8MM", "lse": "FEAT_LSE"}


def fast_cores() -> int:
    """All but the efficiency cores. Those go by name, since some chips have two levels of fast cores instead."""
    levels = (f"hw.perflevel{number}" for number in range(_number("hw.nperflevels")))
    slow = (level for level in levels if _sysctl(f"{level}.name").startswith(b"Efficiency"))
    return _number("hw.physicalcpu") - sum(_number(f"{level}.physicalcpu") for level in slow)


def arm_features() -> frozenset[str]:
    return frozenset(name for name, key in _ARM_FEATURES.items() if _number(f"hw.optional.arm.{key}"))


def _number(name: str) -> int:
    return int.from_bytes(_sysctl(name), sys.byteorder)


def _sysctl(name: str) -> bytes:
    """Empty if the system does not know the name."""
    value = ctypes.create_string_buffer(64)
    size = ctypes.c_size_t(len(value))
    failed = ctypes.CDLL(None).sysctlbyname(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return b"" if failed else value.raw[: size.value]
