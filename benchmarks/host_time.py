"""Our own share of the host time of an all-reduce on NCCL. It needs no GPU.

The driver and NCCL are libraries that do nothing, so a bare C call of them costs nothing, and all
that is measured is what we add. Run it with no launcher.
"""

import ctypes
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common.report import Target, print_targets

import orthostrat

HERE = Path(__file__).resolve().parent
CSRC = HERE.parent / "csrc"
CALLS, TRIALS, ROUNDS, TARGET = 128, 100, 20, 0.2
IMPLEMENTATIONS = {
    "make_handle": "cuDevicePrimaryCtxRetain cuCtxGetCurrent cuStreamCreateWithPriority "
    "cuEventCreate ncclCommInitRankConfig",
    "give_one": "cuDeviceGetCount",
    "give_zero_second": "cuStreamIsCapturing ncclCommGetAsyncError",
}


def build(library: str) -> None:
    headers = "".join(
        path.read_text()
        for path in [*CSRC.glob("device/*_api.h"), *CSRC.glob("backends/nccl/*_api.h")]
    )
    aliases = dict.fromkeys(re.findall(r"X\([^,]+, (\w+),", headers), "succeed")
    for name in ("ncclGetVersion", "cuMemAllocHost_v2", "ncclAllReduce"):
        del aliases[name]
    aliases |= {name: body for body, names in IMPLEMENTATIONS.items() for name in names.split()}
    options = ["-O2", "-shared", "-fPIC", f"-I{CSRC}", "-Wl,-soname,libcuda.so.1", "-o", library]
    options += [f"-Wl,--defsym={name}={body}" for name, body in aliases.items()]
    subprocess.run([os.environ.get("CC", "cc"), *options, HERE / "common/idle_gpu.c"], check=True)


def run_rank(library: str) -> None:
    os.environ["ORTHOSTRAT_NCCL_LIBRARY"] = library
    new_capsule = ctypes.pythonapi.PyCapsule_New
    new_capsule.restype = ctypes.py_object

    class Tensor:
        name = b"dlpack_exchange_api"
        __dlpack_c_exchange_api__ = new_capsule(ctypes.CDLL(library).exchange, name, None)

    samples: dict[bool | None, list[float]] = {None: [], False: []}
    for check in [*samples] * ROUNDS:
        orthostrat.init(check=check)
        samples[check] += time_calls(orthostrat.get_group(), Tensor())
        orthostrat.shutdown()
    if not samples[None]:
        return
    medians = []
    for check, times in samples.items():
        low, median, high = statistics.quantiles(times)
        print(f"check={check}: {median:.2f} µs per call, with quartiles {low:.2f} and {high:.2f}")
        medians.append(median)
    print_targets([Target("µs for comparing", medians[0] - medians[1], TARGET, is_ceiling=True)])


def time_calls(world: orthostrat.Group, tensor: object) -> list[float]:
    """On rank 0. Each trial has one of the calls that bring a comparison."""
    assert world.backend_for(tensor) == "nccl"
    world.all_reduce(tensor)
    samples = []
    for _ in range(TRIALS if world.rank == 0 else 0):
        world.all_reduce(tensor, sync_op=False).synchronize()
        start = time.perf_counter()
        for _ in range(CALLS):
            world.all_reduce(tensor)
        samples.append(1e6 * (time.perf_counter() - start) / CALLS)
    world.barrier()
    return samples


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        build(library := f"{folder}/idle_gpu.so")
        launcher = [sys.executable, "-m", "orthostrat", "run", "-n", "2"]
        subprocess.run([*launcher, __file__, library], check=True, timeout=120)


if __name__ == "__main__":
    run_rank(sys.argv[1]) if sys.argv[1:] else main()
