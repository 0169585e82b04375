"""How `orthostrat doctor` starts two ranks under an mpiexec, on this host and off the network."""

import os
import sys
from collections.abc import Mapping
from typing import NamedTuple

LAUNCH = "ORTHOSTRAT_DOCTOR_MPIEXEC"
"""Holds the command with which a probe starts itself again as ranks."""


class Family(NamedTuple):
    """The launchers that take the same options."""

    marks: tuple[str, ...]
    """One of these is in what `mpiexec --version` prints."""
    options: str


FAMILIES = {
    "MPICH": Family(("HYDRA",), "-rmk user -launcher fork -iface lo -hosts localhost"),
    "Open MPI": Family(
        ("Open MPI", "OpenRTE"),
        "--allow-run-as-root --host localhost:2 --oversubscribe --bind-to none",
    ),
}

# What could name other hosts, or contradict the settings below.
_SITE_PREFIXES = ("HYDRA_", "MPIEXEC_", "OMPI_MCA_", "PRTE_MCA_", "PBS_", "LSB_", "PE_HOSTFILE")
# For both families, as the library need not be of the launcher's.
_OFF_THE_NETWORK = {
    "UCX_TLS": "self,sm",
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": "lo",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",  # Open MPI 5 also knows sm by its name in version 4.
    "OMPI_MCA_osc": "sm",
    "OMPI_MCA_coll": "^hcoll,ucc",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_orte_default_hostfile": "none",
    "PRTE_MCA_prte_if_include": "lo",
    "PRTE_MCA_prte_default_hostfile": "none",
    "HWLOC_COMPONENTS": "-gl",  # It connects to X servers.
}


def family_of(version_text: str) -> str | None:
    matches = (name for name, it in FAMILIES.items() if any(m in version_text for m in it.marks))
    return next(matches, None)


def search_path(library: str | None) -> str:
    """Where to look for mpiexec. An MPI that was installed beside Python has its own there."""
    beside, folders = os.path.dirname(sys.executable), os.get_exec_path()
    own_libraries = os.path.realpath(os.path.join(os.path.dirname(beside), "lib"))
    is_own = library and os.path.dirname(library) == own_libraries
    return os.pathsep.join([beside, *folders] if is_own else [*folders, beside])


def confine(environ: Mapping[str, str]) -> dict[str, str]:
    kept = {name: value for name, value in environ.items() if not name.startswith(_SITE_PREFIXES)}
    return kept | _OFF_THE_NETWORK


def mismatch(family: str, mpiexec: str, vendor: str) -> str:
    """Why a trial fails, if the launcher is another MPI's. Most MPIs derive from MPICH."""
    if (family == "Open MPI") == (vendor == "Open MPI"):
        return ""
    return (
        f"{mpiexec} belongs to {family}, but mpi4py uses {vendor}; put the mpiexec of {vendor} "
        f"first on PATH, or install an mpi4py that uses {family}"
    )
