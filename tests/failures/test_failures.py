"""Members that disagree, never call or die: which rank gets which error, and what still works."""

import os
import pickle
import re
import signal
import time

import numpy as np
import pytest
from support.backends import on_backends
from support.jobs import die, fails
from support.processes import wait_until

import orthostrat
from orthostrat import CollectiveTimeoutError, MismatchError, PeerLostError


@on_backends(3)
def test_the_member_that_disagrees_is_named_on_every_rank(backend):
    orthostrat.init(check=backend.on_device or None)

    def t(length=4, dtype="float32"):
        return backend.tensor(np.ones(length, dtype))

    for field, usual, odd, found in [
        ("shape", lambda g: g.all_reduce(t((2, 3))), lambda g: g.all_reduce(t((3, 2))), r"\(3, 2"),
        ("size", lambda g: g.all_reduce(t()), lambda g: g.all_reduce(t(5)), "passed 5 elements"),
        ("size", lambda g: g.all_reduce(t(10**5)), lambda g: g.all_reduce(t(0)), "passed 0 el"),
        ("size", lambda g: g.reduce(t(), 0), lambda g: g.reduce(t(10**6), 0), "passed 1000000"),
        ("element type", lambda g: g.all_reduce(t()), lambda g: g.all_reduce(t(4, "i")), "int32"),
        ("reduction", lambda g: g.all_reduce(t()), lambda g: g.all_reduce(t(), "max"), "op=max"),
        ("operation", lambda g: g.all_reduce(t()), lambda g: g.broadcast(t(), 0), "broadcast"),
        ("operation", lambda g: g.all_reduce(t()), lambda g: g.reduce(t(), 0), "called reduce"),
        ("root", lambda g: g.broadcast(t(), 0), lambda g: g.broadcast(t(), 2), "root=2"),
        ("root", lambda g: g.broadcast_object(1, 0), lambda g: g.broadcast_object(1, 1), "root=1"),
        ("operation", lambda g: g.barrier(), lambda g: g.all_gather_object(1), "gather_object"),
    ]:
        group = orthostrat.new_group(range(3), channel="grads")
        group.broadcast(t(), 0)
        number = r"\d" if backend.on_device else "2"
        text = (
            rf"call {number} on group \(channel 'grads'\) \[0, 1, 2\], rank {group.rank}: the "
            f"members disagree on the {field}.*: ranks 0, 1 .*; rank 2 .*{found}"
        )
        fails(MismatchError, text, [2], odd if group.rank == 2 else usual, group)


@on_backends(2)
def test_counts_and_transfers_that_disagree_name_the_pair(backend):
    orthostrat.init(check=backend.on_device or None)
    rank = orthostrat.get_rank()

    def t(length, dtype="float32"):
        return backend.tensor(np.ones(length, dtype))

    def exchange(expected):
        counts, out_counts = [([1, 3], [1, 2]), ([2, 2], expected)][rank]
        return lambda g: g.all_to_all(
            t(sum(out_counts)), t(4), counts=counts, out_counts=out_counts
        )

    def transfer(sent, received):
        return lambda g: g.recv(received) if rank else g.send(sent)

    flow = "rank 0 sends {} elements to rank 1, which expects {}".format
    for call, text in [
        (exchange([2, 2]), flow(3, 2)),
        (exchange([2, 3]), flow(3, 2)),  # The totals agree.
        (lambda g: g.all_gather([t(3 + rank), t(1)], t([3, 1][rank])), flow(3, 4)),
        (lambda g: g.scatter(t(2 - rank), [t(2), t(5)], 0), flow(5, 1)),
        (lambda g: g.gather([t(2), t(1)], t(3 - 2 * rank), 1), flow(3, 2)),
        (lambda g: g.reduce_scatter(t(2), [t(2), t(3 - rank)]), flow(3, 2)),
        (transfer(t(4), t(5)), flow(4, 5)),
        (transfer(t(10**6), t(0)), flow(10**6, 0)),
        (transfer(t(4), t(4, "int32")), "rank 0 passed float32; rank 1 passed int32"),
        (transfer(t((2, 3)), t((3, 2))), r"rank 0 passed shape \(2, 3\); rank 1 .* \(3, 2\)"),
        (lambda g: g.all_reduce(t(rank)), "rank 0 passed 0 elements; rank 1 passed 1"),
    ]:
        fails(MismatchError, text, [0, 1], call, orthostrat.new_group([0, 1]))
    text = "rank 1 sends 2 elements to rank 1, which expects 1"
    fails(MismatchError, text, [1], exchange([3, 1]), orthostrat.new_group([0, 1]))


@pytest.mark.ranks(3)
def test_a_failure_is_repeated_by_its_group_alone():
    world, same = orthostrat.get_group(), orthostrat.new_group(range(3))
    other = orthostrat.new_group(range(3), channel="other")
    tensor = np.full(2 + (world.rank == 1), 7)
    first = fails(MismatchError, "size", [1], world.all_reduce, tensor)
    assert set(tensor) == {7}
    for call in (
        world.barrier,
        same.connect,
        lambda: same.send(tensor, 0, sync_op=False),
        lambda: orthostrat.get_group().all_gather_object(1),
    ):
        fails(MismatchError, re.escape(str(first)), [1], call)
    copy = pickle.loads(pickle.dumps(first))
    assert (type(copy), copy.args, copy.culprits) == (MismatchError, first.args, [1])

    fresh = orthostrat.new_group(range(3))
    for group in (other, fresh, orthostrat.get_group(fresh.id)):
        assert group.all_gather_object(group.rank) == [0, 1, 2]
    fails(MismatchError, "size", [1], world.barrier)


@pytest.mark.ranks(4)
def test_fresh_handles_work_after_every_failure():
    for turn in range(60):
        group, odd = orthostrat.new_group(range(4)), turn % 4
        for _ in range(turn % 3):
            group.all_reduce(total := np.ones(1))
            assert total[0] == 4
        fails(MismatchError, "size", [odd], group.all_reduce, np.ones(1 + (group.rank == odd)))


@pytest.mark.ranks(2)
def test_tasks_behind_a_failure_fail_too(capfd):
    group = orthostrat.get_group()
    gate = orthostrat.new_group([0, 1], channel="gate")
    if group.rank == 0:
        good, bad = (group.all_reduce(np.ones(1), sync_op=False) for _ in range(2))
        behind = group.recv(np.ones(1), sync_op=False)
        group.barrier(sync_op=False)
        gate.barrier()
        for call in (behind.wait, bad.synchronize, bad.is_completed):
            fails(MismatchError, "call 2", [0, 1], call)
        assert good.wait()
        assert "failed in the background" in capfd.readouterr().err
    else:
        gate.barrier()
        group.all_reduce(np.ones(1))
        fails(MismatchError, "call 2", [0, 1], group.all_reduce, np.ones(2))


@pytest.mark.ranks(3)
def test_a_bystander_is_told_which_call_failed():
    group = orthostrat.get_group()
    group.barrier()
    if group.rank == 2:
        text = r": barrier.*expects 2; that was in \w+\(. x uint8, peer=.\), call 1 of rank . at "
        fails(MismatchError, text, [0, 1], group.barrier)
    else:
        call = group.recv if group.rank else group.send
        fails(MismatchError, "expects 2", [0, 1], call, bytearray(1 + group.rank), 1 - group.rank)


@pytest.mark.ranks(4)
def test_the_jobs_timeout_reaches_fused_groups_and_an_override_affects_only_its_handle():
    orthostrat.init(timeout=0.5)
    axes = [("dp", 2, orthostrat.DPGroup), ("cp", 2, orthostrat.DPGroup)]
    strategy = orthostrat.OrthogonalStrategy(axes, {"both": ["dp", "cp"]})
    fused, patient = (
        strategy.fused_strategy_group("both").group,
        orthostrat.new_group(range(4), channel="patient", timeout=60),
    )
    assert (fused.timeout, strategy.group("dp").timeout, patient.timeout) == (0.5, 0.5, 60)
    orthostrat.new_group(range(4), timeout=60).barrier()
    if fused.rank != 3:
        fails(CollectiveTimeoutError, r"waited 0.5 s for rank 3;", [3], fused.barrier)
    patient.barrier()
    assert (fused.timeout, orthostrat.get_group().timeout) == (0.5, 0.5)
    # The latecomer learns at once that the others gave up.
    fails(CollectiveTimeoutError, "0.5 s for rank 3;", [3], fused.barrier)


@pytest.mark.ranks(8)
def test_a_skipped_call_is_reported_by_the_rank_that_waits():
    layout, world = orthostrat.Layout({"pp": 2, "dp": 2, "tp": 2}), orthostrat.get_group()
    members, total = layout.group_of(world.rank, "dp"), np.array([world.rank])
    orthostrat.new_group(members).all_reduce(total)
    assert world.all_gather_object(total[0]) == [2, 4, 2, 4, 10, 12, 10, 12]
    if world.rank == 7:
        hasty = orthostrat.new_group(members, timeout=0.2)
        fails(
            CollectiveTimeoutError, "rank 7 waited 0.2 s for rank 5", [5], hasty.all_reduce, total
        )
    elif world.rank != 5:
        orthostrat.new_group(members).all_reduce(total)
    world.barrier()


@pytest.mark.ranks(2)
def test_blocking_sends_that_face_each_other_name_both_ranks():
    for size in (4, 64 << 20):
        orthostrat.new_group([0, 1], channel="gate").barrier()
        group = orthostrat.new_group([0, 1], channel=str(size), timeout=0.3)
        text = r"rank (0 waited 0.3 s for rank 1|1 waited 0.3 s for rank 0) to receive"
        with pytest.raises(CollectiveTimeoutError, match=text):
            group.send(bytes(size))
    orthostrat.get_group().barrier()


@pytest.mark.ranks(2)
def test_a_tasks_timeout_fails_the_group():
    world, group = orthostrat.get_group(), orthostrat.new_group([0, 1], channel="late")
    group.barrier()
    if group.rank == 0:
        task = group.barrier(sync_op=False)
        fails(CollectiveTimeoutError, "waited 0.05 s for rank 1", [1], task.wait, 0.05)
    world.barrier()
    fails(CollectiveTimeoutError, "waited 0.05 s for rank 1", [1], group.barrier)


@pytest.mark.ranks(2)
def test_a_rank_that_never_starts_is_a_timeout(tmp_path):
    if os.environ["RANK"] == "0":
        orthostrat.init(timeout=0.1)
        fails(CollectiveTimeoutError, "rank 1 has not joined", [1], orthostrat.get_group().barrier)
        (tmp_path / "over").touch()
    wait_until((tmp_path / "over").exists)


@pytest.mark.parametrize(
    "victim",
    [pytest.param(rank, marks=pytest.mark.ranks(3, may_die=[rank], timeout=60)) for rank in (0, 2)],
)
def test_a_death_is_reported_without_the_timeout_and_survivors_go_on(victim):
    world, unused = orthostrat.get_group(), orthostrat.new_group(range(3), channel="unused")
    pairs = orthostrat.new_group(range(3), channel="pairs")
    world.barrier()
    if world.rank == victim:
        time.sleep(0.05)
        die()
    for call in (world.barrier, unused.barrier, lambda: pairs.recv(bytearray(1), victim)):
        fails(PeerLostError, f"rank {victim} died", [victim], call)
    survivors, total = orthostrat.new_group({0, 1, 2} - {victim}), np.ones(1)
    survivors.all_reduce(total)
    assert total[0] == 2
    # One closes everything, and the other just returns.
    if survivors.rank == 0:
        for group in (world, unused, pairs, survivors):
            group.close()


@pytest.mark.ranks(2, may_die=[1], timeout=60)
def test_a_death_in_the_middle_of_a_large_call():
    world, tensor = orthostrat.get_group(), np.ones(1 << 22, "float32")

    def work():
        while True:
            world.all_reduce(tensor, "max")

    world.barrier()
    if world.rank == 1:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_REAL, 0.05)
    fails(PeerLostError, "rank 1 died while rank 0 was waiting", [1], work)


@pytest.mark.parametrize("how", ["close", "shutdown"])
@pytest.mark.ranks(2, timeout=60)
def test_a_member_that_leaves_is_lost_but_its_last_call_counts(how, tmp_path):
    group, tensor = orthostrat.get_group(), np.arange(100_000) * orthostrat.get_rank()
    group.broadcast(tensor, 1)
    assert tensor[-1] == 99_999
    if group.rank == 1:
        group.close() if how == "close" else orthostrat.shutdown()
    else:
        fails(PeerLostError, "rank 1 .*shut down", [1], group.barrier)
        (tmp_path / "over").touch()
    wait_until((tmp_path / "over").exists)


@pytest.mark.ranks(2, timeout=60)
def test_shutdown_does_not_wait_for_a_peer_that_never_calls(tmp_path):
    group = orthostrat.get_group()
    group.barrier()
    if group.rank == 0:
        task = group.barrier(sync_op=False)
        orthostrat.shutdown()
        with pytest.raises(orthostrat.BackendError, match="shut down with an operation unfinished"):
            task.wait()
        (tmp_path / "over").touch()
    else:
        wait_until((tmp_path / "over").exists)
        fails(PeerLostError, "rank 0 left the group", [0], group.barrier)


def test_the_classes_of_errors():
    for error, bases in {
        orthostrat.StrategyError: (ValueError, AssertionError),
        orthostrat.BackendError: (RuntimeError,),
        MismatchError: (orthostrat.CollectiveError, RuntimeError),
        PeerLostError: (orthostrat.CollectiveError,),
        CollectiveTimeoutError: (orthostrat.CollectiveError, TimeoutError),
    }.items():
        assert all(issubclass(error, base) for base in (orthostrat.Error, *bases))
    timeout = CollectiveTimeoutError("late")
    timeout.culprits = [3]
    assert pickle.loads(pickle.dumps(timeout)).culprits == [3]
