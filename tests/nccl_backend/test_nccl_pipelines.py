"""Sends and receives on NCCL, where each one holds its stream until the peer takes part."""

import itertools

import pytest
import standin
from support.devices import (
    OLDEST_AND_NEWEST,
    each_flavour,
    full,
    on_standin,
    on_standin_and_gpus,
    only_value,
)
from support.jobs import sync_ranks

import orthostrat
from orthostrat import CollectiveTimeoutError, MismatchError, OrthogonalStrategy, PPGroup

LARGE = 4 << 20  # int32: more than NCCL buffers


def pipeline():
    return OrthogonalStrategy([("pp", orthostrat.get_world_size(), PPGroup)]).strategy_group("pp")


@on_standin_and_gpus(2, 4, versions=OLDEST_AND_NEWEST, slow=["standin2.14.3-4"])
def test_one_forward_one_backward(backend):
    pp, batches = pipeline(), 6
    stage, stages = pp.stage, pp.world_size
    warmup = stages - 1 - stage

    def exchange(**transfers):
        ends = {"send_forward": pp.is_last_stage, "recv_backward": pp.is_last_stage}
        present = {
            name: tensor
            for name, tensor in transfers.items()
            if tensor is not None and not ends.get(name, pp.is_first_stage)
        }
        if present:
            pp.exchange(**present)

    for _ in each_flavour(backend):
        # Each stage adds 1 going forward and 1000 going backward, after a wait on the host.
        inputs = [full(backend, 10 * i if pp.is_first_stage else -1, 3) for i in range(batches)]
        grads = [full(backend, -10 * i if pp.is_last_stage else -1, 5) for i in range(batches)]

        def forward(i, inputs=inputs):
            return full(backend, only_value(inputs[i]) + 1, 3)

        def backward(i, grads=grads):
            return full(backend, only_value(grads[i]) + 1000, 5)

        for i in range(warmup):
            exchange(recv_forward=inputs[i])
            exchange(send_forward=forward(i))
        exchange(recv_forward=inputs[warmup])
        for i in range(warmup, batches):
            exchange(send_forward=forward(i), recv_backward=grads[i - warmup])
            following = inputs[i + 1] if i + 1 < batches else None
            exchange(send_backward=backward(i - warmup), recv_forward=following)
        for i in range(batches - warmup, batches):
            exchange(recv_backward=grads[i])
            exchange(send_backward=backward(i))
        assert [only_value(x) for x in inputs] == [10 * i + stage for i in range(batches)]
        assert [only_value(x) for x in grads] == [1000 * warmup - 10 * i for i in range(batches)]


@on_standin_and_gpus(
    1, 2, 3, versions=OLDEST_AND_NEWEST, slow=["standin2.14.3-1", "standin2.14.3-3"]
)
def test_wrap_around_keeps_directions_apart_in_any_order_and_at_any_size(backend):
    pp = pipeline()
    stage, stages = pp.stage, pp.world_size
    orders = list(itertools.permutations(range(4)))
    for step, size in enumerate([3] * len(orders) + [LARGE]):
        before, after = full(backend, -1, size), full(backend, -1, size + 2)
        transfers = [
            (pp.send_forward, full(backend, 10 + stage, size)),
            (pp.recv_forward, before),
            (pp.send_backward, full(backend, 20 + stage, size + 2)),
            (pp.recv_backward, after),
        ]
        if step % 3:
            with orthostrat.batch():
                for index in orders[(step + 7 * stage) % len(orders)]:
                    method, tensor = transfers[index]
                    method(tensor, wrap=True)
        else:
            named = {method.__name__: tensor for method, tensor in transfers}
            pp.exchange(**named, wrap=True, sync_op=False).wait()
        assert only_value(before) == 10 + (stage - 1) % stages
        assert only_value(after) == 20 + (stage + 1) % stages
    if backend.name == "standin":
        assert (standin.counters()["communicators_made"] == 0) == (stages == 1)


@on_standin_and_gpus(2)
def test_a_batch_on_several_groups_does_not_depend_on_the_order_of_its_peer(backend):
    groups = [orthostrat.new_group([0, 1], channel=name) for name in "ab"]
    rank = orthostrat.get_rank()
    for order in [None, (0, 1), (1, 0)]:
        tensors = [full(backend, 7 + i if rank else -1) for i in range(2)]
        if rank == 0 or order is None:
            with orthostrat.batch():
                for group, tensor in zip(groups, tensors, strict=True):
                    (group.send if rank else group.recv)(tensor)
        else:
            for i in order:
                groups[i].send(tensors[i])
        assert [only_value(tensor) for tensor in tensors] == [7, 8]


@on_standin_and_gpus(2)
def test_large_messages_cross_on_one_group_and_keep_their_order(backend):
    world = orthostrat.get_group()
    for size, sends_first in itertools.product([1, LARGE], [True, False]):
        received = [full(backend, -1, size) for _ in range(2)]
        calls = [(world.send, full(backend, 10 * world.rank + i, size)) for i in range(2)]
        calls += [(world.recv, tensor) for tensor in received]
        with orthostrat.batch():
            for method, tensor in calls if sends_first else calls[2:] + calls[:2]:
                method(tensor)
        assert [only_value(x) for x in received] == [10 * (1 - world.rank) + i for i in range(2)]


@on_standin_and_gpus(4)
def test_two_stages_can_exchange_while_the_others_are_away(backend):
    pp, received = pipeline(), full(backend, -1)
    if pp.stage == 0:
        pp.exchange(send_forward=full(backend, 1), recv_backward=received)
    if pp.stage == 1:
        pp.exchange(send_backward=full(backend, 2), recv_forward=received)
    assert only_value(received) == [2, 1, -1, -1][pp.stage]
    sync_ranks()


@on_standin_and_gpus(2)
def test_sends_that_face_each_other_end_in_an_error_naming_both(backend):
    sync_ranks()
    group = orthostrat.new_group([0, 1], timeout=1.5 if backend.name == "standin" else 5)
    with pytest.raises(CollectiveTimeoutError, match=r"rank (0 .* 1|1 .* 0) to receive"):
        group.send(full(backend, 1, 4 * LARGE), sync_op=False).synchronize()
    sync_ranks()


@on_standin(1)
def test_a_message_to_oneself_needs_both_sides_and_they_must_agree(backend):
    world, first, second = orthostrat.get_group(), full(backend, 0), full(backend, 0, 5)

    def post(*received):
        with orthostrat.batch():
            for tensor in received:
                world.recv(tensor, 0)
            world.send(full(backend, 1), 0)
            world.send(full(backend, 2, 5), 0)

    with pytest.raises(ValueError, match="post both sides in one batch"):
        world.send(first, 0, sync_op=False)
    with pytest.raises(ValueError, match="post both sides in one batch"):
        post(first)
    post(first, second)
    assert (only_value(first), only_value(second)) == (1, 2)
    with pytest.raises(MismatchError, match="sends 4 elements to rank 0, which expects 5"):
        post(second, first)
