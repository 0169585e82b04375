"""Tensors in host or GPU memory for the doctor's trials, made with no framework."""

import ctypes
from ctypes import c_int, c_size_t, c_uint64, c_void_p
from typing import NamedTuple

from orthostrat._cli.bench.patterns import Dtype
from orthostrat._cli.doctor.cuda import Driver, Stream

UNWRITTEN = b"\xa5"
"""Fills an output before its call."""
GUARD = UNWRITTEN * 64
"""Follows every tensor, so that a write past its end shows."""


class _NamedType(NamedTuple):
    """Stands for a NumPy dtype, as an array interface cannot spell bfloat16 or float8."""

    name: str
    itemsize: int
    hasobject: bool = False

    def __str__(self) -> str:
        return self.name


class Tensor:
    """A flat tensor, which lasts until its memory is released."""

    def __init__(self, memory: "HostMemory | GpuMemory", dtype: Dtype, data: bytes) -> None:
        self._memory, self.element, self.bytes = memory, dtype, len(data)
        self.address = memory.allocate(data + GUARD)
        self.dtype = _NamedType(dtype.name, dtype.size)

    def _interface(self) -> dict[str, object]:
        size = self.element.size
        shape, data = (self.bytes // size,), (self.address, False)
        return {"version": 3, "shape": shape, "typestr": f"|V{size}", "data": data}

    @property
    def __array_interface__(self) -> dict[str, object]:
        return self._interface()

    @property
    def __cuda_array_interface__(self) -> dict[str, object] | None:
        if isinstance(self._memory, HostMemory):
            return None
        return self._interface() | {"stream": self._memory.current.ptr}

    def read(self) -> tuple[bytes, bytes]:
        """The data and the guard, behind the work on the current stream."""
        found = self._memory.read(self.address, self.bytes + len(GUARD))
        return found[: self.bytes], found[self.bytes :]


class HostMemory:
    def __init__(self) -> None:
        self._blocks: list[ctypes.Array[ctypes.c_char]] = []

    def allocate(self, data: bytes) -> int:
        self._blocks.append(ctypes.create_string_buffer(data, len(data)))
        return ctypes.addressof(self._blocks[-1])

    def read(self, address: int, size: int) -> bytes:
        return ctypes.string_at(address, size)

    def release(self) -> None:
        self._blocks.clear()


class GpuMemory:
    """On the GPU of this local rank, for use by the thread that makes it."""

    def __init__(self, local_rank: int) -> None:
        self.driver = driver = Driver()
        self.index = local_rank % max(driver.start(), 1)
        device = driver.get(c_int, "cuDeviceGet", self.index)
        context = driver.get(c_void_p, "cuDevicePrimaryCtxRetain", device)
        driver.call("cuCtxSetCurrent", c_void_p(context))
        self.default = self.current = Stream(driver)
        """`current` is the stream that the tensors name, as a framework's do."""
        self._blocks: list[int] = []

    def allocate(self, data: bytes) -> int:
        """The data is ready on every stream."""
        address = self.driver.get(c_uint64, "cuMemAlloc_v2", c_size_t(len(data)))
        self._blocks.append(address)
        self.driver.call("cuMemcpyHtoD_v2", c_uint64(address), data, c_size_t(len(data)))
        self.default.synchronize()
        return address

    def read(self, address: int, size: int) -> bytes:
        copy, stream = ctypes.create_string_buffer(size), self.current
        stream.call("cuMemcpyDtoHAsync_v2", copy, c_uint64(address), c_size_t(size))
        stream.synchronize()
        return copy.raw

    def release(self) -> None:
        self.driver.call("cuCtxSynchronize")
        while self._blocks:
            self.driver.call("cuMemFree_v2", c_uint64(self._blocks.pop()))
