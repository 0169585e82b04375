"""Posts `torch.distributed`'s sends and receives, singly or as a batch."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import NamedTuple

from torch import Tensor

import orthostrat
from orthostrat import Group, Task
from orthostrat._interop import torch_private
from orthostrat._interop.torch_backend_private import IS_PROFILING, PROFILER_STATE
from orthostrat.torch import _profiler
from orthostrat.torch._operands import Staging, require_disjoint_transfers
from orthostrat.torch._work import Work


class Transfer(NamedTuple):
    work: Work
    group: Group
    tensor: Tensor
    peer: int | None
    """None for a receive from any member."""
    sends: bool
    withdraw: Callable[[], None]
    """Releases the transfer's place in the order of messages, if it is never posted."""

    def start(self) -> tuple[Task, Staging | None]:
        try:
            return self._start_on(self.tensor), None
        except ValueError:
            pass
        staging = Staging()
        stand_in = (staging.of_input if self.sends else staging.of_output)(self.tensor)
        return self._start_on(stand_in), staging

    def _start_on(self, tensor: Tensor) -> Task:
        if self.peer is None:
            return self.group._recv_any(tensor)
        method = self.group.send if self.sends else self.group.recv
        return method(tensor, self.peer, sync_op=False)

    def start_event(self) -> object:
        name = "send" if self.sends else "recvAnySource" if self.peer is None else "recv"
        return _profiler.start(name, self.tensor)


def _start_together(transfers: Sequence[Transfer]) -> list[tuple[Task, Staging | None]]:
    batch = orthostrat.batch()
    batch.__enter__()
    try:
        started = [transfer.start() for transfer in transfers]
        # The batch itself sees only the stand-ins of staged tensors.
        if len(started) > 1 and any(staging for _, staging in started):
            tensors = [transfer.tensor for transfer in transfers]
            require_disjoint_transfers(tensors, [not transfer.sends for transfer in transfers])
    except BaseException as error:
        batch.__exit__(type(error), error, None)
        raise
    batch._leave_running()
    return started


def withdraw(transfers: Sequence[Transfer]) -> None:
    for transfer in transfers:
        transfer.withdraw()


def post(transfers: Sequence[Transfer]) -> None:
    """Posts all of the transfers, or none if one is refused."""
    events = [each.start_event() for each in transfers] if PROFILER_STATE[IS_PROFILING] else None
    try:
        started = _start_together(transfers)
    except (TypeError, ValueError):
        withdraw(transfers)
        raise
    # torch's NCCL makes one work of a batch, so programs for GPUs may wait for any one of ours.
    pairs = list(zip(transfers, started, strict=True))
    on_gpus = [task for transfer, (task, _) in pairs if transfer.tensor.is_cuda]
    for transfer, (task, staging) in pairs:
        transfer.work.posted(on_gpus if transfer.tensor.is_cuda else [task], staging)
        if transfer.peer is None:
            transfer.work.source = task._source
    if events:
        for event, transfer in zip(events, transfers, strict=True):
            _profiler.end_with(event, transfer.work)


class _BatchedWork(Work):
    """The work of one transfer in a batch. It also waits for works that the program has dropped.

    torch's NCCL returns one work for a batch, so programs keep only `batch_isend_irecv(...).pop()`.
    """

    def __init__(self, work: Work, dropped: list[Work]) -> None:
        super().__init__(work._outputs)
        self.source, self.on_finish = work.source and work.source_rank, lambda _: work._finish()
        self._work, self._dropped = work, dropped
        self._drop = weakref.finalize(self, dropped.append, work)
        self._drop.atexit = False

    def _posted_tasks(self) -> Sequence[Task]:
        return self._work._posted_tasks()

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._drop.detach()
        for work in list(self._dropped):
            work.wait(timeout)
        return super().wait(timeout)

    def exception(self) -> Exception | None:
        return next(filter(None, (work.exception() for work in (*self._dropped, self._work))), None)

    def _poll(self) -> bool | None:
        outcomes = {work._poll() for work in (*self._dropped, self._work)}
        return False if False in outcomes else None if None in outcomes else True


class _Batch(threading.local):
    """Collects the transfers of one `batch_isend_irecv` call, and posts them after the last.

    torch hands them over one by one, and posting them that way would deadlock on GPUs.
    """

    def __init__(self) -> None:
        self.call: object = None
        self.transfers: list[Transfer] = []
        self.dropped: list[Work] = []

    def submit(self, make: Callable[[], Transfer]) -> Work:
        call = torch_private.find_batch_call()
        if call is not self.call:  # An exception has ended the last call early.
            withdraw(self.transfers)
            self.call, self.transfers, self.dropped = call, [], []
        self.transfers.append(transfer := make())
        is_batched = call and not transfer.tensor.is_cuda
        work = _BatchedWork(transfer.work, self.dropped) if is_batched else transfer.work
        if not call or len(self.transfers) == torch_private.batch_length(call):
            whole, self.call, self.transfers, self.dropped = self.transfers, None, [], []
            post(whole)
        return work


submit = _Batch().submit
torch_private.hide_from_compiler(_BatchedWork)
