"""Two ranks each send before they receive. NCCL's send may block until its receive is posted.

Reported in https://github.com/NVIDIA/nccl/issues/783
"""

import torch
import torch.distributed as dist
from launch import MENDED, start

rank = start()
peer = rank ^ 1
own, other = torch.ones(16, device="cuda"), torch.empty(16, device="cuda")
if MENDED:
    transfers = [dist.P2POp(dist.isend, own, peer), dist.P2POp(dist.irecv, other, peer)]
    for work in dist.batch_isend_irecv(transfers):
        work.wait()
else:
    dist.send(own, peer)  # reported
    dist.recv(other, peer)
