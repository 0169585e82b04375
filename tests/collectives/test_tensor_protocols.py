"""Tensors by every protocol that needs no framework, and what is left behind afterwards."""

import array
import contextlib
import ctypes
import gc
import mmap
import os
import subprocess
import sys
import sysconfig
import tracemalloc
import weakref
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from support.frameworks import needs_torch
from support.paths import CSRC
from support.processes import wait_until

import orthostrat

pytestmark = pytest.mark.ranks(2)


class Versioned:
    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


class Legacy(Versioned):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


class Copying(Versioned):
    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options, copy=True)


class Interface:
    def __init__(self, array, **changes):
        self.array = array
        self.__array_interface__ = array.__array_interface__ | changes


WRAPPERS = (np.asarray, memoryview, Versioned, Legacy, Interface, np.ctypeslib.as_ctypes)
needs_dlpack_1 = pytest.mark.skipif(
    np.lib.NumpyVersion(np.__version__) < "2.1.0", reason="NumPy speaks DLPack 1 from 2.1"
)


def frozen(values):
    result = np.array(values)
    result.flags.writeable = False
    return result


def test_protocols_agree_on_every_type(world):
    for dtype in "?bBhHiIlLqQefdFD":
        for wrap in WRAPPERS if dtype not in "eFD" else WRAPPERS[:-1]:
            sent = (np.arange(6) % 5).reshape(2, 3).astype(dtype)
            tensor = sent.copy() if world.rank == 0 else np.zeros_like(sent)
            world.broadcast(wrap(tensor) if world.rank else tensor, 0)
            np.testing.assert_array_equal(tensor, sent)
            assert world.backend_for(wrap(tensor)) == "shm"


def test_standard_library_buffers(world):
    own = world.rank + 1
    with mmap.mmap(-1, 2) as mapped:
        mapped[:] = bytes([own, 10 * own])
        for tensor in (
            bytearray([own, 10 * own]),
            array.array("d", [own, 10 * own]),
            array.array("q", [own, 10 * own]),
            (ctypes.c_float * 2)(own, 10 * own),
            memoryview(bytearray(np.array([own, 10 * own], "i"))).cast("i"),
            mapped,
        ):
            world.all_reduce(tensor)
            assert list(tensor[:]) == [3, 30]
    scalar, out = ctypes.c_int(own), bytearray(4)
    world.all_reduce(scalar)
    world.all_gather(out, [b"ab", b"cd"][world.rank])
    assert (scalar.value, out) == (3, b"abcd")


def test_any_numpy_type_can_be_sent_but_not_reduced(world):
    record = [("a", "i1"), ("b", "f8", (2,))]
    odd = [
        "S5",
        "U3",
        "V7",
        "M8[s]",
        "m8[ns]",
        ">f4",
        "g",
        "G",
        "i2",
        record,
        np.dtype(record, True),
    ]
    for dtype in map(np.dtype, [*odd, ml_dtypes.float8_e5m2, ml_dtypes.int4]):
        raw = np.random.default_rng(0).integers(0, 256, 6 * dtype.itemsize, "uint8")
        out = np.zeros(6, dtype)
        world.all_gather(out, raw.view(dtype).reshape(2, 3)[world.rank])
        assert out.view("uint8").tolist() == raw.tolist()
        with pytest.raises(ValueError, match="cannot be reduced with sum"):
            world.all_reduce(out)


def test_types_of_one_size_are_told_apart(world):
    pairs = [("f2", ml_dtypes.bfloat16), ("<f4", ">f4"), ("M8[s]", "M8[ns]"), ("S4", "U1")]
    for pair in [*pairs, ("?", "u1"), (ml_dtypes.float8_e5m2, ml_dtypes.float8_e4m3fn)]:
        with pytest.raises(orthostrat.MismatchError, match="element type"):
            orthostrat.new_group([0, 1]).broadcast(np.zeros(2, pair[world.rank]), 0)


def test_a_ctypes_union_is_not_a_number(world):
    class Either(ctypes.Union):
        _fields_ = (("real", ctypes.c_float), ("whole", ctypes.c_int))

    tensor = (Either * 2)((world.rank + 0.5,), (2.5,))
    with pytest.raises(ValueError, match="cannot be reduced"):
        world.all_reduce(tensor)
    world.broadcast(tensor, 1)
    assert [item.real for item in tensor] == [1.5, 2.5]


def test_scalars_are_inputs_only(world):
    for kind in (np.float32, np.int64, ml_dtypes.bfloat16):
        with pytest.raises(ValueError, match="read-only"):
            world.all_reduce(kind(1))
        out = np.zeros(1, kind)
        world.all_reduce(kind(3 + world.rank), out=out, sync_op=False).wait()
        assert out.tolist() == [7]


def test_memory_that_only_its_interface_owns_is_kept(world):
    owners = []

    class Exporter:
        @property
        def __array_interface__(self):
            made = np.arange(3.0)
            owners.append(weakref.ref(made))
            return made.__array_interface__ | {"owner": made}

    task, out = world.send(Exporter(), world.rank, sync_op=False), np.zeros(3)
    assert owners[-1]() is not None
    world.recv(out, world.rank)
    task.wait()
    assert (out.tolist(), owners[-1]()) == ([0, 1, 2], None)


@needs_dlpack_1
def test_read_only_tensors_serve_as_inputs_only(world):
    tensors = [wrap(frozen([1.0])) for wrap in (np.asarray, memoryview, Versioned, Interface)]
    for tensor in [*tensors, Copying(np.ones(1))]:
        with pytest.raises(ValueError, match="tensor is read-only"):
            world.all_reduce(tensor)
        out = np.zeros(1)
        world.all_reduce(tensor, out=out)
        world.broadcast(out if world.rank else tensor, 0)
        assert out[0] == 2 - world.rank
    with pytest.raises(ValueError, match=r"tensor cannot be used: .*readonly"):
        world.all_reduce(Legacy(frozen([1.0])))


def test_strides_are_checked_under_every_protocol(world):
    for wrap in WRAPPERS[:-1]:
        grid = np.ones((4, 6))
        for view in (grid.T, grid[:, :3], grid[::2], grid[::-1], grid[0, ::2]):
            with pytest.raises(ValueError, match="not C-contiguous"):
                world.all_reduce(wrap(view))
        # The stride of a dimension of length 1, or of an empty tensor, means nothing.
        for view in (grid[1::4], grid[2:3].T, grid[:0, ::2], grid[3, 2:]):
            world.all_reduce(wrap(view))
        assert grid.tolist() == [[1] * 6, [2] * 6, [2] * 6, [1, 1, 2, 2, 2, 2]]


def test_what_cannot_be_sent_as_bytes_is_refused(world):
    ones = np.ones(2)
    for tensor, reason in [
        (np.array([None]), "Python objects"),
        (np.zeros(1, [("a", "O")]), "Python objects"),
        ((ctypes.py_object * 1)(), "cannot be sent as bytes"),
        (Interface(ones, typestr="|O8"), "cannot be sent as bytes"),
        (Interface(ones, mask=ones), "mask"),
        (Interface(ones, data=None), "no address"),
        (Interface(ones, data=(0, False)), "no memory behind it"),
        (Interface(ones, shape=(-1,)), r"impossible shape \(-1,\)"),
        (Interface(ones, shape=(2**40, 2**40)), "impossible shape"),
        (Interface(ones, shape=(1,) * 65), "65 dimensions; the limit is 64"),
    ]:
        with pytest.raises(ValueError, match=reason):
            world.broadcast(tensor, 0)
    world.barrier()


def exercise(world, wrap, tensor, out, parts):
    given, group = wrap(tensor), orthostrat.new_group([0, 1], channel="leaks")
    group.all_reduce(given, orthostrat.ReduceOp.MAX)
    world.all_gather(wrap(out), given, counts=[2, 2], sync_op=False).wait()
    world.all_to_all([*map(wrap, parts)], [given, given], sync_op=False)
    with orthostrat.batch():
        world.send(given)
        world.recv(wrap(out[:2]), sync_op=False)
    world.broadcast_object(world.all_gather_object(tensor), 1)
    for refused in (
        lambda: world.all_gather(given, given),
        lambda: world.all_to_all([given, "text"], [given, given]),
        lambda: world.all_gather(wrap(out), given, counts=[2, None]),
        lambda: world.all_reduce(given, "median"),
        lambda: world.all_reduce(given, stream=0),
        lambda: orthostrat.new_group([0, 1], timeout=-1),
    ):
        with contextlib.suppress(ValueError, TypeError):
            refused()
    with contextlib.suppress(KeyError), orthostrat.batch():
        world.send(given)
        raise KeyError


def test_calls_leak_no_references_or_memory(world):
    tensor, out, parts = np.ones(2), np.ones(4), [np.ones(2), np.ones(2)]

    def run(times):
        for wrap in WRAPPERS * times:
            exercise(world, wrap, tensor, out, parts)
        world.barrier()
        gc.collect()
        # The interpreter caches the names of attributes that C code has looked up.
        (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
        watched = (tensor, out, *parts, world, tensor.dtype, orthostrat.Task, orthostrat.Group)
        return [*map(sys.getrefcount, watched)], tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    references, memory = run(5)
    later_references, later_memory = run(50)
    assert later_references == references
    assert later_memory - memory < 16 * 50 * len(WRAPPERS)


def test_groups_and_jobs_give_back_descriptors_threads_and_mappings():
    def held():
        gc.collect()
        with open("/proc/self/maps") as maps:
            segments = maps.read().count("memfd:orthostrat")
        return len(os.listdir("/proc/self/fd")), segments

    before, threads = held(), len(os.listdir("/proc/self/task"))
    for _ in range(3):
        for _ in range(3):
            with orthostrat.new_group([0, 1]) as group, orthostrat.batch():
                group.send(b"x")
                group.recv(bytearray(1))
            with contextlib.suppress(orthostrat.MismatchError):
                orthostrat.new_group([0, 1], channel="fails").broadcast(bytearray(1), group.rank)
        del group
        orthostrat.get_group().barrier()
        orthostrat.shutdown()
    assert held() == before
    wait_until(lambda: len(os.listdir("/proc/self/task")) == threads)


def test_our_declaration_of_an_array_agrees_with_numpys_header():
    source = Path(__file__).with_name("ndarray_declarations.c")
    folders = (CSRC, sysconfig.get_path("include"), np.get_include())
    command = ["cc", "-fsyntax-only", *(f"-I{each}" for each in folders)]
    subprocess.run([*command, source], check=True, timeout=60)


@pytest.mark.ranks(1)
def test_an_array_is_what_numpy_holds_whatever_a_class_claims():
    class Liar(np.ndarray):
        dtype = np.dtype("float64")

    world, out = orthostrat.get_group(), np.zeros(3, "int8")
    world.all_gather(out, np.arange(3, dtype="int8").view(Liar))
    assert out.tolist() == [0, 1, 2]
    world.all_gather(out.view("uint8"), type("numpy.ndarray", (bytearray,), {})(b"abc"))
    assert out.tobytes() == b"abc"
    with pytest.raises(ValueError, match="read-only"):
        world.all_reduce(np.broadcast_arrays(np.ones(3), np.ones((1, 3)))[0])


@needs_torch
@pytest.mark.slow
def test_a_dtensor_is_refused_with_the_remedy(tmp_path):
    import torch
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    world, dist = orthostrat.get_group(), torch.distributed
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    tensor = DTensor.from_local(torch.ones(4), init_device_mesh("cpu", (1,)), [Shard(0)])
    remedy = r"it is a DTensor, .* pass its to_local\(\)"
    with pytest.raises(ValueError, match=remedy):
        world.all_reduce(tensor)
    with pytest.raises(ValueError, match=remedy):
        orthostrat.save_sharded(
            tmp_path / "saved", {"w": (tensor, (None,))}, orthostrat.Layout({"dp": 2})
        )
    world.all_reduce(tensor.to_local())
    assert tensor.to_local().tolist() == [2, 2, 2, 2]
    dist.destroy_process_group()
