"""Device tensors, exported in the three ways that frameworks use."""

import collections
import functools
import math
import struct
import weakref

import numpy as np

from standin.libraries import context, create, loaded, own, relaxed_capture_mode
from standin.streams import Stream, current_stream

FLAVOURS = ("exchange", "dlpack", "interface")

_DL_CUDA = 2
_DL_KINDS = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
_DL_NAMES = {
    "bfloat16": 4,
    "float8_e3m4": 7,
    "float8_e4m3": 8,
    "float8_e4m3b11fnuz": 9,
    "float8_e4m3fn": 10,
    "float8_e4m3fnuz": 11,
    "float8_e5m2": 12,
    "float8_e5m2fnuz": 13,
    "float8_e8m0fnu": 14,
}
_DL_OPAQUE = 3
_LARGEST_CACHED = 1 << 16

# Released blocks by device, stream and size. Sizes are exact, so that bounds are too.
_cache = collections.defaultdict(list)


def _release(pointer, nbytes, stream):
    if stream.capturing():
        return  # a graph may use the block, so it is never handed out again
    stream.call("standin_recycle", pointer)
    if nbytes <= _LARGEST_CACHED:
        _cache[stream.device, stream.handle, nbytes].append(pointer)
    else:
        with relaxed_capture_mode():
            stream.call("cuMemFreeAsync", pointer)
        own["allocations"] -= 1


class _Storage:
    def __init__(self, nbytes, device):
        self.pointer = 0
        if not nbytes:
            return
        stream = current_stream(device)
        in_graph = stream.capturing()
        cached = _cache[device, stream.handle, nbytes]
        if cached and not in_graph:
            self.pointer = cached.pop()
        else:
            with context(device), relaxed_capture_mode():
                self.pointer = create("cuMemAlloc_v2", nbytes)
            own["allocations"] += 1
        if not in_graph:
            weakref.finalize(self, _release, self.pointer, nbytes, stream).atexit = False


def _dense_strides(shape):
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class Tensor:
    """A view of device memory. Offsets and strides count elements."""

    def __init__(self, storage, device, dtype, shape, strides=None, offset=0, readonly=False):
        self._storage, self._offset = storage, offset
        self.device, self.dtype, self.shape, self.readonly = device, dtype, shape, readonly
        self.strides = strides or _dense_strides(shape)
        self.size = math.prod(shape)
        self.nbytes = self.size * dtype.itemsize
        self.pointer = storage.pointer + offset * dtype.itemsize if self.size else 0
        code = _DL_NAMES.get(dtype.name, _DL_KINDS.get(dtype.kind, _DL_OPAQUE))
        # As dlpack.c reads it. A view's start goes into byte_offset, which consumers must add.
        base = storage.pointer if self.size else 0
        self._record = struct.pack(
            f"QiiiBBH16xQQ{2 * len(shape)}q",
            *(base, _DL_CUDA, device, len(shape), code, dtype.itemsize * 8 % 256, 1),
            *(self.pointer - base, readonly, *shape, *self.strides),
        )

    def __repr__(self):
        return f"<stand-in tensor {self.shape} of {self.dtype} on device {self.device}>"

    def __len__(self):
        return self.shape[0]

    def _view(self, shape, strides, offset):
        return type(self)(
            self._storage, self.device, self.dtype, shape, strides, offset, self.readonly
        )

    def __getitem__(self, index):
        rows = range(len(self))[index]
        stride, *inner = self.strides
        if isinstance(rows, int):
            return self._view(self.shape[1:], tuple(inner), self._offset + rows * stride)
        if rows.step < 0:
            raise ValueError("a slice's step must be positive")
        shape = (len(rows), *self.shape[1:])
        return self._view(shape, (stride * rows.step, *inner), self._offset + rows.start * stride)

    def _is_dense(self):
        return self.strides == _dense_strides(self.shape)

    def _require_dense(self):
        if not self._is_dense():
            raise ValueError("the tensor is not contiguous")

    def reshape(self, *shape):
        self._require_dense()
        shape = np.broadcast_to(0, self.shape).reshape(*shape).shape
        return self._view(shape, None, self._offset)

    def numpy(self):
        """Copies to the host, behind the work on the current stream."""
        if not self._is_dense():
            return np.array([row.numpy() for row in self], self.dtype).reshape(self.shape)
        array = np.empty(self.shape, self.dtype)
        stream = current_stream(self.device)
        stream.call("cuMemcpyDtoHAsync_v2", array.ctypes.data, self.pointer, self.nbytes)
        return array

    def copy_from(self, source):
        """Queues a copy on the current stream."""
        self._require_dense()
        if isinstance(source, Tensor):
            source._require_dense()
            if (source.shape, source.dtype) != (self.shape, self.dtype):
                raise ValueError(f"cannot copy {source} to {self}")
            name, pointer = "cuMemcpyDtoDAsync_v2", source.pointer
        else:
            array = np.empty(self.shape, self.dtype)
            array[...] = source
            name, pointer = "cuMemcpyHtoDAsync_v2", array.ctypes.data
        current_stream(self.device).call(name, self.pointer, pointer, self.nbytes)
        return self

    fill = copy_from


class DLPackTensor(Tensor):
    def __dlpack_device__(self):
        return _DL_CUDA, self.device

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        if stream == 0:
            raise ValueError("stream 0 is ambiguous; the legacy default stream is 1")
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("the stand-in exports no copies")
        versioned = max_version is not None and max_version[0] >= 1
        if self.readonly and not versioned:
            raise BufferError("a read-only tensor needs a versioned capsule")
        producer = current_stream(self.device)
        if stream != -1 and (stream or 1) != (producer.handle or 1):
            Stream(self.device, handle=stream or 1).wait_stream(producer)
        return loaded().dlpack.standin_capsule(self, versioned)


class InterfaceTensor(Tensor):
    @property
    def __cuda_array_interface__(self):
        strides = tuple(stride * self.dtype.itemsize for stride in self.strides)
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "descr": self.dtype.descr,
            "data": (self.pointer, self.readonly),
            "strides": None if self._is_dense() else strides,
            "stream": current_stream(self.device).handle or 1,
        }


@functools.cache
def _tensor_type(flavour):
    if flavour != "exchange":
        return {"dlpack": DLPackTensor, "interface": InterfaceTensor}[flavour]

    class ExchangeTensor(DLPackTensor):
        __dlpack_c_exchange_api__ = loaded().dlpack.standin_exchange_api()

    loaded().dlpack.standin_set_allocator(lambda nbytes, device: empty(nbytes, "uint8", device))
    return ExchangeTensor


def empty(shape, dtype, device=0, flavour="exchange", readonly=False):
    shape, dtype = np.broadcast_shapes(shape), np.dtype(dtype)
    storage = _Storage(math.prod(shape) * dtype.itemsize, device)
    return _tensor_type(flavour)(storage, device, dtype, shape, readonly=readonly)


def tensor(array, device=0, flavour="exchange", readonly=False):
    array = np.asarray(array)
    return empty(array.shape, array.dtype, device, flavour, readonly).copy_from(array)
