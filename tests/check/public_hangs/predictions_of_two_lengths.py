"""Predictions are gathered though the last rank has fewer samples.

Reported in https://github.com/Lightning-AI/pytorch-lightning/issues/7773
"""

import torch
import torch.distributed as dist
from launch import MENDED, start

rank = start()
predictions = torch.arange(19.0).split(5)[rank].cuda()
if MENDED:
    predictions = torch.nn.functional.pad(predictions, (0, 5 - len(predictions)))
gathered = [torch.empty_like(predictions) for _ in range(4)]
dist.all_gather(gathered, predictions)  # reported
