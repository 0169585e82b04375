"""The last rank gets one batch fewer and exits, while the others are in backward.

Reported in https://github.com/k2-fsa/snowfall/issues/152
"""

import contextlib

import torch
from launch import MENDED, start
from torch.nn.parallel import DistributedDataParallel

rank = start()
model = DistributedDataParallel(torch.nn.Linear(8, 8).cuda(), device_ids=[rank])
batches = torch.randn(15, 2, 8).split(4)[rank]
with model.join() if MENDED else contextlib.nullcontext():
    for batch in batches:
        model(batch.cuda()).sum().backward()  # reported
