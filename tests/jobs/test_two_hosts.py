"""Jobs of four ranks on two hosts, under each launcher that can start them."""

import importlib.util
import re
import sys
from pathlib import Path

import pytest
import standin
from support import launched
from support.devices import needs_standin
from support.frameworks import needs_paddle, needs_torch
from support.hosts import INTERFACE, two_hosts
from support.launched import reports
from support.mpis import MPICH, OPENMPI, each_mpi, needs, on_mpis
from support.paths import DOCS
from support.processes import clean_environ, run_together
from support.slurm import cluster

SCRIPT = launched.__file__
TRAIN = [SCRIPT, "train", "--dp=2", "--mp=2"]
NAMES = ["alpha", "alpha", "beta", "beta"]
PLACES = [[rank, 4, rank % 2] for rank in range(4)]


@pytest.fixture
def hosts():
    with two_hosts() as pair:
        yield pair


@pytest.fixture
def slurm(hosts):
    with cluster(hosts) as running:
        yield running


@each_mpi
def test_mpi_itself_sees_two_hosts(hosts, mpi):
    program = """if True:
        from mpi4py import MPI
        near = MPI.COMM_WORLD.Split_type(MPI.COMM_TYPE_SHARED).size
        if seen := MPI.COMM_WORLD.gather((MPI.Get_processor_name(), near)):
            print(seen)"""
    result = hosts.mpiexec(mpi, 2, "-c", program)
    assert result.stdout == f"{[(name, 2) for name in NAMES]}\n", result.stderr


# CPU tensors: shared memory within a host, and MPI between the two.


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """With two members on an axis a sum has one order, so the losses match to the last bit."""
    directory = tmp_path_factory.mktemp("one-host")
    command = [sys.executable, "-m", "orthostrat", "run", "-n", 4, *TRAIN]
    results = run_together([command], clean_environ() | {"OMP_NUM_THREADS": "1"}, directory)
    losses = reports(directory, *results)["losses"]
    return {"losses": losses, "place": PLACES, "mp": ["shm"] * 4, "dp": ["mpi"] * 4}


@on_mpis(slow=[MPICH, OPENMPI])
def test_the_example_trains_under_mpiexec(hosts, mpi, trained):
    assert reports(hosts.directory, hosts.mpiexec(mpi, 2, *TRAIN)) == trained


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mpi", "interface"),
    [
        pytest.param(MPICH, "pmi2", id="mpich", marks=needs(MPICH)),
        pytest.param(OPENMPI, "pmix", id="openmpi", marks=needs(OPENMPI)),
    ],
)
def test_the_example_trains_under_srun(hosts, slurm, mpi, interface, trained):
    environ = mpi.environ(INTERFACE)
    srun = ["srun", "--nodes=2", "--ntasks-per-node=2", f"--mpi={interface}"]
    if interface == "pmix" and (probe := slurm.run(*srun, "true", env=environ)).returncode:
        pytest.skip(f"srun lacks PMIx, which is libpmix-dev on Debian: {probe.stderr}")
    assert reports(hosts.directory, slurm.run(*srun, mpi.python, *TRAIN, env=environ)) == trained


# CUDA tensors, barriers and objects, with no MPI.


@pytest.fixture
def environ(hosts):
    if importlib.util.find_spec("mpi4py"):
        pytest.skip("needs an environment without mpi4py")
    standin.build()
    return clean_environ() | {"OMP_NUM_THREADS": "1", "STANDIN_SOCKETS": str(hosts.directory)}


def assert_used_gpus(hosts, results, word="only"):
    facts = reports(hosts.directory, *results)
    assert facts == {
        "place": PLACES,
        "total": [1111] * 4,
        "arrived": [4] * 4,
        "objects": [[f"{word} {name} {rank}" for rank, name in enumerate(NAMES)]] * 4,
        "violations": [[]] * 4,
    }


@pytest.mark.slow
@needs_standin
def test_ranks_started_by_hand_rendezvous_in_a_directory(hosts, environ):
    store = hosts.directory / "store"
    commands = [
        getattr(hosts, name).command(
            "env", f"RANK={rank}", f"LOCAL_RANK={rank % 2}", sys.executable, SCRIPT, "use_gpus"
        )
        for rank, name in enumerate(NAMES)
    ]
    results = run_together(commands, environ | {"WORLD_SIZE": "4", "ORTHOSTRAT_STORE": str(store)})
    assert_used_gpus(hosts, results)
    assert list(store.rglob("*")) == []


@needs_standin
def test_the_documented_slurm_script(hosts, slurm, environ):
    page = (DOCS / "launching.md").read_text("utf-8")
    (hosts.directory / "job.sh").write_text(re.search(r"```sh\n(#!.*?)```", page, re.DOTALL)[1])
    (hosts.directory / "train.py").write_text("from support import launched\nlaunched.use_gpus()")
    environ["PATH"] = f"{Path(sys.executable).parent}:{environ['PATH']}"
    result = slurm.run("sbatch", "--wait", "--output=job.log", "job.sh", env=environ)
    result.stdout += (hosts.directory / "job.log").read_text()
    assert_used_gpus(hosts, [result])


@pytest.mark.slow
@needs_standin
@needs_torch
@pytest.mark.parametrize(
    ("options", "dying"),
    [
        # Here an agent restarts only when one of its own ranks fails.
        pytest.param("--master-addr=alpha --master-port=29500 --node-rank={}", "1,3", id="static"),
        # Here alpha's restarts too, though it does not count that as a restart.
        pytest.param("--rdzv-backend=c10d --rdzv-endpoint=alpha --rdzv-id=job", "3", id="c10d"),
    ],
)
def test_torchruns_store_is_used_before_and_after_a_restart(hosts, environ, options, dying):
    def command_on(host):
        torchrun = [sys.executable, "-m", "torch.distributed.run", *options.format(host).split()]
        torchrun += ["--nnodes=2", "--nproc-per-node=2", "--max-restarts=1"]
        return [*torchrun, SCRIPT, "use_gpus_after_a_crash", dying]

    assert_used_gpus(hosts, hosts.run(command_on, environ), "second")


@pytest.mark.slow
@needs_standin
@needs_torch
def test_ranks_started_by_hand_rendezvous_through_init_process_group(hosts, environ):
    commands = [
        getattr(hosts, name).command(
            *("env", f"RANK={rank}", f"LOCAL_RANK={rank % 2}"),
            *(sys.executable, SCRIPT, "torch_backend_across_hosts"),
        )
        for rank, name in enumerate(NAMES)
    ]
    environ |= {"WORLD_SIZE": "4", "MASTER_ADDR": "alpha", "MASTER_PORT": "29500"}
    assert_used_gpus(hosts, run_together(commands, environ))


@pytest.mark.slow
@needs_standin
@needs_paddle
def test_paddles_store_is_used(hosts, environ):
    def command_on(host):
        launch = [sys.executable, "-m", "paddle.distributed.launch", f"--log_dir=log{host}"]
        launch += [f"--master={hosts.alpha.address}:29500", "--nnodes=2", f"--rank={host}"]
        return [*launch, "--nproc_per_node=2", SCRIPT, "use_gpus"]

    assert_used_gpus(hosts, hosts.run(command_on, environ))


# Launchers that provide no store of their own. Each host has one rank.

DEEPSPEED = "RANK={0} LOCAL_RANK=0 LOCAL_SIZE=1 CROSS_RANK={0} CROSS_SIZE=2"
KUBEFLOW = "RANK={0} PET_NODE_RANK={0} PET_NNODES=2 PET_NPROC_PER_NODE=auto"
LIGHTNING = "NODE_RANK={0} LOCAL_RANK=0"


def run_with_variables(hosts, variables, *arguments):
    def command_on(host):
        return ["env", *variables.format(host).split(), sys.executable, SCRIPT, *arguments]

    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "alpha", "MASTER_PORT": "29500"}
    return hosts.run(command_on, clean_environ() | job | {"GLOO_SOCKET_IFNAME": INTERFACE})


@pytest.mark.slow
@needs_torch
@pytest.mark.parametrize(
    ("variables", "arguments"),
    [
        pytest.param(DEEPSPEED, ["gloo"], id="DeepSpeed"),
        pytest.param(KUBEFLOW, ["gloo"], id="Kubeflow"),
        pytest.param("RANK={0} LOCAL_RANK=0", ["gloo"], id="no word of hosts"),
        pytest.param(LIGHTNING, ["gloo", 1], id="Lightning"),
        pytest.param(LIGHTNING, ["orthostrat", 1], id="Lightning on our backend"),
    ],
)
def test_torchs_store_is_used_where_the_launcher_has_none(hosts, variables, arguments):
    results = run_with_variables(hosts, variables, "count_ranks_beside_torch", *arguments)
    facts = reports(hosts.directory, *results)
    assert facts == {"place": [[0, 2, 0], [1, 2, 0]], "ranks": [[0, 1]] * 2}


@pytest.mark.parametrize("variables", [DEEPSPEED, KUBEFLOW], ids=["DeepSpeed", "Kubeflow"])
def test_a_job_with_no_store_at_all_is_refused_at_once(hosts, variables):
    for result in run_with_variables(hosts, variables, "count_ranks"):
        assert re.search("spans several hosts.*ORTHOSTRAT_STORE.*init_process_group", result.stderr)
