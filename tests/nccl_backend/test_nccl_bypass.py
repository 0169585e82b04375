"""Between hosts, barriers and objects leave the store for NCCL once a group has connected GPUs."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import standin
from support.devices import (
    OLDEST_AND_NEWEST,
    SYSTEM_ERROR,
    full,
    on_standin,
    only_value,
    sum_of_ones,
)
from support.jobs import die
from support.processes import wait_until

import orthostrat
from orthostrat import (
    CollectiveTimeoutError,
    Layout,
    MismatchError,
    PeerLostError,
    new_group,
)


@pytest.fixture
def rank(backend, monkeypatch, tmp_path):
    rank = int(os.environ["RANK"])
    monkeypatch.setenv("ORTHOSTRAT_HOST_ID", "abb"[rank])
    monkeypatch.setenv("ORTHOSTRAT_STORE", str(tmp_path / "store"))
    return rank


def launches(call):
    """How many all-reduces the call makes on NCCL. With none, it has gone through the store."""
    before = standin.counters()["ncclAllReduce"]
    call()
    return standin.counters()["ncclAllReduce"] - before


def bypassing(backend, **options):
    group = new_group(range(3), **options)
    sum_of_ones(backend, group)
    group.barrier()
    assert launches(group.barrier) == 1
    return group


def on_another_thread(call):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(call).result()


@on_standin(3, versions=OLDEST_AND_NEWEST, slow=["standin2.14.3-3"])
def test_objects_of_any_size_arrive(backend, rank):
    unconnected = new_group(range(3), channel="cpu")
    group = bypassing(backend)
    for sizes in ([0, 0, 0], [1, 7, 30], [5, (1 << 20) + 3, 9]):
        sent = [np.random.default_rng(size).bytes(size) for size in sizes]
        received = []
        assert launches(lambda: received.extend(group.all_gather_object(sent[rank]))) >= 6  # noqa: B023
        assert received == sent
        for root in range(3):
            assert group.broadcast_object(sent[rank], root) == sent[root]
    unconnected.barrier()
    assert launches(unconnected.barrier) == 0
    assert group.stats().calls > 24
    orthostrat.verify()
    made = standin.counters()["communicators"]
    group.close()
    wait_until(lambda: standin.counters()["communicators"] == made - 2)


@pytest.mark.parametrize("text", ["barrier", pytest.param("root=1", marks=pytest.mark.slow)])
@on_standin(3)
def test_the_store_names_a_mismatch(backend, rank, text):
    group = bypassing(backend)
    calls = {
        "barrier": lambda: group.barrier() if rank == 2 else group.all_gather_object(1),
        "root=1": lambda: group.broadcast_object(1, int(rank == 2)),
    }
    with pytest.raises(MismatchError, match=f"rank 2 .*{text}") as caught:
        calls[text]()
    assert caught.value.culprits == [2]


@pytest.mark.slow
@on_standin(3)
def test_other_threads_and_tasks_launch_nothing(backend, rank):
    group = bypassing(backend)
    for call in (
        lambda: on_another_thread(group.barrier),
        lambda: group.barrier(sync_op=False).wait(),
    ):
        assert launches(call) == 0
        group.barrier()
        assert launches(group.barrier) == 1


@pytest.mark.parametrize("odd", [pytest.param(0, marks=pytest.mark.slow), 2])
@on_standin(3)
def test_one_member_on_another_thread_recalls_all(backend, rank, odd, tmp_path):
    group, other = bypassing(backend), bypassing(backend, channel="other")
    launched = standin.counters()["ncclAllReduce"]

    def announce_launch():
        wait_until(lambda: standin.counters()["ncclAllReduce"] > launched)
        (tmp_path / f"launched{rank}").touch()

    if rank == odd:
        wait_until(lambda: len(list(tmp_path.glob("launched*"))) == 2)
        assert on_another_thread(lambda: group.all_gather_object(rank)) == [0, 1, 2]
        assert standin.counters()["ncclAllReduce"] == launched
    else:
        threading.Thread(target=announce_launch).start()
        assert group.all_gather_object(rank) == [0, 1, 2]
    for each in (group, other, group):
        assert launches(each.barrier) == 0
        assert sum_of_ones(backend, each) == 3
    orthostrat.verify()


@pytest.mark.slow
@on_standin(3)
def test_cpu_and_cuda_calls_are_still_ordered_separately(backend, rank):
    """Rank 0's barrier comes after an all-reduce that rank 1 makes only after its own."""
    group, tensor = bypassing(backend), full(backend, 1)
    hasty = group._with_timeout(8)
    if rank == 0:
        group.all_reduce(tensor, sync_op=False)
        hasty.barrier()
    else:
        group.barrier()
        group.all_reduce(tensor)
    orthostrat.verify()
    assert only_value(tensor) == 3


@pytest.mark.slow
@on_standin(3)
def test_a_missing_member_is_named(backend, rank, tmp_path):
    group = bypassing(backend)
    if rank == 1:
        wait_until((tmp_path / "over").exists)
    else:
        with pytest.raises(CollectiveTimeoutError, match=r": barrier.., call 3 on group") as caught:
            group._with_timeout(1).barrier()
        assert caught.value.culprits == [1]
        (tmp_path / "over").touch()
    fresh = new_group(range(3), channel="fresh")
    assert sum_of_ones(backend, fresh) == 3
    assert fresh.all_gather_object(rank) == [0, 1, 2]


@pytest.mark.slow
@pytest.mark.parametrize("leave", ["close", "_abort"])
@on_standin(3)
def test_a_member_that_leaves_is_named(backend, rank, leave):
    group = bypassing(backend)
    new_group(range(3), channel="start").barrier()
    if rank == 0:
        getattr(group, leave)()
    else:
        with pytest.raises(PeerLostError) as caught:
            group.barrier()
        assert caught.value.culprits == [0]
    new_group(range(3), channel="end").barrier()


def check_saves_are_allowed(folder):
    orthostrat.verify()
    orthostrat.save_sharded(folder / "saved", {"w": (np.arange(6.0), (None,))}, Layout({"dp": 3}))


@pytest.mark.slow
@pytest.mark.parametrize("failing", ["ncclCommInitRankConfig", "ncclAllReduce"])
@on_standin(3)
def test_a_control_link_that_cannot_connect_is_done_without(backend, rank, failing, tmp_path):
    group = new_group(range(3))
    sum_of_ones(backend, group)
    standin.plant_error(failing, SYSTEM_ERROR)
    for _ in range(3):
        assert group.all_gather_object(rank) == [0, 1, 2]
    assert launches(group.barrier) == 0
    check_saves_are_allowed(tmp_path)


@pytest.mark.slow
@on_standin(3)
def test_a_receive_may_stay_pending_over_a_barrier(backend, rank, tmp_path):
    group, tensor = bypassing(backend), full(backend, rank)
    if rank < 2:
        (group.recv if rank else group.send)(tensor, 1 - rank)
    task = group.recv(tensor, 0, sync_op=False) if rank == 1 else None
    group.barrier()
    if rank == 0:
        group.send(full(backend, 7), 1)
    if task:
        task.wait()
        assert only_value(tensor) == 7
    assert sum_of_ones(backend, group) == 3
    check_saves_are_allowed(tmp_path)


@on_standin(3)
def test_only_the_training_threads_saves_use_nccl(backend, rank, tmp_path):
    sum_of_ones(backend, new_group(range(3)))
    layout, weights = Layout({"dp": 3}), {"w": (np.arange(6.0), (None,))}

    def save():
        orthostrat.save_sharded(tmp_path / "saved", weights, layout, replace=True)

    for _ in range(2):
        save()
        assert launches(save) > 0
        before = standin.counters()
        on_another_thread(save)
        called = {name for name in standin.counters() - before if name.startswith("nccl")}
        assert called <= {"ncclCommGetAsyncError"}  # That is the watchdog's.
    weights["w"][0][:] = 0
    orthostrat.load_sharded(tmp_path / "saved", weights, layout)
    assert weights["w"][0].tolist() == list(range(6))


@pytest.mark.slow
@on_standin(3, may_die=[2])
def test_a_member_that_dies_is_named(backend, rank, tmp_path):
    group = bypassing(backend)
    new_group(range(3), channel="start").barrier()
    if rank == 2:
        wait_until(lambda: len(list(tmp_path.glob("started*"))) == 2)
        die()
    (tmp_path / f"started{rank}").touch()
    with pytest.raises(PeerLostError) as caught:
        group.all_gather_object(rank)
    assert caught.value.culprits == [2]


@pytest.mark.slow
@on_standin(3)
def test_a_group_that_moves_to_gloo_stays_there(backend, rank):
    pytest.importorskip("torch")
    group, total = bypassing(backend), np.ones(2)
    group.all_reduce(total)
    for _ in range(2):
        assert launches(group.barrier) == 0
    assert total.tolist() == [3, 3]
