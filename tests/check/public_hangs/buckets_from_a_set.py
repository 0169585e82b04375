"""Gradient buckets are reduced in the order of a set, which differs between ranks.

Reported in https://github.com/NVIDIA/Megatron-LM/pull/2218
"""

import torch
import torch.distributed as dist
from launch import MENDED, start


class Bucket:
    def __init__(self, number):
        self.number, self.gradient = number, torch.ones(64 * (number + 1), device="cuda")

    def __hash__(self):
        return (self.number + (rank == 2)) % 3  # As an address does, it differs between ranks.


rank = start()
ready = {Bucket(number) for number in range(3)}
for bucket in sorted(ready, key=lambda each: each.number) if MENDED else ready:
    shard = bucket.gradient.new_empty(len(bucket.gradient) // 4)
    dist.reduce_scatter_tensor(shard, bucket.gradient)  # reported
