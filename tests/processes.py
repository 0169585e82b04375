"""Helpers for tests that watch real processes."""

import contextlib
import os
import resource
import time
from pathlib import Path

import orthostrat

DEADLINE = 60


def clean_environ():
    """This process's environment, able to import orthostrat and without what launchers set."""
    prefixes = ("OMP_", "MASTER_", "NCCL_", "ORTHOSTRAT_", "PYTHONUNBUFFERED", "PYTEST_")
    environ = {name: value for name, value in os.environ.items() if not name.startswith(prefixes)}
    return environ | {"PYTHONPATH": str(Path(orthostrat.__file__).parents[1])}


def wait_until(condition):
    deadline = time.monotonic() + DEADLINE
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)


def state(pid):
    """The kernel's letter for a process: Z once it has ended, T while it is stopped."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return "Z"


def all_ended(pids):
    return all(state(pid) in "ZX" for pid in pids)


@contextlib.contextmanager
def limited(kind, amount):
    limits = resource.getrlimit(kind)
    resource.setrlimit(kind, (amount, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, limits)


def little_address_space():
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    return limited(resource.RLIMIT_AS, pages * resource.getpagesize() + (512 << 10))
