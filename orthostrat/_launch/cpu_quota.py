"""The CPU quota that cgroups, of either version, put on this process."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress

_QUOTA_FILES = {"cgroup": ("cpu.cfs_quota_us", "cpu.cfs_period_us"), "cgroup2": ("cpu.max",)}


def _read(*path: str) -> str:
    with open(os.path.join(*path), "rb") as file:
        return os.fsdecode(file.read()).rstrip("\n")


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def _cgroups(process: str) -> Iterator[tuple[str, str]]:
    """The file system's type and the folder of the process's cgroup, and of all above it."""
    own = {}
    for row in _read(process, "cgroup").split("\n"):
        _, controllers, path = row.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = path
    for row in _read(process, "mountinfo").split("\n"):
        fields = row.split(" ")
        kind, options = fields[-3], fields[-1].split(",")
        if kind in own and (kind == "cgroup2" or "cpu" in options):
            root, mount = map(_unescape, fields[3:5])
            below = os.path.relpath(own[kind], root).split("/")
            # A container mounts only its own cgroup, which it may know by another path.
            for depth in range(1 if below[0] in (".", "..") else len(below) + 1):
                yield kind, os.path.join(mount, *below[:depth])


def limit_cores(cores: int, process: str = "/proc/self") -> int:
    """Lowers `cores` to the whole cores that the tightest quota allows, but not below 1."""
    with suppress(OSError, ValueError, IndexError):
        for kind, folder in _cgroups(process):
            # With no quota, version 1 says -1 and version 2 says "max".
            with suppress(OSError, ValueError):
                texts = (_read(folder, name) for name in _QUOTA_FILES[kind])
                quota, period = map(int, " ".join(texts).split())
                if quota > 0 and period > 0:
                    cores = min(cores, max(1, quota // period))
    return cores
