"""A Group behind the protocol through which `paddle.distributed` calls a process group."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

from orthostrat._core import Group, Task, batch
from orthostrat._errors import BackendError


class PaddleTask:
    """Paddle gets a task from every call, also from one that has finished."""

    def __init__(self, task: Task | None) -> None:
        self._task = task

    def wait(self, timeout: float | None = None) -> bool:
        # Paddle passes 0 for "no limit".
        return self._task is None or self._task.wait(timeout or None)

    def is_completed(self) -> bool:
        return self._task is None or self._task.is_completed()

    def is_sync(self) -> bool:
        return self._task is None

    def synchronize(self) -> None:
        if self._task is not None:
            self._task.synchronize()


class ProcessGroup:
    """Roots and peers are positions in the group, and Paddle passes everything by position."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._batch = batch()

    def __getattr__(self, name: str) -> Callable[..., PaddleTask]:
        # A synchronous call already runs on the calculation stream.
        plain = name.removesuffix("_on_calc_stream")
        if plain == name:
            raise AttributeError(f"orthostrat's process group has no attribute {name!r}")
        method: Callable[..., PaddleTask] = getattr(self, plain)
        return method

    def _start_coalescing(self) -> None:
        self._batch.__enter__()

    def _end_coalescing(self, tasks: Sequence[PaddleTask] = ()) -> None:
        self._batch.__exit__(None, None, None)

    def _require_paddles_rank(self, method: str) -> None:
        """Paddle decides by its own idea of this process's rank which buffers it passes on."""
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
        return PaddleTask(self._group.broadcast(tensor, src, sync_op=sync_op))

    def reduce(self, tensor: Any, dst: int, op: Any = "sum", sync_op: bool = True) -> PaddleTask:
        return PaddleTask(self._group.reduce(tensor, dst, op, sync_op=sync_op))

    def all_gather(self, out: Any, tensor: Any, sync_op: bool = True) -> PaddleTask:
        return PaddleTask(self._group.all_gather(out, tensor, sync_op=sync_op))

    def all_gather_partial(self, out: Any, tensor: Any, num: int, id: int) -> PaddleTask:
        return PaddleTask(self._group.all_gather_partial(out, tensor, num, id))

    def reduce_scatter(
        self, out: Any, tensor: Any, op: Any = "sum", sync_op: bool = True
    ) -> PaddleTask:
        return PaddleTask(self._group.reduce_scatter(out, tensor, op, sync_op=sync_op))

    def all_to_all(self, out: Any, tensor: Any, sync_op: bool = True) -> PaddleTask:
        return PaddleTask(self._group.all_to_all(out, tensor, sync_op=sync_op))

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
        self._require_paddles_rank("gather")
        return PaddleTask(self._group.gather(out, tensor, dst, sync_op=sync_op or use_calc_stream))

    def scatter(self, out: Any, tensor: Any, src: int, sync_op: bool = True) -> PaddleTask:
        self._require_paddles_rank("scatter")
        return PaddleTask(self._group.scatter(out, tensor, src, sync_op=sync_op))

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
        return PaddleTask(self._group.barrier())

    all_gather_into_tensor = all_gather
    reduce_scatter_tensor = reduce_scatter
    all_to_all_tensor = all_to_all
    scatter_tensor = scatter
