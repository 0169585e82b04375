"""The cores, memory and threads that this machine and its cgroups, of either version, allow."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress

_QUOTA_FILES = {"cgroup": ("cpu.cfs_quota_us", "cpu.cfs_period_us"), "cgroup2": ("cpu.max",)}
# The limit, the usage, and the entry of memory.stat for the usage that the kernel would reclaim.
_MEMORY_FILES = {
    "cgroup": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
    "cgroup2": ("memory.max", "memory.current", "inactive_file"),
}


def _read(*path: str) -> str:
    with open(os.path.join(*path), "rb") as file:
        return os.fsdecode(file.read()).rstrip("\n")


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def _cgroups(process: str, controller: str) -> Iterator[tuple[str, str]]:
    """The file system's type and the folder of the process's cgroup, and of all above it."""
    own = {}
    for row in _read(process, "cgroup").split("\n"):
        _, controllers, path = row.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = path
    for row in _read(process, "mountinfo").split("\n"):
        fields = row.split(" ")
        kind, options = fields[-3], fields[-1].split(",")
        if kind in own and (kind == "cgroup2" or controller in options):
            root, mount = map(_unescape, fields[3:5])
            below = os.path.relpath(own[kind], root).split("/")
            # A container mounts only its own cgroup, which it may know by another path.
            for depth in range(1 if below[0] in (".", "..") else len(below) + 1):
                yield kind, os.path.join(mount, *below[:depth])


def limit_cores(cores: int, process: str = "/proc/self") -> int:
    """Lowers `cores` to the whole cores that the tightest quota allows, but not below 1."""
    with suppress(OSError, ValueError, IndexError):
        for kind, folder in _cgroups(process, "cpu"):
            # With no quota, version 1 says -1 and version 2 says "max".
            with suppress(OSError, ValueError):
                texts = (_read(folder, name) for name in _QUOTA_FILES[kind])
                quota, period = map(int, " ".join(texts).split())
                if quota > 0 and period > 0:
                    cores = min(cores, max(1, quota // period))
    return cores


def read_field(path: str, name: str) -> int:
    """The number after `name` in a file such as /proc/meminfo."""
    if not (found := re.search(rf"^{name}:?\s+(\d+)", _read(path), re.M)):
        raise ValueError(f"{path} has no {name}")
    return int(found[1])


def available_memory(process: str = "/proc/self") -> int:
    """The bytes that can still be used before the kernel kills a process."""
    available = read_field("/proc/meminfo", "MemAvailable") << 10
    with suppress(OSError, ValueError, IndexError):
        for kind, folder in _cgroups(process, "memory"):
            limit, usage, cached = _MEMORY_FILES[kind]
            with suppress(OSError, ValueError):
                left = int(_read(folder, limit)) - int(_read(folder, usage))
                left += read_field(os.path.join(folder, "memory.stat"), cached)
                available = min(available, max(0, left))
    return available


def available_threads(process: str = "/proc/self") -> int | None:
    """How many more processes and threads the cgroups allow, if any of them has a limit."""
    left = []
    with suppress(OSError, ValueError, IndexError):
        for _, folder in _cgroups(process, "pids"):
            with suppress(OSError, ValueError):
                left.append(int(_read(folder, "pids.max")) - int(_read(folder, "pids.current")))
    return min(left, default=None)
