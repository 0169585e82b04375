"""What scripts for GPUs ask of torch, on 2 ranks."""

import io
import os
import pickle
import threading

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import orthostrat

rank = int(os.environ["LOCAL_RANK"])
assert not torch.ones(1).is_cuda  # It has not asked for a GPU yet.
assert torch.cuda.is_available()
assert dist.is_nccl_available()
assert torch.cuda.device_count() == torch.accelerator.device_count() == 2
assert torch.cuda.nccl.version() >= (2, 10)
torch.cuda.set_device(rank)
assert torch.cuda.current_device() == rank
device = torch.device(rank)
assert device == torch.device(f"cuda:{rank}") == pickle.loads(pickle.dumps(device))
dist.init_process_group("nccl", device_id=device)

for place in ("cuda", f"cuda:{rank}", device, rank):
    x = torch.ones(2)
    made = [
        *(x.to(place), x.to(place, torch.float32), x.to(device=place), x.cuda(place)),
        *(torch.ones(2, device=place), torch.ones_like(x, device=place)),
        *(torch.tensor([1.0, 1.0], device=place), x.new_ones(2, device=place)),
    ]
    assert all(each.is_cuda and each.tolist() == [1, 1] for each in made)
    torch.nn.Linear(2, 2, device=place).to(place).cuda(place).to_empty(device=place)
assert x.to(torch.int64).dtype == x.type("torch.cuda.LongTensor").dtype == torch.int64
assert torch.cuda.FloatTensor([3]).item() == 3
assert torch.zeros(2, pin_memory=True).pin_memory().cuda(non_blocking=True).sum() == 0
assert list(torch.utils.data.DataLoader([3], pin_memory=True)) == [3]
with torch.device("meta"):
    assert torch.ones(2).is_meta
    assert not torch.ones(2, device="cuda").is_meta
with torch.device("cuda"):
    assert torch.ones(2).sum() == 2
torch.set_default_device(device)
assert torch.ones(2).sum() == 2
torch.set_default_device(None)

# The backward pass and other threads are covered too.
found = []
leaf = torch.ones(2, requires_grad=True)
leaf.register_hook(lambda _: found.append(torch.ones(1, device="cuda")))
leaf.sum().backward()
thread = threading.Thread(target=lambda: found.append(torch.ones(1).cuda()))
thread.start()
thread.join()
assert len(found) == 2

torch.manual_seed(1)
state = torch.cuda.get_rng_state()
torch.cuda.manual_seed(rank)
torch.cuda.set_rng_state(state)
dist.all_gather_object(drawn := [None, None], torch.rand(1).item())
assert drawn[0] == drawn[1]
generator = torch.Generator(device="cuda").manual_seed(0)
assert isinstance(generator, torch.Generator)
torch.randn(2, generator=generator, device="cuda")

layer = torch.nn.Linear(2, 2).cuda()
with torch.autocast("cuda", torch.bfloat16):
    assert layer(x).dtype == torch.get_autocast_dtype("cuda") == torch.bfloat16
    assert torch.is_autocast_enabled()
    with torch.autocast(device_type="cuda", enabled=False):
        assert layer(x).dtype == torch.float32
with torch.autocast("cuda"):
    assert layer(x).dtype == torch.float16
assert torch.amp.GradScaler("cuda").is_enabled()

side, began, ended = torch.cuda.Stream(), torch.cuda.Event(enable_timing=True), torch.cuda.Event()
began.record()
side.wait_stream(torch.cuda.current_stream())
with torch.cuda.device(rank), torch.cuda.stream(side), torch.cuda.nvtx.range("sum"):
    dist.all_reduce(total := torch.ones(2, device="cuda"))
    total.record_stream(side)
    orthostrat.get_group().connect(device)
    orthostrat.get_group().all_reduce(total, stream=side)
torch.cuda.current_stream().wait_event(side.record_event(ended))
torch.cuda.synchronize()
assert total.tolist() == [4, 4]
assert began.elapsed_time(ended) > 0
assert torch.cuda.max_memory_allocated() < torch.cuda.get_device_properties(device).total_memory

graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    dist.all_reduce(total)
graph.replay()  # replay

torch.save(total, saved := io.BytesIO())
assert torch.load(io.BytesIO(saved.getvalue()), map_location=device).shape == (2,)
assert init_device_mesh("cuda", (2,)).size() == 2
assert dist.split_group(split_ranks=[[0], [1]]).size() == 1
options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
dist.barrier(dist.new_group(backend="nccl", pg_options=options), device_ids=[rank])
dist.broadcast_object_list(names := [rank], device=device)
assert names == [0]
dist.destroy_process_group()
