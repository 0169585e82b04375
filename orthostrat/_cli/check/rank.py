"""Runs the script as one rank, as `python script.py` would, under a tracer."""

import atexit
import builtins
import faulthandler
import gc
import io
import json
import os
import runpy
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

from orthostrat import CollectiveError, _core
from orthostrat._cli.check import frameworks
from orthostrat._cli.check.tracer import Tracer
from orthostrat._job import settings
from orthostrat._launch import processes
from orthostrat._simulate.patching import wrap

# Real-time signals, so that scripts keep the usual ones for themselves.
TIME_OUT = signal.SIGRTMIN + 5
DUMP_STACKS = signal.SIGRTMIN + 6


class Assignment(NamedTuple):
    script: list[str]
    size: int
    fake_tensors: bool
    most_calls: int | None
    short_timeout: float
    """Every call's timeout after the signal TIME_OUT."""
    journal: int
    stopping: int


def script_folder(script: list[str]) -> str:
    return os.getcwd() if script[0] == "-m" else os.path.dirname(os.path.realpath(script[1]))


def _run_script(script: list[str]) -> None:
    """Unlike runpy's public functions, it leaves `__main__` to the threads and exit handlers."""
    sys.argv = script[1:]
    sys.path[: not getattr(sys.flags, "safe_path", False)] = [script_folder(script)]
    main = sys.modules["__main__"] = type(sys)("__main__")
    vars(main)["__builtins__"] = builtins
    if script[0] == "-m":
        runpy._run_module_as_main(script[1])  # type: ignore[attr-defined]
        return
    main.__file__ = os.path.abspath(script[1])
    with open(main.__file__, "rb") as file:
        code = compile(file.read(), main.__file__, "exec")
    exec(code, vars(main))


def _flush_files() -> None:
    """Finalising Python would do so, but would also copy most of the pages that the ranks share."""
    buffered = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
    files = [each for each in gc.get_objects() if issubclass(type(each), buffered)]
    for file in (*files, sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):
            file.flush()
    processes.libc.fflush(None)


def run(assignment: Assignment) -> NoReturn:
    pid, rank = os.getpid(), int(os.environ["RANK"])
    tracer = Tracer(rank, assignment.journal, assignment.stopping, assignment.most_calls)
    stderr = os.dup(2)
    faulthandler.enable(stderr)
    faulthandler.register(DUMP_STACKS, stderr)
    _core._shorten_timeouts_at(TIME_OUT, assignment.short_timeout)
    _core._set_observer(tracer)
    os.register_at_fork(after_in_child=lambda: _core._set_observer(None))
    settings.ignores_backend = True
    frameworks.enter_rank(tracer.note)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(line_buffering=True)
    code = 0
    ending: BaseException | None = None

    # It runs after the script's own handlers, and before the one that ends the job.
    @atexit.register
    def await_leftovers() -> None:
        if code == 0 and os.getpid() == pid:
            tracer.await_leftovers()

    def exit_now(original: Callable[[int], NoReturn], status: int) -> NoReturn:
        """Some scripts end so, to skip a slow teardown."""
        if status == 0 and threading.current_thread() is threading.main_thread():
            await_leftovers()
        original(status)

    def trace_thread_error(original: Callable[[Any], None], arguments: Any) -> None:
        error = arguments.exc_value
        if os.getpid() == pid and not isinstance(error, SystemExit | CollectiveError | None):
            tracer.end_thread(error)
        original(arguments)

    exit_unobserved = os._exit
    wrap(os, "_exit", exit_now)
    wrap(threading, "excepthook", trace_thread_error)
    try:
        _run_script(assignment.script)
    except SystemExit as error:
        code, ending = (error.code or 0 if isinstance(error.code, int | None) else 1), error
    except BaseException as error:
        code, ending = 1, error
    if os.getpid() == pid:  # A child that the script has forked may come here too.
        tracer.end_script(ending)
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    _flush_files()
    exit_unobserved(code & 0xFF)


def command_for(assignment: Assignment) -> list[str]:
    """Starts a rank in a new Python."""
    return [sys.executable, "-c", f"from {__name__} import main; main()", json.dumps(assignment)]


def main() -> NoReturn:
    assignment = Assignment(*json.loads(sys.argv[1]))
    for descriptor in (assignment.journal, assignment.stopping):
        os.set_inheritable(descriptor, False)
    frameworks.prepare_torch_at_import(assignment.size, assignment.fake_tensors)
    run(assignment)
