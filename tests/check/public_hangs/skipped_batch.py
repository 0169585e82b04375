"""One rank skips a batch that it cannot use, and with it the all-reduce of its gradients.

Reported in https://github.com/NVIDIA-NeMo/Automodel/pull/2468
"""

import torch
import torch.distributed as dist
from launch import MENDED, start
from torch.nn.parallel import DistributedDataParallel

rank = start()
model = DistributedDataParallel(torch.nn.Linear(8, 8).cuda(), device_ids=[rank])
for step in range(6):
    is_usable = torch.tensor(int((rank, step) != (2, 3)), device="cuda")
    if MENDED:
        dist.all_reduce(is_usable, dist.ReduceOp.MIN)
    if not is_usable:
        continue
    model(torch.randn(2, 8, device="cuda")).sum().backward()  # reported
dist.barrier()
