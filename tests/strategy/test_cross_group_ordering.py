"""communi_parallel_mode: which groups' collectives may run at the same time."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import standin
from support import on_mpi
from support.backends import on_backends
from support.devices import full, live, on_standin
from support.jobs import die, fails
from support.mpis import MPICH, needs
from support.timing import interrupted

import orthostrat
from orthostrat import (
    CollectiveTimeoutError,
    ParallelContext,
    PeerLostError,
    get_rank,
    new_group,
    set_auto_parallel_context,
)

ALL, SAME_SERVER, NONE = "all_group_parallel", "same_server_group_parallel", "no_group_parallel"


def unordered_barrier():
    """A barrier of all ranks that is not ordered with other groups."""
    group = new_group(range(orthostrat.get_world_size()), channel="sync")
    ParallelContext()._attach(group)
    group.barrier()


def start(backend, group):
    """An all-reduce, or without a backend a barrier. Returns the task and what awaits it."""
    if backend is None:
        task = group.barrier(sync_op=False)
        return task, task.synchronize
    tensor = full(backend, get_rank())
    task = group.all_reduce(tensor, sync_op=False)

    def finish():
        task.synchronize()
        assert backend.numpy(tensor).tolist() == [sum(group.ranks)] * 4

    return task, finish


def connect(backend, *groups):
    for group in groups:
        if group.is_member():
            start(backend, group)[1]()


def assert_order(backend, first, second, overtakes):
    """Rank 0 calls both groups, and the other member of the first is late."""
    connect(backend, first, second)
    unordered_barrier()
    if get_rank() == 0:
        (slow, finish_slow), (quick, finish_quick) = start(backend, first), start(backend, second)
        if overtakes:
            finish_quick()
        assert not slow.is_completed()
    elif second.is_member():
        quick, finish_quick = start(backend, second)
    if not overtakes and second.is_member():
        time.sleep(0.15)
        assert not quick.is_completed()
    unordered_barrier()
    if get_rank() == 0:
        finish_quick()
        assert overtakes or slow.is_completed()
        finish_slow()
    elif second.is_member():
        finish_quick()
    else:
        connect(backend, first)


def check_the_order_of_completion(backend):
    first, second = new_group([0, 2]), new_group([0, 1])
    for mode, overtakes in [(NONE, False), (SAME_SERVER, True), (ALL, True)]:
        set_auto_parallel_context(communi_parallel_mode=mode)
        assert_order(backend, first, second, overtakes)


@on_backends(3)
def test_a_later_call_overtakes_unless_the_groups_are_ordered(backend):
    check_the_order_of_completion(backend)


@needs(MPICH)
def test_a_later_call_overtakes_unless_the_groups_are_ordered_on_mpi(tmp_path):
    on_mpi.assert_passes(MPICH, 3, [check_the_order_of_completion], tmp_path)


@on_backends(4, only=["shm", "standin"])
def test_only_inter_node_groups_are_ordered_under_same_server(backend, simulate_hosts):
    simulate_hosts("aabb")
    tensors = backend if backend.on_device else None
    near, far, other = new_group([0, 1]), new_group([0, 2]), new_group([0, 3])
    set_auto_parallel_context(communi_parallel_mode=SAME_SERVER)
    assert_order(tensors, far, other, overtakes=False)
    assert_order(tensors, far, near, overtakes=True)
    assert_order(tensors, near, far, overtakes=True)
    set_auto_parallel_context(communi_parallel_mode=ALL)
    assert_order(tensors, far, other, overtakes=True)


@on_backends(4, only=["shm"])
def test_a_context_attachs_the_groups_that_it_makes_and_no_others(backend, tmp_path):
    context = ParallelContext(
        parallel_mode="hybrid_parallel",
        communi_parallel_mode=NONE,
        group_ckpt_save_file=tmp_path / "groups.json",
    )
    strategy = context.build_strategy({"fused": ["mp"]}, mp=2)
    unordered_barrier()
    loaded = context.load_groups()
    for dp, mp in [
        (strategy.strategy_group("dp").group, strategy.fused_strategy_group("fused").group),
        (strategy.group("dp", channel="own"), strategy.group("mp", channel="own")),
        (loaded["dp"], loaded["mp"]),
    ]:
        first, second = (g if 0 in g.ranks else new_group([0]) for g in (dp, mp))
        assert_order(backend, first, second, overtakes=False)
    assert_order(backend, new_group([0, 2]), new_group([0, 1]), overtakes=True)


@on_backends(3)
def test_sends_and_receives_are_not_ordered(backend):
    set_auto_parallel_context(communi_parallel_mode=NONE)
    group, pair, tensor = new_group([0, 2]), new_group([0, 1]), full(backend, get_rank())

    def transfer():
        if pair.is_member():
            (pair.send if get_rank() == 0 else pair.recv)(tensor, sync_op=False).synchronize()

    connect(backend, group)
    transfer()
    if get_rank() == 0:
        finish = start(backend, group)[1]
    transfer()
    unordered_barrier()
    if get_rank() == 0:
        finish()
    else:
        connect(backend, group)


def queue_behind_a_late_rank(backend, first_timeout=None, second_timeout=None):
    """Rank 0 has called [0, 2] and then [0, 1], rank 1 only the second, and rank 2 nothing."""
    set_auto_parallel_context(communi_parallel_mode=NONE)
    connect(backend, new_group([0, 2]), new_group([0, 1]))
    first = new_group([0, 2], timeout=first_timeout)
    second = new_group([0, 1], timeout=second_timeout if get_rank() == 0 else None)
    # Rank 1 calls before rank 0 can time out, or its call would find the group failed.
    calls = [(None, None), start(backend, second) if get_rank() == 1 else (None, None)]
    unordered_barrier()
    return [start(backend, first), start(backend, second)] if get_rank() == 0 else calls


@on_backends(3, may_die=[2], only=["shm", "standin"])
def test_a_call_goes_on_when_the_one_before_it_loses_a_member(backend):
    (_, finish_first), (_, finish_second) = queue_behind_a_late_rank(backend)
    unordered_barrier()
    if get_rank() == 2:
        time.sleep(0.1)
        die()
    finish_second()
    if get_rank() == 0:
        fails(PeerLostError, "rank 2 died", [2], finish_first)


@on_backends(3)
def test_a_call_goes_on_when_the_one_before_it_times_out(backend):
    (_, finish_first), (_, finish_second) = queue_behind_a_late_rank(backend, first_timeout=0.3)
    if get_rank() < 2:
        finish_second()
    if get_rank() == 0:
        fails(CollectiveTimeoutError, "for rank 2; .*in the same order", [2], finish_first)
    unordered_barrier()


@on_backends(3, only=["shm", "standin"])
def test_a_call_goes_on_when_the_group_before_it_is_closed(backend):
    (_, finish_first), (_, finish_second) = queue_behind_a_late_rank(backend)
    unordered_barrier()
    if get_rank() == 2:
        new_group([0, 2]).close()
    else:
        finish_second()
    if get_rank() == 0:
        fails(PeerLostError, "rank 2 closed the group", [2], finish_first)
    unordered_barrier()


@on_backends(3, only=["shm", "standin"])
@pytest.mark.parametrize("hosts", ["aaa", "abc"])
def test_a_queued_call_that_times_out_blames_the_rank_that_the_earlier_call_awaits(
    backend, simulate_hosts, hosts
):
    simulate_hosts(hosts)
    tensors = backend if backend.on_device or hosts == "aaa" else None
    (_, finish_first), (_, finish_second) = queue_behind_a_late_rank(tensors, second_timeout=0.3)
    if get_rank() < 2:
        text = r"rank 0 waited 0.3 s for its turn behind .* \[0, 2\], which waits for rank 2"
        fails(CollectiveTimeoutError, text, [2], finish_second)
    unordered_barrier()
    if get_rank() == 0:
        finish_first()
    elif get_rank() == 2:
        connect(tensors, new_group([0, 2]))


@on_backends(3, only=["shm"])
@pytest.mark.parametrize("how", ["wait", "interrupt"])
def test_abandoning_a_queued_call_leaves_the_earlier_call_running(backend, how):
    (_, finish_first), (task, finish_second) = queue_behind_a_late_rank(backend)
    if get_rank() < 2 and how == "wait":
        call = (lambda: task.wait(0.1)) if get_rank() == 0 else finish_second
        fails(CollectiveTimeoutError, "for its turn", [2], call)
    elif get_rank() == 0:
        with interrupted():
            new_group([0, 1]).barrier()
    elif get_rank() == 1:
        fails(PeerLostError, "rank 0 was interrupted", [0], finish_second)
    unordered_barrier()
    if get_rank() == 0:
        finish_first()
    elif get_rank() == 2:
        connect(backend, new_group([0, 2]))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("hosts", ["aaa", "abc"])
def test_members_blame_the_rank_whose_call_is_still_queued(simulate_hosts, hosts):
    rank = simulate_hosts(hosts)
    set_auto_parallel_context(communi_parallel_mode=NONE)
    first, second = new_group(range(3), channel="1"), new_group(range(3), channel="2")
    connect(None, first, second)
    if rank == 0:
        queued = first.barrier(sync_op=False)
    if rank != 1:
        call = second.barrier(sync_op=False).wait
    unordered_barrier()
    if rank == 1:
        call = new_group(range(3), channel="2", timeout=0.3).barrier
    fails(CollectiveTimeoutError, "waited 0.3 s for rank 0; ", [0], call)
    queued.wait() if rank == 0 else first.barrier()


@on_backends(2, only=["shm", "standin"])
def test_many_calls_finish_in_the_order_in_which_they_were_made(backend):
    set_auto_parallel_context(communi_parallel_mode=NONE)
    groups, choices = [new_group([0, 1], channel=str(n)) for n in range(3)], random.Random(0)
    connect(backend, *groups)
    for _ in range(5):
        calls = [start(backend, choices.choice(groups)) for _ in range(20)]
        awaited = choices.randrange(len(calls))
        with ThreadPoolExecutor(1) as pool:
            last = pool.submit(calls[-1][0].synchronize)
            calls[awaited][0].synchronize()
            assert all(task.is_completed() for task, _ in calls[:awaited])
            last.result()
        for _, finish in calls:
            finish()


@on_standin(2)
def test_on_a_device_the_ordering_blocks_streams_but_not_the_cpu(backend):
    set_auto_parallel_context(communi_parallel_mode=NONE)
    first, second = new_group([0, 1], channel="1"), new_group([0, 1], channel="2")
    connect(backend, first, second)
    early, late, beside = (standin.Stream(backend.device) for _ in range(3))
    with early.held():
        with early:
            first.all_reduce(full(backend, 1))
        with late:
            second.all_reduce(tensor := full(backend, 2))
        with beside:
            _, finish = start(backend, second)
        beside.synchronize()
        time.sleep(0.1)
        assert not late.done()
    with late:
        assert backend.numpy(tensor).tolist() == [4] * 4
    finish()
    del tensor, finish
    orthostrat.shutdown()
    assert live().keys() <= {"allocations"}


@on_standin(2)
def test_captured_calls_neither_wait_nor_are_waited_for(backend):
    set_auto_parallel_context(communi_parallel_mode=NONE)
    first, second = new_group([0, 1], channel="1"), new_group([0, 1], channel="2")
    connect(backend, first, second)
    with standin.Stream(backend.device) as stream:
        tensor = full(backend, 1)
        second.all_reduce(tensor)
        with standin.Stream(backend.device) as early, early.held():
            _, finish = start(backend, first)
            with standin.capture(stream) as graph:
                second.all_reduce(tensor)
        finish()
        connect(backend, first)
        graph.launch()
        assert np.array_equal(backend.numpy(tensor), [4] * 4)
        graph.destroy()
