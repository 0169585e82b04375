"""The example gives the same losses under every launcher, on one host."""

import os
import pty
import select
import shlex
import socket
import subprocess
import sys

import pytest
from support import launched
from support.frameworks import needs_paddle, needs_torch
from support.hosts import two_hosts
from support.launched import reports
from support.mpis import MPICH, each_mpi, needs
from support.processes import DEADLINE, clean_environ, loopback_only, run_together
from support.slurm import cluster

RANKS = 2
SCRIPT = launched.__file__
ENVIRON = clean_environ() | {"OMP_NUM_THREADS": "1"}
TORCHRUN = ["-m", "torch.distributed.run", f"--nproc-per-node={RANKS}", "--standalone"]


def python(directory, *arguments):
    command = [*loopback_only(), sys.executable, *arguments]
    return reports(directory, *run_together([command], ENVIRON, directory))


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    """Every rank's place, losses to the last bit and backends, under our own launcher."""
    launcher = ["-m", "orthostrat", "run", "-n", RANKS]
    facts = python(tmp_path_factory.mktemp("expected"), *launcher, SCRIPT, "train")
    assert facts["place"] == [[rank, RANKS, rank] for rank in range(RANKS)]
    return facts


@pytest.mark.parametrize(
    "arguments",
    [
        pytest.param([*TORCHRUN, SCRIPT, "train"], id="torchrun", marks=needs_torch),
        pytest.param(
            [*TORCHRUN, "--max-restarts=1", SCRIPT, "train_after_a_crash"],
            id="torchrun after a restart",
            marks=[needs_torch, pytest.mark.slow],
        ),
        pytest.param(
            [SCRIPT, "torch_spawn", RANKS],
            id="torch spawn",
            marks=[needs_torch, pytest.mark.slow],
        ),
        pytest.param(
            ["-m", "paddle.distributed.launch", f"--nproc_per_node={RANKS}", SCRIPT, "train"],
            id="paddle launch",
            marks=needs_paddle,
        ),
        pytest.param(
            [SCRIPT, "paddle_spawn", RANKS],
            id="paddle spawn",
            marks=[needs_paddle, pytest.mark.slow],
        ),
    ],
)
def test_launchers_of_frameworks(arguments, expected, tmp_path):
    assert python(tmp_path, *arguments) == expected


@each_mpi
def test_mpiexec(mpi, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert reports(tmp_path, mpi.run(RANKS, SCRIPT, "train")) == expected


ADD_RANKS = """
import array, orthostrat, sys
total = array.array("q", [1 << orthostrat.ParallelContext().global_rank])
orthostrat.get_group().all_reduce(total)
place = orthostrat.get_rank(), orthostrat.get_world_size(), orthostrat.get_local_rank()
sys.stdout.write(f"{place} {total[0]} {'mpi4py.MPI' in sys.modules}\\n")
"""
# MPI finds its launcher by variables that it has read by then.
ONLY_PMIX = """
import os
from mpi4py import MPI
os.environ["PMIX_RANK"] = os.environ.pop("PMI_ID")
"""


@needs(MPICH)
@pytest.mark.parametrize(
    ("ranks", "prelude", "uses_mpi"),
    [
        pytest.param(3, "", False, id="without MPI"),
        pytest.param(1, "", False, id="alone"),
        pytest.param(2, "from mpi4py import MPI", True, id="after MPI has started"),
        pytest.param(2, "import orthostrat; orthostrat.init('mpi')", True, id="before"),
        pytest.param(2, ONLY_PMIX, True, id="a rank and nothing else"),
        pytest.param(2, f"{ONLY_PMIX}del os.environ['PMIX_RANK']", True, id="not even a rank"),
    ],
)
def test_an_mpiexec_that_gives_no_size_starts_the_whole_job(ranks, prelude, uses_mpi):
    command = [*loopback_only(), MPICH.mpiexec, "-pmi-port", "-n", ranks, MPICH.python]
    (result,) = run_together([[*command, "-c", prelude + ADD_RANKS]], MPICH.environ(), None)
    assert sorted(result.stdout.splitlines()) == [
        f"{rank, ranks, rank} {2**ranks - 1} {uses_mpi}" for rank in range(ranks)
    ], result.stderr
    assert result.returncode == 0


@needs(MPICH)
def test_an_mpi_that_does_not_know_the_launcher_is_not_believed():
    command = [*loopback_only(), MPICH.python, "-c", ADD_RANKS]
    variables = {"PALS_RANKID": "0", "PALS_LOCAL_SIZE": "2"}
    (result,) = run_together([command], MPICH.environ() | variables, None)
    assert "this is rank 0 of 1, so it does not work with this launcher" in result.stderr


@pytest.mark.parametrize(
    "variables",
    [
        pytest.param("RANK={rank} WORLD_SIZE={size} ORTHOSTRAT_STORE=store", id="by hand"),
        pytest.param("RANK={rank} WORLD_SIZE={size} MASTER_PORT={job}", id="by hand with a port"),
        pytest.param(
            "SLURM_PROCID={rank} SLURM_LOCALID={rank} SLURM_NTASKS={size} SLURM_JOB_ID={job} "
            "SLURM_STEP_ID=0 SLURM_STEP_NUM_NODES=1 SLURM_JOB_NODELIST=alpha",
            id="those that srun documents",
        ),
        pytest.param(
            "FLUX_TASK_RANK={rank} FLUX_TASK_LOCAL_ID={rank} FLUX_JOB_SIZE={size} "
            "FLUX_JOB_ID=f{job} FLUX_JOB_NNODES=1",
            id="those that Flux sets",
        ),
    ],
)
def test_a_job_starts_from_variables_alone(variables, expected, tmp_path):
    job = 1024 + os.getpid() % 60000
    settings = [variables.format(rank=rank, size=RANKS, job=job) for rank in range(RANKS)]
    commands = [["env", *each.split(), sys.executable, SCRIPT, "train"] for each in settings]
    assert reports(tmp_path, *run_together(commands, ENVIRON, tmp_path)) == expected


@pytest.fixture(scope="module")
def slurm():
    with two_hosts() as hosts, cluster(hosts) as running:
        yield running


@pytest.mark.parametrize("interface", ["none", "pmi2"])
def test_srun(slurm, interface, expected):
    srun = ["srun", "--nodes=1", f"--ntasks={RANKS}", f"--mpi={interface}"]
    result = slurm.run(*srun, sys.executable, SCRIPT, "train", env=ENVIRON)
    assert reports(slurm.hosts.directory, result) == expected


COUNT_RANKS = shlex.join([sys.executable, SCRIPT, "count_ranks"])


def assert_job_has(size, slurm, result):
    assert reports(slurm.hosts.directory, result) == {
        "place": [[rank, size, rank] for rank in range(size)],
        "ranks": [list(range(size))] * size,
    }


def test_srun_that_preserves_the_allocations_variables(slurm):
    command = f"salloc --nodes=2 --ntasks=4 srun -E --nodes=1 --ntasks=2 {COUNT_RANKS}"
    assert_job_has(2, slurm, slurm.run(*shlex.split(command), env=ENVIRON))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "typed", "size"),
    [
        pytest.param("bash --norc", COUNT_RANKS, 1, id="a shell"),
        pytest.param("--mpi=pmi2 bash --norc", COUNT_RANKS, 1, id="a shell with PMI"),
        pytest.param("sh -c 'true && sh && true'", COUNT_RANKS, 1, id="a wrapped shell"),
        pytest.param("bash --norc", f"srun --overlap {COUNT_RANKS}", 2, id="srun in a shell"),
        pytest.param(COUNT_RANKS, "", 2, id="a program"),
        pytest.param(f"sh -c {shlex.quote(f'{COUNT_RANKS} && true')}", "", 2, id="a script"),
    ],
)
def test_srun_with_a_terminal(slurm, task, typed, size):
    command = slurm.hosts.alpha.command(*shlex.split(f"srun --nodes=1 --ntasks=2 --pty {task}"))
    keyboard, terminal = pty.openpty()
    with open(keyboard, "r+b", buffering=0) as user, open(terminal):
        srun = subprocess.Popen(
            command, env=ENVIRON | slurm.settings, stdin=terminal, stdout=terminal, stderr=terminal
        )
        try:
            if typed:
                # srun discards what was typed before it set the terminal up.
                assert select.select([user], [], [], DEADLINE)[0]
                user.write(f"{typed}; exit\n".encode())
            code = srun.wait(DEADLINE)
        finally:
            srun.kill()
        os.set_blocking(keyboard, False)
        shown = (user.read(1 << 16) or b"").decode()
    assert_job_has(size, slurm, subprocess.CompletedProcess(command, code, shown, ""))


OUTLIVE_RANK_0 = """
import os, sys, threading
import orthostrat, torch.distributed as dist
from support.processes import state, wait_until

if sys.argv[1] == "variables":
    dist.init_process_group("gloo")
else:
    rank, size = int(os.environ.pop("RANK")), int(os.environ.pop("WORLD_SIZE"))
    dist.init_process_group("gloo", rank=rank, world_size=size)
world = orthostrat.get_group()
first = world.all_gather_object(os.getpid())[0]
wait_until(lambda: all(each.name != "orthostrat-oob" for each in threading.enumerate()))
print(orthostrat.new_group([0, 1], channel="later").all_gather_object(world.rank))
dist.barrier()
dist.destroy_process_group()
if world.rank:
    wait_until(lambda: state(first) == "Z")
"""


@needs_torch
@pytest.mark.slow
@pytest.mark.parametrize("place", ["variables", "arguments"])
def test_ranks_that_prove_node_local_stop_using_torchs_store(place):
    with socket.socket() as unused:
        # Holding the port keeps it from other tests. torch's server can still bind it.
        unused.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        unused.bind(("127.0.0.1", 0))
        # In capitals, the name is not taken for a loopback address.
        job = {"WORLD_SIZE": "2", "MASTER_ADDR": "LOCALHOST", "GLOO_SOCKET_IFNAME": "lo"}
        job["MASTER_PORT"] = str(unused.getsockname()[1])
        both = 'RANK=0 "$@" & RANK=1 "$@" && wait $!'
        command = [*loopback_only(), "sh", "-c", both, "sh", sys.executable, "-c", OUTLIVE_RANK_0]
        (result,) = run_together([[*command, place]], ENVIRON | job, timeout=2 * DEADLINE)
    assert (result.returncode, result.stdout.count("[0, 1]")) == (0, 2), result.stderr
    assert "remote server" not in result.stderr
