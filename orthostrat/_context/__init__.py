"""The Python half of ParallelContext, whose C type calls into this package.

This module has its repr, its error for an unknown setting, and its source of rank and size.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from orthostrat import _core
from orthostrat._core import ParallelContext
from orthostrat._errors import BackendError
from orthostrat._job import discovery, launchers


def refuse_setting(name: str, known: Sequence[str]) -> NoReturn:
    import difflib

    nearest = difflib.get_close_matches(name[:100].lower(), known, n=1, cutoff=0.5)
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"they are {', '.join(known)}"
    raise ValueError(f"there is no setting {name!r}; {hint}")


def describe(context: ParallelContext) -> str:
    settings, groups = context.__getstate__()
    call = f"ParallelContext({', '.join(f'{name}={value!r}' for name, value in settings.items())})"
    lists = [
        f"{name!r} cut at {list(indices)}" if indices else f"{name!r} cut into {list(shares)}%"
        for name, (indices, shares) in groups.items()
    ]
    return f"<{call} with {', '.join(lists)}>" if lists else call


def find_place() -> tuple[int, int] | None:
    """The rank and the job's size, from a running job or a launcher. It starts no job."""
    if _core.is_initialized():
        return _core.get_rank(), _core.get_world_size()
    if launchers.find_launcher(os.environ):
        return discovery.discover(os.environ)[:2]
    if (size := launchers.size_of_running_mpi() or 1) > 1:
        return sys.modules["mpi4py.MPI"].COMM_WORLD.rank, size
    return discovery.place_in_torch()


def known_place() -> tuple[int, int] | None:
    try:
        return find_place()
    except BackendError:
        return None  # Starting the job reports it, unless `init` is given the place.
