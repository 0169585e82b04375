"""Rank 0 alone validates through DDP, whose forward pass broadcasts the buffers.

Reported in https://github.com/pytorch/pytorch/issues/54059
"""

import torch
import torch.distributed as dist
from launch import MENDED, start
from torch.nn.parallel import DistributedDataParallel

rank = start()
layers = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8))
model = DistributedDataParallel(layers.cuda(), device_ids=[rank])
for _ in range(2):
    model(torch.randn(4, 8, device="cuda")).sum().backward()
if rank == 0:
    validated = model.module if MENDED else model
    with torch.no_grad():
        validated.eval()(torch.randn(4, 8, device="cuda"))  # reported
dist.barrier()
