"""The `ranks` and `gpus` marks.

A marked test goes through pytest's usual three phases here, with its fixtures and body left out.
Its setup has the module's fork server run it on every rank, and each phase then takes its
outcome from the rank that decided the test.
"""

import math
import os
import re
import subprocess
import sys
from collections.abc import Generator
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import pytest

if TYPE_CHECKING:
    from orthostrat._testing.client import ForkServers
    from orthostrat._testing.outcome import Outcome

IN_SERVER = "orthostrat-fork-server"
"""The name of the plugin that takes this one's place in a fork server."""

_COUNT_GPUS = """
import ctypes, sys
try:
    cuda, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
except OSError as error:
    sys.exit(f"there is no CUDA driver ({error})")
if status := cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
    sys.exit(f"the CUDA driver finds none (error {status})")
print(count.value)
"""


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("orthostrat").addoption(
        "--share-gpu",
        action="store_true",
        help="let the ranks of a gpus(n) test share the GPUs that there are",
    )
    parser.addini(
        "ranks_timeout",
        "seconds that a ranks(n) or gpus(n) test may take (default: 300)",
        default="300",
    )


def pytest_configure(config: pytest.Config) -> None:
    for line in (
        "ranks(n, *, may_die=(), timeout=None): run the test on n ranks of a fresh job",
        "gpus(n, *, may_die=(), timeout=None): like ranks, with a GPU for each; else skipped",
    ):
        config.addinivalue_line("markers", line)
    if not config.pluginmanager.has_plugin(IN_SERVER):
        config.pluginmanager.register(_RankTests(config), "orthostrat-ranks")


class _MarkArguments(NamedTuple):
    size: int
    may_die: frozenset[int]
    timeout: float


def _marks(item: pytest.Item) -> list[pytest.Mark]:
    """The item's `ranks` and `gpus` marks, closest first."""
    of_parameters = item.callspec.marks if hasattr(item, "callspec") else []
    return [m for m in (*of_parameters, *item.iter_markers()) if m.name in ("ranks", "gpus")]


def _read_mark(mark: pytest.Mark, default_timeout: float) -> _MarkArguments:
    from orthostrat._launch.supervisor import MAX_RANKS

    def ranks(n: Any, *, may_die: Any = (), timeout: Any = None) -> _MarkArguments:
        if type(n) is not int or not 1 <= n <= MAX_RANKS:
            raise ValueError(f"n must be a whole number from 1 to {MAX_RANKS}, not {n!r}")
        if not isinstance(may_die, list | tuple | set | frozenset | range) or not all(
            rank in range(n) for rank in may_die
        ):
            raise ValueError(f"may_die must list ranks from 0 to {n - 1}, not {may_die!r}")
        if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
            raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")
        return _MarkArguments(n, frozenset(may_die), timeout or default_timeout)

    try:
        return ranks(*mark.args, **mark.kwargs)
    except (TypeError, ValueError) as error:
        problem = re.sub(r"^\S*ranks\(\) ", "", str(error))
    pytest.fail(f"pytest.mark.{mark.name}: {problem}", pytrace=False)


def _default_timeout(config: pytest.Config) -> float:
    text = config.getini("ranks_timeout")
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise pytest.UsageError(f"ranks_timeout must be a positive number of seconds, not {text!r}")
    return seconds


class _RankTests:
    """The hooks of the pytest process that the user started."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._timeout = _default_timeout(config)
        # As they are before any test or fixture has changed them.
        self._environ, self._path = dict(os.environ), list(sys.path)
        self._servers: ForkServers | None = None
        self._outcome: Outcome | None = None

    @cached_property
    def _gpus(self) -> tuple[int, str]:
        """The GPU count, and a reason for skipping. A child counts, as CUDA cannot be unloaded."""
        command = [sys.executable, "-I", "-S", "-c", _COUNT_GPUS]
        probe = subprocess.run(
            command, env=self._environ, capture_output=True, text=True, timeout=120
        )
        if probe.returncode:
            return 0, probe.stderr.strip() or "the CUDA driver crashed"
        count = int(probe.stdout.split()[-1])
        return count, f"found {count}" + ("; --share-gpu would run it" if count else "")

    def _run(self, item: pytest.Item) -> None:
        __tracebackhide__ = True
        from orthostrat._testing.client import ForkServers

        marks = _marks(item)
        size, may_die, timeout = _read_mark(marks[0], self._timeout)
        needs_gpus = any(mark.name == "gpus" for mark in marks)
        share_gpu = needs_gpus and self._config.getoption("share_gpu")
        if needs_gpus and self._gpus[0] < (needed := 1 if share_gpu else size):
            reason = f"needs {needed} GPU{'s' * (needed > 1)}, but {self._gpus[1]}"
            raise pytest.skip.Exception(reason, _use_item_location=True)
        self._servers = self._servers or ForkServers(self._config, self._environ, self._path)
        self._outcome = self._servers.run(item, size, may_die, timeout, share_gpu)

    def _raise_job_error(self) -> None:
        if self._outcome and self._outcome.job_error:
            pytest.fail(self._outcome.job_error, pytrace=False)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        if not _marks(item):
            return (yield)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(item, "setup", lambda: self._run(item))
            patch.setattr(item, "runtest", self._raise_job_error)
            patch.setattr(item, "teardown", lambda: None)
            try:
                return (yield)
            finally:
                self._outcome = None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if self._outcome:
            self._outcome.amend(report)
        return report

    def pytest_unconfigure(self) -> None:
        if self._servers:
            self._servers.close()
