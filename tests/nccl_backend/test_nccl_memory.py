"""Device memory of our own: scratch, and the buffers of training."""

import gc

import numpy as np
import pytest
import standin
from support.devices import (
    connected_world,  # noqa: F401
    each_flavour,
    full,
    live,
    on_standin,
    only_value,
)
from support.jobs import sync_ranks
from support.processes import wait_until

import orthostrat


def calls_with_scratch(backend, group):
    """Each is a function that makes the call, and checks its result."""
    rank = group.rank

    def gather(sync_op=True):
        parts = [full(backend, -1) for _ in range(2)][::-1]
        if task := group.all_gather(parts, full(backend, rank), sync_op=sync_op):
            task.wait()
        assert [only_value(part) for part in parts] == [0, 1]

    def scatter():
        parts, out = [full(backend, 10 - i) for i in range(2)][::-1], full(backend, -1)
        group.reduce_scatter(out, parts)
        assert only_value(out) == 2 * (9 + rank)

    def average():
        tensor = backend.tensor(np.full(5, 200 + 2 * rank, "uint8"))
        group.all_reduce(tensor, "avg")
        assert only_value(tensor) == 201

    return gather, lambda: gather(sync_op=False), scatter, average


@on_standin(2)
def test_scratch_comes_from_the_frameworks_cache_when_that_fills_the_device(backend, world):
    standin.fill_device(True)
    for call in calls_with_scratch(backend, world):
        call()


@on_standin(2)
@pytest.mark.parametrize("check", [None, True])
def test_a_call_that_finds_no_scratch_raises_and_can_be_made_again(backend, check):
    orthostrat.init(check=check)
    world = orthostrat.get_group()
    for _ in each_flavour(backend, ["interface"]):
        for call in calls_with_scratch(backend, world):
            if world.rank == 0:
                standin.fill_device(True)
                with pytest.raises(MemoryError, match=r"no room for \d+ bytes.*nothing was sent"):
                    call()
                standin.fill_device(False)
            call()
    orthostrat.verify()
    assert "allocations" not in live()


@on_standin(2)
def test_scratch_is_freed_when_the_group_cannot_connect(backend):
    backend.flavour = "interface"
    if orthostrat.get_rank() == 0:
        gather, *_ = calls_with_scratch(backend, orthostrat.new_group([0, 1], timeout=0.1))
        with pytest.raises(orthostrat.CollectiveTimeoutError):
            gather()
        assert standin.counters()["cuMemAllocFromPoolAsync"] == 1
        assert "allocations" not in live()
    sync_ranks()


def sharded_parameters(backend, world):
    """They hold buffers on the device, and are garbage that only the collector frees."""
    parameter, gradient = (backend.tensor(np.ones(6)) for _ in range(2))
    sharded = orthostrat.ShardedParameters([parameter], [gradient], world, op="sum")
    sharded.reduce()
    orthostrat.verify()
    cycle = [sharded]
    cycle.append(cycle)
    assert live()["allocations"] > 0


@on_standin(2)
@pytest.mark.parametrize("during", ["capture", "receive"])
def test_collecting_a_buffer_neither_spoils_a_capture_nor_waits_for_a_receive(backend, during):
    world, tensor = orthostrat.new_group([0, 1], timeout=10), full(backend, 1)
    (world.send if world.rank else world.recv)(tensor)
    gc.disable()
    sharded_parameters(backend, world)
    if during == "capture":
        with standin.capture(standin.Stream(backend.device)) as graph:
            gc.collect()
        graph.destroy()
    elif world.rank == 0:
        alone, weights = orthostrat.new_group([0]), [backend.tensor(np.ones(6)) for _ in range(2)]
        task = world.recv(tensor, sync_op=False)
        gc.collect()
        assert live()["allocations"] > 0
        # Nor do new buffers wait for the free that was put off.
        orthostrat.ShardedParameters(weights[:1], weights[1:], alone, op="sum")
        sync_ranks()
        task.synchronize()
    else:
        sync_ranks()
        world.send(tensor)
        gc.collect()
    wait_until(lambda: "allocations" not in live())
