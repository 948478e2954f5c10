"""The limits that Linux's control groups, of either version, put on this process. Other systems have none."""

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_PROCESS = Path("/proc/self")


def core_quotas() -> Iterator[int]:
    """The whole cores that each limited group allows."""
    for group in _groups("cpu"):
        match _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us"):
            case [quota, period] if quota.isdigit():
                yield int(quota) // int(period)


def memory_headroom() -> Iterator[int]:
    """The bytes that are left below each limit. The file cache makes way, so it does not count as used."""
    for group in _groups("memory"):
        words = _words(group / "memory.stat")
        stat = dict(zip(words[::2], words[1::2], strict=True))
        if usage := _words(group / "memory.current"):
            # Past `high`, the group is throttled almost to a halt.
            limits = _words(group / "memory.max") + _words(group / "memory.high")
            file_cache = ("active_file", "inactive_file")
        elif usage := _words(group / "memory.usage_in_bytes"):
            # The second covers the parents that a container cannot see.
            limits = [*_words(group / "memory.limit_in_bytes"), stat.get("hierarchical_memory_limit", "")]
            file_cache = ("total_active_file", "total_inactive_file")
        else:
            continue
        used = int(usage[0]) - sum(int(stat.get(name, 0)) for name in file_cache)
        yield from (int(limit) - used for limit in limits if limit.isdigit())


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's group and of its parents, since the limits of all of them apply."""
    memberships = (line.split(":", 2) for line in read(_PROCESS / "cgroup").splitlines())
    # Version 2 has one hierarchy, which names no controller.
    own = {name: PurePosixPath(path) for _, names, path in memberships for name in names.split(",")}
    version_1 = controller in own
    group = own.get(controller if version_1 else "", PurePosixPath("/"))
    for mount in read(_PROCESS / "mountinfo").splitlines():
        _, _, _, top, folder, *_, kind, _, options = mount.split(" ")
        if (kind == "cgroup" and controller in options.split(",")) if version_1 else kind == "cgroup2":
            # A container mounts only its own part of the hierarchy.
            below = group.relative_to(top) if group.is_relative_to(top) else PurePosixPath()
            yield from (Path(folder, part) for part in (below, *below.parents))


def _words(path: Path) -> list[str]:
    return read(path).split()


def read(path: Path) -> str:
    """A file of the kernel's, or nothing where it has none."""
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
