"""How long a background save stalls its caller, beside torch's async_save and a plain copy.

The tensors are those of checkpoint.py. They are overwritten as soon as each call returns, and each
checkpoint is then loaded and verified. Trials alternate in the same processes.
"""

import shutil
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from checkpoint import launch, local_parts
from common.report import Target, print_table, print_targets
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard

import orthostrat
from orthostrat._checkpoint.snapshot import spare_memory

OURS, FIRST = "orthostrat", "orthostrat, a job's first save"
TORCH, TORCH_KEPT = "async_save", "async_save with a stager that is kept"
COPY, CLONE = "a copy into memory in use", "a copy into new memory"
Wait = Callable[[], object]


class Trials:
    def __init__(self, folder: Path) -> None:
        self.folder, self.parts, self.expected = folder, local_parts(0), local_parts(0)
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        self.state = {
            str(n): DTensor.from_local(part, mesh, [Shard(0) if part.ndim == 2 else Replicate()])
            for n, part in enumerate(self.parts)
        }
        self.layout = orthostrat.Layout({"mp": dist.get_world_size()})
        self.stager = DefaultStager(StagingOptions(False, False, False, False))

    def start(self, name: str) -> Wait | None:
        if name in (OURS, FIRST):
            return orthostrat.save_sharded(self.folder, self.state, self.layout, sync_op=False).wait
        if name in (TORCH, TORCH_KEPT):
            stager = self.stager if name == TORCH_KEPT else None
            future: Any = dcp.async_save(self.state, checkpoint_id=self.folder, async_stager=stager)
            return lambda: future.result()
        if name == COPY:
            for part, copy in zip(self.parts, self.expected, strict=True):
                copy.copy_(part)
        else:
            self.clones = [part.clone() for part in self.parts]
        return None

    def run(self, name: str) -> tuple[float, float]:
        """The seconds until the call returns, and until the files are on disk."""
        world, self.clones = orthostrat.get_group(), []
        if name == FIRST:
            spare_memory.clear()
        world.barrier()
        begun = time.perf_counter()
        wait = self.start(name)
        stall = time.perf_counter() - begun
        world.barrier()  # The work below would slow a rank that is still in its call.
        if wait:
            for part in self.parts:
                part.zero_()
            wait()
        stalls, ends = zip(
            *world.all_gather_object((stall, time.perf_counter() - begun)), strict=True
        )
        if wait:
            self.verify(name)
        return max(stalls), max(ends)

    def verify(self, name: str) -> None:
        if name in (OURS, FIRST):
            orthostrat.load_sharded(self.folder, self.state, self.layout)
        else:
            dcp.load(self.state, checkpoint_id=self.folder)
        if not all(map(torch.equal, self.parts, self.expected)):
            sys.exit(f"{name} saved a wrong tensor")
        orthostrat.get_group().barrier()
        if dist.get_rank() == 0:
            shutil.rmtree(self.folder)


def run_rank(folder: Path, count: int) -> None:
    dist.init_process_group("gloo")
    trials, names = Trials(folder), [FIRST, OURS, TORCH, TORCH_KEPT, COPY, CLONE]
    times = [{name: trials.run(name) for name in names} for _ in range(count + 1)][1:]
    stall, end = (
        {name: statistics.median(trial[name][k] for trial in times) for name in names}
        for k in range(2)
    )
    if dist.get_rank() == 0:
        size = sum(part.nbytes for part in trials.parts)
        table = [
            [n, f"{stall[n] * 1e3:,.1f}", "" if n in (COPY, CLONE) else f"{end[n] * 1e3:,.0f}"]
            for n in names
        ]
        title = f"{dist.get_world_size()} ranks with {size / 1e6:.0f} MB each: median ms"
        print_table(title, ["", "stall", "until on disk"], table)
        ratios = [
            (
                "stall / the faster async_save's",
                OURS,
                min(TORCH, TORCH_KEPT, key=stall.__getitem__),
                1,
            ),
            (f"stall / {COPY}", OURS, COPY, 2),
            ("first stall / async_save's", FIRST, TORCH, 1),
            (f"first stall / {CLONE}", FIRST, CLONE, 2),
        ]
        print_targets(Target(what, stall[a] / stall[b], most, True) for what, a, b, most in ratios)
    dist.destroy_process_group()


if __name__ == "__main__":
    sys.exit(launch(run_rank, __doc__, trials=5))
