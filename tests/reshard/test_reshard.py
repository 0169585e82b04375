"""What Reshard sends, how much memory it takes, and what it takes as entries."""

import threading
import weakref

import ml_dtypes
import numpy as np
import pytest
import standin
from support.backends import on_backends
from support.checkpoints import ALONE, cut, noise, same
from support.devices import live, on_standin
from support.frameworks import needs_torch

import orthostrat
from orthostrat import Layout, Part, Reshard

MIB = 1 << 20
ROWS, COLUMNS = ("tp", None), (None, "tp")


def gather(value):
    return orthostrat.get_group().all_gather_object(value)


@pytest.mark.ranks(4)
def test_replicas_share_the_sending():
    rank, whole = orthostrat.get_rank(), noise((6, 10))
    for holders in ([0, 1, 2], [0, 1], [0]):
        wanting = range(len(holders), 4)
        source = {"w": whole} if rank in holders else {}
        target = {"w": np.zeros_like(whole)} if rank in wanting else {}
        layouts = [Layout({"dp": len(ranks)}, ranks) for ranks in (holders, wanting)]
        with Reshard(source, layouts[0], target, layouts[1]) as reshard:
            reshard.run()
        assert all(same(each, whole) for each in target.values())
        assert reshard.received_bytes == whole.nbytes * (rank in wanting)
        share = whole.nbytes * len(wanting) // len(holders)
        assert reshard.sent_bytes == share * (rank in holders)


@pytest.mark.ranks(4)
def test_what_travels_is_what_received_bytes_says():
    rank, layout, whole = orthostrat.get_rank(), Layout({"tp": 4}), noise((64, 64))
    rows = np.ones((16, 64), "float32")
    for dtype, size in [("float32", 4), (ml_dtypes.bfloat16, 2), ("float64", 4)]:
        columns = np.zeros_like(cut(whole, COLUMNS, layout, rank), dtype)
        source, target = {"w": (rows, ROWS)}, {"w": (columns, COLUMNS)}
        with Reshard(source, layout, target, layout, cast=True) as reshard:
            reshard.run()
            assert reshard.received_bytes == 48 * 16 * size == reshard._group.stats().bytes
        assert (columns == 1).all()


@pytest.mark.ranks(4)
def test_a_tied_target_is_filled_once():
    rank, whole = orthostrat.get_rank(), noise((3, 4))
    stages, servers = Layout({"pp": 2}), Layout({"tp": 4})
    for names in (["embed"], ["head"], ["embed", "head"]):
        source = {name: whole for stage, name in enumerate(names) if stage == rank}
        tied = np.zeros_like(expected := cut(whole, ROWS, servers, rank))  # rank 3's is empty
        with Reshard(source, stages, dict.fromkeys(["head", "embed"], (tied, ROWS)), servers) as to:
            to.run()
        assert same(tied, expected)
        assert to.received_bytes == tied.nbytes * (rank != 0)
    # Only rank 2 ties them.
    source = {"embed": whole, "head": whole} if rank == 0 else {}
    target = {"embed": np.zeros_like(whole), "head": np.zeros_like(whole)}
    target["head"] = target["embed" if rank == 2 else "head"]
    with Reshard(source, stages, target, servers) as reshard:
        reshard.run()
    assert all(same(each, whole) for each in target.values())
    assert gather(reshard.received_bytes // whole.nbytes) == [0, 2, 1, 2]


@pytest.mark.ranks(4)
def test_a_tensor_may_lie_in_its_place_in_the_other_side():
    rank, layout, whole = orthostrat.get_rank(), Layout({"tp": 4}), noise((5, 12))
    gathered = np.zeros_like(whole)
    own = gathered[:, 3 * rank : 3 * rank + 3]
    own[...] = cut(whole, COLUMNS, layout, rank)
    part, full = {"w": (own, COLUMNS), "tied": (own, COLUMNS)}, {"w": gathered, "tied": gathered}
    for source, target in [(part, full), (full, part), (full, full)]:
        with Reshard(source, layout, target, layout) as reshard:
            reshard.run()
        assert same(gathered, whole)


def test_a_fused_weight_is_filled_through_views():
    source = {"q": noise((2, 4, 3), seed=1), "k": noise((2, 1, 3), seed=2)}
    source["v"] = np.broadcast_to(np.float32(7), (2, 1, 3))
    for order in "CF":
        fused = np.zeros((2, 6, 3), "float32", order)
        target = {"q": fused[:, :4], "k": fused[:, 4:5], "v": fused[:, 5:]}
        with Reshard(source, ALONE, target, ALONE) as reshard:
            reshard.run()
        assert same(fused, np.concatenate(list(source.values()), axis=1))


@pytest.mark.ranks(4)
def test_an_optimizers_flat_shards_become_columns():
    rank, layout = orthostrat.get_rank(), Layout({"tp": 4})
    params = [noise((5, 7), seed=1), noise((3, 9), seed=2)]
    sharded = orthostrat.ShardedParameters(params, [None] * 2, orthostrat.get_group(), op="sum")
    source = {str(n): sharded.part(sharded.param_shard, n) for n in range(2)}
    expected = [cut(each, COLUMNS, layout, rank) for each in params]
    target = {str(n): (np.zeros_like(each), COLUMNS) for n, each in enumerate(expected)}
    with Reshard(source, layout, target, layout) as reshard:
        reshard.run()
    assert all(same(target[str(n)][0], expected[n]) for n in range(2))


@pytest.mark.ranks(4)
def test_threads_run_their_own_reshards_in_any_order():
    rank, layout = orthostrat.get_rank(), Layout({"tp": 4})
    wholes, found = [noise((8, 8), seed=n) for n in range(2)], np.zeros((2, 8, 8), "float32")
    reshards = [
        Reshard({"w": (cut(whole, ROWS, layout, rank), ROWS)}, layout, {"w": out}, layout)
        for whole, out in zip(wholes, found, strict=True)
    ]
    threads = [threading.Thread(target=each.run) for each in reshards[:: 1 if rank % 2 else -1]]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert same(found, np.stack(wholes))
    for each in reshards:
        each.close()


def test_closing_lets_go_of_the_tensors():
    target = {"w": np.zeros(3)}
    reference, reshard = weakref.ref(target["w"]), Reshard({"w": np.ones(3)}, ALONE, target, ALONE)
    target.clear()
    reshard.run()
    assert reference().tolist() == [1, 1, 1]
    reshard.close()
    reshard.close()
    assert reference() is None
    with pytest.raises(ValueError, match="this Reshard is closed"):
        reshard.run()


def peak_bytes():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))


@pytest.mark.unsanitized("it measures memory")
@on_backends(2, slow=["standin-2"], only=["shm", "standin"])
def test_large_tensors_take_little_scratch(backend):
    rank, layout, side = orthostrat.get_rank(), Layout({"tp": 2}), 8200
    rows = np.arange(side * side // 2, dtype="uint32").reshape(-1, side)
    rows += rank * rows.size
    source = {"w": (backend.tensor(rows) if backend.on_device else rows, ROWS)}
    columns = np.ones((side, side // 2), "uint32")
    target = {"w": (backend.tensor(columns) if backend.on_device else columns, COLUMNS)}
    # The stand-in keeps copies of messages in CPU memory, so there only the device's counts.
    used = (lambda: standin.counters()["bytes_allocated"]) if backend.on_device else peak_bytes
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")
    before = used()
    with Reshard(source, layout, target, layout) as reshard:
        reshard.run()
        assert reshard.received_bytes > 64 * MIB
        assert 0 < used() - before < 64 * MIB
    found = backend.numpy(target["w"][0]) if backend.on_device else columns
    found -= np.arange(side, dtype="uint32")[:, None] * side
    assert (found == np.arange(side // 2) + rank * side // 2).all()


@on_standin(4)
def test_gpus_use_one_communicator_and_follow_their_streams(backend):
    """Rank 3 has nothing to move, and no device."""
    rank, layout, whole = orthostrat.get_rank(), Layout({"dp": 4}), noise((6, 6))
    source, target = {}, {}
    if rank < 3:
        rows = backend.tensor(np.zeros((2, 6), "float32"))
        columns = backend.tensor(np.zeros((6, 2), "float32"))
        source["w"] = Part(rows, (2 * rank, 0), (6, 6))
        target["w"] = Part(columns, (0, 2 * rank), (6, 6))
        standin.synchronize(backend.device)
    with Reshard(source, layout, target, layout) as reshard:
        for step in range(2):
            with standin.Stream(backend.device) as stream:
                if rank < 3:
                    stream.delay(0.02)
                    rows.copy_from(whole[2 * rank : 2 * rank + 2][:: 1 - 2 * step])
                reshard.run()
                assert stream.done()
            if rank < 3:
                expected = whole.reshape(3, 2, 6)[:, :: 1 - 2 * step].reshape(6, 6)
                copies = standin.counters()["cuMemcpyDtoHAsync_v2"]
                assert same(columns.numpy(), expected[:, 2 * rank : 2 * rank + 2].copy())
                assert copies == step, "no data passes through the CPU"
        assert standin.counters()["communicators_made"] == (rank < 3)
    assert "communicators" not in live()


@pytest.mark.slow
@needs_torch
@pytest.mark.ranks(4, timeout=120)
def test_dtensors_cross_meshes_and_swapped_memory_is_followed(monkeypatch):
    import torch
    import torch.distributed as dist
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import Shard, distribute_tensor

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo")
    rank, whole = dist.get_rank(), torch.arange(35.0).reshape(5, 7)
    trainers, servers = Layout({"dp": 3}), Layout({"tp": 2}, [2, 3])
    meshes = DeviceMesh("cpu", [0, 1, 2]), DeviceMesh("cpu", [2, 3])
    # Every rank names both DTensors, whether it is on their meshes or not.
    source = {"w": torch.nn.Parameter(distribute_tensor(whole, meshes[0], [Shard(0)]))}
    target = {"w": distribute_tensor(whole.bfloat16() * 0, meshes[1], [Shard(1)])}
    if rank == 0:
        source["b"] = torch.nn.Parameter(torch.zeros(2))
    if rank == 3:
        target["b"] = torch.nn.Parameter(torch.zeros(2))
    with Reshard(source, trainers, target, servers, cast=True) as reshard:
        for step in range(1, 3):
            for each in (source, target):
                if "b" in each:
                    each["b"].data = torch.full((2,), float(step * (each is source)))
            reshard.run()
            assert rank != 3 or target["b"].tolist() == [step, step]
    if rank in servers:
        assert torch.equal(target["w"].to_local(), whole.bfloat16().chunk(2, 1)[rank - 2])
    dist.destroy_process_group()
