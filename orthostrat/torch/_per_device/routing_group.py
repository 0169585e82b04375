"""A mixed process group that passes each call to us or to the other backends, by its device.

It serves where torch cannot take us as one backend among others.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed
from torch import Tensor

from orthostrat._interop import torch_backend_private, torch_devices_private, torch_private
from orthostrat._interop.frameworks import alias_methods
from orthostrat.torch._group_base import PythonGroup
from orthostrat.torch._process_group import ProcessGroup
from orthostrat.torch._work import FINISHED

# Each release of torch has some of these. The first tensor or device in the arguments decides.
_ROUTED = """all_gather_single all_gather_single_coalesced all_to_all_single allgather
    allgather_coalesced allgather_into_tensor_coalesced allreduce allreduce_coalesced alltoall
    alltoall_base broadcast gather gather_into_tensor gather_single recv recv_anysource reduce
    reduce_scatter reduce_scatter_single reduce_scatter_single_coalesced
    reduce_scatter_tensor_coalesced scatter send"""


class RoutingGroup(PythonGroup):
    """The methods' names and arguments are torch's."""

    def __init__(self, ours: ProcessGroup, others: Any, devices: list[str]) -> None:
        """`others` is torch's process group of the other backends. `devices` lists all devices."""
        super().__init__(ours.rank(), ours.size())
        self._ours, self._others = ours, others
        self._groups = dict.fromkeys(devices, ours)
        self._groups |= dict.fromkeys(torch_devices_private.devices_of(others), others)
        device = others.bound_device_id
        if device and (self._groups.get(device.type) is others or torch_backend_private.CAN_BIND):
            self.bound_device_id = device
        # torch's C++ looks up some backends without asking us.
        torch_devices_private.add_backends(self, others)

    def _group_for(self, device: str) -> Any:
        if device not in self._groups:
            raise ValueError(
                f"this process group has no backend for {device} tensors, "
                f"only for {' and '.join(self._groups)}"
            )
        return self._groups[device]

    @property
    def _supported_devices(self) -> list[torch.device]:
        return list(map(torch.device, self._groups))

    def get_backend(self, device: torch.device) -> Any:
        return torch_devices_private.backend_of(self._group_for(device.type), device)

    def barrier(self, opts: Any = None) -> Any:
        device = getattr(opts, "device", None)
        default = "cpu" if "cpu" in self._groups else next(iter(self._groups))
        group = self._group_for(device.type if device else default)
        return (group.barrier() if opts is None else group.barrier(opts)) or FINISHED

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        timeout = torch.distributed.default_pg_timeout if timeout is None else timeout
        self._group_for("cpu").monitored_barrier(timeout, wait_all_ranks)

    def split_group(
        self,
        ranks: Sequence[int],
        timeout: timedelta | None = None,
        opts: Any = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: Sequence[torch.device] | None = None,
    ) -> Any:
        if not hasattr(self._others, "split_group"):
            raise NotImplementedError(f"torch {torch.__version__} cannot split its own backends")
        kept = list(self._groups) if device_types is None else [each.type for each in device_types]
        theirs = [torch.device(each) for each in kept if self._group_for(each) is self._others]
        ours: Any = None
        if len(theirs) < len(kept):
            config = opts if isinstance(opts, dict) else None
            ours = self._ours.split_group(ranks, timeout, config, group_name, group_desc)
        if not theirs:
            return ours
        named: dict[str, Any] = {} if device_types is None else {"device_types": theirs}
        opts = None if isinstance(opts, dict) else opts
        others = self._others.split_group(ranks, timeout, opts, group_name, group_desc, **named)
        return RoutingGroup(ours, others, kept) if ours else others

    def set_timeout(self, timeout: timedelta) -> None:
        self._ours.set_timeout(timeout)
        torch_devices_private.set_timeout(self._others, timeout)

    def abort(self) -> None:
        try:
            self._others.abort()
        finally:
            self._ours.abort()

    def shutdown(self) -> None:
        try:
            self._others.shutdown()
        finally:
            self._ours.shutdown()

    def get_group_store(self) -> Any:
        return self._ours.get_group_store()

    def getGroupName(self) -> str:
        return self._ours.getGroupName()

    def setGroupName(self, name: str) -> None:
        self._ours.setGroupName(name)
        torch_devices_private.set_name(self._others, name)

    def getGroupDesc(self) -> str:
        return self._ours.getGroupDesc()

    def setGroupDesc(self, description: str) -> None:
        self._ours.setGroupDesc(description)
        torch_devices_private.set_description(self._others, description)

    def __repr__(self) -> str:
        return f"<mixed ProcessGroup of {self._ours._group!r}>"


def _find_device(arguments: Iterable[Any]) -> str | None:
    for each in arguments:
        if isinstance(each, Tensor):
            return each.device.type
        if isinstance(each, torch.device):
            return each.type
        if isinstance(each, list | tuple) and (device := _find_device(each)):
            return device
    return None


def _router(name: str) -> Callable[..., Any]:
    def route(self: RoutingGroup, *arguments: Any, **named: Any) -> Any:
        device = _find_device(arguments) or _find_device(named.values())
        group = self._group_for(device) if device else self._ours
        # NCCL returns no work from a blocking call, but torch's C++ expects one from Python.
        return getattr(group, name)(*arguments, **named) or FINISHED

    return route


for _name in (*_ROUTED.split(), *torch_backend_private.PROCESS_GROUP_METHODS):
    if hasattr(torch.distributed.ProcessGroup, _name):
        setattr(RoutingGroup, _name, _router(_name))
alias_methods(RoutingGroup, torch_backend_private.GROUP_BASE_METHODS)
torch_private.hide_from_compiler(RoutingGroup)
