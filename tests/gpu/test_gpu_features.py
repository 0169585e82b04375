"""What a large job uses, checked without the stand-in's counters so that it runs on real GPUs."""

import os

import numpy as np
import pytest
from support.devices import on_gpus, on_standin_and_gpus, only_value, sum_of_ones

import orthostrat
from orthostrat import GradientSync, ParallelContext
from orthostrat._job.store_transport import DirectoryTransport


@on_standin_and_gpus(2, slow=["standin-2"])
def test_barriers_and_objects_leave_the_store_between_hosts(backend, monkeypatch, tmp_path):
    monkeypatch.setenv("ORTHOSTRAT_HOST_ID", f"host{os.environ['RANK']}")
    monkeypatch.setenv("ORTHOSTRAT_STORE", str(tmp_path / "store"))
    posted, post = [], DirectoryTransport.post
    monkeypatch.setattr(DirectoryTransport, "post", lambda *each: posted.append(1) or post(*each))
    world = orthostrat.get_group()
    assert sum_of_ones(backend, world) == 2
    world.barrier()
    before = len(posted)
    for size in (0, 7, (1 << 20) + 3):
        sent = [np.random.default_rng(rank).bytes(size + rank) for rank in range(2)]
        assert world.all_gather_object(sent[world.rank]) == sent
        assert world.broadcast_object(sent[world.rank], 1) == sent[1]
        world.barrier()
    assert len(posted) == before > 0
    orthostrat.verify()


@on_standin_and_gpus(2, slow=["standin-2"])
def test_registered_buckets_give_the_same_sums(backend, monkeypatch):
    monkeypatch.setenv("ORTHOSTRAT_REGISTER_BUFFERS", "1")
    grads = [backend.tensor(np.ones(size, "float32")) for size in (3, 1 << 16)]
    context = ParallelContext(enable_all_reduce_fusion=True)
    sync = GradientSync(grads, orthostrat.get_group(), context, op="sum")
    for step in (1, 2):
        sync.finish()
        assert [only_value(grad) for grad in grads] == [2**step] * 2
    sync.close()


@on_gpus(2)
def test_torch_premultiplies_in_a_registered_pool(backend):
    pytest.importorskip("orthostrat.torch")
    torch, dist = backend.torch, backend.torch.distributed
    device = torch.device("cuda", backend.device)
    dist.init_process_group("orthostrat", device_id=device)
    theirs = dist.group.WORLD._get_backend(device)
    pool = torch.cuda.MemPool(theirs.mem_allocator)
    with torch.cuda.use_mem_pool(pool):
        tensor = torch.full((1 << 20,), 2.0 + dist.get_rank(), device=device)
    theirs.register_mem_pool(pool)
    dist.all_reduce(tensor, dist._make_nccl_premul_sum(dist.get_rank() + 0.5))
    assert only_value(tensor) == 5.5
    theirs.deregister_mem_pool(pool)
    dist.destroy_process_group()
