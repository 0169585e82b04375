"""What members agree on in a step, and how both classes follow the model, on NumPy and on CUDA."""

import numpy as np
import pytest
import standin
from ml_dtypes import bfloat16
from support.backends import on_backends
from support.devices import on_standin
from support.parameters import Parameter, copy, make_parameters, read
from support.wheels import needs_nvrtc_wheel

import orthostrat
from orthostrat import GradientSync, MismatchError, ParallelContext, ShardedParameters, _core
from orthostrat._interop.gradients import Gradient

SHAPES = [(3,), (2, 2), (20_000,), (1,)]
WITHOUT_GPUS = {"only": ["shm", "standin"], "timeout": 120}


def weights(seed):
    return [np.random.default_rng([seed, n]).random(shape) for n, shape in enumerate(SHAPES)]


def set_gradients(backend, params, used, value):
    for index, parameter in enumerate(params):
        parameter.grad = backend.tensor(np.full(SHAPES[index], value)) if used[index] else None


def gradients(backend, params):
    return [None if p.grad is None else np.unique(backend.numpy(p.grad)).item() for p in params]


def check_random_usage(backend, group, monkeypatch):
    params = make_parameters(backend, weights(group.rank), monkeypatch)
    sync = GradientSync(params, group, ParallelContext(all_reduce_fusion_config=[1]), op="sum")
    sharded = ShardedParameters(params, [each.grad for each in params], group, op="sum")
    for parameter, first in zip(params, weights(0), strict=True):
        np.testing.assert_array_equal(backend.numpy(parameter.data), first)
    rng = np.random.default_rng(0)
    for share in (0, 0.3, 1, 1, 0.3, 0.6, 0.3, 1):
        used = rng.random((group.nranks, len(SHAPES))) < share
        totals = (np.arange(1.0, group.nranks + 1)[:, None] * used).sum(0)
        set_gradients(backend, params, used[group.rank], group.rank + 1.0)
        sharded.reduce()
        assert sharded.unused == np.flatnonzero(totals == 0).tolist()
        shard = read(backend, sharded.grad_shard)
        for index, start, stop, offset in sharded.segments:
            assert set(shard[offset : offset + stop - start]) == {totals[index]}
        for index in np.flatnonzero(used[group.rank])[::-1]:
            sync.ready(index)
        # The program's own call, which members make with different buckets ready.
        group.all_reduce(own := backend.tensor(np.ones(1)))
        assert sync.finish()
        assert gradients(backend, params) == [total or None for total in totals]
        assert backend.numpy(own) == group.nranks


@on_backends(1, 3, **WITHOUT_GPUS)
def test_a_gradient_stays_none_only_if_no_member_has_one(backend, monkeypatch):
    check_random_usage(backend, orthostrat.get_group(), monkeypatch)


@on_standin(2)
def test_a_gradient_stays_none_only_if_no_member_of_a_joined_group_has_one(
    backend, join, monkeypatch
):
    check_random_usage(backend, group := join(), monkeypatch)
    grads = [backend.tensor(np.ones((2, 3) if group.rank else (3, 2)))]
    with pytest.raises(MismatchError, match="on ranks 0, 1 the tensors"):
        GradientSync(grads, group, op="sum").finish()


@on_standin(2)
def test_a_steady_step_waits_for_nothing_and_can_be_captured(backend, monkeypatch):
    world, stream = orthostrat.get_group(), standin.Stream(backend.device)
    params = make_parameters(backend, weights(0), monkeypatch)
    sync = GradientSync(params, world, op="sum")
    sharded = ShardedParameters(params, params, world, op="sum")
    view = sharded.grad_shard.__dlpack__()

    def step():
        sharded.reduce()
        sharded.gather()
        sync.finish()

    with stream:
        set_gradients(backend, params, [True] * 4, 1.0)
        step()
        stream.synchronize()
        # A peer that the host waited for would come only after the timeout.
        if world.rank:
            world.barrier()
        with stream.held():
            step()
        if not world.rank:
            world.barrier()
        assert gradients(backend, params) == [4] * 4

        used = [True, world.rank == 0, False, True]
        set_gradients(backend, params, used, 1.0)
        step()
        set_gradients(backend, params, used, 1.0)
        stream.synchronize()
    with standin.capture(stream) as graph:
        step()
    with stream:
        assert sharded.unused == [2]
        params[0].data.fill(7)
        graph.launch()
        assert gradients(backend, params) == [2, 1, None, 2]
        assert backend.numpy(params[0].data).tolist() == [7] * 3
        set_gradients(backend, params, [True] * 4, 1.0)
        stream.synchronize()
    graph.destroy()

    with standin.capture(stream) as graph:
        sharded.reduce()
        with pytest.raises(RuntimeError, match="run the same step once before capturing"):
            sync.finish()
    graph.destroy()
    with pytest.raises(RuntimeError, match="run the same step once before capturing"):
        _ = sharded.unused
    with stream:
        step()
        assert (gradients(backend, params), sharded.unused) == ([2] * 4, [])
    del view


class Freezable(Gradient):
    """Only torch and Paddle have frozen parameters, and neither runs on the stand-in."""

    def is_frozen(self):
        return self.parameter.is_frozen


@on_standin(2)
def test_unfreezing_and_buffers_on_a_device_leave_an_earlier_graph_valid(backend, monkeypatch):
    world, stream = orthostrat.get_group(), standin.Stream(backend.device)
    params = make_parameters(backend, weights(0), monkeypatch)
    for index, parameter in enumerate(params):
        parameter.is_frozen = index < 2
    context = ParallelContext(enable_all_reduce_fusion=True)
    sync = GradientSync(list(map(Freezable, params)), world, context, op="sum")

    def make_buffers(rank):
        return [np.full(3, rank + 1, "int8"), np.array(rank + 2), np.full(20_000, rank + 3.0)]

    def fill(buffers):
        for buffer, values in zip(buffers, make_buffers(world.rank), strict=True):
            buffer.fill(values)

    def check(buffers):
        for buffer, first in zip(buffers, make_buffers(0), strict=True):
            np.testing.assert_array_equal(buffer.numpy(), first)

    with stream:
        buffers = list(map(backend.tensor, make_buffers(world.rank)))
        set_gradients(backend, params, [False, False, True, True], 1.0)
        sync.finish()
        sync._copy_buffers(buffers)
        check(buffers)
        stream.synchronize()
    with standin.capture(stream) as graph:
        sync.finish()
        sync._copy_buffers(buffers)
    with stream:
        for parameter in params[:2]:
            parameter.is_frozen, parameter.grad = (
                False,
                backend.tensor(np.ones(parameter.data.shape)),
            )
        sync.finish()
        sync._copy_buffers([*buffers, grown := backend.tensor(np.full(900, world.rank))])
        assert (gradients(backend, params), sync.buckets) == ([2, 2, 4, 4], [[0, 1], [2, 3]])
        assert not grown.numpy().any()
        fill(buffers)
        stream.synchronize()
        graph.launch()
        assert gradients(backend, params) == [2, 2, 8, 8]
        check(buffers)
    graph.destroy()


@on_standin(2)
def test_a_bucket_waits_for_each_stream_that_finished_a_gradient(backend):
    grads = [backend.tensor(np.zeros(4)) for _ in range(2)]
    context = ParallelContext(enable_all_reduce_fusion=True)
    sync = GradientSync(grads, orthostrat.get_group(), context, op="sum")
    sync.finish()
    standin.synchronize(backend.device)
    slow, fast = standin.Stream(backend.device), standin.Stream(backend.device)
    for index, stream in enumerate((slow, fast)):
        with stream:
            stream.delay(0.05 if stream is slow else 0)
            grads[index].fill(index + 1)
            sync.ready(index)
    with fast:
        sync.finish()
        assert [each.numpy().tolist() for each in grads] == [[2] * 4, [4] * 4]


@on_backends(3, **WITHOUT_GPUS)
def test_members_that_hold_other_weights_or_another_order_are_named(backend, monkeypatch):
    world, rank = orthostrat.get_group(), orthostrat.get_rank()
    no_copy = ParallelContext(parameter_broadcast=False)

    def first_steps(arrays, context=None):
        params = make_parameters(backend, arrays, monkeypatch)
        for parameter in params:
            parameter.grad = backend.tensor(np.ones(parameter.data.shape))
        sync = GradientSync(params, world, context, op="sum")
        return (
            params,
            sync.finish,
            ShardedParameters(params, params, world, context, op="sum").reduce,
        )

    def assert_refused(steps, match):
        for step in steps * 2:
            with pytest.raises(MismatchError, match=match) as caught:
                step()
            assert caught.value.culprits == [1]

    large = np.zeros(600_000)
    large[-1] = rank == 1
    params, *steps = first_steps([np.ones(2), large], no_copy)
    assert_refused(steps, "on rank 1 the weights are not those of rank 0")
    assert backend.numpy(params[1].data)[-1] == (rank == 1)

    arrays = [np.full(2, 1.0), np.full(2, 2.0)][:: -1 if rank == 1 else 1]
    for context in (None, no_copy):
        params, *steps = first_steps(arrays, context)
        assert_refused(steps, "on rank 1 the positions of the parameters")
        assert backend.numpy(params[0].data)[0] == arrays[0][0]

    # Members that load the same weights before their first step are right.
    params, *steps = first_steps([np.full(2, float(rank))], no_copy)
    copy(params[0].data, backend.tensor(np.full(2, 5.0)))
    assert all(step() for step in steps)

    # The shards would take some elements from the member that loaded, and some from the others.
    params, _, reduce = first_steps([np.zeros(3)])
    copy(params[0].data, backend.tensor(np.full(3, float(rank == 1))))
    assert_refused([reduce], "on rank 1 the weights are not those of rank 0")


@pytest.mark.ranks(2)
def test_force_reduces_now_and_restarts_the_count():
    world, context = orthostrat.get_group(), ParallelContext(grad_accumulation_step=3)
    grad = np.zeros(2)
    sync = GradientSync([grad], world, context, op="sum")
    sharded = ShardedParameters([np.zeros(2)], [grad], world, context, op="sum")
    passes = 0
    for force, reduces in zip([0, 1, 0, 0, 0, 1, 0], [0, 1, 0, 0, 1, 1, 0], strict=True):
        grad += 1
        passes += 1
        assert sharded.reduce(force=force) == reduces
        sync.ready(0)
        assert sync.finish(force=force) == reduces
        if reduces:
            assert [*grad, *np.from_dlpack(sharded.grad_shard)] == [2 * passes] * 3
            grad[:] = passes = 0
    with pytest.raises(TypeError, match="positional"):
        sync.finish(True)


@pytest.mark.ranks(1)
def test_a_listed_tensor_that_was_replaced_is_refused():
    world, refusal = orthostrat.get_group(), r"\[0\] cannot be used: the program has replaced"
    grad, grads, named = np.zeros(2), [np.zeros(2)], {"w": np.zeros(2)}
    (parameter := Parameter(np.zeros(2))).grad = np.zeros(2)
    loaded = [np.zeros(2)]
    steps = [
        GradientSync(given, world, op="sum").finish
        for given in ([grad], grads, named.values(), [parameter.grad])
    ]
    steps += [
        ShardedParameters(loaded, [np.zeros(2)], world, op="sum").reduce,
        ShardedParameters([np.zeros(2)], other := [np.zeros(2)], world, op="sum").reduce,
    ]
    assert all(step() for step in steps)
    grad, grads[0], named["w"], parameter.grad, loaded[0], other[0] = np.ones((6, 2))
    for step in steps:
        with pytest.raises(ValueError, match=refusal):
            step()

    # These are still the program's: a view of what it holds, an entry of its list, and a constant.
    whole, kept, constant = np.ones(4), [grad := np.ones(2)], np.ones(2)
    view = whole[:2]
    steps = [GradientSync(given, world, op="sum").finish for given in ([view], kept)]
    steps.append(ShardedParameters([np.zeros(2)], [constant], world, op="sum").reduce)
    del view, grad, constant
    assert all(step() for step in steps)

    parameter.grad = np.ones(2)
    sync = GradientSync([parameter], world, op="sum")
    sync.ready(0)
    parameter.grad = parameter.grad / 2
    with pytest.raises(RuntimeError, match=r"grads\[0\] was changed while it was being reduced"):
        sync.finish()
    assert sync.finish()

    with pytest.raises(TypeError, match="grads must be in a definite order"):
        GradientSync({parameter, Parameter(np.ones(1))}, world, op="sum")
    with pytest.raises(TypeError, match="params must be in a definite order"):
        ShardedParameters({parameter, Parameter(np.ones(1))}, [None] * 2, world, op="sum")


@pytest.mark.ranks(2)
def test_gradients_that_are_all_none_are_refused_unless_another_member_has_some():
    world = orthostrat.get_group()
    with pytest.raises(ValueError, match="every entry of grads is None"):
        ShardedParameters([np.ones(2)], [None], world, op="sum").reduce()
    sharded = ShardedParameters([np.ones(2)], [np.ones(2) if world.rank else None], world, op="sum")
    sharded.reduce()
    assert np.from_dlpack(sharded.grad_shard).tolist() == [1]


@on_backends(2, **WITHOUT_GPUS)
def test_loaded_weights_count_and_a_loaded_master_keeps_its_low_bits(backend):
    world, rng = orthostrat.get_group(), np.random.default_rng(0)
    for types, sizes, kept_as in [
        ([bfloat16, bfloat16], [5, 2996], "float32"),
        (["float16", "float32"], [2101, 900], "float32"),
        (["float16", bfloat16, "float32", "float64"], [3, 3, 9001, 3], "float64"),
    ]:
        cuts, total = np.cumsum(sizes)[:-1], sum(sizes)
        own = slice(world.rank * -(-total // 2), (world.rank + 1) * -(-total // 2))
        params = [backend.tensor(np.zeros(*each)) for each in zip(sizes, types, strict=True)]
        grads = [backend.tensor(np.ones(*each)) for each in zip(sizes, types, strict=True)]
        sharded = ShardedParameters(params, grads, world, op="sum")

        def rounded(whole, cuts=cuts, types=types):
            pieces = zip(np.split(whole, cuts), types, strict=True)
            return [
                p.astype("float64" if t == "float64" else "float32").astype(t) for p, t in pieces
            ]

        def padded(whole, own=own, kept_as=kept_as):
            return np.append(whole, 0)[own].astype(kept_as)

        def load_weights(whole, params=params):
            for parameter, values in zip(params, rounded(whole), strict=True):
                copy(parameter, backend.tensor(values))
            return np.concatenate([each.astype("float64") for each in rounded(whole)])

        def load_master(whole, sharded=sharded):
            copy(sharded.param_shard, backend.tensor(padded(whole)))

        def check_gather(master, sharded=sharded, params=params):
            read(backend, sharded.grad_shard)
            sharded.gather()
            np.testing.assert_array_equal(read(backend, sharded.param_shard), padded(master))
            for parameter, values in zip(params, rounded(master), strict=True):
                assert backend.numpy(parameter).tobytes() == values.tobytes()

        first, second, third, fourth = rng.uniform(1, 2, (4, total)) * [[1], [2], [4], [8]]
        check_gather(load_weights(first))

        # A step begins from the loaded weights.
        loaded = load_weights(second)
        sharded.reduce()
        np.testing.assert_array_equal(read(backend, sharded.param_shard), padded(loaded))
        load_master(third)
        check_gather(third)

        # Weights that are loaded in mid-step count, and only those that changed.
        sharded.reduce()
        is_changed = np.arange(total) % 3 == 0
        check_gather(np.where(is_changed, load_weights(np.where(is_changed, first, third)), third))

        load_master(fourth)
        check_gather(fourth)

        # A pretrained model, and then a checkpoint of the master alone.
        load_weights(first)
        load_master(resumed := np.where(is_changed, fourth, second))
        check_gather(resumed)

        # A checkpoint of both, with no gather before the next step.
        load_weights(third)
        load_master(third)
        sharded.reduce()
        check_gather(third)

        # A checkpoint's entry holds the weights as they are.
        loaded = load_weights(first)
        for index in range(len(params)):
            sharded.part(sharded.param_shard, index)
        np.testing.assert_array_equal(read(backend, sharded.param_shard), padded(loaded))
        sharded.close()


@pytest.mark.ranks(2)
def test_gather_refuses_a_step_in_which_nothing_could_read_the_gradients():
    world = orthostrat.get_group()
    sharded = ShardedParameters([np.ones(2)], [np.ones(2)], world, op="sum")
    sharded.gather()
    for view in (np.from_dlpack, np.frombuffer, memoryview):
        kept = view(sharded.grad_shard)
        for _ in range(2):
            sharded.reduce()
            sharded.gather()
        sharded.reduce()
        del kept
        sharded.gather()
        sharded.reduce()
        with pytest.raises(RuntimeError, match="nothing has read grad_shard"):
            sharded.gather()
        view(sharded.grad_shard)
        sharded.gather()
        sharded.gather()
    sharded.reduce()
    world.all_gather(np.zeros(2), sharded.grad_shard)
    sharded.gather()

    # A member that holds only padding has nothing to read.
    sharded = ShardedParameters([np.ones(1)], [np.ones(1)], world, op="sum")
    sharded.reduce()
    for _ in sharded.segments:
        np.from_dlpack(sharded.grad_shard)
    sharded.gather()


@needs_nvrtc_wheel
@pytest.mark.ranks(1)
def test_the_real_nvrtc_compiles_the_kernel_that_follows_loaded_weights():
    image, log = _core._compile_merge(90)
    assert (log, b".text.orthostrat_merge\0" in image) == ("", True)
    ptx, _ = _core._compile_merge(990)
    assert b".ftz" not in ptx
    assert b".local" not in ptx
