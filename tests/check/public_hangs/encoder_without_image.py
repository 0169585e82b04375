"""A rank whose batch has no image skips the sharded vision encoder, and so its all-gather.

Reported in https://github.com/pytorch/torchtitan/pull/4777
"""

import torch
from launch import MENDED, start
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.vision, self.text = torch.nn.Linear(48, 32), torch.nn.Linear(32, 32)

    def forward(self, words, image):
        if image is not None:
            words = words + self.vision(image)  # reported
        elif MENDED:
            words = words + 0 * self.vision(torch.zeros(2, 48, device="cuda"))
        return self.text(words)


rank = start()
model, mesh = Model(), init_device_mesh("cuda", (4,))
for module in (model.vision, model.text, model):
    fully_shard(module, mesh=mesh)
image = None if rank == 1 else torch.randn(2, 48, device="cuda")
model(torch.randn(2, 32, device="cuda"), image).sum().backward()
