"""Writes a rank's calls, waits and failures to the journal, and stops the rank when it must.

The extension calls `post` or `wait`, and then `resume`; see csrc/python/collectives/observer.h.
"""

import os
import select
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

import orthostrat
from orthostrat import Group, Task, _core
from orthostrat._cli.check import frameworks, journal, stacks
from orthostrat._cli.check.trace import FailureKind
from orthostrat._simulate import missing_kernels

_ID, _METHOD = 0, 3
"""Positions among the fields of a call."""
_FAILURES: dict[type, FailureKind] = {
    orthostrat.MismatchError: "mismatch",
    orthostrat.CollectiveTimeoutError: "timeout",
    orthostrat.PeerLostError: "lost",
}


class _Posted(NamedTuple):
    number: int
    task: Task
    group: int
    is_receive: bool


class Tracer:
    def __init__(self, rank: int, descriptor: int, stopping: int, most_calls: int | None) -> None:
        """`stopping` is an eventfd of all ranks, which is set once the check has stopped any."""
        self._rank, self._descriptor, self._stopping = rank, descriptor, stopping
        self._most_calls = most_calls
        self._lock = threading.RLock()
        self._numbers: dict[tuple[Any, ...], int] = {}
        self._groups: set[int] = set()
        self._posted = self._counted = 0
        self._unseen: dict[int, _Posted] = {}
        """The calls that the program has not seen end, by their keys. A key is an address, which is
        unique while the task lives."""
        self._running: list[Task] = []
        self._next_poll = 0
        self._entered: dict[int, list[tuple[Sequence[int], bool]]] = {}
        """For each thread, the keys of the calls that it is in, and whether it is to wait."""
        self._stopping_thread = 0

    def write(self, *event: object) -> None:
        journal.write(self._descriptor, self._rank, *event)

    def _intern(self, event: str, *fields: object) -> int:
        """Writes fields that many events share only once, and returns a number for them."""
        with self._lock:
            if (number := self._numbers.get(key := (event, *fields))) is None:
                number = self._numbers[key] = len(self._numbers)
                self.write(event, number, *fields)
            return number

    def _stack(self, stack: stacks.Stack | None = None) -> int:
        return self._intern("add_stack", stacks.current() if stack is None else stack)

    def _site(self, group: Group, fields: tuple[Any, ...], stack: int, is_direct: bool) -> int:
        if fields[_ID] not in self._groups:
            self._groups.add(fields[_ID])
            self.write("add_group", fields[_ID], group.ranks, frameworks.find_origin(group))
            if place := _core._describe_coordinates(group) or frameworks.mesh_coordinates():
                self.write("set_coordinates", place)
        return self._intern("add_site", stack, is_direct, *fields)

    def post(self, calls: Sequence[tuple[int, Task, Group, tuple[Any, ...]]], sync: bool) -> None:
        """Each call has a key, a task, a group, and the fields that `Trace.add_site` takes."""
        if self._stopping_thread or self._counted >= (self._most_calls or sys.maxsize):
            self._stop()
        thread, stack = threading.get_native_id(), self._stack()
        is_direct = sync or frameworks.is_called_directly()
        with self._lock:
            sites = [self._site(group, fields, stack, is_direct) for *_, group, fields in calls]
            self.write("post", thread, sync, sites)
            for key, task, group, fields in calls:
                is_receive = fields[_METHOD] == "recv"
                self._unseen[key] = _Posted(self._posted, task, fields[_ID], is_receive)
                self._posted += 1
                self._counted += group.nranks > 1
            if not sync:
                self._release_tensors([call[1] for call in calls])
        self._entered.setdefault(thread, []).append(([call[0] for call in calls], sync))

    def _release_tensors(self, new: list[Task]) -> None:
        """A task that the program has dropped lets its tensors go when a poll finds it ended."""
        if len(self._running) >= self._next_poll:
            self._running = [task for task in self._running if task._poll() is None]
            self._next_poll = 2 * len(self._running) + 1
        self._running += new

    def wait(self, keys: Sequence[int]) -> None:
        thread = threading.get_native_id()
        self.write("wait", thread, [each.number for each in self._find(keys)], self._stack())
        self._entered.setdefault(thread, []).append((keys, True))

    def _find(self, keys: Sequence[int]) -> list[_Posted]:
        return [posted for key in keys if (posted := self._unseen.get(key))]

    def resume(self, error: BaseException | None) -> None:
        thread = threading.get_native_id()
        keys, has_waited = self._entered[thread].pop()
        if not self._entered[thread]:
            del self._entered[thread]
        if self._stopping_thread not in (0, thread):
            self._stop()
        is_refused = isinstance(error, ValueError)
        if isinstance(error, orthostrat.CollectiveError):
            self.fail(error, self._stack(), keys)
        self.write("resume", thread, is_refused)
        for key in keys if has_waited or is_refused else ():
            # A future's thread waits without raising, and a failure is traced once it is raised.
            if (posted := self._unseen.get(key)) and (is_refused or posted.task._poll()):
                self._unseen.pop(key, None)

    def fail(self, error: orthostrat.CollectiveError, stack: int, keys: Sequence[int]) -> None:
        """Returns only if the script may yet recover."""
        kind = _FAILURES.get(type(error), "lost")
        with self._lock:
            own = self._find(keys)
            own = [each for each in own if each.task._poll() is False] or own
            # A group raises the error of an earlier call in its next one.
            groups = {each.group for each in own}
            failed = [
                key
                for key, each in list(self._unseen.items())
                if each.group in groups and each.task._poll() is False
            ]
            numbers = [each.number for each in self._find(failed) or own]
            for key in (*failed, *keys):
                self._unseen.pop(key, None)
        handled = sys.exc_info()[1]
        is_own = isinstance(handled, Exception) and not isinstance(handled, orthostrat.Error)
        during = stacks.format_exception(handled) if handled and is_own else ""
        self.write("fail", kind, str(error), error.culprits, numbers, stack, during)
        if not self._stopping_thread and (kind != "lost" or self._has_any_rank_stopped()):
            self._stop()

    def _has_any_rank_stopped(self) -> bool:
        poll = select.poll()
        poll.register(self._stopping, select.POLLIN)
        return bool(poll.poll(0))

    def _stop(self) -> NoReturn:
        """Leaves the job, so that the ranks that wait for this one stop too.

        The process stays, since the others may still need the store that it serves for torch.
        """
        with self._lock:
            is_first = not self._stopping_thread
            self._stopping_thread = self._stopping_thread or threading.get_native_id()
        if is_first:
            self.write("begin_stop", self._stack())
            os.eventfd_write(self._stopping, 1)
            orthostrat.shutdown()
            self._await_unseen()
            self.write("end_stop")
        while True:
            threading.Event().wait()

    def _await_unseen(self) -> None:
        """A receive may be one that nothing is meant to match, so it is only polled."""
        for key, posted in list(self._unseen.items()):
            if key in self._unseen and (not posted.is_receive or posted.task._poll() is False):
                with suppress(orthostrat.Error):
                    posted.task.synchronize()

    def note(self, text: str) -> None:
        self._intern("note", text, self._stack())

    def end_thread(self, error: BaseException) -> None:
        stack = self._stack(stacks.of_exception(error))
        self.write("end_thread", stack, stacks.format_exception(error))

    def end_script(self, error: BaseException | None) -> None:
        """`error` ended the script. It may be a SystemExit."""
        if self._stopping_thread:  # The script has failed because another thread ended its job.
            self._stop()
        stack = self._stack(stacks.of_exception(error) if error else ())
        if isinstance(error, orthostrat.MismatchError):  # As when replicas are found to differ.
            self.fail(error, stack, ())
        if not isinstance(error, SystemExit):
            text = error and (missing_kernels(error) or stacks.format_exception(error))
        else:
            text = "" if isinstance(error.code, int | None) else str(error.code)
        self.write("end_script", stack, text or "")

    def await_leftovers(self) -> None:
        """Sees the calls end that the script never waited for, so that no race decides them."""
        self.write("end_calls")
        self._await_unseen()
