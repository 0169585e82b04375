"""A process group of ours, as the backend of some devices in torch's C++.

It needs torch 2.16. Earlier releases have no such class for Python, or hide its works behind ones
whose `is_completed()` is never true.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch

from orthostrat._interop import torch_backend_private, torch_devices_private, torch_private
from orthostrat._interop.frameworks import TORCH_BACKEND, alias_methods

# These take the same arguments on a backend as on a process group.
_COLLECTIVES = """all_gather_single all_gather_single_coalesced all_to_all_single allgather
    allgather_coalesced allreduce allreduce_coalesced alltoall barrier broadcast gather
    gather_single reduce reduce_scatter reduce_scatter_single reduce_scatter_single_coalesced
    scatter"""
_OTHER_METHODS = """abort deregister_mem_pool recv recv_anysource register_mem_pool send set_timeout
    shutdown"""
# A batch is the same on every device.
_ANY_DEVICE = torch.device("cpu")
_Base: Any = torch_devices_private.Backend


class DeviceBackend(_Base):  # type: ignore[misc]
    """The methods' names and arguments are torch's."""

    supports_splitting = True

    def __init__(self, ours: Any) -> None:
        super().__init__(ours.rank(), ours.size())
        self._ours, self._collectives = ours, 0

    @property
    def supports_coalescing(self) -> bool:
        return bool(self._ours.supports_coalescing)

    @property
    def options(self) -> Any:
        return _Base.Options(TORCH_BACKEND, self._ours.get_timeout())

    @property
    def mem_allocator(self) -> Any:
        return self._ours.mem_allocator

    def getBackendName(self) -> str:
        return TORCH_BACKEND

    def _count_collectives(self) -> int:
        """The members compare this number under `TORCH_DISTRIBUTED_DEBUG=DETAIL`."""
        return self._collectives

    def allreduce_sparse(self, tensors: Any, opts: Any) -> Any:
        return self.allreduce(tensors, opts)

    def start_coalescing(self) -> None:
        self._ours._open_batch(_ANY_DEVICE)

    def end_coalescing(self) -> Any:
        return self._ours._close_batch(_ANY_DEVICE)

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool = False) -> None:
        timeout = getattr(opts, "timeout", opts)
        is_given = torch_backend_private.is_timeout_given("monitored_barrier")
        self._ours.monitored_barrier(timeout if is_given and timeout >= timedelta(0) else None)

    def split(self, store: Any, ranks: Sequence[int], opts: Any) -> DeviceBackend | None:
        is_given = torch_backend_private.is_timeout_given("split_group")
        timeout = torch_devices_private.timeout_of(opts) if is_given else None
        child = self._ours.split_group(ranks, timeout, None, opts.group_name, opts.group_desc)
        return DeviceBackend(child) if child else None

    def perform_nocolor_split(self, device: torch.device) -> None:
        """torch calls this on the ranks outside a new group, from which we need nothing."""


def _forwarder(name: str, is_collective: bool) -> Callable[..., Any]:
    def forward(self: DeviceBackend, *arguments: Any, **named: Any) -> Any:
        self._collectives += is_collective
        return getattr(self._ours, name)(*arguments, **named)

    return forward


for _name in _COLLECTIVES.split():
    setattr(DeviceBackend, _name, _forwarder(_name, is_collective=True))
for _name in _OTHER_METHODS.split():
    setattr(DeviceBackend, _name, _forwarder(_name, is_collective=False))
alias_methods(DeviceBackend, torch_devices_private.DEVICE_BACKEND_METHODS)
torch_private.hide_from_compiler(DeviceBackend)
