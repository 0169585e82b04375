"""Members agree on which communicator a call belongs to, across failures and closes."""

import os
import resource
import signal
import time

import numpy as np
import pytest
from support.processes import limited
from support.timing import interrupted, once_blocked

import orthostrat
from orthostrat import get_group, new_group

pytestmark = pytest.mark.ranks(2, timeout=60)


@pytest.mark.parametrize("late", [0, 1])
@pytest.mark.parametrize("connected", [False, True])
def test_a_late_members_call_never_joins_the_next_communicator(connected, late):
    world, group = get_group(), new_group([0, 1], channel="steps", timeout=0.2)
    (new_group([0, 1], channel="steps") if connected else world).barrier()
    if world.rank == late:
        world.barrier()
    with pytest.raises(orthostrat.CollectiveTimeoutError) as caught:
        group.all_reduce(np.array([1]))
    assert caught.value.culprits == [late]
    total = np.array([10])
    task = new_group([0, 1], channel="steps").all_reduce(total, sync_op=False)
    if world.rank != late:
        world.barrier()
    task.wait()
    assert total[0] == 20


@pytest.mark.parametrize("first", [0, 1])
def test_an_interrupted_first_call_is_reported_to_a_member_that_comes_later(first):
    world, group = get_group(), new_group([0, 1], channel="first")
    world.barrier()
    if world.rank == first:
        with interrupted():
            group.barrier()
    world.barrier()
    if world.rank != first:
        with pytest.raises(orthostrat.PeerLostError, match=f"rank {first} was interrupted"):
            group.barrier()
    world.barrier()


def test_handles_still_share_one_communicator_after_a_close():
    a, b, c, d = (new_group([0, 1], channel="shared", timeout=20) for _ in range(4))
    a.barrier()
    a.close()
    task = (b, c)[a.rank].barrier(sync_op=False)
    b.close()
    assert task.is_completed()
    with pytest.raises(orthostrat.MismatchError):
        c.all_reduce(np.ones(1 + c.rank))
    with pytest.raises(orthostrat.MismatchError):
        d.barrier()


@pytest.mark.ranks(8, timeout=120)
def test_closing_straight_after_connecting_is_no_loss():
    for _ in range(20):
        with new_group(range(8), channel="brief") as group:
            group.connect()
        assert get_group().all_gather_object(group.rank) == list(range(8))
        orthostrat.shutdown()


def test_a_signal_handler_can_close_the_group_whose_call_it_interrupts(tmp_path):
    group, total = get_group(), np.ones(1)
    group.barrier()

    def close(*_):
        (tmp_path / "closing").touch()
        group.close()

    if group.rank == 0:
        signal.signal(signal.SIGALRM, close)
        once_blocked(lambda: os.kill(os.getpid(), signal.SIGALRM))
    while group.rank == 1 and not (tmp_path / "closing").exists():
        time.sleep(0.01)
    group.all_reduce(total)
    assert total[0] == 2


def test_a_moment_without_descriptors_fails_only_the_group_that_needed_one():
    world, group = get_group(), new_group([0, 1], channel="starved")
    world.barrier()
    lowest_free = os.dup(0)
    os.close(lowest_free)
    with (
        limited(resource.RLIMIT_NOFILE, lowest_free + 100 * (world.rank == 0)),
        pytest.raises(orthostrat.Error, match="Too many open files"),
    ):
        group.barrier()
    assert new_group([0, 1], channel="starved").all_gather_object(world.rank) == [0, 1]
    assert world.all_gather_object(world.rank) == [0, 1]
