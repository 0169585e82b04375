"""Registered buffers. The stand-in refuses a collective in which only some members pass one."""

import ctypes
import os

import numpy as np
import pytest
import standin
from support.devices import INTERNAL_ERROR, full, on_standin, only_value
from support.parameters import read
from support.processes import wait_until

from orthostrat import (
    BackendError,
    GradientSync,
    MismatchError,
    ParallelContext,
    ShardedParameters,
    _core,
    get_group,
)


@pytest.fixture
def registering(monkeypatch):
    monkeypatch.setenv("ORTHOSTRAT_REGISTER_BUFFERS", "1")


def count(name):
    return standin.counters()[name]


def make_sync(backend):
    grads = [backend.tensor(np.ones(size, dtype)) for size in (3, 5) for dtype in ("f4", "f8")]
    context = ParallelContext(enable_all_reduce_fusion=True)
    return grads, GradientSync(grads, get_group(), context, op="sum")


@on_standin(2, versions=("2.19.3", None))
def test_buckets_are_registered_once_and_freed_after_the_communicator(backend, registering):
    grads, sync = make_sync(backend)
    params = [backend.tensor(np.ones(6))]
    sharded = ShardedParameters(params, [backend.tensor(np.ones(6))], get_group(), op="sum")
    for step in (1, 2):
        sync.finish()
        sharded.reduce()
        assert [only_value(grad) for grad in grads] == [2**step] * 4
        assert read(backend, sharded.grad_shard).tolist() == [2] * 3
        sharded.gather()
        assert only_value(params[0]) == 1
    assert count("ncclMemAlloc") == count("ncclCommRegister") == count("registrations") == 3
    sync.close()
    del sharded  # Its communicator is still open, and still has the buffer.
    wait_until(lambda: count("ncclMemFree") == 2)
    assert count("registrations") == 1


@on_standin(2)
def test_nothing_is_registered_by_default(backend):
    make_sync(backend)[1].finish()
    assert count("ncclMemAlloc") == count("ncclCommRegister") == 0


@on_standin(2)
def test_all_members_register_or_none(backend, registering, monkeypatch):
    is_odd = os.environ["RANK"] == "1"
    with monkeypatch.context() as patch:
        patch.setenv("NCCL_LOCAL_REGISTER", str(int(not is_odd)))
        grads, sync = make_sync(backend)
        sync.finish()
        assert (only_value(grads[0]), count("registrations")) == (2, 0)

    if is_odd:
        standin.plant_error("ncclCommRegister", INTERNAL_ERROR)
    grads, sync = make_sync(backend)
    with pytest.raises(BackendError, match=r"on rank 1: .* failed to register a buffer"):
        sync.finish()
    assert count("registrations") == 0
    sync.finish()
    assert (only_value(grads[0]), count("registrations")) == (2, 2)

    monkeypatch.setenv("ORTHOSTRAT_REGISTER_BUFFERS", str(int(is_odd)))
    with pytest.raises(MismatchError, match="settings"):
        make_sync(backend)[1].finish()


@on_standin(2, versions=("2.14.3",))
def test_an_old_nccl_is_named(backend, registering):
    with pytest.raises(BackendError, match=r"need NCCL 2\.19, but 2\.14\.3 is loaded"):
        make_sync(backend)
    with pytest.raises(BackendError, match=r"need NCCL 2\.19"):
        _core._register_buffers(get_group(), backend.device, ())


@on_standin(2)
def test_deregistering_waits_for_pending_collectives(backend):
    world, tensor = get_group(), full(backend, 1)
    assert _core._register_buffers(world, backend.device, ((tensor.pointer, tensor.nbytes),))
    world.all_reduce(tensor)
    standin.current_stream(backend.device).delay(0.1)
    world.all_reduce(tensor)
    _core._deregister_buffer(world, tensor.pointer)
    assert (only_value(tensor), count("registrations")) == (4, 0)


@on_standin(1)
def test_torchs_allocator_finds_nccls(backend):
    _core._check_registration()
    ours = ctypes.CDLL(_core.__file__)
    ours.orthostrat_nccl_allocate.restype = ctypes.c_void_p
    size = ctypes.c_size_t(1 << 20)
    address = ours.orthostrat_nccl_allocate(size, backend.device, None)
    assert (bool(address), count("ncclMemAlloc")) == (True, 1)
    ours.orthostrat_nccl_free(ctypes.c_void_p(address), size, backend.device, None)
    assert count("ncclMemFree") == 1
    standin.plant_error("ncclMemAlloc", INTERNAL_ERROR)
    assert ours.orthostrat_nccl_allocate(size, backend.device, None) is None
