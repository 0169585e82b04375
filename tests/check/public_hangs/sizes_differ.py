"""One rank all-reduces a longer tensor. NCCL then hangs, or returns wrong numbers.

Reported in https://github.com/NVIDIA/nccl/issues/1417
"""

import torch
import torch.distributed as dist
from launch import MENDED, start

rank = start()
lengths = torch.ones(4 if rank != 2 or MENDED else 5).to(rank)
dist.all_reduce(lengths)  # reported
