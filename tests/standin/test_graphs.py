"""Stream capture in the stand-in, and its rules for NCCL."""

import ctypes

import pytest

import standin
from standin.harness import CUDA_ERROR, INVALID_USAGE, Call, ranks, reported
from standin.libraries import create, relaxed_capture_mode


def warmed_up(me):
    comm, data = me.connect(), me.tensor([0])
    assert me.all_reduce(comm, data) == 0
    standin.synchronize(me.rank)
    return comm, data, standin.Stream(me.rank)


@ranks(2, cases=[("ncclCommDestroy",), ("ncclCommAbort",)])
def test_a_graph_replays_across_streams_and_delays_teardown(me, teardown):
    comm, data, main = warmed_up(me)
    side = standin.Stream(me.rank)
    with standin.capture(main) as graph:
        side.wait_stream(main)
        assert side.capturing()
        scratch = create("cuMemAllocAsync", 4, side.handle)
        side.call("cuMemcpyDtoDAsync_v2", scratch, data.pointer, 4)
        assert me.nccl.ncclAllReduce(scratch, data.pointer, 1, 2, 0, comm, side.handle) == 0
        side.call("cuMemFreeAsync", scratch)
        main.wait_stream(side)
    assert not side.capturing()
    for value in [1, 5]:
        data.fill(value)
        graph.launch()
        graph.launch()
        assert data.numpy().tolist() == [4 * value]
    me.barrier()
    call = Call(me.rank, getattr(me.nccl, teardown), comm)
    assert call.blocked()
    graph.destroy()
    assert call.result() == 0


@ranks(1)
def test_misuse_ends_a_capture(me):
    main, side, earlier = standin.Stream(), standin.Stream(), me.event()

    def fork():
        side.wait_stream(main)
        side.delay(0)

    for misuse, complaint in [
        (fork, "not joined back"),
        (lambda: me.cuda.cuEventQuery(me.event(main.handle)), "recorded in a capture"),
        (lambda: me.cuda.cuStreamSynchronize(side.handle), "not allowed during a capture"),
        (lambda: Call(0, me.cuda.cuEventQuery, earlier).result(), "not allowed during a capture"),
        (lambda: me.cuda.cuStreamWaitEvent(main.handle, earlier, 0), "outside the capture"),
    ]:
        with pytest.raises(RuntimeError, match="cuStreamEndCapture"), standin.capture(main):
            misuse()
        assert reported(complaint)
    with pytest.raises(RuntimeError, match="EndCapture"), standin.capture(standin.Stream(0, True)):
        me.cuda.cuEventRecord(earlier, None)
    assert reported("legacy stream")


@ranks(1)
def test_a_relaxed_thread_may_poll_during_a_capture(me):
    earlier = me.event()

    def poll():
        with relaxed_capture_mode():
            return me.cuda.cuEventQuery(earlier)

    with standin.capture(standin.Stream()):
        assert Call(0, poll).result() == 0


@ranks(1)
def test_a_replay_over_freed_memory_is_caught(me):
    memory = create("cuMemAlloc_v2", 4)
    with standin.capture(standin.Stream()) as graph:
        standin.current_stream().call("cuMemsetD8Async", memory, 0, 4)
    assert me.cuda.cuMemFree_v2(memory) == 0
    graph.launch()
    assert reported("has been freed")


@ranks(1)
def test_a_group_is_captured_whole_or_not_at_all(me):
    comm, data, main = warmed_up(me)
    other, outside = me.tensor([0]), standin.Stream()
    assert me.cuda.cuStreamBeginCapture_v2(main.handle, 0) == 0
    with me.group(expect=CUDA_ERROR):
        assert me.all_reduce(comm, data, main.handle) == 0
        assert me.all_reduce(comm, other, outside.handle) == 0
    assert reported("one capture")
    assert me.cuda.cuStreamEndCapture(main.handle, ctypes.byref(ctypes.c_void_p())) != 0


@ranks(2)
def test_all_ranks_capture_or_none(me):
    comm, data, main = warmed_up(me)
    if me.rank:
        assert me.all_reduce(comm, data) == 0
    else:
        with standin.capture(main) as graph:
            assert me.all_reduce(comm, data, main.handle) == 0
        graph.launch()
    me.await_state(comm, INVALID_USAGE)
    assert reported("from a graph")


@ranks(2)
def test_a_capture_needs_a_warm_up(me):
    comm, data, main = me.connect(), me.tensor([0]), standin.Stream(me.rank)
    with standin.capture(main):
        assert me.all_reduce(comm, data, main.handle) == 0
    assert reported("warm up")
