import ctypes
import os
import platform
import sys
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from tensorlift.backends.cpu import cgroups, jit, macos, system
from tensorlift.backends.cpu.standalone import Standalone
from tensorlift.backends.cpu.targets import Target

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="imitates Linux's files")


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


def imitate_a_mac(monkeypatch, values):
    def sysctlbyname(name, value, size, *_):
        if (found := values.get(name.decode())) is None:
            return -1
        value.raw = raw = found.encode() + b"\0" if isinstance(found, str) else bytes(ctypes.c_int32(found))
        size._obj.value = len(raw)
        return 0

    monkeypatch.setattr(system, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(macos.ctypes, "CDLL", lambda _: SimpleNamespace(sysctlbyname=sysctlbyname))


@pytest.mark.parametrize(
    ("levels", "cores"),
    [({"Performance": 8, "Efficiency": 10}, 8), ({"Super": 6, "Performance": 12}, 18), ({}, 18)],
)
def test_a_macs_efficiency_cores_are_not_counted(monkeypatch, levels, cores):
    values = {"hw.physicalcpu": 18, "hw.nperflevels": len(levels) or None}
    for number, (name, count) in enumerate(levels.items()):
        values |= {f"hw.perflevel{number}.name": name, f"hw.perflevel{number}.physicalcpu": count}
    imitate_a_mac(monkeypatch, values)
    assert system.usable_cores() == cores


@pytest.mark.parametrize(("i8mm", "extra"), [(1, {"i8mm"}), (0, set()), (None, set())])
def test_a_macs_instructions_are_found(monkeypatch, i8mm, extra):
    values = {"DotProd": 1, "LSE": 1, "I8MM": i8mm}
    imitate_a_mac(monkeypatch, {f"hw.optional.arm.FEAT_{name}": value for name, value in values.items()})
    assert system.arm_features() == {"dotprod", "lse"} | extra


@on_linux
def test_linuxs_arm_instructions_are_found(monkeypatch):
    graviton_2 = {16: 0x10119FFF, 26: 0}
    monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(getauxval=lambda entry: graviton_2[entry.value]))
    assert system.arm_features() == {"dotprod", "lse"}


def test_this_machine_has_cores_and_memory():
    assert 1 <= system.default_threads() <= system.usable_cores() <= psutil.cpu_count(logical=False)
    assert 0 < system.available_memory() <= system.memory_bytes()


def test_a_temporary_folders_files_stay_mapped_and_then_are_gone():
    with system.temporary_folder() as folder:
        (folder / "wéights 重").write_bytes(b"abc")
        mapped = system.map_file(folder / "wéights 重")
    assert mapped.tobytes() == b"abc"
    del mapped
    assert not list(folder.glob("*"))
    with pytest.raises(FileNotFoundError, match="missing"):
        system.map_file(folder / "missing")


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="Windows is x86-64 only")
@pytest.mark.parametrize("as_on_windows", [False, True])
def test_code_finds_its_constants_the_c_library_and_a_large_stack(monkeypatch, as_on_windows):
    if as_on_windows:
        monkeypatch.setattr(jit, "_HAS_JIT_LINK", False)

    def emit(k, y, count):
        stack = k.stack("int32", 1 << 14)  # More than a page, which Windows wants probed.
        for n in k.range(count):  # LLVM makes this a call of memset.
            stack[n] = 0
        for n in k.share(count):
            y.cast("int32")[n] = stack.opaque()[n] + k.table([3, 1, 4])[n % 3]

    y = np.zeros(9000, np.int32)
    Standalone(Target(), 2, emit)(y=y, count=len(y))
    assert y.tolist() == [3, 1, 4] * 3000
