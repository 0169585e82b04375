"""Asynchronous calls in a CUDA graph, which run beside the capturing stream until `wait`."""

import numpy as np
import pytest
import standin
from support.devices import (
    OLDEST_AND_NEWEST,
    connected_world,  # noqa: F401
    full,
    on_standin,
    only_value,
)
from support.jobs import sync_ranks
from support.processes import wait_until

import orthostrat


def captured(backend, step):
    step()
    standin.synchronize(backend.device)
    with standin.capture(standin.Stream(backend.device)) as graph:
        step()
    return graph


@on_standin(2, versions=OLDEST_AND_NEWEST, slow=["standin2.14.3-2"])
@pytest.mark.parametrize("call", ["all_reduce", "exchange"])
def test_work_between_a_call_and_its_wait_does_not_wait_for_the_peer(backend, world, call):
    pp = orthostrat.OrthogonalStrategy([("pp", 2, orthostrat.PPGroup)]).strategy_group("pp")
    given, result, copied = (full(backend, 1) for _ in range(3))
    beside = []

    @standin.host_function
    def note_progress():
        beside.append(True)

    def step():
        if call == "exchange":
            task = pp.exchange(send_forward=given, recv_forward=result, wrap=True, sync_op=False)
        else:
            task = world.all_reduce(given, out=result, sync_op=False)
        standin.current_stream(backend.device).run(note_progress)
        task.wait()
        task.wait()
        copied.copy_from(result)

    graph = captured(backend, step)
    beside.clear()
    given.fill(4)
    if world.rank == 0:
        graph.launch()
        wait_until(lambda: beside)
    sync_ranks()
    if world.rank == 1:
        graph.launch()
    assert only_value(copied) == (4 if call == "exchange" else 8)
    graph.destroy()


@on_standin(2)
@pytest.mark.parametrize("ending", ["nothing", "synchronize", "is_completed"])
def test_a_captured_task_need_not_be_waited_for(backend, world, ending):
    given, result, copied = (full(backend, 1) for _ in range(3))
    kept = []

    def step():
        task = world.all_reduce(given, out=result, sync_op=False)
        kept.append(task)
        if ending != "nothing" and getattr(task, ending)() is not False:
            copied.copy_from(result)

    graph = captured(backend, step)
    given.fill(4)
    graph.launch()
    assert only_value(result if ending == "nothing" else copied) == 8
    graph.destroy()


@on_standin(2)
@pytest.mark.parametrize("is_awaited_elsewhere", [False, True])
def test_the_memory_of_a_dropped_task_can_be_reused_in_the_capture(
    backend, world, is_awaited_elsewhere
):
    given, temporary, result, other = (full(backend, 1) for _ in range(4))
    main, side = standin.Stream(backend.device), standin.Stream(backend.device)
    world.all_reduce(temporary, out=result)
    standin.synchronize(backend.device)
    with standin.capture(main) as graph:
        temporary.copy_from(given)
        task = world.all_reduce(temporary, out=result, sync_op=False)
        if is_awaited_elsewhere:
            with side:
                task.wait()
        del task
        temporary.copy_from(other)  # as an allocator's next tensor would
        if is_awaited_elsewhere:
            main.wait_stream(side)
    given.fill(4)
    graph.launch()
    assert only_value(result) == 8
    graph.destroy()


@on_standin(2)
def test_a_groups_captured_calls_keep_their_order_with_their_copies_and_kernels(backend, world):
    given = backend.tensor(np.full(4, 200 + 2 * world.rank, "uint8"))
    mean, *parts = (backend.tensor(np.zeros(4, "uint8")) for _ in range(3))
    kept = []

    def step():
        kept.append(world.all_reduce(given, "avg", out=mean, sync_op=False))
        kept.append(world.all_gather(parts[::-1], mean, sync_op=False))
        world.all_reduce(parts[0], "max", out=mean, sync_op=False).wait()

    graph = captured(backend, step)
    given.fill(100 + 2 * world.rank)
    graph.launch()
    assert [only_value(tensor) for tensor in (mean, *parts)] == [101] * 3
    graph.destroy()
