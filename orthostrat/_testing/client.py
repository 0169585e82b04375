"""Starts fork servers and hands them tests, in the pytest process that the user started."""

import os
import pickle
import re
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from orthostrat._launch.processes import describe_exit
from orthostrat._testing.messages import Reply, Request, Startup, name_in_module
from orthostrat._testing.outcome import Outcome

# Tests that are ordered by a parameter, or at random, come back to a module.
_SERVERS_KEPT = 4

# A server's own start is no part of a test's deadline, but importing a module can hang too.
_LEAST_STARTUP_SECONDS = 120.0
_CLOSING_SECONDS = 15.0

# What only the user's own pytest should do: choose tests, share them out, debug and write reports.
_SERVER_OPTIONS: dict[str, object] = {
    "cacheclear": False,
    "debug": None,
    "dist": "no",
    "distload": False,
    "failedfirst": False,
    "htmlpath": None,
    "lf": False,
    "log_file": os.devnull,
    "maxfail": 0,
    "numprocesses": 0,
    "pastebin": None,
    "pyargs": False,
    "report_log": None,
    "stepwise": False,
    "stepwise_reset": False,
    "stepwise_skip": False,
    "trace": False,
    "tx": [],
    "usepdb": False,
    "xmlpath": None,
}


class _ServerError(Exception):
    """A fork server died or fell silent."""


class _Server:
    """A fresh pytest that has collected one module, and run nothing."""

    def __init__(self, startup: Startup, environ: dict[str, str], cwd: Path, capture: bool) -> None:
        self._log = startup.scratch / "log"
        self._socket, theirs = socket.socketpair()
        self._replies = self._socket.makefile("rb")
        self._ready = False
        startup_file = startup.scratch / "startup"
        startup_file.write_bytes(pickle.dumps((startup, os.getpid(), theirs.fileno(), None)))
        with theirs, self._log.open("ab") as log:
            self._process = subprocess.Popen(
                [*startup.command, startup_file],
                stdin=subprocess.DEVNULL,
                stdout=log if capture else None,
                stderr=log if capture else None,
                pass_fds=[theirs.fileno()],
                cwd=cwd,
                env=environ,
                start_new_session=True,
            )

    def run(self, request: Request) -> Reply:
        try:
            if not self._ready:
                self._socket.settimeout(min(max(request.timeout, _LEAST_STARTUP_SECONDS), 1e6))
                self._ready = pickle.load(self._replies)
                self._socket.settimeout(None)
            self._socket.sendall(pickle.dumps(request))
            reply: Reply = pickle.load(self._replies)
            return reply
        except TimeoutError:
            ending = f"did not collect the module in {self._socket.gettimeout():g} s"
        except (EOFError, OSError):
            ending = describe_exit(self._process.wait())
        log = self._log.read_text(errors="replace")
        raise _ServerError(f"the process that starts this module's ranks {ending}\n{log}")

    def close(self, interruption: int = 0) -> None:
        if interruption:
            self._process.send_signal(interruption)
        self._replies.close()
        with suppress(OSError):  # Unlike closing, this is not undone by a fork that holds a copy.
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
        try:
            self._process.wait(_CLOSING_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


class ForkServers:
    """A session's fork servers, one for each of the modules that it ran last."""

    def __init__(self, config: pytest.Config, environ: dict[str, str], path: list[str]) -> None:
        self._config = config
        # OpenMP's threads do not survive a fork, and ranks often outnumber cores as it is.
        self._environ = {"OMP_NUM_THREADS": "1", **environ}
        self._path = [os.fspath(entry) for entry in path]
        self._capture = config.getoption("capture", "no") != "no"
        self._folders: pytest.TempPathFactory = config._tmp_path_factory  # type: ignore[attr-defined]
        self._scratch: Path = self._folders.mktemp("orthostrat")
        self._servers: dict[Path, _Server] = {}
        self._folder_count = 0

    def _new_folder(self) -> Path:
        self._folder_count += 1
        folder = self._scratch / str(self._folder_count)
        folder.mkdir()
        return folder

    def _start(self, module: Path) -> _Server:
        code = f"import sys; sys.path[:] = {self._path!a}; import orthostrat._testing.server as s"
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        command = [sys.executable, *flags, "-u", "-c", f"{code}; s.main(sys.argv.pop())"]
        terminal = self._config.pluginmanager.has_plugin("terminalreporter")
        color = "yes" if terminal and self._config.get_terminal_writer().hasmarkup else "no"
        invocation = self._config.invocation_params
        arguments = [os.fspath(argument) for argument in invocation.args]
        # The server imports us before pytest starts, which -W error must not hold against it.
        end = arguments.index("--") if "--" in arguments else len(arguments)
        arguments.insert(end, "-Wignore::pytest.PytestAssertRewriteWarning")
        options = _SERVER_OPTIONS | {"color": color}
        startup = Startup(command, arguments, options, module, self._new_folder())
        return _Server(startup, self._environ, invocation.dir, self._capture)

    def run(
        self, item: pytest.Item, size: int, may_die: frozenset[int], timeout: float, share_gpu: bool
    ) -> Outcome:
        """Run a test on its ranks."""
        tmp_path = None
        if "tmp_path" in getattr(item, "fixturenames", ()):
            tmp_path = self._folders.mktemp(re.sub(r"\W", "_", item.name)[:30])
        name, folder = name_in_module(item), self._new_folder()
        request = Request(name, size, may_die, timeout, share_gpu, tmp_path, folder, self._capture)

        server = self._servers.pop(item.path, None) or self._start(item.path)
        try:
            reply = server.run(request)
        except BaseException as error:
            # Ctrl-C reaches the ranks as itself, so that they tear their fixtures down.
            server.close(signal.SIGINT if isinstance(error, KeyboardInterrupt) else signal.SIGTERM)
            if isinstance(error, _ServerError):
                raise pytest.fail.Exception(str(error), pytrace=False) from None
            raise
        self._servers[item.path] = server
        if len(self._servers) > _SERVERS_KEPT:
            self._servers.pop(next(iter(self._servers))).close()
        outcome = Outcome(item, request, reply)
        shutil.rmtree(folder)
        return outcome

    def close(self) -> None:
        """End every server."""
        while self._servers:
            self._servers.popitem()[1].close()
