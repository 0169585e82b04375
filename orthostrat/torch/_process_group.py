"""Implements `torch.distributed.ProcessGroup` on a Group."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from torch import Tensor

from orthostrat import CollectiveTimeoutError, Group, Task
from orthostrat._core import _require_order
from orthostrat._interop import torch_backend_private, torch_private
from orthostrat._interop.frameworks import alias_methods
from orthostrat._interop.torch_backend_private import IS_PROFILING, PROFILER_STATE
from orthostrat.torch import _profiler, _sparse, _transfers
from orthostrat.torch._group_base import GroupBase
from orthostrat.torch._nccl import coalescing
from orthostrat.torch._operands import (
    REDUCTIONS,
    Staging,
    may_share_elements,
    only,
    reduction,
    separate_calls,
    stage_call,
)
from orthostrat.torch._work import FINISHED, CombinedWork, Work, await_callbacks, finished

_UNSET = timedelta(0)
_MILLISECOND = timedelta(milliseconds=1)
# Passed to `_run` as the input of a call with one tensor, which the call writes or only reads.
_IN_PLACE: Any = object()
_ONLY_READ: Any = object()
_REFUSED: Any = object()
_GROUP_METHODS = {
    "allreduce": Group.all_reduce,
    "all_gather_single": Group.all_gather,
    "reduce_scatter_single": Group.reduce_scatter,
}


class ProcessGroup(GroupBase):
    """The methods' names and arguments are torch's. Roots and peers are positions in the group."""

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self._latest_on_gpu: Task | None = None
        self._coalesced: list[Work] | None = None
        self._coalesced_transfers: list[_transfers.Transfer] = []

    def _run(self, options: Any, method: Any, out: Any, tensor: Any, *rest: Any) -> Work:
        """Calls a Group method that takes its output first, with stand-ins if it needs them.

        The method's name is also that of the profiler's event.
        """
        operands = (out,) if tensor is _IN_PLACE or tensor is _ONLY_READ else (out, tensor)
        if PROFILER_STATE[IS_PROFILING] and not _profiler.this_thread.is_recording:
            call = partial(self._run, options, method, out, tensor, *rest)
            return _profiler.record(method.__name__.lstrip("_"), operands[-1], call)
        timeout = options if type(options) is timedelta else getattr(options, "timeout", _UNSET)
        plain = sync = not getattr(options, "asyncOp", True)
        group = self._group
        if timeout > _UNSET:
            # A call's own timeout replaces the group's, even if it is longer.
            plain, group = False, group._with_timeout(timeout.total_seconds())
        staging = None
        try:
            task = method(group, *operands, *rest, sync_op=plain)
        except ValueError:
            task = _REFUSED
        if task is _REFUSED:
            writes = tensor is not _ONLY_READ
            staging, arguments = stage_call(group, operands, rest, writes_first=writes)
            task = method(group, *arguments, sync_op=plain)
        if plain:
            if staging:
                staging.write_back()
            return FINISHED
        result = tensor if out is None else out
        work = self._work(result if isinstance(result, list) else [result], timeout)
        work.posted([task], staging)
        if work.device():
            self._latest_on_gpu = task
        if sync:
            work.wait()
        return work

    def _work(self, outputs: list[Tensor], timeout: timedelta) -> Work:
        work = Work(outputs, self._completer)
        if timeout > _UNSET:
            work.seconds_allowed = timeout.total_seconds()
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def allreduce(self, tensors: Any, opts: Any = None) -> Work:
        tensor = tensors[0] if type(tensors) is list and len(tensors) == 1 else only(tensors)
        # The commonest call takes a short cut, which halves its time. `_run` handles any refusal.
        if not (
            getattr(opts, "asyncOp", True) or opts.timeout > _UNSET or PROFILER_STATE[IS_PROFILING]
        ) and (name := REDUCTIONS.get(hash(opts.reduceOp))):
            try:
                self._group.all_reduce(tensor, name)
                return FINISHED
            except ValueError:
                pass
        op = reduction(opts, tensor)
        if not tensor.is_sparse:
            return self._run(opts, Group.all_reduce, tensor, _IN_PLACE, op)
        if op != "sum":
            raise ValueError(f"a sparse all_reduce can only SUM numbers, but got {op!r}")
        return self._as_one_event("sparse_all_reduce", tensor, self._sum_sparse, tensor, opts)

    def _sum_sparse(self, tensor: Tensor, opts: Any) -> Work:
        if (timeout := getattr(opts, "timeout", _UNSET)) > _UNSET:
            self.barrier(timeout).wait()
        _sparse.all_reduce(self._group, tensor)
        return finished([tensor])

    def _as_one_event(self, name: str, inputs: Any, call: Any, *arguments: Any) -> Work:
        if PROFILER_STATE[IS_PROFILING] and not _profiler.this_thread.is_recording:
            return _profiler.record(name, inputs, partial(call, *arguments))
        work: Work = call(*arguments)
        return work

    def broadcast(self, tensors: Any, opts: Any = 0) -> Work:
        use = _ONLY_READ if _root(opts) == self._group.rank else _IN_PLACE
        return self._run(opts, Group.broadcast, only(tensors), use, _root(opts))

    def reduce(self, tensors: Any, opts: Any = 0) -> Work:
        tensor = only(tensors)
        op = reduction(None if isinstance(opts, int) else opts, tensor)
        use = _IN_PLACE if _root(opts) == self._group.rank else _ONLY_READ
        return self._run(opts, Group.reduce, tensor, use, _root(opts), op)

    def all_gather_single(self, output: Any, input: Tensor, opts: Any = None) -> Work:
        return self._run(opts, Group.all_gather, output, input)

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        return self.all_gather_single(_parts(outputs), only(inputs), opts)

    def reduce_scatter_single(self, output: Tensor, input: Any, opts: Any = None) -> Work:
        return self._run(opts, Group.reduce_scatter, output, input, reduction(opts, output))

    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        return self.reduce_scatter_single(only(outputs), _parts(inputs), opts)

    def gather(self, outputs: Any, inputs: Any, opts: Any = 0) -> Work:
        parts = _parts(outputs) if _root(opts) == self._group.rank else None
        return self._run(opts, Group.gather, parts, only(inputs), _root(opts))

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = 0) -> Work:
        whole = output if _root(opts) == self._group.rank else None
        return self._run(opts, Group.gather, whole, input, _root(opts))

    def scatter(self, outputs: Any, inputs: Any, opts: Any = 0) -> Work:
        parts = _parts(inputs) if _root(opts) == self._group.rank else None
        return self._run(opts, Group.scatter, only(outputs), parts, _root(opts))

    def alltoall(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        return self._run(opts, Group.all_to_all, list(outputs), list(inputs))

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: Sequence[int],
        input_split_sizes: Sequence[int],
        opts: Any = None,
    ) -> Work:
        outputs = _split(output, output_split_sizes, self._group.nranks, "output")
        inputs = _split(input, input_split_sizes, self._group.nranks, "input")
        return self._run(opts, _all_to_all, output, input, outputs, inputs)

    def barrier(self, opts: Any = None) -> Work:
        # As on torch's NCCL, a barrier also waits for the group's and the stream's earlier work.
        if self._latest_on_gpu:
            self._latest_on_gpu.synchronize()
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            devices = getattr(opts, "device_ids", None) or [None]
            torch.cuda.current_stream(devices[0]).synchronize()
        earlier = self._completer.unfinished()
        work = self._run(opts, _barrier, [], _IN_PLACE)
        if getattr(opts, "asyncOp", True):
            work.callbacks += tuple(earlier)
        else:
            await_callbacks(earlier)
        return work

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        """A barrier whose timeout reads as Gloo's does. It always names every rank at fault."""
        if timeout is None or torch_backend_private.is_default_timeout(timeout):
            seconds, limit = self._group.timeout, None
        else:
            seconds, limit = timeout.total_seconds(), max(timeout, _MILLISECOND)
        try:
            self.barrier(limit).wait()
        except CollectiveTimeoutError as error:
            own = self._group.get_global_rank(self._group.rank)
            late = [str(each) for each in error.culprits if each in {*self._group.ranks} - {own}]
            who = f"Rank{'s' * (len(late) > 1)} {', '.join(late)}" if late else "A rank"
            error.args = (
                f"Rank {own} timed out in monitoredBarrier. {who} failed to pass monitoredBarrier "
                f"in {seconds * 1000:.0f} ms: {error}",
            )
            raise

    def _each(self, method: Callable[..., Work], opts: Any, *lists: Sequence[Any]) -> CombinedWork:
        calls = list(zip(*lists, strict=True))
        works = None
        if len(calls) > 1 and all(each.is_cuda and not each.is_sparse for each in lists[-1]):
            works = self._launch_together(_GROUP_METHODS[method.__name__], opts, calls)
        return CombinedWork(works or [method(*call, opts) for call in calls], self._completer)

    def _launch_together(self, method: Any, opts: Any, calls: list[Any]) -> list[Work] | None:
        """`_run` for several calls on CUDA tensors, or None if they must run one by one."""
        timeout = opts if type(opts) is timedelta else getattr(opts, "timeout", _UNSET)
        plain = sync = not getattr(opts, "asyncOp", True)
        group = self._group
        if timeout > _UNSET:
            plain, group = False, group._with_timeout(timeout.total_seconds())
        reduces = method is not Group.all_gather
        listed = [(call, (reduction(opts, call[0]),) if reduces else ()) for call in calls]
        if not (started := coalescing.launch_together(group, method, listed, plain)):
            return None
        works = []
        for (out, *_), (task, staging) in zip(calls, started, strict=True):
            if task:
                works.append(work := self._work(out if isinstance(out, list) else [out], timeout))
                work.posted([task], staging)
                self._latest_on_gpu = task
                if sync:
                    work.wait()
            elif staging:
                staging.write_back()
        return works or [FINISHED]

    def allreduce_coalesced(self, tensors: Any, opts: Any = None) -> Work:
        return self._as_one_event("all_reduce", tensors, self._reduce_each, tensors, opts)

    def _reduce_each(self, tensors: Any, opts: Any) -> Work:
        if len(tensors) < 2 or not may_share_elements(tensors):
            return self._each(self.allreduce, opts, tensors)
        # As on Gloo, all are read before any is written, so a shared element is reduced once.
        staging = Staging()
        copies = [staging.copy(tensor) for tensor in tensors]
        work = self._each(self.allreduce, opts, copies)
        work.copy_back_to(list(tensors), staging)
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def _each_pair(
        self, name: str, method: Callable[..., Work], opts: Any, outputs: Any, inputs: Any
    ) -> Work:
        if len(outputs) != len(inputs):
            raise ValueError(f"there are {len(outputs)} outputs for {len(inputs)} inputs")
        if len(inputs) > 1:
            inputs = separate_calls(outputs, inputs)
        return self._as_one_event(name, inputs, self._each, method, opts, outputs, inputs)

    def all_gather_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        return self._each_pair("all_gather", self.all_gather_single, opts, outputs, inputs)

    def reduce_scatter_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        return self._each_pair("reduce_scatter", self.reduce_scatter_single, opts, outputs, inputs)

    def allgather_coalesced(self, output_lists: Any, inputs: Any, opts: Any = None) -> Work:
        by_input = [list(parts) for parts in zip(*output_lists, strict=True)]
        return self._each_pair("all_gather", self.all_gather_single, opts, by_input, inputs)

    # Other releases of torch use these names.
    gather_into_tensor = gather_single
    alltoall_base = all_to_all_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    def _transfer(self, tensors: Any, peer: int | None, tag: int, sends: bool) -> Work:
        make = partial(self._tags.transfer, only(tensors), peer, tag, sends)
        if self._coalesced is None:
            return _transfers.submit(make)
        transfer = make()
        self._coalesced.append(transfer.work)
        self._coalesced_transfers.append(transfer)
        return transfer.work

    def send(self, tensors: Any, dstRank: int, tag: int = 0) -> Work:
        return self._transfer(tensors, dstRank, tag, True)

    def recv(self, tensors: Any, srcRank: int, tag: int = 0) -> Work:
        return self._transfer(tensors, srcRank, tag, False)

    def recv_anysource(self, tensors: Any, tag: int = 0) -> Work:
        return self._transfer(tensors, None, tag, False)

    def _open_batch(self, device: torch.device) -> None:
        _transfers.withdraw(self._coalesced_transfers)  # They are left from a block that raised.
        self._coalesced, self._coalesced_transfers = [], []

    def _close_batch(self, device: torch.device) -> Work:
        works, transfers = self._coalesced or [], self._coalesced_transfers
        self._coalesced, self._coalesced_transfers = None, []
        _transfers.post(transfers)
        return CombinedWork(works)


alias_methods(ProcessGroup, torch_backend_private.PROCESS_GROUP_METHODS)
torch_private.hide_from_compiler(ProcessGroup)


def _all_to_all(
    group: Group, out: Tensor, tensor: Tensor, out_sizes: list[int], sizes: list[int], sync_op: bool
) -> Any:
    counts, out_counts = _in_rows(sizes, tensor), _in_rows(out_sizes, out)
    return group.all_to_all(out, tensor, counts=counts, out_counts=out_counts, sync_op=sync_op)


def _barrier(group: Group, no_tensors: object, sync_op: bool) -> Any:
    try:
        return group.barrier(sync_op=sync_op)
    except CollectiveTimeoutError as error:
        # Programs park ranks in a barrier during long work, and then need a longer limit.
        error.args = (f"{error} (a longer timeout can be given to the process group)",)
        raise


def _root(options: Any) -> int:
    root: int = getattr(options, "rootRank", options)
    return root


def _parts(tensors: Sequence[Any]) -> list[Tensor]:
    """One tensor for each member, which torch may have wrapped in another list."""
    return list(only(tensors) if tensors and isinstance(tensors[0], list | tuple) else tensors)


def _split(tensor: Tensor, rows: Sequence[int], members: int, side: str) -> list[int]:
    """The number of the tensor's elements that belong to each member."""
    length = len(tensor) if tensor.ndim else 1
    if not len(rows):
        if length % members:
            raise ValueError(f"the {side}'s {length} rows do not divide among {members} members")
        return [tensor.numel() // members] * members
    _require_order(rows, f"{side}_split_sizes")
    if len(rows) != members or sum(rows) != length or min(rows) < 0:
        raise ValueError(
            f"{side}_split_sizes is {list(rows)}, "
            f"but must share out {length} rows among {members} members"
        )
    return [int(count) * tensor.shape[1:].numel() for count in rows]


def _in_rows(sizes: list[int], tensor: Tensor) -> list[int]:
    row = tensor.shape[1:].numel() or 1
    return [size // row for size in sizes]
