"""Registers the segments of torch's memory pools with a group's NCCL communicator."""

from __future__ import annotations

import functools
from typing import Any

import torch

from orthostrat import Group, _core


@functools.cache
def allocator() -> Any:
    """For `torch.cuda.MemPool`. It is cached because a pool does not keep its allocator alive."""
    _core._check_registration()
    names = "orthostrat_nccl_allocate", "orthostrat_nccl_free"
    plugged: Any = torch.cuda.memory.CUDAPluggableAllocator(_core.__file__, *names)
    return plugged.allocator()


class RegisteredPools:
    """One group's pools. Each is kept alive, so that no segment is freed while it is registered."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._addresses: dict[Any, list[int]] = {}

    def register(self, pool: Any) -> None:
        """Registers the pool's new segments on all members, or on none."""
        known = self._addresses.get(pool, [])
        segments = pool.snapshot()
        device = segments[0]["device"] if segments else torch.cuda.current_device()
        ranges = tuple(
            (each["address"], each["total_size"])
            for each in segments
            if each["address"] not in known
        )
        if self._group.nranks > 1 and _core._register_buffers(self._group, device, ranges):
            known += [address for address, _ in ranges]
        self._addresses[pool] = known

    def deregister(self, pool: Any) -> None:
        if pool not in self._addresses:
            raise RuntimeError("this memory pool is not registered with the process group")
        for address in self._addresses[pool]:
            _core._deregister_buffer(self._group, address)
        del self._addresses[pool]

    def clear(self) -> None:
        """For a group that has been closed."""
        self._addresses.clear()
