"""One check, from importing the frameworks to printing the report."""

import argparse
import gc
import os
import sys
import tempfile
import time
from importlib.util import find_spec

from orthostrat._cli import options as shared_options
from orthostrat._cli import run
from orthostrat._cli.check import capacity, frameworks
from orthostrat._cli.check.findings import Finding
from orthostrat._cli.check.judgement import judge
from orthostrat._cli.check.rank import Assignment, script_folder
from orthostrat._cli.check.report import CANNOT_TELL, Report
from orthostrat._cli.check.supervisor import DEADLOCK_SHARE_OF_PATIENCE, CheckSupervisor
from orthostrat._cli.check.trace import Trace
from orthostrat._launch.forking import can_fork
from orthostrat._launch.supervisor import finish_output, rank_environments
from orthostrat._text import escaped

# These describe the real job's hosts and backends. The check's job is on this host's CPUs.
_IGNORED_VARIABLES = (
    "MASTER_ADDR",
    "MASTER_PORT",
    "ORTHOSTRAT_HOST_ID",
    "ORTHOSTRAT_STORE",
    "ORTHOSTRAT_TORCH_BACKEND",
)


class _RefusalError(Exception):
    """The job cannot be started."""


def _prepare(names: list[str], source: bytes, options: argparse.Namespace) -> bool:
    """Imports what the ranks share, and returns whether they can be forked from this process."""
    os.environ.update(run.script_environ(options.size), CUDA_VISIBLE_DEVICES="")
    for name in _IGNORED_VARIABLES:
        os.environ.pop(name, None)
    if options.fake_tensors and not find_spec("torch"):
        raise _RefusalError("--fake-tensors needs torch, which is not installed.")
    uses_torch = frameworks.may_use_torch(names)

    def require_room(*, forks: bool) -> None:
        if reason := capacity.refusal(options.size, forks=forks, uses_torch=uses_torch):
            raise _RefusalError(reason)

    require_room(forks=not options.no_fork)
    if options.no_fork:
        return False
    frameworks.prepare_torch_at_import(options.size, options.fake_tensors)
    frameworks.preload(names, source)
    forks = can_fork()
    require_room(forks=forks)
    gc.freeze()  # A collection in a rank would copy every page that holds an object.
    return forks


def _run_job(script: list[str], options: argparse.Namespace) -> Report:
    started_at = time.monotonic()
    names, source = frameworks.find_imports(script, script_folder(script))
    forks = _prepare(names, source, options)
    environments = rank_environments(os.environ, options.size, share_gpu=False)
    if any(name.partition(".")[0] == "paddle" for name in names):
        environments = [each | frameworks.paddle_variables(each) for each in environments]
    sys.stdout.flush()
    with tempfile.TemporaryFile("a+b") as journal:
        assignment = Assignment(
            script,
            options.size,
            options.fake_tensors,
            options.calls,
            options.patience * DEADLOCK_SHARE_OF_PATIENCE,
            journal.fileno(),
            os.eventfd(0),
        )
        supervisor = CheckSupervisor(assignment, options.patience, forks=forks)
        try:
            supervisor.run(environments)
        except OSError as error:
            started = len(supervisor.ranks)
            raise _RefusalError(f"Only {started:,} of the ranks could start: {error}") from None
        finally:
            supervisor.forwarder.set_status("")
            finish_output(supervisor.forwarder)
    supervisor.ending.seconds = time.monotonic() - started_at
    if any(source.tail and not source.is_muted for source in supervisor.forwarder.sources):
        print()
    return judge(supervisor.trace, supervisor.ending, options.calls)


def _publish(made: Report, path: str | None) -> int:
    try:
        print("\n".join(map(escaped, made.lines())), flush=True)
    except BrokenPipeError:
        shared_options.discard_stdout()
    if path is not None:
        try:
            shared_options.write(path, made.as_json())
        except OSError as error:
            print(escaped(f"orthostrat check: --json: {error}"), file=sys.stderr, flush=True)
            return made.status or CANNOT_TELL
    return made.status


def check(script: list[str], options: argparse.Namespace) -> int:
    """Runs in a process and a session of its own, and returns the exit status."""
    try:
        try:
            made = _run_job(script, options)
        except _RefusalError as error:
            made = Report(Trace(0), problems=[Finding("refused", str(error))])
        return _publish(made, options.json)
    except Exception:
        sys.excepthook(*sys.exc_info())
        return CANNOT_TELL  # Not 1, which would report a fault in the script.
