"""Tells a job that is computing from one in which nothing runs, by the CPU time of its threads."""

import math
import os
import time
from collections.abc import Container
from contextlib import suppress

_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
# Threads that only poll, such as tqdm's and a data loader's, use less than this.
_IDLE_SHARE_OF_A_CORE, _IDLE_TICKS = 0.02, 2
_SHORTEST_INTERVAL, _SAMPLING_SHARE = 0.25, 0.05


def _read_stat(path: str) -> tuple[bytes, list[bytes]]:
    """A thread's name, and the fields after it. There are none if the thread has gone."""
    with suppress(OSError), open(f"{path}/stat", "rb") as file:
        name, _, rest = file.read().partition(b"(")[2].rpartition(b")")
        return name, rest.split()
    return b"", []


def is_suspended(pid: int) -> bool:
    return _read_stat(f"/proc/{pid}")[1][:1] == [b"T"]


def _sample(waiting: Container[int]) -> dict[int, int]:
    """The ticks of each thread of the ranks and their children, but for our own threads."""
    ticks = {}
    session = str(os.getsid(0)).encode()
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        if int(pid) == os.getpid() or _read_stat(f"/proc/{pid}")[1][3:4] != [session]:
            continue
        with suppress(OSError):
            for thread in map(int, os.listdir(f"/proc/{pid}/task")):
                if thread not in waiting:
                    name, fields = _read_stat(f"/proc/{pid}/task/{thread}")
                    if not name.startswith(b"ost-"):
                        ticks[thread] = sum(map(int, fields[11:15]))
    return ticks


class Activity:
    """Watches the processes of this session, from a time at which the job was known to move."""

    def __init__(self) -> None:
        self.was_busy = False
        self.idle_seconds = 0.0
        self._ticks: dict[int, int] | None = None
        self._since = math.inf
        self._sample_at = time.monotonic() + _SHORTEST_INTERVAL

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._sample_at

    def update(self, waiting: Container[int]) -> None:
        """`waiting` has the threads that wait in a call, whose polling is no work."""
        began, cost = time.monotonic(), time.process_time()
        ticks, earlier = _sample(waiting), self._ticks
        cost = time.process_time() - cost
        self._sample_at = began + max(_SHORTEST_INTERVAL, cost / _SAMPLING_SHARE)
        if earlier is not None:
            used = sum(max(0, count - earlier.get(thread, 0)) for thread, count in ticks.items())
            self.idle_seconds = began - self._since
            if used <= _IDLE_TICKS + _IDLE_SHARE_OF_A_CORE * _TICKS_PER_SECOND * self.idle_seconds:
                return
            self.was_busy = True
        self._ticks, self._since, self.idle_seconds = ticks, began, 0.0
