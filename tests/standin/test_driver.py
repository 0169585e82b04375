"""The stand-in driver catches what it claims to."""

import ctypes
import faulthandler
import resource
import signal
import threading
from ctypes import byref

import numpy as np
import pytest

import standin
from standin.harness import Call, ranks, reported, stuck
from standin.libraries import create

NOT_READY, INVALID_VALUE, INVALID_CONTEXT, INVALID_HANDLE = 600, 1, 201, 400


@pytest.mark.slow
@ranks(1, exit_code=-signal.SIGSEGV)
def test_the_host_cannot_touch_device_memory(me):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.disable()
    signal.signal(signal.SIGSEGV, signal.SIG_DFL)
    ctypes.string_at(me.tensor([1]).pointer, 4)


@ranks(1)
def test_streams_are_asynchronous_and_events_order_them(me):
    first, second = standin.Stream(), standin.Stream()
    with first.held(), first:
        data = me.tensor([7, 8])
        event = me.event(first.handle)
        assert me.cuda.cuStreamWaitEvent(second.handle, event, 0) == 0
        assert me.cuda.cuEventQuery(event) == NOT_READY
        assert stuck(second)
    with second:
        assert data.numpy().tolist() == [7, 8]
    assert me.cuda.cuEventQuery(event) == 0


@ranks(1)
def test_the_delay_holds_work_back(me):
    standin.set_delay(30)
    me.tensor([1])
    assert stuck(standin.default_stream())


@ranks(1)
def test_a_missing_wait_is_a_race_even_if_the_work_is_long_over(me):
    data = me.tensor([1, 2])
    threading.Event().wait(0.05)
    with standin.Stream():
        data.numpy()
    assert reported("race")


@ranks(1)
def test_disjoint_writes_and_shared_reads_do_not_race(me):
    data, source = me.tensor([0, 0]), me.tensor([5])
    standin.synchronize()
    for index in range(2):
        with standin.Stream():
            data[index : index + 1].copy_from(source)
    standin.synchronize()
    assert data.numpy().tolist() == [5, 5]


@ranks(1, cases=[(0,), (1,)])
def test_the_legacy_stream_is_ordered_with_blocking_streams_only(me, handle):
    legacy, per_thread = standin.Stream(handle=handle), standin.Stream(handle=2)
    blocking, free = standin.Stream(blocking=True), standin.Stream()
    with legacy.held():
        for stream in (blocking, per_thread, free):
            stream.delay(0)
        free.synchronize()
        assert stuck(blocking)
        assert not per_thread.done()
    with blocking.held():
        legacy.delay(0)
        assert stuck(legacy)
    with free.held():
        legacy.synchronize()


@ranks(1)
def test_each_thread_has_its_own_per_thread_stream(me):
    with standin.Stream(handle=2).held() as mine:
        assert Call(0, me.cuda.cuStreamQuery, 2).result() == 0
        assert not mine.done()


@ranks(1)
def test_calls_need_the_right_context(me):
    stream, event = standin.Stream(), me.event()
    with standin.context(1):
        assert me.cuda.cuEventRecord(event, stream.handle) == INVALID_CONTEXT
        assert reported("needs the context of device 0")
        assert me.cuda.cuStreamWaitEvent(None, event, 0) == 0
    bare = threading.Thread(target=me.cuda.cuEventQuery, args=[event])
    bare.start()
    bare.join()
    assert reported("no context is current")


@ranks(1)
def test_handles_are_counted_and_stale_ones_refused(me):
    standin.Stream(), me.tensor([1])
    stream, event, memory = create("cuStreamCreate", 1), me.event(), create("cuMemAlloc_v2", 8)
    names = ["streams", "events", "allocations"]
    assert [standin.counters()[name] for name in names] == [1, 1, 1]
    assert me.cuda.cuStreamDestroy_v2(stream) == me.cuda.cuEventDestroy_v2(event) == 0
    assert me.cuda.cuMemFree_v2(memory) == 0
    assert [standin.counters()[name] for name in names] == [0, 0, 0]
    assert me.cuda.cuStreamQuery(stream) == me.cuda.cuEventQuery(event) == INVALID_HANDLE
    assert me.cuda.cuMemFree_v2(memory) == INVALID_VALUE
    assert reported("is not a live")


@ranks(1)
def test_freeing_waits_for_the_device_and_a_later_use_is_caught(me):
    memory, copy = create("cuMemAlloc_v2", 4), standin.empty(4, "uint8")
    assert me.cuda.cuMemsetD8Async(memory, 1, 4, None) == 0
    standin.synchronize()
    with standin.default_stream().held():
        assert me.cuda.cuMemcpyDtoDAsync_v2(copy.pointer, memory, 4, None) == 0
        freeing = Call(0, me.cuda.cuMemFree_v2, memory)
        assert freeing.blocked()
    assert freeing.result() == 0
    assert copy.numpy().tolist() == [1] * 4
    assert me.cuda.cuMemsetD8Async(memory, 1, 4, None) == INVALID_VALUE
    assert reported("freed")


@ranks(1)
def test_stream_ordered_memory_belongs_to_its_stream(me):
    own, other = standin.Stream().handle, standin.Stream().handle
    for user, races in [(own, False), (other, True)]:
        memory = create("cuMemAllocAsync", 16, own)
        assert me.cuda.cuMemsetD8Async(memory, 0, 16, user) == 0
        assert me.cuda.cuMemFreeAsync(memory, own) == 0
        assert reported("race") == races


@ranks(1)
def test_pointers_know_their_device(me):
    data, host, device = standin.empty(4, "int8", 5), np.zeros(4), ctypes.c_int()
    assert me.cuda.cuPointerGetAttribute(byref(device), 9, data.pointer + 3) == 0
    assert device.value == 5
    assert me.cuda.cuPointerGetAttribute(byref(device), 9, host.ctypes.data) == INVALID_VALUE


@ranks(1)
def test_only_a_pinned_download_is_asynchronous(me):
    data, pinned, pageable = me.tensor([9]), create("cuMemAllocHost_v2", 4), np.zeros(1, "int32")
    download = me.cuda.cuMemcpyDtoHAsync_v2
    with standin.default_stream().held():
        assert download(pinned, data.pointer, 4, None) == 0
        call = Call(0, download, pageable.ctypes.data, data.pointer, 4, None)
        assert call.blocked()
        assert ctypes.c_int.from_address(pinned).value != 9
    assert call.result() == 0
    assert ctypes.c_int.from_address(pinned).value == pageable[0] == 9


@ranks(1)
def test_a_planted_error_strikes_once(me):
    standin.plant_error("cuStreamQuery", 700)
    assert [me.cuda.cuStreamQuery(None) for _ in range(2)] == [700, 0]
