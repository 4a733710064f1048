"""This module counts the cores that this process may use, which sizes its pools of workers.

The standard library does not know of a container's quota, so this module reads the cgroups.
"""

import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

_THIS_PROCESS = Path("/proc/self")


def usable_cores() -> int:
    """Count the cores that this process may run on, or fewer if a container's quota says so."""
    if sys.platform == "linux":
        quotas = filter(None, map(_quota_of, _cgroup_folders()))
        return min([len(os.sched_getaffinity(0)), *quotas])
    return os.cpu_count() or 1


def _cgroup_folders() -> Iterator[Path]:
    """Yield the folders of this process's cgroup and its ancestors, whose quotas also apply."""
    own = {}
    for line in _read(_THIS_PROCESS / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = Path(path)
    for line in _read(_THIS_PROCESS / "mountinfo").split("\n"):
        mount, _, file_system = line.partition(" - ")
        if group := own.get(file_system.partition(" ")[0]):
            # A container may have only its own part of the hierarchy mounted.
            root, mount_point = mount.split(" ")[3:5]
            below = group.relative_to(root) if group.is_relative_to(root) else Path()
            yield from (mount_point / folder for folder in (below, *below.parents))


def _quota_of(folder: Path) -> int | None:
    """Return the cgroup's quota in cores, rounded up, or None if it has none."""
    version_1 = (folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us")
    match _read(folder / "cpu.max").split() or [_read(file).strip() for file in version_1]:
        case [quota, period] if quota.isdecimal() and period.isdecimal():
            return math.ceil(int(quota) / int(period))
    return None


def _read(path: Path) -> str:
    """Return a file's text, or an empty string if this system lacks or hides the file."""
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
