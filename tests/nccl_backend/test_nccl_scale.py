"""A simulated job of 16,384 ranks, whose barriers, objects and saves must keep off the store.

Ranks 0 to 2 are real processes that run the whole product, each on a host of its own. Ranks 3 to
16,383 are copies of rank 2: the store repeats its messages in their names, and a fake NCCL adds its
data for each of them. So the test shows what ranks ask of the store, and nothing about speed.
"""

import ctypes
import os
import re
import resource
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.devices import on_standin
from support.paths import ROOT
from support.processes import wait_until

import orthostrat
from orthostrat._job import store_transport

SIZE, COPIED = 16384, 2
COPIES = SIZE - COPIED
# The fields of ost_oob_header that name a message's sender.
SENDER_AT, POSITION_AT = 4, 48

FAKE_NCCL = """
void (*sum)(void *, unsigned long);
int ncclGetVersion(int *version) { return *version = 22809, 0; }
int ncclCommInitRankConfig(void **comm) { return *comm = &sum, 0; }
int ncclCommGetAsyncError(void *comm, int *state) { return *state = 0; }
int ncclAllReduce(void *input, void *output, unsigned long count) { return sum(output, count), 0; }
"""


class CopyingStore(store_transport.DirectoryTransport):
    """Counts the messages that a rank sends and receives, and its polls."""

    messages = polls = 0

    def find(self, rank):
        return super().find(min(rank, COPIED))

    def post(self, rank, address, message):
        CopyingStore.messages += 1
        if rank <= COPIED:
            super().post(rank, address, message)

    def collect(self):
        arrived = super().collect()
        if self._rank == 0:
            arrived = [copy for each in arrived for copy in self._copy(each)]
        CopyingStore.messages += len(arrived)
        CopyingStore.polls += 1
        return arrived

    @staticmethod
    def _copy(message):
        is_copied = struct.unpack_from("i", message, SENDER_AT) == (COPIED,)
        has_position = struct.unpack_from("Q", message, POSITION_AT) == (COPIED,)
        yield message
        copy = bytearray(message)
        for rank in range(COPIED + 1, SIZE) if is_copied else ():
            struct.pack_into("i", copy, SENDER_AT, rank)
            if has_position:
                struct.pack_into("Q", copy, POSITION_AT, rank)
            yield bytes(copy)

    @classmethod
    def count(cls):
        """The messages so far. The OOB thread sends all that is queued between two polls."""
        polls = cls.polls
        wait_until(lambda: cls.polls >= polls + 2)
        return cls.messages


class CopyingSum:
    """NCCL's all-reduce on a control link. An object is two gathers: of lengths, then of bytes."""

    def __init__(self, rank, folder):
        self.rank, self.folder, self.calls = rank, folder, 0
        self.lengths, self.unread = None, np.zeros(0, "uint64")

    def __call__(self, address, count):
        words = np.ctypeslib.as_array((ctypes.c_uint64 * count).from_address(address))
        *others, copied = self.exchange(words)
        if count == 1 and not self.unread.size:
            words[:] = sum(others) + COPIES * copied
            return
        if not self.unread.size:
            *heads, part = self.lengths or [8] * (COPIED + 1)
            head = sum(heads)
            joined = sum(others).tobytes()[:head] + copied.tobytes()[head : head + part] * COPIES
            self.unread = np.frombuffer(joined + bytes(-len(joined) % 8), "uint64")
            self.lengths = None if self.lengths else self.unread[: COPIED + 1].tolist()
        words[:], self.unread = self.unread[:count], self.unread[count:]

    def exchange(self, words):
        self.calls += 1
        paths = [self.folder / f"sum-{self.calls}-{rank}" for rank in range(COPIED + 1)]
        words.tofile(draft := paths[self.rank].with_suffix(".draft"))
        draft.rename(paths[self.rank])
        wait_until(lambda: all(path.exists() for path in paths))
        return [np.fromfile(path, "uint64") for path in paths]


def build_fake_nccl(library):
    api = (ROOT / "csrc/backends/nccl/nccl_api.h").read_text()
    others = set(re.findall(r"X\([^,]+, (nccl\w+),", api)) - set(re.findall(r"nccl\w+", FAKE_NCCL))
    source = FAKE_NCCL + "".join(f"long {name}(void) {{ return 0; }}\n" for name in others)
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(command, input=source, text=True, check=True, timeout=60)
    return ctypes.CDLL(library)


@pytest.mark.slow
@on_standin(COPIED + 1, timeout=400)
def test_barriers_objects_and_saves_send_nothing_through_the_store(backend, monkeypatch, tmp_path):
    rank = int(os.environ["RANK"])
    # One object through the store would take rank 0 some tens of gigabytes.
    resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
    fake, summing = build_fake_nccl(tmp_path / f"nccl{rank}.so"), CopyingSum(rank, tmp_path)
    callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t)(summing)
    ctypes.c_void_p.in_dll(fake, "sum").value = ctypes.cast(callback, ctypes.c_void_p).value
    monkeypatch.setenv("ORTHOSTRAT_NCCL_LIBRARY", str(tmp_path / f"nccl{rank}.so"))
    monkeypatch.setenv("ORTHOSTRAT_HOST_ID", f"host{rank}")
    monkeypatch.setenv("WORLD_SIZE", str(SIZE))
    monkeypatch.setattr(store_transport, "DirectoryTransport", CopyingStore)
    orthostrat.init(store=str(tmp_path / "store"), timeout=120)
    world, layout = orthostrat.get_group(), orthostrat.Layout({"dp": SIZE})
    weights = np.arange(6.0)

    def work():
        world.barrier()
        assert world.all_gather_object(str(rank)) == ["0", "1"] + ["2"] * COPIES
        orthostrat.save_sharded(tmp_path / "saved", {"w": (weights, (None,))}, layout, replace=True)

    world.connect(backend.device)
    work()  # This connects the control link and the checkpoint's channels.
    before, sums = CopyingStore.count(), summing.calls
    weights += 1
    work()
    assert CopyingStore.count() == before
    assert summing.calls > sums
    world.barrier()  # So that no rank's next message is counted above.

    loaded = np.zeros(6)
    orthostrat.load_sharded(
        tmp_path / "saved", {"w": (loaded, (None,))}, orthostrat.Layout({"dp": 1})
    )
    assert loaded.tolist() == [1, 2, 3, 4, 5, 6]

    # The same barrier from another thread takes a message from each rank, and one to each.
    sums = summing.calls
    with ThreadPoolExecutor(1) as pool:
        pool.submit(world.barrier).result()
    assert CopyingStore.count() - before >= (2 if rank else 2 * (SIZE - 1))
    assert summing.calls == sums
