"""Members' tensors of one size must have one shape, unless their numbers of dimensions differ."""

import itertools
import math

import numpy as np
import pytest
import standin
from support.backends import on_backends
from support.mpis import OPENMPI, on_mpis
from support.on_mpi import assert_passes

import orthostrat
from orthostrat import MismatchError


def calls(new, shape):
    """Every call in which this rank's tensor or part has `shape`."""
    size = orthostrat.get_world_size()
    whole = (size * shape[0], *shape[1:])
    flat = (math.prod(whole),)
    yield lambda group: group.all_reduce(new(shape))
    yield lambda group: group.all_reduce(new((math.prod(shape),)), out=new(shape))
    yield lambda group: group.broadcast(new(shape), 0)
    yield lambda group: group.reduce(new(shape), 1)
    yield lambda group: group.all_gather(new(flat), new(shape))
    yield lambda group: group.all_gather([new(shape) for _ in range(size)], new(shape))
    yield lambda group: group.reduce_scatter(new(shape), new(whole))
    yield lambda group: group.all_to_all(new(whole), new(whole))
    yield lambda group: group.gather(new(flat), new(shape), 0)
    yield lambda group: group.scatter(new(shape), new(flat), 0)


def maker(backend):
    return lambda shape: backend.tensor(np.ones(shape, "float32"))


@on_backends(3, only=["shm", "standin"])
def test_a_transposed_shape_is_named_in_every_collective(backend):
    rank = orthostrat.get_rank()
    for call in calls(maker(backend), (3, 2) if rank == 1 else (2, 3)):
        group = orthostrat.new_group(range(3))
        text = r"shape: ranks 0, 2 passed shape \(2, 3\); rank 1 passed shape \(3, 2\)"
        with pytest.raises(MismatchError, match=text) as caught:  # noqa: PT012
            call(group)
            orthostrat.verify()
        assert caught.value.culprits == [1]
        orthostrat.regroup()


@on_backends(3, only=["shm", "standin"])
def test_shapes_that_need_not_agree_pass(backend):
    world, new = orthostrat.get_group(), maker(backend)
    rank = world.rank
    for call in calls(new, [(6,), (2, 3), (1, 3, 2)][rank]):
        call(world)
    world.all_reduce(new((0, 2 + rank)))
    world.all_gather(new((6, 2)), new((1 + rank, 2)), counts=[1, 2, 3])
    for shapes in ([(2, 3), (3, 2), (6, 1)], [(2, 1), (2, 2), (2, 3)]):
        own = backend.tensor(np.full(shapes[rank], rank, "float32"))
        world.all_gather(parts := [new(shape) for shape in shapes], own)
        assert [backend.numpy(part).mean() for part in parts] == [0, 1, 2]
        world.gather(parts if rank == 0 else None, own, 0)
    world.all_gather_partial(
        new((3, 2) if rank else (2, 3)), new((3, 2) if rank else (2, 3)), 3, rank
    )
    if rank < 2:
        world.recv(new((6,)), 0) if rank else world.send(new((2, 3)), 1)
    orthostrat.verify()


@on_backends(3, only=["shm", "standin"])
def test_a_flat_member_does_not_hide_the_others_difference(backend):
    tensor = maker(backend)([(6,), (2, 3), (3, 2)][orthostrat.get_rank()])
    with pytest.raises(MismatchError, match="disagree on the shape") as caught:  # noqa: PT012
        orthostrat.get_group().all_reduce(tensor)
        orthostrat.verify()
    assert caught.value.culprits == [1, 2]
    assert not backend.on_device or standin.violations() == []


@on_mpis(slow=[OPENMPI])
def test_shapes_on_mpi(mpi, tmp_path):
    tests = [
        test_shapes_that_need_not_agree_pass,
        test_a_flat_member_does_not_hide_the_others_difference,
    ]
    assert_passes(mpi, 3, tests, tmp_path)


@pytest.mark.ranks(2)
def test_every_order_of_dimensions_is_told_apart_however_large():
    rank = orthostrat.get_rank()
    for dims in [(2, 3, 5), (1, 3, 20000), (2, 3, 600, 1), (2, *[1] * 17, 3)]:
        others = {*itertools.islice(itertools.permutations(dims), 6), dims[::-1]} - {dims}
        for other in sorted(others):
            with pytest.raises(MismatchError, match="disagree on the shape"):
                orthostrat.new_group([0, 1]).all_reduce(np.ones(other if rank else dims, "uint8"))


def test_an_output_of_another_shape_is_refused():
    world = orthostrat.get_group()
    with pytest.raises(ValueError, match=r"out has shape \(3, 2\), but tensor has shape \(2, 3\)"):
        world.all_reduce(np.ones((2, 3)), out=np.ones((3, 2)))
    with pytest.raises(ValueError, match=r"out\[0\] has shape \(3, 2\)"):
        world.all_gather([np.ones((3, 2))], np.ones((2, 3)))
