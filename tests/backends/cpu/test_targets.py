import errno
import platform
import re
import sys

import pytest

from tensorlift import TensorliftError
from tensorlift.backends.cpu import ceilings, jit, system, targets
from tensorlift.backends.cpu.builder import Module
from tensorlift.backends.cpu.dispatch import add_team_functions
from tensorlift.backends.cpu.kernels.matmul import MatmulKernel
from tensorlift.backends.cpu.targets import Amx, Avx2, Avx512, Neon, Target, select_target
from tensorlift.backends.cpu.values import Int, Pointer
from tensorlift.weights.coded_panels import CodedPanels
from tests.formats import FORMATS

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
        (Neon.needs | {"dotprod", "i8mm", "lse"}, "neon+dotprod+i8mm+lse"),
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
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux is asked")
def test_the_permission_is_given_only_where_the_cpu_has_tiles():
    assert "amx-tile" in targets.host_features() or system.request_amx() in (errno.EINVAL, errno.EOPNOTSUPP)


def test_limits_come_from_every_unit_of_the_cpu_whichever_is_selected(monkeypatch):
    monkeypatch.setattr(targets, "host_features", lambda: Amx.needs)
    monkeypatch.setattr(system, "request_amx", lambda: 0)
    monkeypatch.setenv("TENSORLIFT_CPU", "avx2")
    rates = {"amx": 4600, "avx512+avx512vnni": 349, "avx512+avx512bf16+avx512vnni": 175}
    monkeypatch.setattr(ceilings, "unit_rate", lambda target, **_: lambda: rates[str(target)])
    assert ceilings.arithmetic(2, "bfloat16")() == 4600
    monkeypatch.setattr(system, "request_amx", lambda: errno.EPERM)
    assert ceilings.arithmetic(2, "bfloat16")() == 349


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


def matmul_assembly(target, dtype, outputs=100):
    module = Module(target)
    if dtype in ("q4_k", "mxfp4"):
        panels = CodedPanels.smallest(FORMATS[dtype], target.panels("float32", 1).width, 768)
    else:
        panels = target.quantised_panels(int(dtype[3:]), 768) if dtype.startswith("int") else target.panels(dtype, 577)
    types = dict(tokens=Int, y=Pointer, weights=Pointer, staged=Pointer, operands={})
    module.kernel("matmul", MatmulKernel(panels, outputs).emit, types)
    return jit.assembly(str(module.ir), target)


@on_x86
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "int8", "int4"])
def test_code_holds_no_instruction_beyond_its_target(dtype):
    assert not re.search(r"\tv[a-z]+|ymm|call\w*\t__", matmul_assembly(Target(), dtype))
    assert not re.search(r"zmm|%k\d|vpdp|mm(1[6-9]|[23]\d)", matmul_assembly(Avx2.given(Avx512.needs), dtype))
    assert not re.search("bf16|vpdp", matmul_assembly(Avx512.given(Avx512.needs), dtype))


@on_x86
@pytest.mark.parametrize(
    ("target", "dtype", "instruction", "unrolled"),
    [
        (Avx2(Avx2.needs), "bfloat16", "vfmadd", 2),
        (Avx2(Avx2.needs), "int8", "vpmaddubsw", 4),
        (Avx2(Avx2.needs), "int4", "vpmaddubsw", 4),
        (Avx512(Avx512.needs | {"avx512bf16"}), "bfloat16", "vdpbf16ps", 1),
        (Avx512(Avx512.needs | {"avx512vnni"}), "int8", "vpdpbusd", 4),
        (Avx2(Avx2.needs), "q4_k", "vpmaddubsw", 8),
        (Avx512(Avx512.needs | {"avx512vnni"}), "mxfp4", "vpdpbusd", 8),
        (Avx512(Avx512.needs | {"avx512vnni"}), "q4_k", "vpdpbusd", 8),
    ],
    ids=str,
)
def test_a_full_tile_stays_in_registers(target, dtype, instruction, unrolled):
    unit = target.block_unit("int4") if dtype in ("q4_k", "mxfp4") else target.unit(dtype)
    blocks = re.split(r"\n\.LBB|\tj", matmul_assembly(target, dtype))
    full = [x for x in blocks if x.count(instruction) == unrolled * unit.height * unit.width // target.lanes]
    assert any(not re.search(r"mm.*%rsp|%rsp.*mm", loop) for loop in full)


@on_x86
@pytest.mark.parametrize(("dtype", "product"), [("bfloat16", "tdpbf16ps"), ("int8", "tdpbsud"), ("int4", "tdpbsud")])
def test_amx_loads_one_tile_for_each_product_and_brings_its_own_configuration(dtype, product):
    assembly = matmul_assembly(Amx(Amx.needs), dtype)
    full = [block for block in re.split(r"\n\.LBB|\tj", assembly) if block.count(product) == 4]
    assert full and all(block.count("tileloadd") == 4 for block in full)
    assert assembly.count("ldtilecfg") == assembly.count("tilerelease") == 1


@on_x86
@pytest.mark.parametrize(("outputs", "is_uncached"), [(4096, True), (4100, False), (1024, False)])
def test_only_a_large_output_in_whole_lines_is_stored_past_the_caches_and_then_fenced(outputs, is_uncached):
    assembly = matmul_assembly(Avx512(Avx512.needs | {"avx512bf16"}), "float32", outputs)
    assert ("vmovnt" in assembly) == bool(re.search(r"mfence|lock\s+or", assembly)) == is_uncached


@on_x86
@pytest.mark.parametrize("target", [Avx512(Avx512.needs), Amx(Amx.needs)], ids=str)
def test_intels_targets_store_nothing_past_the_caches(target):
    assert "vmovnt" not in matmul_assembly(target, "float32", 4096)


@on_x86
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_amx_rounds_no_wider_type(dtype):
    assert not re.search("tile(load|cfg)|bf16ps", matmul_assembly(Amx(Amx.needs), dtype))


@pytest.mark.parametrize("triple", ["aarch64-unknown-linux-gnu", "arm64-apple-darwin"])
@pytest.mark.parametrize("has_lse", [False, True])
def test_the_team_uses_arms_atomic_instructions_only_where_the_cpu_has_them(monkeypatch, triple, has_lse):
    monkeypatch.setattr(Target, "triple", triple)
    module = Module(Neon.given(frozenset({"lse"} if has_lse else ())))
    add_team_functions(module)
    assembly = jit.assembly(str(module.ir), module.target)
    assert bool(re.search(r"\tcas", assembly)) == bool(re.search(r"\tldadd", assembly)) == has_lse
    assert bool(re.search(r"\tlda?xr", assembly)) != has_lse


def test_an_argument_of_the_wrong_type_is_named():
    emit = MatmulKernel(Target().panels("float32", 3), 3).emit
    with pytest.raises(TypeError, match="as `y`, not Int"):
        Module(Target()).kernel("matmul", emit, dict(tokens=Int, y=Int, weights=Pointer, staged=Pointer, operands={}))
