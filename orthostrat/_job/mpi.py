"""The job's use of MPI, which mpi4py loads, starts and ends."""

import array
import importlib
import os
import secrets
import sys
import time
from collections.abc import Callable
from typing import Any

from orthostrat import _core
from orthostrat._errors import BackendError, CollectiveTimeoutError, PeerLostError
from orthostrat._interop import mpi4py_private
from orthostrat._job import launchers

INSTALL = "install mpi4py and an MPI, as with `pip install mpi4py mpich`"
_OOB_TAG = 0


class _Process:
    def __init__(self) -> None:
        self.has_used_mpi = self.has_loaded_mpi = False
        self.unfinished: list[object] = []
        """Collectives that were abandoned while a job was starting."""
        self.messages_in_flight: list[object] = []
        """OOB messages in flight when their job ended. MPI may still use their memory."""


_process = _Process()
os.register_at_fork(after_in_child=_process.__init__)  # type: ignore[misc]


def import_mpi() -> Any:
    """mpi4py's module. If this is the first import, MPI is not started yet."""
    try:
        if "mpi4py.MPI" not in sys.modules:
            # mpi4py would finalise in a forked child too, and so cut this rank off.
            importlib.import_module("mpi4py").rc(initialize=False, finalize=False)
            _process.has_loaded_mpi = True
        mpi = importlib.import_module("mpi4py.MPI")
    except (ImportError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        raise BackendError(f"MPI cannot be loaded ({reason}); {INSTALL}") from None
    if not hasattr(mpi.COMM_WORLD, "handle"):
        raise BackendError("the MPI backend needs mpi4py 4.0 or later")
    return mpi


def _refuse_launcher(mpi: Any, symptom: str) -> BackendError:
    return BackendError(
        f"mpi4py uses {mpi.get_vendor()[0]}, but the launcher belongs to another MPI: {symptom}. "
        "Use the mpiexec of mpi4py's MPI, or the --mpi option of srun that it supports"
    )


def start() -> Any:
    """mpi4py's module, with MPI running. Starting it waits for all ranks, with no timeout."""
    mpi = import_mpi()
    if mpi.Is_finalized():
        raise BackendError("MPI has been finalised, and cannot start again")
    if not mpi.Is_initialized():
        if not _process.has_loaded_mpi:
            raise BackendError("mpi4py was told not to start MPI; call MPI.Init_thread() first")
        # MPICH's family, known by its narrow handles, would abort without saying why.
        if "OMPI_COMM_WORLD_SIZE" in os.environ and mpi4py_private.handle_bytes(mpi) == 4:
            raise _refuse_launcher(mpi, "it is Open MPI's")
        mpi.Init_thread(mpi.THREAD_MULTIPLE)
        _core._finalise_mpi_at_exit(os.fsencode(mpi.__file__))
    _process.has_used_mpi = True
    launched, size = launchers.mpi_launch_size(os.environ), mpi.COMM_WORLD.size
    if launched not in (None, size):
        raise _refuse_launcher(mpi, f"it started {launched} ranks, and MPI sees {size}")
    return mpi


def why_unusable() -> str:
    """Starts MPI, and says why the job cannot communicate through it. Empty if it can."""
    mpi = start()
    if mpi.Query_thread() >= mpi.THREAD_MULTIPLE:
        return ""
    return (
        "MPI is running without MPI_THREAD_MULTIPLE, which orthostrat needs; use an MPI that "
        "supports it, and leave mpi4py.rc.thread_level as it is"
    )


def check_comm(comm: Any) -> tuple[int, int]:
    """This process's rank in the user's communicator, and its size."""
    mpi = sys.modules.get("mpi4py.MPI")
    if not mpi or not isinstance(comm, mpi.Comm):
        raise TypeError(f"comm must be an mpi4py intracommunicator, not {type(comm).__name__}")
    start()
    if comm == mpi.COMM_NULL or comm.Is_inter():
        kind = "COMM_NULL" if comm == mpi.COMM_NULL else "an intercommunicator"
        raise ValueError(f"comm must be an intracommunicator that holds this process, not {kind}")
    return comm.rank, comm.size


def world(rank: int, size: int) -> Any:
    """COMM_WORLD, which must be the job."""
    comm = start().COMM_WORLD
    if (comm.rank, comm.size) != (rank, size):
        raise BackendError(
            f"this is rank {rank} of {size}, but to MPI it is rank {comm.rank} of {comm.size}; "
            "start the job with the mpiexec of mpi4py's MPI, or pass a communicator as comm"
        )
    return comm


def _highest_tag() -> int:
    mpi = import_mpi()
    return int(mpi.COMM_WORLD.Get_attr(mpi.TAG_UB))


def _wait_for_all_ranks(timeout: float) -> None:
    ranks = range(_core.get_world_size())
    try:
        _core.new_group(ranks, channel="orthostrat.mpi", timeout=timeout).barrier()
    except (CollectiveTimeoutError, PeerLostError) as error:
        raise BackendError(
            "MPI is not running, and starting it takes all ranks of the job; import mpi4py.MPI on "
            f"each before any calls mpi_comm() ({error})"
        ) from None


def communicator(parent: Any, group: _core.Group) -> Any:
    """A communicator of the group's members. Ranks in `parent` are global; None is COMM_WORLD."""
    group.barrier()  # Neither Create_group nor starting MPI has a timeout.
    if parent is None:
        if not import_mpi().Is_initialized():
            _wait_for_all_ranks(group.timeout)
        parent = world(_core.get_rank(), _core.get_world_size())
    everyone = parent.Get_group()
    members = everyone.Incl(group.ranks)
    try:
        return parent.Create_group(members, 1 + group.id % _highest_tag())
    finally:
        members.Free()
        everyone.Free()


def finish() -> None:
    """At exit: abort the job if finalising would wait for ranks that wait for this one."""
    mpi = sys.modules.get("mpi4py.MPI")
    if not mpi or not _process.has_used_mpi or mpi.Is_finalized():
        return
    # pytest sets this too, but not for an exception that reached the top.
    last = getattr(sys, "last_traceback", None)
    crashed = last and not last.tb_frame.f_back and not hasattr(sys, "ps1")
    stuck = _process.unfinished or _core._mpi_has_unfinished_work()
    if mpi.COMM_WORLD.size > 1 and (crashed or stuck):
        reason = "this rank has crashed" if crashed else "MPI cannot cancel an unfinished operation"
        print(f"orthostrat: aborting the job, as {reason}", file=sys.stderr)
        mpi4py_private.abort_at_exit(1)


class JobCommunicator:
    """The job's own copy of a communicator. It also implements `store_transport.Transport`."""

    address = 1

    def __init__(self, comm: Any, host: int, timeout: float, stop: Callable[[], None]) -> None:
        """All ranks call it. `stop` is called if the user finalises MPI before `close`."""
        if why := why_unusable():
            raise BackendError(why)
        self._mpi = mpi = import_mpi()
        # Never freed: unread messages would arrive on the next communicator with its context id.
        self.comm, request = comm.Idup()
        self._await(request, timeout)
        self.comm.Set_errhandler(mpi.ERRORS_RETURN)
        ids = array.array("Q", [host, secrets.randbits(64)]) * comm.size
        self._await(self.comm.Iallgather(mpi.IN_PLACE, ids), timeout)
        self.hosts, self.identity = ids[::2], str(ids[1])
        self._sending: list[Any] = []
        self._receiving: list[tuple[Any, bytearray]] = []
        self._bind()
        self._is_open = True
        # Finalize begins by deleting the attributes of COMM_SELF.
        self._key = mpi.Comm.Create_keyval(delete_fn=lambda *_: stop() if self._is_open else None)
        mpi.COMM_SELF.Set_attr(self._key, True)

    def _await(self, request: Any, timeout: float) -> None:
        started = time.monotonic()
        _process.unfinished.append(request)
        while not request.Test():
            waited = time.monotonic() - started
            if waited > timeout:
                raise CollectiveTimeoutError(
                    f"timed out: waited {timeout:g} s for the other ranks to join the job; "
                    "under MPI, every rank must call init() or make a group"
                )
            time.sleep(min(waited / 32, 0.001))
        _process.unfinished.pop()

    def _bind(self) -> None:
        mpi = self._mpi
        types = (mpi.INT32_T, mpi.INT64_T, mpi.FLOAT, mpi.DOUBLE)
        _core._bind_mpi(
            path=os.fsencode(mpi.__file__),
            handle_bytes=mpi4py_private.handle_bytes(mpi),
            world=self.comm.handle,
            errors_return=mpi.ERRORS_RETURN.handle,
            in_place=int(mpi.IN_PLACE),
            error_truncate=mpi.ERR_TRUNCATE,
            highest_tag=_highest_tag(),
            byte=mpi.BYTE.handle,
            types=tuple(each.handle for each in types),
            redops=tuple(each.handle for each in (mpi.SUM, mpi.MAX, mpi.MIN, mpi.PROD)),
        )

    def close(self, finalising: bool) -> None:
        self._is_open = False
        if not finalising:
            self._mpi.COMM_SELF.Delete_attr(self._key)
            self._mpi.Comm.Free_keyval(self._key)

    def claim(self) -> None:
        pass

    def find(self, rank: int) -> int:
        return self.address

    def post(self, rank: int, address: int, data: bytes) -> None:
        self._sending.append(self.comm.Isend(data, rank, _OOB_TAG))

    def collect(self) -> list[bytes]:
        self._sending = [request for request in self._sending if not request.Test()]
        status, messages = self._mpi.Status(), []
        # A probe may make progress only after it has found nothing, so probe twice.
        for _ in range(2):
            while message := self.comm.Improbe(tag=_OOB_TAG, status=status):
                buffer = bytearray(status.Get_count())
                self._receiving.append((message.Irecv(buffer), buffer))
        while self._receiving and self._receiving[0][0].Test():
            messages.append(bytes(self._receiving.pop(0)[1]))
        return messages

    def leave(self) -> None:
        give_up = time.monotonic() + 1
        while (self._sending or self._receiving) and time.monotonic() < give_up:
            self.collect()
            time.sleep(0.001)
        _process.messages_in_flight.extend(self._sending + self._receiving)

    def explain(self, error: BaseException) -> str:
        return f"MPI failed: {error}"
