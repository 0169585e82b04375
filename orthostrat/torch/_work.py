"""Implements `torch.distributed.Work`, and its futures, on our tasks."""

from __future__ import annotations

import atexit
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, ClassVar

import torch
import torch.distributed
from torch import Tensor
from torch.futures import Future

import orthostrat
from orthostrat import BackendError, Task
from orthostrat._interop import torch_backend_private, torch_private
from orthostrat._interop.frameworks import alias_methods
from orthostrat.torch._operands import Staging

_EXIT_GRACE_SECONDS = 5.0
# Under `join()`, DDP gives the work of a scalar's all-reduce to C++ and drops it. C++ does not keep
# the Python half of a work alive, and would hang without it. So the latest such works are kept.
_dropped_scalars: deque[Work] = deque(maxlen=64)
_SCALAR_BYTES = 8


class FutureCompleter:
    """Waits for works in order and completes their futures. Each work gets a short-lived thread."""

    threads: ClassVar[weakref.WeakSet[threading.Thread]] = weakref.WeakSet()
    is_exiting: ClassVar[bool] = False

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._queue: deque[tuple[Work, Future[None], threading.Event]] = deque()
        self._unfinished: set[threading.Event] = set()

    @classmethod
    def is_current(cls) -> bool:
        return threading.current_thread() in cls.threads

    def submit(self, work: Work, trigger: Future[None]) -> threading.Event:
        """Returns an event that is set once the callbacks of `trigger` have run."""
        called_back = threading.Event()
        with self._lock:
            if not self._queue:
                self._start_thread()
            self._queue.append((work, trigger, called_back))
            self._unfinished.add(called_back)
        return called_back

    def unfinished(self) -> list[threading.Event]:
        with self._lock:
            return list(self._unfinished)

    def _start_thread(self) -> None:
        thread = threading.Thread(target=self._finish_one, name="orthostrat-futures", daemon=True)
        self.threads.add(thread)
        thread.start()

    def _finish_one(self) -> None:
        with self._lock:
            work, trigger, called_back = self._queue[0]
        for task in work.tasks or ():
            task._await_end(work.seconds_allowed)
        # A callback may wait for a later future, so another thread takes over before any runs.
        with self._lock:
            self._queue.popleft()
            if self._queue and not self.is_exiting:
                self._start_thread()
        trigger.set_result(None)
        with self._lock:
            self._unfinished.remove(called_back)
        called_back.set()


def await_callbacks(events: Sequence[threading.Event]) -> None:
    """Waits for the events, except inside a callback, which would wait for itself."""
    if events and not FutureCompleter.is_current():
        for event in events:
            event.wait()


@atexit.register
def _join_completers() -> None:
    """Ends the threads, because one that is inside torch when Python exits aborts the process."""
    if any(thread.is_alive() for thread in list(FutureCompleter.threads)):
        FutureCompleter.is_exiting = True
        orthostrat.shutdown()
        for thread in list(FutureCompleter.threads):
            if thread.is_alive():
                thread.join(_EXIT_GRACE_SECONDS)


class Work(torch.distributed.Work):
    """Some tasks, and the outputs that they fill."""

    # The defaults are the class's, so that making a work costs little.
    tasks: Sequence[Task] | None = None
    """None until the work is posted."""
    seconds_allowed: float | None = None
    """Not called `timeout`, which is a read-only property from torch 2.14 on."""
    source: Callable[[], int | None] | None = None
    """For a receive, returns the sender's position once that is known."""
    callbacks: tuple[threading.Event, ...] = ()
    """As on Gloo, the work is not complete until these callbacks have run."""
    on_finish: Callable[[Work], None] | None = None
    event_ended: threading.Event | None = None
    """Is set once the profiler's event for this work has ended."""
    _is_awaited = False
    _staging: Staging | None = None
    _copied_back: torch.Event | None = None
    _future: Future[list[Tensor]] | None = None

    def __init__(self, outputs: list[Tensor], completer: FutureCompleter | None = None) -> None:
        """Without a `completer`, the work's future does not queue behind other futures."""
        super().__init__()
        self._outputs, self._completer = outputs, completer

    def __del__(self, keep: Callable[[Work], None] = _dropped_scalars.append) -> None:
        # `keep` is bound here because the module's globals may be gone when Python exits.
        if self._is_awaited or not self._completer or len(self._outputs) != 1:
            return
        (output,) = self._outputs
        if type(output) is Tensor and output.untyped_storage().nbytes() <= _SCALAR_BYTES:
            keep(self)

    def posted(self, tasks: Sequence[Task], staging: Staging | None) -> None:
        self.tasks = tasks
        if not (staging and staging.copies):
            return
        # The caller may never wait, so the results are copied back as soon as they arrive.
        self._lock = threading.Lock()
        self._staging = staging
        if device := self.device():
            self.wait()
            self._copied_back = torch.cuda.current_stream(device).record_event()
        else:
            trigger: Future[None] = Future()
            trigger.then(lambda _: self._poll())
            self._call_back_at_end(trigger)

    def _call_back_at_end(self, trigger: Future[None]) -> None:
        if self.is_completed():
            trigger.set_result(None)
        else:
            self.callbacks += ((self._completer or FutureCompleter()).submit(self, trigger),)

    def device(self) -> torch.device | None:
        for tensor in self._outputs:
            if tensor.is_cuda:
                return tensor.device
        return None

    def _posted_tasks(self) -> Sequence[Task]:
        if self.tasks is None:
            raise BackendError("this transfer has not been posted: its batch is open, or failed")
        return self.tasks

    def _finish(self) -> None:
        if self.event_ended:
            self.event_ended.wait()
        if self._staging:
            with self._lock:
                self._staging.write_back()
        if self._copied_back:
            torch.cuda.current_stream(self.device()).wait_event(self._copied_back)
        if self.on_finish:
            self.on_finish(self)

    def wait(self, timeout: timedelta | None = None) -> bool:
        limit = (timeout and timeout.total_seconds()) or self.seconds_allowed
        self._is_awaited = True
        for task in self.tasks or self._posted_tasks():
            task.wait(limit)
        self._finish()
        if self.callbacks:
            await_callbacks(self.callbacks)
        return True

    def synchronize(self) -> None:
        """As on torch's NCCL, this orders the current stream and does not wait for the GPU."""
        self.wait()

    def is_completed(self) -> bool:
        """A failed work counts as completed, as on Gloo; `wait` raises its error."""
        if outcome := self._poll():
            # Unlike `_poll`, this tells `orthostrat check` that the program has seen the end.
            outcome = all(task.is_completed() for task in self._posted_tasks())
        return outcome is False or bool(outcome and all(each.is_set() for each in self.callbacks))

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        try:
            for task in self.tasks or ():
                task.is_completed()
        except orthostrat.Error as error:
            return error
        self._poll()
        return None

    def _poll(self) -> bool | None:
        """Returns None while the work is pending, and then whether it has succeeded."""
        outcomes = [None] if self.tasks is None else [task._poll() for task in self.tasks]
        if False in outcomes or None in outcomes:
            return False if False in outcomes else None
        self._finish()
        return True

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def source_rank(self) -> int:
        if self.source is None:
            raise ValueError("only a receive has a source rank")
        if (source := self.source()) is None:
            raise ValueError("the source rank is unknown until the receive has finished")
        return source

    def get_future(self) -> Future[Any]:
        if self._future is None:
            self._posted_tasks()
            device = self.device()
            # An exception reaches torch's C++ only if a callback raises it. On CUDA, torch gives
            # the callback a stream of its own, which the future then stands for.
            trigger: Future[None] = Future(devices=[device] if device else None)
            self._future = trigger.then(lambda _: self.result())
            if device:
                trigger.set_result(None)
            else:
                self._call_back_at_end(trigger)
                # A future's error loses its class and culprits, so raise ours before DDP waits.
                if torch_backend_private.is_called_by_ddp():
                    torch_backend_private.call_after_backward(self.wait)
        return self._future


alias_methods(Work, torch_backend_private.WORK_METHODS)


class CombinedWork(Work):
    """Several works as one."""

    def __init__(self, works: Sequence[Work], completer: FutureCompleter | None = None) -> None:
        super().__init__([tensor for work in works for tensor in work._outputs], completer)
        self.tasks = [task for work in works for task in work._posted_tasks()]
        self.seconds_allowed = works[0].seconds_allowed if works else None
        self._works = works

    def copy_back_to(self, outputs: list[Tensor], staging: Staging) -> None:
        """For works that fill the copies in `staging`. Each work writes back its own first."""
        self._outputs = outputs
        self.posted(self._posted_tasks(), staging)

    def _finish(self) -> None:
        for work in self._works:
            work._finish()
        super()._finish()


def finished(outputs: list[Tensor]) -> Work:
    work = Work(outputs)
    work.posted((), None)
    return work


class _BlockingWork(Work):
    def wait(self, timeout: timedelta | None = None) -> bool:
        return True


FINISHED = _BlockingWork([])
"""What every blocking call returns."""
FINISHED.posted((), None)
torch_private.hide_from_compiler(Work, CombinedWork, _BlockingWork)
