"""GradientSync, on NumPy arrays and on CUDA memory."""

import gc
import logging
import re
import threading
import time
import weakref

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support.backends import on_backends
from support.devices import each_flavour, on_standin_and_gpus
from support.parameters import Parameter
from support.processes import wait_until
from support.timing import interrupted

import orthostrat
from orthostrat import GradientSync, ParallelContext


def values(rank, count, dtype="float32"):
    """Small enough that every sum over 4 ranks is exact, in bfloat16 too."""
    return ((np.arange(count) % 13 + rank) * 12 % 60).astype(dtype)


def buckets(sizes, dtypes="float32", **settings):
    dtypes = np.broadcast_to(dtypes, len(sizes))
    grads = [np.zeros(size, dtype) for size, dtype in zip(sizes, dtypes, strict=True)]
    context = ParallelContext(**settings)
    return GradientSync(grads, orthostrat.get_group(), context, op="sum").buckets


@pytest.mark.ranks(1)
def test_the_fusion_settings_make_the_buckets():
    orthostrat.init("dry", rank=3, world_size=8)
    ten, alone, on = [1] * 10, [[i] for i in range(10)], {"enable_all_reduce_fusion": True}
    assert buckets(ten) == alone
    assert buckets(ten, **on) == [list(range(10))]
    assert buckets(ten, all_reduce_fusion_config=[2, 5]) == [[0, 1, 2], [3, 4, 5], [6, 7, 8, 9]]
    assert buckets(ten, all_reduce_fusion_config=[0, 9]) == [[0], list(range(1, 10))]
    assert buckets(ten, all_reduce_fusion_config=[2], enable_all_reduce_fusion=False) == alone
    sizes = [5, 1, 1, 1, 2]
    assert buckets(sizes, all_reduce_fusion_split_sizes=[50, 50]) == [[0], [1, 2, 3, 4]]
    assert buckets(sizes, all_reduce_fusion_split_sizes=[10, 10, 60, 20]) == [[0], [1, 2, 3], [4]]
    assert buckets(sizes, all_reduce_fusion_bytes=12) == [[0], [1, 2, 3], [4]]
    assert buckets(sizes, all_reduce_fusion_bytes=8) == [[0], [1, 2], [3], [4]]
    mixed = ["float16", "float32", "float16", "float32", "float16"]
    assert buckets(sizes, mixed, all_reduce_fusion_config=[3]) == [[0, 2], [1, 3], [4]]
    with pytest.raises(ValueError, match="index 10, but there are 10 gradients"):
        buckets(ten, all_reduce_fusion_config=[2, 10])

    strategy = orthostrat.OrthogonalStrategy.from_layout(orthostrat.Layout({"dp": 4, "mp": 2}))
    orthostrat.set_auto_parallel_context(gradients_mean=True, all_reduce_fusion_config=[0])
    orthostrat.auto_parallel_context().set_all_reduce_fusion_split_indices([1], "dp")
    grads = list(np.zeros((3, 2)))
    assert GradientSync(grads, strategy.group("dp")).buckets == [[0, 1], [2]]
    assert GradientSync(grads, strategy.group("mp")).buckets == [[0], [1, 2]]


@on_backends(1, 3)
def test_sums_and_means_in_any_order_of_readiness(backend):
    world, rank = orthostrat.get_group(), orthostrat.get_rank()
    dtypes = ["float32", bfloat16, "float32", "float64", bfloat16, "float16", "complex64"] * 2
    counts = [3, 7, 20_000, 1, 0, 5, 2, 1, 40_001, 2, 9, 4, 1, 3]
    backend.flavours = getattr(backend, "flavours", [None])
    for _ in each_flavour(backend, [each for each in backend.flavours if each != "cupy"]):
        for mean, fusion in [(False, {}), (True, {"all_reduce_fusion_config": [3]})]:
            grads = [
                backend.tensor(values(rank, *each)) for each in zip(counts, dtypes, strict=True)
            ]
            sync = GradientSync(grads, world, ParallelContext(gradients_mean=mean, **fusion))
            for index in np.random.default_rng(rank).permutation(len(grads))[rank:]:
                sync.ready(index)
            assert sync.finish() is True
            for grad, count, dtype in zip(grads, counts, dtypes, strict=True):
                total = sum(values(each, count, "float64") for each in range(world.nranks))
                expected = (total / world.nranks if mean else total).astype(dtype)
                np.testing.assert_allclose(
                    backend.numpy(grad).astype("complex128"), expected.astype("complex128"), 1e-6
                )
            sync.close()


@pytest.mark.ranks(2)
def test_buckets_start_in_order_and_while_the_caller_computes(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("ORTHOSTRAT_LOG", "debug")
    caplog.set_level(logging.DEBUG, "orthostrat")
    world, grads = orthostrat.get_group(), [np.ones(size) for size in (1, 2, 4, 8, 100_000)]
    sync = GradientSync(grads, world, ParallelContext(all_reduce_fusion_config=[1, 2]), op="sum")

    def sizes_sent():
        return list(map(int, re.findall(r"all_reduce\((\d+)", caplog.text)))

    if world.rank:
        wait_until((tmp_path / "posted").exists)
    for index, sent in [(2, []), (4, []), (3, [8, 100_000, 4]), (0, [8, 100_000, 4])]:
        sync.ready(index)
        assert sizes_sent() == sent
    (tmp_path / "posted").touch()
    world.all_reduce(np.ones(7))  # The group itself is free meanwhile.
    wait_until(lambda: grads[4][-1] == 2)
    assert sync.finish()
    assert sizes_sent()[3:] == [7, 3]
    assert np.concatenate(grads).tolist() == [2] * 100_015


@pytest.mark.ranks(2)
def test_accumulation_reduces_once():
    world, grad = orthostrat.get_group(), np.zeros(1)
    sync = GradientSync([grad], world, ParallelContext(grad_accumulation_step=3), op="avg")
    seen = []
    for _ in range(6):
        grad += 2 * world.rank
        sync.ready(0)
        seen.append((sync.finish(), grad.item()))
        if seen[-1][0]:
            grad[:] = 0
    assert seen == [(False, 2 * world.rank), (False, 4 * world.rank), (True, 3)] * 2


@on_backends(2)
def test_a_repeated_loss_counts_once(backend):
    for divides, expected in [(True, 60_000), (False, np.inf)]:
        arrays = [np.full(count, 60_000, "float16") for count in (1, 2)] + [np.full(3, 60_000.0)]
        grads, context = (
            list(map(backend.tensor, arrays)),
            ParallelContext(loss_repeated_mean=divides),
        )
        GradientSync(grads, orthostrat.get_group(), context, op="sum", loss_repeats=2).finish()
        found = [backend.numpy(grad)[0] for grad in grads]
        assert found == [expected, expected, min(expected, 120_000)]


@on_standin_and_gpus(4)
def test_float32_on_the_wire_keeps_what_bfloat16_loses(backend):
    # Whichever member the sum starts at, some element adds two ones to 256 separately.
    array = np.where(np.arange(4) == orthostrat.get_rank(), 256, 1).astype(bfloat16)
    found = {}
    for in_float32 in (True, False):
        grad, context = backend.tensor(array), ParallelContext(gradient_fp32_sync=in_float32)
        GradientSync([grad], orthostrat.get_group(), context, op="sum").finish()
        found[in_float32] = backend.numpy(grad).tolist()
    assert found[True] == [260] * 4
    assert min(found[False]) < 260


@pytest.mark.ranks(2)
def test_parameters_are_read_anew_and_may_be_unused():
    world = orthostrat.get_group()
    used, sometimes = Parameter(np.array([world.rank * 1.0])), Parameter(np.array([1.0, 2.0]))
    context = ParallelContext(enable_all_reduce_fusion=True)
    sync = GradientSync(iter([used, sometimes]), world, context, op="sum")
    assert used.data == 0
    for step in range(2):
        used.grad = np.array([step * 1.0])
        sometimes.grad = np.full(2, 5.0) if step == world.rank else None
        sync.finish()
        assert (used.grad.item(), sometimes.grad.tolist()) == (2 * step, [5, 5])

    used.grad, sometimes.grad = np.ones(1), np.ones(3)
    with pytest.raises(ValueError, match=r"grads\[1\] cannot be used: it is now \(3,\) of float64"):
        sync.finish()
    used.grad, sometimes.grad = np.full(1, 4.0), np.ones(2)
    assert sync.finish()
    assert (used.grad.item(), sometimes.grad.tolist()) == (8, [2, 2])

    sometimes.grad = np.ones(2)
    used.grad = sometimes.grad[1:]
    with pytest.raises(ValueError, match="share memory; replace one's"):
        sync.finish()
    used.grad = used.grad.copy()
    assert sync.finish()
    assert (used.grad.item(), sometimes.grad.tolist()) == (2, [2, 2])

    used.sync, alive = sync, weakref.ref(used)
    del used, sync
    gc.collect()
    assert alive() is None


@on_backends(3)
def test_the_member_that_was_given_other_tensors_or_settings_is_named(backend):
    world, is_odd = orthostrat.get_group(), orthostrat.get_rank() == 0
    for shapes, settings in [
        ([3, 2] if is_odd else [2, 3], {"enable_all_reduce_fusion": True}),
        ([(3, 2) if is_odd else (2, 3)], {}),
        ([2], {"gradient_fp32_sync": is_odd}),
    ]:
        grads = [backend.tensor(np.ones(shape)) for shape in shapes]
        sync = GradientSync(grads, world, ParallelContext(**settings), op="sum")
        for _ in range(2):
            with pytest.raises(orthostrat.MismatchError, match="on rank 0 the tensors") as caught:
                sync.finish()
            assert caught.value.culprits == [0]


@pytest.mark.ranks(2)
def test_threads_and_ctrl_c_reduce_nothing_twice(tmp_path):
    world, grads = orthostrat.get_group(), list(np.ones((64, 5000)))
    sync = GradientSync(grads, world, ParallelContext(all_reduce_fusion_bytes=200_000), op="sum")
    if world.rank:
        wait_until((tmp_path / "interrupted").exists)
    threads = [threading.Thread(target=sync.ready, args=(i,)) for i in range(1, 64)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if not world.rank:
        with interrupted():
            sync.finish()
        (tmp_path / "interrupted").touch()
    assert sync.finish()
    assert np.unique(grads).tolist() == [2]


@pytest.mark.ranks(2)
def test_a_member_that_does_not_come_times_out_as_on_the_group():
    group = orthostrat.new_group([0, 1], timeout=0.3)
    sync, start = GradientSync([np.ones(1)], group, op="sum"), time.monotonic()
    if group.rank == 0:
        with pytest.raises(orthostrat.CollectiveTimeoutError, match="GradientSync") as caught:
            sync.finish()
        assert caught.value.culprits == [1]
        assert time.monotonic() - start < 30
    orthostrat.get_group().barrier()


@pytest.mark.ranks(1)
def test_bad_input_is_named():
    world, ones = orthostrat.get_group(), np.ones(4)
    for error, match, arguments, options in [
        (ValueError, "does not guess", ([ones], world), {"op": None}),
        (ValueError, "'sum' or 'avg', not 'max'", ([ones], world), {"op": "max"}),
        (ValueError, "loss_repeats is 2, but", ([ones], world), {"loss_repeats": 2}),
        (TypeError, "must be a Group", ([ones], orthostrat.DPGroup([[0]])), {}),
        (TypeError, "ParallelContext or None, not dict", ([ones], world, {}), {}),
        (TypeError, "sequence of tensors, not a ndarray", (ones, world), {}),
        (TypeError, "sequence of tensors, not a dict", ({"w": ones}, world), {}),
        (ValueError, "grads is empty", (iter([]), world), {}),
        (TypeError, r"grads\[1\] is None", ([ones, None], world), {}),
        (TypeError, r"grads\[1\] cannot be used: it is a str", ([ones, "w"], world), {}),
        (ValueError, r"grads\[0\] .* not C-contiguous", ([ones[::2]], world), {}),
        (ValueError, r"grads\[0\] .*bool", ([ones > 0], world), {}),
        (ValueError, "share memory", ([ones[:2], np.ones(1), ones[1:]], world), {}),
    ]:
        with pytest.raises(error, match=match):
            GradientSync(*arguments, **{"op": "sum"} | options)

    sync = GradientSync([ones], world, op="sum")
    sync.ready(0)
    for index, match in [(0, "twice in one step"), (1, "there are 1"), (-1, "there are 1")]:
        with pytest.raises(ValueError, match=match):
            sync.ready(index)
    assert sync.finish()
    ones.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        sync.finish()
    sync.close()
    with pytest.raises(orthostrat.BackendError, match="is closed"):
        sync.ready(0)
