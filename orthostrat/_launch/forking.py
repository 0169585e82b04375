"""Whether ranks can be forked from a process that has imported their modules."""

import os
import time
import warnings
from pathlib import Path

import orthostrat
from orthostrat._launch import processes


def can_fork() -> bool:
    """Whether a fork of this process is as good as a new one."""
    if orthostrat.is_initialized() or _has_opened_gpu():
        return False
    # Pools that can cope with a fork, such as OpenBLAS's, end their threads at the first one.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        os.waitpid(processes.fork(lambda: 0), 0)
    for _ in range(20):  # A thread is listed for a moment after it has been joined.
        if len(os.listdir("/proc/self/task")) == 1:
            return True
        time.sleep(0.001)
    return False


def _has_opened_gpu() -> bool:
    """Even `torch.cuda.is_available()` initialises the driver, which no fork can then use."""
    descriptors = Path("/proc/self/fd").iterdir()
    return any(os.path.realpath(each).startswith("/dev/nvidia") for each in descriptors)
