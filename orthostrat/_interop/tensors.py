"""Adapts the tensors, streams and devices that the extension cannot read by itself.

The extension reads buffers and DLPack's C exchange table directly. This imports no framework.
"""

import operator
import re
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from orthostrat._interop import numpy_private, paddle_private
from orthostrat._interop.frameworks import framework_of

_CPU, _ANY_DEVICE = -1, -2
_DLPACK_CUDA_TYPES = (2, 13)
_LEGACY_DEFAULT_STREAM = 1
_JAX = ("jax", "jaxlib")
_JAX_IS_IMMUTABLE = "JAX's arrays are immutable, so an output must be another framework's tensor"
_KINDS = {"i": "int", "u": "uint", "f": "float", "c": "complex"}
_FOREIGN_ORDER = ">" if sys.byteorder == "little" else "<"


class Interface(NamedTuple):
    """An array interface, as the extension reads it."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In bytes; empty for C order."""
    type_name: str
    element_size: int
    on_device: bool
    source: Mapping[str, Any]
    """The interface as given, which may be all that keeps the memory alive."""


def describe_dtype(dtype: Any) -> tuple[str, int]:
    """A NumPy dtype's name, which no different type shares, and its size in bytes."""
    if dtype.hasobject:
        raise ValueError(f"its elements ({dtype}) are Python objects; use the object methods")
    return str(dtype), dtype.itemsize


def _describe_typestr(typestr: str) -> tuple[str, int]:
    match = re.fullmatch(r"([<>|=])([biufcmMSUV])(\d+)(\[\w+\])?", typestr)
    if not match:
        raise ValueError(f"its elements (type {typestr!r}) cannot be sent as bytes")
    order, kind, size = match[1], match[2], int(match[3])
    if kind == "b":
        return "bool", size
    if kind in _KINDS and (order != _FOREIGN_ORDER or size == 1):
        return f"{_KINDS[kind]}{8 * size}", size
    return typestr, 4 * size if kind == "U" else size


def _export_interface(
    tensor: Any, interface: Mapping[str, Any], on_device: bool
) -> tuple[Interface, bool]:
    if interface.get("mask") is not None:
        raise ValueError("it has a mask")
    if not isinstance(interface.get("data"), tuple):
        raise ValueError("its array interface gives no address")
    # The type string cannot spell bfloat16 or float8, but a NumPy dtype beside it can.
    dtype = getattr(tensor, "dtype", None)
    if hasattr(dtype, "hasobject"):
        name, size = describe_dtype(dtype)
    else:
        name, size = _describe_typestr(interface["typestr"])
    address, readonly = interface["data"]
    shape, strides = tuple(interface["shape"]), tuple(interface.get("strides") or ())
    readonly = readonly or numpy_private.is_copy_of_scalar(interface)
    return Interface(address or 0, shape, strides, name, size, on_device, interface), bool(readonly)


def _cuda_interface(tensor: Any) -> Mapping[str, Any] | None:
    """The CUDA array interface, where that is the best protocol that the tensor has."""
    interface: Mapping[str, Any] | None = getattr(tensor, "__cuda_array_interface__", None)
    if interface and "stream" not in interface and hasattr(tensor, "__dlpack__"):
        return None
    return interface


def _export_dlpack(tensor: Any, stream: int | None) -> object:
    on_device = tensor.__dlpack_device__()[0] in _DLPACK_CUDA_TYPES
    options = {"stream": stream or _LEGACY_DEFAULT_STREAM} if on_device else {}
    try:
        return tensor.__dlpack__(max_version=(1, 3), **options)
    except TypeError:
        return tensor.__dlpack__(**options)


def _export_unordered(tensor: Any, framework: str) -> object:
    """For torch and Paddle, on whose current stream we run.

    In some releases their `__dlpack__` makes the default stream wait, which ends overlap and spoils
    a graph capture, and refuses a device that is not current.
    """
    module, tensor = sys.modules[framework], tensor.detach()
    if framework == "torch" and tensor.layout != module.strided:
        raise ValueError(f"its layout is {tensor.layout}, which has no dense storage")
    # torch's DLPack has float8 only from 2.9.
    is_float8 = framework == "torch" and tensor.is_floating_point() and tensor.itemsize == 1
    if is_float8 and (tensor.is_cpu or tensor.is_cuda):
        name, owner = str(tensor.dtype).removeprefix("torch."), {"tensor": tensor}
        shape, strides = tuple(tensor.shape), tensor.stride()
        return Interface(tensor.data_ptr(), shape, strides, name, 1, tensor.is_cuda, owner)
    return module.utils.dlpack.to_dlpack(tensor)


def _export_jax(array: Any, stream: int | None) -> tuple[object, str]:
    if not hasattr(array, "__dlpack_device__"):
        raise TypeError(
            f"it is JAX's {type(array).__name__}, which has no memory to read; pass a concrete "
            "array of numbers, outside jax.jit and JAX's other transformations"
        )
    if array.is_deleted():
        raise ValueError("it is a JAX array that has been deleted or donated")
    # Its capsule does not say that it is read-only.
    return _export_dlpack(array, stream), _JAX_IS_IMMUTABLE


def export(tensor: Any, stream: int | None) -> tuple[object, bool | str]:
    """Return a DLPack capsule, an Interface or a memoryview, and whether or why it is read-only."""
    framework = framework_of(tensor)
    if framework in ("torch", "paddle"):
        return _export_unordered(tensor, framework), False
    if framework in _JAX:
        return _export_jax(tensor, stream)
    if framework == "cupy":
        return _export_interface(tensor, tensor.__cuda_array_interface__, on_device=True)
    if interface := _cuda_interface(tensor):
        return _export_interface(tensor, interface, on_device=True)
    if hasattr(tensor, "__dlpack__"):
        return _export_dlpack(tensor, stream), False
    if interface := getattr(tensor, "__array_interface__", None):
        return _export_interface(tensor, interface, on_device=False)
    try:
        return memoryview(tensor), False
    except TypeError:
        raise TypeError(
            f"it is a {type(tensor).__name__}, not a tensor; a tensor has the buffer protocol, "
            "DLPack or __cuda_array_interface__"
        ) from None


def _cupy_stream(cuda: Any, device: Any) -> Any:
    """An array's interface names the stream of the current device, which need not be its own."""
    try:
        return cuda.get_current_stream(device.id)
    except TypeError:  # Before CuPy 13.
        with device:
            return cuda.get_current_stream()


def current_stream(tensor: Any) -> int | None:
    """The CUDA stream on which the tensor's framework works now, or None if it does not say."""
    framework = framework_of(tensor)
    if framework == "torch":
        return stream_handle(sys.modules["torch"].cuda.current_stream(tensor.device))
    if framework == "paddle":
        # It refuses the tensor's own `place`, which is no CUDAPlace.
        paddle, index = sys.modules["paddle"], tensor.place.gpu_device_id()
        return stream_handle(paddle.device.current_stream(paddle.CUDAPlace(index)))
    if framework == "cupy":
        return stream_handle(_cupy_stream(sys.modules[framework].cuda, tensor.device))
    # With DLPack alone, its producer has been asked to make it ready on the default stream.
    interface = None if framework in _JAX else _cuda_interface(tensor)
    stream: int | None = interface.get("stream") if interface else _LEGACY_DEFAULT_STREAM
    return stream


def stream_handle(stream: Any) -> int:
    """The driver's handle of any framework's stream object, or of a handle."""
    stream = getattr(stream, paddle_private.INNER_STREAM, stream)
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    for name in ("cuda_stream", "ptr", "native_handle"):
        if hasattr(stream, name):
            return int(getattr(stream, name))
    if isinstance(stream, bool) or not isinstance(stream, int):
        raise TypeError(f"stream must be a CUDA stream or its handle, not {type(stream).__name__}")
    if not 0 <= stream < 2**64:
        raise ValueError(f"stream {stream} is not a CUDA stream's handle")
    return stream


def device_index(device: Any) -> int:
    """Read an index, or a device as torch, Paddle or CuPy prints it, for `Group.connect`."""
    text = str(operator.index(device)) if hasattr(device, "__index__") else str(device)
    if text in ("cpu", "Place(cpu)"):
        return _CPU
    if text in ("cuda", "gpu"):
        return _ANY_DEVICE
    match = re.fullmatch(r"(?:cuda:|gpu:|Place\(gpu:|<CUDA Device )?(\d{1,6})[)>]?", text)
    if not match:
        raise ValueError(f"device must be 'cpu', 'cuda', 'cuda:N' or an index, not {device!r}")
    return int(match[1])
