"""Receives from any source, and the other private methods that the torch backend builds on."""

import sys
import threading
import time

import numpy as np
import pytest
from support.backends import on_backends
from support.jobs import die, fails, sync_ranks, wait_for_ranks
from support.mpis import on_mpis
from support.on_mpi import assert_passes

import orthostrat
from orthostrat import BackendError, CollectiveTimeoutError, MismatchError, PeerLostError


def channel(name, **options):
    return orthostrat.new_group(range(orthostrat.get_world_size()), channel=name, **options)


def receive(group, length=1):
    task = group._recv_any(tensor := np.zeros(length))
    task.wait()
    return task._source(), tensor


def each_sender_is_named_and_keeps_its_order(group, receiver):
    senders = [rank for rank in group.ranks if rank != receiver]
    for length in (0, 3, 200_000):
        if group.rank == receiver:
            counts = dict.fromkeys(senders, 0)
            for _ in range(4 * len(senders)):
                source, tensor = receive(group, length)
                assert np.array_equal(tensor, np.full(length, 10.0 * source + counts[source]))
                counts[source] += 1
            assert set(counts.values()) == {4}
        else:
            for number in range(4):
                group.send(np.full(length, 10.0 * group.rank + number), receiver)
        sync_ranks()


def receives_match_in_the_order_of_posting(group):
    tensors = np.zeros((6, 1))
    if group.rank == 1:
        peers = (0, None, 0, None, None, 0)
        tasks = [
            group._recv_any(tensor) if peer is None else group.recv(tensor, peer, sync_op=False)
            for tensor, peer in zip(tensors, peers, strict=True)
        ]
        assert [task._source() for task in tasks] == [None] * 6
    sync_ranks()
    if group.rank == 0:
        for number in range(6):
            group.send(np.full(1, float(number)), 1)
    elif group.rank == 1:
        assert [task.wait() and task._source() for task in reversed(tasks)] == [0] * 6
        assert tensors.ravel().tolist() == [0, 1, 2, 3, 4, 5]


def a_receive_that_nobody_waits_for_goes_on(group):
    """Every rank blocks in its send, and the last round's is to itself."""
    rank, size = group.rank, group.nranks
    for distance in range(1, size + 1):
        task = group._recv_any(tensor := np.zeros(100_000))
        group.send(np.full(100_000, float(rank)), (rank + distance) % size)
        task.wait()
        assert {task._source()} == set(tensor) == {(rank - distance) % size}
        sync_ranks()


def threads_share_the_messages(group):
    if group.rank != 0:
        for number in range(40):
            group.send(np.full(1, 100.0 * group.rank + number), 0)
        return
    found = []

    def drain():
        found.extend([receive(group) for _ in range(40)])

    threads = [threading.Thread(target=drain) for _ in range(group.nranks - 1)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    expected = [(rank, 100 * rank + n) for rank in group.ranks[1:] for n in range(40)]
    assert sorted((source, tensor[0]) for source, tensor in found) == expected


@pytest.mark.ranks(3)
def test_messages_arrive_with_their_senders(world):
    for receiver in world.ranks:
        each_sender_is_named_and_keeps_its_order(channel(f"to {receiver}"), receiver)
    receives_match_in_the_order_of_posting(channel("order"))
    a_receive_that_nobody_waits_for_goes_on(channel("ring"))
    threads_share_the_messages(channel("threads"))
    # Rank 2 has been left half connected with both others, and then the group connects anew.
    channel("order").close()
    a_receive_that_nobody_waits_for_goes_on(channel("order"))


@pytest.mark.ranks(4)
def test_senders_take_turns(world):
    """On shared memory, a send on a connected pair can be seen as soon as it is posted."""
    for _ in range(2):
        if world.rank != 0:
            tasks = [world.send(np.ones(1), 0, sync_op=False) for _ in range(2)]
        world.barrier()
        if world.rank != 0:
            tasks[-1].wait()
        else:
            sources = []
            for _ in range(6):
                sources.append(receive(world)[0])
                time.sleep(0.02)  # The last sender may use this to get its second message ready.
        world.barrier()
    if world.rank == 0:
        assert sorted(sources[:3]) == [1, 2, 3]


@pytest.mark.ranks(3)
def test_failures_name_their_ranks(world, tmp_path):
    group, rank = channel("mismatch"), world.rank
    if rank == 0:
        fails(MismatchError, "float32", [0, 2], receive, group)
    elif rank == 2:
        fails(MismatchError, "float64", [0, 2], group.send, np.ones(1, "float32"), 0)
    sync_ranks()

    group = channel("timeout", timeout=3600)
    group._set_timeout(0.3)
    assert group.timeout == 0.3
    with pytest.raises(ValueError, match="timeout"):
        group._set_timeout(-1)
    group._set_name("renamed")
    if rank == 1:
        text = r"recv\(1 x float64, peer=any\) on group 'renamed' \(channel 'timeout'\).*"
        text += "waited 0.3 s for any of ranks 0, 2 to send"
        with pytest.raises(CollectiveTimeoutError, match=text):
            receive(group)
        (tmp_path / "done1").touch()
    wait_for_ranks(tmp_path, [1])

    group = channel("closed")
    if rank == 1:
        assert {receive(group)[0], receive(group)[0]} == {0, 2}
        sync_ranks()
        fails(PeerLostError, "no member is left .* ranks 0, 2", [0, 2], receive, group)
    else:
        group.send(np.ones(1), 1)
        sync_ranks()
        group.close()
    sync_ranks()


@pytest.mark.ranks(3, may_die=[0])
def test_a_death_fails_only_the_receives_that_nobody_else_can_finish(world):
    named = channel("named")
    world.barrier()
    if world.rank == 0:
        die()
    fails(PeerLostError, "died", [0], channel(f"probe {world.rank}").recv, np.ones(1), 0)
    others = orthostrat.new_group([1, 2])
    if world.rank == 2:
        others.barrier()
        time.sleep(0.2)
        world.send(np.full(1, 7.0), 1)
        return
    first = named._recv_any(np.ones(1))
    fails(PeerLostError, "rank 0 died .* a later receive", [0], named.recv, np.ones(1), 0)
    fails(PeerLostError, "rank 0 died", [0], first.wait)
    others.barrier()
    source, tensor = receive(world)
    assert (source, tensor[0]) == (2, 7)
    fails(PeerLostError, "no member is left", [0, 2], receive, world)


@pytest.mark.slow
@pytest.mark.ranks(3, timeout=60)
def test_waits_are_a_deadlock_only_if_no_member_can_send(world):
    group, rank = channel("slow sender"), world.rank
    # Ranks 0 and 1 wait for each other, for longer than a deadlock takes to be declared.
    if rank == 0:
        assert receive(group)[0] == 2
        group.send(np.ones(1), 1)
    elif rank == 1:
        group.recv(np.ones(1), 0)
    else:
        time.sleep(3.6)
        group.send(np.ones(1), 0)
    sync_ranks()

    with pytest.raises(CollectiveTimeoutError, match=r"deadlock: .*peer=any"):
        receive(channel("nobody sends"))


def the_member_that_is_free_to_send_is_blamed(first_to_time_out, tmp_path):
    """Rank 1 waits for rank 0, which waits for any member."""
    rank = orthostrat.get_rank()
    group = channel("chain", timeout=2 if rank == first_to_time_out else 30)
    sync_ranks()
    text = "timed out: .* for rank 2"
    if rank == 0:
        fails(CollectiveTimeoutError, text, [2], receive, group)
    elif rank == 1:
        fails(CollectiveTimeoutError, text, [2], group.recv, np.ones(1), 0)
    (tmp_path / f"done{rank}").touch()
    wait_for_ranks(tmp_path, [0, 1])
    sync_ranks()


@pytest.mark.slow
@pytest.mark.ranks(3, timeout=60)
def test_a_wait_chain_starts_at_the_receive(tmp_path):
    the_member_that_is_free_to_send_is_blamed(0, tmp_path)


@pytest.mark.slow
@pytest.mark.ranks(3, timeout=60)
def test_a_wait_chain_leads_through_the_receive(tmp_path):
    the_member_that_is_free_to_send_is_blamed(1, tmp_path)


@pytest.mark.slow
@on_mpis()
@pytest.mark.parametrize("hosts", ["aba", "abb"])
def test_failures_across_hosts(mpi, hosts, tmp_path):
    tests = [
        test_failures_name_their_ranks,
        test_a_wait_chain_starts_at_the_receive,
        test_a_wait_chain_leads_through_the_receive,
    ]
    assert_passes(mpi, 3, tests, tmp_path, ORTHOSTRAT_BACKEND="", HOSTS=hosts)


@on_backends(2, only=("standin", "nccl"))
def test_bad_arguments_are_refused(backend):
    world = orthostrat.get_group()
    with pytest.raises(ValueError, match="a CUDA tensor cannot be received from any source"):
        world._recv_any(backend.tensor(np.ones(1)))
    with pytest.raises(ValueError, match="needs a group with another member"):
        orthostrat.new_group([world.rank])._recv_any(np.ones(1))
    with pytest.raises(ValueError, match="peer is -1"):
        world.recv(np.ones(1), -1)
    (task := world.barrier(sync_op=False)).wait()
    with pytest.raises(ValueError, match="only the task of one receive has a source"):
        task._source()


@pytest.mark.ranks(2)
def test_hosts_without_mpi_or_torch_are_refused(simulate_hosts):
    sys.modules["torch"] = None
    simulate_hosts("ab")
    with pytest.raises(BackendError, match="MPI"):
        receive(channel("refused") if orthostrat.get_rank() else channel("refused too"))
    sync_ranks()
