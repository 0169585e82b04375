"""The private interfaces of torch for the backends that a process group has for each device.

tests/project/test_private_interfaces.py checks each name here against the installed torch.
"""

from __future__ import annotations

import inspect
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from orthostrat._interop import torch_backend_private
from orthostrat._interop.frameworks import TORCH_BACKEND

_c10d: Any = distributed_c10d
_core: Any = torch._C

Backend: Any = _core._distributed_c10d.Backend
"""The class of the object that serves one device of a process group."""
DEVICE_BACKEND_METHODS = {
    "_set_default_timeout": "set_timeout",
    "_get_sequence_number_for_group": "_count_collectives",
}


def _type_of(backend: str) -> Any:
    return _c10d.Backend.backend_type_map.get(backend, dist.ProcessGroup.BackendType.CUSTOM)


def can_register_beside(backends: dict[str, str]) -> bool:
    """Whether torch's own process group can hold a backend of ours along with the others.

    It keeps one backend of each type, and all that are not built in have the same type as ours.
    """
    types = [_type_of(each) for each in backends.values()]
    return torch_backend_private.HAS_PYTHON_BACKENDS and types.count(_type_of(TORCH_BACKEND)) == 1


def devices_of(group: Any) -> list[str]:
    return [device.type for device in group._device_types]


def backend_of(group: Any, device: torch.device) -> Any:
    return group._get_backend(device)


def add_backend(group: Any, device: torch.device, backend: Any) -> None:
    """Registers the backend in torch's C++, where it also becomes the group's default."""
    group._register_backend(device, _type_of(backend.name()), backend)
    group._set_default_backend(_type_of(backend.name()))


def add_backends(group: Any, source: Any) -> None:
    for device in source._device_types:
        add_backend(group, device, source._get_backend(device))


def create_others(backends: dict[str, str]) -> Any:
    """A process group of the other backends, for the group that torch is asking us to create.

    torch creates the backends in the order of the string, and stops at one that is a whole process
    group. So this takes over those that torch has created, and has it create the rest.
    """
    call = torch_backend_private.creation_arguments()
    others, options = call["pg"], call["backend_options"]
    made = {device: backends[device] for device in devices_of(others)}
    for name in made.values():
        others._set_default_backend(_type_of(name))
    rest = [
        f"{d}:{name}" for d, name in backends.items() if name != TORCH_BACKEND and d not in made
    ]
    if rest:
        members = call["group_size"], call["group_rank"], call["global_ranks_in_group"]
        # Unwrapped, as a string that names us means the other backends that it names. And without
        # `device_id`, as torch connects the backend of that device after we return.
        later = inspect.unwrap(_c10d._new_process_group_helper)(
            *members,
            ",".join(rest),
            call["store"],
            call["group_name"],
            None if isinstance(options, dict) else options,
            timeout=call["timeout"],
            group_desc=call["group_desc"],
        )[0]
        _unregister(later)
        add_backends(others, later)
    return others


def _unregister(group: Any) -> None:
    """Frees the group's name, as `destroy_process_group` does, but leaves its backends running."""
    world = _c10d._world
    _c10d._unregister_process_group(world.pg_names.pop(group))
    del world.pg_map[group], world.pg_backend_config[group]
    for tag in ("", world.pg_to_tag.pop(group)):
        world.tags_to_pg[tag].remove(group)


def set_name(group: Any, name: str) -> None:
    group._set_group_name(name)


def set_description(group: Any, description: str) -> None:
    group._set_group_desc(description)


def set_timeout(group: Any, timeout: timedelta) -> None:
    if hasattr(group, "set_timeout"):
        group.set_timeout(timeout)
        return
    for device in group._device_types:
        group._get_backend(device)._set_default_timeout(timeout)


def timeout_of(options: Any) -> timedelta:
    timeout: timedelta = options._timeout
    return timeout
