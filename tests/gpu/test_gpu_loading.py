"""Which NCCL is used, beside torch and without it."""

import os
import subprocess
import sys

import pytest
from support.processes import clean_environ

# The order is the argument. Ours needs nothing but the driver.
SCRIPT = """
import os, sys
import orthostrat

def ours():
    orthostrat.get_group().connect("cuda")

def theirs():
    import torch, torch.distributed as dist
    device = torch.device("cuda", orthostrat.get_local_rank() % torch.cuda.device_count())
    dist.init_process_group("nccl", device_id=device)
    theirs.tensor = torch.ones(4, device=device)
    dist.all_reduce(theirs.tensor)

for step in sys.argv[1:]:
    globals()[step]()
orthostrat.get_group().all_reduce(theirs.tensor)
copies = {line.split()[-1] for line in open("/proc/self/maps") if "libnccl.so" in line}
sys.modules["torch"].distributed.destroy_process_group()
print(len(copies), theirs.tensor.tolist(), "mpi4py" in sys.modules)
"""


@pytest.mark.gpus(2)
@pytest.mark.parametrize("order", ["ours theirs", "theirs ours"])
def test_one_copy_of_nccl_serves_us_and_torch_distributed(order):
    environ = clean_environ() | os.environ
    command = [sys.executable, "-c", SCRIPT, *order.split()]
    result = subprocess.run(command, env=environ, capture_output=True, text=True, timeout=100)
    assert result.returncode == 0, result.stderr
    # NCCL's version line is not flushed, so it may come last.
    assert "1 [4.0, 4.0, 4.0, 4.0] False" in result.stdout.splitlines(), result.stdout
