"""A short run of the fault matrix, and its programs against their oracle on the other backends."""

import random
import sys

import pytest
from support.backends import on_backends
from support.devices import needs_standin
from support.mpis import MPICH, OPENMPI, needs, on_mpis
from support.on_mpi import assert_passes
from support.paths import BENCHMARKS
from support.processes import clean_environ, private_disk, run_together

import orthostrat

sys.path.append(str(BENCHMARKS))

from common import programs


def run_programs(backend):
    rank, size = orthostrat.get_rank(), orthostrat.get_world_size()
    for seed in range(4):
        program = programs.make_program(random.Random(seed), size, 40, most_lag=3)
        programs.run(program, program.calls, rank, programs.InMemoryOf(program.layout, backend), id)
        orthostrat.verify()


@on_backends(4, 6, slow=["shm-6", "standin-6"])
def test_random_programs_give_the_oracles_results(backend):
    run_programs(backend)


@on_mpis(slow=[MPICH, OPENMPI])
def test_random_programs_on_mpi(mpi, tmp_path):
    assert_passes(mpi, 4, [run_programs], tmp_path)


def test_the_oracle_notices_a_library_that_does_nothing():
    class Idle:
        def start(self, *_):
            return int

    program = programs.make_program(random.Random(0), 4, 5)
    with pytest.raises(programs.WrongResultError):
        programs.run(program, program.calls, 0, Idle(), id)


@pytest.mark.unsanitized("its trials repeat the same paths")
def test_each_fault_is_blamed_on_the_planted_rank():
    command = [sys.executable, BENCHMARKS / "faults.py", "--trials=2", "--side-by-side=6"]
    # It looks for leftovers all over the machine, so it must not see those of tests beside it.
    apart = private_disk("/dev/shm", "64m", "--net")
    (result,) = run_together([[*apart, *command]], clean_environ(), timeout=180)
    assert result.stderr == "", result.stdout
    assert "20 right" in result.stdout
    if not apart:
        pytest.skip("every blame was right; leftovers can be told only in private namespaces")
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("standin", marks=[needs_standin, pytest.mark.slow]),
        pytest.param("standin-on-two-hosts", marks=[needs_standin, pytest.mark.slow]),
        pytest.param("mpich", marks=needs(MPICH)),
        pytest.param("openmpi", marks=[needs(OPENMPI), pytest.mark.slow]),
    ],
)
def test_no_wrong_result_gets_past_verify(name):
    faults = ["skipped call", *(f"wrong {what}" for what in ("size", "type", "reduction"))]
    command = [sys.executable, BENCHMARKS / "faults.py", "--trials=1", f"--backend={name}"]
    command += [f"--only={fault}" for fault in faults]
    (result,) = run_together([command], clean_environ(), timeout=180)
    assert result.stderr == "", result.stdout
    assert all(fault in result.stdout for fault in faults)
