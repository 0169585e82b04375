"""CPU tensors between simulated hosts, in a job with torch and no MPI."""

import ctypes
import gc
import os
import signal
import sys
import threading
import time
import weakref

import numpy as np
import pytest
from support.backends import Host
from support.devices import full, on_standin
from support.jobs import die, fails, wait_for_ranks
from support.on_mpi import repeat
from support.processes import wait_until

import orthostrat
from orthostrat import (
    BackendError,
    CollectiveTimeoutError,
    MismatchError,
    PeerLostError,
    get_group,
    new_group,
)
from orthostrat._job import gloo

dist = pytest.importorskip("torch.distributed", reason="torch is not installed")


class OnGloo(Host):
    name = reported_name = "gloo"


@pytest.fixture
def join(simulate_hosts, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    return simulate_hosts


def on_hosts(*cases, slow=()):
    """Each case has a letter for each rank's host, and then any other parameters."""
    return [
        pytest.param(*case, marks=[pytest.mark.ranks(len(case[0])), *marks])
        for listed, marks in ((cases, []), (slow, [pytest.mark.slow]))
        for case in listed
    ]


CONFORMANCE = "collectives/test_conformance.py"
ANY_SOURCE = "collectives/test_any_source.py"
REPEATED = on_hosts(
    ("aba", f"{ANY_SOURCE}::test_messages_arrive_with_their_senders"),
    ("aba", "failures/test_failures.py::test_the_member_that_disagrees_is_named_on_every_rank"),
    slow=[
        ("aab", "mpi_backend/test_mpi_conformance.py::messages_of_several_chunks"),
        ("abc", f"{ANY_SOURCE}::test_messages_arrive_with_their_senders"),
        ("ab", CONFORMANCE),
        ("aba", CONFORMANCE),
        ("abcd", CONFORMANCE),
        ("aabab", CONFORMANCE),
        ("abc", f"{ANY_SOURCE}::test_failures_name_their_ranks"),
        ("ab", "failures/test_failures.py::test_counts_and_transfers_that_disagree_name_the_pair"),
        ("aab", "collectives/test_reductions.py::test_16_bit_floats_are_rounded_once"),
        ("ab", "collectives/test_tasks.py::test_threads_work_at_once_on_their_own_channels"),
        ("ab", "collectives/test_tasks.py::test_transfers_finish_in_either_order_of_posting"),
        (
            "aab",
            "collectives/test_tasks.py::"
            "test_a_random_mix_of_blocking_and_posted_calls_keeps_its_order",
        ),
    ],
)


@pytest.mark.parametrize(("hosts", "node"), REPEATED)
def test_the_tests_of_shared_memory_pass(join, tmp_path, hosts, node):
    join(hosts)
    repeat(node, tmp_path, OnGloo)


def listening_ports():
    sockets = set()
    for descriptor in os.scandir("/proc/self/fd"):
        if descriptor.is_symlink() and os.path.exists(descriptor.path):
            sockets.add(os.readlink(descriptor.path))
    with open("/proc/self/net/tcp") as table:
        rows = [line.split() for line in table][1:]
    return [row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets]


def total(group):
    group.all_reduce(tensor := np.array([orthostrat.get_rank() + 1]))
    return tensor[0]


@pytest.mark.ranks(4)
def test_gloo_starts_at_the_first_tensor_and_leaves_nothing_behind(join, tmp_path):
    rank, threads = join("abab"), set(os.listdir("/proc/self/task"))
    world = get_group()
    world.barrier()
    assert world.all_gather_object(rank) == [0, 1, 2, 3]
    assert (world.backend_for(b""), listening_ports()) == ("gloo", [])
    assert total(world) == 10
    assert len(listening_ports()) == 1
    world.all_reduce(tensor := np.arange(700_000.0) + rank)
    assert np.array_equal(tensor, 4 * np.arange(700_000.0) + 6)
    for root in range(4):
        world.broadcast(tensor := np.arange(300_000) * (rank == root), root)
        assert np.array_equal(tensor, np.arange(300_000))
    assert world.all_gather_object(rank) == [0, 1, 2, 3]
    orthostrat.shutdown()
    assert listening_ports() == []
    wait_until(lambda: set(os.listdir("/proc/self/task")) == threads)
    wait_until(lambda: not os.listdir(tmp_path / "store"))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("is_connected", [False, True])
def test_calls_are_compared_even_with_check_off(join, is_connected):
    rank = join("aab")
    orthostrat.init(check=False)
    world = get_group()
    assert not is_connected or total(world) == 6
    tensor = np.zeros(5 if rank == 2 else 4)
    fails(MismatchError, "rank 2 passed", [2], world.all_reduce, tensor)


@pytest.mark.ranks(3, may_die=[2])
def test_a_death_is_named_though_no_member_shares_the_host(join, tmp_path):
    rank, world = join("aab"), get_group()
    assert total(world) == 6
    (tmp_path / f"done{rank}").touch()
    wait_for_ranks(tmp_path, range(3))
    if rank == 2:
        if os.fork() == 0:  # As a data loader's worker does, it outlives its parent.
            wait_for_ranks(tmp_path / "raised", [0, 1])
            os._exit(0)
        die()
    fails(PeerLostError, "rank 2 died, or is cut off", [2], total, world)
    (tmp_path / "raised").mkdir(exist_ok=True)
    (tmp_path / "raised" / f"done{rank}").touch()


@pytest.mark.ranks(3)
def test_a_timeout_names_the_missing_member_and_frees_the_tensor(join, tmp_path):
    rank, world = join("aab"), get_group()
    assert total(world) == 6
    if rank == 2:
        wait_for_ranks(tmp_path, [0, 1])
        return
    tensor = np.zeros(1000)
    references = sys.getrefcount(tensor)
    hasty = world._with_timeout(0.3)
    with pytest.raises(CollectiveTimeoutError) as caught:
        hasty.all_reduce(tensor)
    assert caught.value.culprits == [2]
    del caught
    assert total(new_group([0, 1])) == 3
    (tmp_path / f"done{rank}").touch()
    orthostrat.shutdown()
    assert sys.getrefcount(tensor) == references


@pytest.mark.ranks(2)
def test_gloo_has_let_go_of_an_output_when_its_call_raises(join, tmp_path):
    rank, world = join("ab"), get_group()
    assert total(world) == 3
    if rank == 1:
        wait_for_ranks(tmp_path, [0])
        return
    abort, is_aborted = gloo.Context.abort, threading.Event()

    def abort_slowly(context):
        time.sleep(0.3)
        abort(context)
        is_aborted.set()

    gloo.Context.abort = abort_slowly
    with pytest.raises(CollectiveTimeoutError):
        total(world._with_timeout(0.3))
    assert is_aborted.is_set()
    assert listening_ports() == []
    (tmp_path / "done0").touch()


@pytest.mark.ranks(2)
def test_ctrl_c_ends_a_wait_in_gloo(join, tmp_path):
    rank, world = join("ab"), get_group()
    assert total(world) == 3
    if rank == 1:
        wait_for_ranks(tmp_path, [0])
        fails(PeerLostError, "rank 0", [0], total, world)
        return
    with pytest.raises(KeyboardInterrupt):  # noqa: PT012
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        total(world)
    (tmp_path / "done0").touch()


@pytest.mark.ranks(2)
def test_a_network_that_gloo_cannot_use_is_named(join, monkeypatch):
    rank = join("ab")
    if rank == 1:
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "absent0")
    with pytest.raises(
        BackendError if rank else PeerLostError, match=r"absent0.*GLOO_SOCKET_IFNAME is"
    ):
        total(get_group())


@pytest.mark.slow
@on_standin(2)
def test_a_failed_comparison_of_device_calls_is_not_touched_once_freed(join, backend):
    rank = join("ab")
    orthostrat.init(check=True)
    world = get_group()
    transfer = world.recv if rank else world.send
    transfer(np.zeros(1), 1 - rank)
    tensors = [full(backend, 1, 4 + rank) for _ in range(8)]
    # glibc then fills freed memory with a state that says "held by the backend alone".
    m_perturb = -6
    ctypes.CDLL(None).mallopt(m_perturb, 4)
    with pytest.raises(MismatchError), orthostrat.batch():  # noqa: PT012
        for tensor in tensors:
            transfer(tensor, 1 - rank)
    orthostrat.shutdown()


@pytest.mark.ranks(2)
def test_a_job_that_has_ended_lets_go_of_its_store(join, tmp_path, monkeypatch):
    join("ab")
    monkeypatch.delenv("ORTHOSTRAT_STORE")
    store = dist.FileStore(str(tmp_path / "file"), 2)
    orthostrat.init(store=store)
    assert total(get_group()) == 3
    orthostrat.shutdown()
    remembered = weakref.ref(store)
    del store
    wait_until(lambda: (gc.collect(), remembered())[1] is None)


@pytest.mark.slow
@pytest.mark.ranks(3)
@pytest.mark.parametrize("without", [0, 2])
def test_objects_reach_a_host_that_has_no_torch(join, without):
    rank = join("abc")
    if rank == without:
        sys.modules["torch"] = None
    assert get_group().all_gather_object(rank) == [0, 1, 2]
    if rank != without:
        assert total(new_group(sorted({0, 1, 2} - {without}))) == 5 - without
    get_group().barrier()
