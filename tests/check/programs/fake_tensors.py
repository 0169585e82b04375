"""What holds of fake tensors, on 3 ranks. A comment gives the kind of each note that is due."""

import math
import resource
import sys
import threading
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

import orthostrat


def peak_mebibytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10


dist.init_process_group("nccl")
rank, world, folder = dist.get_rank(), orthostrat.get_group(), Path(sys.argv[1])
before = peak_mebibytes()

# Each of these tensors would take 64 GiB or more.
COUNT = 1 << 34
huge = torch.ones(COUNT, device="cuda").add_(1)
assert huge.new_empty(0).resize_(COUNT).shape == huge.shape
whole = torch.zeros(3, COUNT)
dist.all_reduce(huge)
dist.broadcast(huge, 1, async_op=True).wait()
dist.all_gather(list(whole), huge)
dist.reduce_scatter(huge, list(whole))
world.all_to_all(torch.empty_like(whole), whole)
ring = [
    dist.P2POp(dist.isend, huge, (rank + 1) % 3),
    dist.P2POp(dist.irecv, whole[0], (rank - 1) % 3),
]
for work in dist.batch_isend_irecv(ring):
    work.wait()
dist.all_reduce(whole[:, ::2])
thread = threading.Thread(target=huge.zero_)
thread.start()
thread.join()
storage = huge.untyped_storage()
assert storage.resize_(0).nbytes() == 0
assert storage.resize_(4 * COUNT).size() == 4 * COUNT

# One member's fake tensor stops a large call for all, and the calls after it are in step.
for faker in range(3):
    real = torch.from_numpy(np.full(100_000, rank, np.float32))
    dist.all_reduce(torch.ones(100_000) if rank == faker else real)
    sizes = [100_000 if each == faker else 2 for each in range(3)]
    world.all_gather(torch.empty(sum(sizes)), torch.ones(sizes[rank]), counts=sizes)
    if rank < 2:
        (dist.recv if rank else dist.send)(torch.ones(100_000) if rank == faker else real, 1 - rank)
    world.all_reduce(array := np.ones(100_000))
    assert (array == 3).all()

# Small tensors, integers and objects are real, and reading them is not noted.
dist.all_reduce(lengths := torch.full((100_000,), rank))
assert lengths.sum().item() == 300_000
assert (torch.arange(4.0) * 2).tolist() == [0, 2, 4, 6]
assert huge.new_zeros(2).tolist() == [0, 0]
dist.all_gather_object(texts := [None] * 3, str(rank) * (2 << 20))
assert [each[-1] for each in texts] == ["0", "1", "2"]

layer = torch.nn.Linear(1 << 17, 1 << 17, device="meta").to_empty(device="cuda")
layer.reset_parameters()
logits = layer(torch.randn(64, 1 << 17))
loss = logits.square().mean()
loss.backward()
assert layer.weight.grad.shape == layer.weight.shape
with torch.inference_mode():
    assert layer(logits).T.reshape(-1).shape == (64 << 17,)
assert math.log(loss.item()) == 0  # read
assert torch.isfinite(logits[:4]).all()  # read
assert not torch.isnan(logits).any()  # read
assert logits.topk(2).indices[:2].tolist() == [[0, 1], [2, 3]]  # read
assert len(logits[logits[:, 0] > 0]) == 0  # shape
dist.broadcast(shared := loss.detach() if rank == 2 else torch.zeros(()), 2)
assert shared.numpy() == 1  # read
assert peak_mebibytes() - before < 400

torch.save({"model": layer.state_dict()}, folder / "model.pt")  # save
torch.save({"step": torch.tensor(7)}, folder / f"step{rank}.pt")
dist.destroy_process_group()
