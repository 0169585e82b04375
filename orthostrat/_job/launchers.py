"""The variables that each launcher sets."""

from orthostrat._typing import NamedTuple

JOB_ID = "ORTHOSTRAT_JOB_ID"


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
    """Whether its rank alone shows that it started this process."""


# With these, one variable of the pair is a mistake.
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

# A launcher comes before those that may have started it, whose variables its ranks inherit.
LAUNCHERS = (
    *WELL_KNOWN,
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
        ("PALS_LOCAL_RANKID",),
        "PALS_LOCAL_SIZE",
        ("PALS_APID",),
        omits_size=True,
    ),
    Launcher("ALPS_APP_PE", "", identity=("ALPS_APP_ID",), omits_size=True),
    Launcher("PMIX_RANK", "", identity=("PMIX_NAMESPACE",), omits_size=True),
    # `srun --preserve-env` may leave only the step's own count.
    *(
        Launcher("SLURM_PROCID", size, ("SLURM_LOCALID",), "", ("SLURM_JOB_ID", "SLURM_STEP_ID"))
        for size in ("SLURM_NTASKS", "SLURM_STEP_NUM_TASKS")
    ),
)
