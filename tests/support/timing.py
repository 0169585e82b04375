"""Acting on a thread or process while it is blocked, however busy the machine is.

A plain sleep proves nothing there: the other side may have waited for a core all that time.
"""

import contextlib
import os
import signal
import threading
import time
from pathlib import Path

import pytest

from support.processes import DEADLINE

TICK = 0.01


def _ticks(thread_id):
    """Yields once for each tick in which the thread slept or ran, instead of waiting for a core."""
    stat, used = Path(f"/proc/{thread_id}/task/{thread_id}/stat"), None
    deadline = time.monotonic() + DEADLINE
    while True:
        assert time.monotonic() < deadline, f"thread {thread_id} is still waited for"
        time.sleep(TICK)
        fields = stat.read_text().rpartition(")")[2].split()
        before, used = used, fields[11:13]
        if fields[0] != "R" or used != before:
            yield


def let_run(thread_id, seconds):
    """Returns when a thread, or a process's main thread, has slept or run for that long."""
    for _ in zip(range(round(seconds / TICK)), _ticks(thread_id), strict=False):
        pass


def once_blocked(action, seconds=0.2):
    """Runs `action` on a new thread, when the caller has had `seconds` to enter its next call."""
    caller = threading.get_native_id()
    thread = threading.Thread(target=lambda: (let_run(caller, seconds), action()))
    thread.start()
    return thread


@contextlib.contextmanager
def interrupted():
    """Presses Ctrl-C during the block, which must then end within a second of its own time."""
    caller, has_ended, delays = threading.get_native_id(), threading.Event(), []

    def press():
        for count, _ in enumerate(_ticks(caller), -round(0.3 / TICK)):
            if has_ended.is_set():
                return
            if count == 0:
                os.kill(os.getpid(), signal.SIGINT)
            delays.append(count * TICK)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    thread = threading.Thread(target=press)
    thread.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            yield
    finally:
        has_ended.set()
        thread.join()
        signal.signal(signal.SIGINT, previous)
    assert 0 <= delays[-1] < 1
