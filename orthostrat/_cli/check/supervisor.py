"""Runs the ranks of a check, reads their journal, and ends the job when no more can be learnt."""

import math
import os
import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from orthostrat._cli.check import capacity, journal, stacks
from orthostrat._cli.check.activity import Activity, is_suspended
from orthostrat._cli.check.rank import DUMP_STACKS, TIME_OUT, Assignment, command_for, run
from orthostrat._cli.check.trace import ENDED_FROM_OUTSIDE, Ending, Trace
from orthostrat._launch import limits
from orthostrat._launch.output import OutputForwarder
from orthostrat._launch.supervisor import Rank, Supervisor
from orthostrat._text import counted, format_ranks

# If every rank waits in a call, only another of its threads could end the wait, which is rare.
DEADLOCK_SHARE_OF_PATIENCE = 0.25

_POLL_SECONDS = 0.05
# After a failure, the other ranks get this long to reach the same point, or to end.
_QUIET_SECONDS, _LONGEST_SETTLING_SECONDS = 1.0, 10.0
_DUMP_SECONDS = 0.3


class CheckSupervisor(Supervisor):
    def __init__(self, assignment: Assignment, patience: float, *, forks: bool) -> None:
        super().__init__(OutputForwarder(), grace=0.0)
        self.trace, self.ending = Trace(assignment.size), Ending()
        self.wake_at = 0.0
        self._assignment, self._patience, self._forks = assignment, patience, forks
        self._journal = journal.Reader(assignment.journal)
        # The ranks start together, so that none takes memory or the CPU while we fork the rest.
        self._start_read_end, self._start_write_end = os.pipe()
        self._memory, self._oom_kills = limits.available_memory(), capacity.count_oom_kills()
        self._started_at = self._event_at = time.monotonic()
        self._failed_at = self._kill_ranks_at = math.inf
        self._activity = Activity()
        self._has_exit_failure = self._is_paused = self._has_said_busy = False

    def run_rank(self, rank: Rank) -> NoReturn:
        os.close(self._start_write_end)
        os.read(self._start_read_end, 1)
        os.close(self._start_read_end)
        if rank.number > 0:
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        with suppress(OSError):  # If memory runs out after all, a rank should be the one to go.
            Path("/proc/self/oom_score_adj").write_text("1000")
        if self._forks:
            os.environ.update(rank.environ.items() - os.environ.items())
            run(self._assignment)
        for descriptor in (self._assignment.journal, self._assignment.stopping):
            os.set_inheritable(descriptor, True)
        command = command_for(self._assignment)
        os.execve(command[0], command, rank.environ)

    def _start_ranks(self) -> None:
        for rank in self.ranks[1:]:
            rank.stderr.is_muted = True
        os.close(self._start_write_end)
        os.close(self._start_read_end)

    @property
    def _is_over(self) -> bool:
        return self._kill_ranks_at < math.inf

    def _read_journal(self) -> None:
        has_events = False
        for event in self._journal.read():
            self.trace.add_event(*event)
            has_events = True
        if has_events or self._is_paused:
            self._event_at, self._activity = time.monotonic(), Activity()
            self._has_said_busy = False

    def on_exit(self, rank: Rank) -> None:
        if self._is_over:
            return
        self._read_journal()
        own = self.trace.ranks[rank.number]
        own.code = rank.code
        if rank.code == -signal.SIGKILL and capacity.count_oom_kills() > self._oom_kills:
            self._end_for_memory()
        # Survivors may go on without a rank that was killed.
        elif rank.code and rank.code not in ENDED_FROM_OUTSIDE:
            self._has_exit_failure = True
            output, _, dump = rank.stderr.tail.partition(b"Fatal Python error: ")
            own.stack = stacks.of_dump(dump) or own.stack
            if rank.stderr.is_muted:
                self.ending.stderr[rank.number] = output.decode(errors="replace")

    def send(self, number: int) -> None:
        if number in (signal.SIGTSTP, signal.SIGCONT):
            self._is_paused = number == signal.SIGTSTP
        super().send(number)

    def stop(self, number: int) -> None:
        """A signal from outside ends the check, and the script never gets it."""
        if number == signal.SIGKILL:
            self._kill_ranks_at = min(self._kill_ranks_at, time.monotonic())
            super().stop(number)
        elif not self._is_over:
            self.ending.signal = number
            self._read_journal()
            self._end(with_stacks=True)

    def poll(self) -> None:
        now = time.monotonic()
        if not self.wake_at:
            self._start_ranks()
        elif now < self.wake_at:
            return
        self.wake_at = now + _POLL_SECONDS
        if not self._is_over:
            self._read_journal()
            self._watch(now)
        elif now >= self._kill_ranks_at and not self.stopping:
            for rank in self.running:
                if own := stacks.of_dump(rank.stderr.tail):
                    self.trace.ranks[rank.number].stack = own
            self.stop(signal.SIGKILL)
        self.forwarder.set_status("" if self._is_over else self._describe_progress(now))

    def _watch(self, now: float) -> None:
        ranks = self.trace.ranks
        active = [rank.number for rank in self.running if not ranks[rank.number].is_stopped]
        if not active:
            self._end(with_stacks=False)
            return
        if limits.available_memory() < capacity.memory_reserve(self._memory):
            self._end_for_memory()
            return
        waiting = [number for number in active if ranks[number].waits]
        if self._activity.is_due:
            self._activity.update({thread for each in waiting for thread in ranks[each].entered})
        failures = self.trace.failures
        if self._has_exit_failure or self.trace.errors or any(f.kind != "lost" for f in failures):
            self._failed_at = min(self._failed_at, now)
        if self._failed_at < math.inf:
            self._settle(now, active)
        else:
            self._watch_idleness(now, active, waiting)

    def _settle(self, now: float, active: list[int]) -> None:
        # A rank that has left the job may be about to print the traceback that explains why.
        is_awaited = any(
            failure.kind == "lost"
            and not (set(failure.culprits) - failure.bystanders).isdisjoint(active)
            for failure in self.trace.failures
        )
        is_quiet = now - max(self._event_at, self._failed_at) >= _QUIET_SECONDS and not is_awaited
        if is_quiet or now - self._failed_at >= _LONGEST_SETTLING_SECONDS:
            self._end(with_stacks=bool(self.trace.waits_at_timeout or self.ending.idle_seconds))

    def _watch_idleness(self, now: float, active: list[int], waiting: list[int]) -> None:
        has_stopped_any = any(own.is_stopping for own in self.trace.ranks)
        is_certain = len(waiting) == len(active) or has_stopped_any
        idle_seconds = self._activity.idle_seconds
        if idle_seconds >= self._patience * (DEADLOCK_SHARE_OF_PATIENCE if is_certain else 1):
            self.ending.idle_seconds, self._failed_at = idle_seconds, now
            # The backend then follows the wait chains, as at any timeout.
            for number in waiting:
                os.kill(self.ranks[number].pid, TIME_OUT)
        elif waiting and now - self._event_at >= 2 * self._patience and not self._has_said_busy:
            self._has_said_busy = True
            busy = format_ranks(set(active) - set(waiting) or active)
            self.forwarder.say(
                f"orthostrat check: no call for {now - self._event_at:.0f} s, while {busy} "
                "kept computing; Ctrl-C shows where"
            )

    def _end_for_memory(self) -> None:
        self.send(signal.SIGSTOP)
        largest = max((capacity.private_bytes(rank.pid) for rank in self.running), default=0)
        self.ending.memory = self._memory, largest
        self.stop(signal.SIGKILL)

    def _end(self, *, with_stacks: bool) -> None:
        """Nothing that happens from now on enters the trace."""
        self.ending.was_busy = self._activity.was_busy
        self._kill_ranks_at = time.monotonic() + with_stacks * _DUMP_SECONDS
        for rank in self.running:
            rank.stderr.read()
            rank.stderr.show()
            rank.stderr.is_muted, rank.stderr.tail = True, b""
            own = self.trace.ranks[rank.number]
            if with_stacks and not own.is_stopping and not own.waits:
                if is_suspended(rank.pid):
                    self.ending.suspended.add(rank.number)
                os.kill(rank.pid, DUMP_STACKS)
                os.kill(rank.pid, signal.SIGCONT)
        if not with_stacks:
            self.stop(signal.SIGKILL)

    def _describe_progress(self, now: float) -> str:
        ranks = self.trace.ranks
        counts = [len(own.calls) for own in ranks]
        ended = sum(own.code is not None or own.is_stopped for own in ranks)
        calls = f"{min(counts):,} to " * (min(counts) < max(counts)) + counted(max(counts), "call")
        return (
            f"Checking {counted(len(ranks), 'rank')}: {calls} each, {ended:,} done, "
            f"{now - self._started_at:.0f} s"
        )
