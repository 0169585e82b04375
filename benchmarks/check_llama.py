"""Time and memory to check a step of Llama-3-8B under FSDP2 and tensor parallelism.

Memory is the largest sum of the proportional set sizes of all the check's processes, so that a
shared page counts once, plus their page tables. Needs torch.
"""

import argparse
import contextlib
import re
import resource
import subprocess
import sys
import time
from pathlib import Path

from common.report import print_table

SCRIPT = Path(__file__).with_name("llama_step.py")
SAMPLE_SECONDS = 10  # A sample of 64 ranks takes half a second from them.
TARGET_RANKS, TARGET_SECONDS, TARGET_GIB = 64, 600, 8


def read(path: Path) -> str:
    """Empty if the process has ended."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return path.read_text()
    return ""


def kibibytes_of_tree(root: int) -> int:
    statuses = {path.name: read(path / "status") for path in Path("/proc").glob("[0-9]*")}
    tree, total = [str(root)], 0
    for pid in tree:
        tree += [child for child, status in statuses.items() if f"\nPPid:\t{pid}\n" in status]
        text = statuses.get(pid, "") + read(Path("/proc", pid, "smaps_rollup"))
        total += sum(map(int, re.findall(r"^(?:Pss|VmPTE):\s*(\d+) kB", text, re.MULTILINE)))
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=TARGET_RANKS)
    parser.add_argument("--tp", type=int, default=8, help="the degree of tensor parallelism")
    options = parser.parse_args()
    command = [sys.executable, "-m", "orthostrat", "check", "-n", str(options.ranks)]
    began, peak = time.monotonic(), 0
    with subprocess.Popen([*command, "--fake-tensors", SCRIPT, "--tp", str(options.tp)]) as check:
        while check.poll() is None:
            peak = max(peak, kibibytes_of_tree(check.pid))
            with contextlib.suppress(subprocess.TimeoutExpired):
                check.wait(SAMPLE_SECONDS)
    seconds, usage = time.monotonic() - began, resource.getrusage(resource.RUSAGE_CHILDREN)
    if check.returncode:
        sys.exit(f"the check ended with status {check.returncode}")
    figures = seconds, usage.ru_utime + usage.ru_stime, peak / 2**20
    print_table(
        f"The target is {TARGET_SECONDS} s and {TARGET_GIB} GiB at {TARGET_RANKS} ranks",
        ["ranks", "seconds", "CPU seconds", "GiB"],
        [[str(options.ranks), *(f"{each:.1f}" for each in figures)]],
    )


if __name__ == "__main__":
    main()
