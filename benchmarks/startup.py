"""How long it takes to import orthostrat, and to get from a launch to a first all-reduce.

Trials are interleaved, so that the machine's drift affects them alike. The targets are that the
import takes under a third of NumPy's, and the launch is faster than both MPIs' mpiexec with mpi4py.
"""

import argparse
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

from common.startup_times import (
    MPI_LINES,
    OUR_LINES,
    RANK_SCRIPT,
    Timer,
    compare,
    time_import,
    time_launch,
)

OURS = "orthostrat"


def launches(options: argparse.Namespace, folder: Path) -> dict[str, Timer]:
    """Each MPI with the settings under which it starts soonest on one host."""
    ranks = options.ranks
    crowded = str(int(ranks > len(os.sched_getaffinity(0))))

    def timer(launcher: list[str], lines: dict[str, str], settings: dict[str, str]) -> Timer:
        script = folder / ("ours.py" if lines is OUR_LINES else "theirs.py")
        script.write_text(RANK_SCRIPT.format(ranks=ranks, **lines))
        return partial(time_launch, [*launcher, str(script)], settings, ranks)

    def mpiexec(prefix: Path, *flags: str) -> list[str]:
        launcher, python = str(prefix / "bin/mpiexec"), str(prefix / "bin/python")
        return [launcher, *flags, "--bind-to", "none", "-n", str(ranks), python]

    return {
        OURS: timer([sys.executable, "-m", "orthostrat", "run", "-n", str(ranks)], OUR_LINES, {}),
        "MPICH": timer(
            mpiexec(options.mpich),
            MPI_LINES,
            {
                "MPIR_CVAR_CH4_NETMOD": "ofi",
                "FI_PROVIDER": "sockets",
                "FI_SOCKETS_IFACE": "lo",
                "MPIR_CVAR_ENABLE_HEAVY_YIELD": crowded,
            },
        ),
        "Open MPI": timer(
            mpiexec(options.openmpi, "--allow-run-as-root", "--oversubscribe"),
            MPI_LINES,
            {
                "OMPI_MCA_pml": "ob1",
                "OMPI_MCA_btl": "self,sm",
                "OMPI_MCA_mpi_yield_when_idle": crowded,
            },
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for library in ("mpich", "openmpi"):
        parser.add_argument(
            f"--{library}",
            type=Path,
            required=True,
            help=f"a virtual environment with {library} and mpi4py",
        )
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--trials", type=int, default=15, help="for each library")
    options = parser.parse_args()
    if options.trials < 2:
        parser.error("--trials must be at least 2, to give a spread")
    imports: dict[str, Timer] = {name: partial(time_import, name, {}) for name in (OURS, "numpy")}
    compare("The import statement, in a new Python", imports, options.trials, 1 / 3)
    with tempfile.TemporaryDirectory() as folder:
        title = f"From the launch until all {options.ranks} ranks have finished an all-reduce"
        compare(title, launches(options, Path(folder)), options.trials, 1)


if __name__ == "__main__":
    main()
