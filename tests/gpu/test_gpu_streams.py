"""Streams, lifetimes and graphs, with the frameworks' own CUDA tensors and allocators."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.devices import (
    connected_world,  # noqa: F401
    full,
    on_gpus,
    only_value,
    sum_of_ones,
)
from support.gpu_tools import Torch, each_framework
from support.jobs import sync_ranks
from support.processes import wait_until

import orthostrat


@on_gpus(2)
def test_calls_are_ordered_with_the_current_stream(backend, world):
    for framework in each_framework(backend):
        stream, reader = framework.new_stream(), framework.new_stream()
        # The second size is new to NCCL, and so is issued by another thread.
        for count in (4, 1 << 20):
            with framework.using(stream):
                tensor = full(backend, 0, count)
                framework.stall()
                tensor += 3
                world.all_reduce(tensor)
                assert only_value(tensor) == 6

                framework.stall()
                tensor += 1
                task = world.all_reduce(tensor, sync_op=False)
                assert not task.is_completed()
            with framework.using(reader):
                task.wait()
                assert not framework.is_idle(reader)
                assert only_value(tensor) == 14

            with framework.using(stream):
                framework.stall()
                tensor += 1
            world.all_reduce(tensor, stream=stream)
            with framework.using(stream):
                assert only_value(tensor) == 30


@on_gpus(2)
def test_an_asynchronous_call_leaves_the_current_stream_free(backend, world):
    for _ in each_framework(backend):
        tensor, other = full(backend, 3), full(backend, 0)
        if world.rank == 1:
            sync_ranks()
        task = world.all_reduce(tensor, sync_op=False)
        if world.rank == 0:
            other += 1
            assert (only_value(other), task.is_completed()) == (1, False)
            sync_ranks()
        task.wait()
        assert only_value(tensor) == 6


@on_gpus(2)
def test_the_allocator_cannot_reuse_the_tensors_of_a_dropped_task(backend, world):
    for _ in each_framework(backend):
        tensor, out = full(backend, 3), full(backend, 0)
        if world.rank == 1:
            sync_ranks()
        held = weakref.ref(tensor)
        world.all_reduce(tensor, out=out, sync_op=False)
        del tensor
        if world.rank == 0:
            scribbles = [full(backend, -1) for _ in range(8)]
            assert (only_value(scribbles[0]), held() is None) == (-1, False)
            sync_ranks()
        alone = orthostrat.new_group([world.rank])
        wait_until(lambda held=held, alone=alone: alone.barrier() or held() is None)
        assert only_value(out) == 6


@on_gpus(2)
def test_threads_with_no_current_device_and_parameters(backend, world):
    torch = backend.torch
    weights = [torch.nn.Parameter(torch.full((4,), i + 1.0, device="cuda")) for i in range(3)]
    torch.cuda.synchronize()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(world.all_reduce, weights[0]).result()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(orthostrat.new_group([0, 1], channel="new").all_reduce, weights[1]).result()
    # Autograd runs a hook in a thread of its own.
    weights[2].register_post_accumulate_grad_hook(lambda weight: world.all_reduce(weight.grad))
    (5 * weights[2]).sum().backward()
    assert [only_value(x.detach()) for x in (*weights[:2], weights[2].grad)] == [2, 4, 10]
    with pytest.raises(ValueError, match=r"the host.*CUDA device|CUDA device.*the host"):
        world.all_reduce(weights[0], out=np.ones(4, "float32"))


@on_gpus(2)
def test_capture_and_replay(backend, world):
    rank, other = world.rank, orthostrat.new_group([0, 1], channel="other")
    for framework in each_framework(backend):
        tensors = [full(backend, 0) for _ in range(6)]

        def step(tensors=tensors):
            given, total, received, average, *parts = tensors
            world.all_reduce(given, out=total)
            world.all_reduce(total, sync_op=False).wait()
            world.all_reduce(given, "avg", out=average)
            world.all_gather(parts[::-1], given)
            with orthostrat.batch():
                (world if rank else other).send(given)
                (other if rank else world).recv(received)

        step()
        backend.finish()
        replay = framework.capture(step)
        given = tensors[0]
        given += rank
        for value in (2, 4, 6):
            given += 2
            replay()
            expected = [value + rank, 4 * value + 2, value + 1 - rank, value, value + 1, value]
            assert [only_value(tensor) for tensor in tensors] == expected
        del replay


@on_gpus(2)
def test_captured_tasks_are_branches_that_need_not_be_joined(backend, world):
    for framework in each_framework(backend):
        tensors, kept = [full(backend, 0) for _ in range(5)], []

        def step(tensors=tensors, kept=kept):
            given, total, unawaited, beside, after = tensors
            task = world.all_reduce(given, out=total, sync_op=False)
            beside += 1
            task.wait()
            after += total
            kept.append(world.all_reduce(given, out=unawaited, sync_op=False))

        step()
        backend.finish()
        replay = framework.capture(step)
        for tensor, value in zip(tensors, [3, 0, 0, 0, 0], strict=True):
            tensor *= 0
            tensor += value
        for count in (1, 2):
            replay()
            assert [only_value(tensor) for tensor in tensors] == [3, 6, 6, count, 6 * count]
        del replay


@on_gpus(2)
def test_closing_with_a_graph_alive_returns(backend, world):
    ones, total = full(backend, 1), full(backend, 0)
    replay = Torch().capture(lambda: world.all_reduce(ones, out=total))
    for _ in range(3):
        total.zero_()
        replay()
        assert only_value(total) == 2
    world.close()
    again = orthostrat.new_group([0, 1])
    assert sum_of_ones(backend, again) == 2
    del replay
    assert sum_of_ones(backend, again) == 2
