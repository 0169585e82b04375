"""Reads this process's place in its job from what a launcher put in the environment."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping

from orthostrat._errors import BackendError
from orthostrat._job.launchers import JOB_ID as JOB_ID
from orthostrat._job.launchers import LAUNCHERS as LAUNCHERS
from orthostrat._job.launchers import WELL_KNOWN, Launcher
from orthostrat._paths import user_path
from orthostrat._typing import NamedTuple

HOST_ID = "ORTHOSTRAT_HOST_ID"

# Step numbers from here up stand for the batch, interactive and extern steps.
_SLURM_RESERVED_STEPS = 0xFFFFFFF0


class Place(NamedTuple):
    """Where a process stands in its job."""

    rank: int
    world_size: int
    local_rank: int
    spans_hosts: bool = False
    identity: str = ""
    """Equal on a job's ranks on this host, and on no others. Empty if nothing tells."""
    name: str = ""
    """Equal on all hosts, and in all attempts. It tells apart the jobs that share a store."""


def _number(environ: Mapping[str, str], name: str) -> int:
    try:
        return int(environ[name])
    except ValueError:
        raise BackendError(f"{name} must be a whole number, not {environ[name]!r}") from None


def _identity(environ: Mapping[str, str], launcher: Launcher, store: str | None) -> str:
    values = [environ.get(name, "") for name in launcher.identity]
    if store:
        # The store replaces a port typed by hand, but not the marks of one launch or attempt.
        names = zip(launcher.identity, values, strict=True)
        values = [value for name, value in names if name != "MASTER_PORT"]
        values.append(os.path.realpath(user_path(store)))
    if launcher.rank == "PMI_RANK" and "PMI_FD" in environ:
        values.append(str(_peer_process(_number(environ, "PMI_FD"))))
    return "\n".join(values) if any(values) else _spawner()


def _name(environ: Mapping[str, str], launcher: Launcher, size: int) -> str:
    # torchrun counts restarts on each host by itself.
    local = ("MASTER_PORT", "TORCHELASTIC_RESTART_COUNT", "PMI_PORT")
    # A wrapper may have set RANK from the variables of a launcher that does name its jobs.
    starters = [each for each in LAUNCHERS[2:] if environ.get(each.size) == str(size)]
    if _is_slurm_shell(environ):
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


def size_of_running_mpi() -> int | None:
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi and mpi.Is_initialized() and not mpi.Is_finalized():
        return int(mpi.COMM_WORLD.size)
    return None


def refuse_unplaced_child() -> None:
    """torch's `spawn` tells a child its index but not the count, so the first may be alone."""
    module = sys.modules.get("multiprocessing")
    process = module and module.current_process()
    wrapper = getattr(sys.modules.get("torch.multiprocessing.spawn"), "_wrap", None)
    if process and wrapper and getattr(process, "_target", None) is wrapper and process._args[1]:
        raise BackendError(
            f"this is process {process._args[1]} of torch.multiprocessing.spawn, which does not "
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


def _spans_hosts(environ: Mapping[str, str], size: int, own: Launcher | None = None) -> bool:
    """By the first launcher that started this many ranks and can tell.

    That need not be the one that gave the rank: a wrapper may have set RANK from srun's.
    """
    for launcher in LAUNCHERS:
        if launcher is own or environ.get(launcher.size, "").strip() == str(size):
            if launcher.local_size in environ:
                return _number(environ, launcher.local_size) < size
            if launcher.hosts in environ:
                return _number(environ, launcher.hosts) > 1
    # srun also sets MPICH's rank and size, under --mpi=pmi2.
    by_srun = str(size) in map(environ.get, ("SLURM_NTASKS", "SLURM_STEP_NUM_TASKS", "PMI_SIZE"))
    return by_srun and environ.get("SLURM_STEP_NUM_NODES", "1") != "1"


def gives(environ: Mapping[str, str], rank: int, size: int) -> bool:
    """Whether the launcher gave this process that place."""
    try:
        is_stated = find_launcher(environ) is not None and not only_mpi_knows(environ)
        return is_stated and discover(environ)[:2] == (rank, size)
    except BackendError:
        return False


def is_on_one_host(environ: Mapping[str, str]) -> bool:
    """Whether the launcher says so. Not all do, and ranks started by hand have none."""
    launcher = find_launcher(environ)
    if launcher is None or environ.get(HOST_ID, "").strip():
        return False
    return environ.get(launcher.local_size) == str(_stated_size(environ, launcher))


def mpi_launch_size(environ: Mapping[str, str]) -> int | None:
    """How many processes were started for MPI, or None if no launcher that we know did that."""
    for launcher in LAUNCHERS:
        is_plain_srun = launcher.rank == "SLURM_PROCID" and "PMIX_RANK" not in environ
        if launcher.starts_mpi and not is_plain_srun and _has_started(environ, launcher):
            return _stated_size(environ, launcher)
    return None


def is_grandchild(environ: Mapping[str, str]) -> bool:
    """Whether torchrun, Paddle's launcher or a `spawn` started this process.

    MPI's variables are then that launcher's own, and a child cannot rely on starting MPI by them.
    """
    return "TORCHELASTIC_RUN_ID" in environ or "PADDLE_LOCAL_SIZE" in environ or bool(_spawner())


def _is_slurm_shell(environ: Mapping[str, str]) -> bool:
    """A batch script or salloc's shell: one process, though it is given a task's variables."""
    if "SLURM_STEP_ID" in environ:
        return not 0 <= _number(environ, "SLURM_STEP_ID") < _SLURM_RESERVED_STEPS
    return "SLURM_JOB_NODELIST" in environ


def _has_started(environ: Mapping[str, str], launcher: Launcher) -> bool:
    """Whether its variables are there, and are meant for this process."""
    if launcher.rank not in environ or not (launcher.omits_size or launcher.size in environ):
        return False
    if launcher.rank == "SLURM_PROCID":
        return not _is_slurm_shell(environ)
    if launcher.rank == "PMI_ID":
        return "PMI_PORT" in environ
    if launcher.rank == "MS_NODE_ID":
        return environ.get("MS_ROLE") == "MS_WORKER"
    if launcher.rank not in ("JSM_NAMESPACE_RANK", "PALS_RANKID", "ALPS_APP_PE", "PMIX_RANK"):
        return True
    # A batch script of Flux keeps the variables of whatever started Flux itself.
    if "FLUX_URI" in environ and "FLUX_TASK_RANK" not in environ:
        return False
    # srun sets these too, for MPI's sake. Its own say more, also in a batch script that has
    # inherited these from the step that submitted it.
    if mark := environ.get("PALS_APINFO" if launcher.rank == "PALS_RANKID" else "PMIX_NAMESPACE"):
        return not ("slurm" in mark and "SLURM_PROCID" in environ)
    is_sruns = environ.get("SLURM_PROCID") == environ[launcher.rank]
    return not (is_sruns and "SLURM_NTASKS" in environ and not _is_slurm_shell(environ))


def find_launcher(environ: Mapping[str, str]) -> Launcher | None:
    for launcher in LAUNCHERS:
        if _has_started(environ, launcher):
            return launcher
        if launcher in WELL_KNOWN and (launcher.rank in environ or launcher.size in environ):
            given, missing = launcher[:2] if launcher.rank in environ else launcher[1::-1]
            raise BackendError(f"{given} is set but {missing} is not; set both, or neither")
    if "MS_ROLE" in environ and environ.get("MS_WORKER_NUM", "1") != "1":
        raise BackendError(
            "msrun started this process with no rank: it is the scheduler, which must not train, "
            "or a worker that needs --node_rank. Call mindspore.communication.init() first, and "
            "then orthostrat.init(rank=..., world_size=...)"
        )
    return None


def _stated_size(environ: Mapping[str, str], launcher: Launcher) -> int | None:
    """The job's size, unless only MPI can tell."""
    if launcher.size in environ:
        return _number(environ, launcher.size)
    from orthostrat._job import launch_size

    size = launch_size.ask_launcher(environ, launcher.rank)
    # PALS points to its file wherever it starts ranks; without one, a lone rank 0 is all there is.
    is_alone = environ.get("PALS_LOCAL_SIZE") == "1" and environ[launcher.rank] == "0"
    return 1 if size is None and is_alone and "PALS_APINFO" not in environ else size


def only_mpi_knows(environ: Mapping[str, str]) -> bool:
    """Whether a launcher started this process, and left the job's size to MPI."""
    launcher = find_launcher(environ)
    return launcher is not None and _stated_size(environ, launcher) is None


def _find_size(environ: Mapping[str, str], launcher: Launcher, rank: int) -> int:
    if (size := _stated_size(environ, launcher)) is not None:
        return size
    from orthostrat._job import launch_size as launch_size

    local_size = _number(environ, launcher.local_size) if launcher.local_size in environ else 1
    try:
        if _spawner():
            raise BackendError("a child of a rank cannot start MPI")
        return launch_size.ask_mpi(rank, local_size)
    except BackendError as error:
        raise BackendError(
            f"{launcher.rank} is {rank}, so a launcher started this process, but it tells the "
            f"job's size only to MPI: {error}. Or set RANK and WORLD_SIZE, which are 0 and 1 for "
            "a process that runs alone"
        ) from None


def discover(
    environ: Mapping[str, str],
    store: str | None = None,
    given: tuple[int, int] | None = None,
) -> Place:
    """Find this process's place. `given` is a rank and size that override any launcher's."""
    if given:
        identity = _identity(environ, LAUNCHERS[0], store)
        name = _name(environ, LAUNCHERS[0], given[1])
        return Place(*given, given[0], _spans_hosts(environ, given[1]), identity, name)
    launcher = find_launcher(environ)
    if launcher is None:
        return Place(rank=0, world_size=1, local_rank=0)
    rank = _number(environ, launcher.rank)
    size = _find_size(environ, launcher, rank)
    if not 0 <= rank < size:
        source = launcher.size if launcher.size in environ else "the job's size"
        raise BackendError(
            f"{launcher.rank} is {rank} and {source} is {size}, "
            "but a rank is at least 0 and below the size"
        )
    local_name = next((name for name in launcher.local_rank if name in environ), launcher.rank)
    local = _number(environ, local_name)
    if local < 0:  # It may pass the size: ranks started by hand use it to pick a GPU.
        raise BackendError(f"{local_name} is {local}, but a local rank is at least 0")
    identity, name = _identity(environ, launcher, store), _name(environ, launcher, size)
    return Place(rank, size, local, _spans_hosts(environ, size, launcher), identity, name)


def digest(text: str) -> str:
    try:
        from _blake2 import blake2b  # hashlib has the same, but loads OpenSSL first.
    except ImportError:
        from hashlib import blake2b

    return blake2b(os.fsencode(text), digest_size=12).hexdigest()


def socket_prefix(identity: str) -> str:
    """How the abstract Unix sockets of a job are named."""
    return f"orthostrat/{os.geteuid()}/{digest(identity)}"


def host_number(environ: Mapping[str, str]) -> int:
    """Equal on processes that can reach each other's sockets, and so share memory."""
    name = environ.get(HOST_ID, "").strip()
    if not name:
        with open("/proc/sys/kernel/random/boot_id") as boot:
            name = boot.read() + os.readlink("/proc/self/ns/net")
    return int(digest(name)[:16], 16)


def ended_address(environ: Mapping[str, str]) -> str:
    """Where a launcher listens once the rank with this environment has exited.

    Peers that look for the rank find this SOCK_SEQPACKET socket and report the rank lost, where
    they would otherwise wait for it to start.
    """
    place = discover(environ, environ.get("ORTHOSTRAT_STORE"))
    return f"\0{socket_prefix(place.identity)}/ended/{place.rank}"
