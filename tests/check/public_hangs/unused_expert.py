"""An expert gets no tokens on one rank, so FSDP2 reduces fewer gradients there.

Reported in https://github.com/pytorch/pytorch/issues/158719
"""

import torch
from launch import MENDED, start
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


class Experts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = torch.nn.ModuleList(torch.nn.Linear(64, 64) for _ in range(2))

    def forward(self, x, choices):
        total = 0
        for number, expert in enumerate(self.experts):
            if len(tokens := x[choices == number]) or MENDED:
                total = total + expert(tokens).sum()
        return total


rank = start()
model = fully_shard(Experts(), mesh=init_device_mesh("cuda", (4,)))
choices = torch.tensor([0, 0, 0, 0] if rank == 3 else [0, 1, 0, 1], device="cuda")
loss = model(torch.randn(4, 64, device="cuda"), choices)
loss.backward()  # reported
