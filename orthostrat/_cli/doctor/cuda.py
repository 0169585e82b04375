"""The few CUDA driver calls that `orthostrat doctor` makes, so that it needs no framework."""

import ctypes
from array import array
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

from orthostrat._errors import BackendError

LIBRARY = "libcuda.so.1"

_ERROR_NO_DEVICE = 100
_COMPUTE_MODE, _CAPABILITY_MAJOR, _CAPABILITY_MINOR = 20, 75, 76
_LEGACY_DEFAULT_STREAM = 1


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


class DeviceArray:
    """A copy of float32 values on the GPU that is this local rank's, until the process ends."""

    def __init__(self, values: "array[float]", local_rank: int) -> None:
        self._driver = driver = Driver()
        device = driver.get(c_int, "cuDeviceGet", local_rank % max(driver.start(), 1))
        context = driver.get(c_void_p, "cuDevicePrimaryCtxRetain", device)
        driver.call("cuCtxSetCurrent", c_void_p(context))
        self._bytes = c_size_t(len(values) * values.itemsize)
        self._address = c_uint64(driver.get(c_uint64, "cuMemAlloc_v2", self._bytes))
        driver.call("cuMemcpyHtoD_v2", self._address, values.tobytes(), self._bytes)
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": (len(values),),
            "typestr": "<f4",
            "data": (self._address.value, False),
            "stream": _LEGACY_DEFAULT_STREAM,
        }

    def tolist(self) -> list[float]:
        """The values now, behind the work on the default stream."""
        copy = ctypes.create_string_buffer(self._bytes.value)
        self._driver.call("cuMemcpyDtoH_v2", copy, self._address, self._bytes)
        return array("f", copy.raw).tolist()
