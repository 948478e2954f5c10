import platform
import re

import pytest

from tensorlift import TensorliftError
from tensorlift.backends.cpu import jit, system, targets
from tensorlift.backends.cpu.builder import Module
from tensorlift.backends.cpu.kernels.matmul import MatmulKernel
from tensorlift.backends.cpu.kernels.runs import Runs
from tensorlift.backends.cpu.targets import Avx2, Avx512, Neon, Target, select_target
from tensorlift.weights.packing import Panels
from tensorlift.weights.quantised import QuantisedPanels

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="reads x86 assembly")


@pytest.mark.parametrize(
    ("features", "expected"),
    [
        (Avx512.needs | {"avx512bf16"}, "avx512+avx512bf16"),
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
    assert str(select_target()) == expected


@pytest.mark.parametrize(("name", "expected"), [("avx2", "avx2"), ("avx2+avxvnni", "avx2+avxvnni")])
def test_a_named_target_has_only_the_features_that_are_named(monkeypatch, name, expected):
    monkeypatch.setattr(targets, "host_features", lambda: Avx512.needs | Avx512.may_use | Avx2.may_use)
    monkeypatch.setenv("TENSORLIFT_CPU", name)
    assert str(select_target()) == expected


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("avx512", "lacks avx512bw"),
        ("avx2+avxvnni", "lacks avxvnni"),
        ("avx2+sse", "takes only avxvnni"),
        ("mmx", "must be one of"),
    ],
)
def test_a_target_that_cannot_run_is_an_error(monkeypatch, name, message):
    monkeypatch.setattr(targets, "host_features", lambda: Avx2.needs)
    monkeypatch.setenv("TENSORLIFT_CPU", name)
    with pytest.raises(TensorliftError, match=message):
        select_target()


def matmul_assembly(target, dtype):
    module, sizes = Module(target), (target.panel_width, 577)
    panels = QuantisedPanels(int(dtype[3:]), *sizes) if dtype.startswith("int") else Panels(dtype, *sizes)
    module.kernel("matmul", MatmulKernel(panels, 100, Runs(577, (0,))).emit, [False, True, True, True])
    return jit.assembly(str(module.ir), target)


@on_x86
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "int8", "int4"])
def test_code_holds_no_instruction_beyond_its_target(dtype):
    assert not re.search(r"\tv[a-z]+|ymm|call\w*\t__", matmul_assembly(Target(), dtype))
    assert not re.search(r"zmm|%k\d|vpdp|mm(1[6-9]|[23]\d)", matmul_assembly(Avx2.given(Avx512.needs), dtype))
    assert not re.search("bf16|vpdp", matmul_assembly(Avx512.given(Avx512.needs), dtype))


@on_x86
@pytest.mark.parametrize(
    ("target", "instruction"), [(Avx2(Avx2.needs), "vfmadd"), (Avx512(Avx512.needs | {"avx512bf16"}), "vdpbf16ps")]
)
def test_a_full_tile_stays_in_registers(target, instruction):
    blocks = re.split(r"\n\.LBB", matmul_assembly(target, "bfloat16"))
    loops = [block.partition("\tj")[0] for block in blocks]
    full = [loop for loop in loops if loop.count(instruction) == target.tile_rows * target.tile_vectors]
    assert any("%rsp" not in loop for loop in full)


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "max 100000", "job/cpu.max": "350000 100000", "job/step/cpu.max": "800000 100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
    ],
)
def test_a_containers_quota_limits_the_team(tmp_path, files, cores):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert min(64, *system._quotas(tmp_path, "0::/job/step\n")) == cores
