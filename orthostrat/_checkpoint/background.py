"""Runs saves on threads of their own, orders later calls after them, and reports their failures."""

import contextlib
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

from orthostrat import _core, _job
from orthostrat._checkpoint.folder import read_path
from orthostrat._checkpoint.snapshot import spare_memory
from orthostrat._errors import CheckpointError


class _Running:
    """One background save. It outlives its task if the program drops that."""

    def __init__(self, folder: str, task: "SaveTask") -> None:
        self.folder, self.task = folder, weakref.ref(task)
        self.caller, self.process = threading.current_thread(), os.getpid()
        self.begun, self.done = threading.Lock(), threading.Event()
        self.error: BaseException | None = None
        self.waiters: list[int] = []

    def run(self, finish: Callable[[], None]) -> None:
        if not self.begun.acquire(blocking=False):
            return
        try:
            finish()
        except BaseException as error:
            self.error = error
        try:
            if not self.error:
                _settle(self)
            elif not self.waiters:
                sys.stderr.write(f"orthostrat: {self.describe_failure()}\n")
        finally:
            self.done.set()

    def describe_failure(self) -> str:
        kind = type(self.error).__name__
        return f"the save to {self.folder!r} failed in the background: {kind}: {self.error}"


class _State:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.unsettled: list[_Running] = []
        """The saves that have not ended, or whose errors the program has not received."""
        self.is_exit_watched = False
        _core._set_unsettled_saves(0)


_state = _State()
os.register_at_fork(after_in_child=_state.__init__)  # type: ignore[misc]


def _settle(save: _Running) -> None:
    with _state.lock:
        _state.unsettled = [each for each in _state.unsettled if each is not save]
        _core._set_unsettled_saves(len(_state.unsettled))


class SaveTask:
    """What `save_sharded` returns with `sync_op=False`."""

    __module__ = "orthostrat"

    def __init__(self, path: Any, finish: Callable[[], None]) -> None:
        self._save = save = _Running(_folder_of(path) or str(path), self)
        if not _state.is_exit_watched:
            _job.watch_exit_of_child()
            _state.is_exit_watched = True
        thread = threading.Thread(None, save.run, "orthostrat-save", [finish], daemon=False)
        try:
            with _state.lock:
                _state.unsettled = [*_state.unsettled, save]
                _core._set_unsettled_saves(len(_state.unsettled))
            thread.start()
        except BaseException as error:
            # The other ranks count on this one, though an exit handler may start no thread.
            save.run(finish)
            if not isinstance(error, RuntimeError):
                raise

    def is_completed(self) -> bool:
        """Whether the checkpoint is complete and on disk. If the save has failed, this raises."""
        save = self._save
        if save.process != os.getpid():
            raise CheckpointError("this save belongs to the process that this one was forked from")
        if not save.done.is_set():
            return False
        if save.error:
            _settle(save)
            raise save.error
        return True

    def wait(self) -> None:
        """Return once the checkpoint is complete and on disk, or raise what the save would have."""
        if not self.is_completed():
            self._save.waiters.append(thread := threading.get_ident())
            try:
                self._save.done.wait()
            finally:
                self._save.waiters.remove(thread)
            self.is_completed()


def _folder_of(path: Any) -> str | None:
    with contextlib.suppress(TypeError, ValueError, OSError):  # The call itself reports these.
        return os.path.normpath(read_path(path))
    return None


def wait_for_earlier(path: Any, *, with_this_threads: bool) -> None:
    """Waits for the saves to that folder.

    Other threads' saves to other folders may be in another order on another rank, so waiting for
    them could deadlock.
    """
    if unsettled := _state.unsettled:
        folder, thread = _folder_of(path), threading.current_thread()
        for each in unsettled:
            if each.folder == folder or (with_this_threads and each.caller is thread):
                each.done.wait()


def find_abandoned() -> _Running | None:
    """A failed save whose task the program has dropped."""
    return next((s for s in _state.unsettled if s.done.is_set() and s.task() is None), None)


def raise_failure(save: _Running) -> None:
    _settle(save)
    text = "this save went ahead, but nothing waited for an earlier one, and "
    raise CheckpointError(text + save.describe_failure()) from save.error


def finish() -> None:
    """Waits for all saves, as the job is about to end."""
    for each in _state.unsettled:
        each.done.wait()
    spare_memory.clear()
