"""The private interfaces of torch that only the `torch.distributed` backend relies on.

tests/project/test_private_interfaces.py checks each name here against the installed torch.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d
from torch.futures import Future

from orthostrat._interop import torch_private

_c10d: Any = distributed_c10d
_core: Any = torch._C
_CREATOR = "_new_process_group_helper"

HAS_PYTHON_BACKENDS = torch.__version__ >= "2.16.0a0"
"""Whether a device's backend can be written in Python, with works that can be polled."""
CAN_BIND = hasattr(dist.ProcessGroup, "split_group")
"""Whether a group of ours may be bound to a device. torch splits such a group, and its oldest
releases can split only their own NCCL."""

# The private methods that torch calls on a backend's objects, and the method that serves each.
PYTHON_GROUP_METHODS = {
    "_set_sequence_number_for_group": "_do_nothing",
    "_has_hooks": "_has_completion_hooks",
}
GROUP_BASE_METHODS = {
    "_device_types": "_supported_devices",
    "_get_backend": "get_backend",
    "_set_default_timeout": "set_timeout",
}
PROCESS_GROUP_METHODS = {
    "_start_coalescing": "_open_batch",
    "_end_coalescing": "_close_batch",
    # torch renamed these two in 2.13.
    "_allgather_base": "all_gather_single",
    "_reduce_scatter_base": "reduce_scatter_single",
}
WORK_METHODS = {"_source_rank": "source_rank"}
# torch's own versions of these look for a backend in C++, and crash or name none.
UNSUPPORTED_METHODS = (
    "merge_remote_group",
    "_get_sequence_number_for_group",
    "_register_on_completion_hook",
    "_wait_for_pending_works",
)


def is_default_timeout(timeout: object) -> bool:
    """Whether torch chose this timeout, unlike an equal one that the caller gave."""
    defaults = _c10d.default_pg_timeout, _c10d.default_pg_nccl_timeout
    return any(timeout is each for each in defaults if each is not None)


def is_timeout_given(function: str = _CREATOR) -> bool:
    """Whether the program gave a timeout to that function of torch, which is among the callers.

    Only a copy of the timeout reaches a backend, so the copy cannot tell.
    """
    call = torch_private.find_caller(function)
    return not (call and is_default_timeout(call.f_locals["timeout"]))


def creation_arguments() -> Mapping[str, Any]:
    """The variables of torch's call that is creating a process group, if there is one."""
    call = torch_private.find_caller(_CREATOR)
    return call.f_locals if call else {}


def requested_backends() -> dict[str, str]:
    """The backend of each device in that group. No release of torch tells a backend the others."""
    config = creation_arguments().get("backend_config")
    return dict(config.get_device_backend_map()) if config else {}


def requested_device() -> torch.device | None:
    """The `device_id` of that group."""
    device: torch.device | None = creation_arguments().get("device_id")
    return device


def requested_names() -> tuple[str, str]:
    """The name and the description of that group."""
    call = creation_arguments()
    return call["group_name"], call["group_desc"]


def is_splitting() -> bool:
    """Whether `torch.distributed.split_group` is among the nearest callers."""
    return torch_private.find_caller("split_group") is not None


def premultiplier(op: Any) -> Any:
    """The factor of a PREMUL_SUM, which is a number or a tensor, or None if it has none."""
    state: Any = op.__getstate__() if type(op) is dist.ReduceOp else (op, None)
    return state[1]


# The profiler

profiler: Any = torch.autograd.profiler
PROFILER_STATE: dict[str, Any] = vars(profiler)
IS_PROFILING = "_is_profiler_enabled"
"""`PROFILER_STATE[IS_PROFILING]` says whether a profiler runs, without the cost of a call."""


def start_event(name: str, inputs: Sequence[Tensor]) -> object:
    return _core._autograd._record_function_with_args_enter(name, *inputs)


def end_event(event: object) -> None:
    _core._autograd._record_function_with_args_exit(event)


def end_event_with(event: object, future: Future[None]) -> None:
    """Ends the event on the thread that completes the future, under this thread's profiler."""
    torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(event, future)


# DistributedDataParallel

# DDP's C++ runs directly under the first. Its standard Python hooks are in the second.
_DDP_CALLERS = ("torch.autograd.graph", "torch.distributed.algorithms.ddp_comm_hooks.default_hooks")


def is_called_by_ddp() -> bool:
    """Whether DDP called our caller, in a backward pass that is not nested in another."""
    if torch_private.backward_pass_id() < 0:
        return False
    frame: FrameType | None = sys._getframe(1).f_back
    if not frame or frame.f_globals.get("__name__") not in _DDP_CALLERS:
        return False
    passes = 0
    while frame:
        passes += frame.f_code.co_name == "_engine_run_backward"
        frame = frame.f_back
    return passes == 1


def call_after_backward(callback: Callable[[], object]) -> None:
    """Runs it as this backward pass ends, before the callbacks that are added later."""
    engine: Any = torch.autograd.Variable._execution_engine
    engine.queue_callback(callback)


# What torch offers to every backend from 2.14 on, and to its own backends before that


def _route_to_method(name: str, our_class: type, call: Callable[..., None]) -> None:
    """Makes the function `name` of `torch.distributed` use `call` for groups of `our_class`."""
    import inspect

    original = getattr(_c10d, name)
    signature = inspect.signature(original)

    @functools.wraps(original)
    def routed(*arguments: Any, **named: Any) -> Any:
        given = signature.bind(*arguments, **named).arguments
        group = given.pop("group", None) or dist.group.WORLD
        return (
            call(group, **given) if isinstance(group, our_class) else original(*arguments, **named)
        )

    for module in (dist, _c10d):
        if getattr(module, name, None) is original:
            setattr(module, name, routed)


def _monitored_barrier(group: Any, timeout: Any = None, wait_all_ranks: bool = False) -> None:
    timeout = timedelta(seconds=timeout) if isinstance(timeout, float) else timeout
    group.monitored_barrier(timeout, wait_all_ranks)


def _all_gather_out(tensor: Tensor, group_size: int, group: Any, *, out: Tensor) -> Tensor:
    """The operator's own kernel calls a method that a Python process group cannot override."""
    bindings = _core._distributed_c10d
    group = bindings._resolve_process_group(group) if isinstance(group, str) else group
    bindings._register_work(out, group._allgather_base(out, tensor.contiguous()))
    return out


@functools.cache
def extend_older_torch(our_class: type) -> object:
    """Opens those functions to our groups. The result is cached to keep the kernels registered."""
    if torch.__version__ >= "2.14.0a0":
        return None
    _route_to_method("monitored_barrier", our_class, _monitored_barrier)
    _route_to_method(
        "_set_pg_timeout", our_class, lambda group, timeout: group.set_timeout(timeout)
    )
    kernels: Any = torch.library.Library("_c10d_functional", "IMPL")  # type: ignore[no-untyped-call]
    for device in ("CPU", "CUDA"):
        kernels.impl("all_gather_into_tensor_out", _all_gather_out, device)
    return kernels


torch_private.hide_from_compiler(_all_gather_out)
