"""Saving and resharding GPT-2 small's weights, beside torch.distributed.checkpoint on Gloo.

Matrices are saved cut by rows and loaded cut by columns; vectors are replicated. Both libraries
wait until their files are on disk. Trials alternate in the same processes, and each load is
verified.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from common.comparison import DEADLINE
from common.report import Target, print_table, print_targets
from gradients import SHAPES
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard

import orthostrat

STEPS = ["save", "reshard from the page cache", "reshard from the disk"]
Action = Callable[[Path], object]


def local_parts(dimension: int) -> list[Tensor]:
    """torch's uneven cuts differ from NumPy's, so lengths are rounded down to divide evenly."""
    rank, size, parts = dist.get_rank(), dist.get_world_size(), []
    for seed, shape in enumerate(SHAPES):
        generator = torch.Generator().manual_seed(seed)
        whole = torch.rand([length - length % size for length in shape], generator=generator)
        parts.append(whole.chunk(size, dimension)[rank].clone() if whole.ndim == 2 else whole)
    return [part.contiguous() for part in parts]


def ours(rows: list[Tensor], columns: list[Tensor]) -> tuple[Action, Action]:
    layout = orthostrat.Layout({"mp": dist.get_world_size()})
    saved, loaded = (
        {str(n): (part, cut if part.ndim == 2 else (None,)) for n, part in enumerate(parts)}
        for parts, cut in [(rows, ("mp", None)), (columns, (None, "mp"))]
    )
    return (
        lambda folder: orthostrat.save_sharded(folder, saved, layout),
        lambda folder: orthostrat.load_sharded(folder, loaded, layout),
    )


def theirs(rows: list[Tensor], columns: list[Tensor]) -> tuple[Action, Action]:
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    saved, loaded = (
        {
            str(n): DTensor.from_local(part, mesh, [cut if part.ndim == 2 else Replicate()])
            for n, part in enumerate(parts)
        }
        for parts, cut in [(rows, Shard(0)), (columns, Shard(1))]
    )
    return (
        lambda folder: dcp.save(saved, checkpoint_id=folder),
        lambda folder: dcp.load(loaded, checkpoint_id=folder),
    )


def timed(action: Action, folder: Path) -> float:
    world = orthostrat.get_group()
    world.barrier()
    start = time.perf_counter()
    action(folder)
    return max(world.all_gather_object(time.perf_counter() - start))


def evict(folder: Path) -> None:
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def run_trial(
    actions: tuple[Action, Action], folder: Path, columns: list[Tensor], expected: list[Tensor]
) -> list[float]:
    times = [timed(actions[0], folder)]
    for is_cold in (False, True):
        for part in columns:
            part.zero_()
        if is_cold:
            evict(folder)
        times.append(timed(actions[1], folder))
        if not all(map(torch.equal, columns, expected)):
            sys.exit("a wrong tensor was loaded")
    if dist.get_rank() == 0:
        shutil.rmtree(folder)
        os.sync()
    return times


def run_rank(folder: Path, trials: int) -> None:
    dist.init_process_group("gloo")
    rows, columns, expected = local_parts(0), local_parts(1), local_parts(1)
    candidates = [ours(rows, columns), theirs(rows, columns)]
    times = [
        [run_trial(each, folder, columns, expected) for each in candidates]
        for _ in range(trials + 1)
    ]
    our_times, torch_times = (
        [statistics.median(trial[who][step] for trial in times[1:]) for step in range(len(STEPS))]
        for who in range(2)
    )
    if dist.get_rank() == 0:
        table = [
            [step, f"{a * 1e3:,.0f}", f"{b * 1e3:,.0f}", f"{b / a:.2f}"]
            for step, a, b in zip(STEPS, our_times, torch_times, strict=True)
        ]
        title = f"{dist.get_world_size()} ranks, {len(SHAPES)} float32 tensors: median ms"
        print_table(title, ["", "orthostrat", "torch", "times faster"], table)
        least = min(b / a for a, b in zip(our_times, torch_times, strict=True))
        print_targets([Target("least speed-up", least, 1)])
    dist.destroy_process_group()


def launch(run: Callable[[Path, int], None], description: str | None, trials: int) -> int:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--trials", type=int, default=trials)
    parser.add_argument("--folder", help="on the disk to measure; by default the temporary one")
    options = parser.parse_args()
    if "RANK" in os.environ:
        run(Path(options.folder, "run"), options.trials)
        return 0
    command = [sys.executable, "-m", "orthostrat", "run", "-n", str(options.ranks), *sys.argv]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        command += ["--folder", folder]
        return subprocess.run(command, env=environment, timeout=DEADLINE).returncode


if __name__ == "__main__":
    sys.exit(launch(run_rank, __doc__, trials=15))
