"""shared_zeros, and the all-reduce that works on such tensors with zero copies."""

import contextlib
import itertools
import os
import resource
import signal
import time
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from support.processes import wait_until

import orthostrat
from orthostrat import CollectiveError, shared_zeros

ARENA = "memfd:orthostrat tensors"
LARGE = 1 << 18
TYPES = ("int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64")


def shared(count, dtype="float32"):
    return np.from_dlpack(shared_zeros(count * np.dtype(dtype).itemsize, "uint8")).view(dtype)


def count_mapped_arenas():
    lines = Path("/proc/self/maps").read_text().splitlines()
    return len({line.split()[4] for line in lines if ARENA in line})


def exit_code_of(child):
    wait_until(lambda: os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT))
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def arena_bytes():
    descriptors = Path("/proc/self/fd").iterdir()
    return sum(each.stat().st_blocks * 512 for each in descriptors if ARENA in str(each.resolve()))


@pytest.mark.parametrize("dtype", TYPES)
def test_shared_zeros_gives_zeros_of_the_type_through_both_protocols(dtype):
    for spelling in (dtype, np.dtype(dtype), np.dtype(dtype).type):
        tensor = shared_zeros(5, spelling)
        first, second = np.from_dlpack(tensor), np.asarray(tensor)
        first[1] = 7
        assert (first.dtype, second.dtype, tensor.dtype) == (dtype,) * 3
        assert second.tolist() == [0, 7, 0, 0, 0]


def test_bad_types_and_impossible_sizes_are_refused():
    assert shared_zeros(0).shape == (0,)
    for dtype in ("complex64", "float", float, None, "float32\0", "\udc80", np.dtype(">f4")):
        with pytest.raises(ValueError, match=r"dtype must be|surrogates"):
            shared_zeros(1, dtype)
    for count in (-1, 1 << 62, 1 << 80):
        with pytest.raises(ValueError, match=f"no tensor has {count} elements"):
            shared_zeros(count)
    with pytest.raises(TypeError, match="count must be an integer, not tuple"):
        shared_zeros((2, 3))
    with pytest.raises(orthostrat.BackendError, match="the host has less"):
        shared_zeros(1 << 50)


@pytest.mark.parametrize("size", [pytest.param(n, marks=pytest.mark.ranks(n)) for n in (2, 3, 5)])
def test_results_are_the_bits_that_private_tensors_get(size):
    world = orthostrat.get_group()
    rng, memory = np.random.default_rng(world.rank), shared(6 << 20, "uint8")
    kinds = [("float32", "sum"), (ml_dtypes.bfloat16, "avg"), ("int64", "avg"), ("uint8", "max")]
    lengths = [(size << 15) - 8, size << 15, (size << 15) + 8, 1_000_008, 5_000_008]
    for number, ((dtype, op), length) in enumerate(itertools.product(kinds, lengths)):
        start = 8 * (1 + number + 129 * world.rank)
        memory[:] = 0xA5
        tensor = memory[start : start + length].view(dtype)
        tensor[:] = rng.random(tensor.size, "float32") * 200
        private = tensor.copy()
        world.all_reduce(private, op)
        if task := world.all_reduce(tensor, op, sync_op=number % 2 == 0):
            task.wait()
        assert tensor.tobytes() == private.tobytes(), (dtype, length)
        assert (memory[:start] == 0xA5).all()
        assert (memory[start + length :] == 0xA5).all()
    assert count_mapped_arenas() == size


def check_sum(world, tensor):
    tensor[:] = np.arange(tensor.size) + world.rank
    world.all_reduce(tensor)
    assert np.array_equal(tensor, np.arange(tensor.size) * world.nranks + sum(world.ranks))


@pytest.mark.ranks(3)
def test_zero_copy_needs_every_member_to_pass_a_shared_tensor_and_map_the_others():
    world = orthostrat.get_group()
    for sharing in ([0], [1, 2]):
        check_sum(world, shared(LARGE) if world.rank in sharing else np.zeros(LARGE, "float32"))
    tensor, out = shared(LARGE), shared(LARGE)
    tensor[:] = 1
    world.all_reduce(tensor, out=out)
    assert (tensor.max(), out.min(), count_mapped_arenas()) == (1, 3, 1)

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    if world.rank == 1:
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, limits[1]))
        spare = []
        with pytest.raises(OSError, match="Too many"):
            spare.extend(os.dup(0) for _ in range(64))
    check_sum(world, tensor)
    if world.rank == 1:
        list(map(os.close, spare))
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        assert count_mapped_arenas() == 1
    check_sum(world, tensor)
    assert count_mapped_arenas() == 3


@pytest.mark.ranks(2)
def test_memory_is_freed_with_the_last_view_though_a_peer_has_it_mapped():
    world = orthostrat.get_group()
    for _ in range(3):
        view = shared(2 * LARGE)[LARGE:]
        assert not view.any()
        check_sum(world, view)
        assert arena_bytes() == 8 * LARGE
        del view
        assert arena_bytes() == 0
        world.barrier()
        assert Path("/proc/self/maps").read_text().count(ARENA) == 1
    world.close()
    assert count_mapped_arenas() == 0


@pytest.mark.ranks(2)
def test_a_stopped_peer_that_resumes_cannot_write_into_a_failed_call():
    world = orthostrat.get_group()
    peer, memory = world.all_gather_object(os.getpid())[1], shared(8 << 20)
    tensor, failures = memory[1:-1], 0
    for attempt in range(100):
        memory[:] = 1
        group = orthostrat.new_group([0, 1], channel=str(attempt))
        group.barrier()
        has_failed = False
        try:
            task = group.all_reduce(tensor, sync_op=False)
            if world.rank == 0:
                # The second half is the peer's to reduce.
                while tensor[tensor.size * 9 // 16] == 1:
                    time.sleep(1e-5)
                os.kill(peer, signal.SIGSTOP)
            task.wait(0.1 if world.rank == 0 else None)
        except CollectiveError:
            has_failed = True
        if world.rank == 0:
            tensor[:] = 5
            os.kill(peer, signal.SIGCONT)
        elif not has_failed:
            assert (tensor == 2).all()
        failures += world.broadcast_object(has_failed, 0)
        world.barrier()
        assert world.rank == 1 or (tensor == 5).all()
        assert (memory[0], memory[-1]) == (1, 1)
        if failures == 2:
            break
        if failures:
            check_sum(world, tensor[: 1 << 22])
            memory = shared(8 << 20)
            tensor = memory[1:-1]
    assert failures == 2


@pytest.mark.ranks(2)
def test_a_call_that_never_began_leaves_the_tensor_as_it_was():
    world, tensor = orthostrat.get_group(), shared(LARGE + orthostrat.get_rank())
    tensor[:] = 3
    with pytest.raises(orthostrat.MismatchError):
        world.all_reduce(tensor)
    assert (tensor == 3).all()


@pytest.mark.ranks(1)
def test_a_forked_child_cannot_change_or_free_a_shared_tensor():
    tensor = shared(LARGE)
    tensor[:] = 1
    codes = []
    for touches in (False, True):
        if (child := os.fork()) == 0:
            signal.signal(signal.SIGSEGV, signal.SIG_DFL)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            if touches:
                tensor[:] = 2
            del tensor
            own = shared(LARGE)
            own += 3
            os._exit(int(own.max()))
        codes.append(exit_code_of(child))
    assert codes == [3, -signal.SIGSEGV]
    assert (tensor == 1).all()
    assert not shared(LARGE).any()


@pytest.mark.ranks(2)
def test_gradient_sync_packs_its_buckets_into_shared_tensors():
    world = orthostrat.get_group()
    grads = [np.full(1024, n + world.rank, "float32") for n in range(64)]
    context = orthostrat.ParallelContext(enable_all_reduce_fusion=True)
    sync = orthostrat.GradientSync(grads, world, context, op="avg")
    sync.finish()
    assert [set(grad) for grad in grads] == [{n + 0.5} for n in range(64)]
    assert count_mapped_arenas() == 2
    if (child := os.fork()) == 0:
        for call in (lambda: sync.ready(0), sync.finish):
            with contextlib.suppress(orthostrat.BackendError):
                call()
                os._exit(1)
        os._exit(0)
    assert exit_code_of(child) == 0


@pytest.mark.ranks(2)
def test_a_rank_keeps_only_so_many_of_a_peers_tensors_mapped():
    world, tensors = orthostrat.get_group(), [shared(1 << 14) for _ in range(600)]
    for tensor in tensors * 2:
        check_sum(world, tensor)
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if ARENA in line]
    spans = [[int(end, 16) for end in line.split()[0].split("-")] for line in lines]
    assert sum(end - start for start, end in spans) == (600 + 512) << 16
