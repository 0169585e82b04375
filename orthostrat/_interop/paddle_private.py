"""Every private or undocumented interface of Paddle that orthostrat relies on.

Importing this module does not import Paddle.
tests/project/test_private_interfaces.py checks each name here against the installed Paddle.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from importlib import import_module
from types import FrameType

from orthostrat._typing import Any

# Tensors and streams

INNER_STREAM = "stream_base"
"""The attribute of a `paddle.device.Stream` that holds the device's own stream object."""


def has_storage(tensor: Any) -> bool:
    return bool(tensor._is_initialized())


def is_batch_norm_statistic(parameter: Any) -> bool:
    """BatchNorm's mean and variance are frozen parameters, which only their names identify."""
    return "batch_norm" in parameter.name or parameter.name.endswith(("_mean", "_variance"))


# Random generators

FLEET_TRACKER_MODULE = "paddle.distributed.fleet.layers.mpu.random"
"""The module that holds fleet's global RNG tracker."""


def _core() -> Any:
    return import_module("paddle.base").core


def default_generators() -> Iterator[tuple[str, Any]]:
    """Each device's name, "cpu" or "cuda:N", and its global generator."""
    core = _core()
    yield "cpu", core.default_cpu_generator()
    if sys.modules["paddle"].is_compiled_with_cuda():
        for index in range(core.get_cuda_device_count()):
            yield f"cuda:{index}", core.default_cuda_generator(index)


def is_generator_state(state: Any) -> bool:
    return type(state).__name__ == "GeneratorState"


def generator_state_as_tuple(state: Any) -> tuple[Any, ...]:
    """The state as built-in values. The first is the number of the generator's device."""
    fields = state.__getstate__()
    return tuple(bytes(each).decode() if isinstance(each, list) else each for each in fields)


def generator_state_from_tuple(values: tuple[Any, ...]) -> Any:
    state_class = _core().GeneratorState
    state = state_class.__new__(state_class)
    fields = (list(each.encode()) if isinstance(each, str) else each for each in values)
    state.__setstate__(tuple(fields))
    return state


def fleet_tracker(module: Any) -> Any:
    """The global RNG tracker, given the module that FLEET_TRACKER_MODULE names."""
    return module.get_rng_state_tracker()


def hook_fleet_tracker(
    tracker: Any,
    on_save: Callable[[dict[str, Any]], dict[str, Any]],
    on_restore: Callable[[dict[str, Any]], None],
) -> None:
    """Patches the tracker. `on_save` may replace the states that it returns to its caller."""
    save, restore = tracker.get_states_tracker, tracker.set_states_tracker

    def set_states_tracker(states: dict[str, Any]) -> None:
        restore(states)
        on_restore(states)

    tracker.get_states_tracker = lambda: on_save(save())
    tracker.set_states_tracker = set_states_tracker


# paddle.distributed

_COLLECTIVE = "paddle.distributed.collective"
# Paddle puts at most this many frames between a public function and a process group's method.
_MOST_FRAMES = 4

# The private methods that Paddle calls on a process group, and the method that serves each.
PROCESS_GROUP_METHODS = {"_start_coalescing": "_open_batch", "_end_coalescing": "_close_batch"}


def is_in_broadcast_object_list() -> bool:
    """Whether `broadcast_object_list` called the process group's method that calls this."""
    frame: FrameType | None = sys._getframe(2)
    for _ in range(_MOST_FRAMES):
        if frame is None or frame.f_code.co_name == "broadcast_object_list":
            return frame is not None
        frame = frame.f_back
    return False


def uses_gloo() -> bool:
    return bool(import_module(_COLLECTIVE)._default_backend == "gloo")


def default_store() -> Any:
    """The store through which `new_group` connects a group's members."""
    return import_module(_COLLECTIVE)._default_store


def set_default_store(store: Any) -> None:
    import_module(_COLLECTIVE)._set_default_store(store)


def start_global_store() -> None:
    """Starts or joins the job's TCP store, which rank 0 serves. It imports Paddle."""
    _core().create_or_get_global_tcp_store()


def serve_store(host: str, port: int) -> Any:
    """Starts a TCP store without waiting for its clients."""
    return _core().TCPStore(host, port, True, 0)


def connect_to_store(host: str, port: int, seconds: int | None = None) -> Any:
    """Opens a new connection to a TCP store. The timeout is Paddle's default unless given."""
    timeout = () if seconds is None else (seconds,)
    return _core().TCPStore(host, port, False, 0, *timeout)
