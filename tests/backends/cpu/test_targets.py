import errno
import os
import platform
import re
import sys

import pytest

from tensorlift import TensorliftError
from tensorlift.backends.cpu import ceilings, jit, system, targets
from tensorlift.backends.cpu.builder import Module
from tensorlift.backends.cpu.kernels.matmul import MatmulKernel
from tensorlift.backends.cpu.targets import Amx, Avx2, Avx512, Neon, Target, select_target
from tensorlift.backends.cpu.values import Int, Pointer

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="reads x86 assembly")


@pytest.mark.parametrize(
    ("features", "expected"),
    [
        (Amx.needs, "amx"),
        (Amx.needs - {"amx-int8"}, "avx512+avx512vnni"),
        (Avx512.needs | {"avx512bf16", "sse4a"}, "avx512+avx512bf16"),
        (Avx512.needs | {"avx512bf16"}, "avx512"),
        (Avx512.needs | {"avx512vnni", "avxvnni"}, "avx512+avx512vnni"),
        (Avx512.needs, "avx512"),
        (Avx2.needs | {"avxvnni"}, "avx2+avxvnni"),
        (Neon.needs | {"dotprod", "i8mm"}, "neon+dotprod+i8mm"),
        (Avx512.needs - {"avx512bw"}, "avx2"),
        (Avx2.needs - {"f16c"}, "generic"),
    ],
)
def test_each_feature_is_checked(monkeypatch, features, expected):
    monkeypatch.setattr(targets, "host_features", lambda: features)
    monkeypatch.setattr(system, "request_amx", lambda: 0)
    assert str(select_target()) == expected


def test_a_refused_permission_falls_back_with_a_notice(monkeypatch):
    monkeypatch.setattr(targets, "host_features", lambda: Amx.needs)
    monkeypatch.setattr(system, "request_amx", lambda: errno.EPERM)
    with pytest.warns(UserWarning, match="without AMX.*refused permission.*not permitted"):
        assert str(select_target()) == "avx512+avx512vnni"
    monkeypatch.setenv("TENSORLIFT_CPU", "amx")
    with pytest.raises(TensorliftError, match="refused permission"):
        select_target()


@on_x86
