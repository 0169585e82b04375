"""`torch.distributed.all_reduce` on 2 hosts without MPI: on orthostrat, beside Gloo alone.

The hosts are network namespaces, which takes root, and torchrun starts the ranks. The two jobs'
trials alternate, and each size's result is verified.
"""

import argparse
import statistics
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Listener
from pathlib import Path

from common import comparison
from common.comparison import OURS, RANK_SCRIPT, SIZES, Job, Runner, Work
from common.report import MIB, Target, microseconds, print_table, print_targets, size_name

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.hosts import INTERFACE, Hosts, two_hosts
from support.processes import clean_environ, started

LIBRARIES = {OURS: "through-torch", "Gloo": "gloo"}
TARGET, TARGET_AT = 1.5, 16 * MIB


@contextmanager
def start(hosts: Hosts, library: str, ranks_per_host: int, port: int) -> Iterator[Job]:
    environ = clean_environ() | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": INTERFACE}
    with Listener(backlog=2 * ranks_per_host) as listener, ExitStack() as stack:
        launchers = []
        for index, host in enumerate(hosts):
            torchrun = (
                f"-m torch.distributed.run --nnodes 2 --node-rank {index} --nproc-per-node "
                f"{ranks_per_host} --master-addr {hosts.alpha.address} --master-port {port}"
            )
            command = [sys.executable, *torchrun.split(), RANK_SCRIPT, library, listener.address]
            launchers.append(stack.enter_context(started(host.command(*command), environ)))
        job = [listener.accept() for _ in range(2 * ranks_per_host)]
        try:
            yield job
        finally:
            for rank in job:
                rank.send(None)
            for finish in launchers:
                sys.stderr.write(finish().stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks-per-host", type=int, default=4)
    parser.add_argument("--trials", type=int, default=11, help="for each backend and size")
    options = parser.parse_args()
    comparison.set_deadline()
    rows, speedups = [], {}
    with two_hosts() as hosts, ExitStack() as stack:
        jobs = {
            name: stack.enter_context(start(hosts, library, options.ranks_per_host, port))
            for port, (name, library) in enumerate(LIBRARIES.items(), 29500)
        }
        for size in SIZES[: SIZES.index(TARGET_AT) + 1]:
            runners = {name: Runner(job, Work("all_reduce", size)) for name, job in jobs.items()}
            seconds = comparison.measure(runners, options.trials, 0.1).values()
            ours, gloo = map(statistics.median, seconds)
            speedups[size] = gloo / ours
            rows.append([size_name(size), *map(microseconds, seconds), f"{gloo / ours:.2f}"])
    title = f"2 hosts of {options.ranks_per_host} ranks: µs per call"
    print_table(title, ["size", *LIBRARIES, "times faster"], rows)
    print_targets([Target(f"speed-up at {size_name(TARGET_AT)}", speedups[TARGET_AT], TARGET)])


if __name__ == "__main__":
    main()
