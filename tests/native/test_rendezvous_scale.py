"""What a rank asks of the store, in simulated jobs that run the real rendezvous."""

import ctypes
import os
import subprocess
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_int64, c_size_t, c_uint64, c_void_p
from pathlib import Path

import pytest

from orthostrat._job.store_transport import KeyValueTransport

NATIVE = Path(__file__).parent
CSRC = NATIVE.parents[1] / "csrc"
STEP_NANOSECONDS, MOST_STEPS = 10**6, 30


class CountingStore:
    """One rank's connection."""

    def __init__(self, values):
        self.values, self.operations = values, 0

    def add(self, key, amount):
        total = int(self.values.get(key, 0)) + amount
        self.set(key, total)
        return total

    def set(self, key, value):
        self.operations += 1
        self.values[key] = value

    def get(self, key):
        self.operations += 1
        return self.values[key]

    def delete_key(self, key):
        self.operations += 1
        del self.values[key]


FIND = CFUNCTYPE(c_int, c_void_p, c_int, POINTER(c_uint64), c_void_p)
POST = CFUNCTYPE(c_int, c_void_p, c_int, c_uint64, c_void_p, c_size_t, c_void_p)
COLLECT = CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p)


class Transport(ctypes.Structure):
    _fields_ = (("find", FIND), ("post", POST), ("collect", COLLECT))


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    library = tmp_path_factory.mktemp("many_ranks") / "many_ranks.so"
    unused = ("peers", "layout", "reduce", "validate")
    folders = ("base", "layout", "op", "record", "bootstrap", "diagnose", "comm")
    sources = [path for folder in folders for path in CSRC.glob(f"{folder}/*.c")]
    sources = [path for path in sources if not path.name.startswith(unused)]
    sources += [*CSRC.glob("backends/store/*.c"), NATIVE / "many_ranks.c"]
    flags = ["-shared", "-fPIC", "-Wl,-z,lazy", "-D_GNU_SOURCE", f"-I{CSRC}", "-o", library]
    subprocess.run(["cc", *flags, *sources], check=True, timeout=120)
    # Lazily, since what only failures and shared memory need is missing.
    dlopen = ctypes.CDLL(None).dlopen
    dlopen.restype = c_void_p
    loaded = ctypes.CDLL(library, handle=dlopen(bytes(library), os.RTLD_LAZY))
    loaded.start_rank.restype = loaded.post_barrier.restype = c_void_p
    loaded.start_rank.argtypes = [c_int, c_int, c_uint64]
    loaded.post_barrier.argtypes = [c_void_p, c_int, c_int, c_int]
    loaded.step_rank.argtypes = [c_void_p, c_void_p, c_int, c_void_p, c_int64]
    loaded.receive.argtypes = [c_void_p, c_char_p, c_size_t]
    return loaded


def count_operations(ranks, size):
    """Each rank's, up to the end of a barrier on each of its groups of 8, 4 and 16."""
    values, members = {}, []
    stores = [CountingStore(values) for _ in range(size)]
    for rank, store in enumerate(stores):
        box = KeyValueTransport(store, "job", rank, size, 0)
        box.claim()
        job = ranks.start_rank(rank, size, box.address)
        rows = [(1, 8), (8, 4), (size // 16, 16)]
        calls = [ranks.post_barrier(job, rank - rank // s % n * s, s, n) for s, n in rows]
        assert all(calls)
        members.append((box, job, (c_void_p * 3)(*calls)))

    def find(_, rank, address, __):
        address[0] = box.find(rank)
        return 0

    def post(_, rank, address, message, length, __):
        box.post(rank, address, ctypes.string_at(message, length))
        return 0

    def collect(*_):
        return any(ranks.receive(job, message, len(message)) for message in box.collect())

    transport = ctypes.byref(Transport(FIND(find), POST(post), COLLECT(collect)))
    for step in range(MOST_STEPS):
        pending = set()
        for box, job, calls in members:  # noqa: B007  The transport uses `box`.
            pending.add(ranks.step_rank(job, calls, 3, transport, step * STEP_NANOSECONDS))
        assert -1 not in pending
        if pending == {0}:
            return [store.operations for store in stores]
    pytest.fail("the barriers never finished")


@pytest.mark.slow
def test_a_ranks_traffic_does_not_grow_with_the_job(ranks):
    small, large = (count_operations(ranks, size) for size in (1024, 16384))
    assert 0 < max(large) <= max(small)
    assert sum(large) <= 16 * sum(small)
