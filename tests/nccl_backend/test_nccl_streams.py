"""Streams, tensor lifetimes and graphs. The stand-in also reports any use that nothing orders."""

import ctypes
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import standin
from support.devices import (
    OLDEST_AND_NEWEST,
    connected_world,  # noqa: F401
    each_flavour,
    full,
    live,
    on_standin,
    only_value,
    sum_of_ones,
)
from support.jobs import sync_ranks
from support.processes import wait_until
from support.timing import interrupted

import orthostrat

# A tensor with DLPack alone cannot say which stream its framework is on.
NAMING_A_STREAM = ("exchange", "interface")
PER_THREAD = 2


@on_standin(2)
def test_a_synchronous_call_is_queued_on_the_current_stream(backend, world):
    stream = standin.Stream(backend.device)
    for _ in each_flavour(backend, NAMING_A_STREAM):
        with stream, standin.default_stream(backend.device).held():
            tensor = full(backend, 0)
            waits = standin.counters()["cuStreamWaitEvent"]
            with stream.held():
                tensor.copy_from(full(backend, 3))
                world.all_reduce(tensor)
                assert not stream.done()
            assert only_value(tensor) == 6
            assert standin.counters()["cuStreamWaitEvent"] == waits


@on_standin(2)
def test_a_first_call_of_its_size_is_ordered_too(backend, world):
    with standin.Stream(backend.device) as stream:
        with stream.held():
            tensor = full(backend, 3, 1000)
            world.all_reduce(tensor)
        assert only_value(tensor) == 6


@on_standin(2)
def test_an_asynchronous_call_follows_the_current_stream_and_runs_beside_it(backend, world):
    for flavour in each_flavour(backend):
        handle = None if flavour in NAMING_A_STREAM else 0
        with standin.Stream(backend.device, handle=handle) as stream:
            with stream.held():
                tensor = full(backend, 3)
                task = world.all_reduce(tensor, sync_op=False)
                assert not task.is_completed()
            task.synchronize()
            assert task.is_completed()
            assert only_value(tensor) == 6

            # Rank 1 comes late. Rank 0's stream carries on until it is told to wait.
            if world.rank == 1:
                sync_ranks()
            task = world.all_reduce(tensor, sync_op=False)
            if world.rank == 0:
                stream.synchronize()
                assert task.wait() is True
                assert (task.is_completed(), stream.done()) == (False, False)
                sync_ranks()
            task.wait()
            assert only_value(tensor) == 12


@on_standin(2)
def test_wait_orders_whichever_stream_is_current(backend, world):
    for _ in each_flavour(backend, NAMING_A_STREAM):
        readers = [standin.Stream(backend.device) for _ in range(2)]
        with standin.default_stream(backend.device).held():
            tensor = full(backend, 3)
            task = world.all_reduce(tensor, sync_op=False)
            for reader in readers:
                with reader:
                    task.wait()
                assert not reader.done()
        for reader in readers:
            with reader:
                assert only_value(tensor) == 6


@on_standin(2, versions=OLDEST_AND_NEWEST)
@pytest.mark.parametrize("blocking", ["1", "0"])
def test_calls_run_on_the_stream_that_is_passed(backend, monkeypatch, blocking):
    monkeypatch.setenv("NCCL_COMM_BLOCKING", blocking)
    world, side = orthostrat.get_group(), standin.Stream(backend.device)
    per_thread = standin.Stream(backend.device, handle=PER_THREAD)
    for _ in each_flavour(backend):
        for stream, name in [(side, side), (side, side.handle), (per_thread, PER_THREAD)]:
            with stream:
                tensor = full(backend, 0)
            with stream.held():
                with stream:
                    tensor.fill(3)
                world.all_reduce(tensor, stream=name)
                world.all_reduce(tensor, stream=name, sync_op=False).wait()
            with stream:
                assert only_value(tensor) == 12
            world.all_reduce(full(backend, 0), sync_op=False).synchronize()
    with pytest.raises(TypeError, match="stream must be a CUDA stream or its handle, not str"):
        world.all_reduce(tensor, stream="default")


@on_standin(2)
def test_a_tensor_with_only_dlpack_runs_on_the_default_stream(backend, world):
    stream = standin.Stream(backend.device)
    backend.flavour = "dlpack"
    with stream, stream.held():
        tensor = full(backend, 3)
        world.all_reduce(tensor)
    assert only_value(tensor) == 6
    with stream:
        out = standin.empty(4, "int32", backend.device, "exchange")
        with pytest.raises(ValueError, match=r"different CUDA streams.*pass it as stream="):
            world.all_reduce(tensor, out=out)
        world.all_reduce(tensor, out=out, stream=stream)
        assert only_value(out) == 12


@on_standin(2)
def test_any_thread_may_use_any_device_and_keeps_its_context(backend):
    rank = orthostrat.get_rank()
    assert standin.load().cuda.cuInit(0) == 0

    def current_context():
        context = ctypes.c_void_p()
        assert standin.load().cuda.cuCtxGetCurrent(ctypes.byref(context)) == 0
        return context.value

    def work(index):
        group, device = orthostrat.new_group([0, 1], channel=str(index)), 2 + 2 * index + rank
        before = current_context()
        for step in range(10):
            parts = [standin.empty(4, "int32", device) for _ in range(2)][::-1]
            tensor = standin.empty(4, "int32", device, standin.FLAVOURS[index]).fill(step + rank)
            group.all_reduce(tensor, sync_op=False).wait()
            group.all_gather(parts, tensor)
            assert [only_value(part) for part in parts] == [2 * step + 1] * 2
        assert current_context() == before

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))
    with standin.context(rank):
        work(0)


def is_released(reference):
    """Any call lets go of what the device has finished with."""
    orthostrat.new_group([orthostrat.get_rank()]).barrier()
    return reference() is None


@on_standin(2)
def test_tensors_outlive_a_dropped_task_until_the_device_is_done(backend, world):
    stream = standin.current_stream(backend.device)
    for _ in each_flavour(backend):
        tensor, out = full(backend, 3), full(backend, 0)
        held = weakref.ref(tensor)
        with stream.held():
            world.all_reduce(tensor, out=out, sync_op=False)
            del tensor
            assert not is_released(held)
        wait_until(lambda held=held: is_released(held))
        assert only_value(out) == 6


@on_standin(2)
def test_a_kept_task_releases_its_tensors_once_it_is_seen_to_be_finished(backend, world):
    tensor = full(backend, 3)
    held, task = weakref.ref(tensor), world.all_reduce(tensor, sync_op=False)
    del tensor
    task.synchronize()
    assert held() is None


@on_standin(2)
def test_waiting_on_the_calls_own_stream_releases_tensors_whose_allocator_follows_it(
    backend, world
):
    side = standin.Stream(backend.device)
    for flavour in each_flavour(backend, NAMING_A_STREAM):
        tensor, out = full(backend, 3), full(backend, 0)
        held, later = weakref.ref(tensor), standin.Stream(backend.device)
        with standin.current_stream(backend.device).held():
            task = world.all_reduce(tensor, out=out, sync_op=False)
            del tensor
            with side:
                task.wait()
            assert not is_released(held)
            task.wait()
            assert is_released(held) == (flavour == "exchange")
            with later:
                task.wait()
            assert not later.done()
        with later:
            assert only_value(out) == 6


@on_standin(2)
def test_a_synchronous_call_holds_tensors_unless_their_allocator_follows_its_stream(backend, world):
    side, out = standin.Stream(backend.device), full(backend, 0)
    for flavour, stream in [("exchange", None), ("exchange", side), ("dlpack", None)]:
        for dropped_is_out in (False, True):
            backend.flavour = flavour
            tensor = full(backend, 3)
            held = weakref.ref(tensor)
            standin.synchronize(backend.device)
            with (stream or standin.current_stream(backend.device)).held():
                if dropped_is_out:
                    world.all_reduce(out, out=tensor, stream=stream)
                else:
                    world.all_reduce(tensor, out=out, stream=stream)
                del tensor
                assert is_released(held) == (flavour == "exchange" and stream is None)
            wait_until(lambda held=held: is_released(held))
            assert only_value(out) == 6


@on_standin(2)
def test_tensors_outlive_a_failure_until_the_device_is_done(backend):
    group = orthostrat.new_group([0, 1], timeout=20)
    sum_of_ones(backend, group)
    if group.rank == 0:
        tensor = full(backend, 3)
        held = weakref.ref(tensor)
        with standin.current_stream(backend.device).held():
            task = orthostrat.new_group([0, 1], timeout=0.1).all_reduce(tensor, sync_op=False)
            del tensor
            with pytest.raises(orthostrat.CollectiveTimeoutError):
                task.synchronize()
            del task
            wait_until(lambda: standin.counters()["ncclCommAbort"])
            assert not is_released(held)
        wait_until(lambda: is_released(held))
    sync_ranks()


@on_standin(2, versions=OLDEST_AND_NEWEST)
def test_capture_and_replay(backend, world):
    rank, other = world.rank, orthostrat.new_group([0, 1], channel="other")
    stream, side = standin.Stream(backend.device), standin.Stream(backend.device)
    for _ in each_flavour(backend, NAMING_A_STREAM):
        given, total, copied, received = (full(backend, 0) for _ in range(4))
        parts = [full(backend, 0) for _ in range(2)][::-1]

        def step(given=given, total=total, copied=copied, received=received, parts=parts):
            world.all_reduce(given, out=total)
            task = world.all_reduce(total, sync_op=False)
            task.is_completed()  # In a capture it is, and wait() must order `side` all the same.
            with side:
                task.wait()
                copied.copy_from(total)
            standin.current_stream(backend.device).wait_stream(side)
            world.all_gather(parts, given)
            with orthostrat.batch():
                (world if rank else other).send(given)
                (other if rank else world).recv(received)

        step()
        standin.synchronize(backend.device)
        with standin.capture(stream) as graph:
            step()
        assert only_value(total) == 0
        for value in (1, 5, 9):
            given.fill(value + rank)
            graph.launch()
            assert only_value(copied) == 2 * (2 * value + 1)
            assert [only_value(part) for part in parts] == [value, value + 1]
            assert only_value(received) == value + 1 - rank
        graph.destroy()
    world.close()
    other.close()
    assert live() == {}


@on_standin(2)
def test_work_from_before_a_capture_does_not_invalidate_it(backend, world):
    tensor, stream = full(backend, 1), standin.Stream(backend.device)
    with standin.default_stream(backend.device).held():
        task = world.all_reduce(tensor, sync_op=False)
        with standin.capture(stream) as graph:
            queries = standin.counters()["cuEventQuery"]
            wait_until(lambda: standin.counters()["cuEventQuery"] > queries)
            with pytest.raises(ValueError, match="began outside its capture"):
                task.wait()
        graph.destroy()
    task = world.all_reduce(tensor, sync_op=False)
    standin.synchronize(backend.device)
    with standin.capture(stream) as graph:
        task.wait()
    graph.destroy()
    assert only_value(tensor) == 4


@on_standin(2)
def test_closing_with_a_graph_alive_returns_and_finishes_when_the_graph_goes(backend, world):
    ones, total = full(backend, 1), full(backend, 0)
    with standin.capture(standin.Stream(backend.device)) as graph:
        world.all_reduce(ones, out=total)
    for _ in range(3):
        total.fill(0)
        graph.launch()
        assert only_value(total) == 2
    if world.rank == 0:
        world.close()
    else:
        with interrupted():
            world.close()
    assert live()["communicators"] == 1
    graph.destroy()
    wait_until(lambda: not live())

    # A teardown that outlasted its wait must not cut later waits short.
    again = orthostrat.new_group([0, 1])
    assert sum_of_ones(backend, again) == 2
    again.close()
    assert live() == {}
