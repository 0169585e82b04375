"""Chooses how the ranks of a job reach each other, and keeps that going until shutdown."""

from __future__ import annotations

import os
import sys

from orthostrat import _core
from orthostrat._errors import BackendError
from orthostrat._job import discovery, launchers
from orthostrat._typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import threading
    from collections.abc import Callable

    from orthostrat._job import mpi, store_transport
    from orthostrat._job.resolve import Settings

_OOB_THREAD_GRACE_SECONDS = 5.0
_NO_STORE = "set ORTHOSTRAT_STORE to a directory that all ranks see"


class Rendezvous:
    """Made when a process claims its rank. Methods import what a job on one host does not need."""

    def __init__(self, settings: Settings, generation: int, stop: Callable[[], None]) -> None:
        self._settings, self._generation, self._stop = settings, generation, stop
        self.is_open = False
        self.mpi: mpi.JobCommunicator | None = None
        self._oob_thread: threading.Thread | None = None
        self._is_store_a_fallback = settings.is_store_a_fallback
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
        may_span = may_span or discovery.only_torch_knows_hosts(os.environ, place)
        if store is None and may_span and not self.mpi:
            from orthostrat._job import stores

            store = stores.of_torch_distributed()
            self._is_store_a_fallback = True
        if store is not None or self.mpi:
            self._join_across_hosts(host, store)
        elif why := self._why_unreachable():
            _core._join_job(None, 0, 0, why)
        else:
            _core._join_job(discovery.socket_prefix(place.identity), self._generation, host, "")

    def _why_unreachable(self) -> str:
        if self._settings.place.spans_hosts:
            return (
                "this job spans several hosts, and its ranks have no way to find each other; "
                f"{_NO_STORE}, call torch.distributed.init_process_group before any call of "
                f"orthostrat's, or {self._why_no_mpi}"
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
            if not may_span or launchers.mpi_launch_size(os.environ) != place.world_size:
                return
            if discovery.is_grandchild(os.environ):
                self._why_no_mpi = "have mpiexec or srun start the ranks, with no launcher between"
                return
            if has_store and settings.backend:
                self._why_no_mpi = f"leave out backend={settings.backend!r}, which keeps MPI out"
                return
        from orthostrat._job import mpi

        try:
            mpi.import_mpi()
        except BackendError as error:
            if settings.uses_mpi:
                raise
            self._why_no_mpi = f"note that {error}"
            return
        comm = settings.comm
        comm = mpi.world(place.rank, place.world_size) if comm is None else comm
        if not settings.uses_mpi and (why := mpi.why_unusable()):
            self._why_no_mpi = f"note that {why}"
            return
        self.mpi = mpi.JobCommunicator(comm, host, settings.timeout, self._stop)

    def _make_transport(self, store: Any, job: str, generation: int) -> store_transport.Transport:
        from orthostrat._job import store_transport

        rank, size = self._settings.place[:2]
        if store is None and self.mpi:
            return self.mpi
        if isinstance(store, str):
            return store_transport.DirectoryTransport(
                store, discovery.digest(job), rank, generation
            )
        kind = store_transport.KeyValueTransport
        if self._is_store_a_fallback and not self.mpi:
            kind = store_transport.FallbackTransport
        return kind(store, discovery.digest(job), rank, size, generation)

    def _choose_inter_node(
        self, store: Any, transport: store_transport.Transport
    ) -> tuple[str, str]:
        """The backend for CPU calls between hosts, and the remedy if it carries no tensors."""
        if self._settings.backend == "shm":
            return "store", "leave out backend='shm'"
        if self.mpi:
            return "mpi", ""
        from orthostrat._job import gloo

        why = gloo.use_store(getattr(transport, "folder", store))
        return "store" if why else "gloo", f"{why}, or {self._why_no_mpi}"

    def _join_across_hosts(self, host: int, store: Any) -> None:
        import threading

        place, mpi = self._settings.place, self.mpi
        # Under MPI every job gets a new identity, so generations need no counting.
        generation = 0 if mpi else self._generation
        transport = self._make_transport(store, mpi.identity if mpi else place.name, generation)
        local_rank = place.local_rank
        if mpi and self._settings.comm is not None:
            local_rank = mpi.hosts[: place.rank].count(host)
        inter_node, remedy = self._choose_inter_node(store, transport)
        handle = _core._join_job(
            discovery.socket_prefix(mpi.identity if mpi else place.identity),
            generation,
            host,
            f"CPU tensors need MPI or torch's Gloo to travel between hosts; {remedy}. CUDA "
            "tensors, barrier and the object methods work without them",
            address=transport.address,
            hosts=mpi.hosts.tobytes() if mpi else None,
            inter_node=inter_node,
            always_inter_node=self._settings.backend == "mpi",
            local_rank=local_rank,
        )
        # After joining, which refuses a duplicate of this rank before it replaces the address.
        _claim(transport)
        self._oob_thread = threading.Thread(
            target=_serve, args=(handle, transport), name="orthostrat-oob", daemon=True
        )
        self._oob_thread.start()

    def close(self, finalising_mpi: bool) -> None:
        """The job must have been stopped."""
        if self._oob_thread:
            self._oob_thread.join(_OOB_THREAD_GRACE_SECONDS)
        if self.mpi:
            self.mpi.close(finalising_mpi)
        elif gloo := sys.modules.get("orthostrat._job.gloo"):
            gloo.forget_store()


def _claim(transport: store_transport.Transport) -> None:
    try:
        transport.claim()
    except Exception as error:
        raise BackendError(transport.explain(error)) from error


def _try_directory(store: str) -> None:
    """Reports an unusable store in a job of one rank. A random name keeps it from other jobs."""
    from orthostrat._job import store_transport

    transport = store_transport.DirectoryTransport(store, os.urandom(12).hex(), 0, 0)
    _claim(transport)
    transport.leave()


def _serve(handle: object, transport: store_transport.Transport) -> None:
    import contextlib

    _core._run_oob_thread(handle, transport)
    # The store may have gone, and nothing depends on it any more.
    with contextlib.suppress(Exception):
        transport.leave()
