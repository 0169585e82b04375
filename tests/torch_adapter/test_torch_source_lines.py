"""Calls through torch get the user's line."""

import json
import sys
from pathlib import Path

from support.torch_jobs import device_fixture, dist, on_devices, torch  # noqa: F401

# isort: split
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import orthostrat


def check_lines(folder, seen):
    """Every call since the last check was made on the line before this one's, and there is one."""
    lines = [*map(json.loads, Path(orthostrat.write_record(folder)).read_text().splitlines())][1:]
    sites = {line["site"]: line["text"] for line in lines if line["line"] == "site"}
    made = [sites.get(line.get("site")) for line in lines[::-1] if line["line"] == "call"]
    assert set(made[len(seen) :]) == {f"{Path(__file__).name}:{sys._getframe(1).f_lineno - 1}"}
    seen[:] = made


@on_devices(2)
def test_collectives_ddp_and_fsdp(device, tmp_path):
    seen = []
    dist.all_reduce(torch.ones(2))
    check_lines(tmp_path, seen)
    dist.broadcast(torch.ones(2), 0, async_op=True).wait()
    check_lines(tmp_path, seen)
    dist.all_gather_object([None, None], "text")
    check_lines(tmp_path, seen)
    model = DistributedDataParallel(torch.nn.Linear(4, 4))
    check_lines(tmp_path, seen)
    model(torch.ones(4)).sum().backward()
    check_lines(tmp_path, seen)
    loss = fully_shard(torch.nn.Linear(4, 4))(torch.ones(1, 4)).sum()
    check_lines(tmp_path, seen)
    loss.backward()
    check_lines(tmp_path, seen)
