"""A storage that is freed or resized before or during a call."""

import ctypes
import itertools
import sys
from functools import partial

import pytest
from support.torch_jobs import device_fixture, dist, torch  # noqa: F401

import orthostrat
from orthostrat._interop.torch_storage_private import keep_memory

LARGE = 1 << 16
M_PERTURB = -6
needs_swap = pytest.mark.skipif(
    torch.__version__ < "2.13" and not hasattr(torch.UntypedStorage, "_swap_data_ptr_"),
    reason="this torch cannot give a storage other memory",
)


def free(tensor):
    tensor.untyped_storage().resize_(0)


def while_pending(post, disturb):
    """Rank 0 calls `disturb` while its call is pending, as rank 1 posts only afterwards."""
    gate = orthostrat.new_group(range(2), channel="gate")
    if dist.get_rank():
        gate.barrier()
    work = post()
    if not dist.get_rank():
        disturb()
        gate.barrier()
    work.wait()


@needs_swap
@pytest.mark.ranks(2)
def test_memory_outlives_a_storage_that_is_freed_during_a_call(device):
    rank = dist.get_rank()
    # glibc then overwrites freed memory, so that a use of it gives wrong values.
    if not ctypes.CDLL(None).mallopt(M_PERTURB, 0x55):
        pytest.skip("needs glibc's allocator")
    for post, expected in [
        (lambda x: dist.all_reduce(x, async_op=True), 3),
        (lambda x: dist.all_reduce(x[:: LARGE // 4], async_op=True), 3),
        (lambda x: (dist.irecv if rank else dist.isend)(x, 1 - rank), 1),
        (lambda x: orthostrat.get_group().all_reduce(x, sync_op=False), 3),
    ]:
        storage = (tensor := torch.full((LARGE,), rank + 1.0)).untyped_storage()
        while_pending(partial(post, tensor), partial(free, tensor))
        assert storage.nbytes() == 4 * LARGE * rank
        if rank:
            assert tensor[:: LARGE // 4].tolist() == [expected] * 4
        assert storage.resizable()


def check_exported_memory_stays():
    """torch refuses to resize a storage for good once numpy has a view of it."""
    storage = (tensor := torch.ones(4)).untyped_storage()
    work = dist.all_reduce(tensor, async_op=True)
    array = tensor.numpy()
    with pytest.raises(RuntimeError, match="not resizable"):
        free(tensor)
    work.wait()
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.resize_(LARGE)
    assert (array.ctypes.data, array.tolist()) == (storage.data_ptr(), [2] * 4)


def check_dropped_works_allow_growth():
    for length in (1, 4):
        dist.all_reduce(tensor := torch.ones(length), async_op=True)
        dist.barrier()
        assert tensor.resize_(100)[:length].tolist() == [2] * length


@needs_swap
def test_a_call_may_start_while_another_thread_ends_the_last_one():
    def end_other_call(moment, *_):
        if next(events) == moment:
            other.clear()

    # A profile function runs at each call and return, which is where threads can switch.
    for moment in range(20):
        storage, events = (tensor := torch.ones(4)).untyped_storage(), itertools.count()
        other = [keep_memory(tensor)]
        sys.setprofile(partial(end_other_call, moment))
        try:
            kept = keep_memory(tensor)
        finally:
            sys.setprofile(None)
        other.clear()
        assert "resize_" in vars(storage)
        del kept
        assert vars(storage) == {}
    assert next(events) < moment


@needs_swap
@pytest.mark.ranks(2)
def test_a_storage_is_as_it_was_after_its_last_call(device):
    storage = (tensor := torch.ones(2, 4)).untyped_storage()
    address = tensor.data_ptr()
    first, second = (dist.all_reduce(row, async_op=True) for row in tensor)
    first.wait()
    resize = storage.resize_
    second.wait()
    assert (tensor.data_ptr(), tensor.unique().tolist(), vars(storage)) == (address, [2], {})
    assert tensor.resize_(100)[:8].unique().tolist() == [2]
    assert resize(800).nbytes() == 800
    check_exported_memory_stays()
    check_dropped_works_allow_growth()

    storage = (grown := torch.ones(4)).untyped_storage()
    while_pending(lambda: dist.all_reduce(grown, async_op=True), lambda: storage.resize_(64))
    assert (storage.nbytes(), grown.tolist()) == [(64, [1] * 4), (16, [2] * 4)][dist.get_rank()]

    work = dist.all_reduce(shared := torch.ones(4).share_memory_(), async_op=True)
    assert shared.is_shared()
    work.wait()

    views = tensor, tensor[::2], tensor[1:]
    free(tensor)
    for freed in views:
        with pytest.raises(ValueError, match="freed"):
            dist.all_reduce(freed)
