"""The two MPIs that `make test` installs, each in an environment beside that of pytest."""

import contextlib
import sys
import tempfile
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest

from support.processes import DEADLINE, clean_environ, loopback_only, started


@dataclass(frozen=True)
class Mpi:
    name: str

    @property
    def prefix(self):
        return Path(f"{sys.prefix}-{self.name}")

    @property
    def python(self):
        return self.prefix / "bin/python"

    @property
    def include_dir(self):
        return self.prefix / "include"

    @property
    def mpiexec(self):
        return self.prefix / "bin/mpiexec"

    def environ(self, interface="lo"):
        """For ranks that outnumber the cores, and talk over one interface."""
        settings = {
            "mpich": {
                "HYDRA_IFACE": interface,
                "MPIR_CVAR_CH4_NETMOD": "ofi",
                "FI_PROVIDER": "tcp",
                "FI_TCP_IFACE": interface,
                "MPIR_CVAR_ENABLE_HEAVY_YIELD": "1",
            },
            "openmpi": {
                "OMPI_ALLOW_RUN_AS_ROOT": "1",
                "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
                "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
                "PRTE_MCA_hwloc_default_binding_policy": "none",
                "OMPI_MCA_pml": "ob1",
                "OMPI_MCA_btl": "self,sm" if interface == "lo" else "self,sm,tcp",
                "OMPI_MCA_btl_tcp_if_include": interface,
                "OMPI_MCA_mpi_yield_when_idle": "1",
            },
        }[self.name]
        return clean_environ() | settings | {"OMP_NUM_THREADS": "1"}

    @contextlib.contextmanager
    def start(self, ranks, *python_args, env=None, prefix=()):
        """Start Python under this MPI's mpiexec, as `started` does."""
        command = [*prefix, *loopback_only(), self.mpiexec, "-n", ranks, self.python, *python_args]
        # A killed job leaves its files behind.
        with tempfile.TemporaryDirectory() as scratch:
            files = {"TMPDIR": scratch, "OMPI_MCA_btl_sm_backing_directory": scratch}
            with started(command, self.environ() | files | (env or {})) as finish:
                yield finish

    def run(self, ranks, *python_args, env=None, timeout=DEADLINE):
        """At the deadline, kill the job and raise."""
        with self.start(ranks, *python_args, env=env) as finish:
            return finish(timeout)


def needs(mpi):
    reason = f"{mpi.name} is not installed in {mpi.prefix}; `make test` puts it there"
    return pytest.mark.skipif(not mpi.mpiexec.exists(), reason=reason)


MPICH, OPENMPI = Mpi("mpich"), Mpi("openmpi")


def _marks(mpi, is_slow):
    return [needs(mpi), *[pytest.mark.slow] * is_slow]


def on_mpis(slow=()):
    """Parametrises `mpi` with both MPIs. Those in `slow` get that mark."""
    cases = [
        pytest.param(mpi, id=mpi.name, marks=_marks(mpi, mpi in slow)) for mpi in (MPICH, OPENMPI)
    ]
    return pytest.mark.parametrize("mpi", cases)


def on_mpis_with(name, values, quick):
    """Parametrises `name` and `mpi` with every pair.

    `quick` maps a value to the MPI with which it is not slow. All other pairs are slow.
    """
    cases = [
        pytest.param(
            value, mpi, id=f"{value}-{mpi.name}", marks=_marks(mpi, quick.get(value) != mpi)
        )
        for value in values
        for mpi in (MPICH, OPENMPI)
    ]
    return pytest.mark.parametrize((name, "mpi"), cases)


each_mpi = on_mpis()


PRELUDE = """
import os, sys, time, numpy as np, pytest, orthostrat
from orthostrat import *

def total(group, dtype="float32"):
    group.all_reduce(tensor := np.full(1, get_rank(), dtype))
    return tensor[0]

def say(*words):
    os.write(1, (" ".join(map(str, words)) + "\\n").encode())
"""


def script(code):
    return PRELUDE + textwrap.dedent(code)


def passes(mpi, ranks, code, **env):
    env = {"ORTHOSTRAT_TIMEOUT": "30"} | env
    result = mpi.run(ranks, "-c", script(code) + "\nsay('passed')", env=env)
    assert (result.returncode, result.stdout, result.stderr) == (0, "passed\n" * ranks, "")
