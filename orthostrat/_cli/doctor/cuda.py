"""The few CUDA driver calls that `orthostrat doctor` makes, so that it needs no framework."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from functools import partial
from typing import Any

from orthostrat._errors import BackendError
from orthostrat._launch.processes import libc

LIBRARY = "libcuda.so.1"

_ERROR_NO_DEVICE = 100
_COMPUTE_MODE, _CAPABILITY_MAJOR, _CAPABILITY_MINOR = 20, 75, 76
_LEGACY_DEFAULT_STREAM, _NON_BLOCKING, _CAPTURE_MODE_GLOBAL = 1, 1, 0


class Driver:
    """Raises OSError if it cannot be loaded, and BackendError when a call fails."""

    def __init__(self) -> None:
        self.library = ctypes.CDLL(LIBRARY)

    def _check(self, name: str, result: int) -> None:
        if result:
            text = c_char_p()
            self.library.cuGetErrorString(result, byref(text))
            reason = (text.value or b"unknown").decode()
            raise BackendError(f"{name} failed with CUDA error {result}: {reason}")

    def call(self, name: str, *arguments: object) -> None:
        """Call a function. A plain int is passed as a C int."""
        self._check(name, self.library[name](*arguments))

    def get(self, kind: Any, name: str, *arguments: object) -> int:
        """Call a function whose first argument receives a value of this ctypes type."""
        answer = kind()
        self.call(name, byref(answer), *arguments)
        return int(answer.value)

    def start(self) -> int:
        """Initialise the driver, and return the number of devices."""
        result = self.library.cuInit(0)
        if result == _ERROR_NO_DEVICE:
            return 0
        self._check("cuInit", result)
        return self.get(c_int, "cuDeviceGetCount")

    def version(self) -> str:
        """The newest CUDA release that the driver supports."""
        code = self.get(c_int, "cuDriverGetVersion")
        return f"{code // 1000}.{code % 1000 // 10}"

    def describe(self, index: int) -> dict[str, Any]:
        """A device, as the JSON has it. This makes no context, so it takes no memory there."""
        device = self.get(c_int, "cuDeviceGet", index)
        name = ctypes.create_string_buffer(256)
        self.call("cuDeviceGetName", name, len(name), device)
        mode, major, minor = (
            self.get(c_int, "cuDeviceGetAttribute", attribute, device)
            for attribute in (_COMPUTE_MODE, _CAPABILITY_MAJOR, _CAPABILITY_MINOR)
        )
        return {
            "index": index,
            "name": name.value.decode(errors="replace"),
            "memory_bytes": self.get(c_size_t, "cuDeviceTotalMem_v2", device),
            "compute_capability": f"{major}.{minor}",
            "exclusive": mode != 0,
        }


def model_of(device: dict[str, Any]) -> str:
    """Names a device from what `Driver.describe` gives."""
    size, capability = device["memory_bytes"] / 2**30, device["compute_capability"]
    return f"{device['name']}, {size:.0f} GiB, compute capability {capability}"


class Stream:
    """The legacy default stream, or a new one that does not wait for it and is never destroyed."""

    def __init__(self, driver: Driver, *, new: bool = False) -> None:
        self._driver = driver
        self.ptr = _LEGACY_DEFAULT_STREAM
        if new:
            self.ptr = driver.get(c_void_p, "cuStreamCreate", _NON_BLOCKING)

    def call(self, name: str, *arguments: object) -> None:
        """Call a function whose last argument is the stream."""
        self._driver.call(name, *arguments, c_void_p(self.ptr))

    def synchronize(self) -> None:
        self.call("cuStreamSynchronize")

    def copy(self, target: int, source: int, size: int) -> None:
        self.call("cuMemcpyDtoDAsync_v2", c_uint64(target), c_uint64(source), c_size_t(size))

    def delay(self, seconds: float) -> None:
        """Hold up the later work on this stream, as a slow kernel would."""
        microseconds = c_void_p(round(seconds * 1e6))
        self._driver.call("cuLaunchHostFunc", c_void_p(self.ptr), libc.usleep, microseconds)

    @contextmanager
    def capture(self, step: Callable[[], object]) -> Iterator[Callable[[], None]]:
        """Capture what `step` queues here, and give a function that replays it in the block."""
        driver, graph = self._driver, c_void_p()
        driver.call("cuStreamBeginCapture_v2", c_void_p(self.ptr), _CAPTURE_MODE_GLOBAL)
        step()
        driver.call("cuStreamEndCapture", c_void_p(self.ptr), byref(graph))
        executable = driver.get(c_void_p, "cuGraphInstantiateWithFlags", graph, c_uint64(0))
        driver.call("cuGraphDestroy", graph)
        yield partial(self.call, "cuGraphLaunch", c_void_p(executable))
        self.synchronize()
        driver.call("cuGraphExecDestroy", c_void_p(executable))
