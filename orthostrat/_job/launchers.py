"""The variables that each launcher sets, and which launcher started this process."""

from __future__ import annotations

import sys

from orthostrat._errors import BackendError
from orthostrat._typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from collections.abc import Mapping

JOB_ID = "ORTHOSTRAT_JOB_ID"

# Step numbers from here up stand for the batch, interactive and extern steps.
_SLURM_RESERVED_STEPS = 0xFFFFFFF0


class Launcher(NamedTuple):
    """The names of one launcher's variables."""

    rank: str
    size: str
    local_rank: tuple[str, ...] = ()
    local_size: str = ""
    identity: tuple[str, ...] = ()
    """Together these tell one of its jobs from another."""
    hosts: str = ""
    """The number of hosts, where it gives no `local_size`."""
    starts_mpi: bool = True
    omits_size: bool = False
    """Whether its rank variable alone shows that it started this process."""


# For these launchers, a rank without a size, or a size without a rank, is an error.
WELL_KNOWN = (
    Launcher(
        "RANK",
        "WORLD_SIZE",
        ("LOCAL_RANK",),
        "LOCAL_WORLD_SIZE",
        (JOB_ID, "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"),
        starts_mpi=False,
    ),
    Launcher(
        "PADDLE_TRAINER_ID",
        "PADDLE_TRAINERS_NUM",
        ("PADDLE_LOCAL_RANK", "PADDLE_RANK_IN_NODE"),
        "PADDLE_LOCAL_SIZE",
        ("PADDLE_MASTER", "PADDLE_TRAINER_ENDPOINTS"),
        starts_mpi=False,
    ),
    Launcher(
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        ("OMPI_COMM_WORLD_LOCAL_RANK",),
        "OMPI_COMM_WORLD_LOCAL_SIZE",
        ("PMIX_NAMESPACE",),
    ),
    # The mpiexec of MPICH or Intel MPI, srun under --mpi=pmi2, and Flux and PALS with their PMI.
    Launcher(
        "PMI_RANK",
        "PMI_SIZE",
        (
            *("MPI_LOCALRANKID", "FLUX_TASK_LOCAL_ID", "PMI_LOCAL_RANK", "PALS_LOCAL_RANKID"),
            "SLURM_LOCALID",
        ),
        "MPI_LOCALNRANKS",
        ("PMI_PORT", "SLURM_JOB_ID", "SLURM_STEP_ID", "FLUX_JOB_ID", "PALS_APID"),
    ),
)

# Lightning sets no RANK. Its LOCAL_RANK is the rank on node 0 only.
LIGHTNING = WELL_KNOWN[0]._replace(rank="LOCAL_RANK")

# A launcher comes before those that may have started it, whose variables its ranks inherit.
LAUNCHERS = (
    *WELL_KNOWN,
    # DeepSpeed's launcher and Kubeflow's training operator. This row adds only their hosts.
    Launcher("RANK", "WORLD_SIZE", (), "LOCAL_SIZE", hosts="PET_NNODES", starts_mpi=False),
    # horovodrun over Gloo, and MindSpore's msrun.
    Launcher(
        "HOROVOD_RANK",
        "HOROVOD_SIZE",
        ("HOROVOD_LOCAL_RANK",),
        "HOROVOD_LOCAL_SIZE",
        ("HOROVOD_GLOO_RENDEZVOUS_PORT",),
        starts_mpi=False,
    ),
    Launcher(
        "MS_NODE_ID", "MS_WORKER_NUM", ("DEVICE_ID",), "", ("MS_SCHED_PORT",), starts_mpi=False
    ),
    # MVAPICH's mpirun_rsh.
    Launcher(
        "MV2_COMM_WORLD_RANK",
        "MV2_COMM_WORLD_SIZE",
        ("MV2_COMM_WORLD_LOCAL_RANK",),
        "MV2_COMM_WORLD_LOCAL_SIZE",
        ("MPIRUN_ID", "PMI_PORT"),
    ),
    Launcher("MPIRUN_RANK", "MPIRUN_NPROCS", (), "", ("MPIRUN_ID",), "MV2_NUM_NODES_IN_JOB"),
    # MPICH's mpiexec under -pmi-port, which gives no size, and mpirun_rsh again.
    Launcher(
        "PMI_ID",
        "MPIRUN_NPROCS",
        ("MPI_LOCALRANKID",),
        "MPI_LOCALNRANKS",
        ("MPIRUN_ID", "PMI_PORT"),
        omits_size=True,
    ),
    # Platform MPI, IBM's POE, and HPE's MPT.
    Launcher("MPI_RANKID", "MPI_NRANKS", ("MPI_LOCALRANKID",), "MPI_LOCALNRANKS"),
    Launcher("MP_CHILD", "MP_PROCS"),
    Launcher("MPT_MPI_RANK", "", ("MPT_LRANK",), omits_size=True),
    Launcher(
        "FLUX_TASK_RANK",
        "FLUX_JOB_SIZE",
        ("FLUX_TASK_LOCAL_ID",),
        identity=("FLUX_JOB_ID",),
        hosts="FLUX_JOB_NNODES",
    ),
    # LSF's jsrun.
    Launcher(
        "JSM_NAMESPACE_RANK",
        "JSM_NAMESPACE_SIZE",
        ("JSM_NAMESPACE_LOCAL_RANK",),
        "JSM_NAMESPACE_LOCAL_SIZE",
        ("LSB_JOBID", "PMIX_NAMESPACE"),
    ),
    # Cray's mpiexec and aprun under PALS, and its aprun under ALPS.
    Launcher(
        "PALS_RANKID",
        "PMI_SIZE",
        ("PALS_LOCAL_RANKID", "PMI_LOCAL_RANK"),
        "PALS_LOCAL_SIZE",
        ("PALS_APID",),
        omits_size=True,
    ),
    # Cray's PMI, under PALS or srun. This row adds only its hosts.
    Launcher("PMI_RANK", "PMI_SIZE", (), "PMI_LOCAL_SIZE"),
    Launcher("ALPS_APP_PE", "", identity=("ALPS_APP_ID",), omits_size=True),
    Launcher("PMIX_RANK", "", identity=("PMIX_NAMESPACE",), omits_size=True),
    # Under `srun --preserve-env`, SLURM_NTASKS counts the allocation's tasks and not the step's.
    *(
        Launcher("SLURM_PROCID", size, ("SLURM_LOCALID",), "", ("SLURM_JOB_ID", "SLURM_STEP_ID"))
        for size in ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")
    ),
)


def read_number(environ: Mapping[str, str], name: str) -> int:
    try:
        return int(environ[name])
    except ValueError:
        raise BackendError(f"{name} must be a whole number, not {environ[name]!r}") from None


def size_of_running_mpi() -> int | None:
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi and mpi.Is_initialized() and not mpi.Is_finalized():
        return int(mpi.COMM_WORLD.size)
    return None


def _is_pty_shell(environ: Mapping[str, str]) -> bool:
    """Whether this is under `srun --pty bash`, whose other tasks read no input and exit at once.

    The variables are those of `srun --pty python train.py`, where every task is a rank.
    """
    task = environ.get("SLURM_TASK_PID", "")
    if "SLURM_PTY_PORT" not in environ or environ.get("SLURM_PROCID") != "0" or not task.isdigit():
        return False
    from orthostrat._job import shells

    return shells.is_under_interactive_shell(read_number(environ, "SLURM_TASK_PID"))


def is_slurm_shell(environ: Mapping[str, str]) -> bool:
    """A batch script or an interactive shell: one process, though it has a task's variables."""
    if _is_pty_shell(environ):
        return True
    if "SLURM_STEP_ID" in environ:
        return not 0 <= read_number(environ, "SLURM_STEP_ID") < _SLURM_RESERVED_STEPS
    return "SLURM_JOB_NODELIST" in environ


def _has_started(environ: Mapping[str, str], launcher: Launcher) -> bool:
    """Whether the launcher's variables are set, and are meant for this process."""
    if launcher.rank not in environ or not (launcher.omits_size or launcher.size in environ):
        return False
    if launcher.rank == "SLURM_PROCID":
        return not is_slurm_shell(environ)
    if launcher.rank == "PMI_RANK":
        # srun gives these to a shell too. A launcher that is started there adds its own.
        is_sruns = not any(name in environ for name in ("MPI_LOCALNRANKS", "FLUX_TASK_RANK"))
        is_sruns = is_sruns and environ["PMI_SIZE"] == environ.get("SLURM_STEP_NUM_TASKS")
        return not (is_sruns and _is_pty_shell(environ))
    if launcher.rank == "PMI_ID":
        return "PMI_PORT" in environ
    if launcher.rank == "MS_NODE_ID":
        return environ.get("MS_ROLE") == "MS_WORKER"
    if launcher.rank not in ("JSM_NAMESPACE_RANK", "PALS_RANKID", "ALPS_APP_PE", "PMIX_RANK"):
        return True
    # A batch script of Flux keeps the variables of whatever started Flux itself.
    if "FLUX_URI" in environ and "FLUX_TASK_RANK" not in environ:
        return False
    # srun sets these too, for MPI. Slurm's own variables say more and so take precedence, also in
    # a batch script that has inherited these from the step that submitted it.
    if mark := environ.get("PALS_APINFO" if launcher.rank == "PALS_RANKID" else "PMIX_NAMESPACE"):
        return not ("slurm" in mark and "SLURM_PROCID" in environ)
    is_sruns = environ.get("SLURM_PROCID") == environ[launcher.rank]
    return not (is_sruns and "SLURM_NTASKS" in environ and not is_slurm_shell(environ))


def find_launcher(environ: Mapping[str, str]) -> Launcher | None:
    for launcher in LAUNCHERS:
        if _has_started(environ, launcher):
            return launcher
        if launcher in WELL_KNOWN and (launcher.rank in environ) != (launcher.size in environ):
            given, missing = launcher[:2] if launcher.rank in environ else launcher[1::-1]
            if missing == "RANK" and "LOCAL_RANK" in environ and "NODE_RANK" in environ:
                return LIGHTNING
            if missing == "PMI_SIZE" and environ.get("PALS_RANKID") == environ[given]:
                continue  # PALS has the size in its file.
            raise BackendError(f"{given} is set but {missing} is not; set both, or neither")
    if "MS_ROLE" in environ and environ.get("MS_WORKER_NUM", "1") != "1":
        raise BackendError(
            "msrun started this process with no rank: it is the scheduler, which must not train, "
            "or a worker that needs --node_rank. Call mindspore.communication.init() first, and "
            "then orthostrat.init(rank=..., world_size=...)"
        )
    return None


def stated_size(environ: Mapping[str, str], launcher: Launcher) -> int | None:
    """The job's size, unless only MPI can tell."""
    if launcher.size in environ:
        return read_number(environ, launcher.size)
    from orthostrat._job import launch_size

    size = launch_size.ask_launcher(environ, launcher.rank, size_of_running_mpi() is not None)
    # PALS points to its file wherever it starts ranks; without one, a lone rank 0 is all there is.
    is_alone = environ.get("PALS_LOCAL_SIZE") == "1" and environ[launcher.rank] == "0"
    return 1 if size is None and is_alone and "PALS_APINFO" not in environ else size


def mpi_launch_size(environ: Mapping[str, str]) -> int | None:
    """How many processes were started for MPI, or None if no launcher that we know did that."""
    for launcher in LAUNCHERS:
        is_plain_srun = launcher.rank == "SLURM_PROCID" and "PMIX_RANK" not in environ
        if launcher.starts_mpi and not is_plain_srun and _has_started(environ, launcher):
            return stated_size(environ, launcher)
    return None
