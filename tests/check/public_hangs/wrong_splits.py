"""Each rank of an all-to-all expects what it sends, and not what the others send to it.

Reported in https://github.com/pytorch/pytorch/issues/117486
"""

import torch
import torch.distributed as dist
from launch import MENDED, start

rank = start()
sent = torch.tensor([2, 2, 2, 2] if rank else [2, 1, 3, 2], device="cuda")
expected = sent.clone()
if MENDED:
    dist.all_to_all_single(expected, sent)
tokens = torch.ones(int(sent.sum()), 16, device="cuda")
received = tokens.new_empty(int(expected.sum()), 16)
dist.all_to_all_single(received, tokens, expected.tolist(), sent.tolist())  # reported
