"""The fork server: a fresh pytest that collects one module and forks each test's ranks.

Forking it costs milliseconds where starting a rank afresh costs seconds, and it has none of the
threads, CUDA contexts or jobs that earlier tests left in the user's pytest. If merely importing
the module creates those, each rank is started afresh after all.
"""

import gc
import os
import pickle
import signal
import socket
import sys
import time
from collections.abc import Generator
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import pytest

from orthostrat._launch import processes
from orthostrat._launch.forking import can_fork
from orthostrat._launch.output import OutputForwarder
from orthostrat._launch.supervisor import Rank, Supervisor, rank_environments
from orthostrat._pytest_plugin import IN_SERVER
from orthostrat._testing.messages import Reply, Request, Startup, name_in_module
from orthostrat._testing.rank import DUMP_STACKS, STOP, Notice, RankRunner

_GRACE_SECONDS = 5.0


class _TestSupervisor(Supervisor):
    stop_signal = STOP

    def __init__(self, server: "_Server", request: Request) -> None:
        super().__init__(OutputForwarder(), _GRACE_SECONDS)
        self._server = server
        self._request = request
        self._notices, self._notices_write_end = os.pipe()
        os.set_blocking(self._notices, False)
        self._finished: set[int] = set()
        self._timed_out: list[int] = []
        self.wake_on = [self._notices]
        self.wake_at = time.monotonic() + request.timeout

    def run_test(self) -> Reply:
        request = self._request
        # It stays pending in a rank until that has a handler for it.
        signal.pthread_sigmask(signal.SIG_BLOCK, [STOP])
        self.run(rank_environments(os.environ, request.size, share_gpu=request.share_gpu))
        os.close(self._notices)
        os.close(self._notices_write_end)
        self.forwarder.finish()
        codes = [rank.code or 0 for rank in self.ranks]
        return Reply(codes, [rank.number for rank in self.failures], self._timed_out)

    def run_rank(self, rank: Rank) -> NoReturn:
        os.close(self._notices)
        self._server.run_rank(rank, self._request, self._notices_write_end)

    def poll(self) -> None:
        self._read_notices()
        if self.wake_at <= time.monotonic():
            self.wake_at = float("inf")
            if not self.stopping:
                self._timed_out = [rank.number for rank in self.running]
                # Freeze them all first, or one's death would move the others on.
                self.send(signal.SIGSTOP)
                self.stop(DUMP_STACKS)

    def _read_notices(self) -> None:
        with suppress(BlockingIOError):
            for number, notice in Notice.unpack(os.read(self._notices, 1 << 16)):
                if notice == Notice.FINISHED:
                    self._finished.add(number)
                else:
                    self.fail(self.ranks[number], lost_peer=notice == Notice.LOST_PEER)

    def on_exit(self, rank: Rank) -> None:
        self._read_notices()
        excused = rank.number in self._finished or rank.number in self._request.may_die
        was_stopped = rank.told_to_stop and rank.code in (-signal.SIGKILL, -DUMP_STACKS)
        if not excused and not was_stopped:
            self.fail(rank, lost_peer=False)


class _Server:
    """Turns a pytest into a fork server or, given an assignment, into one rank."""

    def __init__(
        self, startup: Startup, channel: int, assignment: tuple[Request, int] | None
    ) -> None:
        self.__name__ = IN_SERVER
        self._startup = startup
        self._channel = channel
        self._assignment = assignment
        self._items: dict[str, pytest.Item] = {}
        self._collection_errors = ""
        self._environ, self._cwd = dict(os.environ), os.getcwd()
        self._forks = True
        self.runner = RankRunner()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(
        self, early_config: pytest.Config
    ) -> Generator[None, None, None]:
        # Ranks would share pytest's capture files, so each captures for itself.
        early_config.known_args_namespace.capture = "no"
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        config.args = [str(self._startup.module)]
        basetemp = self._startup.scratch / f"tmp{os.getpid()}"
        vars(config.option).update(self._startup.options, capture="no", basetemp=basetemp)
        return (yield)

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._items[name_in_module(item)] = item

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._collection_errors += f"\n{report.longreprtext}"

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> NoReturn:
        # Made on first use, which ranks would race for.
        session.config._tmp_path_factory.getbasetemp()  # type: ignore[attr-defined]
        if self._assignment:
            self._run_test(*self._assignment, self._channel)
        self._forks = can_fork()
        gc.freeze()  # A collection in a rank would copy every page that holds an object.
        with socket.socket(fileno=self._channel) as channel, suppress(EOFError, ConnectionError):
            requests = channel.makefile("rb")
            channel.sendall(pickle.dumps(True))
            while True:
                reply = _TestSupervisor(self, pickle.load(requests)).run_test()
                channel.sendall(pickle.dumps(reply))
        # The end of a session is when plugins write their files, which is not for us to do.
        os._exit(0)

    def run_rank(self, rank: Rank, request: Request, notices: int) -> NoReturn:
        os.close(self._channel)
        if request.capture:
            for descriptor, kind in enumerate(("stdout", "stderr"), start=1):
                with request.file(rank.number, kind).open("ab") as file:
                    os.dup2(file.fileno(), descriptor)
        added = dict(rank.environ.items() - os.environ.items())
        if self._forks:
            os.environ.update(added)
            self._run_test(request, rank.number, notices)
        startup_file = request.file(rank.number, "startup")
        startup_file.write_bytes(
            pickle.dumps((self._startup, os.getppid(), notices, (request, rank.number)))
        )
        os.set_inheritable(notices, True)
        os.chdir(self._cwd)
        command = self._startup.command
        os.execve(command[0], [*command, str(startup_file)], self._environ | added)

    def _run_test(self, request: Request, rank: int, notices: int) -> NoReturn:
        sys.stdout = sys.__stdout__
        if request.test not in self._items:
            print(
                f"{request.test} was not found when its module was collected again; "
                f"its id must be the same in every process{self._collection_errors}",
                file=sys.stderr,
            )
            os._exit(1)
        self.runner.run(self._items[request.test], request, rank, notices)


def main(startup_file: str) -> NoReturn:
    """Be a fork server, or a rank that cannot be forked from one."""
    startup, parent, channel, assignment = pickle.loads(Path(startup_file).read_bytes())
    processes.signal_when_orphaned(signal.SIGKILL, parent)
    os.set_inheritable(channel, False)
    server = _Server(startup, channel, assignment)
    # pytest's terminal reporter keeps this stream, while ranks go back to the real one.
    with (startup.scratch / "log").open("a", buffering=1) as sys.stdout:
        os._exit(pytest.main(startup.arguments, plugins=[server, server.runner]) or 1)
