"""Gives orthostrat the process groups for which a program asks another backend.

torch has no supported way to replace a built-in backend in every release, but it creates all groups
in one function, which this module wraps. It is safe while torch is being imported.
tests/project/test_private_interfaces.py checks each name here against the installed torch.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

from orthostrat._interop.frameworks import TORCH_BACKEND

_c10d: Any = import_module("torch.distributed.distributed_c10d")
_CHECKPOINT_PROCESS = "torch.distributed.checkpoint._async_process_executor"


def _is_gloo_or_nccl(config: Any) -> bool:
    """Whether a `BackendConfig` has only those two, and only for devices that we serve."""
    backends = config.get_device_backend_map()
    return set(backends.values()) <= {"gloo", "nccl"} and set(backends) <= {"cpu", "cuda"}


def _is_another_job(global_ranks: list[int]) -> bool:
    """Whether the group is a second world, whose ranks are not those of this process's job.

    Trainers make one to send weights to an inference server. So do the processes that save torch's
    checkpoints in the background, each of which inherits its parent's place in the job.
    """
    if not global_ranks and _c10d.is_initialized():
        return True
    processes = sys.modules.get("multiprocessing")
    target = processes and getattr(processes.current_process(), "_target", None)
    return getattr(target, "__module__", None) == _CHECKPOINT_PROCESS


def _redirect(accepts: Callable[[Any], bool], on_created: Callable[[Any, set[str]], None]) -> None:
    original = _c10d._new_process_group_helper
    signature = inspect.signature(original)

    @functools.wraps(original)
    def create(*arguments: Any, **named: Any) -> Any:
        given = signature.bind(*arguments, **named).arguments
        asked = given["backend"]
        config = _c10d.BackendConfig(asked)
        if not accepts(config) or _is_another_job(given["global_ranks_in_group"]):
            return original(*arguments, **named)
        given["backend"] = TORCH_BACKEND
        names = set(config.get_device_backend_map().values())
        if not names & {"nccl", TORCH_BACKEND}:
            given["backend_options"] = None  # torch does not pass them to Gloo either.
        if given["group_size"] == -1:  # torch leaves the ranks and the store to MPI.
            store, given["group_rank"], given["group_size"] = next(_c10d.rendezvous("env://"))
            given["store"] = _c10d.PrefixStore("default_pg", store)
        world = _c10d._world
        known = set(world.pg_map)
        group, store = original(**given)
        # A rank outside the group gets none, and a tag may have found an earlier one.
        if group in world.pg_map and group not in known:
            world.pg_map[group] = asked, store
            world.pg_backend_config[group] = str(config)
            on_created(group, names)
        return group, store

    _c10d._new_process_group_helper = create


@functools.cache
def redirect_gloo_and_nccl() -> None:
    """From now on, such a group is ours, and `get_backend` gives the name that was asked for."""
    _redirect(_is_gloo_or_nccl, lambda group, names: None)


def redirect_all(on_created: Callable[[Any, set[str]], None]) -> None:
    """The same for every backend but torch's fake one.

    `on_created` gets each new process group, and the names of the backends that were asked for.
    """
    _redirect(lambda config: "fake" not in config.get_device_backend_map().values(), on_created)
