"""Chooses how the ranks of a job reach each other, and keeps that going until shutdown."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable

from orthostrat import _core
from orthostrat._errors import BackendError
from orthostrat._job import discovery
from orthostrat._typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import threading

    from orthostrat._job import Settings, store_transport
    from orthostrat._job import mpi as _mpi

_CLERKS_GRACE = 5.0
_NO_STORE = "set ORTHOSTRAT_STORE to a directory that all ranks see"


class Rendezvous:
    """Made when a process claims its rank. The imports in here are of no use on one host."""

    def __init__(self, settings: Settings, generation: int, stop: Callable[[], None]) -> None:
        self._settings, self._generation, self._stop = settings, generation, stop
        self.is_open = False
        self.mpi: _mpi.Session | None = None
        self._clerk: threading.Thread | None = None
        self._why_no_mpi = "start the job with mpiexec or srun, with mpi4py installed"

    def open(self) -> None:
        self._join()
        self.is_open = True

    def _join(self) -> None:
        settings, place = self._settings, self._settings.place
        if settings.backend == "dry":
            why = "this is a 'dry' job, which plays one rank and has no peers to communicate with"
            _core._join_job(None, 0, 0, why)
            return
        if place.world_size == 1 and not settings.uses_mpi:
            if isinstance(settings.store, str):
                _try_directory(settings.store)
            _core._join_job(None, 0, 0, "")
            return
        host = discovery.host_number(os.environ)
        may_span = place.spans_hosts or bool(os.environ.get(discovery.HOST_ID, "").strip())
        store = self._find_store(may_span)
        self._start_mpi(host, may_span, has_store=store is not None)
        if store is None and may_span and not self.mpi:
            store = _store_of_torch_distributed()
        if store is not None or self.mpi:
            self._join_among_hosts(host, store)
        elif why := self._why_alone():
            _core._join_job(None, 0, 0, why)
        else:
            _core._join_job(discovery.socket_prefix(place.identity), self._generation, host, "")

    def _why_alone(self) -> str:
        if self._settings.place.spans_hosts:
            return (
                "this job spans several hosts, and its ranks have no way to meet; "
                f"{_NO_STORE}, or {self._why_no_mpi}"
            )
        if not self._settings.place.identity:
            return (
                "nothing tells which processes make up this job; start it with `orthostrat run`, "
                "or give all its ranks the same ORTHOSTRAT_STORE or MASTER_PORT"
            )
        return ""

    def _find_store(self, may_span: bool) -> Any:
        if self._settings.store is not None or not may_span or self._settings.comm is not None:
            return self._settings.store
        from orthostrat._job import stores

        try:
            return stores.of_launcher(self._settings.timeout)
        except Exception as error:
            raise BackendError(
                f"cannot reach the launcher's store: {error}; {_NO_STORE}"
            ) from error

    def _start_mpi(self, host: int, may_span: bool, has_store: bool) -> None:
        settings, place = self._settings, self._settings.place
        if not settings.uses_mpi:
            if not may_span or discovery.mpi_launch_size(os.environ) != place.world_size:
                return
            if discovery.is_grandchild(os.environ):
                self._why_no_mpi = "have mpiexec or srun start the ranks, with no launcher between"
                return
            if has_store and settings.backend:
                self._why_no_mpi = f"leave out backend={settings.backend!r}, which keeps MPI out"
                return
        from orthostrat._job import mpi as _mpi

        try:
            _mpi.import_mpi()
        except BackendError as error:
            if settings.uses_mpi:
                raise
            self._why_no_mpi = f"note that {error}"
            return
        comm = settings.comm
        comm = _mpi.world(place.rank, place.world_size) if comm is None else comm
        self.mpi = _mpi.Session(comm, host, settings.timeout, self._stop)

    def _make_mailbox(self, store: Any, job: str, generation: int) -> store_transport.Mailbox:
        from orthostrat._job import store_transport as store_transport

        rank, size = self._settings.place[:2]
        if store is None and self.mpi:
            return self.mpi
        if isinstance(store, str):
            return store_transport.DirectoryMailbox(store, discovery.digest(job), rank, generation)
        return store_transport.KeyValueMailbox(store, discovery.digest(job), rank, size, generation)

    def _join_among_hosts(self, host: int, store: Any) -> None:
        import threading

        place, mpi = self._settings.place, self.mpi
        # MPI makes each job's name afresh.
        generation = 0 if mpi else self._generation
        mailbox = self._make_mailbox(store, mpi.identity if mpi else place.name, generation)
        local_rank = place.local_rank
        if mpi and self._settings.comm is not None:
            local_rank = mpi.hosts[: place.rank].count(host)
        only_shm = self._settings.backend == "shm"
        remedy = "leave out backend='shm'" if only_shm else self._why_no_mpi
        ticket = _core._join_job(
            discovery.socket_prefix(mpi.identity if mpi else place.identity),
            generation,
            host,
            f"host tensors need MPI to travel between hosts; {remedy}. CUDA tensors, "
            "barrier and the object methods work without it",
            address=mailbox.address,
            hosts=mpi.hosts.tobytes() if mpi else None,
            with_mpi=bool(mpi) and not only_shm,
            always_far=self._settings.backend == "mpi",
            local_rank=local_rank,
        )
        # Only now, or a second claimant on this host would displace the first before it failed.
        _claim(mailbox)
        self._clerk = threading.Thread(
            target=_serve, args=(ticket, mailbox), name="orthostrat-clerk", daemon=True
        )
        self._clerk.start()

    def close(self, finalising_mpi: bool) -> None:
        """The job must have been stopped."""
        if self._clerk:
            self._clerk.join(_CLERKS_GRACE)
        if self.mpi:
            self.mpi.close(finalising_mpi)


def _claim(mailbox: store_transport.Mailbox) -> None:
    try:
        mailbox.claim()
    except Exception as error:
        raise BackendError(mailbox.explain(error)) from error


def _try_directory(store: str) -> None:
    """A lone rank meets nobody there, not even another job, but should hear of a bad store."""
    from orthostrat._job import store_transport as store_transport

    mailbox = store_transport.DirectoryMailbox(store, os.urandom(12).hex(), 0, 0)
    _claim(mailbox)
    mailbox.leave()


def _store_of_torch_distributed() -> Any:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.distributed_c10d._get_default_store()
    return None


def _serve(ticket: object, mailbox: store_transport.Mailbox) -> None:
    import contextlib

    _core._serve_letters(ticket, mailbox)
    # The store may have gone, and nothing depends on it any more.
    with contextlib.suppress(Exception):
        mailbox.leave()
