"""Which stream a call takes with each framework's CUDA tensors.

The frameworks here are imitations on the stand-in, which export memory and name their streams as
their sources do. tests/gpu has the real ones.
"""

import sys
from types import SimpleNamespace as Names

import numpy as np
import pytest
import standin
from standin.tensors import DLPackTensor, InterfaceTensor
from support.devices import (
    connected_world,  # noqa: F401
    full,
    on_standin,
    only_value,
)
from support.jobs import sync_ranks

from orthostrat._interop.tensors import stream_handle


def capsule_of(tensor):
    return DLPackTensor.__dlpack__(tensor, stream=-1)


def torch_2_9():
    """Its `__dlpack__` makes the default stream wait, as the stand-in's does."""

    class Tensor(DLPackTensor):
        __module__, layout = "torch", "strided"

        def detach(self):
            return self

        def is_floating_point(self):
            return False

    return Tensor, Names(
        strided="strided",
        cuda=Names(current_stream=standin.current_stream),
        utils=Names(dlpack=Names(to_dlpack=capsule_of)),
    )


def paddle_3_0():
    """A tensor's `place` is no CUDAPlace, and `current_stream` takes nothing else."""

    class CUDAPlace(int):
        pass

    class Tensor(DLPackTensor):
        __module__ = "paddle"
        place = property(lambda self: Names(gpu_device_id=lambda: self.device))

        def detach(self):
            return self

        def __dlpack__(self, stream=None):
            return capsule_of(self)

    def current_stream(place):
        if not isinstance(place, CUDAPlace):
            raise TypeError("device should be gpu, xpu, ")
        return Names(stream_base=Names(cuda_stream=standin.current_stream(place).handle))

    return Tensor, Names(
        CUDAPlace=CUDAPlace,
        device=Names(current_stream=current_stream),
        utils=Names(dlpack=Names(to_dlpack=capsule_of)),
    )


def cupy(interface_version):
    """Its interface names the stream of the current device, here 0, or in version 2 none."""

    class Device(int):
        id = property(int)

    class Array(InterfaceTensor, DLPackTensor):
        __module__ = "cupy"

        def __init__(self, storage, device, *rest):
            super().__init__(storage, Device(device), *rest)

        @property
        def __cuda_array_interface__(self):
            interface = super().__cuda_array_interface__ | {"version": interface_version}
            del interface["stream"]
            named = {"stream": standin.current_stream(0).handle or 1}
            return interface | (named if interface_version == 3 else {})

    def get_current_stream(device_id):
        return Names(ptr=standin.current_stream(device_id).handle)

    return Array, Names(cuda=Names(get_current_stream=get_current_stream))


def jax():
    """Its interface names no stream, and its capsules do not say that they are read-only."""

    class Array(InterfaceTensor, DLPackTensor):
        __module__ = "jaxlib._jax"

        def is_deleted(self):
            return False

        @property
        def __cuda_array_interface__(self):
            interface = super().__cuda_array_interface__ | {"version": 2}
            del interface["stream"], interface["strides"]
            return interface | {"data": (self.pointer, True)}

    return Array


def filled(kind, backend, value):
    plain = full(backend, value)
    return kind(plain._storage, plain.device, plain.dtype, plain.shape)


FRAMEWORKS = {
    "torch-2.9": torch_2_9,
    "paddle-3.0": paddle_3_0,
    "cupy-3": lambda: cupy(3),
    "cupy-2": lambda: cupy(2),
}


@on_standin(2)
@pytest.mark.parametrize("name", FRAMEWORKS)
def test_a_call_takes_the_current_stream_and_no_other(backend, world, name, monkeypatch):
    kind, module = FRAMEWORKS[name]()
    monkeypatch.setitem(sys.modules, kind.__module__, module)
    stream = standin.Stream(backend.device)
    with stream:
        tensor = filled(kind, backend, 0)
        world.all_reduce(tensor)
        stream.synchronize()
        sync_ranks()
        with stream.held():
            tensor.fill(3)
            world.all_reduce(tensor)
            assert standin.default_stream(backend.device).done()
        assert only_value(tensor) == 6
        with standin.capture(stream) as graph:
            world.all_reduce(tensor)
        graph.launch()
        assert only_value(tensor) == 12
        graph.destroy()


@on_standin(2)
def test_a_jax_array_is_awaited_as_an_input_and_refused_by_name_as_an_output(backend, world):
    own, ours = standin.Stream(backend.device), standin.Stream(backend.device)
    for stream in (standin.default_stream(backend.device), ours):
        with stream:
            out = full(backend, 0)
        with own:
            own.delay(0.01)
            array = filled(jax(), backend, 3)
        export = array.__dlpack__

        def on_its_own_stream(export=export, **options):
            with own:
                return export(**options)

        array.__dlpack__ = on_its_own_stream
        world.all_reduce(array, out=out, stream=ours if stream is ours else None)
        with stream:
            assert only_value(out) == 6
        with pytest.raises(ValueError, match=r"tensor is read-only.*JAX's arrays are immutable"):
            world.all_reduce(array)
    with pytest.raises(ValueError, match=r"but this call writes to it$"):
        world.all_reduce(standin.tensor(np.ones(2), backend.device, "interface", readonly=True))


@on_standin(1)
def test_a_jax_tracer_is_refused_by_name(world):
    tracer = type("Tracer", (), {"__module__": "jax._src.core", "__dlpack__": None})()
    with pytest.raises(TypeError, match=r"JAX's Tracer.*outside jax\.jit"):
        world.all_reduce(tracer, out=np.ones(1))


def test_the_stream_of_torch_accelerator_has_a_handle():
    assert stream_handle(Names(stream_id=3, native_handle=4096)) == 4096
