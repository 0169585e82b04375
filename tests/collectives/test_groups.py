"""Handles: what they say, which of them share a communicator, and how they end."""

import copy
import gc
import os
from pathlib import Path

import numpy as np
import pytest
from support.backends import on_backends
from support.processes import wait_until

import orthostrat
from orthostrat import BackendError, StrategyError, get_group, new_group


def total(group):
    tensor = np.ones(1)
    group.all_reduce(tensor)
    return tensor[0]


def segments():
    """Shared mappings, other than each rank's bell and flight record."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    spans = [line.split()[0].split("-") for line in lines if "memfd:orthostrat" in line]
    sizes = [int(end, 16) - int(start, 16) for start, end in spans]
    return [size for size in sizes if size > 512 << 10]


@pytest.mark.ranks(3)
def test_attributes_on_members_and_others():
    orthostrat.init(timeout=90)
    rank, world = orthostrat.get_rank(), get_group()
    assert (world.id, world.name, world.ranks, world.rank) == (0, "world", [0, 1, 2], rank)
    assert new_group(np.array([2, 0])).ranks == [0, 2]
    group = new_group([2, 0], keep_order=True, channel="c", timeout=7)
    assert (group.ranks, group.nranks, group.backend, group.timeout) == ([2, 0], 2, "orthostrat", 7)
    assert (group.name, world.timeout) == (f"group_{group.id}", 90)
    assert repr(group) == f"<Group (channel 'c') ranks=[2, 0] rank={group.rank} id={group.id}>"
    assert copy.deepcopy({"group": group})["group"] is group
    with pytest.raises(AttributeError):
        group.rank = 0
    if rank == 1:
        assert (group.rank, group.world_size, group.is_member()) == (-1, -1, False)
        assert (group.get_group_rank(0), group.get_global_rank(0)) == (-1, -1)
        for call in (group.barrier, group.connect, lambda: group.broadcast_object(1, -1)):
            with pytest.raises(StrategyError, match="rank 1: this rank is not a member"):
                call()
        group.close()
        return
    assert (group.rank, group.world_size, group.is_member()) == (1 - rank // 2, 2, True)
    assert (group.get_group_rank(2), group.get_global_rank(1)) == (0, 0)
    assert (group.process_group.rank(), group.process_group.size()) == (group.rank, 2)
    with pytest.raises(StrategyError, match="rank 1 is not in"):
        group.get_group_rank(1)
    with pytest.raises(StrategyError, match="no position 2"):
        group.get_global_rank(2)


@pytest.mark.ranks(4)
def test_ids_depend_on_the_channel_and_ordered_members_alone():
    groups = [
        new_group(ranks, keep_order=True, channel=channel)
        for ranks in ([0], [1], [0, 1], [1, 0], [0, 2], [0, 1, 2], range(4), [3, 2, 1, 0])
        for channel in ("", "a", "b", "a\0", "é" * 200)
    ]
    ids = [group.id for group in groups]
    assert len(set(ids)) == len(ids)
    assert all(0 <= each < 2**63 for each in ids)
    assert get_group().all_gather_object(ids) == [ids] * 4
    assert new_group(range(0, 4, 2), timeout=1).id == new_group((2, 0)).id
    assert new_group([1, 3, 2, 0]).id == 0
    assert all(get_group(group.id) is group for group in groups if group.id)
    groups[0].close()
    del groups[1]
    for missing in (ids[0], ids[1], -1, 2**70):
        with pytest.raises(KeyError, match=str(missing)):
            get_group(missing)


@pytest.mark.ranks(4)
def test_roots_and_peers_are_positions():
    rank = orthostrat.get_rank()
    group = new_group(orthostrat.Layout({"dp": 2, "tp": 2}).group_of(rank, "tp"))
    tensor = np.array([rank])
    group.broadcast(tensor, 0)
    assert get_group().all_gather_object(tensor[0]) == [0, 0, 2, 2]
    for call in (
        *(group.broadcast, group.reduce, group.send, group.recv, group.broadcast_object),
        lambda tensor, root: group.gather(np.array([0, 0]), tensor, root),
        lambda tensor, root: group.scatter(tensor, np.array([0, 0]), root),
    ):
        with pytest.raises(ValueError, match="is 2, but it is a position in the group"):
            call(tensor, 2)


@on_backends(3)
def test_uneven_all_gather_after_sharing_lengths(backend):
    world = get_group()
    own = backend.tensor(np.full(world.rank, world.rank))
    lengths = world.all_gather_object(len(own))
    out, outs = backend.tensor(np.full(3, 0)), [backend.tensor(np.full(n, 0)) for n in lengths]
    world.all_gather(out, own, counts=lengths)
    world.all_gather(outs, own)
    assert backend.numpy(out).tolist() == [1, 2, 2]
    assert [backend.numpy(part).tolist() for part in outs] == [[], [1], [2, 2]]


@pytest.mark.ranks(2)
def test_equal_groups_share_one_segment_of_fixed_size():
    axes = [(name, 1, orthostrat.DPGroup) for name in ("dp", "cp")]
    strategy = orthostrat.OrthogonalStrategy([*axes, ("tp", 2, orthostrat.MPGroup)])
    unused = [new_group([0, 1], channel=str(n)) for n in range(5)]
    assert segments() == []
    for _ in range(50):
        groups = [strategy.group(*axes) for axes in (["tp"], ["tp", "cp"], ["tp", "dp"], ["cp"])]
        assert [*map(total, groups)] == [2, 2, 2, 1]
    (size,) = segments()
    groups[0].all_reduce(np.ones(1 << 22))
    assert segments() == [size]
    assert total(strategy.group("tp", channel="overlap")) == 2
    assert segments() == [size, size]
    del unused


@pytest.mark.ranks(3)
def test_only_members_take_part_and_in_any_order(tmp_path):
    rank = int(os.environ["RANK"])
    if rank == 0:
        wait_until((tmp_path / "formed").exists)
    else:
        assert total(new_group([1, 2])) == 2
        (tmp_path / "formed").touch()
    # Each touches the next rank's pair first, which would deadlock if connecting blocked.
    pairs = [new_group([rank, (rank + step) % 3], channel="ring") for step in (1, -1)]
    tensors = [np.array([rank]) for _ in pairs]
    tasks = [g.all_reduce(t, sync_op=False) for g, t in zip(pairs, tensors, strict=True)]
    assert all(task.wait() for task in tasks)
    assert [t[0] for t in tensors] == [sum(pair.ranks) for pair in pairs]


@pytest.mark.ranks(2)
def test_handles_share_their_call_order_and_dropping_one_closes_nothing():
    first, second = (new_group([0, 1], channel="c") for _ in range(2))
    assert total([first, second][first.rank]) == 2
    if first.rank == 0:
        del first, second
        gc.collect()
    assert total(new_group([0, 1], channel="c")) == 2
    assert len(segments()) == 1


@pytest.mark.ranks(3)
def test_close_finishes_pending_work_and_other_handles_reconnect():
    kept = new_group(range(3), channel="c")
    for turn in range(30):
        with new_group(range(3), channel="c") as group:
            tensor = np.ones(1 + 50_000 * (turn % 2))
            task = group.all_reduce(tensor, sync_op=False)
        assert task.is_completed()
        assert (tensor == 3).all()
        assert segments() == []
        assert turn % 3 or total(kept) == 3
    group.close()
    assert (group.ranks, repr(group).endswith(" closed>")) == ([0, 1, 2], True)
    with pytest.raises(BackendError, match="this handle is closed"):
        group.barrier()
    get_group().close()
    get_group().connect("cpu")
    assert len(segments()) == 1
    assert total(get_group()) == 3


@pytest.mark.ranks(1)
def test_a_conflicting_nccl_config_is_refused():
    first = new_group([0], nccl_config={"maxCTAs": 4})
    assert new_group([0], nccl_config={"maxCTAs": 4}).id == new_group([0]).id == first.id
    with pytest.raises(StrategyError, match="nccl_config conflicts"):
        new_group([0], nccl_config={"maxCTAs": 8})
    assert total(new_group([0], channel="wide", nccl_config={"maxCTAs": 8})) == total(first) == 1


def available_memory():
    fields = Path("/proc/meminfo").read_text().split()
    available = int(fields[fields.index("MemAvailable:") + 1]) << 10
    limit = Path("/sys/fs/cgroup/memory.max")
    text = limit.read_text().strip() if limit.exists() else "max"
    return available if text == "max" else min(available, int(text))


@pytest.mark.slow
@pytest.mark.skipif(available_memory() < 6 << 30, reason="it needs 6 GiB of free memory")
@pytest.mark.ranks(2)
def test_sizes_and_offsets_above_2_to_the_31():
    world, tensor = get_group(), np.zeros(2**31 + 8, "uint8")
    markers = [0, 2**31 - 1, 2**31, 2**31 + 7]
    tensor[markers] = [1, 2, 3, 4] if world.rank == 0 else 9
    world.broadcast(tensor, 0)
    world.all_reduce(tensor)
    assert (tensor[markers].tolist(), np.count_nonzero(tensor)) == ([2, 4, 6, 8], 4)
    tensor[markers] += world.rank
    counts = [2**31 - 1, 9]
    world.all_gather(tensor, np.split(tensor, counts[:1])[world.rank], counts=counts)
    assert tensor[markers].tolist() == [2, 5, 7, 9]
    tensor[markers] *= 1 + world.rank
    world.send(tensor) if world.rank else world.recv(tensor)
    assert (tensor[markers].tolist(), np.count_nonzero(tensor)) == ([4, 10, 14, 18], 4)
