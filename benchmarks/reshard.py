"""Resharding 1 GB in memory from rows to columns, beside DTensor's `redistribute` on Gloo.

The data is 16 float32 matrices of 4000 x 4000. Trials alternate in the same processes, and each
result is verified. DTensor always returns new tensors, while Reshard fills those it was given.
With --gloo, each rank counts as a host of its own, so that Reshard too sends through Gloo.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from common.comparison import DEADLINE
from common.report import Target, print_table, print_targets
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import orthostrat

MATRICES, SIDE = 16, 4000


def part_of(matrix: int, dimension: int) -> Tensor:
    """Each element of a matrix has bits of its own."""
    indices = [torch.arange(SIDE, dtype=torch.int32)] * 2
    indices[dimension] = indices[dimension].chunk(dist.get_world_size())[dist.get_rank()]
    return (indices[0][:, None] * SIDE + (indices[1] + (matrix + 1 << 24))).view(torch.float32)


def timed(action: Callable[[], list[Tensor]]) -> float:
    dist.barrier()
    start = time.perf_counter()
    columns = action()
    seconds = torch.tensor(time.perf_counter() - start)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    for matrix, found in enumerate(columns):
        if not torch.equal(found, part_of(matrix, 1)):
            sys.exit("a wrong tensor arrived")
        found.zero_()
    return seconds.item()


def run_rank(trials: int, has_target: bool) -> None:
    dist.init_process_group("gloo")
    size = dist.get_world_size()
    mesh, layout = init_device_mesh("cpu", (size,)), orthostrat.Layout({"tp": size})
    rows = [DTensor.from_local(part_of(n, 0), mesh, [Shard(0)]) for n in range(MATRICES)]
    columns = [torch.zeros(SIDE, SIDE // size) for _ in rows]
    source = {str(n): each for n, each in enumerate(rows)}
    target = {str(n): (each, (None, "tp")) for n, each in enumerate(columns)}
    reshard = orthostrat.Reshard(source, layout, target, layout)

    def run() -> list[Tensor]:
        reshard.run()
        return columns

    def make_and_run() -> list[Tensor]:
        fresh = [torch.empty_like(each) for each in columns]
        wanted = {str(n): (each, (None, "tp")) for n, each in enumerate(fresh)}
        with orthostrat.Reshard(source, layout, wanted, layout) as once:
            once.run()
        return fresh

    def redistribute() -> list[Tensor]:
        return [each.redistribute(mesh, [Shard(1)]).to_local() for each in rows]

    actions = {
        "Reshard.run()": run,
        "Reshard made, run once into new tensors, and closed": make_and_run,
        "DTensor.redistribute": redistribute,
    }
    times = [list(map(timed, actions.values())) for _ in range(trials + 1)]
    medians = [statistics.median(each) for each in zip(*times[1:], strict=True)]
    backend = orthostrat.get_group().backend_for(columns[0])
    if dist.get_rank() == 0:
        table = [
            [name, f"{seconds * 1e3:,.0f}", f"{medians[-1] / seconds:.1f}"]
            for name, seconds in zip(actions, medians, strict=True)
        ]
        title = f"{MATRICES * SIDE**2 * 4 / 1e9:.2f} GB on {size} ranks, orthostrat on {backend}"
        print_table(title, ["", "median ms", "times faster"], table)
        print_targets([Target("speed-up of a run", medians[-1] / medians[0], 3)] * has_target)
    reshard.close()
    dist.destroy_process_group()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2, choices=[2, 4, 8])
    parser.add_argument("--trials", type=int, default=7)
    parser.add_argument("--gloo", action="store_true")
    options = parser.parse_args()
    if "RANK" in os.environ:
        if options.gloo:
            os.environ["ORTHOSTRAT_HOST_ID"] = os.environ["RANK"]
        run_rank(options.trials, not options.gloo)
        return 0
    command = [sys.executable, "-m", "orthostrat", "run", "-n", str(options.ranks), *sys.argv]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryDirectory() as store:
        environment |= {"ORTHOSTRAT_STORE": store} if options.gloo else {}
        return subprocess.run(command, env=environment, timeout=DEADLINE).returncode


if __name__ == "__main__":
    sys.exit(main())
