"""Helpers for tests of the NCCL backend, on the stand-in libraries and on real GPUs."""

import itertools
import os

import numpy as np
import pytest
import standin

import orthostrat
from orthostrat import nccl
from support.backends import on_backends
from support.processes import wait_until

OLDEST_AND_NEWEST = ("2.14.3", None)
LIVE = ("communicators", "streams", "events", "allocations")
SYSTEM_ERROR, INTERNAL_ERROR = 2, 3

needs_standin = pytest.mark.skipif(bool(standin.skip_reason()), reason=standin.skip_reason() or "")


def on_standin(*sizes, **options):
    return on_backends(*sizes, only=["standin"], **{"timeout": 120} | options)


def on_gpus(*sizes, **options):
    return on_backends(*sizes, only=["nccl"], **{"timeout": 60} | options)


def on_standin_and_gpus(*sizes, **options):
    return on_backends(*sizes, only=["standin", "nccl"], **{"timeout": 120} | options)


def each_flavour(backend, flavours=None):
    for flavour in flavours or backend.flavours:
        backend.flavour = flavour
        yield flavour


def full(backend, value, count=4):
    return backend.tensor(np.full(count, value, "int32"))


def only_value(tensor):
    if isinstance(tensor, np.ndarray):
        array = tensor
    elif isinstance(tensor, standin.Tensor):
        array = tensor.numpy()
    else:
        array = tensor.cpu().numpy() if hasattr(tensor, "cpu") else tensor.get()
    assert (array == array.flat[0]).all(), array
    return array.flat[0]


def live():
    counters = standin.counters()
    return {name: counters[name] for name in LIVE if counters[name]}


def sum_of_ones(backend, group):
    """Also connects the group, and gets NCCL's first handshake over with."""
    tensor = full(backend, 1)
    group.all_reduce(tensor, sync_op=False).synchronize()
    return only_value(tensor)


@pytest.fixture
def join(backend, tmp_path, monkeypatch):
    """Joins all ranks with a new id, which travels in a file. They are numbered backwards."""
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    size = int(os.environ["WORLD_SIZE"])
    rank = size - 1 - int(os.environ["RANK"])
    paths = (tmp_path / f"id{number}" for number in itertools.count())

    def join(**options):
        path = next(paths)
        if rank == 0:
            (tmp_path / "draft").write_text(nccl.serialize_unique_id(nccl.get_unique_id()) + "\n")
            (tmp_path / "draft").rename(path)
        wait_until(path.exists)
        options = {"device": backend.device} | options
        return nccl.join(nccl.parse_unique_id(path.read_text()), rank, size, **options)

    return join


@pytest.fixture(name="world")
def connected_world(backend):
    """Replaces `world` in a file that imports it."""
    group = orthostrat.get_group()
    assert sum_of_ones(backend, group) == group.nranks
    return group


@pytest.fixture(params=["1", "0"], ids=["blocking", "non_blocking"])
def either_blocking_mode(request, monkeypatch):
    monkeypatch.setenv("NCCL_COMM_BLOCKING", request.param)
