"""Rank 0 lists a model's buffers in another order than the ranks to which it broadcasts them.

Reported in https://github.com/verl-project/verl/issues/6365
"""

import torch
import torch.distributed as dist
from launch import MENDED, start

rank = start()
model = torch.nn.Module()
sizes = {"full_rotary": 256, "sliding_rotary": 128}
for name in list(sizes) if rank == 0 else reversed(sizes):
    model.register_buffer(name, torch.zeros(sizes[name]))
buffers = dict(model.cuda().named_buffers())
for name in sorted(buffers) if MENDED else buffers:
    dist.broadcast(buffers[name], 0)  # reported
