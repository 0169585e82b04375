"""Every private or undocumented interface of mpi4py that orthostrat relies on."""

from importlib import import_module

from orthostrat._typing import Any


def handle_bytes(mpi: Any) -> int:
    """The size of an `MPI_Comm` in the library behind `mpi`, which is the module `mpi4py.MPI`."""
    return int(mpi._sizeof(mpi.Comm))


def abort_at_exit(status: int) -> None:
    """Makes mpi4py call `MPI_Abort` in place of `MPI_Finalize` when Python exits."""
    import_module("mpi4py.run").set_abort_status(status)
