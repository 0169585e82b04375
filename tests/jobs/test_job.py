"""Starting, ending and restarting the job, and its settings."""

import logging
import os
import subprocess
import sys

import numpy as np
import pytest
from support.processes import DEADLINE, clean_environ

import orthostrat
from orthostrat import BackendError, get_group, init, new_group, shutdown


@pytest.fixture
def environ(monkeypatch):
    """Sets variables for a job in pytest's own process, which has no launcher's."""
    for name in os.environ.keys() - clean_environ().keys():
        if name.startswith(("MASTER_", "ORTHOSTRAT_")):
            monkeypatch.delenv(name)
    shutdown()
    yield monkeypatch.setenv
    shutdown()


def place():
    return orthostrat.get_rank(), orthostrat.get_world_size(), orthostrat.get_local_rank()


def python(code, **variables):
    command = [sys.executable, "-c", code]
    environ = clean_environ() | variables
    return subprocess.run(command, env=environ, capture_output=True, text=True, timeout=DEADLINE)


def test_a_rank_reaches_its_first_collective_without_slow_imports(tmp_path):
    (script := tmp_path / "rank.py").write_text("""if True:
        import sys
        at_start = set(sys.modules)
        import orthostrat
        orthostrat.get_group().all_reduce(bytearray(1))
        print(*sys.modules.keys() - at_start)""")
    result = python(f"""if True:
        import sys
        from orthostrat._cli import main
        assert main(["run", "-n", "2", {str(script)!r}]) == 0
        print(*(name for name in sys.modules if name.startswith("orthostrat")))""")
    assert result.returncode == 0, result.stderr
    loaded = set(result.stdout.split())
    assert {"orthostrat._job.rendezvous", "orthostrat._cli.run"} <= loaded
    assert not loaded & {"typing", "re", "hashlib", "threading", "json"}
    assert not loaded & {"orthostrat._rng", "orthostrat._cli.bench", "orthostrat._cli.doctor"}


def test_names_that_load_at_first_use_are_like_the_others():
    result = python("""if True:
        import pickle, orthostrat
        assert set(orthostrat.__all__) <= set(dir(orthostrat))
        assert not hasattr(orthostrat, "nothing")
        from orthostrat import *
        assert all(globals()[name] is getattr(orthostrat, name) for name in orthostrat.__all__)
        assert nccl.op_name(0) == "SUM"
        assert type(get_group().stats()) is GroupStats
        assert pickle.loads(pickle.dumps(RNGStatesTracker)) is RNGStatesTracker""")
    assert result.returncode == 0, result.stderr


def test_importing_loads_no_framework_and_starts_nothing():
    code = """if True:
        import os, sys, orthostrat
        assert not orthostrat.is_initialized()
        orthostrat.get_group().all_reduce(bytearray(1))
        print(*sys.modules, open("/proc/self/maps").read().replace("/", " "))
        print(len(os.listdir("/proc/self/task")), "threads")"""
    result = python(code)
    assert result.returncode == 0, result.stderr
    unwanted = {"numpy", "torch", "paddle", "mpi4py", "ml_dtypes", "logging", "socket", "pytest"}
    assert not unwanted & set(result.stdout.split())
    assert not any(name in result.stdout for name in ("libcuda", "libnccl", "libmpi"))
    assert result.stdout.endswith("\n1 threads\n")


def test_with_no_launcher_the_first_call_starts_a_job_of_one(environ):
    assert not orthostrat.is_initialized()
    assert place() == (0, 1, 0)
    assert orthostrat.is_initialized()
    assert get_group().timeout == 1800
    assert get_group().all_gather_object("me") == ["me"]
    init()
    with pytest.raises(BackendError, match="other settings is running"):
        init(timeout=5)
    shutdown()
    shutdown()
    assert not orthostrat.is_initialized()


def test_arguments_override_variables(environ):
    environ("ORTHOSTRAT_TIMEOUT", "2.5")
    environ("ORTHOSTRAT_BACKEND", "dry")
    environ("RANK", "3")
    environ("WORLD_SIZE", "4")
    environ("LOCAL_RANK", "1")
    assert (place(), get_group().timeout) == ((3, 4, 1), 2.5)
    with pytest.raises(BackendError, match="'dry' job"):
        get_group().barrier()
    for timeout in (1800.0, 1, float("inf")):
        shutdown()
        init("shm", timeout=timeout, rank=0, world_size=1)
        assert (place(), new_group([0]).timeout) == ((0, 1, 0), timeout)
        get_group().barrier()


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"backend": "gloo"}, ValueError, "backend must be one of .* not 'gloo'"),
        ({"timeout": -1}, ValueError, "positive number of seconds, not -1"),
        ({"timeout": "1"}, TypeError, "number of seconds, not str"),
        ({"rank": 0}, ValueError, "both rank and world_size"),
        ({"rank": 2, "world_size": 2}, ValueError, "rank is 2 and world_size is 2"),
        ({"rank": 0, "world_size": 2**31}, ValueError, "world_size is 2147483648"),
        ({"rank": 0.0, "world_size": 1}, TypeError, "float"),
        (
            {"rank": 0, "world_size": 2, "store": "/proc/x"},
            BackendError,
            "'/proc/x' cannot be used",
        ),
        ({"backend": "mpi"}, BackendError, "MPI"),
        ({"comm": object()}, TypeError, "comm must be an mpi4py"),
        ({"store": 5}, BackendError, "store, not 5"),
    ],
)
def test_bad_arguments_start_nothing(environ, options, error, text):
    with pytest.raises(error, match=text):
        init(**options)
    assert not orthostrat.is_initialized()
    assert place() == (0, 1, 0)


@pytest.mark.parametrize(
    "setting", ["BACKEND=gloo", "TIMEOUT=soon", "TIMEOUT=0", "TIMEOUT=nan", "CHECK=2", "LOG=loud"]
)
def test_bad_variables_are_named(environ, setting):
    name, value = f"ORTHOSTRAT_{setting}".split("=")
    environ(name, value)
    with pytest.raises(ValueError, match=f"{name} must be .* not '{value}'"):
        orthostrat.get_rank()
    assert not orthostrat.is_initialized()


@pytest.mark.parametrize(
    ("variables", "text"),
    [
        ({"RANK": "0", "WORLD_SIZE": "2"}, "same ORTHOSTRAT_STORE or MASTER_PORT"),
        ({"RANK": "0", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1"}, "several hosts"),
        ({"RANK": "0", "WORLD_SIZE": "100000", "ORTHOSTRAT_BACKEND": "dry"}, "'dry' job"),
    ],
)
def test_a_rank_that_cannot_reach_its_peers_says_why(environ, variables, text):
    for variable in variables.items():
        environ(*variable)
    for call in (get_group().barrier, lambda: get_group().all_gather_object(1)):
        with pytest.raises(BackendError, match=text):
            call()
    assert new_group([0]).all_gather_object(1) == [1]


def test_a_dry_job_plays_one_rank(environ):
    init("dry", rank=5000, world_size=16384)
    group, tensor = new_group(range(5000, 5008)), np.ones(8)
    assert (place()[:2], group.rank, get_group().nranks) == ((5000, 16384), 0, 16384)
    for call in (
        group.connect,
        lambda: group.all_reduce(tensor),
        lambda: group.send(tensor, 1, sync_op=False),
        lambda: group.broadcast_object(1, 0),
    ):
        with pytest.raises(BackendError, match="rank 5000: this is a 'dry' job"):
            call()
    with pytest.raises(ValueError, match="needs 64"):
        group.all_gather(np.ones(8), tensor)
    group.close()


def test_the_debug_log_has_each_operation(environ, caplog):
    environ("ORTHOSTRAT_LOG", "debug")
    get_group().all_reduce(np.ones(3, "float32"), "max")
    new_group([0], channel="100%s").barrier(sync_op=False)
    shutdown()
    environ("ORTHOSTRAT_LOG", "")
    get_group().barrier()
    assert [record[:2] for record in caplog.record_tuples] == [("orthostrat", logging.DEBUG)] * 2
    assert caplog.messages == [
        "all_reduce(3 x float32, max) on group 'world' [0], rank 0: on shm",
        "barrier() on group (channel '100%s') [0], rank 0: on shm",
    ]
    unconfigured = python("import orthostrat as o; o.get_group().barrier()", ORTHOSTRAT_LOG="debug")
    assert unconfigured.stderr.startswith("barrier() on group")


@pytest.mark.ranks(3)
def test_init_works_again_and_old_handles_raise():
    old = []
    for turn in range(20):
        init(timeout=60 + turn)
        world, tensor = get_group(), np.full(50_000, turn)
        # Shutting down lets it finish.
        task = world.all_reduce(tensor, sync_op=False)
        for handle in old[-1:]:
            with pytest.raises(BackendError, match="job has been shut down"):
                handle.barrier()
            assert (handle.ranks, handle.timeout) == ([0, 1, 2], 59 + turn)
            handle.close()
        shutdown()
        assert task.wait()
        assert (tensor == 3 * turn).all()
        old.append(world)


@pytest.mark.ranks(4)
def test_ranks_started_by_hand_rendezvous_through_their_store(tmp_path):
    job, rank = divmod(int(os.environ["RANK"]), 2)
    init(rank=rank, world_size=2, store=tmp_path / str(job), timeout=60)
    assert get_group().all_gather_object(job) == [job, job]


def test_a_rank_cannot_be_taken_twice_or_join_a_job_of_another_size(environ, tmp_path):
    init(rank=0, world_size=2, store=tmp_path, timeout=DEADLINE)
    code = "import orthostrat; orthostrat.get_group().barrier()"
    shared = {"ORTHOSTRAT_STORE": str(tmp_path)}
    assert "already rank 0 of this job" in python(code, RANK="0", WORLD_SIZE="2", **shared).stderr
    assert "has 2 ranks" in python(code, RANK="1", WORLD_SIZE="3", **shared).stderr
    with pytest.raises(BackendError, match="rank 1 was told that the job has 3 ranks"):
        get_group().barrier()


@pytest.mark.ranks(2)
def test_a_ranks_workers_can_ask_for_the_rank_before_and_after_it_joins():
    code = "import orthostrat, sys; print(orthostrat.get_rank(), flush=True); sys.stdin.read()"
    ask = [sys.executable, "-c", code]
    options = {
        "stdin": subprocess.PIPE,
        "stdout": subprocess.PIPE,
        "env": os.environ | {"PYTHONPATH": clean_environ()["PYTHONPATH"]},
    }
    for _ in range(2):
        with subprocess.Popen(ask, **options) as worker:
            assert int(worker.stdout.readline()) == orthostrat.get_rank()
            get_group().barrier()
