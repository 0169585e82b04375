"""What a process group does besides communicating: its names, timeout, splitting and shutdown."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed

import orthostrat
from orthostrat import Group, _job
from orthostrat._interop import torch_backend_private, torch_devices_private, torch_private
from orthostrat._interop.frameworks import TORCH_BACKEND, alias_methods
from orthostrat.torch._devices import has_fast_cpu_backend
from orthostrat.torch._nccl import memory_pools
from orthostrat.torch._per_device.device_backend import DeviceBackend
from orthostrat.torch._tags import TagChannels
from orthostrat.torch._work import FutureCompleter, await_callbacks

# torch's stubs lack the constructor for subclasses, and have overloads that we serve in one method.
_Base: Any = torch.distributed.ProcessGroup
# torch's description of a group that the program did not describe.
_UNDESCRIBED = "undefined"
_UNSET_IN_NCCL = -(2**31)


def new_group(ranks: tuple[int, ...], seconds: float, nccl_config: Any) -> Group:
    """The Group for a new process group of these global ranks."""
    channel = f"torch/{_job.count_torch_group(ranks)}"
    return orthostrat.new_group(
        ranks, keep_order=True, channel=channel, timeout=seconds, nccl_config=nccl_config
    )


def read_options(pg_options: Any) -> dict[str, Any] | None:
    """The `nccl_config` that a group's `pg_options` stand for.

    Of torch's NCCL options only `config` counts, as our streams always have a high priority.
    """
    if pg_options is None or isinstance(pg_options, dict):
        return pg_options
    if not (hasattr(pg_options, "config") and hasattr(pg_options, "is_high_priority_stream")):
        raise ValueError(
            f"orthostrat cannot honour pg_options of type {type(pg_options).__qualname__}; "
            "give None, a ProcessGroupNCCL.Options, or a dict as for nccl_config"
        )
    # The fields depend on the NCCL that torch was built with.
    config = pg_options.config
    fields = {name: getattr(config, name) for name in dir(config) if not name.startswith("_")}
    return {
        name: value
        for name, value in fields.items()
        if isinstance(value, int | str) and value != _UNSET_IN_NCCL
    } or None


def as_timedelta(seconds: float) -> timedelta:
    return timedelta(seconds=min(seconds, 10**9))


class PythonGroup(_Base):  # type: ignore[misc]
    """Answers or refuses what torch's own class would look up in a backend in C++."""

    supports_reconfigure = supports_window = use_pg_for_symm_mem_rendezvous = False

    def getBackendName(self) -> str:
        return TORCH_BACKEND

    def _do_nothing(self) -> None:
        """Serves torch's request to start numbering the calls, which a Group always does."""

    def _has_completion_hooks(self) -> bool:
        return False


class GroupBase(PythonGroup):
    """The methods' names and arguments are torch's."""

    # Before 2.16, torch reads these from the process group, which stands for each device's backend.
    supports_shrinking = supports_time_estimate = False
    options = None

    @property
    def supports_coalescing(self) -> bool:
        """False inside `batch_isend_irecv`, so that it returns one work for each transfer.

        From torch 2.14 on, it would return one work for the whole batch.
        """
        return torch_private.find_batch_call() is None

    @property
    def supports_splitting(self) -> bool:
        """True only inside `split_group`, or `new_group` would give us to NCCL as a parent."""
        return torch_backend_private.is_splitting()

    def __init__(
        self,
        group: Group,
        store: Any = None,
        nccl_config: Any = None,
        on_shutdown: Callable[[], None] | None = None,
    ) -> None:
        """Without `on_shutdown`, the caller owns the group, and it is never closed here."""
        super().__init__(group.rank, group.nranks)
        self._group, self._store, self._on_shutdown = group, store, on_shutdown
        self._nccl_config = nccl_config
        self._tags = TagChannels(group, nccl_config)
        self._completer = FutureCompleter()
        self._pools = memory_pools.RegisteredPools(group)
        self._name = self._description = ""
        self._splits = 0
        self._device_backend = None
        if torch_backend_private.HAS_PYTHON_BACKENDS:
            # The reference is weak, as Python cannot collect a cycle that passes through C++.
            self._device_backend = DeviceBackend(weakref.proxy(self))
            for device in ("cpu", "cuda"):
                torch_devices_private.add_backend(self, torch.device(device), self._device_backend)

    def split_group(
        self,
        ranks: Sequence[int],
        timeout: timedelta | None = None,
        opts: Any = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: Any = None,
    ) -> GroupBase | None:
        """A group of the members at these positions, or None on the others. It sends nothing."""
        positions, members = list(map(operator.index, ranks)), self._group.ranks
        if not positions or len(set(positions) & set(range(len(members)))) != len(positions):
            raise ValueError(
                f"split_group needs distinct ranks from 0 to {len(members) - 1}, not {positions}"
            )
        config = self._nccl_config if opts is None else read_options(opts)
        number, self._splits = self._splits, self._splits + 1
        if self._group.rank not in positions:
            return None
        inherits = timeout is None or torch_backend_private.is_default_timeout(timeout)
        seconds = self._group.timeout if inherits else _seconds(timeout)
        group = new_group(tuple(members[each] for each in positions), seconds, config)
        name = group_name or f"{self._name}:split:{number}:{positions}"
        store = torch.distributed.PrefixStore(f"{name}/", self._store)  # type: ignore[attr-defined]
        child = type(self)(group, store, config, on_shutdown=lambda: None)
        child.setGroupName(name)
        child.setGroupDesc(group_desc or f"{self._description}:split:{number}")
        return child

    def get_timeout(self) -> timedelta:
        return as_timedelta(self._group.timeout)

    @property
    def mem_allocator(self) -> Any:
        """NCCL's allocator, for a `torch.cuda.MemPool`."""
        return memory_pools.allocator()

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return False

    def register_mem_pool(self, pool: Any, symm: bool = False) -> None:
        """All members call it. `symm` changes only speed on torch's NCCL, and nothing here."""
        self._pools.register(pool)

    def deregister_mem_pool(self, pool: Any) -> None:
        self._pools.deregister(pool)

    def set_timeout(self, timeout: timedelta) -> None:
        seconds = _seconds(timeout)
        for group in self._tags.groups():
            group._set_timeout(seconds)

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
                self._pools.clear()
                await_callbacks(self._completer.unfinished())
        if self._on_shutdown:
            self._on_shutdown()

    @property
    def _supported_devices(self) -> list[torch.device]:
        """torch sends objects through the CPU if it is listed, and `async_save` requires it."""
        cpu, cuda = torch.device("cpu"), torch.device("cuda")
        if not torch.cuda.is_available():
            return [cpu]
        return (
            [cpu, cuda] if self._is_meant_for_cpu() or has_fast_cpu_backend(self._group) else [cuda]
        )

    def _is_meant_for_cpu(self) -> bool:
        """Whether the program asked for Gloo, or for no backend on GPUs."""
        if self not in torch_private.process_group_names():
            return False
        config = torch.distributed.get_backend_config(self)
        return "cpu:gloo" in config or "cuda:" not in config

    def get_backend(self, device: torch.device) -> Any:
        return self._device_backend or self

    def get_group_store(self) -> Any:
        return self._store

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        """Also names the Group in errors, unless it is the caller's. torch sets the name first."""
        self._description = description
        if self._on_shutdown:
            self._tags.set_name(f"pg {self._name}" if description == _UNDESCRIBED else description)

    def __repr__(self) -> str:
        return f"<ProcessGroup of {self._group!r}>"


def _seconds(timeout: object) -> float:
    if not isinstance(timeout, timedelta):
        raise TypeError(f"timeout must be a datetime.timedelta, not {type(timeout).__name__}")
    return timeout.total_seconds()


def _refusal(name: str) -> Callable[..., NoReturn]:
    def refuse(self: PythonGroup, *arguments: object, **named: object) -> NoReturn:
        raise NotImplementedError(f"orthostrat's process groups do not support {name}")

    return refuse


for _name in torch_backend_private.UNSUPPORTED_METHODS:
    setattr(PythonGroup, _name, _refusal(_name))
alias_methods(PythonGroup, torch_backend_private.PYTHON_GROUP_METHODS)
alias_methods(GroupBase, torch_backend_private.GROUP_BASE_METHODS)
torch_private.hide_from_compiler(PythonGroup, GroupBase)
