"""A runner that repeats tests of the `ranks` mark on the MPI backend, all in one mpiexec job.

Each test gets a fresh orthostrat job, and whichever of `backend`, `world` and `tmp_path` it takes.
If HOSTS is set, it has a letter for each rank, which names the simulated host of that rank.
"""

import functools
import importlib.util
import inspect
import os
import re
import sys
from pathlib import Path

import orthostrat
from support.backends import Host
from support.paths import TESTS


class OnMpi(Host):
    name = reported_name = "mpi"


def assert_passes(mpi, ranks, tests, tmp_path, timeout=120, **env):
    """`tests` holds functions of the caller's file, and node ids that are relative to tests/.

    As for pytest, a node id that names only a file stands for all the tests in it.
    """
    ids = [test if isinstance(test, str) else node_id(test) for test in tests]
    env = {"ORTHOSTRAT_BACKEND": "mpi", "ORTHOSTRAT_TIMEOUT": "30"} | env
    result = mpi.run(ranks, __file__, tmp_path, *ids, env=env, timeout=timeout)
    # On a busy machine, a test that makes ranks wait for each other lasts long enough for this.
    stderr = re.sub(r"(?m)^orthostrat: suspected deadlock: .*\n", "", result.stderr)
    assert (result.returncode, stderr) == (0, ""), result.stderr
    assert result.stdout.split() == ids


def node_id(function):
    return f"{Path(inspect.getfile(function)).resolve().relative_to(TESTS)}::{function.__name__}"


@functools.cache
def load(file):
    spec = importlib.util.spec_from_file_location(Path(file).stem, TESTS / file)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return vars(module)


def collect(node):
    file, _, function = node.partition("::")
    names = [function] if function else [name for name in load(file) if name.startswith("test_")]
    assert names, f"{file} has no tests"
    return [load(file)[name] for name in names]


def repeat(node, scratch, backend):
    """Runs the node's tests on this rank, each in a fresh job. Returns the rank."""
    for test in collect(node):
        os.makedirs(tmp_path := Path(scratch, test.__name__), exist_ok=True)
        makers = {"backend": backend, "world": orthostrat.get_group, "tmp_path": tmp_path.resolve}
        test(*(makers[parameter]() for parameter in inspect.signature(test).parameters))
        rank = orthostrat.get_rank()
        orthostrat.shutdown()
    return rank


def main(scratch, *ids):
    if hosts := os.environ.get("HOSTS"):
        rank = os.environ.get("PMI_RANK") or os.environ["OMPI_COMM_WORLD_RANK"]
        os.environ["ORTHOSTRAT_HOST_ID"] = hosts[int(rank)]
    for node in ids:
        if repeat(node, scratch, OnMpi) == 0:
            print(node, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
