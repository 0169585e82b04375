"""What the programs here share. Each runs on 4 ranks, and `--mended` makes it correct.

Each restates a public report in our own code. A comment marks each line that the check must name.
"""

import os
import sys

import torch
import torch.distributed as dist

MENDED = "--mended" in sys.argv


def start():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    torch.manual_seed(0)
    return dist.get_rank()
