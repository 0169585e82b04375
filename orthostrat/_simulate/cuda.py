"""Stand-ins for `torch.cuda` and `torch.accelerator`, for a host with one GPU for each rank.

All work runs at once, on the CPU, so streams and events order nothing.
"""

from __future__ import annotations

import collections
import contextlib
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from orthostrat._interop import torch_simulation_private
from orthostrat._simulate.patching import wrap

_NAME, _CAPABILITY, _MEMORY = "NVIDIA H100 80GB HBM3", (9, 0), 80 << 30
_NCCL_VERSION = 2, 27, 3
_DO_NOTHING = """init synchronize empty_cache ipc_collect set_stream set_sync_debug_mode
    reset_peak_memory_stats reset_accumulated_memory_stats reset_max_memory_allocated
    reset_max_memory_cached set_per_process_memory_fraction graph_pool_handle""".split()  # noqa: SIM905
_ANSWER_ZERO = """memory_allocated memory_reserved memory_cached max_memory_allocated
    max_memory_reserved max_memory_cached device_memory_used memory_usage utilization temperature
    power_draw clock_rate""".split()  # noqa: SIM905
_current_device = 0


def _answer(value: Any) -> Callable[..., Any]:
    return lambda *arguments, **named: value


def _ignore(*arguments: Any, **named: Any) -> None:
    pass


class _Block(contextlib.ContextDecorator):
    """Any `with` block that would select a device or a stream, or mark a range."""

    __init__ = __enter__ = __exit__ = _ignore


class _Event:
    wait = synchronize = _ignore
    query = _answer(True)

    def __init__(self, *arguments: Any, **named: Any) -> None:
        self.record()

    def record(self, stream: object = None) -> None:
        self._seconds = time.perf_counter()

    def elapsed_time(self, end: _Event) -> float:
        return (end._seconds - self._seconds) * 1000


class _Stream(_Block):
    wait_event = wait_stream = synchronize = _ignore
    query = _answer(True)
    priority_range = staticmethod(_answer((0, -1)))
    cuda_stream = priority = 0
    device = torch.device("cpu")

    def record_event(self, event: _Event | None = None) -> _Event:
        event = event or _Event()
        event.record()
        return event


class _NcclOptions:
    def __init__(self, is_high_priority_stream: bool = False) -> None:
        self.is_high_priority_stream, self.config = is_high_priority_stream, SimpleNamespace()


def _set_device(device: Any) -> None:
    global _current_device
    index = device if isinstance(device, int) else torch.device(device).index
    _current_device = _current_device if index is None else index


def _graph_class(note: Callable[[str], None]) -> Any:
    class CUDAGraph:
        """What is captured runs once, at once."""

        __init__ = capture_begin = capture_end = reset = pool = register_generator_state = _ignore

        def replay(self) -> None:
            note("replay")

    return CUDAGraph


def _functions(nranks: int, note: Callable[[str], None]) -> dict[str, Any]:
    # The GPU's seed must not disturb the CPU's random numbers, by which ranks may branch alike.
    generator, stream = torch.Generator(), _Stream()
    major, minor = _CAPABILITY
    properties = SimpleNamespace(
        name=_NAME, major=major, minor=minor, total_memory=_MEMORY, multi_processor_count=132
    )
    return {
        **dict.fromkeys(_DO_NOTHING, _ignore),
        **dict.fromkeys(_ANSWER_ZERO, _answer(0)),
        **dict.fromkeys(("device", "device_of", "device_index", "stream", "StreamContext"), _Block),
        **dict.fromkeys(("set_device", "set_device_index", "set_device_idx"), _set_device),
        **dict.fromkeys(("current_device", "current_device_index"), lambda: _current_device),
        **dict.fromkeys(("current_stream", "default_stream"), _answer(stream)),
        **dict.fromkeys(("mem_get_info", "get_memory_info"), _answer((_MEMORY, _MEMORY))),
        **dict.fromkeys(("Stream", "ExternalStream"), _Stream),
        "Event": _Event,
        "CUDAGraph": _graph_class(note),
        "graph": _Block,
        "make_graphed_callables": lambda callables, *arguments, **named: callables,
        "is_current_stream_capturing": _answer(False),
        "is_bf16_supported": _answer(True),
        "can_device_access_peer": _answer(True),
        "get_device_name": _answer(_NAME),
        "get_device_capability": _answer(_CAPABILITY),
        "get_device_properties": _answer(properties),
        "memory_stats": lambda device=None: collections.defaultdict(int),
        "memory_summary": _answer(""),
        "default_generators": (generator,) * nranks,
        "initial_seed": generator.initial_seed,
        "get_rng_state": lambda device=None: generator.get_state(),
        "set_rng_state": lambda new_state, device=None: generator.set_state(new_state),
    }


def _answer_scripts(owner: Any, name: str, value: Any) -> None:
    """torch and orthostrat still get the true answer, and so keep to their code for CPUs."""

    def ask(original: Any, /, *arguments: Any, **named: Any) -> Any:
        is_script = torch_simulation_private.is_called_by_script(depth=2)
        return value if is_script else original(*arguments, **named)

    wrap(owner, name, ask)


def install(nranks: int, note: Callable[[str], None]) -> None:
    functions = _functions(nranks, note)
    for module in (torch.cuda, torch.cuda.memory, torch.accelerator):
        for name in functions.keys() & vars(module).keys():
            setattr(module, name, functions[name])
    for module in (torch.cuda, torch.accelerator):
        _answer_scripts(module, "is_available", True)
        _answer_scripts(module, "device_count", nranks)
    _answer_scripts(torch.cuda, "is_initialized", True)
    _answer_scripts(torch.accelerator, "current_accelerator", torch.device("cuda"))
    _answer_scripts(dist, "is_nccl_available", True)
    torch.cuda.nccl.version = _answer(_NCCL_VERSION)  # torch logs it with every failed call.
    for name in ("mark", "range_push", "range_pop", "range_start", "range_end"):
        setattr(torch.cuda.nvtx, name, _ignore)
    for name in ("start", "stop"):
        setattr(torch.cuda.profiler, name, _ignore)
    vars(dist).setdefault(
        "ProcessGroupNCCL", type("ProcessGroupNCCL", (), {"Options": _NcclOptions})
    )
