"""Reading a process's place in its job from each launcher's variables."""

import os
import socket
import struct
import sys

import pytest
from support.processes import clean_environ, run_together

from orthostrat import BackendError
from orthostrat._job import discovery
from orthostrat._job.discovery import (
    Place,
    discover,
    ended_address,
    gives,
    socket_prefix,
)
from orthostrat._job.launchers import mpi_launch_size
from orthostrat._job.shells import is_interactive_shell


def environ(text):
    return dict(pair.split("=") for pair in text.split())


BY_HAND = "RANK=3 WORLD_SIZE=4"
PADDLE = "PADDLE_TRAINER_ID=1 PADDLE_TRAINERS_NUM=2"
OPEN_MPI = "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=4"
MPICH = "PMI_RANK=4 PMI_SIZE=6"
SRUN = "SLURM_PROCID=5 SLURM_NTASKS=8"
SLURM_SHELL = "SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_JOB_ID=7 SLURM_JOB_NODELIST=a"
FLUX = "FLUX_TASK_RANK=3 FLUX_JOB_SIZE=4 FLUX_TASK_LOCAL_ID=1 FLUX_URI=local"
JSRUN = "JSM_NAMESPACE_RANK=3 JSM_NAMESPACE_SIZE=4 JSM_NAMESPACE_LOCAL_RANK=1 PMIX_RANK=3"
MVAPICH = "MV2_COMM_WORLD_RANK=3 MV2_COMM_WORLD_SIZE=4 MV2_COMM_WORLD_LOCAL_RANK=1"
PALS = "PALS_RANKID=4 PALS_LOCAL_RANKID=1 PALS_LOCAL_SIZE=3 PMIX_RANK=4"
SRUNS_PMIX = "PMIX_RANK=0 PMIX_NAMESPACE=slurm.pmix.6.0"
ONE_TASK = "SLURM_PROCID=0 SLURM_NTASKS=1 SLURM_STEP_ID=0"
KUBEFLOW = f"{BY_HAND} PET_NNODES=4 PET_NODE_RANK=3 PET_NPROC_PER_NODE=auto"
LIGHTNING = "WORLD_SIZE=4 LOCAL_RANK=1 MASTER_PORT=1"


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", (0, 1, 0)),
        (BY_HAND, (3, 4, 3)),
        (f"{BY_HAND} LOCAL_RANK=1", (3, 4, 1)),
        (f"{BY_HAND} SLURM_PROCID=0 SLURM_NTASKS=1 SLURM_LOCALID=0", (3, 4, 3)),
        (f"{BY_HAND} {PADDLE} {OPEN_MPI} {MPICH} {SRUN}", (3, 4, 3)),
        (f"{PADDLE} {OPEN_MPI} {MPICH} {SRUN} PADDLE_RANK_IN_NODE=0", (1, 2, 0)),
        (f"{OPEN_MPI} {MPICH} {SRUN} LOCAL_RANK=3", (2, 4, 2)),
        (f"{OPEN_MPI} OMPI_COMM_WORLD_LOCAL_RANK=0", (2, 4, 0)),
        (f"{MPICH} {SRUN} MPI_LOCALRANKID=1", (4, 6, 1)),
        (f"{MPICH} {SRUN} SLURM_LOCALID=2", (4, 6, 2)),
        (f"{SRUN} SLURM_LOCALID=1", (5, 8, 1)),
        (f"{SLURM_SHELL} SLURM_STEP_ID=0", (0, 8, 0)),
        pytest.param(SLURM_SHELL, (0, 1, 0), id="batch script"),
        pytest.param(f"{SLURM_SHELL} SLURM_STEP_ID=4294967290", (0, 1, 0), id="interactive step"),
        ("SLURM_NTASKS=8", (0, 1, 0)),
        ("SLURM_PROCID=0", (0, 1, 0)),
        ("SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_ID=0", (1, 2, 1)),
        (f"{SRUN} PMIX_RANK=5 PMIX_NAMESPACE=slurm.pmix.7.0", (5, 8, 5)),
        (f"{FLUX} {ONE_TASK} PALS_RANKID=0", (3, 4, 1)),
        (f"{FLUX} PMI_RANK=3 PMI_SIZE=4", (3, 4, 1)),
        (JSRUN, (3, 4, 1)),
        (KUBEFLOW, (3, 4, 0)),
        (f"{LIGHTNING} NODE_RANK=0", (1, 4, 1)),
        (f"{LIGHTNING} NODE_RANK=0 {ONE_TASK}", (1, 4, 1)),
        (f"{MPICH} PMI_LOCAL_RANK=1 PMI_LOCAL_SIZE=3", (4, 6, 1)),
        pytest.param(f"{SRUN} SLURM_STEP_NUM_TASKS=6", (5, 6, 5), id="srun -E"),
        (f"{MVAPICH} {SLURM_SHELL}", (3, 4, 1)),
        ("PMI_ID=3 PMI_PORT=unused MPIRUN_NPROCS=4", (3, 4, 3)),
        ("MPIRUN_RANK=3 MPIRUN_NPROCS=4", (3, 4, 3)),
        (f"{MPICH} {PALS}", (4, 6, 1)),
        ("MPI_RANKID=3 MPI_NRANKS=4 MPI_LOCALRANKID=1", (3, 4, 1)),
        ("MP_CHILD=3 MP_PROCS=4", (3, 4, 3)),
        (f"HOROVOD_RANK=3 HOROVOD_SIZE=4 HOROVOD_LOCAL_RANK=1 {ONE_TASK}", (3, 4, 1)),
        ("MS_ROLE=MS_WORKER MS_NODE_ID=3 MS_WORKER_NUM=4 DEVICE_ID=1", (3, 4, 1)),
        pytest.param("MS_NODE_ID=3 MS_WORKER_NUM=4", (0, 1, 0), id="msrun's simulation"),
        pytest.param(f"{SLURM_SHELL} {SRUNS_PMIX}", (0, 1, 0), id="sbatch from a PMIx step"),
        (f"{SLURM_SHELL} PALS_RANKID=0 PALS_APINFO=/var/spool/slurmd/apinfo", (0, 1, 0)),
        ("PALS_RANKID=0 PALS_LOCAL_SIZE=1", (0, 1, 0)),
        pytest.param("PBS_JOBID=7 PBS_NP=8 PBS_TASKNUM=1 PALS_PMI=pmix", (0, 1, 0), id="PBS"),
        pytest.param("LSB_JOBID=7 LSB_DJOB_NUMPROC=8 MP_PROCS=8", (0, 1, 0), id="LSF"),
        pytest.param(f"FLUX_URI=local {PALS} {JSRUN}", (0, 1, 0), id="flux batch"),
    ],
)
def test_rank_size_and_local_rank_come_from_one_launcher(variables, expected):
    assert discover(environ(variables))[:3] == expected


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ("RANK=0", "RANK is set but WORLD_SIZE is not"),
        (f"WORLD_SIZE=2 {OPEN_MPI}", "WORLD_SIZE is set but RANK is not"),
        (f"PMI_RANK=0 {SRUN}", "PMI_RANK is set but PMI_SIZE is not"),
        (LIGHTNING, "WORLD_SIZE is set but RANK is not"),
        (f"{LIGHTNING} NODE_RANK=1", "NODE_RANK is 1 and RANK is not set.* setup"),
        ("RANK=one WORLD_SIZE=2", "RANK must be a whole number, not 'one'"),
        ("RANK=0 WORLD_SIZE=", "WORLD_SIZE must be a whole number, not ''"),
        ("RANK=2 WORLD_SIZE=2", "RANK is 2 and WORLD_SIZE is 2"),
        ("RANK=-1 WORLD_SIZE=2", "RANK is -1 and WORLD_SIZE is 2"),
        (f"{BY_HAND} LOCAL_RANK=-1", "LOCAL_RANK is -1"),
        (f"{MPICH} PMI_FD=99999", "PMI_FD is 99999"),
    ],
)
def test_bad_variables_are_named(variables, message):
    with pytest.raises(BackendError, match=message):
        discover(environ(variables))


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (BY_HAND, False),
        (f"{BY_HAND} LOCAL_WORLD_SIZE=4", False),
        (f"{BY_HAND} LOCAL_WORLD_SIZE=2", True),
        (f"{BY_HAND} LOCAL_WORLD_SIZE=4 SLURM_STEP_NUM_NODES=2", False),
        (f"{OPEN_MPI} OMPI_COMM_WORLD_LOCAL_SIZE=1", True),
        (f"{FLUX} FLUX_JOB_NNODES=1", False),
        (f"{FLUX} PMI_RANK=3 PMI_SIZE=4 FLUX_JOB_NNODES=2", True),
        (f"{JSRUN} JSM_NAMESPACE_LOCAL_SIZE=2", True),
        (f"{MPICH} {PALS}", True),
        (f"{MPICH} PMI_LOCAL_SIZE=3", True),
        (f"{MPICH} PMI_LOCAL_SIZE=6", False),
        (f"{FLUX} PMI_RANK=3 PMI_SIZE=4 FLUX_JOB_NNODES=1 PMI_LOCAL_SIZE=1", False),
        (f"{BY_HAND} LOCAL_SIZE=2", True),
        (f"{BY_HAND} LOCAL_SIZE=4", False),
        (f"{BY_HAND} LOCAL_SIZE=2 LOCAL_WORLD_SIZE=4", False),
        (KUBEFLOW, True),
        (f"{KUBEFLOW} LOCAL_WORLD_SIZE=4", False),
        (f"{BY_HAND} PET_NNODES=1", False),
        (f"{BY_HAND} PET_NNODES=1:4", False),
        (f"{SRUN} SLURM_STEP_NUM_NODES=1", False),
        (f"{SRUN} SLURM_STEP_NUM_NODES=2", True),
        (f"{MPICH} {SRUN} SLURM_STEP_NUM_NODES=2", True),
    ],
)
def test_jobs_that_span_hosts_are_recognised(variables, expected):
    assert discover(environ(variables)).spans_hosts is expected


@pytest.mark.parametrize(
    ("launcher", "name"),
    [
        (BY_HAND, "ORTHOSTRAT_JOB_ID"),
        (BY_HAND, "MASTER_PORT"),
        (BY_HAND, "TORCHELASTIC_RESTART_COUNT"),
        (PADDLE, "PADDLE_MASTER"),
        (OPEN_MPI, "PMIX_NAMESPACE"),
        (SRUN, "SLURM_STEP_ID"),
        (FLUX, "FLUX_JOB_ID"),
        (JSRUN, "PMIX_NAMESPACE"),
        (MVAPICH, "MPIRUN_ID"),
        (f"{MPICH} {PALS}", "PALS_APID"),
    ],
)
def test_identity_tells_jobs_apart(launcher, name):
    first, second = (discover(environ(f"{launcher} {name}={n}")).identity for n in (1, 2))
    assert socket_prefix(first) != socket_prefix(second)
    assert discover(environ(launcher)).identity == ""


def test_a_store_replaces_the_port_however_its_path_is_spelled(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path)
    one = discover(environ("RANK=0 WORLD_SIZE=2 MASTER_PORT=1"), str(tmp_path))
    two = discover(environ("RANK=1 WORLD_SIZE=2 MASTER_PORT=2"), str(tmp_path / "link"))
    other = discover(environ("RANK=1 WORLD_SIZE=2 MASTER_PORT=2"), str(tmp_path / "other"))
    assert one.identity == two.identity != other.identity


def test_a_rank_copied_from_sruns_still_names_its_job_in_a_store():
    def name(variables):
        return discover(environ(f"RANK=5 WORLD_SIZE=8 {variables}"), "store").name

    assert len({name(f"{SRUN} SLURM_JOB_ID={job} SLURM_STEP_ID=0") for job in (1, 2)}) == 2
    # A batch script may start one rank itself, and the others by ssh.
    assert name(SLURM_SHELL) == name("")


def test_mpich_ranks_are_known_by_their_proxy():
    ours, proxy = socket.socketpair()
    with ours, proxy:
        place = discover(environ(f"{MPICH} PMI_FD={ours.fileno()}"))
        assert place.identity.split() == [str(os.getpid())]
        assert ours.send(b"still open") == 10


def test_a_given_rank_and_size_override_even_bad_variables():
    assert discover(environ("RANK=x"), given=(5, 9)) == Place(5, 9, 5)


@pytest.mark.parametrize(
    ("variables", "parents", "expected"),
    [
        ("LOCAL_RANK=1", None, 1),
        ("LOCAL_RANK=1", "", 1),
        ("LOCAL_RANK=1", "LOCAL_RANK=0", 1),
        ("LOCAL_RANK=0", "LOCAL_RANK=0", 5),
        ("RANK=5 LOCAL_RANK=0", "LOCAL_RANK=0", 5),
        ("RANK=5 WORLD_SIZE=8 LOCAL_RANK=0", "LOCAL_RANK=0", 5),
        ("RANK=5 WORLD_SIZE=8 LOCAL_RANK=1", "", 1),
        ("RANK=5 WORLD_SIZE=8 LOCAL_RANK=1", "RANK=5 LOCAL_RANK=1", 1),
        ("RANK=0 WORLD_SIZE=8 LOCAL_RANK=1", "RANK=0 LOCAL_RANK=0", 1),
        ("RANK=2 WORLD_SIZE=8 LOCAL_RANK=2", None, 2),
        ("RANK=0 WORLD_SIZE=8 LOCAL_RANK=0", "RANK=0 LOCAL_RANK=0", 5),
        pytest.param("RANK=0 WORLD_SIZE=1 LOCAL_RANK=0", None, 5, id="another job's"),
        ("LOCAL_RANK=-1", None, 5),
        ("LOCAL_RANK=", None, 5),
        ("RANK=5 WORLD_SIZE=8 LOCAL_RANK=-1", None, 5),
        (f"{SRUN} SLURM_LOCALID=1 LOCAL_RANK=-1", None, 1),
        (f"{SRUN} SLURM_LOCALID=1", None, 1),
        (f"{ONE_TASK} SLURM_LOCALID=0", "", 5),
    ],
)
def test_a_given_rank_keeps_a_local_rank_that_is_its_own(variables, parents, expected, monkeypatch):
    if parents is not None:
        monkeypatch.setattr(discovery, "_spawner", lambda: "children of 1")
        monkeypatch.setattr(discovery, "inherited_environ", lambda: environ(parents))
    assert discover(environ(variables), given=(5, 8))[:3] == (5, 8, expected)


CHILDREN = """
import multiprocessing, os

def child(own):
    os.environ.update(own)
    import orthostrat
    orthostrat.init("dry", rank=3, world_size=4)
    print(orthostrat.get_local_rank(), flush=True)

def run(method, **own):
    process = multiprocessing.get_context(method).Process(target=child, args=[own])
    process.start()
    process.join()

if __name__ == "__main__":
    os.environ["LOCAL_RANK"] = "0"
    run("fork")
    import orthostrat
    for method in ("fork", "spawn", "forkserver"):
        run(method)
        run(method, LOCAL_RANK="1")
"""


def test_children_tell_their_own_local_rank_from_their_parents(tmp_path):
    (tmp_path / "script.py").write_text(CHILDREN)
    (result,) = run_together([[sys.executable, "-S", "script.py"]], clean_environ(), tmp_path)
    assert result.stdout.split() == ["3", *["3", "1"] * 3], result.stderr


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        *((each, True) for each in ("bash", "-zsh", "/bin/bash -il --norc", "bash --rcfile rc")),
        *((each, False) for each in ("", "python", "sh job.sh", "bash -lc python", "bash -e job")),
    ],
)
def test_an_interactive_shell_is_known_by_its_command_line(command, expected):
    assert is_interactive_shell(command.encode().split()) is expected


def test_hosts_are_told_apart_by_name_where_the_kernel_has_no_boot_id(monkeypatch):
    def missing(path):
        raise FileNotFoundError(path)

    def number(name):
        monkeypatch.setattr(os, "uname", lambda: os.uname_result(("Linux", name, "", "", "")))
        return discovery.host_number({})

    monkeypatch.setattr(discovery, "open", missing, raising=False)
    assert number("alpha") == number("alpha") != number("beta")


def test_ended_address_is_short_and_particular_to_the_rank():
    base = {"WORLD_SIZE": "2", "ORTHOSTRAT_STORE": "/\udcff" + "long" * 100}
    first, second = (ended_address(base | {"RANK": rank}) for rank in "01")
    assert first != second
    assert first.startswith("\0")
    assert len(first.encode()) < 108


@pytest.fixture
def no_mpi4py(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    monkeypatch.delitem(sys.modules, "mpi4py.MPI", raising=False)


@pytest.mark.parametrize(
    "variables",
    [
        PALS,
        "PALS_RANKID=0 PALS_LOCAL_SIZE=2",
        "PALS_RANKID=0 PALS_LOCAL_SIZE=1 PALS_APINFO=/dev/null",
        "ALPS_APP_PE=0",
        "MPT_MPI_RANK=1",
        "PMI_ID=0 PMI_PORT=nonsense",
        "PMIX_RANK=0",
        SRUNS_PMIX,
        f"PALS_RANKID=0 PALS_LOCAL_SIZE=2 PALS_APINFO=/dev/null {ONE_TASK} {SRUNS_PMIX}",
        f"PMIX_RANK=0 PMIX_NAMESPACE=prterun@1 {ONE_TASK}",
        f"PMIX_RANK=1 {SLURM_SHELL}",
    ],
)
def test_a_rank_with_no_size_is_never_taken_for_the_whole_job(variables, no_mpi4py):
    name = variables.partition("=")[0]
    with pytest.raises(BackendError, match=f"{name} is .* install mpi4py.* RANK and WORLD_SIZE"):
        discover(environ(variables))
    assert not gives(environ(variables), 0, 1)
    assert discover(environ(f"{variables} RANK=0 WORLD_SIZE=1"))[:2] == (0, 1)


@pytest.mark.parametrize("role", ["MS_SCHED", "MS_SCHED MS_NODE_ID=0", "MS_WORKER"])
def test_a_process_of_msrun_with_no_rank_does_not_train_alone(role):
    with pytest.raises(BackendError, match="msrun started this process with no rank"):
        discover(environ(f"MS_ROLE={role} MS_WORKER_NUM=4 RANK_ID=0"))


def test_pals_gives_the_size_in_a_file(tmp_path, no_mpi4py):
    def place(variables, ranks, version=5):
        header = struct.pack("iQQQiQQiQQi", version, 999, 36, 160, 0, 12, 160, 1, 12, 172, ranks)
        (tmp_path / "apinfo").write_bytes(header.ljust(999))
        given = environ(variables) | {"PALS_APINFO": str(tmp_path / "apinfo")}
        return (*discover(given)[:4], mpi_launch_size(given))

    assert place(PALS, 6) == place(PALS, 6, version=1) == (4, 6, 1, True, 6)
    assert place(f"{PALS} PMI_RANK=4", 6) == (4, 6, 1, True, 6)
    assert place(f"{PALS} RANK=4 WORLD_SIZE=6 LOCAL_RANK=1", 6) == (4, 6, 1, True, 6)
    assert place("PALS_RANKID=0 PALS_LOCAL_SIZE=1", 2) == (0, 2, 0, True, 2)
    assert place("PALS_RANKID=0 PALS_LOCAL_SIZE=1", 1) == (0, 1, 0, False, 1)
    for ranks, version in [(6, 6), (0, 5), (70, 5)]:
        with pytest.raises(BackendError, match="size only to MPI"):
            place(PALS, ranks, version)
