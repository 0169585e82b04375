"""Real Paddle tensors in CPU memory, and a Group under `paddle.distributed`'s own functions."""

import sys

import ml_dtypes
import numpy as np
import pytest

import orthostrat

paddle = pytest.importorskip("paddle", reason="paddlepaddle is not installed")
dist = paddle.distributed


@pytest.fixture
def world():
    paddle.set_device("cpu")
    orthostrat.init(timeout=120)
    return orthostrat.get_group()


def tensor(*values):
    return paddle.to_tensor(values, "float32")


def zeros(count):
    return [tensor(0) for _ in range(count)]


def values(tensors):
    return [each.item() for each in tensors]


@pytest.mark.ranks(2)
def test_tensors_and_parameters(world):
    names = "bool int8 uint8 int16 int32 int64 float16 bfloat16 float32 float64 complex64"
    for name in names.split():
        sent = np.array([0, 1, 1]).astype(getattr(ml_dtypes, name, name))
        received = paddle.zeros([3], name)
        world.broadcast(received if world.rank else sent, 0)
        if world.rank:
            assert received.numpy().tobytes() == sent.tobytes()
    weight, whole = paddle.nn.Linear(2, 2).weight, paddle.ones([6])
    weight.set_value(np.full((2, 2), world.rank + 1, "float32"))
    references = sys.getrefcount(weight)
    for each in (weight, whole[2:4], paddle.ones([0, 3]), paddle.ones([])):
        world.all_reduce(each)
    assert (weight.tolist(), whole.tolist()) == ([[3, 3]] * 2, [1, 1, 2, 2, 1, 1])
    assert (weight.stop_gradient, sys.getrefcount(weight)) == (False, references)

    cleared = paddle.ones([3])
    cleared._clear_data()
    for each in (paddle.ones([2, 3]).t(), paddle.eye(3).to_sparse_coo(2), cleared):
        with pytest.raises(ValueError, match=r"not C-contiguous|cannot be used"):
            world.all_reduce(each)
    with pytest.raises(ValueError, match="number their reductions differently"):
        world.all_reduce(whole, dist.ReduceOp.MAX)

    sent, out = paddle.arange(100_000), np.zeros(100_000, "int64")
    world.send(sent, world.rank, sync_op=False)
    sent._clear_data()
    world.recv(out, world.rank)
    assert out.tolist() == list(range(100_000))


@pytest.mark.ranks(3)
def test_each_rank_may_use_another_framework(world):
    own = np.full(4, world.rank + 1, "float32")
    if world.rank == 1:
        own = paddle.to_tensor(own)
    if world.rank == 2:
        own = pytest.importorskip("torch", reason="torch is not installed").tensor(own)
    world.all_reduce(own)
    assert own.tolist() == [6] * 4


def check_collectives(api, group, finish, **mode):
    """The group is global ranks [2, 1], so that no position equals its rank."""
    rank, mode = orthostrat.get_rank(), {"group": group, **mode}
    ops = dist.ReduceOp
    results = {ops.SUM: 9, ops.MAX: 6, ops.MIN: 3, ops.PROD: 18}
    if api is dist.stream:  # for AVG, the plain function needs a Paddle that was built with NCCL
        results[ops.AVG] = 4.5
    for op, expected in results.items():
        finish(api.all_reduce(own := tensor(3 * rank), op, **mode))
        assert own.item() == expected
    finish(api.broadcast(own := tensor(rank), 2, **mode))
    assert own.item() == 2
    finish(api.reduce(own := tensor(rank), 1, **mode))
    assert own.item() == {1: 3, 2: 2}[rank]
    finish(api.all_gather(out := [], tensor(rank), **mode))
    assert values(out) == [2, 1]
    parts = [tensor(10 * rank), tensor(10 * rank + 1)]
    finish(api.reduce_scatter(own, parts, **mode))
    assert own.item() == [30, 32][group.rank]
    finish(api.alltoall(out := [], parts, **mode))
    assert values(out) == [20 + group.rank, 10 + group.rank]
    finish(api.alltoall_single(out := tensor(0, 0), paddle.concat(parts), **mode))
    assert out.tolist() == [20 + group.rank, 10 + group.rank]
    out = paddle.zeros([[2, 4][group.rank]])
    sizes = {"in_split_sizes": [1, 2], "out_split_sizes": [group.rank + 1] * 2}
    finish(api.alltoall_single(out, tensor(rank, 5, 6), **sizes, **mode))
    assert out.tolist() == [[2, 1], [5, 6, 5, 6]][group.rank]
    finish(api.scatter(own, parts, 1, **mode))
    assert own.item() == 10 + group.rank
    finish(api.gather(tensor(rank), out := [], 1, **mode))
    assert rank != 1 or values(out) == [2, 1]
    finish(api.send(tensor(7), 1, **mode) if rank == 2 else api.recv(own, 2, **mode))
    assert rank != 1 or own.item() == 7
    if api is dist.stream:
        finish(api.all_gather(out := tensor(0, 0), tensor(rank), **mode))
        assert out.tolist() == [2, 1]
        finish(api.reduce_scatter(own, out, **mode))
        assert own.item() == [4, 2][group.rank]
        finish(api.alltoall(out, paddle.concat(parts), **mode))
        assert out.tolist() == [20 + group.rank, 10 + group.rank]
        finish(api.scatter(own, tensor(8, 9), 2, **mode))
        assert own.item() == 8 + group.rank


@pytest.mark.filterwarnings("ignore:Specific .* is meaningless")
@pytest.mark.ranks(3)
def test_paddles_functions_take_a_group(world, monkeypatch):
    # Paddle's scatter, gather and object functions learn from this whether they are the root.
    monkeypatch.setenv("PADDLE_TRAINER_ID", str(world.rank))
    group, rank = orthostrat.new_group([2, 1], keep_order=True), world.rank
    if rank == 0:
        assert group.process_group is None
        with pytest.warns(UserWarning, match="not in group"):
            dist.all_reduce(own := tensor(5), group=group)
        assert own.item() == 5
        return
    assert (dist.get_rank(group), dist.get_world_size(group)) == (2 - rank, 2)
    assert dist.get_backend(group) == group.process_group.name() == "orthostrat"
    for api in (dist, dist.stream):
        check_collectives(api, group, lambda task: None)
        check_collectives(api, group, lambda task: task.wait(), sync_op=False)
    check_collectives(dist.stream, group, lambda task: None, use_calc_stream=True)
    dist.barrier(group)

    other, inbox = 3 - rank, zeros(2)
    transfers = [dist.P2POp(dist.irecv, each, other, group) for each in inbox]
    transfers += [dist.P2POp(dist.isend, tensor(rank + n), other, group) for n in (0, 10)]
    assert all(task.wait() and task.is_completed() for task in dist.batch_isend_irecv(transfers))
    assert values(inbox) == [other, other + 10]

    dist.all_gather_object(objects := [], {"rank": rank}, group)
    assert objects == [{"rank": 2}, {"rank": 1}]
    dist.broadcast_object_list(objects := ["x" * rank], 2, group)
    assert objects == ["xx"]

    backend, out = group.process_group, tensor(0, 0)
    backend.all_gather_partial_on_calc_stream(out, tensor(rank, 10 * rank), 2, group.rank)
    assert out.tolist() == [2, 10]
    sending = backend.send_partial(tensor(0, rank), 1 - group.rank, 2, 1, False)
    backend.recv_partial_on_calc_stream(out, 1 - group.rank, 2, 1)
    sending.synchronize()
    assert (out.tolist(), sending.is_sync()) == ([2, other], False)


# Paddle warns because it takes the root for another rank, which is the mistake under test.
@pytest.mark.filterwarnings("ignore:Specific .* is meaningless")
@pytest.mark.ranks(2)
def test_a_call_is_refused_when_paddle_mistakes_the_root_for_another_rank(world):
    if world.rank == 1:
        with pytest.raises(orthostrat.BackendError, match="Paddle takes rank 1 for rank 0"):
            dist.gather(tensor(1), [], dst=1, group=world)
        with pytest.raises(orthostrat.BackendError, match="broadcast_object_list: Paddle takes"):
            dist.broadcast_object_list(["object"], src=1, group=world)


@pytest.mark.ranks(2)
def test_gradients_are_synchronised_and_parameters_sharded():
    def model():
        paddle.seed(0)
        return paddle.nn.LayerList(paddle.nn.Linear(3, 3) for _ in range(3))

    def loss(layers, rank):
        # The transpose gives this weight a strided gradient.
        x = paddle.full([2, 3], rank + 1.0) @ layers[0].weight.t() + layers[0].bias
        return (layers[2](layers[1](x) if rank else x) ** 2).mean()

    world, whole, synced, cut = orthostrat.get_group(), model(), model(), model()
    for layers in (whole, synced, cut):
        layers[2].bias.stop_gradient = True
    context = orthostrat.ParallelContext(gradients_mean=True, all_reduce_fusion_config=[2])
    sync = orthostrat.GradientSync(synced.parameters(), world, context)
    sharded = orthostrat.ShardedParameters(cut.parameters(), cut.parameters(), world, context)
    shard, gradient = map(paddle.from_dlpack, (sharded.param_shard, sharded.grad_shard))
    optimizers = [paddle.optimizer.SGD(0.1, each.parameters()) for each in (whole, synced)]
    for _ in range(3):
        ((loss(whole, 0) + loss(whole, 1)) / 2).backward()
        loss(synced, world.rank).backward()
        loss(cut, world.rank).backward()
        assert sync.finish()
        assert sharded.reduce()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.clear_grad()
        shard.subtract_(0.1 * gradient)
        sharded.gather()
        cut.clear_gradients()
    assert not np.allclose(whole[1].weight.numpy(), model()[1].weight.numpy())
    for expected, *found in zip(*(each.parameters() for each in (whole, synced, cut)), strict=True):
        np.testing.assert_allclose([w.numpy() for w in found], [expected.numpy()] * 2, atol=1e-6)
