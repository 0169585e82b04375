"""What is particular to the real tensors of torch, CuPy and JAX."""

import ml_dtypes
import numpy as np
import pytest
from support.backends import on_backends
from support.devices import full, on_gpus, only_value
from support.gpu_tools import CuPy, Torch

import orthostrat

TYPES = ("bool", "uint8", "int32", "float16", "bfloat16", "float32", "complex64", "float8_e5m2")


@pytest.fixture
def jax(monkeypatch):
    # JAX would take three quarters of a GPU that other ranks and tests share.
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    return pytest.importorskip("jax", reason="JAX is not installed")


@pytest.fixture
def cupy(backend):
    module = pytest.importorskip("cupy", reason="CuPy is not installed")
    module.cuda.Device(backend.device).use()
    backend.flavour = "cupy"
    return module


def on_our_device(jax, backend, array):
    device = jax.devices("gpu")[backend.device] if backend.on_device else jax.devices("cpu")[0]
    return jax.device_put(array, device)


@on_backends(2, only=["shm", "nccl"], slow=["shm-2"])
def test_jax_arrays_are_inputs_and_never_outputs(jax, backend, world):
    for name in TYPES:
        parts = np.array([[0, 1, 1], [1, 0, 1]]).astype(getattr(ml_dtypes, name, name))
        out = backend.tensor(np.zeros_like(parts))
        world.all_gather(out, on_our_device(jax, backend, parts[world.rank]))
        assert backend.numpy(out).tobytes() == parts.tobytes(), name

    # JAX is still computing this when the call is made.
    ones = on_our_device(jax, backend, np.ones(1 << 20, "int32"))
    count = jax.jit(lambda x: jax.lax.fori_loop(0, 200, lambda _, y: y % 1000 + 1, x))
    out = full(backend, 0, 1 << 20)
    world.all_reduce(count(ones), out=out)
    assert only_value(out) == 402

    with pytest.raises(ValueError, match="JAX's arrays are immutable"):
        world.all_reduce(ones)
    with pytest.raises(TypeError, match=r"outside jax\.jit"):
        jax.jit(lambda x: world.all_reduce(x, out=out))(ones)
    assert int(ones.max()) == 1
    ones.delete()
    with pytest.raises(ValueError, match="deleted"):
        world.all_reduce(ones, out=out)


@on_gpus(2)
def test_cupy_arrays_of_each_type_and_memory(cupy, backend, world):
    for name in ("uint8", "int64", "float16", "float64", "complex64"):
        whole = cupy.full(6, world.rank + 1, name)
        world.all_reduce(whole[2:4])
        world.all_reduce(whole[:0])
        own = [world.rank + 1] * 2
        assert whole.get().tolist() == [*own, 3, 3, *own], name
    managed = cupy.ndarray(4, "int32", cupy.cuda.malloc_managed(16))
    managed[...] = 3
    world.all_reduce(managed)
    assert only_value(managed) == 6
    with pytest.raises(ValueError, match="not C-contiguous"):
        world.all_reduce(managed[::2])


@on_gpus(2)
def test_cupy_on_the_per_thread_stream_and_beside_torch(cupy, backend, world):
    with cupy.cuda.Stream.ptds:
        tensor = full(backend, 0)
        CuPy().stall()
        tensor += 3
        world.all_reduce(tensor)
        assert only_value(tensor) == 6
    out = backend.torch.zeros(4, dtype=backend.torch.int32, device="cuda")
    world.all_reduce(tensor, out=out)
    assert only_value(out) == 12
    with cupy.cuda.Stream(), pytest.raises(ValueError, match="different CUDA streams"):
        world.all_reduce(tensor, out=out)


@on_gpus(2)
def test_torch_without_the_exchange_table_leaves_the_default_stream_alone(backend):
    """The path of torch 2.7 to 2.9, whichever torch this is."""
    torch, tools, world = backend.torch, Torch(), orthostrat.get_group()

    class Old(torch.Tensor):
        __dlpack_c_exchange_api__ = None

    tensor = full(backend, 1).as_subclass(Old)
    small = torch.full((4,), world.rank, dtype=torch.uint8, device="cuda")
    world.all_reduce(tensor)
    world.broadcast(small.view(torch.float8_e5m2).as_subclass(Old), 1)
    assert (only_value(tensor), only_value(small)) == (2, 1)
    replay = tools.capture(lambda: world.all_reduce(tensor))
    replay()
    assert only_value(tensor) == 4
