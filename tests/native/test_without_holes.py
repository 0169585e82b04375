"""Shared tensors where the kernel cannot punch holes in a file.

A seccomp filter on each rank simulates such a kernel. The last test repeats the others in gVisor.
"""

import contextlib
import ctypes
import errno
import os
import platform
import re
import shutil
import signal
import struct
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from support.processes import DEADLINE, clean_environ, started, state, wait_until
from support.stopping import signalled_at_touch

import orthostrat

FALLOCATE = {"x86_64": 285, "aarch64": 47}.get(platform.machine())
PUNCH_HOLE_KEEP_SIZE, MIB = 3, 1 << 20

pytestmark = pytest.mark.skipif(not FALLOCATE, reason="it knows only x86-64's and Arm's calls")


def punches_holes():
    libc = ctypes.CDLL(None)  # Conda's Python has no os.memfd_create.
    with open(libc.memfd_create(b"probe", 0), "wb") as file:
        range_ = ctypes.c_long(0), ctypes.c_long(4096)
        return libc.fallocate(file.fileno(), PUNCH_HOLE_KEEP_SIZE, *range_) == 0


def forbid_holes():
    """For this thread and those that it starts, fallocate fails with any mode but 0."""
    load, jump_if_equal, give = 0x20, 0x15, 0x06
    number_at, second_argument_at, allow, fail = 0, 24, 0x7FFF0000, 0x50000
    program = [
        (load, 0, 0, number_at),
        (jump_if_equal, 0, 3, FALLOCATE),
        (load, 0, 0, second_argument_at),
        (jump_if_equal, 1, 0, 0),
        (give, 0, 0, fail | errno.EOPNOTSUPP),
        (give, 0, 0, allow),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    if punches_holes():
        prctl, set_no_new_privileges, set_seccomp = ctypes.CDLL(None).prctl, 38, 22
        prctl(set_no_new_privileges, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        prctl(
            set_seccomp, ctypes.c_ulong(2), struct.pack("HP", len(program), ctypes.addressof(code))
        )
    if punches_holes():
        pytest.skip("this kernel or sandbox does not allow a seccomp filter")


def shared(size):
    return np.from_dlpack(orthostrat.shared_zeros(size // 4))


def arena_size():
    descriptors = Path("/proc/self/fd").iterdir()
    return sum(each.stat().st_size for each in descriptors if "tensors" in str(each.resolve()))


@pytest.mark.ranks(2)
def test_freed_memory_is_reused_as_zeros_and_peers_map_it_rightly():
    forbid_holes()
    world, rng = orthostrat.get_group(), np.random.default_rng(0)
    live, allocated = {}, 0
    for turn in range(40):
        live.pop(place := rng.integers(4), None)
        tensor = shared(size := int(rng.integers(MIB // 8, MIB)))
        assert not tensor.any()
        tensor[:] = turn + world.rank
        world.all_reduce(tensor)
        live[place], allocated = (tensor, 2 * turn + 1), allocated + size
        assert all((each == value).all() for each, value in live.values())
        assert arena_size() <= 8 * MIB
    assert allocated > 16 * MIB
    maps = Path("/proc/self/maps").read_text().splitlines()
    assert len({line.split()[4] for line in maps if "orthostrat tensors" in line}) == 2
    del tensor, live
    assert arena_size() == 0


@pytest.mark.ranks(1)
def test_a_forked_child_reuses_nothing_of_its_parents():
    forbid_holes()
    freed, kept = shared(MIB), shared(MIB)
    del freed
    if (child := os.fork()) == 0:
        first, second = shared(MIB), shared(MIB)
        first[:] = 1
        del kept
        os._exit(int(second.any() or shared(MIB).any() or not first.all()))
    kept[:] = 2
    wait_until(lambda: state(child) == "Z")
    assert os.waitpid(child, 0)[1] == 0
    assert (shared(MIB).any(), kept.min(), arena_size()) == (False, 2, 2 * MIB)


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_a_stopped_peer_that_resumes_cannot_write_into_a_later_tensor():
    forbid_holes()
    world = orthostrat.get_group()
    peer, failures = world.all_gather_object(os.getpid())[1], 0
    for attempt in range(100):
        (tensor := shared(32 * MIB))[:] = 1
        (group := orthostrat.new_group([0, 1], channel=str(attempt))).barrier()
        has_failed = False
        try:
            task = group.all_reduce(tensor, sync_op=False)
            if world.rank == 0:
                # The second half is the peer's to reduce.
                while tensor[tensor.size * 9 // 16] == 1:
                    time.sleep(1e-5)
                os.kill(peer, signal.SIGSTOP)
            task.wait(0.1 if world.rank == 0 else None)
        except orthostrat.CollectiveError:
            has_failed = True
        tensor = task = None
        (later := shared(32 * MIB))[:] = 5
        if world.rank == 0:
            os.kill(peer, signal.SIGCONT)
        failures += world.broadcast_object(has_failed, 0)
        world.barrier()
        assert (later == 5).all()
        del later
        if failures == 2:
            break
    if not failures:
        pytest.skip("SIGSTOP never reached the peer in the middle of its reduction")


@pytest.mark.parametrize("method", ["send", "broadcast"])
@pytest.mark.ranks(2)
def test_a_stopped_peer_that_resumes_survives_reading_a_freed_input(method):
    forbid_holes()
    world, group = orthostrat.get_group(), orthostrat.new_group([0, 1], channel="failing")
    peer = world.all_gather_object(os.getpid())[1]
    if world.rank == 0:
        task = getattr(group, method)(shared(MIB), int(method == "send"), sync_op=False)
        wait_until(lambda: state(peer) == "T")
        with contextlib.suppress(orthostrat.CollectiveError):
            task.wait(0.01)
        del task
        is_freed = "orthostrat tensors" not in Path("/proc/self/maps").read_text()
        os.kill(peer, signal.SIGCONT)
        assert is_freed
    else:
        out = np.zeros(MIB // 4, "float32")
        with signalled_at_touch([out]), pytest.raises(orthostrat.CollectiveTimeoutError):
            (group.recv if method == "send" else group.broadcast)(out, 0)
    world.barrier()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("runsc"), reason="it needs gVisor, which is Debian's runsc")
def test_the_same_in_gvisor(tmp_path):
    sandbox = ["runsc", f"--root={tmp_path}", "--network=none", "--ignore-cgroups", "do"]
    if subprocess.run([*sandbox, "true"], capture_output=True, timeout=DEADLINE).returncode:
        pytest.skip("runsc cannot start a sandbox here; it needs root")
    tests = [sys.executable, "-m", "pytest", "-pno:cacheprovider", "-k", "not gvisor", __file__]
    # Older releases have no boot id to tell hosts apart by.
    with started([*sandbox, *tests], clean_environ() | {"ORTHOSTRAT_HOST_ID": "a"}) as finish:
        result = finish(300)
    assert re.search(r" (5 passed|4 passed, 1 skipped)", result.stdout), (
        result.stdout + result.stderr
    )
