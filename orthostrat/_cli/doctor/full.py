"""`orthostrat doctor --full`: runs the checks on every rank of a job, and rank 0 reports.

The checks run in a second thread. So a rank that is stuck in the driver or in NCCL can still tell
the others, on a group that never touches a GPU.
"""

import argparse
import faulthandler
import json
import os
import queue
import signal
import socket
import sys
import textwrap
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import orthostrat
from orthostrat._cli import run
from orthostrat._cli.doctor import cases, checks, cuda, probes, versions
from orthostrat._cli.doctor.memory import GpuMemory, HostMemory
from orthostrat._job import discovery
from orthostrat._text import counted, format_ranks

_SCHEMA = 1
# An odd number, so that parts do not divide evenly.
_RANKS_WITHOUT_GPUS = 3
# A call that times out has this long to raise before its rank counts as stuck.
_GRACE_SECONDS = 5.0
_POLL_SECONDS = 0.2
_LABEL_COLUMNS, _STATUS_COLUMNS, _COLUMNS = 13, 9, 100
_MOST_PROBLEMS = 3
_CONSEQUENCES = (orthostrat.PeerLostError, orthostrat.CollectiveTimeoutError, InterruptedError)

# It finds modules where this process does. NCCL lets only ranks of different hosts share a GPU.
_RANK_PROGRAM = """\
import os, sys
sys.path[:] = {path!r}
if {shares_gpu}:
    os.environ["NCCL_HOSTID"] = f"orthostrat-{{os.getpid()}}"
from orthostrat._cli import main
sys.exit(main())"""


class _Outcome(NamedTuple):
    """Of one check on one rank."""

    wrong: Sequence[str] = ()
    """The first few wrong results."""
    wrong_count: int = 0
    error: str = ""
    """What ended the check. No more can run after that."""
    is_consequence: bool = False
    """Whether the error points at another rank."""


class _Worker:
    """The thread that runs the checks."""

    def __init__(self, timeout: float) -> None:
        self._timeout, self.stopped_by = timeout, ""
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._stop)
        self._steps: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._errors: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()
        self.trial = cases.Trial(HostMemory())
        threading.Thread(target=self._serve, name="orthostrat-doctor", daemon=True).start()

    def _stop(self, number: int, _: object) -> None:
        """A launcher stops all ranks when one crashes, and the report must still come out."""
        self.stopped_by = signal.Signals(number).name
        signal.signal(number, signal.SIG_DFL)

    def _serve(self) -> None:
        while True:
            step = self._steps.get()
            try:
                step()
            except Exception as error:
                self._errors.put(error)
            else:
                self._errors.put(None)

    def _await_error(self) -> Exception | None:
        patience = self._timeout + _GRACE_SECONDS
        while not self.stopped_by and time.monotonic() - self.trial.started < patience:
            _exit_if_frozen(patience + 2 * _GRACE_SECONDS)
            with suppress(queue.Empty):
                return self._errors.get(timeout=_POLL_SECONDS)
        if self.stopped_by:
            return InterruptedError(f"stopped by {self.stopped_by}")
        return TimeoutError(f"it hangs: it has not returned in {patience:g} s")

    def run(self, step: Callable[[], None], case: str) -> _Outcome:
        trial = self.trial
        trial.case, trial.started, trial.wrong = case, time.monotonic(), []
        self._steps.put(step)
        error = self._await_error()
        outcome = _Outcome(trial.wrong[:_MOST_PROBLEMS], len(trial.wrong))
        if error is None:
            return outcome
        of_peer = isinstance(error, _CONSEQUENCES)
        text = f"{trial.case}: {type(error).__name__}: {error}"
        return outcome._replace(error=text, is_consequence=of_peer)


def _exit_if_frozen(seconds: float) -> None:
    """Unless called again in time, print the stacks and exit. That needs no GIL."""
    faulthandler.dump_traceback_later(seconds, exit=True)


def _problems(outcomes: dict[int, _Outcome]) -> Iterator[str]:
    """The error nearest to the cause, and the wrong results of the first rank that has any."""
    if stopped := [rank for rank, outcome in outcomes.items() if outcome.error]:
        first = min(stopped, key=lambda rank: outcomes[rank].is_consequence)
        yield f"rank {first}, {outcomes[first].error}"
        if others := [rank for rank in stopped if rank != first]:
            yield f"It also ended on {format_ranks(others)}."
    if mistaken := [rank for rank, outcome in outcomes.items() if outcome.wrong]:
        yield from (f"rank {mistaken[0]}, {text}" for text in outcomes[mistaken[0]].wrong)
        total = sum(outcome.wrong_count for outcome in outcomes.values())
        yield f"{counted(total, 'wrong result')} in all, on {format_ranks(mistaken)}."


class _Report:
    """As text, each line is printed when it is known, so that a job that is killed leaves those."""

    def __init__(self, is_printed: bool, as_json: bool) -> None:
        self._as_text, self._as_json = is_printed and not as_json, is_printed and as_json
        self._versions: dict[str, str] = {}
        self._checks: dict[str, dict[str, Any]] = {}
        self.failed: list[str] = []

    def _print(self, margin: str, text: str) -> None:
        room = _COLUMNS - len(margin)
        for paragraph in text.splitlines() if self._as_text else ():
            for line in textwrap.wrap(paragraph, room, break_long_words=False):
                print((margin + line).encode("ascii", "backslashreplace").decode(), flush=True)
                margin = " " * len(margin)

    def add_versions(self, lines: dict[str, str]) -> None:
        self._versions = lines
        for label, text in lines.items():
            self._print(label.ljust(_LABEL_COLUMNS), text)
        if self._as_text:
            print(flush=True)

    def add_check(self, name: str, count: int, seconds: float, problems: Sequence[str]) -> None:
        error = "\n".join(problems) or None
        status = "failed" if error else "ok"
        self._checks[name] = {"status": status, "cases": count, "seconds": seconds, "error": error}
        self.failed += [name] if error else []
        margin = name.ljust(_LABEL_COLUMNS) + ("FAILED" if error else "ok").ljust(_STATUS_COLUMNS)
        self._print(margin, error or f"{counted(count, 'case')} in {seconds:.1f} s")

    def finish(self, on_gpu: bool, not_run: Sequence[str]) -> None:
        if self._as_json:
            skipped = {"status": "skipped", "cases": 0, "seconds": 0.0, "error": None}
            report = {
                "schema": _SCHEMA,
                "ok": not self.failed,
                "memory": "gpu" if on_gpu else "host",
                "versions": self._versions,
                "checks": self._checks | dict.fromkeys(not_run, skipped),
            }
            print(json.dumps(report, indent=2), flush=True)
        elif self._as_text:
            print()
        if self.failed:
            rest = f" Not run: {', '.join(not_run)}." if not_run else ""
            self._print("", f"Failed: {', '.join(self.failed)}.{rest}")
        elif on_gpu:
            self._print("", "Every result on the GPUs was right.")
        else:
            self._print("", "Every result in host memory was right. No GPU was found or checked.")


class _Rank:
    """This process's part in the job."""

    def __init__(self, timeout: float, as_json: bool) -> None:
        self._timeout = timeout
        ranks = range(orthostrat.get_world_size())
        patience = timeout + 2 * _GRACE_SECONDS
        self._everyone = orthostrat.new_group(ranks, channel="doctor", timeout=patience)
        self._worker = _Worker(timeout)
        self._report = _Report(self._everyone.rank == 0, as_json)
        self._is_whole = True
        """Whether all ranks still answer."""

    def _gather(self, outcome: _Outcome, extra: Any) -> tuple[dict[int, _Outcome], list[Any]]:
        """Every rank's outcome and `extra`, or only this rank's if some do not answer."""
        _exit_if_frozen(self._timeout + 4 * _GRACE_SECONDS)
        try:
            outcomes, extras = zip(*self._everyone.all_gather_object((outcome, extra)), strict=True)
            return dict(enumerate(outcomes)), list(extras)
        except orthostrat.Error as error:
            self._is_whole = False
            if not outcome.error or (outcome.is_consequence and self._worker.stopped_by):
                text = f"{self._worker.trial.case}: {type(error).__name__}: {error}"
                outcome = outcome._replace(error=text, is_consequence=True)
            if self._everyone.rank and not outcome.is_consequence:
                print(f"rank {self._everyone.rank}, {outcome.error}", file=sys.stderr, flush=True)
            return {self._everyone.rank: outcome}, [extra]

    def _start(self) -> tuple[bool, bool]:
        """Open the GPUs and report the versions. Returns whether to go on, and on GPUs."""
        trial, found, start = self._worker.trial, versions.of_host(), time.monotonic()

        def open_device() -> None:
            if not probes.is_absent(cuda.LIBRARY) and cuda.Driver().start():
                trial.memory = GpuMemory(orthostrat.get_local_rank())
            versions.add_device(found, trial.memory)

        outcome = self._worker.run(open_device, "starting CUDA and loading NCCL")
        outcomes, ranks = self._gather(outcome, (socket.gethostname(), found))
        hosts = counted(len({host for host, _ in ranks}), "host")
        job = counted(self._everyone.nranks, "rank") + (f" on {hosts}" if self._is_whole else "")
        self._report.add_versions({"job": job} | versions.merged([each for _, each in ranks]))
        problems = list(_problems(outcomes))
        without = [rank for rank, (_, each) in enumerate(ranks) if each.get("GPU") == "none"]
        if not problems and 0 < len(without) < len(ranks):
            problems = [f"no GPU is visible to {format_ranks(without)}, but one is to the others"]
        self._report.add_check("starting", 1, time.monotonic() - start, problems)
        return not problems, len(without) < len(ranks)

    def _verified(self, check: Callable[[cases.Trial], None]) -> None:
        trial = self._worker.trial
        check(trial)
        trial.memory.release()
        orthostrat.verify()

    def examine(self) -> bool:
        """Run the checks until one cannot finish, and say whether all passed."""
        goes_on, on_gpu = self._start()
        trial, waiting = self._worker.trial, list(cases.checks(on_gpu))
        while goes_on and waiting:
            name, check = waiting.pop(0)
            before, start = trial.cases, time.monotonic()
            outcomes, _ = self._gather(self._worker.run(partial(self._verified, check), name), None)
            seconds, problems = time.monotonic() - start, list(_problems(outcomes))
            self._report.add_check(name, trial.cases - before, seconds, problems)
            goes_on = not any(outcome.error for outcome in outcomes.values())
        self._report.finish(on_gpu, [name for name, _ in waiting])
        # A launcher stops all ranks when one fails, so none leaves before the report is out.
        if self._is_whole:
            self._gather(_Outcome(), None)
        elif self._everyone.rank:
            time.sleep(_GRACE_SECONDS)
        return not self._report.failed


def _be_a_rank(options: argparse.Namespace) -> int:
    faulthandler.enable()
    orthostrat.init(timeout=options.timeout)
    if not _Rank(options.timeout, options.json).examine():
        os._exit(1)  # A stuck thread or kernel would hold up an orderly exit.
    _exit_if_frozen(options.timeout + _GRACE_SECONDS)
    return 0


def _launch(options: argparse.Namespace) -> int:
    gpus = checks.find_gpus(options.timeout)
    if len(gpus) == 1 and gpus[0]["exclusive"]:
        sys.exit(f"orthostrat doctor: {checks.EXCLUSIVE}")
    # NCCL's warnings would otherwise go into the report.
    environ = checks.confined_environ() | {"NCCL_DEBUG_FILE": "/dev/stderr"}
    os.environ.clear()
    os.environ.update(environ)
    size = max(len(gpus), 2) if gpus else _RANKS_WITHOUT_GPUS
    program = _RANK_PROGRAM.format(path=sys.path, shares_gpu=len(gpus) == 1)
    return run.launch([sys.executable, "-c", program, *options.arguments], size)


def main(options: argparse.Namespace) -> int:
    """Be one rank of the job that a launcher has started, or else start one on this host."""
    try:
        if discovery.discover(os.environ).world_size == 1:
            return _launch(options)
        return _be_a_rank(options)
    except (orthostrat.Error, ValueError, OSError) as error:
        sys.exit(f"orthostrat doctor: {type(error).__name__}: {error}")
