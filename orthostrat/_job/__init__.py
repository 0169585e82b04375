"""Starting and ending this process's job."""

from __future__ import annotations

import _thread
import atexit
import operator
import os
import sys
from collections.abc import Callable

from orthostrat import _core
from orthostrat._errors import BackendError
from orthostrat._job import discovery
from orthostrat._paths import user_path
from orthostrat._typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from orthostrat._job.rendezvous import Rendezvous

_BACKENDS = ("shm", "nccl", "mpi", "dry")
_FLAGS = {"1": True, "true": True, "on": True, "0": False, "false": False, "off": False}


class _Default(float):
    """A timeout that the caller did not give, so that the environment may."""


_DEFAULT_TIMEOUT = _Default(1800.0)


class Settings(NamedTuple):
    place: discovery.Place
    backend: str | None
    timeout: float
    check: bool | None
    store: Any
    """A directory's path, a framework's store, or None."""
    comm: Any

    @property
    def uses_mpi(self) -> bool:
        """Whether it must, wherever the ranks are."""
        return self.backend == "mpi" or self.comm is not None

    def is_like(self, other: Settings) -> bool:
        def essence(settings: Settings) -> Settings:
            backend = settings.backend if settings.backend in ("dry", "mpi") else None
            return settings._replace(backend=backend, store=None)

        return essence(self) == essence(other)


class _State:
    def __init__(self) -> None:
        self.lock = _thread.RLock()
        self.settings: Settings | None = None
        """Of the job that this very process started, as opposed to one that it inherited."""
        self.rendezvous: Rendezvous | None = None
        self.jobs_run: dict[str, int] = {}
        self.torch_groups: dict[tuple[int, ...], int] = {}
        self.checkpoint_channels: dict[tuple[int, ...], Any] = {}
        self.survivors: list[int] | None = None
        """Of the last regrouping."""


_state = _State()
os.register_at_fork(after_in_child=_state.__init__)  # type: ignore[misc]


def _variable(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None


def _choose_backend(given: str | None) -> str | None:
    source = "backend" if given is not None else "ORTHOSTRAT_BACKEND"
    backend = given if given is not None else _variable(source)
    if backend is not None and backend not in _BACKENDS:
        raise ValueError(f"{source} must be one of {', '.join(_BACKENDS)}, not {backend!r}")
    return backend


def choose_timeout(given: float | None) -> float:
    if given is not None and given is not _DEFAULT_TIMEOUT:
        return given
    text = _variable("ORTHOSTRAT_TIMEOUT") or str(_DEFAULT_TIMEOUT)
    try:
        if float(text) > 0:
            return float(text)
    except ValueError:
        pass
    raise ValueError(f"ORTHOSTRAT_TIMEOUT must be a positive number of seconds, not {text!r}")


def choose_check(given: bool | None) -> bool | None:
    if given is not None:
        return bool(given)
    text = _variable("ORTHOSTRAT_CHECK")
    if text is None:
        return None
    if text.lower() not in _FLAGS:
        raise ValueError(f"ORTHOSTRAT_CHECK must be one of {', '.join(_FLAGS)}, not {text!r}")
    return _FLAGS[text.lower()]


def choose_log() -> Callable[[str], object] | None:
    level = _variable("ORTHOSTRAT_LOG")
    if level is None:
        return None
    if level.lower() != "debug":
        raise ValueError(f"ORTHOSTRAT_LOG must be 'debug' or empty, not {level!r}")
    import logging

    logger = logging.getLogger("orthostrat")
    logger.setLevel(logging.DEBUG)
    if not logger.hasHandlers():
        logger.addHandler(logging.StreamHandler())
    return logger.debug


def make_record_folder(given: str | os.PathLike[str] | None) -> bytes | None:
    source = "ORTHOSTRAT_RECORD_DIR" if given is None else "folder"
    folder = _variable(source) if given is None else os.fspath(given)
    if folder is None:
        return None
    folder = user_path(folder)
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise OSError(error.errno, f"{source} cannot be made: {error.strerror}", folder) from None
    return os.fsencode(os.path.abspath(folder))


def _given_place(rank: int | None, world_size: int | None) -> tuple[int, int] | None:
    if rank is None and world_size is None:
        return None
    if rank is None or world_size is None:
        raise ValueError("give both rank and world_size, or neither")
    rank, world_size = operator.index(rank), operator.index(world_size)
    if not 0 <= rank < world_size < 2**31:
        raise ValueError(
            f"rank is {rank} and world_size is {world_size}, "
            "but 0 <= rank < world_size < 2**31 must hold"
        )
    return rank, world_size


def _choose_store(given: Any) -> Any:
    store = _variable("ORTHOSTRAT_STORE") if given is None else given
    if isinstance(store, str | os.PathLike):
        return os.path.abspath(user_path(store)) if os.fspath(store) else None
    if store is None or all(hasattr(store, name) for name in ("add", "get", "set")):
        return store
    raise BackendError(
        f"store must be a directory's path, or a torch or Paddle store, not {store!r}"
    )


def _find_place(given: tuple[int, int] | None, comm: Any, store: Any) -> discovery.Place:
    if comm is not None:
        from orthostrat._job import mpi as _mpi

        rank, size = _mpi.check_comm(comm)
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


def _is_mpis_world(backend: str | None) -> bool:
    """Whether the job is COMM_WORLD, because the launcher's variables do not describe it."""
    launcher = discovery.find_launcher(os.environ)
    if launcher is None:
        return backend == "mpi" or (discovery.size_of_running_mpi() or 1) > 1
    if launcher.local_size in os.environ or not discovery.only_mpi_knows(os.environ):
        return False
    return discovery.discover(os.environ).world_size > 1


def _settle(
    backend: str | None = None,
    timeout: float | None = None,
    check: bool | None = None,
    given: tuple[int, int] | None = None,
    comm: Any = None,
    store: Any = None,
) -> Settings:
    backend, store = _choose_backend(backend), _choose_store(store)
    timeout, check = choose_timeout(timeout), choose_check(check)
    if backend == "nccl":
        _core._nccl_version()
    if comm is None and not given and _is_mpis_world(backend):
        from orthostrat._job import mpi as _mpi

        comm = _mpi.start().COMM_WORLD
    elif comm is None and not given and not discovery.find_launcher(os.environ):
        if not (given := discovery.place_in_torch()):
            discovery.refuse_unplaced_child()
        elif store is None:
            from orthostrat.torch._backend import default_store

            store = default_store()
    return Settings(_find_place(given, comm, store), backend, timeout, check, store, comm)


def _start(settings: Settings) -> None:
    rank, size, local_rank = settings.place[:3]
    _core._start_job(rank, size, local_rank, settings.timeout, settings.check, choose_log())
    _state.settings, _state.torch_groups, _state.survivors = settings, {}, None
    # A child of multiprocessing may end by os._exit, after none but these exit functions.
    util = sys.modules.get("multiprocessing.util")
    if util and sys.modules["multiprocessing"].parent_process():
        util.Finalize(None, _exit_child_if_failed, exitpriority=-100)


def _exit_child_if_failed() -> None:
    error = sys.exc_info()[1]
    is_failing = error.code if isinstance(error, SystemExit) else error
    if not is_failing and _core._must_exit_with_failure():
        sys.modules["multiprocessing.util"]._flush_std_streams()
        os._exit(1)


def _stop(*, everything: bool = False, counts: bool = True, finalising_mpi: bool = False) -> None:
    with _state.lock:
        settings, rendezvous = _state.settings, _state.rendezvous
        _state.settings = _state.rendezvous = None
        # A rank that starts its next job must not meet a peer that is still in the last one.
        if counts and settings and settings.backend != "dry" and settings.place.world_size > 1:
            identity = settings.place.identity
            _state.jobs_run[identity] = _state.jobs_run.get(identity, 0) + 1
        try:
            _core._stop_job(everything)
        finally:
            _state.checkpoint_channels = {}
            if rendezvous:
                rendezvous.close(finalising_mpi)


def _join(settings: Settings) -> None:
    if _state.rendezvous:
        return
    from orthostrat._job.rendezvous import Rendezvous

    generation = _state.jobs_run.get(settings.place.identity, 0)
    _state.rendezvous = Rendezvous(settings, generation, lambda: _stop(finalising_mpi=True))
    try:
        folder = None if settings.backend == "dry" else make_record_folder(None)
        _state.rendezvous.open()
        if folder:
            _core._start_recorder(folder)
    except BaseException:
        _stop(counts=False)
        raise


def init(
    backend: str | None = None,
    *,
    timeout: float = _DEFAULT_TIMEOUT,
    check: bool | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    comm: Any = None,
    store: Any = None,
) -> None:
    """Start the job. Optional: the first call that needs it starts it from the environment.

    It waits for no other rank, unless the job needs MPI or Paddle's store. `backend="dry"` plays
    one rank of a job that has no peers, `"mpi"` carries host tensors by MPI even within a host, and
    `"nccl"` fails at once if NCCL cannot be loaded. `timeout` is in seconds. The members' calls
    are compared on every back end, on NCCL in the background; `check=True` also compares them
    before each launch, and `check=False` turns it off on MPI and NCCL. `comm` is an mpi4py
    intracommunicator to use as the world. `store` is where ranks on several hosts meet: a
    directory, or a torch or Paddle store. Repeating a call is harmless; to change a setting, call
    `shutdown` first.
    """
    settings = _settle(backend, timeout, check, _given_place(rank, world_size), comm, store)
    with _state.lock:
        if _state.settings is None:
            _core._stop_job(False)
            _start(settings)
        elif not _state.settings.is_like(settings):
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
    with _state.lock:
        if not _core.is_initialized():
            _start(_settle())


def is_dry() -> bool:
    return _state.settings is not None and _state.settings.backend == "dry"


def ensure_joined() -> None:
    with _state.lock:
        ensure_started()
        if _state.rendezvous and not _state.rendezvous.is_open:
            raise BackendError("no group can be made while this thread is joining the job")
        if _state.settings:
            _join(_state.settings)


def join_for_torch(rank: int, world_size: int, get_store: Callable[[], Any]) -> Callable[[], None]:
    """Join the job that torch.distributed describes. The result ends it, if this call began it."""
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
        given = None if discovery.gives(os.environ, rank, world_size) else (rank, world_size)
        # Whatever the launcher leaves open, torch's store reaches every rank.
        needs_store = world_size > 1 and (given or not discovery.is_on_one_host(os.environ))
        store = get_store() if needs_store and not _variable("ORTHOSTRAT_STORE") else None
        settings = _settle(given=given, store=store)
        _core._stop_job(False)
        _start(settings)
        _join(settings)

    def leave() -> None:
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


def checkpoint_channels() -> dict[tuple[int, ...], Any]:
    """By their ranks. They end with the job."""
    return _state.checkpoint_channels


def note_survivors(ranks: list[int]) -> None:
    _state.survivors = ranks


def verifying_group() -> _core.Group:
    return _core.new_group(_state.survivors or range(_core.get_world_size()), channel="verify")


def mpi_comm(group: _core.Group) -> Any:
    from orthostrat._job import mpi as _mpi

    session = _state.rendezvous and _state.rendezvous.mpi
    return _mpi.communicator(session.comm if session else None, group)


def shutdown() -> None:
    """End the job and all joined groups, in bounded time whatever the peers do. It runs at exit.

    Operations still pending get to finish as long as one does every two seconds. Old groups then
    raise, and `init` works again.
    """
    _stop(everything=True)


@atexit.register
def _at_exit() -> None:
    shutdown()
    if mpi := sys.modules.get("orthostrat._job.mpi"):
        mpi.finish()
