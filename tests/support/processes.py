"""Helpers for tests that watch real processes."""

import contextlib
import functools
import os
import resource
import shlex
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import orthostrat
from support.paths import TESTS

DEADLINE = 60


def clean_environ():
    """This process's environment, less what launchers set. It finds orthostrat and `support`."""
    prefixes = ("OMP_", "MASTER_", "NCCL_", "ORTHOSTRAT_", "PYTHONUNBUFFERED", "PYTEST_")
    environ = {name: value for name, value in os.environ.items() if not name.startswith(prefixes)}
    return environ | {"PYTHONPATH": f"{Path(orthostrat.__file__).parents[1]}{os.pathsep}{TESTS}"}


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


def _unshared(boot, *flags):
    prefix = ("unshare", *flags, "sh", "-c", f'{boot} && exec "$@"', "sh")
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        subprocess.run([*prefix, "true"], capture_output=True, check=True, timeout=DEADLINE)
        return prefix
    return ()


def private_disk(folder, size, *flags):
    """A prefix that gives a command an empty disk at `folder`, or none if that is not permitted."""
    mount = shlex.join(["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", str(folder)])
    return _unshared(mount, "--map-root-user", "--mount", *flags)


@functools.cache
def loopback_only():
    """A prefix that gives a command a network of its own, or none where that is not permitted.

    Launchers listen on every interface, whichever one they are told to talk over.
    """
    return _unshared("hostname localhost && ip link set lo up", "--net", "--uts")


def _marked(mark):
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if mark.encode() in (path / "environ").read_bytes():
                yield int(path.name)


@contextlib.contextmanager
def started(command, env, cwd=None):
    """Start a command, and yield `finish(timeout)`, which waits and returns a CompletedProcess.

    Leaving kills the command and all that it started. Launchers give ranks sessions of their own
    and may orphan them, so those are known by a random mark in their environment.
    """
    command, mark = list(map(str, command)), f"TEST_JOB_{uuid.uuid4().hex}"
    with tempfile.TemporaryFile("a+b") as out, tempfile.TemporaryFile("a+b") as err:
        process = subprocess.Popen(
            command,
            env=env | {mark: "1"},
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=err,
        )

        def outputs():
            raw = (os.pread(f.fileno(), os.fstat(f.fileno()).st_size, 0) for f in (out, err))
            return [data.decode(errors="replace") for data in raw]

        def finish(timeout=DEADLINE):
            with contextlib.suppress(subprocess.TimeoutExpired):
                return subprocess.CompletedProcess(command, process.wait(timeout), *outputs())
            raise TimeoutError("\n".join([f"{command} passed its deadline", *outputs()]))

        try:
            yield finish
        finally:
            process.kill()
            process.wait()
            while pids := list(_marked(mark)):
                for pid in pids:
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)


def run_together(commands, env, cwd=None, timeout=DEADLINE):
    """Run commands side by side under one deadline, and return their CompletedProcesses."""
    deadline = time.monotonic() + timeout
    with contextlib.ExitStack() as stack:
        jobs = [stack.enter_context(started(command, env, cwd)) for command in commands]
        results, are_late = [], False
        for finish in jobs:
            try:
                results.append(finish(max(deadline - time.monotonic(), 0)))
            except TimeoutError as error:
                results.append(error)
                are_late = True
        if are_late:  # The cause is often in the output of one that has ended.
            raise TimeoutError("\n".join(map(str, results)))
        return results


def python_output(script, *options, **variables):
    """What a script prints in a new Python, or its traceback if it fails."""
    done = subprocess.run(
        [sys.executable, *options, "-c", f"import orthostrat\n{script}"],
        env=clean_environ() | variables,
        capture_output=True,
        text=True,
        timeout=DEADLINE,
    )
    return done.stdout.strip() if done.returncode == 0 else done.stderr
