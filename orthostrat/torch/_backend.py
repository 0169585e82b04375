"""Makes process groups: when torch asks for one, and from a Group."""

from __future__ import annotations

import itertools
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore
from torch.distributed import distributed_c10d

import orthostrat
from orthostrat import BackendError, Group, _job
from orthostrat._torch_plugin import NAME
from orthostrat.torch import _callers
from orthostrat.torch._process_group import ProcessGroup


class _LoneStore(Store):
    """For a world whose job exists already. It raises where another store would wait for ever."""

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
                "rank; for groups on other back ends, call init_process_group first"
            )

    def clone(self) -> _LoneStore:
        return self


# torch's C++ does not keep the Python half of a store alive.
_LONE_STORE = _LoneStore()


def _refuse_mixture() -> None:
    """torch would quietly give us the other back end's device too."""
    call = _callers.find("_new_process_group_helper")
    backend = str(call.f_locals["backend"]) if call else NAME
    if any(entry.rpartition(":")[2] != NAME for entry in backend.lower().split(",")):
        raise ValueError(
            f"backend is {backend!r}, but orthostrat cannot share a process group with another "
            f"back end; {NAME!r} alone serves both CPUs and GPUs"
        )


def _own_connection(store: Any) -> Any:
    """So that no wait of torch's on a TCP store holds up our mail."""
    innermost = store
    while isinstance(innermost, PrefixStore):
        innermost = innermost.underlying_store
    can_clone = isinstance(innermost, TCPStore) and hasattr(store, "clone")
    return store.clone() if can_clone else store


def default_store() -> Any:
    return _own_connection(distributed_c10d._get_default_store())


def _join_torchs_job() -> None:
    _job.join_for_torch(dist.get_rank(), dist.get_world_size(), default_store)


def _new_group(options: Any, nccl_config: Any) -> Group:
    ranks = tuple(options.global_ranks_in_group or range(options.group_size))
    return orthostrat.new_group(
        ranks,
        keep_order=True,
        channel=f"torch/{_job.count_torch_group(ranks)}",
        timeout=options.timeout.total_seconds(),
        nccl_config=nccl_config,
    )


def _create_world(options: Any, nccl_config: Any) -> ProcessGroup:
    leave = _job.join_for_torch(
        options.group_rank, options.group_size, lambda: _own_connection(options.store)
    )
    try:
        return ProcessGroup(_new_group(options, nccl_config), nccl_config, on_shutdown=leave)
    except BaseException:
        leave()
        raise


def create(options: Any, pg_options: Any) -> ProcessGroup:
    """What torch calls for each process group of ours, on its members."""
    if isinstance(pg_options, Group):
        return ProcessGroup(pg_options)
    if not (pg_options is None or isinstance(pg_options, dict)):
        raise ValueError(
            f"orthostrat cannot honour pg_options of type {type(pg_options).__qualname__}; "
            "give None, or a dict as for nccl_config"
        )
    _refuse_mixture()
    if not dist.is_initialized():
        return _create_world(options, pg_options)
    _join_torchs_job()
    return ProcessGroup(_new_group(options, pg_options), pg_options, on_shutdown=lambda: None)


def _init_torch() -> None:
    dist.init_process_group(
        NAME,
        store=_LONE_STORE,
        rank=orthostrat.get_rank(),
        world_size=orthostrat.get_world_size(),
        timeout=_as_timedelta(orthostrat.get_group().timeout),
    )


def _as_timedelta(seconds: float) -> timedelta:
    return timedelta(seconds=min(seconds, 10**9))


def _first_handle(group: Group) -> Group:
    """A strategy makes a new handle at each request, and torch keeps every process group."""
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
        _join_torchs_job()
    else:
        _init_torch()
    world: Any = distributed_c10d._world
    if not group.is_member():
        return dist.GroupMember.NON_GROUP_MEMBER  # type: ignore[return-value]
    ranks = group.ranks
    if ranks[group.rank] != dist.get_rank() or max(ranks) >= dist.get_world_size():
        raise BackendError(f"{group!r} does not number its ranks as torch.distributed does")
    group = _first_handle(group)
    for known in world.pg_names:
        if isinstance(known, ProcessGroup) and known._group is group:
            return known
    taken = set(world.pg_names.values())
    names = (f"{NAME}-{group.id:x}-{index}" for index in itertools.count())
    make: Any = distributed_c10d._new_process_group_helper
    made: dist.ProcessGroup = make(
        group.nranks,
        group.rank,
        ranks,
        NAME,
        distributed_c10d._get_default_store(),
        next(name for name in names if name not in taken),
        group,
        timeout=_as_timedelta(group.timeout),
        group_desc=group.name,
    )[0]
    world.pg_group_ranks[made] = {rank: position for position, rank in enumerate(ranks)}
    return made
