"""torch's sends and receives: their tags, and posting a batch of them together."""

from __future__ import annotations

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

from torch import Tensor

import orthostrat
from orthostrat import Group, Task
from orthostrat._interop import torch_private
from orthostrat.torch._operands import Staging, require_transfers_apart
from orthostrat.torch._work import Work

# A tag is a channel. Those below this stay connected. Any other lasts for one message at first, so
# that a program that numbers its messages does not run out of memory,
LASTING_TAGS = 64
# and stays after this many, so that one with a constant tag does not run out of MPI communicators.
_PASSING_MESSAGES = 16


class Transfer(NamedTuple):
    work: Work
    group: Group
    tensor: Tensor
    peer: int
    sends: bool
    withdraw: Callable[[], None]
    """Gives back its place in the order of messages, if it is never posted."""

    def start(self) -> tuple[Task, Staging | None]:
        method = self.group.send if self.sends else self.group.recv
        try:
            return method(self.tensor, self.peer, sync_op=False), None
        except ValueError:
            pass
        staging = Staging()
        stand_in = (staging.of_input if self.sends else staging.of_output)(self.tensor)
        return method(stand_in, self.peer, sync_op=False), staging


def _start_together(transfers: Sequence[Transfer]) -> list[tuple[Task, Staging | None]]:
    together = orthostrat.batch()
    together.__enter__()
    try:
        started = [transfer.start() for transfer in transfers]
        # The batch itself sees only the stand-ins of staged tensors.
        if len(started) > 1 and any(staging for _, staging in started):
            tensors = [transfer.tensor for transfer in transfers]
            require_transfers_apart(tensors, [not transfer.sends for transfer in transfers])
    except BaseException as error:
        together.__exit__(type(error), error, None)
        raise
    together._leave_running()
    return started


def withdraw(transfers: Sequence[Transfer]) -> None:
    for transfer in transfers:
        transfer.withdraw()


def post(transfers: Sequence[Transfer]) -> None:
    """All of them, or none if one is refused."""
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


class _BatchedWork(Work):
    """What the program holds of one transfer in a batch. It also waits for those it has dropped.

    NCCL makes one work of a batch, so programs keep only `batch_isend_irecv(...).pop()`.
    """

    def __init__(self, work: Work, dropped: list[Work]) -> None:
        super().__init__(work._outputs)
        self.source, self.on_finish = work.source, lambda _: work._finish()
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
    """`batch_isend_irecv` hands its transfers over one by one, which on GPUs would deadlock."""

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


class Tags:
    """Finds the group that carries a tag's messages, and knows which have not finished."""

    def __init__(self, untagged: Group, nccl_config: Any) -> None:
        self._untagged, self._nccl_config = untagged, nccl_config
        self._lasting: dict[object, Group] = {0: untagged}
        self._passing: dict[Work, Group] = {}
        self._uses: Counter[tuple[int, int, bool]] = Counter()
        self._unfinished: dict[Work, Group] = {}
        self._next_sweep = 0
        self._lock = threading.RLock()

    def transfer(self, tensor: Tensor, peer: int, tag: int, sends: bool) -> Transfer:
        work = Work([tensor])
        work.source, work.on_finish = None if sends else peer, self._forget
        with self._lock:
            if len(self._unfinished) >= self._next_sweep:
                self._sweep()
            if 0 <= tag < LASTING_TAGS:
                group = self._lasting.get(tag) or self._keep(
                    tag, self._untagged.ranks, f"tag {tag}"
                )
                transfer = Transfer(work, group, tensor, peer, sends, lambda: self._forget(work))
            else:
                transfer = self._for_one_pair(work, tensor, peer, tag, sends)
            self._unfinished[work] = transfer.group
        return transfer

    def groups(self) -> list[Group]:
        with self._lock:
            return [*self._lasting.values(), *self._passing.values()]

    def idle_groups(self) -> list[Group]:
        """Those whose transfers have all finished, or on a GPU have been waited for."""
        with self._lock:
            self._sweep()
            busy = {group.id for work, group in self._unfinished.items() if work.tasks}
            return [group for group in self.groups() if group.id not in busy]

    def _sweep(self) -> None:
        """Of the transfers that failed, or that nobody waits for."""
        for work in list(self._unfinished):
            if work.is_completed():
                self._forget(work)
        self._next_sweep = 2 * len(self._unfinished) + 1

    def _forget(self, work: Work) -> None:
        with self._lock:
            self._unfinished.pop(work, None)
            if group := self._passing.pop(work, None):
                group.close()

    def _group(self, ranks: list[int], purpose: str) -> Group:
        return orthostrat.new_group(
            ranks,
            keep_order=True,
            channel=f"torch/{purpose}/{self._untagged.id:x}",
            timeout=self._untagged.timeout,
            nccl_config=self._nccl_config,
        )

    def _keep(self, key: object, ranks: list[int], purpose: str) -> Group:
        return self._lasting.setdefault(key, self._group(ranks, purpose))

    def _for_one_pair(
        self, work: Work, tensor: Tensor, peer: int, tag: int, sends: bool
    ) -> Transfer:
        if tensor.is_cuda:
            raise ValueError(f"tag is {tag}, but on GPUs it must be 0 to {LASTING_TAGS - 1}")
        here, there = map(self._untagged.get_global_rank, (self._untagged.rank, peer))
        pair, key = sorted({here, there}), (tag, peer, sends)
        purpose = f"tag {tag}/from {here if sends else there}"
        if self._uses[key] < _PASSING_MESSAGES:
            group = self._passing[work] = self._group(pair, f"{purpose}/{self._uses[key]}")
        else:
            group = self._lasting.get(key) or self._keep(key, pair, purpose)
        self._uses[key] += 1

        def withdraw() -> None:
            with self._lock:
                self._uses[key] -= 1
                self._passing.pop(work, None)
                self._forget(work)

        return Transfer(work, group, tensor, pair.index(there), sends, withdraw)
