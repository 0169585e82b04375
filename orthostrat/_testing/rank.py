"""Runs one test as one rank, and records what happened."""

import enum
import faulthandler
import os
import pickle
import signal
import struct
import sys
import warnings
from collections.abc import Generator, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import pytest

import orthostrat
from orthostrat._launch import processes
from orthostrat._testing.messages import Exited, Finished, Phase, Request, Warned

# Real-time signals, so that tests keep the usual ones for themselves.
STOP = signal.SIGRTMIN + 5
DUMP_STACKS = signal.SIGRTMIN + 6


class Notice(enum.IntEnum):
    """What a rank tells its supervisor at once."""

    DID_NOT_PASS = 0
    LOST_PEER = 1
    FINISHED = 2

    def pack(self, rank: int) -> bytes:
        """Short enough to cross a shared pipe in one piece."""
        return struct.pack("HH", rank, self)

    @staticmethod
    def unpack(data: bytes) -> Iterator[tuple[int, int]]:
        """Each rank and notice in what was read."""
        return struct.iter_unpack("HH", data)


class _Stopped(pytest.skip.Exception):  # type: ignore[name-defined, misc]
    """Jumps to a rank's teardown. As a skip, it escapes `except Exception` and needs no repr."""


def _follows_lost_peer(error: BaseException | None) -> bool:
    """Whether this is a PeerLostError or was raised while handling one, as by `pytest.raises`."""
    for _ in range(100):
        if error is None or isinstance(error, orthostrat.PeerLostError):
            break
        error = error.__cause__ or error.__context__
    return isinstance(error, orthostrat.PeerLostError)


class RankRunner:
    """The hooks of a rank. They are registered before the fork, so that it is done once."""

    def __init__(self) -> None:
        self._pid = 0
        self._interruptible = self._told_to_stop = self._stopped = self._lost_peer = False

    def run(self, item: pytest.Item, request: Request, rank: int, notices: int) -> NoReturn:
        """Run the test and exit."""
        self._pid, self._config = os.getpid(), item.config
        self._request, self._rank, self._notices = request, rank, notices
        self._records = request.file(rank, "records").open("wb")
        stacks = request.file(rank, "stacks").open("wb")
        faulthandler.enable(stacks)
        faulthandler.register(DUMP_STACKS, stacks, chain=True)
        signal.signal(STOP, self._stop)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [STOP])
        try:
            item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
        except pytest.exit.Exception as exit:
            self._record(Exited(exit.msg, exit.returncode))
            self._notify(Notice.DID_NOT_PASS)
        finally:
            self._interruptible = False
            # Fixtures are still up after Ctrl-C or pytest.exit.
            item.session._setupstate.teardown_exact(None)
        orthostrat.shutdown()
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):
                stream.flush()
        processes.libc.fflush(None)
        self._record(Finished())
        self._notify(Notice.FINISHED)
        os._exit(0)

    def _record(self, record: object) -> None:
        if os.getpid() != self._pid:  # The test forked, and its child has run on into pytest.
            os._exit(1)
        self._records.write(pickle.dumps(record))
        self._records.flush()

    def _notify(self, notice: Notice) -> None:
        os.write(self._notices, notice.pack(self._rank))

    def _stop(self, *_: object) -> None:
        self._told_to_stop = True
        if self._interruptible and os.getpid() == self._pid:
            self._interruptible, self._stopped = False, True
            raise _Stopped("another rank did not pass")

    def _interruptibly(self) -> Generator[None, None, None]:
        __tracebackhide__ = True
        self._interruptible = True
        try:
            if self._told_to_stop:
                self._stop()
            return (yield)
        finally:
            self._interruptible = False

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self) -> Generator[None, None, None]:
        return (yield from self._interruptibly())

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        return (yield from self._interruptibly())

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> None:
        error = call.excinfo.value if call.excinfo else None
        if isinstance(error, SystemExit) and self._rank in self._request.may_die:
            os._exit(1)
        self._lost_peer = _follows_lost_peer(error)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self._stopped:  # Later reports only result from our stopping the test.
            return
        report.user_properties = [(name, _plain(value)) for name, value in report.user_properties]
        data = self._config.hook.pytest_report_to_serializable(config=self._config, report=report)
        self._record(Phase({key: _plain(value) for key, value in data.items()}, self._lost_peer))
        if isinstance(report.longrepr, str) and report.longrepr.startswith("[XPASS(strict)]"):
            return  # Another rank may yet fail as expected.
        if report.failed or (report.skipped and type(report) is pytest.TestReport):
            self._notify(Notice.LOST_PEER if self._lost_peer else Notice.DID_NOT_PASS)

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if when == "runtest":
            warning, kind = warning_message, warning_message.category
            text = str(warning.message)
            self._record(
                Warned(text, kind.__module__, kind.__name__, warning.filename, warning.lineno)
            )

    @pytest.fixture
    def tmp_path(self) -> Path:
        """A temporary directory that all ranks of the test share."""
        # One that is asked for at run time was not foreseen by the parent.
        path = self._request.tmp_path or self._request.folder.with_suffix(".tmp")
        path.mkdir(exist_ok=True)
        return path


def _plain(value: object) -> object:
    """The value if it can be sent, else its repr."""
    try:
        pickle.dumps(value)
    except Exception:
        return repr(value)
    return value
