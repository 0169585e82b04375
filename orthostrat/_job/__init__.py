"""Starts and ends this process's job.

`resolve` works out the job's settings, and `rendezvous` connects this rank to the others. Both are
imported when a job starts, to keep `import orthostrat` fast.
"""

from __future__ import annotations

import _thread
import atexit
import os
import sys

from orthostrat import _core
from orthostrat._errors import BackendError
from orthostrat._job.inherited import remember_at_fork
from orthostrat._job.settings import (
    DEFAULT_TIMEOUT,
    check_place,
    choose_log,
    make_record_folder,
)
from orthostrat._typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from collections.abc import Callable

    from orthostrat._job.rendezvous import Rendezvous
    from orthostrat._job.resolve import Settings


class _State:
    def __init__(self) -> None:
        self.lock = _thread.RLock()
        self.settings: Settings | None = None
        """None unless this process started the job itself; a forked child only inherits one."""
        self.rendezvous: Rendezvous | None = None
        self.jobs_run: dict[str, int] = {}
        self.torch_groups: dict[tuple[int, ...], int] = {}
        self.checkpoint_channels: dict[tuple[object, ...], Any] = {}
        self.survivors: list[int] | None = None
        """The ranks that the last `regroup` returned."""


_state = _State()
os.register_at_fork(after_in_child=_state.__init__)  # type: ignore[misc]
os.register_at_fork(after_in_child=remember_at_fork)


def _start(settings: Settings) -> None:
    rank, size, local_rank = settings.place[:3]
    _core._start_job(rank, size, local_rank, settings.timeout, settings.check, choose_log())
    _state.settings, _state.torch_groups, _state.survivors = settings, {}, None
    watch_exit_of_child()


def watch_exit_of_child() -> None:
    """A child of multiprocessing may end by os._exit, and then runs only its finalizers."""
    util = sys.modules.get("multiprocessing.util")
    if util and sys.modules["multiprocessing"].parent_process():
        util.Finalize(None, _exit_child_if_failed, exitpriority=-100)


def _finish_saves() -> None:
    """Call it without the lock, which a background save may need."""
    if background := sys.modules.get("orthostrat._checkpoint.background"):
        background.finish()


def _exit_child_if_failed() -> None:
    _finish_saves()
    error = sys.exc_info()[1]
    is_failing = error.code if isinstance(error, SystemExit) else error
    if not is_failing and _core._must_exit_with_failure():
        sys.modules["multiprocessing.util"]._flush_std_streams()
        os._exit(1)


def _stop(
    *, everything: bool = False, has_joined: bool = True, finalising_mpi: bool = False
) -> None:
    with _state.lock:
        settings, rendezvous = _state.settings, _state.rendezvous
        _state.settings = _state.rendezvous = None
        # A rank that starts its next job must not connect to a peer that is still in the last one.
        if has_joined and settings and settings.backend != "dry" and settings.place.world_size > 1:
            identity = settings.place.identity
            _state.jobs_run[identity] = _state.jobs_run.get(identity, 0) + 1
        try:
            _core._stop_job(everything)
        finally:
            _state.checkpoint_channels = {}
            if rendezvous:
                rendezvous.close(finalising_mpi)


def _stop_for_mpi() -> None:
    _finish_saves()
    _stop(finalising_mpi=True)


def _join(settings: Settings) -> None:
    if _state.rendezvous:
        return
    from orthostrat._job.rendezvous import Rendezvous

    generation = _state.jobs_run.get(settings.place.identity, 0)
    _state.rendezvous = Rendezvous(settings, generation, _stop_for_mpi)
    try:
        folder = None if settings.backend == "dry" else make_record_folder(None)
        _state.rendezvous.open()
        if folder:
            _core._start_recorder(folder)
    except BaseException:
        _stop(has_joined=False)
        raise


def init(
    backend: str | None = None,
    *,
    timeout: float = DEFAULT_TIMEOUT,
    check: bool | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    comm: Any = None,
    store: Any = None,
) -> None:
    """Start the job. Optional: the first call that needs it starts it from the environment.

    It waits for no other rank, unless the job needs MPI or Paddle's store. Repeating a call is
    harmless; to change a setting, call `shutdown` first.

    `backend="dry"` simulates one rank of a job without its peers, `"mpi"` sends CPU tensors through
    MPI even within a host, and `"nccl"` fails at once if NCCL cannot be loaded. `timeout` is in
    seconds. The members' calls are compared on every backend, on NCCL in the background;
    `check=True` also compares them before each launch, and `check=False` turns comparison off on
    MPI and NCCL. `comm` is an mpi4py intracommunicator to use as the world. `store` is the
    rendezvous of ranks on several hosts: a directory, or a torch or Paddle store.
    """
    from orthostrat._job.resolve import resolve_settings

    settings = resolve_settings(backend, timeout, check, check_place(rank, world_size), comm, store)
    with _state.lock:
        if _state.settings is None:
            _core._stop_job(False)
            _start(settings)
        elif not _state.settings.is_compatible_with(settings):
            raise BackendError(
                "a job with other settings is running already; call init() before anything "
                "that needs the job, or shutdown() first"
            )
        _join(settings)


def ensure_started() -> None:
    """Start the job from the environment, unless another thread just has.

    Unlike `init`, it does not claim the rank before the first group is made, so that a rank's
    worker processes, which inherit its variables, can ask for the rank too.
    """
    from orthostrat._job.resolve import resolve_settings

    with _state.lock:
        if not _core.is_initialized():
            _start(resolve_settings())


def current_settings() -> Settings | None:
    return _state.settings


def is_dry() -> bool:
    return _state.settings is not None and _state.settings.backend == "dry"


def ensure_joined() -> None:
    """Start the job if need be, and claim this process's rank in it."""
    with _state.lock:
        ensure_started()
        if _state.rendezvous and not _state.rendezvous.is_open:
            raise BackendError("no group can be made while this thread is joining the job")
        if _state.settings:
            _join(_state.settings)


def join_for_torch(rank: int, world_size: int, get_store: Callable[[], Any]) -> Callable[[], None]:
    """Join the job that torch.distributed describes.

    Returns a function that ends the job if this call started it.
    """
    from orthostrat._job.resolve import resolve_for_torch

    with _state.lock:
        if _core.is_initialized():
            own = _core.get_rank(), _core.get_world_size()
            if own != (rank, world_size):
                raise BackendError(
                    f"torch.distributed takes this process for rank {rank} of {world_size}, but "
                    f"orthostrat's job has it as rank {own[0]} of {own[1]}; call "
                    "init_process_group before anything that needs the job, or shutdown() first"
                )
        if _state.rendezvous:
            return lambda: None
        settings = resolve_for_torch(rank, world_size, get_store)
        _core._stop_job(False)
        _start(settings)
        _join(settings)

    def leave() -> None:
        _finish_saves()
        with _state.lock:
            if _state.settings is settings:
                _stop()

    return leave


def count_torch_group(ranks: tuple[int, ...]) -> int:
    """How many groups of these ranks torch made before this one.

    Members agree on this, whereas torch's own name for a group may depend on which other groups a
    rank is in. Each job counts afresh, as its ranks may come from different earlier ones.
    """
    with _state.lock:
        earlier = _state.torch_groups.get(ranks, 0)
        _state.torch_groups[ranks] = earlier + 1
    return earlier


def checkpoint_channels() -> dict[tuple[object, ...], Any]:
    """What calls on entries keep for each set of ranks, until the job ends or regroups."""
    return _state.checkpoint_channels


def set_survivors(ranks: list[int]) -> None:
    _state.survivors = ranks


def verifying_group() -> _core.Group:
    return _core.new_group(_state.survivors or range(_core.get_world_size()), channel="verify")


def mpi_comm(group: _core.Group) -> Any:
    from orthostrat._job import mpi

    own = _state.rendezvous and _state.rendezvous.mpi
    return mpi.communicator(own.comm if own else None, group)


def shutdown() -> None:
    """End the job and all joined groups, in bounded time whatever the peers do. It runs at exit.

    It first waits for background saves. Operations still pending get to finish as long as one does
    every two seconds. Old groups then raise, and `init` works again.
    """
    try:
        _finish_saves()
    finally:
        _stop(everything=True)


@atexit.register
def _at_exit() -> None:
    shutdown()
    if mpi := sys.modules.get("orthostrat._job.mpi"):
        mpi.finish()
