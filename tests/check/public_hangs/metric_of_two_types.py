"""A NumPy scalar in one rank's running sum makes that rank's tensor float64.

Reported in https://github.com/modelscope/ms-swift/pull/9551
"""

import numpy as np
import torch
import torch.distributed as dist
from launch import MENDED, start

rank = start()
correct, seen = 0.0, 8
if rank == 1:
    correct += np.all(np.arange(3) < 5)
totals = torch.tensor([correct, seen], dtype=torch.float64 if MENDED else None, device="cuda")
dist.all_reduce(totals)  # reported
