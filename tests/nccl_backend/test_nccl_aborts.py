"""Aborting a communicator while a thread is blocked in NCCL or in the driver."""

import ctypes

import pytest
import standin
from support.devices import (
    OLDEST_AND_NEWEST,
    full,
    live,
    on_standin,
    sum_of_ones,
)
from support.jobs import sync_ranks
from support.processes import wait_until

import orthostrat
from orthostrat import CollectiveTimeoutError, new_group


@on_standin(2, versions=OLDEST_AND_NEWEST)
def test_a_blocked_call_is_revoked_before_its_communicator_is_freed(backend):
    new_group([0, 1]).connect(backend.device)
    sync_ranks()
    if orthostrat.get_rank() == 0:
        with pytest.raises(CollectiveTimeoutError):
            new_group([0, 1], timeout=0.2).all_reduce(full(backend, 1))
        wait_until(lambda: not live())
        assert standin.counters()["ncclCommRevoke"] == (orthostrat.nccl.version() >= 22807)
    sync_ranks()


@on_standin(2)
def test_a_communicator_with_a_graph_is_not_revoked(backend):
    tensor = full(backend, 1)
    sum_of_ones(backend, new_group([0, 1]))
    with standin.capture(standin.Stream(backend.device)) as graph:
        new_group([0, 1]).all_reduce(tensor)
    sync_ranks()
    if orthostrat.get_rank() == 0:
        with pytest.raises(CollectiveTimeoutError):
            new_group([0, 1], timeout=0.2).broadcast(tensor, 0)
        wait_until(lambda: standin.counters()["ncclCommAbort"])
    graph.destroy()
    sync_ranks()


@on_standin(2, timeout=60)
@pytest.mark.parametrize("blocked", ["watchdog", pytest.param("caller", marks=pytest.mark.slow)])
def test_a_timeout_aborts_even_if_the_driver_blocks_whoever_polls(backend, blocked):
    group = new_group([0, 1])
    sum_of_ones(backend, group)
    sync_ranks()
    if group.rank == 0:
        standin.block_queries(True)
        task = new_group([0, 1], timeout=0.2).all_reduce(full(backend, 1), sync_op=False)
        if blocked == "watchdog":
            standin.synchronize(backend.device)
        with pytest.raises(CollectiveTimeoutError, match="CUDA driver has not returned"):
            task.synchronize()
        wait_until(lambda: not live())
    sync_ranks()
    if group.rank == 1:
        with pytest.raises(CollectiveTimeoutError, match="CUDA driver has not returned"):
            sum_of_ones(backend, group)
    sync_ranks()


@pytest.mark.slow
@on_standin(2, timeout=60)
def test_a_joined_group_is_aborted_too_if_the_driver_blocks(backend, join, tmp_path):
    group = join(timeout=5)
    sum_of_ones(backend, group)
    if group.rank == 0:
        standin.block_queries(True)
        with pytest.raises(CollectiveTimeoutError, match="CUDA driver has not returned"):
            sum_of_ones(backend, group)
        (tmp_path / "aborted").touch()
    wait_until((tmp_path / "aborted").exists)


@pytest.mark.slow
@on_standin(2, timeout=60)
def test_a_blocked_driver_aborts_nothing_while_an_operation_is_within_its_timeout(backend):
    patient, hasty = new_group([0, 1]), new_group([0, 1], channel="hasty")
    for group in (patient, hasty):
        sum_of_ones(backend, group)
    standin.block_queries(True)
    stream = standin.current_stream(backend.device)
    stream.delay(3)
    tasks = [patient.all_reduce(full(backend, 1), sync_op=False)]
    hasty = new_group([0, 1], channel="hasty", timeout=0.2)
    tasks.append(hasty.all_reduce(full(backend, 1), sync_op=False))
    for task in tasks:
        task.synchronize()


@on_standin(2)
def test_nccl_gets_a_large_stack_where_threads_have_small_ones(backend):
    """As under `ulimit -s unlimited`."""
    libc, attributes = ctypes.CDLL(None), ctypes.create_string_buffer(128)
    assert libc.pthread_attr_init(attributes) == 0
    assert libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(2 << 20)) == 0
    assert libc.pthread_setattr_default_np(attributes) == 0
    assert sum_of_ones(backend, orthostrat.get_group()) == 2
