"""Linux process helpers, which make sure that no process outlives its supervisor."""

import ctypes
import os
import resource
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from orthostrat._launch.limits import limit_cores

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36

libc = ctypes.CDLL(None)


def signal_when_orphaned(number: int, parent: int) -> None:
    """Have this process sent a signal when `parent` dies, or now if it has."""
    libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(number))
    if os.getppid() != parent:
        os.kill(os.getpid(), number)


def fork(main: Callable[[], int]) -> int:
    """Run `main` in a child that dies with this process, and return the child's id."""
    parent = os.getpid()
    if child := os.fork():
        return child
    code = 1
    try:
        signal_when_orphaned(signal.SIGKILL, parent)
        code = main()
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(code)


def _children() -> set[int]:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return set()
    found = set()
    for name in filter(str.isdecimal, os.listdir("/proc")):
        with suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as stat:
            if int(stat.read().rpartition(b")")[2].split()[1]) == os.getpid():
                found.add(int(name))
    return found


@contextmanager
def adopting_orphans() -> Iterator[None]:
    """On leaving, kill every descendant that was started inside, even one that daemonised."""
    libc.prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
    spared = _children()
    try:
        yield
    finally:
        # Each round's deaths make the next generation our children.
        while children := _children() - spared:
            for child in children:
                try:
                    os.kill(child, signal.SIGKILL)
                except PermissionError:  # It became another user's.
                    spared.add(child)
            for child in children - spared:
                os.waitpid(child, 0)


@contextmanager
def room_for_files(count: int) -> Iterator[Callable[[], None]]:
    """Let this process open `count` more files. Yields what restores the limit in a child."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = count + len(os.listdir("/proc/self/fd"))
    if needed > hard:
        raise OSError(
            f"the launcher needs {needed} open files, but the hard limit is {hard}; start fewer "
            "ranks, or have the limit that `ulimit -Hn` shows raised"
        )

    def restore() -> None:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))

    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    try:
        yield restore
    finally:
        restore()


def usable_cores() -> int:
    """How many cores this process may keep busy, given its affinity and container."""
    return limit_cores(len(os.sched_getaffinity(0)))


def signal_name(number: int) -> str:
    """Such as SIGKILL."""
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def describe_exit(code: int) -> str:
    """What became of a process, from its exit code or negated signal."""
    return f"exited with code {code}" if code >= 0 else f"was killed by {signal_name(-code)}"


def shell_code(code: int) -> int:
    """An exit code or negated signal, as a shell reports it."""
    return code if code >= 0 else 128 - code
