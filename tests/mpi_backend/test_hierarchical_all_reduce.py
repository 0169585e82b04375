"""All-reduce in shared memory inside each host, and by MPI between hosts."""

import contextlib
import ctypes.util
import functools
import os
import platform
import resource
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from support import on_mpi
from support.jobs import fails, sync_ranks
from support.mpis import MPICH, OPENMPI, on_mpis, on_mpis_with, script
from support.processes import limited, state, wait_until
from support.timing import interrupted

import orthostrat
from orthostrat import BackendError, CollectiveTimeoutError, MismatchError, PeerLostError

CHUNK = (2 << 20) // 4
"""In float32 elements."""


def passes(mpi, hosts, tests, tmp_path, **env):
    env = {"ORTHOSTRAT_BACKEND": "", "HOSTS": hosts} | env
    on_mpi.assert_passes(mpi, len(hosts), tests, tmp_path, timeout=60, **env)


def host_of(rank):
    return os.environ["HOSTS"][rank]


def shared_bytes():
    lines = Path("/proc/self/maps").read_text().splitlines()
    spans = (line.split()[0].split("-") for line in lines if "memfd:orthostrat" in line)
    return sum(int(end, 16) - int(start, 16) for start, end in spans)


def open_segments():
    names = []
    for path in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            names.append(os.readlink(path))
    return sum("memfd:orthostrat" in name for name in names)


def noise(rank, length):
    return np.random.default_rng(rank).random(length, "float32") / np.float32(3 + rank)


def sum_host_by_host(ranks, length):
    """Its bits differ from those of a sum in any other order."""
    shares = {}
    for rank in ranks:
        shares.setdefault(host_of(rank), []).append(noise(rank, length))
    return functools.reduce(np.add, (functools.reduce(np.add, each) for each in shares.values()))


def sums_go_host_by_host_in_the_members_order(world):
    rank, size = world.rank, world.nranks
    for ranks in (world.ranks, [*range(size - 1, 1, -1), 0, 1]):
        group = orthostrat.new_group(ranks, keep_order=True)
        for length in (1, 1001, 63 << 8, 50_001, CHUNK, 2 * CHUNK + 1):
            expected, given = sum_host_by_host(ranks, length), noise(rank, length)
            group.all_reduce(given, "avg", out=(out := np.empty_like(given)))
            assert np.array_equal(out, expected / np.float32(size))
            group.all_reduce(given, sync_op=False).wait()
            assert np.array_equal(given, expected)
        assert not np.array_equal(expected, sum(noise(each, length) for each in ranks))
        assert group.stats().calls == 12


def memory_is_taken_once_and_given_back(world):
    world.connect()
    orthostrat.new_group(world.ranks, channel="all are linked").all_reduce(np.ones(1))
    before, files = shared_bytes(), open_segments()
    for _ in range(2):
        world = orthostrat.new_group(world.ranks)
        world.all_reduce(np.ones(1))
        taken = shared_bytes() - before
        assert bool(taken) == (os.environ["HOSTS"].count(host_of(world.rank)) > 1)
        world.all_reduce(tensor := np.ones(5 * CHUNK, "float32"))
        assert (shared_bytes() - before, set(np.unique(tensor))) == (taken, {world.nranks})
        world.close()
        assert (shared_bytes(), open_segments()) == (before, files)


def asking_for_mpi_shares_no_memory():
    orthostrat.init("mpi")
    orthostrat.get_group().all_reduce(tensor := np.ones(1001))
    assert set(tensor) == {orthostrat.get_world_size()}
    assert shared_bytes() < 4 * CHUNK


def one_host_that_asks_for_mpi_decides_for_all():
    """Open MPI does not pass ORTHOSTRAT_BACKEND on to other hosts unless it is told to."""
    orthostrat.init("mpi" if os.environ["ORTHOSTRAT_HOST_ID"] == "b" else None)
    orthostrat.get_group().all_reduce(tensor := np.ones(1001))
    assert set(tensor) == {3}
    assert shared_bytes() < 4 * CHUNK


def a_node_local_wait_progresses_the_users_messages(tmp_path):
    """With a store, nothing else of ours calls MPI meanwhile. Rank 2 is not its host's leader."""
    orthostrat.init(store=tmp_path)
    world, comm = orthostrat.get_group(), sys.modules["mpi4py.MPI"].COMM_WORLD
    world.all_reduce(np.ones(1))
    for receiver, sender in ((2, 1), (0, 2)):
        message = np.full(1 << 18, world.rank)
        request = comm.Irecv(message, sender) if world.rank == receiver else None
        if world.rank == sender:
            wait_until((tmp_path / f"posted{receiver}").exists)
            comm.Ssend(message, receiver)
        elif request:
            (tmp_path / f"posted{receiver}").touch()
        world.all_reduce(tensor := np.ones(1))
        assert tensor[0] == 3
        if request:
            request.Wait()
            assert set(message) == {sender}


def an_average_ignores_one_ranks_rounding_mode(world):
    libm, toward_zero = ctypes.CDLL(ctypes.util.find_library("m")), 0xC00
    tensor = noise(world.rank, 1001)
    libm.fesetround(toward_zero if world.rank == 0 and platform.machine() == "x86_64" else 0)
    world.all_reduce(tensor, "avg")
    libm.fesetround(0)
    assert np.array_equal(tensor, sum_host_by_host(world.ranks, 1001) / np.float32(world.nranks))


@on_mpis_with("hosts", ["abbab", "cbabcab", "baaca"], quick={"baaca": MPICH})
def test_sums_are_right_for_members_in_any_order_and_number(mpi, hosts, tmp_path):
    tests = [sums_go_host_by_host_in_the_members_order, memory_is_taken_once_and_given_back]
    passes(mpi, hosts, tests, tmp_path)


def is_hierarchical(ranks, length):
    group, before = orthostrat.new_group(ranks), shared_bytes()
    if group.is_member():
        group.all_reduce(tensor := np.ones(length, "float32"))
        assert set(np.unique(tensor)) == {len(ranks)}
    return orthostrat.get_group().broadcast_object(shared_bytes() - before > 4 * CHUNK, 0)


def the_hierarchy_is_skipped_where_it_cannot_help(world):
    """On hosts that have 2, 1, 1... members, or 9 and 1."""
    world.barrier()
    assert not is_hierarchical([0, 9], CHUNK)
    assert not is_hierarchical(range(10), 1001)
    assert is_hierarchical(range(10), CHUNK + 1) == (host_of(2) != host_of(0))
    assert is_hierarchical([*range(8), 9], 1)


@on_mpis_with("hosts", ["aabcdefghi", "aaaaaaaaab"], quick={})
def test_the_flat_all_reduce_is_used_where_a_hierarchy_cannot_help(mpi, hosts, tmp_path):
    passes(mpi, hosts, [the_hierarchy_is_skipped_where_it_cannot_help], tmp_path)


@on_mpis(slow=[MPICH, OPENMPI])
def test_every_type_and_reduction_and_tasks(mpi, tmp_path):
    tests = [
        "collectives/test_conformance.py::test_all_reduce",
        "collectives/test_conformance.py::test_bitwise_reductions",
        "collectives/test_any_source.py::test_messages_arrive_with_their_senders",
        "collectives/test_conformance.py::test_many_tasks_in_flight",
        "collectives/test_reductions.py::test_16_bit_floats_are_rounded_once",
        "collectives/test_reductions.py::test_integers_wrap_but_their_average_is_exact",
        "collectives/test_tasks.py::test_a_random_mix_of_blocking_and_posted_calls_keeps_its_order",
        an_average_ignores_one_ranks_rounding_mode,
        a_dropped_task_goes_on_by_itself,
        memory_that_is_not_aligned,
        asking_for_mpi_shares_no_memory,
        one_host_that_asks_for_mpi_decides_for_all,
        a_node_local_wait_progresses_the_users_messages,
    ]
    passes(mpi, "aba", tests, tmp_path)


def a_dropped_task_goes_on_by_itself(world):
    world.all_reduce(np.ones(2 * CHUNK), out=(out := np.zeros(2 * CHUNK)), sync_op=False)
    wait_until(lambda: out.min() == out.max() == 3)
    world.barrier()


def memory_that_is_not_aligned(world):
    tensor = np.zeros(8 * 1001 + 1, "uint8")[1:].view("float64")
    tensor[:] = np.arange(1001) + world.rank
    world.all_reduce(tensor, "avg")
    assert np.array_equal(tensor, np.arange(1001) + 1)


def checking_passes_every_kind_of_call_that_agrees(world):
    world.all_gather(out := np.zeros(6), np.full(world.rank + 1, world.rank, "d"), counts=[1, 2, 3])
    assert out.tolist() == [0, 1, 1, 2, 2, 2]
    assert world.all_gather_object(world.rank) == [0, 1, 2]
    world.all_reduce(tensor := noise(world.rank, CHUNK + 1))
    assert np.array_equal(tensor, sum_host_by_host(world.ranks, CHUNK + 1))
    # All three calls look alike but for their counts.
    counts = [1, 2, 3] if world.rank != 1 else [2, 2, 3]
    given = np.ones(counts[world.rank])
    text = "rank 0 sends 1 elements to rank 1, which expects 2"
    fails(MismatchError, text, [0, 1], world.all_gather, np.ones(sum(counts)), given, counts=counts)


@on_mpis(slow=[OPENMPI])
def test_checking_gives_the_messages_of_shared_memory(mpi, tmp_path):
    tests = [
        "failures/test_failures.py::test_the_member_that_disagrees_is_named_on_every_rank",
        checking_passes_every_kind_of_call_that_agrees,
    ]
    passes(mpi, "aba", tests, tmp_path)


# Faults, on hosts "aab". Messages stay small, so that MPI finishes them and the job ends well.


def connected(channel, timeout=None, has_memory=True):
    """A handle with that timeout on a group that is connected already."""
    group = orthostrat.new_group(range(3), channel=channel)
    group.all_reduce(np.ones(1)) if has_memory else group.connect()
    sync_ranks()
    return orthostrat.new_group(range(3), channel=channel, timeout=timeout)


def a_missing_member_is_named_on_both_hosts(world):
    for missing, has_memory in ((0, False), (1, True), (2, True)):
        group = connected(f"without {missing}", 0.2, has_memory)
        if world.rank != missing:
            text = f"s for rank {missing}"
            fails(CollectiveTimeoutError, text, [missing], group.all_reduce, np.ones(1))
        sync_ranks()


def a_stopped_node_local_rank_is_named(world):
    group = connected("stopped", 0.2)
    pid = world.broadcast_object(os.getpid(), 1)
    if world.rank == 1:
        os.kill(pid, signal.SIGSTOP)
    else:
        wait_until(lambda: state(pid) == "T")
        fails(CollectiveTimeoutError, "rank 1 does not answer", [1], group.all_reduce, np.ones(1))
        orthostrat.new_group([0, 2]).barrier()
        os.kill(pid, signal.SIGCONT)
    sync_ranks()


def a_node_local_rank_that_closes_is_lost(world):
    for closer, has_memory in ((0, False), (1, True)):
        group = connected(f"closed by {closer}", has_memory=has_memory)
        if world.rank == closer:
            group.close()
        else:
            fails(PeerLostError, f"rank {closer} closed", [closer], group.all_reduce, np.ones(1))
        sync_ranks()


def ctrl_c_ends_a_node_local_wait(world):
    group = connected("interrupted")
    if world.rank == 0:
        with interrupted():
            group.all_reduce(np.ones(1))
    elif world.rank == 2:
        fails(PeerLostError, "rank 0 was interrupted", [0], group.all_reduce, np.ones(1))
    sync_ranks()


def a_node_local_mismatch_is_noticed_without_checking():
    orthostrat.init(check=False)
    world = orthostrat.get_group()
    group = connected("unchecked")
    tensor = np.ones(4, "int32" if world.rank == 1 else "float32")
    fails(MismatchError, "how they differ.: ranks 0, 1", [0, 1], group.all_reduce, tensor)
    assert set(tensor) == {1}
    sync_ranks()


def a_host_without_memory_fails_the_group(world):
    group = connected("short", has_memory=False)
    if world.rank == 0:
        with limited(resource.RLIMIT_FSIZE, 1 << 20), pytest.raises(BackendError, match="shared"):
            group.all_reduce(np.ones(1))
    else:
        fails(PeerLostError, "rank 0 left .* shared memory", [0], group.all_reduce, np.ones(1))
    sync_ranks()
    connected("short").all_reduce(tensor := np.ones(1))
    assert tensor[0] == 3


@on_mpis(slow=[OPENMPI])
def test_faults_name_their_culprits(mpi, tmp_path):
    tests = [
        a_missing_member_is_named_on_both_hosts,
        a_stopped_node_local_rank_is_named,
        a_node_local_rank_that_closes_is_lost,
        ctrl_c_ends_a_node_local_wait,
        a_node_local_mismatch_is_noticed_without_checking,
        a_host_without_memory_fails_the_group,
    ]
    passes(mpi, "aab", tests, tmp_path)


@on_mpis(slow=[OPENMPI])
def test_a_large_call_that_is_given_up_halfway_leaves_other_groups_working(mpi):
    """Rank 1 posts and then stops. Whether MPI is left with unfinished work is its own affair."""
    code = """
    import signal
    from support.processes import state, wait_until
    rank = int(os.environ.get("PMI_RANK") or os.environ["OMPI_COMM_WORLD_RANK"])
    os.environ["ORTHOSTRAT_HOST_ID"] = "aab"[rank]
    assert total(get_group()) == 3
    pid, tensor = get_group().broadcast_object(os.getpid(), 1), np.zeros(1 << 23)
    task = get_group().all_reduce(tensor, sync_op=False) if rank == 1 else None
    if rank == 1:
        os.kill(pid, signal.SIGSTOP)
    else:
        wait_until(lambda: state(pid) == "T")
        with pytest.raises(CollectiveTimeoutError) as caught:
            new_group(range(3), timeout=0.2).all_reduce(tensor)
        culprits = caught.value.culprits
        del tensor, caught
        say(culprits, total(new_group([0, 2])))
        os.kill(pid, signal.SIGCONT)
    say(total(new_group(range(3), channel="after")))
    new_group(range(3), channel="after").barrier()
    """
    result = mpi.run(3, "-c", script(code))
    assert sorted(result.stdout.splitlines()) == ["3.0"] * 3 + ["[1] 2.0"] * 2, result.stderr
