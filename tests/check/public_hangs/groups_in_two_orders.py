"""Ranks post an all-to-all and an all-reduce on two groups in different orders.

Reported in https://github.com/meta-pytorch/torchrec/pull/4149
"""

import torch
import torch.distributed as dist
from launch import MENDED, start

rank = start()
shards, replicas = dist.new_group(), dist.new_group()
rows, gradient = torch.ones(4, 8).cuda(), torch.ones(8).cuda()
received = torch.empty_like(rows)
if rank < 3 or MENDED:
    first = dist.all_to_all_single(received, rows, group=shards, async_op=True)
    second = dist.all_reduce(gradient, group=replicas, async_op=True)
else:
    first = dist.all_reduce(gradient, group=replicas, async_op=True)  # reported
    second = dist.all_to_all_single(received, rows, group=shards, async_op=True)
first.wait()
second.wait()
