import os
import sys
from types import SimpleNamespace

import psutil
import pytest

from tensorlift.backends.cpu import cgroups, system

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
