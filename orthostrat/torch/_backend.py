"""Creates `torch.distributed` process groups, when torch asks for one or from an existing Group."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

import orthostrat
from orthostrat import BackendError, Group, _job
from orthostrat._interop import torch_backend_private, torch_devices_private, torch_private
from orthostrat._interop.frameworks import TORCH_BACKEND
from orthostrat._job import settings
from orthostrat.torch._group_base import PythonGroup, as_timedelta, new_group, read_options
from orthostrat.torch._per_device.device_backend import DeviceBackend
from orthostrat.torch._per_device.routing_group import RoutingGroup
from orthostrat.torch._process_group import ProcessGroup


class _LocalStore(dist.Store):  # type: ignore[name-defined,misc]
    """A store within this process, for a world group whose job is already running.

    It raises where a shared store would wait for another rank forever.
    """

    def __init__(self) -> None:
        super().__init__()
        self._values: dict[str, bytes] = {}

    def set(self, key: str, value: Any) -> None:
        self._values[key] = value

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._values[key]

    def add(self, key: str, value: int) -> int:
        total = int(self._values.get(key, 0)) + value
        self._values[key] = str(total).encode()
        return total

    def check(self, keys: list[str]) -> bool:
        return all(key in self._values for key in keys)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        if not self.check(keys):
            raise BackendError(
                "orthostrat initialised torch.distributed, whose store therefore reaches no other "
                "rank; for groups on other backends, call init_process_group first"
            )

    def clone(self) -> _LocalStore:
        return self


# torch's C++ does not keep the Python half of a store alive.
_LOCAL_STORE = _LocalStore()


def _connect_to_store() -> Any:
    return torch_private.own_connection(torch_private.default_store())


def _join_torch_job() -> None:
    _job.join_for_torch(dist.get_rank(), dist.get_world_size(), _connect_to_store)


def _connect_eagerly(group: Group) -> None:
    """As on torch's NCCL, a group with a `device_id` makes its communicator at once."""
    device = torch_backend_private.requested_device()
    carries_cuda = torch_backend_private.requested_backends().get("cuda") == TORCH_BACKEND
    if device and device.type == "cuda" and carries_cuda and torch.cuda.is_available():
        group.connect(device)


def _new_process_group(
    request: torch_private.GroupRequest, nccl_config: Any, on_shutdown: Callable[[], None]
) -> ProcessGroup:
    seconds = request.timeout.total_seconds()
    if settings.variable("ORTHOSTRAT_TIMEOUT") and not torch_backend_private.is_timeout_given():
        seconds = settings.choose_timeout(None)
    group = new_group(request.global_ranks, seconds, nccl_config)
    _connect_eagerly(group)
    return ProcessGroup(group, request.store, nccl_config, on_shutdown)


def _create_world(request: torch_private.GroupRequest, nccl_config: Any) -> ProcessGroup:
    leave = _job.join_for_torch(
        request.rank, len(request.global_ranks), lambda: torch_private.own_connection(request.store)
    )
    try:
        return _new_process_group(request, nccl_config, leave)
    except BaseException:
        leave()
        raise


def _create_ours(request: torch_private.GroupRequest, nccl_config: Any) -> ProcessGroup:
    if not dist.is_initialized():
        return _create_world(request, nccl_config)
    _join_torch_job()
    return _new_process_group(request, nccl_config, lambda: None)


def _create_mixed(
    request: torch_private.GroupRequest, pg_options: Any, backends: dict[str, str]
) -> DeviceBackend | RoutingGroup:
    """Our share of a group whose string names other backends too."""
    is_for_us = isinstance(pg_options, dict) or backends.get("cuda") == TORCH_BACKEND
    nccl_config = read_options(pg_options) if is_for_us else None
    if torch_devices_private.can_register_beside(backends):
        ours = _create_ours(request, nccl_config)
        name, description = torch_backend_private.requested_names()
        ours.setGroupName(name)
        ours.setGroupDesc(description)
        return DeviceBackend(ours)
    others = torch_devices_private.create_others(backends)
    return RoutingGroup(_create_ours(request, nccl_config), others, list(backends))


def create(options: Any, pg_options: Any) -> PythonGroup | DeviceBackend:
    """The backend's factory. torch calls it on each member of a new process group."""
    torch_backend_private.extend_older_torch(PythonGroup)
    request = torch_private.read_group_request(options)
    if isinstance(pg_options, Group):
        return ProcessGroup(pg_options, request.store)
    backends = torch_backend_private.requested_backends()
    if set(backends.values()) - {TORCH_BACKEND}:
        return _create_mixed(request, pg_options, backends)
    made = _create_ours(request, read_options(pg_options))
    if torch_backend_private.CAN_BIND:
        made.bound_device_id = torch_backend_private.requested_device()
    return made


def _init_torch() -> None:
    dist.init_process_group(
        TORCH_BACKEND,
        store=_LOCAL_STORE,
        rank=orthostrat.get_rank(),
        world_size=orthostrat.get_world_size(),
        timeout=as_timedelta(orthostrat.get_group().timeout),
    )


def _first_handle(group: Group) -> Group:
    """Returns the group's oldest handle, so that repeated requests reuse one process group.

    A strategy makes a new handle at each request, and torch never frees a process group.
    """
    try:
        first = orthostrat.get_group(group.id)
    except KeyError:
        return group
    return first if first.timeout == group.timeout else group


def process_group(group: Group) -> dist.ProcessGroup:
    """The group as a `torch.distributed` process group, which shares its communicator.

    It sends nothing, and only members need call it; others get `GroupMember.NON_GROUP_MEMBER`.
    If `torch.distributed` is not initialised, this initialises it on orthostrat.
    """
    if not isinstance(group, Group):
        raise TypeError(f"group must be an orthostrat.Group, not {type(group).__name__}")
    if dist.is_initialized():
        _join_torch_job()
    else:
        _init_torch()
    if not group.is_member():
        return dist.GroupMember.NON_GROUP_MEMBER  # type: ignore[return-value]
    ranks = group.ranks
    if ranks[group.rank] != dist.get_rank() or max(ranks) >= dist.get_world_size():
        raise BackendError(f"{group!r} does not number its ranks as torch.distributed does")
    group = _first_handle(group)
    existing = torch_private.process_group_names()
    for known in existing:
        if isinstance(known, ProcessGroup) and known._group is group:
            return known
    taken = set(existing.values())
    names = (f"{TORCH_BACKEND}-{group.id:x}-{index}" for index in itertools.count())
    made: dist.ProcessGroup = torch_private.add_process_group(
        TORCH_BACKEND,
        ranks,
        group.rank,
        name=next(name for name in names if name not in taken),
        description=group.name,
        options=group,
        timeout=as_timedelta(group.timeout),
    )
    return made
