"""Timeouts, lost peers, NCCL's own errors and Ctrl-C, with CUDA tensors."""

import re
import time

import numpy as np
import pytest
import standin
from support.devices import (
    INTERNAL_ERROR,
    OLDEST_AND_NEWEST,
    SYSTEM_ERROR,
    full,
    live,
    on_standin,
    only_value,
    sum_of_ones,
)
from support.jobs import die, sync_ranks
from support.processes import wait_until
from support.timing import interrupted

import orthostrat
from orthostrat import (
    BackendError,
    CollectiveTimeoutError,
    MismatchError,
    PeerLostError,
    new_group,
)

# How far a group has come: each next step blocks in a place of its own.
STAGES = ("unconnected", "connected", "warm")


def prepare(backend, group, stage):
    if stage == "connected":
        group.connect(backend.device)
    if stage == "warm":
        sum_of_ones(backend, group)


@on_standin(3, versions=OLDEST_AND_NEWEST, slow=["standin2.14.3-3"])
@pytest.mark.usefixtures("either_blocking_mode")
def test_a_timeout_names_the_missing_rank_and_the_others_carry_on(backend):
    rank = orthostrat.get_rank()
    for stage in STAGES:
        prepare(backend, new_group(range(3), channel=stage), stage)
        sync_ranks()
        if rank != 2:
            group = new_group(range(3), channel=stage, timeout=0.7)
            with pytest.raises(CollectiveTimeoutError, match=r"all_reduce.*s for rank 2") as first:
                sum_of_ones(backend, group)
            assert first.value.culprits == [2]
            with pytest.raises(CollectiveTimeoutError) as second:
                group.broadcast(full(backend, 1), 0)
            assert str(second.value) == str(first.value)
            wait_until(lambda: not live())
        sync_ranks()
    assert sum_of_ones(backend, new_group(range(3), channel="warm")) == 3


@on_standin(2)
def test_a_synchronous_call_that_times_out_frees_its_stream_and_is_reported(backend, capfd):
    sum_of_ones(backend, new_group([0, 1]))
    group = new_group([0, 1], timeout=0.2)
    if group.rank == 0:
        group.all_reduce(full(backend, 1))
        standin.synchronize(backend.device)
        assert re.search(r"is not valid: \S+: all_reduce\(4 x int32", capfd.readouterr().err)
        with pytest.raises(CollectiveTimeoutError, match=r"call 2 on .* for rank 1"):
            group.all_reduce(full(backend, 1))
    sync_ranks()


@on_standin(3, may_die=[2])
@pytest.mark.usefixtures("either_blocking_mode")
@pytest.mark.parametrize(
    ("stage", "nccl_notices"),
    [*((stage, False) for stage in STAGES), ("connected", True), ("warm", True)],
)
def test_a_death_is_blamed_on_the_dead_rank_and_survivors_regroup(backend, stage, nccl_notices):
    standin.report_lost_peers(nccl_notices)
    world = orthostrat.get_group()
    prepare(backend, world, stage)
    if world.rank != 2:
        new_group([0, 1]).barrier()
    sync_ranks()
    if world.rank == 2:
        die()
    with pytest.raises(PeerLostError, match="rank 2 died") as caught:
        sum_of_ones(backend, world)
    assert caught.value.culprits == [2]
    wait_until(lambda: not live())
    assert sum_of_ones(backend, new_group([0, 1])) == 2


@on_standin(2, may_die=[1])
def test_a_system_error_just_before_a_death_is_blamed_on_the_dead_rank(backend):
    world = orthostrat.get_group()
    sum_of_ones(backend, world)
    if world.rank == 1:
        sync_ranks()
        die()
    task = world.all_reduce(full(backend, 1), sync_op=False)
    polls = standin.counters()["ncclCommGetAsyncError"]
    standin.plant_error("ncclCommGetAsyncError", SYSTEM_ERROR)
    assert not task.is_completed()
    assert standin.counters()["ncclCommGetAsyncError"] > polls
    sync_ranks()
    with pytest.raises(PeerLostError, match="rank 1 died"):
        task.synchronize()


@on_standin(2)
@pytest.mark.parametrize(
    ("symbol", "code", "message"),
    [
        ("ncclCommGetAsyncError", INTERNAL_ERROR, "during the operation with error 3, internal"),
        ("ncclCommGetAsyncError", SYSTEM_ERROR, "during the operation with error 2, unhandled"),
        ("ncclAllReduce", INTERNAL_ERROR, "to start the operation .*: ncclAllReduce: planted"),
        ("ncclGroupEnd", SYSTEM_ERROR, "to start the operation .*: ncclGroupEnd: planted error"),
        ("ncclGetUniqueId", SYSTEM_ERROR, "to make a unique id .*: ncclGetUniqueId: planted"),
        ("cuEventRecord", 700, "cuEventRecord failed with CUDA error 700"),
        ("cuEventQuery", 700, "cuEventQuery failed with CUDA error 700"),
    ],
)
def test_a_library_error_comes_with_its_message_and_reaches_the_peer(
    backend, symbol, code, message
):
    world = orthostrat.get_group()
    if symbol != "ncclGetUniqueId":
        sum_of_ones(backend, world)
    sync_ranks()
    if world.rank == 0:
        standin.plant_error(symbol, code)
        with pytest.raises(BackendError, match=message):
            sum_of_ones(backend, world)
    sync_ranks()
    if world.rank == 1 and symbol != "ncclGetUniqueId":
        with pytest.raises(PeerLostError, match=f"rank 0 left the group: .*{message}"):
            sum_of_ones(backend, world)
    wait_until(lambda: not live())
    assert sum_of_ones(backend, new_group([0, 1])) == 2


@on_standin(2)
def test_the_watchdog_finds_an_asynchronous_error_with_nccls_last_message(backend):
    orthostrat.init(check=False)
    world = orthostrat.get_group()
    sum_of_ones(backend, world)
    # The stand-in, unlike NCCL, turns a mismatch into an asynchronous error.
    task = world.all_reduce(full(backend, 1, 4 + world.rank), sync_op=False)
    wait_until(lambda: not live())
    for ask in (task.is_completed, task.wait, task.synchronize):
        with pytest.raises(orthostrat.Error, match=r"invalid usage: mismatch: rank \d calls"):
            ask()
    assert all("mismatch" in line for line in standin.take_violations())


@on_standin(2)
def test_an_operation_that_a_peer_aborted_fails_even_if_its_kernel_ends(backend):
    # The watchdog may come first and hide the case, so it is tried several times.
    for attempt in range(5):
        group = new_group([0, 1], channel=str(attempt))
        sum_of_ones(backend, group)
        tensor = full(backend, 1)
        if group.rank == 0:
            task = group.all_reduce(tensor, sync_op=False)
            sync_ranks()
            standin.plant_error("ncclCommGetAsyncError", INTERNAL_ERROR)
            with pytest.raises(BackendError):
                task.synchronize()
            sync_ranks()
        else:
            with standin.current_stream(backend.device).held():
                task = group.all_reduce(tensor, sync_op=False)
                assert not task.is_completed()
                time.sleep(0.02)
                sync_ranks()
                sync_ranks()
            standin.synchronize(backend.device)
            with pytest.raises(PeerLostError, match="rank 0 left the group"):
                task.synchronize()


@on_standin(2, versions=OLDEST_AND_NEWEST)
@pytest.mark.usefixtures("either_blocking_mode")
def test_ctrl_c_while_connecting_or_in_a_handshake_fails_the_group(backend):
    for stage in ("unconnected", "connected"):
        group = new_group([0, 1], channel=stage)
        prepare(backend, group, stage)
        if group.rank == 0:
            tensor = full(backend, 1)
            with interrupted():
                group.all_reduce(tensor)
            assert only_value(tensor) == 1
            with pytest.raises(orthostrat.Error, match=r"interrupted|given up"):
                group.all_reduce(tensor)
            wait_until(lambda: not live())
        sync_ranks()
        assert sum_of_ones(backend, new_group([0, 1], channel=stage)) == 2
        new_group([0, 1], channel=stage).close()


@on_standin(2)
def test_ctrl_c_in_synchronize_leaves_the_operation_running(backend):
    world, tensor = orthostrat.get_group(), full(backend, 3)
    sum_of_ones(backend, world)
    if world.rank == 1:
        sync_ranks()
    task = world.all_reduce(tensor, sync_op=False)
    if world.rank == 0:
        with interrupted():
            task.synchronize()
        sync_ranks()
    task.synchronize()
    assert only_value(tensor) == 6


@on_standin(3, may_die=[2])
def test_close_and_shutdown_are_bounded_whatever_the_peers_do(backend, tmp_path):
    world = orthostrat.get_group()
    sum_of_ones(backend, world)
    if world.rank == 2:
        die()
    pair = new_group([0, 1])
    assert sum_of_ones(backend, pair) == 2
    # Rank 1 neither closes nor calls, and stays until rank 0 is through.
    if world.rank == 0:
        world.close()
        task = pair.all_reduce(full(backend, 1), sync_op=False)
        orthostrat.shutdown()
        with pytest.raises(BackendError, match="rank 0 shut down with an operation unfinished"):
            task.synchronize()
        standin.synchronize(backend.device)
        (tmp_path / "through").touch()
    wait_until((tmp_path / "through").exists)


def mismatched_calls(rank):
    odd = rank == 2
    yield lambda group, new: group.all_reduce(new(4 + odd))
    yield lambda group, new: group.all_reduce(new(4, "int32" if odd else "float32"))
    yield lambda group, new: group.all_reduce(new(4), "max" if odd else "sum")
    yield lambda group, new: group.broadcast(new(4), 0) if odd else group.all_reduce(new(4))
    yield lambda group, new: group.broadcast(new(4), int(odd))
    yield lambda group, new: group.all_to_all(
        new(6), new(6), counts=[1, 3, 2] if odd else [2, 2, 2], out_counts=[2, 2, 2]
    )
    if rank < 2:
        yield lambda group, new: group.recv(new(5), 0) if rank else group.send(new(4), 1)


@on_standin(3)
def test_check_finds_the_mismatches_that_shared_memory_finds_in_the_same_words(backend):
    orthostrat.init(check=True)
    world = orthostrat.get_group()
    assert sum_of_ones(backend, world) == 3

    def complaint(call, channel, place):
        with pytest.raises(MismatchError) as caught:
            call(
                new_group(range(3), channel=channel),
                lambda count, dtype="float32": place(np.ones(count, dtype)),
            )
        return str(caught.value).replace(channel, ""), caught.value.culprits

    for index, call in enumerate(mismatched_calls(world.rank)):
        places = {f"host{index}": np.array, f"device{index}": backend.tensor}
        on_host, on_device = [complaint(call, *each) for each in places.items()]
        assert on_device == on_host
    assert standin.counters()["communicators_made"] == 1
    sync_ranks()


@on_standin(2, may_die=[1])
@pytest.mark.parametrize(
    ("peer", "error", "message"),
    [
        ("dies", PeerLostError, "graphs cannot be replayed: rank 1 died"),
        ("closes", PeerLostError, "graphs cannot be replayed: rank 1 closed the group"),
        ("fails", CollectiveTimeoutError, "rank 1 waited 0.3 s for rank 0"),
        ("stays", BackendError, "graphs cannot be replayed: .* error 3, internal"),
    ],
)
def test_a_replay_that_cannot_finish_is_aborted_and_reported(backend, capfd, peer, error, message):
    standin.report_lost_peers(False)
    sum_of_ones(backend, new_group([0, 1]))
    group, tensor = new_group([0, 1], timeout=0.3), full(backend, 1)
    with standin.capture(standin.Stream(backend.device)) as graph:
        group.all_reduce(tensor)
    sync_ranks()
    if group.rank == 1:
        graph.destroy()
        if peer == "dies":
            die()
        if peer == "closes":
            group.close()
        if peer == "fails":
            with pytest.raises(CollectiveTimeoutError):
                group.barrier()
    else:
        graph.launch()
        if peer == "stays":
            standin.plant_error("ncclCommGetAsyncError", INTERNAL_ERROR)
        standin.synchronize(backend.device)
        assert re.search(f"its output is not valid: .*{message}", capfd.readouterr().err)
        # A peer that has left may mean no more than that this rank outlives it.
        assert orthostrat._core._must_exit_with_failure() == (error is not PeerLostError)
        with pytest.raises(error, match=message):
            group.all_reduce(tensor)
        graph.destroy()
    if peer != "dies":
        sync_ranks()
