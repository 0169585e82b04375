"""A save ends with a barrier, but only rank 0 calls it. The job hangs one barrier later.

Reported in https://github.com/alan-turing-institute/autocast/pull/386
"""

import io

import torch
import torch.distributed as dist
from launch import MENDED, start


def save_checkpoint(model):
    if rank == 0:
        torch.save(model.state_dict(), io.BytesIO())
    dist.barrier()  # reported


rank = start()
model = torch.nn.Linear(8, 8).cuda()
if rank == 0 or MENDED:
    save_checkpoint(model)
dist.barrier()
dist.destroy_process_group()
