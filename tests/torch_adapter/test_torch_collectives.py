"""The functions of `torch.distributed`, on our backend."""

import itertools
import os
import time
import warnings
from datetime import timedelta
from unittest import mock

import pytest
import standin
from support.devices import full, on_standin, only_value
from support.torch_jobs import assert_equal, device_fixture, dist, on_devices, torch  # noqa: F401

import orthostrat

Op = dist.ReduceOp


class PassingMode(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        return function(*arguments, **(options or {}))


def values(rank, rows=6):
    return torch.arange(rows * 4.0).view(rows, 4) % 7 + rank


def plain(tensor):
    return tensor.clone()


def transposed(tensor):
    return tensor.t().contiguous().t()


def every_other(tensor):
    return torch.stack([tensor, torch.full_like(tensor, -1)], -1)[..., 0]


def run(function, mode, *arguments, **options):
    work = function(*arguments, **options, async_op=mode != "sync")
    if mode == "wait":
        assert work.wait()
    elif mode == "future":
        work.get_future().wait()
    elif mode == "poll":
        while not work.is_completed():
            time.sleep(0)
        assert work.is_success()


def check_collectives(group, lay, mode):
    rank, size = group.rank(), group.size()
    ranks = dist.get_process_group_ranks(group)
    everyone = torch.stack([values(each) for each in range(size)])
    rows, is_last = 6 // size, rank == size - 1
    own = slice(rank * rows, (rank + 1) * rows)

    def call(function, *arguments, **options):
        run(function, mode, *arguments, **options, group=group)

    def blank(count):
        return lay(torch.zeros(count, 4))

    for op, expected in [
        (Op.SUM, everyone.sum(0)),
        (Op.AVG, everyone.mean(0)),
        (Op.PRODUCT, everyone.prod(0)),
        (Op.MIN, everyone.amin(0)),
        (Op.MAX, everyone.amax(0)),
    ]:
        call(dist.all_reduce, tensor := lay(values(rank)), op)
        torch.testing.assert_close(tensor, expected)
        call(dist.reduce, tensor := lay(values(rank)), ranks[-1], op)
        torch.testing.assert_close(tensor, expected if is_last else values(rank))
        call(dist.reduce_scatter_tensor, out := blank(rows), lay(values(rank)), op)
        torch.testing.assert_close(out, expected[own])
        call(dist.reduce_scatter, out := blank(rows), list(lay(values(rank)).chunk(size)), op)
        torch.testing.assert_close(out, expected[own])

    call(dist.broadcast, tensor := lay(values(rank)), ranks[-1])
    assert_equal(tensor, everyone[-1])
    call(dist.all_gather_into_tensor, out := blank(6 * size), lay(values(rank)))
    assert_equal(out, everyone.flatten(0, 1))
    call(dist.all_gather, parts := [blank(i) for i in range(size)], lay(values(rank, rank)))
    assert_equal(parts, [values(i, i) for i in range(size)])
    parts = [blank(6) for _ in ranks] if is_last else None
    call(dist.gather, lay(values(rank)), parts, ranks[-1])
    assert_equal(parts, list(everyone) if is_last else None)
    call(dist.scatter, out := blank(6), list(map(lay, everyone)) if is_last else None, ranks[-1])
    assert_equal(out, values(rank))

    call(dist.all_to_all_single, out := blank(6), lay(values(rank)))
    assert_equal(out, everyone[:, own].flatten(0, 1))
    call(
        dist.all_to_all, parts := [blank(rows) for _ in ranks], list(lay(values(rank)).chunk(size))
    )
    assert_equal(parts, list(everyone[:, own]))
    sizes, start = list(range(size)), sum(range(rank))
    sent = lay(values(rank, sum(sizes)))
    call(dist.all_to_all_single, out := blank(rank * size), sent, [rank] * size, sizes)
    assert_equal(out, everyone[:, start : start + rank].flatten(0, 1))
    call(dist.barrier)


@on_devices(1, 2, 3)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_every_collective_in_every_mode_with_any_strides(device):
    assert dist.get_backend() == dist.group.WORLD.name() == "orthostrat"
    modes = ("sync", "wait", "future", "poll")
    for lay, mode in itertools.product((plain, transposed, every_other), modes):
        check_collectives(dist.group.WORLD, lay, mode)


@pytest.mark.ranks(3)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_subgroups(device):
    rank = dist.get_rank()
    outer, twin = dist.new_group([2, 0]), dist.new_group([0, 2], group_desc="twin")
    if rank == 1:
        assert outer is dist.GroupMember.NON_GROUP_MEMBER
    else:
        check_collectives(outer, plain, "sync")
        # Equal members, and yet each has its own order of calls.
        tensors = {outer: torch.ones(1), twin: torch.full((1,), 5.0)}
        order = [outer, twin] if rank else [twin, outer]
        for work in [dist.all_reduce(tensors[g], group=g, async_op=True) for g in order]:
            work.wait()
        assert (tensors[outer].item(), tensors[twin].item(), twin.group_desc) == (2, 10, "twin")
        dist.destroy_process_group(twin)
    if rank:  # These two hold different numbers of groups, so torch gives this two names.
        check_collectives(dist.new_group([1, 2], use_local_synchronization=True), plain, "sync")


@on_devices(2)
def test_objects_and_coalesced_calls(device):
    rank = dist.get_rank()
    dist.all_gather_object(found := [None, None], {"rank": rank})
    assert found == [{"rank": 0}, {"rank": 1}]
    dist.broadcast_object_list(found := [rank, "x" * rank], 1)
    assert found == [1, "x"]
    dist.gather_object(rank, found := None if rank else [None, None], 0)
    assert found == (None if rank else [0, 1])
    dist.scatter_object_list(found := [None], ["a", "bc"], 0)
    assert found == [["a", "bc"][rank]]
    (dist.recv_object_list if rank else dist.send_object_list)(found := [rank], 1 - rank)
    assert found == [0]

    tensors = [torch.ones(2), every_other(torch.ones(3))]
    outs = [[torch.zeros(2), torch.zeros(3)] for _ in range(2)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        dist.all_reduce_coalesced(tensors, async_op=True).wait()
        dist.all_gather_coalesced(outs, [tensor + rank for tensor in tensors])
    assert_equal(outs, [[torch.full((n,), 2.0 + i) for n in (2, 3)] for i in range(2)])

    received = torch.zeros(1)
    with dist._coalescing_manager(device=received.device, async_ops=True) as manager:
        dist.isend(torch.full((1,), rank + 7.0), 1 - rank)
        dist.irecv(received, 1 - rank)
    manager.wait()
    with dist._coalescing_manager(device=received.device):
        for tensor in tensors:
            dist.all_reduce(tensor)
    assert (received.item(), torch.cat(tensors).tolist()) == (8 - rank, [4] * 5)


@on_devices(2)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_calls_that_gloo_accepts_are_accepted(device):
    from torch.distributed import _functional_collectives as functional

    rank, world = dist.get_rank(), dist.group.WORLD
    for op, expected in [(Op.SUM, [0, 1, 1]), (Op.BOR, [0, 1, 1]), (Op.BAND, [0, 0, 1])]:
        dist.all_reduce(flags := torch.tensor([0, rank, 1], dtype=torch.bool), op)
        assert flags.tolist() == expected
    dist.all_reduce(number := torch.tensor(1 + 2j))
    assert number.item() == 2 + 4j

    dist.all_to_all_single(same := torch.tensor([0, 1]) + 2 * rank, same)
    assert same.tolist() == [rank, 2 + rank]
    parts = [torch.full((2,), rank + 1.0), torch.full((2,), rank + 5.0)]
    dist.reduce_scatter(parts[0], parts)
    assert parts[0].tolist() == [[3, 3], [11, 11]][rank]
    dist.all_gather(
        parts := [torch.zeros(2, 1), torch.zeros(1, 2)], torch.tensor(rank * 1.0).expand(2)
    )
    assert [part.tolist() for part in parts] == [[[0], [0]], [[1, 1]]]
    # Expanded, on the rank that only reads it.
    repeated = torch.zeros(3) if rank else torch.full((1,), 4.0).expand(3)
    dist.broadcast(repeated, 0)
    dist.reduce(repeated, 1)
    assert repeated.tolist() == [8 if rank else 4] * 3
    dist.all_to_all_single(out := torch.zeros(4, 1), torch.ones(2, 2) * rank)
    assert out.tolist() == [[0], [0], [1], [1]]
    dist.all_to_all_single(out := torch.zeros(2, 0), torch.zeros(2, 0), [1, 1], [1, 1])

    weight = torch.nn.Parameter(transposed(torch.ones(2, 3)))
    loss = (weight * weight).sum()
    with torch.inference_mode():
        inferred = transposed(torch.ones(2, 3))
    pending = functional.all_reduce(torch.ones(2, 3), "sum", world)
    for tensor, expected in [(weight, 2), (inferred, 2), (pending, 4)]:
        dist.all_reduce(tensor, async_op=True)
        dist.barrier()
        assert tensor.tolist() == [[expected] * 3] * 2
    loss.backward()

    world.allreduce(tensor := torch.tensor([rank + 1]), Op.MAX).wait()
    world.allreduce([tensor]).wait()
    world.broadcast(other := tensor + rank, 1).wait()
    world.barrier().wait()
    assert other.item() == 5


@pytest.mark.ranks(2)
def test_what_cannot_be_honoured_is_named_and_harms_nothing(device):
    from torch.distributed.tensor import DTensor, init_device_mesh

    ones, peer = torch.ones(4), 1 - dist.get_rank()
    doubled = dist._make_nccl_premul_sum(2.0)
    sharded = DTensor.from_local(ones, init_device_mesh("cpu", (2,)))
    for match, call in {
        "not sparse_coo": lambda: dist.broadcast(ones.to_sparse(), 0),
        "sparse all_reduce can only SUM": lambda: dist.all_reduce(ones.to_sparse(), Op.MAX),
        "sparse_coo": lambda: dist.send(ones.to_sparse(), peer, tag=100),
        "not a DTensor": lambda: dist.all_reduce(sharded),
        "any source it must be 0 to 63": lambda: dist.recv(ones, tag=64),
        "bxor.*float32|float32.*bxor": lambda: dist.all_reduce(ones, Op.BXOR),
        "PREMUL_SUM needs a floating": lambda: dist.all_reduce(ones.int(), doubled),
        "PREMUL_SUM needs one number": lambda: dist.group.WORLD.allreduce(ones, Op.PREMUL_SUM),
        "expanded": lambda: dist.all_reduce(ones[:1].expand(3)),
        "one tensor for each rank, not 2": lambda: dist.group.WORLD.allreduce([ones, ones]),
        "3 rows do not divide": lambda: dist.all_to_all_single(ones[:3], ones[:3]),
        r"input_split_sizes is \[1, 1\]": lambda: dist.all_to_all_single(ones, ones, None, [1, 1]),
        "out has 4 elements, but needs 8": lambda: dist.group.WORLD._allgather_base(ones, ones),
        "timeout must be": lambda: dist.group.WORLD.set_timeout(timedelta(seconds=-1)),
        "distinct ranks from 0 to 1": lambda: dist.group.WORLD.split_group([0, 2]),
        "pg_options of type str": lambda: dist.new_group(pg_options="fast"),
    }.items():
        with pytest.raises(ValueError, match=match):
            call()
    dist.all_reduce(ones)
    (dist.send if peer else dist.recv)(ones.add_(peer), peer, tag=100)
    assert ones.tolist() == [3] * 4


@on_devices(2, 3, gpu_size=3)
def test_a_ring_in_one_batch(device):
    rank, size = dist.get_rank(), dist.get_world_size()
    following, previous = (rank + 1) % size, (rank - 1) % size
    for lay, tag in itertools.product((plain, every_other), (0, 3)):
        forward, backward = lay(torch.zeros(1 << 18)), lay(torch.zeros(2))
        works = dist.batch_isend_irecv(
            [
                dist.P2POp(dist.isend, lay(torch.full((1 << 18,), rank + 1.0)), following, tag=tag),
                dist.P2POp(dist.isend, torch.full((2,), -rank - 1.0), previous),
                dist.P2POp(dist.irecv, forward, previous, tag=tag),
                dist.P2POp(dist.irecv, backward, following),
            ]
        )
        assert all(work.wait() for work in works)
        assert forward.unique().tolist() == [previous + 1]
        assert backward.tolist() == [-following - 1] * 2


@pytest.mark.ranks(2)
def test_a_batch_is_posted_whole_or_not_at_all(device):
    peer, got = 1 - dist.get_rank(), torch.zeros(1)

    def exchange(value, out, source, tag):
        send = dist.P2POp(dist.isend, torch.full((1,), value), peer, tag=tag)
        receive = dist.P2POp(dist.irecv, out, peer, tag=tag)
        receive.group_peer = source
        with torch.device("cpu"), torch.device("cpu"), PassingMode():
            return dist.batch_isend_irecv([send, receive])

    for tag in (0, 100):
        if peer:
            with pytest.raises(ValueError, match="sparse"):
                exchange(1.0, got.to_sparse(), peer, tag)
            with pytest.raises(ValueError, match="any source"):
                exchange(1.0, got, None, 100)
        assert all(work.wait() for work in exchange(tag + 2.0, got, peer, tag))
        assert got.item() == tag + 2


@pytest.mark.ranks(2)
def test_one_work_of_a_batch_waits_for_the_dropped_ones_and_no_others(device):
    late, strided, early = torch.zeros(2), torch.zeros(2, 2)[:, 0], torch.zeros(2)
    for keeps_all in (False, True):
        if dist.get_rank() == 1:
            dist.send(torch.full((2,), 2.0 + keeps_all), 0, tag=2)
            dist.barrier() if keeps_all else time.sleep(0.1)
            for tag in (0, 1):
                dist.send(torch.full((2,), 5.0 + keeps_all), 0, tag=tag)
            continue
        tensors = enumerate((late, strided, early))
        works = dist.batch_isend_irecv([dist.P2POp(dist.irecv, x, 1, tag=k) for k, x in tensors])
        last = works.pop()
        if keeps_all:
            last.wait()
            dist.barrier()
        del works
        last.wait()
        assert last.is_completed()
        assert_equal(
            torch.stack([late, strided, early])[:, 1] - int(keeps_all), torch.tensor([5.0, 5, 2])
        )


@pytest.mark.ranks(2)
def test_a_work_of_a_batch_can_be_polled_for_its_end_and_its_error(device):
    def poll(tensor):
        function = dist.irecv if dist.get_rank() else dist.isend
        (work,) = dist.batch_isend_irecv([dist.P2POp(function, tensor, 1 - dist.get_rank())])
        deadline = time.monotonic() + 60
        while not work.is_completed():
            assert time.monotonic() < deadline
        return work

    tensor = torch.full((2, 2), 5.0 + dist.get_rank())[:, 0]
    assert poll(tensor).is_success()
    assert tensor.tolist() == [5, 5]
    failed = poll(torch.zeros(2 + dist.get_rank()))
    if dist.get_rank():
        assert isinstance(failed.exception(), orthostrat.MismatchError)
        assert not failed.is_success()


@pytest.mark.ranks(3)
def test_tags_match_in_any_order_and_do_not_pile_up(device):
    rank, tags = dist.get_rank(), [0, 1, 63, 64, 64, 10**6, -1]
    if rank == 2:
        for work in [dist.isend(torch.tensor([i]), 0, tag=tag) for i, tag in enumerate(tags)]:
            work.wait()
    elif rank == 0:
        for index in (6, 5, 3, 4, 2, 1, 0):
            assert dist.recv(got := torch.tensor([-1]), 2, tag=tags[index]) == 2
            assert got.item() == index
    descriptors = len(os.listdir("/proc/self/fd"))
    last = dist.irecv(torch.zeros(1), 2, tag=99) if rank == 0 else None
    for tag in [*range(100, 200), *[200] * 50] if rank != 1 else ():
        (dist.send if rank else dist.recv)(got := torch.tensor([tag * rank]), 2 - rank, tag=tag)
        assert got.item() == 2 * tag
    assert len(os.listdir("/proc/self/fd")) < descriptors + 20
    with open("/proc/self/maps") as maps:
        assert sum("orthostrat" in line and "memfd" in line for line in maps) < 20
    if rank != 1:
        (last or dist.isend(torch.zeros(1), 0, tag=99)).wait()
        # Each connection would take one of MPI's few communicators for good.
        with mock.patch("orthostrat.new_group", side_effect=AssertionError):
            (dist.send if rank else dist.recv)(got, 2 - rank, tag=200)


@pytest.mark.ranks(2)
def test_a_receive_that_is_never_answered_does_not_hold_up_the_end(device):
    group, start = dist.new_group(), time.monotonic()
    for each, tag in [(group, 0), (group, 100), (None, 0), (None, 1)]:
        dist.irecv(torch.zeros(1), 1 - dist.get_rank(), each, tag)
    dist.destroy_process_group(group)
    dist.barrier()
    dist.destroy_process_group()
    assert time.monotonic() - start < 15


@pytest.mark.ranks(2)
def test_futures_complete_unattended_and_their_callbacks_may_communicate(device, tmp_path):
    def again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

    def wait_for(name):
        while not (tmp_path / name).exists():
            time.sleep(0.01)

    if dist.get_rank():
        wait_for("posted")
    work = dist.all_reduce(torch.ones(1), async_op=True)
    future = work.get_future().then(again)
    if not dist.get_rank():
        assert not work.is_completed()
        assert not future.done()
        (tmp_path / "posted").touch()
    assert future.wait().item() == 4
    assert work.result()[0].item() == 4


@pytest.mark.ranks(2)
def test_futures_hold_up_nothing_and_are_done_when_their_work_is(device):
    rank, seen = dist.get_rank(), []

    def slowly(future):
        time.sleep(0.05)
        seen.append(future.value()[0].item())

    if rank:  # Until rank 0 has posted everything.
        dist.recv(torch.zeros(1), 0)
    works = [dist.all_reduce(torch.tensor(number), async_op=True) for number in (1, 2, 3, 4)]
    first, second, third, fourth = (work.get_future() for work in works)
    both = first.then(lambda done: done.value()[0] + second.wait()[0])
    third.then(slowly)
    fourth.then(lambda done: (time.sleep(0.1), slowly(done)))
    barrier = dist.barrier(async_op=True)
    if not rank:
        dist.send(torch.zeros(1), 1)
    works[2].wait()
    assert seen[0] == 6
    barrier.wait()
    assert (both.value().item(), seen) == (6, [6, 8])


@pytest.mark.gpus(2)
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_another_stream_waits_for_a_strided_result(device):
    tensor = every_other(torch.ones(1 << 20))
    dist.all_reduce(tensor)
    work = dist.all_reduce(tensor, async_op=True)
    with torch.cuda.stream(torch.cuda.Stream()):
        assert work.get_future().wait()[0].unique().tolist() == [4]


@pytest.mark.ranks(2)
def test_failures_keep_their_causes(device):
    rank, brief = dist.get_rank(), timedelta(seconds=0.2)
    with pytest.raises(orthostrat.MismatchError):
        dist.all_reduce(torch.ones(1 + rank), group=dist.new_group())
    work = dist.all_reduce(torch.ones(1 + rank), group=dist.new_group(), async_op=True)
    with pytest.raises(RuntimeError, match="MismatchError"):
        work.get_future().wait()
    assert work.is_completed()
    assert not work.is_success()
    assert isinstance(work.exception(), orthostrat.MismatchError)

    groups = [dist.new_group(timeout=brief), *(dist.new_group() for _ in range(3))]
    options = dist.BarrierOptions()
    options.timeout = brief
    waits = [
        lambda: dist.barrier(groups[0]),
        lambda: dist.barrier(groups[1], async_op=True).wait(brief),
        lambda: groups[2].barrier(options).wait(),
        lambda: groups[3].barrier(brief).wait(),
    ]
    for wait in waits if rank == 0 else ():
        with pytest.raises(orthostrat.CollectiveTimeoutError) as caught:
            wait()
        assert caught.value.culprits == [1]

    doomed = dist.new_group()
    dist.barrier()
    if rank == 0:
        work = dist.irecv(torch.ones(1), 1, doomed)
        dist.distributed_c10d._abort_process_group(doomed)
    else:
        work = dist.barrier(doomed, async_op=True)
    with pytest.raises(orthostrat.CollectiveError, match="rank 0 aborted the group"):
        work.wait()
    dist.barrier()


@on_standin(2, 3)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_cuda_paths_on_the_stand_in(backend, monkeypatch):
    """Its tensors are not torch's, so it reaches neither stand-ins for strides nor futures."""
    # A build of torch for CUDA has loaded the real NCCL, which would be preferred.
    monkeypatch.setenv("ORTHOSTRAT_NCCL_LIBRARY", str(standin.libraries.loaded().paths.nccl))
    monkeypatch.setattr(dist.distributed_c10d, "_check_single_tensor", lambda *_: None)
    monkeypatch.setattr(standin.Tensor, "is_complex", lambda _: False, raising=False)
    monkeypatch.setattr(standin.Tensor, "is_sparse", False, raising=False)
    monkeypatch.setattr(standin.Tensor, "is_cuda", True, raising=False)
    dist.init_process_group("orthostrat", timeout=timedelta(seconds=30))
    rank, size = dist.get_rank(), dist.get_world_size()
    following, previous = (rank + 1) % size, (rank - 1) % size
    for mode in ("sync", "wait", "poll"):
        run(dist.all_reduce, mode, tensor := full(backend, rank + 1), Op.MAX)
        run(dist.all_gather_into_tensor, mode, out := full(backend, 0, 4 * size), tensor)
        run(dist.reduce_scatter_tensor, mode, tensor, out)
        assert only_value(tensor) == size * size

    # Sends first, which would deadlock if they were not posted with the receives.
    for tag in (0, 5):
        received = full(backend, -1, 1 << 16)
        batch = [
            dist.P2POp(dist.isend, full(backend, rank, 1 << 16), following, tag=tag),
            dist.P2POp(dist.irecv, received, previous, tag=tag),
        ]
        works = dist.batch_isend_irecv(batch)
        assert works[0].tasks == works[1].tasks
        assert works[0].wait()  # As on torch's NCCL, one stands for the batch.
        assert only_value(received) == previous
    with pytest.raises(ValueError, match="tag is 64, but on GPUs"):
        dist.isend(received, following, tag=64)
    dist.barrier()
    dist.destroy_process_group()
