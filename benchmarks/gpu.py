"""All-reduce on GPUs: us, torch.distributed and a bare C loop, on one NCCL and in one run.

Run it with no launcher. It starts jobs of 2 and 4 ranks, which share GPUs if there are too few.
Each job prints its rows as it measures them, and is stopped when its share of the time is up.
"""

import argparse
import ctypes
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

import orthostrat

HERE = Path(__file__).resolve().parent
# Few enough that no queue of NCCL's or the driver's fills, which would time the device instead.
CALLS = 32
# For a job. It imports torch, makes four communicators and runs 4,200 small all-reduces on 2 ranks
# or 840 on 4. At 10 and 40 ms each on a shared GPU, that comes to about 70 s.
LEAST_SECONDS, MOST_SECONDS = 20, 200
Loop = Callable[[torch.Tensor, int], object]


def repeated(call: Callable[[torch.Tensor], object]) -> Loop:
    def loop(tensor: torch.Tensor, calls: int) -> None:
        for _ in range(calls):
            call(tensor)

    return loop


def load_bare(path: str) -> ctypes.CDLL:
    world, bare, unique_id = orthostrat.get_group(), ctypes.CDLL(path), bytes(128)
    made = ctypes.create_string_buffer(unique_id, 128)
    assert bare.bare_load(made, world.rank == 0) == 0
    assert bare.bare_connect(world.broadcast_object(made.raw, 0), world.rank, world.nranks) == 0
    bare.bare_all_reduce.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_bool]
    return bare


def make_loops(bare: ctypes.CDLL) -> dict[str, Loop]:
    world = orthostrat.get_group()
    polled = orthostrat.new_group(world.ranks, channel="polled", nccl_config={"blocking": 0})
    return {
        "bare C": lambda t, calls: bare.bare_all_reduce(t.data_ptr(), t.numel(), calls, False),
        "bare C and an event": lambda t, n: bare.bare_all_reduce(t.data_ptr(), t.numel(), n, True),
        "orthostrat": repeated(world.all_reduce),
        "torch.distributed": repeated(dist.all_reduce),
        "orthostrat, async and wait": repeated(lambda t: world.all_reduce(t, sync_op=False).wait()),
        "torch, async and wait": repeated(lambda t: dist.all_reduce(t, async_op=True).wait()),
        "orthostrat, non-blocking NCCL": repeated(polled.all_reduce),
    }


def measure(loops: dict[str, Loop], count: int, calls: int, trials: int) -> dict[str, list[float]]:
    """Median microseconds per call on the slowest rank: to queue it, and to finish it."""
    world, tensor = orthostrat.get_group(), torch.empty(count, device="cuda")
    samples = torch.zeros(len(loops), 2, trials, dtype=torch.float64)
    for name, loop in loops.items():
        loop(tensor.fill_(1), 2)
        if not (tensor == world.nranks**2).all():
            sys.exit(f"{name} gave a wrong sum")
    tensor.zero_()
    for trial in range(trials):
        for index, loop in enumerate(loops.values()):
            torch.cuda.synchronize()
            world.barrier()
            loop(tensor, calls // 4)  # Warms the caches.
            start = time.perf_counter()
            loop(tensor, calls)
            queued = time.perf_counter()
            torch.cuda.synchronize()
            finished = (time.perf_counter() - start) / (calls + calls // 4)
            samples[index, :, trial] = torch.tensor([(queued - start) / calls, finished])
    world.all_reduce(samples, "max")
    medians = [[1e6 * statistics.median(row) for row in rows] for rows in samples.tolist()]
    return dict(zip(loops, medians, strict=True))


def used_memory() -> int:
    orthostrat.get_group().barrier()
    free, total = torch.cuda.mem_get_info()
    orthostrat.get_group().barrier()
    return total - free


def run_rank(bare_path: str) -> None:
    world, gpus = orthostrat.get_group(), torch.cuda.device_count()
    say = print if world.rank == 0 else lambda _: None
    device = torch.device("cuda", world.rank % gpus)
    torch.cuda.set_device(device)
    first = torch.ones(2, device=device)
    before, start = used_memory(), time.perf_counter()
    world.all_reduce(first, sync_op=False).synchronize()
    seconds, sharing = time.perf_counter() - start, len(range(0, world.nranks, gpus))
    megabytes = (used_memory() - before) / sharing / 2**20
    nccl = ".".join(map(str, torch.cuda.nccl.version()))
    say(f"\n{world.nranks} ranks on {min(gpus, world.nranks)} x {torch.cuda.get_device_name()}")
    say(f"NCCL {nccl}, torch {torch.__version__}")
    say(f"First all-reduce: {seconds:.2f} s, and {megabytes:.0f} MiB of device memory per rank")

    dist.init_process_group("nccl", device_id=device)
    bare = load_bare(bare_path)
    loops = make_loops(bare)
    small = measure(loops, 2, CALLS, trials=15 if world.nranks == 2 else 3)
    say(f"{'8 bytes, microseconds per call':32}{'host':>9}{'over C':>9}{'finished':>10}")
    for name, (host, finished) in small.items():
        say(f"{name:32}{host:9.2f}{host - small['bare C'][0]:9.2f}{finished:10.0f}")
    say(f"Host time over torch's: {small['orthostrat'][0] / small['torch.distributed'][0]:.2f}")

    main = {name: loops[name] for name in ("bare C", "orthostrat", "torch.distributed")}
    for name, (_, finished) in measure(main, 4 << 20, 4, trials=3).items():
        say(f"{name + ', 16 MiB':32}{finished:28.0f}")
    bare.bare_close()
    dist.destroy_process_group()


def run_job(bare: str, ranks: int, seconds: float) -> str:
    """Returns what went wrong, if anything did."""
    if seconds < LEAST_SECONDS:
        return "left out, as no time was left"
    sharing = ["--share-gpu"] * (torch.cuda.device_count() < ranks)
    launcher = [sys.executable, "-m", "orthostrat", "run", "-n", str(ranks), *sharing]
    try:
        code = subprocess.run([*launcher, __file__, "--bare", bare], timeout=seconds).returncode
    except subprocess.TimeoutExpired:
        return f"stopped after {seconds:.0f} s, so its last rows are left out"
    return f"failed with code {code}" if code else ""


def main(deadline: float) -> None:
    if not torch.cuda.device_count():
        sys.exit("torch finds no GPU")
    problems = []
    with tempfile.TemporaryDirectory() as folder:
        bare = f"{folder}/bare_nccl.so"
        options = ["-O2", "-shared", "-fPIC", f"-I{HERE.parent / 'csrc'}", "-o", bare]
        subprocess.run(
            [os.environ.get("CC", "cc"), *options, HERE / "common/bare_nccl.c"], check=True
        )
        for ranks in (2, 4):
            if problem := run_job(bare, ranks, min(MOST_SECONDS, deadline - time.time())):
                problems.append(f"The job of {ranks} ranks: {problem}.")
    sys.exit("\n".join(problems) or 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--deadline", type=float, default=math.inf, help="as `date +%%s` says it")
    parser.add_argument("--bare", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    run_rank(arguments.bare) if arguments.bare else main(arguments.deadline)
