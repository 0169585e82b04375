"""communi_parallel_mode: which groups' collectives may run at the same time."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import standin
from support import on_mpi
from support.backends import on_backends
from support.devices import die, full, interrupted, live, on_standin
from support.jobs import fails
from support.mpis import MPICH, needs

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


def meet():
    """A barrier of all ranks that takes no turn."""
    group = new_group(range(orthostrat.get_world_size()), channel="meet")
    ParallelContext()._attach(group)
    group.barrier()


def start(backend, group):
    """An all-reduce, or without a back end a barrier. Returns the task and what awaits it."""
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
    meet()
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
    meet()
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
def test_a_later_call_overtakes_unless_groups_take_turns(backend):
    check_the_order_of_completion(backend)


@needs(MPICH)
def test_the_same_on_mpi(tmp_path):
    on_mpi.assert_passes(MPICH, 3, [check_the_order_of_completion], tmp_path)


@on_backends(4, only=["shm", "standin"])
def test_only_groups_that_span_hosts_take_turns_under_same_server(backend, pose):
    pose("aabb")
    carrier = backend if backend.on_device else None
    near, far, other = new_group([0, 1]), new_group([0, 2]), new_group([0, 3])
    set_auto_parallel_context(communi_parallel_mode=SAME_SERVER)
    assert_order(carrier, far, other, overtakes=False)
    assert_order(carrier, far, near, overtakes=True)
    assert_order(carrier, near, far, overtakes=True)
    set_auto_parallel_context(communi_parallel_mode=ALL)
    assert_order(carrier, far, other, overtakes=True)


@on_backends(4, only=["shm"])
def test_a_context_governs_the_groups_that_it_makes_and_no_others(backend, tmp_path):
    context = ParallelContext(
        parallel_mode="hybrid_parallel",
        communi_parallel_mode=NONE,
        group_ckpt_save_file=tmp_path / "groups.json",
    )
    strategy = context.build_strategy({"fused": ["mp"]}, mp=2)
    meet()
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
def test_sends_and_receives_take_no_turn(backend):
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
    meet()
    if get_rank() == 0:
        finish()
    else:
        connect(backend, group)


def queue_behind_a_late_rank(backend, first_timeout=None, second_timeout=None):
    """Rank 0 has called [0, 2] and then [0, 1], rank 1 only the second, and rank 2 nothing."""
    set_auto_parallel_context(communi_parallel_mode=NONE)
    connect(backend, new_group([0, 2]), new_group([0, 1]))
    meet()
    first = new_group([0, 2], timeout=first_timeout)
    second = new_group([0, 1], timeout=second_timeout if get_rank() == 0 else None)
    return [
        start(backend, group) if get_rank() in callers else (None, None)
        for group, callers in [(first, [0]), (second, [0, 1])]
    ]


@on_backends(3, may_die=[2], only=["shm", "standin"])
def test_a_call_goes_on_when_the_one_before_it_loses_a_member(backend):
    (_, finish_first), (_, finish_second) = queue_behind_a_late_rank(backend)
    meet()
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
    meet()


@on_backends(3, only=["shm", "standin"])
def test_a_call_goes_on_when_the_group_before_it_is_closed(backend):
    (_, finish_first), (_, finish_second) = queue_behind_a_late_rank(backend)
    meet()
    if get_rank() == 2:
        new_group([0, 2]).close()
    else:
        finish_second()
    if get_rank() == 0:
        fails(PeerLostError, "rank 2 closed the group", [2], finish_first)
    meet()


@on_backends(3, only=["shm", "standin"])
@pytest.mark.parametrize("hosts", ["aaa", "abc"])
def test_a_call_that_times_out_in_line_blames_whom_the_first_awaits(backend, pose, hosts):
    pose(hosts)
    carrier = backend if backend.on_device or hosts == "aaa" else None
    (_, finish_first), (_, finish_second) = queue_behind_a_late_rank(carrier, second_timeout=0.3)
    if get_rank() < 2:
        text = r"rank 0 waited 0.3 s for its turn behind .* \[0, 2\], which waits for rank 2"
        fails(CollectiveTimeoutError, text, [2], finish_second)
    meet()
    if get_rank() == 0:
        finish_first()
    elif get_rank() == 2:
        connect(carrier, new_group([0, 2]))


@on_backends(3, only=["shm"])
@pytest.mark.parametrize("how", ["wait", "interrupt"])
def test_giving_up_in_line_leaves_the_first_call_running(backend, how):
    (_, finish_first), (task, finish_second) = queue_behind_a_late_rank(backend)
    if get_rank() < 2 and how == "wait":
        call = (lambda: task.wait(0.1)) if get_rank() == 0 else finish_second
        fails(CollectiveTimeoutError, "for its turn", [2], call)
    elif get_rank() == 0:
        with interrupted():
            new_group([0, 1]).barrier()
    elif get_rank() == 1:
        fails(PeerLostError, "rank 0 was interrupted", [0], finish_second)
    meet()
    if get_rank() == 0:
        finish_first()
    elif get_rank() == 2:
        connect(backend, new_group([0, 2]))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("hosts", ["aaa", "abc"])
def test_members_blame_the_rank_that_holds_its_call_back(pose, hosts):
    rank = pose(hosts)
    set_auto_parallel_context(communi_parallel_mode=NONE)
    first, second = new_group(range(3), channel="1"), new_group(range(3), channel="2")
    connect(None, first, second)
    if rank == 0:
        held_up = first.barrier(sync_op=False)
    if rank != 1:
        call = second.barrier(sync_op=False).wait
    meet()
    if rank == 1:
        call = new_group(range(3), channel="2", timeout=0.3).barrier
    fails(CollectiveTimeoutError, "waited 0.3 s for rank 0; ", [0], call)
    held_up.wait() if rank == 0 else first.barrier()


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
def test_on_a_device_turns_hold_up_streams_but_not_the_host(backend):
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
