"""Reads this process's place in its job from what a launcher put in the environment."""

from __future__ import annotations

import os
import sys

from orthostrat._errors import BackendError
from orthostrat._job.inherited import inherited_environ
from orthostrat._job.launchers import (
    LAUNCHERS,
    LIGHTNING,
    Launcher,
    find_launcher,
    is_slurm_shell,
    read_number,
    stated_size,
)
from orthostrat._paths import user_path
from orthostrat._typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping

HOST_ID = "ORTHOSTRAT_HOST_ID"


class Place(NamedTuple):
    """A process's rank, and what identifies its job."""

    rank: int
    world_size: int
    local_rank: int
    spans_hosts: bool = False
    identity: str = ""
    """Equal on a job's ranks on this host, and on no others. Empty if it cannot be known."""
    name: str = ""
    """Equal on all hosts, and in all attempts. It tells apart the jobs that share a store."""


def _identity(environ: Mapping[str, str], launcher: Launcher, store: str | None) -> str:
    values = [environ.get(name, "") for name in launcher.identity]
    if store:
        # The store replaces a port typed by hand, but not the ids of one launch or attempt.
        names = zip(launcher.identity, values, strict=True)
        values = [value for name, value in names if name != "MASTER_PORT"]
        values.append(os.path.realpath(user_path(store)))
    if launcher.rank == "PMI_RANK" and "PMI_FD" in environ:
        values.append(str(_peer_process(read_number(environ, "PMI_FD"))))
    return "\n".join(values) if any(values) else _spawner()


def _name(environ: Mapping[str, str], launcher: Launcher, size: int) -> str:
    # torchrun counts restarts on each host by itself.
    local = ("MASTER_PORT", "TORCHELASTIC_RESTART_COUNT", "PMI_PORT")
    # A wrapper may have set RANK from the variables of a launcher that does name its jobs.
    starters = [each for each in LAUNCHERS[2:] if environ.get(each.size) == str(size)]
    if is_slurm_shell(environ):
        starters = [each for each in starters if each.rank != "SLURM_PROCID"]
    names = {name for each in (launcher, *starters) for name in each.identity if name not in local}
    values = [environ[name] for name in sorted(names) if name in environ]
    if "PMI_PORT" in launcher.identity and environ.get(launcher.local_size) == str(size):
        values.append(_identity(environ, launcher, None))
    return "\n".join(values)


def _spawner() -> str:
    """The process that started this one through `multiprocessing`, as torch's `spawn` does."""
    module = sys.modules.get("multiprocessing")
    parent = module and module.parent_process()
    return f"children of {parent.pid}" if parent else ""


def place_in_torch() -> tuple[int, int] | None:
    """The rank and size in torch.distributed's job, if it has one of several ranks."""
    dist = sys.modules.get("torch.distributed")
    if not (dist and dist.is_available() and dist.is_initialized()):
        return None
    has_peers = dist.get_world_size() > 1 and dist.get_backend() != "fake"
    return (dist.get_rank(), dist.get_world_size()) if has_peers else None


def refuse_unplaced_child() -> None:
    """torch's `spawn` gives a child its index but no count. Only child 0 may be a job of one."""
    if "torch" not in sys.modules:
        return
    from orthostrat._interop import torch_private

    if index := torch_private.spawn_index():
        raise BackendError(
            f"this is process {index} of torch.multiprocessing.spawn, which does not "
            "say how many there are; first call orthostrat.init(rank=..., world_size=...), with 0 "
            "and 1 if each runs alone"
        )


def _peer_process(descriptor: int) -> int:
    """MPICH names no job, but all its ranks on a host hold a socket to one proxy process."""
    import socket  # Slow to import, and no other launcher needs it.
    import struct

    try:
        with socket.fromfd(descriptor, socket.AF_UNIX, socket.SOCK_STREAM) as proxy:
            credentials = proxy.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    except (OSError, OverflowError) as error:
        raise BackendError(
            f"PMI_FD is {descriptor}, which is not a socket to the launcher ({error}); "
            "a program between mpiexec and this one may have closed it"
        ) from None
    return int(struct.unpack("3i", credentials)[0])


def _launchers_of(environ: Mapping[str, str], size: int, own: Launcher | None) -> list[Launcher]:
    """The launchers that started this many ranks.

    They include more than the one that gave the rank: a wrapper may have set RANK from srun's.
    """

    def has_size(launcher: Launcher) -> bool:
        if launcher.size in environ:
            return environ[launcher.size].strip() == str(size)
        is_pals = launcher.rank == "PALS_RANKID" and launcher.rank in environ
        return is_pals and stated_size(environ, launcher) == size

    return [launcher for launcher in LAUNCHERS if launcher is own or has_size(launcher)]


def _count_hosts(environ: Mapping[str, str], launcher: Launcher) -> int | None:
    # An elastic job of Kubeflow's has a range here, such as "1:4".
    is_stated = launcher.hosts in environ and ":" not in environ[launcher.hosts]
    return read_number(environ, launcher.hosts) if is_stated else None


def _spans_hosts(environ: Mapping[str, str], size: int, own: Launcher | None = None) -> bool | None:
    """The answer of the first launcher that knows the ranks' hosts, or None if none does."""
    for launcher in _launchers_of(environ, size, own):
        if launcher.local_size in environ:
            return read_number(environ, launcher.local_size) < size
        if (hosts := _count_hosts(environ, launcher)) is not None:
            return hosts > 1
    # srun also sets MPICH's rank and size, under --mpi=pmi2.
    by_srun = str(size) in map(environ.get, ("SLURM_NTASKS", "SLURM_STEP_NUM_TASKS", "PMI_SIZE"))
    nodes = environ.get("SLURM_STEP_NUM_NODES")
    return nodes != "1" if by_srun and nodes else None


def only_torch_knows_hosts(environ: Mapping[str, str], place: Place) -> bool:
    """Whether the job is torch.distributed's, and may span hosts though no launcher says so."""
    if not place.identity or place_in_torch() != place[:2]:
        return False
    master = environ.get("MASTER_ADDR", "localhost")
    is_loopback = master in ("localhost", "::1") or master.startswith("127.")
    # Lightning's node 0 may name itself by its loopback address.
    may_be_remote = not is_loopback or ("NODE_RANK" in environ and "RANK" not in environ)
    return may_be_remote and _spans_hosts(environ, place.world_size) is None


def gives(environ: Mapping[str, str], rank: int, size: int) -> bool:
    """Whether the launcher gave this process that place."""
    try:
        is_stated = find_launcher(environ) is not None and not only_mpi_knows(environ)
        return is_stated and discover(environ)[:2] == (rank, size)
    except BackendError:
        return False


def is_on_one_host(environ: Mapping[str, str]) -> bool:
    """Whether a launcher says that all ranks are on this host. Not every launcher says."""
    launcher = find_launcher(environ)
    if launcher is None or environ.get(HOST_ID, "").strip():
        return False
    return environ.get(launcher.local_size) == str(stated_size(environ, launcher))


def is_grandchild(environ: Mapping[str, str]) -> bool:
    """Whether torchrun, Paddle's launcher or a `spawn` started this process.

    MPI's variables are then that launcher's own, and a child cannot rely on starting MPI by them.
    """
    return "TORCHELASTIC_RUN_ID" in environ or "PADDLE_LOCAL_SIZE" in environ or bool(_spawner())


def only_mpi_knows(environ: Mapping[str, str]) -> bool:
    """Whether a launcher started this process, and left the job's size to MPI."""
    launcher = find_launcher(environ)
    return launcher is not None and stated_size(environ, launcher) is None


def _ask_mpi(rank: int, least_size: int) -> int:
    """Starts MPI for the job's size. An MPI that does not know the launcher sees a job of one."""
    from orthostrat._job import mpi

    world = mpi.start().COMM_WORLD
    if world.rank != rank or world.size < least_size:
        raise BackendError(
            f"to mpi4py's MPI this is rank {world.rank} of {world.size}, so it does not work with "
            "this launcher"
        )
    return int(world.size)


def _find_size(environ: Mapping[str, str], launcher: Launcher, rank: int) -> int:
    if (size := stated_size(environ, launcher)) is not None:
        return size
    local_size = read_number(environ, launcher.local_size) if launcher.local_size in environ else 1
    try:
        if _spawner():
            raise BackendError("a child of a rank cannot start MPI")
        return _ask_mpi(rank, local_size)
    except BackendError as error:
        raise BackendError(
            f"{launcher.rank} is {rank}, so a launcher started this process, but it tells the "
            f"job's size only to MPI: {error}. Or set RANK and WORLD_SIZE, which are 0 and 1 for "
            "a process that runs alone"
        ) from None


def _find_lightning_rank(environ: Mapping[str, str], size: int) -> int:
    """Lightning does not say how many ranks a node has, so later nodes must ask torch."""
    node = read_number(environ, "NODE_RANK")
    if (place := place_in_torch()) and place[1] == size:
        return place[0]
    if node != 0:
        raise BackendError(
            f"NODE_RANK is {node} and RANK is not set, as under Lightning's launcher, so the rank "
            "is not known until torch.distributed is initialised; use orthostrat from the setup() "
            "hook on or after fabric.launch(), or set RANK"
        )
    return read_number(environ, "LOCAL_RANK")


def _find_local_rank(
    environ: Mapping[str, str], names: Iterable[str], rank: int, size: int, own: Launcher | None
) -> int:
    """The first of these variables that is set; else 0 if each host has one rank; else the rank."""
    if name := next((name for name in names if name in environ), None):
        local = read_number(environ, name)
        if local < 0:  # It may exceed the size: ranks started by hand use it to pick a GPU.
            raise BackendError(f"{name} is {local}, but a local rank is at least 0")
        return local
    hosts = (_count_hosts(environ, launcher) for launcher in _launchers_of(environ, size, own))
    return 0 if size in hosts else rank


def _has_parents_local_rank(environ: Mapping[str, str], rank: int) -> bool:
    """Whether LOCAL_RANK may be the value that all children of one parent inherit."""
    if not _spawner():
        return False
    inherited = inherited_environ()
    if inherited is None:
        return environ.get("RANK") != str(rank)
    is_unchanged = inherited.get("LOCAL_RANK") == environ.get("LOCAL_RANK")
    return is_unchanged and not inherited.get("RANK") == environ.get("RANK") == str(rank)


def _local_rank_names(environ: Mapping[str, str], rank: int, size: int) -> list[str]:
    """The variables that may hold the local rank of a process that was given its rank and size."""
    agreeing = [
        launcher
        for launcher in _launchers_of(environ, size, None)
        if environ.get(launcher.rank) == str(rank)
    ]
    names = ["LOCAL_RANK", *(name for launcher in agreeing for name in launcher.local_rank)]
    is_other_job = environ.get("WORLD_SIZE", str(size)).strip() != str(size)
    if is_other_job or _has_parents_local_rank(environ, rank):
        names = [name for name in names if name != "LOCAL_RANK"]
    # Hugging Face's libraries write -1 for a process that is not distributed.
    return [name for name in names if environ.get(name, "").strip().isdecimal()]


def discover(
    environ: Mapping[str, str],
    store: str | None = None,
    given: tuple[int, int] | None = None,
) -> Place:
    """Find this process's place. `given` is a rank and size that override any launcher's."""
    if given:
        identity = _identity(environ, LAUNCHERS[0], store)
        name = _name(environ, LAUNCHERS[0], given[1])
        local = _find_local_rank(environ, _local_rank_names(environ, *given), *given, None)
        return Place(*given, local, bool(_spans_hosts(environ, given[1])), identity, name)
    launcher = find_launcher(environ)
    if launcher is None:
        return Place(rank=0, world_size=1, local_rank=0)
    rank = read_number(environ, launcher.rank)
    size = _find_size(environ, launcher, rank)
    if launcher is LIGHTNING:
        rank = _find_lightning_rank(environ, size)
    if not 0 <= rank < size:
        source = launcher.size if launcher.size in environ else "the job's size"
        raise BackendError(
            f"{launcher.rank} is {rank} and {source} is {size}, "
            "but a rank is at least 0 and below the size"
        )
    local = _find_local_rank(environ, launcher.local_rank, rank, size, launcher)
    identity, name = _identity(environ, launcher, store), _name(environ, launcher, size)
    return Place(rank, size, local, bool(_spans_hosts(environ, size, launcher)), identity, name)


def digest(text: str) -> str:
    try:
        from _blake2 import blake2b  # hashlib has the same, but loads OpenSSL first.
    except ImportError:
        from hashlib import blake2b

    return blake2b(os.fsencode(text), digest_size=12).hexdigest()


def socket_prefix(identity: str) -> str:
    """The start of the names of a job's abstract Unix sockets."""
    return f"orthostrat/{os.geteuid()}/{digest(identity)}"


def host_number(environ: Mapping[str, str]) -> int:
    """Equal on processes that can reach each other's sockets, and so share memory."""
    name = environ.get(HOST_ID, "").strip()
    if not name:
        try:
            with open("/proc/sys/kernel/random/boot_id") as boot:
                kernel = boot.read()
        except FileNotFoundError:  # As under older releases of gVisor.
            kernel = os.uname().nodename
        name = kernel + os.readlink("/proc/self/ns/net")
    return int(digest(name)[:16], 16)


def ended_address(environ: Mapping[str, str], *, any_rank: bool = False) -> str:
    """Where a launcher listens once the rank with this environment has exited.

    Peers that look for the rank find this SOCK_SEQPACKET socket and report the rank lost, where
    they would otherwise wait for it to start. They look only once there is a socket for `any_rank`.
    """
    place = discover(environ, environ.get("ORTHOSTRAT_STORE"))
    return f"\0{socket_prefix(place.identity)}/ended/{'any' if any_rank else place.rank}"
