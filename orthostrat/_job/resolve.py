"""Works out a job's Settings, with the rank and size from `init`, a launcher, MPI or torch."""

from __future__ import annotations

import os

from orthostrat import _core
from orthostrat._errors import BackendError
from orthostrat._job import discovery, launchers
from orthostrat._job.settings import (
    choose_backend,
    choose_check,
    choose_store,
    choose_timeout,
    variable,
)
from orthostrat._typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from collections.abc import Callable


class Settings(NamedTuple):
    place: discovery.Place
    backend: str | None
    timeout: float
    check: bool | None
    store: Any
    """A directory's path, a framework's store, or None."""
    comm: Any
    is_store_a_fallback: bool = False
    """Whether the store was taken from torch.distributed only in case the job spans hosts."""

    @property
    def uses_mpi(self) -> bool:
        """Whether the job needs MPI even if all its ranks are on one host."""
        return self.backend == "mpi" or self.comm is not None

    def is_compatible_with(self, other: Settings) -> bool:
        def comparable(settings: Settings) -> Settings:
            backend = settings.backend if settings.backend in ("dry", "mpi") else None
            return settings._replace(backend=backend, store=None, is_store_a_fallback=False)

        return comparable(self) == comparable(other)


def _find_place(given: tuple[int, int] | None, comm: Any, store: Any) -> discovery.Place:
    if comm is not None:
        from orthostrat._job import mpi

        rank, size = mpi.check_comm(comm)
        if given not in (None, (rank, size)):
            raise ValueError(f"rank and world_size are {given}, but in comm they are {rank, size}")
        return discovery.Place(rank, size, rank)
    if store is None or isinstance(store, str):
        return discovery.discover(os.environ, store, given)
    from orthostrat._job import store_transport

    place = discovery.discover(os.environ, None, given)
    try:
        return place._replace(identity=store_transport.name_job(store), name="")
    except Exception as error:
        raise BackendError(f"the store {store!r} cannot be used: {error}") from error


def _is_comm_world(backend: str | None) -> bool:
    """Whether the job is COMM_WORLD, because the launcher's variables do not describe it."""
    launcher = launchers.find_launcher(os.environ)
    if launcher is None:
        return backend == "mpi" or (launchers.size_of_running_mpi() or 1) > 1
    if launcher.local_size in os.environ or not discovery.only_mpi_knows(os.environ):
        return False
    return discovery.discover(os.environ).world_size > 1


def resolve_settings(
    backend: str | None = None,
    timeout: float | None = None,
    check: bool | None = None,
    given: tuple[int, int] | None = None,
    comm: Any = None,
    store: Any = None,
) -> Settings:
    backend, store = choose_backend(backend), choose_store(store)
    timeout, check = choose_timeout(timeout), choose_check(check)
    if backend == "nccl":
        _core._nccl_version()
    is_fallback = False
    if comm is None and not given and _is_comm_world(backend):
        from orthostrat._job import mpi

        comm = mpi.start().COMM_WORLD
    elif comm is None and not given and not launchers.find_launcher(os.environ):
        if not (given := discovery.place_in_torch()):
            discovery.refuse_unplaced_child()
        elif store is None:
            from orthostrat._interop import torch_private

            store = torch_private.own_connection(torch_private.default_store())
            is_fallback = backend != "mpi"
    place = _find_place(given, comm, store)
    return Settings(place, backend, timeout, check, store, comm, is_fallback)


def resolve_for_torch(rank: int, world_size: int, get_store: Callable[[], Any]) -> Settings:
    """The settings of the job that torch.distributed describes."""
    given = None if discovery.gives(os.environ, rank, world_size) else (rank, world_size)
    # torch's store reaches every rank, whatever the launcher says about hosts.
    needs_store = world_size > 1 and (given or not discovery.is_on_one_host(os.environ))
    store = get_store() if needs_store and not variable("ORTHOSTRAT_STORE") else None
    return resolve_settings(given=given, store=store)
