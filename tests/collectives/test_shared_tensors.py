"""shared_zeros, and zero-copy calls on such tensors. test_conformance.py checks their results."""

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
from support.processes import state, wait_until
from support.stopping import signalled_at_touch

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


@contextlib.contextmanager
def no_descriptors_on(rank):
    limits, spare = resource.getrlimit(resource.RLIMIT_NOFILE), []
    if orthostrat.get_rank() == rank:
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, limits[1]))
        with pytest.raises(OSError, match="Too many"):
            spare.extend(os.dup(0) for _ in range(64))
    yield
    list(map(os.close, spare))
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.ranks(3)
def test_zero_copy_needs_every_member_to_pass_a_shared_tensor_and_map_the_others():
    world = orthostrat.get_group()
    for sharing in ([0], [1, 2]):
        check_sum(world, shared(LARGE) if world.rank in sharing else np.zeros(LARGE, "float32"))
    tensor, out = shared(LARGE), np.zeros(LARGE, "float32")
    tensor[:] = 1
    world.all_reduce(tensor, out=out)
    assert (tensor.max(), out.min(), count_mapped_arenas()) == (1, 3, 1)

    with no_descriptors_on(1):
        check_sum(world, tensor)
    assert world.rank != 1 or count_mapped_arenas() == 1
    check_sum(world, tensor)
    assert count_mapped_arenas() == 3


def ordinary(count):
    return np.zeros(count, "float32")


class Call:
    """One rank's tensors for a call. Each has a block of its own, between two other elements."""

    def __init__(self, method, root, count, make_input=shared, make_output=shared):
        world = orthostrat.get_group()
        self.method, self.root, self.rank = method, root, world.rank
        is_root, whole = world.rank == root, count * world.nranks
        sent, received = {
            "all_reduce": (count, count),
            "reduce": (count, 0),
            "broadcast": (count, 0) if is_root else (0, count),
            "send": (count, 0) if is_root else (0, count),
            "all_gather": (count, whole),
            "reduce_scatter": (whole, count),
            "all_to_all": (whole, whole),
            "gather": (count, whole * is_root),
            "scatter": (whole * is_root, count),
        }[method]
        self.blocks = [make_input(sent + 2), make_output(received + 2)]
        for block in self.blocks:
            block[:] = -1
        self.input, self.output = (each[1:-1] if each.size > 2 else None for each in self.blocks)
        if sent:
            self.input[:] = np.random.default_rng(world.rank).random(sent, "float32")
        if method == "reduce" and is_root:
            self.input, self.output = None, self.input
        self.tensors = [each for each in (self.input, self.output) if each is not None]

    def run(self, group, **options):
        if self.method == "all_reduce":
            return group.all_reduce(self.input, out=self.output, **options)
        if self.method == "send":
            transfer = group.send if self.rank == self.root else group.recv
            return transfer(*self.tensors, 1 - self.rank, **options)
        in_place = self.method in ("reduce", "broadcast")
        roots = [self.root] * (self.method in ROOTED)
        tensors = self.tensors if in_place else (self.output, self.input)
        return getattr(group, self.method)(*tensors, *roots, **options)

    def contents(self):
        return [block.tobytes() for block in self.blocks]


ROOTED = ("send", "broadcast", "reduce", "gather", "scatter")
METHODS = (*ROOTED, "all_reduce", "all_gather", "reduce_scatter", "all_to_all")
CASES = [(method, root) for method in METHODS for root in range(1 + (method in ROOTED))]


def connected_group(name):
    group = orthostrat.new_group([0, 1], channel=name)
    group.barrier()
    (group.recv if group.rank else group.send)(ordinary(1), 1 - group.rank)
    return group


@pytest.mark.ranks(2)
def test_every_call_maps_the_peers_tensors_and_gives_the_bits_that_ordinary_tensors_get():
    world, count = orthostrat.get_group(), (1 << 20) + 3001  # for more than one round
    for method in METHODS:
        expected = Call(method, 1, count, ordinary, ordinary)
        expected.run(world)
        with connected_group(method) as group:
            (call := Call(method, 1, count)).run(group)
            assert call.contents() == expected.contents(), method
            # The root of a scatter is busy with its own part, and the sender of a gather is not.
            maps_peer = (method, world.rank) != ("scatter", 1)
            assert count_mapped_arenas() == 1 + maps_peer, method


@pytest.mark.ranks(2)
def test_a_receiver_needs_no_shared_tensor_of_its_own():
    world = orthostrat.get_group()
    make = ordinary if world.rank else shared
    for method in ("send", "broadcast", "scatter"):
        with connected_group(method) as group:
            (call := Call(method, 0, LARGE, make, ordinary)).run(group)
            assert count_mapped_arenas() == 1
        (expected := Call(method, 0, LARGE, ordinary, ordinary)).run(world)
        assert call.contents() == expected.contents(), method


@pytest.mark.ranks(2)
def test_every_call_is_right_where_one_member_cannot_map_the_other():
    for method, root in CASES:
        with connected_group(f"{method}{root}") as group:
            calls = Call(method, root, 1 << 15), Call(method, root, 1 << 15, ordinary, ordinary)
            with no_descriptors_on(1):
                for call in calls:
                    call.run(group)
            assert calls[0].contents() == calls[1].contents(), (method, root)
            assert group.rank == 0 or count_mapped_arenas() == 1


@pytest.mark.ranks(2)
def test_calls_that_differ_change_no_tensor():
    for method, root in CASES:
        call = Call(method, root, (1 << 15) + orthostrat.get_rank())
        before, group = call.contents(), connected_group(f"{method}{root}")
        with pytest.raises(orthostrat.MismatchError):
            call.run(group)
        assert call.contents() == before, (method, root)


def give_up_on_stopped_peer(call, group, peer):
    """False if the call finished, since the peer copied nothing."""
    before = None if call.input is None else call.input.copy()
    task = call.run(group, sync_op=False)
    wait_until(lambda: state(peer) == "T" or task.is_completed())
    if task.is_completed():
        return False
    try:
        with pytest.raises(orthostrat.CollectiveTimeoutError):
            task.wait(0.01)
        assert np.array_equal(call.input, before)
        assert [(block[0], block[-1]) for block in call.blocks] == [(-1, -1)] * 2
        for block in call.blocks:
            block[:] = 5
    finally:
        os.kill(peer, signal.SIGCONT)
    return True


def stop_and_resume(call, name):
    """Rank 1 stops at its first copy. Returns for each rank whether the call failed."""
    world, group, has_failed = orthostrat.get_group(), connected_group(name), False
    peer = world.all_gather_object(os.getpid())[1]
    if world.rank == 0:
        has_failed = give_up_on_stopped_peer(call, group, peer)
    else:
        before = None if call.input is None else call.input.copy()
        with signalled_at_touch(call.tensors):
            try:
                call.run(group)
            except orthostrat.CollectiveTimeoutError:
                has_failed = True
        assert np.array_equal(call.input, before), name
    failures = world.all_gather_object(has_failed)
    if world.rank == 0 and has_failed:
        assert all((block == 5).all() for block in call.blocks), name
    return failures


@pytest.mark.ranks(2)
def test_a_stopped_peer_that_resumes_neither_writes_to_a_failed_call_nor_trusts_what_it_reads():
    for method, root in CASES:
        if (method, root) != ("send", 1):
            # A receiver into an ordinary tensor copies all of it, and so is sure to stop.
            call = Call(method, root, 1 << 15, shared, ordinary if method == "send" else shared)
            assert stop_and_resume(call, f"{method}{root}") == [True, True], (method, root)


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_a_stopped_sender_that_resumes_cannot_write_into_a_failed_receive():
    call = Call("send", 1, 1 << 23)
    if not any(stop_and_resume(call, str(attempt))[0] for attempt in range(100)):
        pytest.skip("the receiver always copied everything before the sender got to it")


@pytest.mark.parametrize(
    ("method", "root"),
    [
        pytest.param(*case, marks=[pytest.mark.slow] * (case not in [("send", 0), ("gather", 0)]))
        for case in CASES
        if case != ("send", 1)
    ],
)
@pytest.mark.ranks(2, may_die=[1])
def test_a_peer_that_dies_while_it_copies_is_named_and_the_input_stays(method, root):
    call, group = Call(method, root, LARGE), connected_group("")
    if group.rank == 1:
        if method == "send":
            call = Call(method, root, LARGE, ordinary, ordinary)
        with signalled_at_touch(call.tensors, signal.SIGKILL):
            call.run(group)
    before = None if call.input is None else call.input.copy()
    with pytest.raises(orthostrat.PeerLostError) as caught:
        call.run(group)
    assert list(caught.value.culprits) == [1]
    assert np.array_equal(call.input, before)
    assert [(block[0], block[-1]) for block in call.blocks] == [(-1, -1)] * 2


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


@pytest.mark.ranks(2)
def test_mapping_a_peers_output_does_not_unmap_an_input_that_looks_freed():
    untouched, out = shared(LARGE), shared(LARGE)
    out[:] = 1
    orthostrat.get_group().all_reduce(untouched, out=out)
    assert not out.any()
    assert count_mapped_arenas() == 2
