"""Implements, on a Group, the process group protocol that `paddle.distributed` calls."""

from __future__ import annotations

import importlib
import sys
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

from orthostrat._core import Group, Task, batch
from orthostrat._errors import BackendError
from orthostrat._interop import paddle_private
from orthostrat._interop.frameworks import alias_methods


class PaddleTask:
    """Paddle expects a task from every call, even from one that has already finished."""

    def __init__(self, task: Task | None) -> None:
        self._task = task

    def wait(self, timeout: timedelta | float | None = None) -> bool:
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        # Paddle passes 0 for "no limit".
        return self._task is None or self._task.wait(seconds or None)

    def is_completed(self) -> bool:
        return self._task is None or self._task.is_completed()

    def is_sync(self) -> bool:
        return self._task is None

    def synchronize(self) -> None:
        if self._task is not None:
            self._task.synchronize()


class _Coalescing(threading.local):
    """This thread's open batches. `Group.process_group` is a new object at each access."""

    def __init__(self) -> None:
        self.blocks: list[tuple[batch, BaseException | None]] = []
        """Each open batch, and the exception that was being handled when it was opened."""


_coalescing = _Coalescing()


def _is_list(tensors: Any) -> bool:
    return isinstance(tensors, list | tuple)


def _is_dense_paddle_tensor(tensor: Any) -> bool:
    return hasattr(tensor, "is_dense") and bool(tensor.is_dense())


def _post_from(inputs: Any, post: Callable[[Any], Task | None]) -> PaddleTask:
    """Posts a call, and retries with copies of the inputs if the group refuses them.

    Paddle's own groups copy a list of inputs, so these may be strided or alias the outputs. A
    refusal comes before anything is sent.
    """
    try:
        return PaddleTask(post(inputs))
    except ValueError:
        if not (_is_list(inputs) and all(map(_is_dense_paddle_tensor, inputs))):
            raise
    return PaddleTask(post([each.detach().clone().contiguous() for each in inputs]))


class ProcessGroup:
    """Roots and peers are positions in the group. Arguments are in the order of Paddle's."""

    def __init__(self, group: Group) -> None:
        self._group = group

    def _open_batch(self) -> None:
        block = batch()
        block.__enter__()
        _coalescing.blocks.append((block, sys.exc_info()[1]))

    def _close_batch(self, tasks: Sequence[PaddleTask] | None = None) -> None:
        if not _coalescing.blocks:
            raise BackendError("_end_coalescing: this thread has not called _start_coalescing")
        block, handled_before = _coalescing.blocks.pop()
        # Paddle calls this from a `finally`. Half a batch would hide the error behind a hang.
        if sys.exc_info()[1] not in (None, handled_before):
            block.__exit__(*sys.exc_info())
        else:
            block._leave_running()

    def _require_same_rank(self, method: str) -> None:
        """Checks Paddle's idea of this process's rank, by which it picks the buffers to pass."""
        paddle = sys.modules.get("paddle")
        rank = self._group.get_global_rank(self._group.rank)
        if paddle and paddle.distributed.get_rank() != rank:
            raise BackendError(
                f"{method}: Paddle takes rank {rank} for rank {paddle.distributed.get_rank()}; "
                "use Paddle's launcher, or set PADDLE_TRAINER_ID to orthostrat.get_rank()"
            )

    def name(self) -> str:
        return self._group.backend

    def rank(self) -> int:
        return self._group.rank

    def size(self) -> int:
        return self._group.nranks

    def all_reduce(self, tensor: Any, op: Any = "sum", sync_op: bool = True) -> PaddleTask:
        return PaddleTask(self._group.all_reduce(tensor, op, sync_op=sync_op))

    def broadcast(self, tensor: Any, src: int, sync_op: bool = True) -> PaddleTask:
        # With a wrong rank, that function would unpickle memory that no rank has filled.
        if paddle_private.is_in_broadcast_object_list():
            self._require_same_rank("broadcast_object_list")
        return PaddleTask(self._group.broadcast(tensor, src, sync_op=sync_op))

    def reduce(self, tensor: Any, dst: int, op: Any = "sum", sync_op: bool = True) -> PaddleTask:
        return PaddleTask(self._group.reduce(tensor, dst, op, sync_op=sync_op))

    def all_gather_into_tensor(self, out: Any, tensor: Any, sync_op: bool = True) -> PaddleTask:
        return PaddleTask(self._group.all_gather(out, tensor, sync_op=sync_op))

    def all_gather_partial(self, out: Any, tensor: Any, num: int, id: int) -> PaddleTask:
        return PaddleTask(self._group.all_gather_partial(out, tensor, num, id))

    def reduce_scatter(
        self, out: Any, tensor: Any, op: Any = "sum", sync_op: bool = True
    ) -> PaddleTask:
        return _post_from(
            tensor, lambda parts: self._group.reduce_scatter(out, parts, op, sync_op=sync_op)
        )

    def all_to_all(self, out: Any, tensor: Any, sync_op: bool = True) -> PaddleTask:
        return _post_from(tensor, lambda parts: self._group.all_to_all(out, parts, sync_op=sync_op))

    def all_to_all_single(
        self,
        out: Any,
        tensor: Any,
        out_sizes: Sequence[int],
        in_sizes: Sequence[int],
        sync_op: bool = True,
    ) -> PaddleTask:
        if not out_sizes and not in_sizes:
            return self.all_to_all(out, tensor, sync_op)
        size = self.size()
        counts = in_sizes or [tensor.shape[0] // size] * size
        out_counts = out_sizes or [out.shape[0] // size] * size
        return PaddleTask(
            self._group.all_to_all(
                out, tensor, counts=counts, out_counts=out_counts, sync_op=sync_op
            )
        )

    def gather(
        self, tensor: Any, out: Any, dst: int, sync_op: bool = True, use_calc_stream: bool = False
    ) -> PaddleTask:
        self._require_same_rank("gather")
        return PaddleTask(self._group.gather(out, tensor, dst, sync_op=sync_op or use_calc_stream))

    def scatter_tensor(self, out: Any, tensor: Any, src: int, sync_op: bool = True) -> PaddleTask:
        self._require_same_rank("scatter")
        return _post_from(
            tensor, lambda parts: self._group.scatter(out, parts, src, sync_op=sync_op)
        )

    def send(self, tensor: Any, dst: int, sync_op: bool = True) -> PaddleTask:
        return PaddleTask(self._group.send(tensor, dst, sync_op=sync_op))

    def recv(self, tensor: Any, src: int, sync_op: bool = True) -> PaddleTask:
        return PaddleTask(self._group.recv(tensor, src, sync_op=sync_op))

    def send_partial(
        self, tensor: Any, dst: int, num: int, id: int, sync_op: bool = True
    ) -> PaddleTask:
        return PaddleTask(self._group.send_partial(tensor, dst, num, id, sync_op=sync_op))

    def recv_partial(
        self, tensor: Any, src: int, num: int, id: int, sync_op: bool = True
    ) -> PaddleTask:
        return PaddleTask(self._group.recv_partial(tensor, src, num, id, sync_op=sync_op))

    def barrier(self, device_id: int = -1) -> PaddleTask:
        # Paddle's barrier also waits for the device, which is always the current one.
        if device_id >= 0 and (paddle := sys.modules.get("paddle")):
            paddle.device.synchronize()
        return PaddleTask(self._group.barrier())

    def eager_connect(self) -> None:
        self._group.connect(importlib.import_module("paddle").zeros([1]).place)

    def eager_connect_ring_exchange(self) -> None:
        zeros, rank, size = importlib.import_module("paddle").zeros, self.rank(), self.size()
        with batch():
            self._group.send(zeros([1]), (rank + 1) % size)
            self._group.recv(zeros([1]), (rank - 1) % size)

    all_to_all_tensor = all_to_all
    reduce_scatter_tensor = reduce_scatter

    # Paddle's older overloads have no sync_op and take the input first. Fleet still calls them.

    def all_gather(self, first: Any, second: Any, sync_op: bool | None = None) -> PaddleTask:
        if sync_op is None and not _is_list(first):
            return self.all_gather_into_tensor(second, first, sync_op=False)
        return self.all_gather_into_tensor(first, second, sync_op is None or sync_op)

    def scatter(self, first: Any, second: Any, src: int, sync_op: bool | None = None) -> PaddleTask:
        if sync_op is None and not _is_list(second):
            return self.scatter_tensor(second, first, src)
        return self.scatter_tensor(first, second, src, sync_op is None or sync_op)

    def alltoall(self, tensor: Any, out: Any) -> PaddleTask:
        return self.all_to_all(out, tensor)

    def alltoall_single(
        self, tensor: Any, out: Any, in_sizes: Sequence[int], out_sizes: Sequence[int]
    ) -> PaddleTask:
        return self.all_to_all_single(out, tensor, out_sizes, in_sizes)

    allreduce = all_reduce

    # A synchronous call already runs on the calculation stream.
    all_gather_on_calc_stream = all_gather_into_tensor_on_calc_stream = all_gather_into_tensor
    all_gather_partial_on_calc_stream = all_gather_partial
    all_reduce_on_calc_stream = all_reduce
    all_to_all_on_calc_stream = all_to_all_tensor_on_calc_stream = all_to_all
    all_to_all_single_on_calc_stream = all_to_all_single
    broadcast_on_calc_stream = broadcast
    recv_on_calc_stream = recv
    recv_partial_on_calc_stream = recv_partial
    reduce_on_calc_stream = reduce
    reduce_scatter_on_calc_stream = reduce_scatter_tensor_on_calc_stream = reduce_scatter
    scatter_on_calc_stream = scatter_tensor_on_calc_stream = scatter_tensor
    send_on_calc_stream = send
    send_partial_on_calc_stream = send_partial


alias_methods(ProcessGroup, paddle_private.PROCESS_GROUP_METHODS)
