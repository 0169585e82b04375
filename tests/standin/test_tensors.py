"""Device tensors: their views, their allocator and their three exports."""

import ctypes
import weakref
from ctypes import PYFUNCTYPE, byref, c_int, c_int64, c_uint8, c_uint64, c_void_p, py_object

import ml_dtypes
import numpy as np
import pytest

import standin
from standin.harness import Call, ranks, reported, stuck


class DLTensor(ctypes.Structure):
    _fields_ = [
        ("data", c_void_p),
        ("device", c_int * 2),
        ("ndim", c_int),
        ("dtype", c_uint8 * 4),
        ("shape", ctypes.POINTER(c_int64)),
        ("strides", ctypes.POINTER(c_int64)),
        ("byte_offset", c_uint64),
    ]

    def summary(self):
        extents = self.shape[: self.ndim], self.strides[: self.ndim]
        return self.data + self.byte_offset, self.device[:], self.dtype[:3], *extents


def opened(capsule, name):
    get = PYFUNCTYPE(c_void_p, py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    return get(capsule, name)


@ranks(1)
def test_round_trips_and_views(me):
    for dtype in ["bool", "int16", "complex64", ml_dtypes.bfloat16, ml_dtypes.float8_e5m2]:
        for flavour in standin.FLAVOURS:
            array = np.arange(12).astype(dtype).reshape(6, 2)
            data = standin.tensor(array, 3, flavour)
            for index in [slice(None), slice(1, 3), slice(1, None, 2), slice(2, 2), -1]:
                assert data[index].numpy().tobytes() == array[index].tobytes()
            data.reshape(-1)[2:4].fill(0)
            array[1] = 0
            assert data.numpy().dtype == array.dtype
            assert data.numpy().tolist() == array.tolist()


@ranks(1, cases=[(4,), (1 << 20,)])
def test_an_early_release_is_caught(me, size):
    side, main = standin.Stream(), standin.default_stream()
    for joined in [True, False]:
        source, target = me.tensor(np.ones(size)), standin.empty(size, "int32")
        side.wait_stream(main)
        with side:
            target.copy_from(source)
        if joined:
            main.wait_stream(side)
        del source
        assert reported("released tensor") != joined
        standin.synchronize()


@ranks(1)
def test_a_released_block_goes_only_to_its_own_stream(me):
    pointer = me.tensor([1, 2, 3]).pointer
    with standin.Stream():
        assert standin.empty(3, "int32").pointer != pointer
    again = standin.empty(3, "uint32")
    assert again.pointer == pointer
    assert again.numpy().tolist() == [0xA5A5A5A5] * 3


@ranks(1)
def test_the_exchange_table(me):
    view = standin.empty((4, 3), ml_dtypes.bfloat16, 2)[1:]
    table = (c_void_p * 7).from_address(
        opened(type(view).__dlpack_c_exchange_api__, b"dlpack_exchange_api")
    )
    described = DLTensor()
    assert PYFUNCTYPE(c_int, py_object, c_void_p)(table[5])(view, byref(described)) == 0
    assert described.summary() == (view.pointer, [2, 2], [4, 16, 1], [3, 3], [3, 1])

    def work_stream(device):
        stream = c_void_p()
        assert PYFUNCTYPE(c_int, c_int, c_int, c_void_p)(table[6])(2, device, byref(stream)) == 0
        return stream.value

    with standin.Stream(2) as stream:
        assert (work_stream(2), work_stream(0)) == (stream.handle, None)
        assert Call(2, work_stream, 2).result() is None
    assert work_stream(2) is None


@ranks(1)
def test_capsules_own_the_tensor_and_order_the_consumer(me):
    data, consumer = standin.empty(5, "float32", flavour="dlpack"), standin.Stream()
    assert not hasattr(data, "__dlpack_c_exchange_api__")
    with pytest.raises(ValueError, match="ambiguous"):
        data.__dlpack__(stream=0)
    with standin.default_stream().held():
        legacy = data.__dlpack__(stream=-1)
        assert consumer.done()
        versioned = data.__dlpack__(stream=consumer.handle, max_version=(1, 0))
        assert stuck(consumer)
    for address in [opened(legacy, b"dltensor"), opened(versioned, b"dltensor_versioned") + 32]:
        assert DLTensor.from_address(address).summary() == (
            data.pointer,
            [2, 0],
            [2, 32, 1],
            [5],
            [1],
        )
    alive = weakref.ref(data)
    del data, legacy
    assert alive()
    del versioned
    assert not alive()


@ranks(1)
def test_the_array_interface_names_the_current_stream(me):
    data = standin.empty(6, "int64", flavour="interface")
    assert not hasattr(data, "__dlpack__")
    assert data.__cuda_array_interface__["stream"] == 1
    with standin.Stream() as stream:
        described = data[::2].__cuda_array_interface__
    keys = ["version", "shape", "strides", "typestr", "data", "stream"]
    assert [described[key] for key in keys] == [
        3,
        (3,),
        (16,),
        "<i8",
        (data.pointer, False),
        stream.handle,
    ]
