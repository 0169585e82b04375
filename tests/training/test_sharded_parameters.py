"""ShardedParameters, on NumPy arrays and on CUDA memory."""

import gc

import numpy as np
import pytest
import standin
from ml_dtypes import bfloat16
from support.backends import on_backends
from support.devices import live, on_standin
from support.parameters import copy, read

import orthostrat
from orthostrat import ParallelContext, ShardedParameters

SHAPES = [(3, 5), (), (0, 4), (7,), (2, 1, 2)]


def arrays(seed, dtypes, shapes=SHAPES):
    """Whole numbers, so that sums and means over 4 ranks are exact in any type."""
    rng = np.random.default_rng(seed)
    return [
        np.array(rng.integers(-3, 4, shape) * 12, dtypes[i % len(dtypes)])
        for i, shape in enumerate(shapes)
    ]


def flat(tensors, length=0):
    joined = np.concatenate([np.ravel(tensor).astype("float64") for tensor in tensors])
    return np.pad(joined, (0, max(0, length - joined.size)))


def check_a_step(backend, param_types, grad_types, shapes=SHAPES, **settings):
    """Returns the ShardedParameters, after one step of plain descent."""
    world = orthostrat.get_group()
    start = arrays(99, param_types, shapes)
    params = list(map(backend.tensor, start))
    grads = list(map(backend.tensor, arrays(world.rank, grad_types, shapes)))
    sharded = ShardedParameters(params, grads, world, ParallelContext(**settings), op="avg")
    group, size = sharded.shard_group, len(sharded.param_shard)
    assert size == -(-flat(start).size // group.nranks)
    own = slice(group.rank * size, (group.rank + 1) * size)
    mean = np.mean([flat(arrays(r, grad_types, shapes), own.stop) for r in world.ranks], 0)

    assert not read(backend, sharded.grad_shard).any()
    assert sharded.reduce() is True
    weights, gradient = read(backend, sharded.param_shard), read(backend, sharded.grad_shard)
    np.testing.assert_array_equal(weights.astype("float64"), flat(start, own.stop)[own])
    np.testing.assert_allclose(gradient.astype("float64"), mean[own], atol=1e-5)
    rebuilt = np.zeros(size)
    for index, first, stop, offset in sharded.segments:
        rebuilt[offset : offset + stop - first] = start[index].ravel()[first:stop]
    np.testing.assert_array_equal(rebuilt, weights.astype("float64"))

    copy(sharded.param_shard, backend.tensor(weights - gradient))
    sharded.gather()
    expected = flat(start) - mean[: flat(start).size]
    np.testing.assert_allclose(flat(map(backend.numpy, params)), expected, atol=1e-5)
    return sharded


@on_backends(1, 3, 4)
def test_a_step_with_each_mixture_of_types(backend):
    for param_types, grad_types, in_float32, kept_as in [
        (["float32"], ["float32"], True, "float32"),
        ([bfloat16], [bfloat16], True, "float32"),
        (["float32"], [bfloat16], False, "float32"),
        (["float16", bfloat16], ["float64"], False, "float32"),
        (["float32", "float64"], ["float16"], True, "float64"),
        *[([bfloat16], [bfloat16], False, "bfloat16")] * (orthostrat.get_world_size() != 3),
    ]:
        if backend.on_device and not in_float32 and orthostrat.get_world_size() == 3:
            continue  # NCCL rounds a third to 16 bits.
        sharded = check_a_step(backend, param_types, grad_types, gradient_fp32_sync=in_float32)
        assert sharded.param_shard.dtype == sharded.grad_shard.dtype == kept_as
    check_a_step(backend, ["float32"], ["float32"], [(1,), (1,)]).close()


@on_backends(2, only=["shm"])
def test_a_model_of_several_rounds(backend):
    check_a_step(backend, [bfloat16], [bfloat16], [(5,), (700_001,), (3,), (600_000,), (2,)])


@on_backends(4)
def test_the_settings_choose_who_shares_out_the_shards(backend):
    rank = orthostrat.get_rank()
    for settings, ranks, size in [
        ({}, [0, 1, 2, 3], 7),
        ({"enable_parallel_optimizer": True, "optimizer_weight_shard_size": -1}, [0, 1, 2, 3], 7),
        ({"optimizer_weight_shard_size": 2}, [[0, 1], [2, 3]][rank // 2], 14),
        ({"enable_parallel_optimizer": False}, [rank], 27),
    ]:
        sharded = check_a_step(backend, ["float32"], ["float32"], **settings)
        assert (sharded.shard_group.ranks, sharded.grad_shard.shape) == (ranks, (size,))
        sharded.close()
    with pytest.raises(orthostrat.StrategyError, match="is 3, but must divide the group's 4"):
        check_a_step(backend, ["float32"], ["float32"], optimizer_weight_shard_size=3)


@pytest.mark.ranks(2)
def test_accumulation_broadcast_repeats_and_refresh():
    world = orthostrat.get_group()
    params, grad = [np.full(3, world.rank + 1.0), np.ones(1)], np.zeros(3)
    context = ParallelContext(grad_accumulation_step=2, parameter_broadcast=True)
    sharded = ShardedParameters(params, [grad, None], world, context, op="sum", loss_repeats=2)
    weights, gradient = np.from_dlpack(sharded.param_shard), np.asarray(sharded.grad_shard)
    assert (params[0].tolist(), weights.tolist()) == ([1] * 3, [1, 1])
    for reduces in (False, True, False, True):
        grad += 1
        assert sharded.reduce() is reduces
    assert gradient.tolist() == [[4, 4], [4, 0]][world.rank]
    assert grad.tolist() == [4] * 3

    params[0][:] = [5, 6, 7]
    assert weights.tolist() == [1, 1]
    sharded.refresh()
    sharded.close()
    del sharded
    gc.collect()
    assert weights.tolist() == [[5, 6], [7, 1]][world.rank]


@on_standin(2)
def test_steps_follow_the_current_stream(backend):
    world, context = orthostrat.get_group(), ParallelContext(enable_all_reduce_fusion=True)
    grad = backend.tensor(np.ones(6))
    sharded = ShardedParameters([backend.tensor(np.ones(6))], [grad], world, op="sum")
    sync = orthostrat.GradientSync([grad[:2], grad[2:]], world, context, op="sum")
    previous = standin.current_stream(backend.device)
    for step in range(3):
        with standin.Stream(backend.device) as stream:
            stream.wait_stream(previous)
            stream.delay(0.02)
            grad.fill(step)
            sync.finish()
            sharded.reduce()
            assert read(backend, sharded.grad_shard).tolist() == [4 * step] * 3
        previous = stream

    # A consumer that names its stream need not order it.
    other, out = standin.Stream(backend.device), backend.tensor(np.zeros(3))
    standin.synchronize(backend.device)
    with previous:
        previous.delay(0.02)
        grad.fill(5)
        sharded.reduce()
    assert sharded.grad_shard.__dlpack_device__() == (2, backend.device)
    sharded.grad_shard.__dlpack__(stream=other.handle)
    with other:
        orthostrat.new_group([world.rank]).all_gather(out, sharded.grad_shard, stream=other)
        assert out.numpy().tolist() == [10] * 3

    # torch captures on a stream other than the one that warmed up.
    with standin.capture(other) as graph:
        sync.finish()
        sharded.reduce()
    with other:
        grad.fill(7)
        graph.launch()
        assert read(backend, sharded.grad_shard).tolist() == [28] * 3
    graph.destroy()

    standin.current_stream(backend.device).delay(0.05)
    sharded.reduce()
    sync.close()
    sharded.close()
    assert "allocations" not in live()


@pytest.mark.ranks(1)
def test_a_shard_is_exported_only_as_its_own_type_and_device():
    world, context = orthostrat.get_group(), ParallelContext(gradient_fp32_sync=False)
    shard = ShardedParameters([np.ones(2, bfloat16)], [None], world, context, op="sum").param_shard
    assert np.frombuffer(shard, bfloat16).tolist() == [1, 1]
    assert (repr(shard), shard.__dlpack_device__()) == (
        "<buffer of 2 x bfloat16 on the host>",
        (1, 0),
    )
    for refused in (
        lambda: memoryview(shard),
        lambda: shard.__dlpack__(copy=True),
        lambda: shard.__dlpack__(dl_device=(2, 0)),
    ):
        with pytest.raises(BufferError):
            refused()
    assert '"dltensor"' in repr(shard.__dlpack__())
    assert "dltensor_versioned" in repr(shard.__dlpack__(max_version=(1, 0), dl_device=(1, 0)))


@pytest.mark.ranks(2)
def test_bad_input_is_named():
    world, ones = orthostrat.get_group(), np.ones(4)
    for match, params, grads in [
        ("params has 1 entries, but grads has 2", [ones], [ones, None]),
        (r"params\[0\] and grads\[0\] differ in shape", [ones], [ones.reshape(2, 2)]),
        (r"params\[0\] is int64, but only floats", [ones.astype("int64")], [ones]),
        (r"grads\[0\] is complex128, but only floats", [ones], [ones * 1j]),
        (r"params\[0\] .* read-only", [np.broadcast_to(ones, 4)], [ones]),
        ("entries of params share memory", [ones, ones], [None, None]),
    ]:
        with pytest.raises(ValueError, match=match):
            ShardedParameters(params, grads, world, op="sum")
    sharded = ShardedParameters([ones], [None], world, op="sum")
    with pytest.raises(ValueError, match=r"shape \(4,\), but a shard's is \(2,\)"):
        sharded.part(ones, 0)
    with pytest.raises(ValueError, match="index is 1, but there are 1"):
        sharded.part(sharded.param_shard, 1)
    other = ShardedParameters([ones.reshape(world.rank + 1, -1)], [None], world, op="sum")
    with pytest.raises(orthostrat.MismatchError, match="on ranks 0, 1 the tensors"):
        other.gather()
