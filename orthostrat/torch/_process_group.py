"""Implements `torch.distributed.ProcessGroup` on a Group."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed
from torch import Tensor

from orthostrat import Group, Task
from orthostrat._core import _require_order
from orthostrat._interop import torch_private
from orthostrat._interop.frameworks import TORCH_BACKEND, alias_methods
from orthostrat.torch import _transfers
from orthostrat.torch._devices import takes_cpu_tensors
from orthostrat.torch._operands import Staging, may_share_elements, only, reduction, separate_calls
from orthostrat.torch._tags import TagChannels
from orthostrat.torch._work import CombinedWork, FutureCompleter, Work, await_callbacks, finished

_FINISHED = finished()
_UNSET = timedelta(0)
# Passed to `_run` as the input of a call with one tensor, which the call writes or only reads.
_IN_PLACE: Any = object()
_ONLY_READ: Any = object()
# torch's stubs lack the constructor for subclasses, and have overloads that we serve in one method.
_Base: Any = torch.distributed.ProcessGroup


class ProcessGroup(_Base):  # type: ignore[misc]
    """The methods' names and arguments are torch's. Roots and peers are positions in the group."""

    # torch reads these from a device's backend, which here is the process group itself.
    supports_splitting = supports_shrinking = supports_tensor_alloc = False
    supports_time_estimate = False

    @property
    def supports_coalescing(self) -> bool:
        """False inside `batch_isend_irecv`, so that it returns one work for each transfer.

        From torch 2.14 on, it would return one work for the whole batch.
        """
        return torch_private.find_batch_call() is None

    def __init__(
        self, group: Group, nccl_config: Any = None, on_shutdown: Callable[[], None] | None = None
    ) -> None:
        """Without `on_shutdown`, the caller owns the group, and it is never closed here."""
        super().__init__(group.rank, group.nranks)
        self._group, self._on_shutdown = group, on_shutdown
        self._tags = TagChannels(group, nccl_config)
        self._completer = FutureCompleter()
        self._latest_on_gpu: Task | None = None
        self._name = self._description = ""
        self._coalesced: list[Work] | None = None
        self._coalesced_transfers: list[_transfers.Transfer] = []

    def _run(
        self, options: Any, method: Any, out: Any, tensor: Any, *rest: Any, **named: Any
    ) -> Work:
        """Calls a Group method that takes its output first, with stand-ins if it needs them."""
        timeout = options if type(options) is timedelta else getattr(options, "timeout", _UNSET)
        sync = not getattr(options, "asyncOp", True)
        named["sync_op"] = plain = sync and timeout <= _UNSET
        operands = (out,) if tensor is _IN_PLACE or tensor is _ONLY_READ else (out, tensor)
        staging = None
        try:
            task = method(*operands, *rest, **named)
        except ValueError:
            staging = Staging()
        if staging:
            first = staging.of_input(out) if tensor is _ONLY_READ else staging.of_output(out)
            task = method(first, *map(staging.of_input, operands[1:]), *rest, **named)
        if plain:
            if staging:
                staging.write_back()
            return _FINISHED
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
        work.seconds_allowed = timeout.total_seconds() if timeout > _UNSET else None
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def allreduce(self, tensors: Any, opts: Any = None) -> Work:
        tensor = only(tensors)
        return self._run(opts, self._group.all_reduce, tensor, _IN_PLACE, reduction(opts, tensor))

    def broadcast(self, tensors: Any, opts: Any = 0) -> Work:
        use = _ONLY_READ if _root(opts) == self._group.rank else _IN_PLACE
        return self._run(opts, self._group.broadcast, only(tensors), use, _root(opts))

    def reduce(self, tensors: Any, opts: Any = 0) -> Work:
        tensor = only(tensors)
        op = reduction(None if isinstance(opts, int) else opts, tensor)
        use = _IN_PLACE if _root(opts) == self._group.rank else _ONLY_READ
        return self._run(opts, self._group.reduce, tensor, use, _root(opts), op)

    def all_gather_single(self, output: Any, input: Tensor, opts: Any = None) -> Work:
        return self._run(opts, self._group.all_gather, output, input)

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        return self.all_gather_single(_parts(outputs), only(inputs), opts)

    def reduce_scatter_single(self, output: Tensor, input: Any, opts: Any = None) -> Work:
        return self._run(opts, self._group.reduce_scatter, output, input, reduction(opts, output))

    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        return self.reduce_scatter_single(only(outputs), _parts(inputs), opts)

    def gather(self, outputs: Any, inputs: Any, opts: Any = 0) -> Work:
        parts = _parts(outputs) if _root(opts) == self._group.rank else None
        return self._run(opts, self._group.gather, parts, only(inputs), _root(opts))

    def scatter(self, outputs: Any, inputs: Any, opts: Any = 0) -> Work:
        parts = _parts(inputs) if _root(opts) == self._group.rank else None
        return self._run(opts, self._group.scatter, only(outputs), parts, _root(opts))

    def alltoall(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        return self._run(opts, self._group.all_to_all, list(outputs), list(inputs))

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
        return self._run(opts, self._exchange, output, input, outputs, inputs)

    def _exchange(
        self, out: Tensor, tensor: Tensor, out_sizes: list[int], sizes: list[int], sync_op: bool
    ) -> Any:
        counts, out_counts = _in_rows(sizes, tensor), _in_rows(out_sizes, out)
        return self._group.all_to_all(
            out, tensor, counts=counts, out_counts=out_counts, sync_op=sync_op
        )

    def barrier(self, opts: Any = None) -> Work:
        # As on torch's NCCL, a barrier also waits for the group's and the stream's earlier work.
        if self._latest_on_gpu:
            self._latest_on_gpu.synchronize()
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            devices = getattr(opts, "device_ids", None) or [None]
            torch.cuda.current_stream(devices[0]).synchronize()
        earlier = self._completer.unfinished()
        work = self._run(opts, lambda _, **mode: self._group.barrier(**mode), [], _IN_PLACE)
        if getattr(opts, "asyncOp", True):
            work.callbacks += earlier
        else:
            await_callbacks(earlier)
        return work

    def _each(self, method: Callable[..., Work], opts: Any, *lists: Sequence[Any]) -> Work:
        works = [method(*operands, opts) for operands in zip(*lists, strict=True)]
        return CombinedWork(works, self._completer)

    def allreduce_coalesced(self, tensors: Any, opts: Any = None) -> Work:
        if len(tensors) < 2 or not may_share_elements(tensors):
            return self._each(self.allreduce, opts, tensors)
        # As on Gloo, all are read before any is written, so a shared element is reduced once.
        staging = Staging()
        combined = self._each(self.allreduce, opts, [staging.copy(tensor) for tensor in tensors])
        work = self._work(list(tensors), timedelta(seconds=combined.seconds_allowed or 0))
        work.posted(combined.tasks or (), staging)
        return work

    def _each_pair(self, method: Callable[..., Work], opts: Any, outputs: Any, inputs: Any) -> Work:
        if len(outputs) != len(inputs):
            raise ValueError(f"there are {len(outputs)} outputs for {len(inputs)} inputs")
        if len(inputs) > 1:
            inputs = separate_calls(outputs, inputs)
        return self._each(method, opts, outputs, inputs)

    def all_gather_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        return self._each_pair(self.all_gather_single, opts, outputs, inputs)

    def reduce_scatter_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        return self._each_pair(self.reduce_scatter_single, opts, outputs, inputs)

    def allgather_coalesced(self, output_lists: Any, inputs: Any, opts: Any = None) -> Work:
        by_input = [list(parts) for parts in zip(*output_lists, strict=True)]
        return self._each_pair(self.all_gather_single, opts, by_input, inputs)

    # torch renamed these methods in 2.13.
    alltoall_base = all_to_all_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    def _transfer(self, tensors: Any, peer: int, tag: int, sends: bool) -> Work:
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
        raise ValueError("orthostrat cannot receive from any source; give src")

    def _open_batch(self, device: torch.device) -> None:
        _transfers.withdraw(self._coalesced_transfers)  # They are left from a block that raised.
        self._coalesced, self._coalesced_transfers = [], []

    def _close_batch(self, device: torch.device) -> Work:
        works, transfers = self._coalesced or [], self._coalesced_transfers
        self._coalesced, self._coalesced_transfers = None, []
        _transfers.post(transfers)
        return CombinedWork(works)

    def set_timeout(self, timeout: timedelta) -> None:
        raise ValueError("orthostrat cannot set_timeout; give the timeout when making the group")

    def abort(self) -> None:
        for group in self._tags.groups():
            group._abort()
        self.shutdown()

    def shutdown(self) -> None:
        # Closing a busy group would wait for a peer that may never come. Such a group is left to
        # the job's shutdown, which has a time limit.
        for group in self._tags.idle_groups():
            if group is not self._group:
                group.close()
            elif self._on_shutdown:
                group.close()
                await_callbacks(self._completer.unfinished())
        if self._on_shutdown:
            self._on_shutdown()

    @property
    def _supported_devices(self) -> list[torch.device]:
        """Lists the CPU only if the group takes CPU tensors: torch would send objects there."""
        cpu, cuda = torch.device("cpu"), torch.device("cuda")
        if not torch.cuda.is_available():
            return [cpu]
        return [cpu, cuda] if takes_cpu_tensors(self._group) else [cuda]

    def _backend_for_device(self, device: torch.device) -> Any:
        return self

    def getBackendName(self) -> str:
        return TORCH_BACKEND

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def __repr__(self) -> str:
        return f"<ProcessGroup of {self._group!r}>"


alias_methods(ProcessGroup, torch_private.PROCESS_GROUP_METHODS)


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
