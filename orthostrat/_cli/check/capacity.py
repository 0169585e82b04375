"""How many ranks this machine can hold."""

import os
import resource
from contextlib import suppress
from typing import NamedTuple

from orthostrat._launch import limits
from orthostrat._launch.supervisor import MAX_RANKS
from orthostrat._text import format_bytes

# Of a rank whose script has done next to nothing: what it copies of its parent, or imports itself.
_RANK_BYTES = {
    ("fork", False): 5 << 20,
    ("fork", True): 25 << 20,
    ("exec", False): 20 << 20,
    ("exec", True): 150 << 20,
}
# The kernel's memory for a socket to a peer, and for mapping that peer's record.
_PEER_BYTES = 10 << 10
_THREADS_PER_RANK = 4
_SPARE_FILES = 64
_MOST_RESERVE_BYTES = 512 << 20


class _Limit(NamedTuple):
    ranks: int
    reason: str


def memory_reserve(available: int) -> int:
    """The check ends its ranks once less than this is left, before the kernel picks a victim."""
    return min(available // 10, _MOST_RESERVE_BYTES)


def _memory_limit(rank_bytes: int) -> _Limit:
    available = limits.available_memory()
    usable = available - memory_reserve(available)
    sizes = range(MAX_RANKS + 1)
    ranks = max(size for size in sizes if size * (rank_bytes + size * _PEER_BYTES) <= usable)
    return _Limit(ranks, f"{format_bytes(available)} of memory is available")


def _other_limits() -> list[_Limit]:
    found = [_Limit(MAX_RANKS, f"one host runs at most {MAX_RANKS:,} ranks of a job")]
    # The supervisor has two pipes for each rank, and a socket for each that has ended.
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    found.append(_Limit((files - _SPARE_FILES) // 3, f"`ulimit -Hn` allows {files:,} open files"))
    threads = resource.getrlimit(resource.RLIMIT_NPROC)[0]
    if threads != resource.RLIM_INFINITY and os.geteuid() != 0:
        reason = f"`ulimit -u` allows {threads:,} processes and threads"
        found.append(_Limit((threads - _count_own_threads()) // _THREADS_PER_RANK, reason))
    if (left := limits.available_threads()) is not None:
        reason = f"the cgroup allows {left:,} more processes and threads"
        found.append(_Limit(left // _THREADS_PER_RANK, reason))
    return found


def _count_own_threads() -> int:
    count = 0
    for name in filter(str.isdecimal, os.listdir("/proc")):
        with suppress(OSError):
            if os.stat(f"/proc/{name}").st_uid == os.getuid():
                count += len(os.listdir(f"/proc/{name}/task"))
    return count


def refusal(size: int, *, forks: bool, uses_torch: bool) -> str | None:
    """Says why so many ranks cannot even start, and how many could."""
    rank_bytes = _RANK_BYTES["fork" if forks else "exec", uses_torch]
    ranks, reason = min(*_other_limits(), _memory_limit(rank_bytes))
    if size <= ranks:
        return None
    return (
        f"{size:,} ranks do not fit on this machine: {reason}. At most {max(ranks, 0):,} would fit."
    )


def count_oom_kills() -> int:
    with suppress(OSError, ValueError):
        return limits.read_field("/proc/vmstat", "oom_kill")
    return 0


def private_bytes(pid: int) -> int:
    with suppress(OSError, ValueError):
        return limits.read_field(f"/proc/{pid}/smaps_rollup", "Private_Dirty") << 10
    return 0
