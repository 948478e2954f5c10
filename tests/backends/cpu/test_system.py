import os
import sys
from types import SimpleNamespace

import psutil
import pytest

from tensorlift.backends.cpu import cgroups, system

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="imitates Linux's files")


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


def matmul_assembly(target, dtype):
    module = Module(target)
    panels = target.quantised_panels(int(dtype[3:]), 768) if dtype.startswith("int") else target.panels(dtype, 577)
    types = dict(tokens=Int, y=Pointer, weights=Pointer, staged=Pointer)
    module.kernel("matmul", MatmulKernel(panels, 100).emit, types)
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
    ],
    ids=str,
)
def test_a_full_tile_stays_in_registers(target, dtype, instruction, unrolled):
    unit = target.unit(dtype)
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
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_amx_rounds_no_wider_type(dtype):
    assert not re.search("tile(load|cfg)|bf16ps", matmul_assembly(Amx(Amx.needs), dtype))


def test_an_argument_of_the_wrong_type_is_named():
    emit = MatmulKernel(Target().panels("float32", 3), 3).emit
    with pytest.raises(TypeError, match="as `y`, not Int"):
        Module(Target()).kernel("matmul", emit, dict(tokens=Int, y=Int, weights=Pointer, staged=Pointer))


@on_linux
def test_a_team_stays_within_one_numa_node_that_can_hold_it(tmp_path, monkeypatch):
    for cpu in range(12):  # Six cores of two threads: four on the second node, and two on the first.
        (tmp_path / f"node/node{int(cpu >= 4)}/cpu{cpu}").mkdir(parents=True)
        (topology := tmp_path / f"cpu/cpu{cpu}/topology").mkdir(parents=True)
        (topology / "thread_siblings_list").write_text(f"{cpu & ~1}-{cpu | 1}")
    monkeypatch.setattr(system, "_SYSTEM", tmp_path)
    monkeypatch.setattr(cgroups, "core_quotas", lambda: [64])
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(12)))
    assert (system.usable_cores(), system.default_threads()) == (6, 4)
    assert (system.team_cpus(4), system.team_cpus(5)) == (set(range(4, 12)), None)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2})
    assert (system.default_threads(), system.team_cpus(2)) == (2, None)


@pytest.fixture
def join_group(tmp_path, monkeypatch):
    """Puts the process in the group /job/step, of a hierarchy that is mounted from `top` down."""

    def join(version, files, top="/"):
        names, kind = ("cpu,cpuacct,memory", "cgroup") if version == 1 else ("", "cgroup2")
        process = {
            "cgroup": f"3:cpuset:/other\n0::/other\n4:{names}:/job/step\n",
            "mountinfo": f"1 0 8:1 / / rw - ext4  rw\n2 1 0:9 {top} {tmp_path} rw shared:7 - {kind} none rw,{names}\n",
        }
        for name, text in (files | process).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}".strip() + "\n")
        monkeypatch.setattr(cgroups, "_PROCESS", tmp_path)

    return join


def quota(group, microseconds):
    return {f"{group}/cpu.cfs_quota_us": microseconds, f"{group}/cpu.cfs_period_us": 100000}


@on_linux
@pytest.mark.parametrize(
    ("version", "top", "files", "cores"),
    [
        (2, "/", {"cpu.max": "max 100000", "job/cpu.max": "350000 100000", "job/step/cpu.max": "800000 100000"}, 3),
        (1, "/", quota(".", -1) | quota("job", 300000) | quota("job/step", -1), 3),
        (1, "/job/step", quota(".", 200000), 2),
        (1, "/job", quota(".", 800000) | quota("step", 50000), 1),
        (1, "/", quota(".", -1), 64),
    ],
)
def test_the_tightest_quota_of_nested_groups_limits_the_team(join_group, monkeypatch, version, top, files, cores):
    monkeypatch.setattr(system, "_count_cores", lambda _: 64)
    join_group(version, files, top)
    assert system.usable_cores() == cores


V1_USAGE = {"job/memory.usage_in_bytes": 700, "job/memory.stat": "total_active_file 100\ntotal_inactive_file 200"}
V2_USAGE = {"job/memory.current": 700, "job/memory.stat": "file 400\nshmem 100\nactive_file 100\ninactive_file 200"}


@on_linux
@pytest.mark.parametrize(
    ("version", "files", "expected"),
    [
        (2, V2_USAGE | {"job/memory.max": 1000, "job/step/memory.max": 900, "job/step/memory.current": 50}, 600),
        (2, V2_USAGE | {"job/memory.max": "max", "job/memory.high": 500}, 100),
        (2, V2_USAGE | {"job/memory.max": 300}, 0),
        (2, V2_USAGE | {"job/memory.max": "max"}, 5000),
        (1, V1_USAGE | {"job/memory.limit_in_bytes": 1000}, 600),
        (1, V1_USAGE | {"job/memory.limit_in_bytes": 2**63 - 4096}, 5000),
        (1, {"memory.usage_in_bytes": 700, "memory.stat": "hierarchical_memory_limit 800"}, 100),
    ],
)
def test_available_memory_is_what_the_tightest_limit_leaves(join_group, monkeypatch, version, files, expected):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=5000))
    join_group(version, files)
    assert system.available_memory() == expected


@on_linux
def test_a_limit_on_address_space_counts_what_is_mapped(monkeypatch):
    limit = psutil.Process().memory_info().vms + (200 << 20)
    monkeypatch.setattr("resource.getrlimit", lambda _: (limit, -1))
    assert system.available_memory() == pytest.approx(200 << 20, rel=0.2)
