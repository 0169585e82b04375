"""Every collective on one host, beside Gloo, MPICH, Open MPI and a bare C loop, in one run.

Each size's result is verified. The last table compares the speed-ups with their targets, and the
exit code is 1 if one is missed.
"""

import argparse
import operator
import statistics
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from common import comparison
from common.comparison import OURS, SIZES, Job, Runner, Work
from common.report import KIB, MIB, microseconds, print_table, size_name

COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "broadcast", "all_to_all", "send_recv")
MPIS = ("MPICH", "Open MPI")
BASELINES, COPYING = ("Gloo", *MPIS), "Open MPI, copying"
BARE, SHARED, HALVES = "bare loop", "shared tensor", ("float16", "bfloat16")

Seconds = dict[str, list[float]]
"""Of each runner, per call, trial by trial."""
Table = dict[int, Seconds]


class Verdict(NamedTuple):
    what: str
    ratio: float
    least: float
    """The target."""


def speedup(seconds: Seconds, over: str, of: str = OURS) -> float:
    """Trial by trial, as the machine's speed jumps between levels."""
    return statistics.median(map(operator.truediv, seconds[over], seconds[of]))


def speedup_over_best(seconds: Seconds) -> float:
    return min(speedup(seconds, baseline) for baseline in BASELINES)


def measure(jobs: dict[str, Job], work: Work, trials: int) -> Seconds:
    """Each MPI is represented by the best of its settings and calls."""
    runners = {name: Runner(jobs[name], work) for name in (OURS, *BASELINES, COPYING)}
    if work.form == "plain":
        persistent = work._replace(form="persistent")
        runners |= {f"{n}, persistent": Runner(jobs[n], persistent) for n in (*MPIS, COPYING)}
    if work.form == "plain" and work.collective == "all_reduce":
        runners[BARE] = Runner(jobs[BARE], work)
        runners[SHARED] = Runner(jobs[OURS], work._replace(form="shared"))
        runners |= {dtype: Runner(jobs[OURS], work._replace(dtype=dtype)) for dtype in HALVES}
    seconds = comparison.measure(runners, trials)
    for variant in [name for name in seconds if ", " in name]:
        name = variant.partition(", ")[0]
        seconds[name] = min(seconds[name], seconds.pop(variant), key=statistics.median)
    return seconds


def show(title: str, table: Table) -> None:
    rows = [
        [size_name(size), *map(microseconds, seconds.values()), f"{speedup_over_best(seconds):.2f}"]
        for size, seconds in table.items()
    ]
    print_table(f"{title}: µs per call", ["size", *next(iter(table.values())), "speed-up"], rows)


def judge(collective: str, ranks: int, table: Table) -> list[Verdict]:
    speedups = [speedup_over_best(seconds) for seconds in table.values()]
    mean = statistics.geometric_mean(speedups)
    if collective != "all_reduce":
        return [Verdict(f"{collective}: mean speed-up", mean, 1.5)]
    verdicts = [Verdict("all_reduce: mean speed-up", mean, 2.5)]
    if ranks == 2:
        of_bare = min(speedup(seconds, BARE) for size, seconds in table.items() if size >= 64 * KIB)
        verdicts.append(Verdict("all_reduce: least speed-up", min(speedups), 1.4))
        verdicts.append(Verdict("all_reduce: least of the bare loop's speed", of_bare, 1 / 1.2))
    for dtype in HALVES:
        least = min(speedup(seconds, OURS, dtype) for size, seconds in table.items() if size >= MIB)
        verdicts.append(Verdict(f"{dtype}: least speed-up over float32", least, 1))
    return verdicts


def judge_torch(seconds: Seconds) -> list[Verdict]:
    return [
        Verdict(
            "torch tensor: speed-up over mpi4py", min(speedup(seconds, name) for name in MPIS), 5
        ),
        Verdict("torch tensor: speed-up over Gloo", speedup(seconds, "Gloo"), 100),
    ]


def compare(ranks: int, options: argparse.Namespace) -> tuple[dict[str, Table], list[Verdict]]:
    libraries = {OURS: OURS, "Gloo": "gloo", BARE: "bare"}
    specs = {name: comparison.under_our_launcher(ranks, each) for name, each in libraries.items()}
    specs |= comparison.mpis(ranks, options.mpich, options.openmpi)
    specs[COPYING] = comparison.without_kernel_copies(specs["Open MPI"])
    sizes = [size for size in SIZES if size <= comparison.largest_size(ranks)]
    tables, verdicts = {}, []
    with ExitStack() as stack:
        jobs = {
            name: stack.enter_context(comparison.start(each, ranks)) for name, each in specs.items()
        }
        for name in options.only or COLLECTIVES:
            tables[name] = {size: measure(jobs, Work(name, size), options.trials) for size in sizes}
            show(f"{name} on {ranks} ranks", tables[name])
            verdicts += judge(name, ranks, tables[name])
        of_torch = measure(jobs, Work("all_reduce", 8, "torch"), options.trials)
    show(f"all_reduce of a torch tensor on {ranks} ranks", {8: of_torch})
    return tables, [*verdicts, *judge_torch(of_torch)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    comparison.add_mpi_options(parser)
    parser.add_argument("--ranks", type=int, nargs="+", choices=[2, 4, 8], default=[2, 8])
    parser.add_argument("--only", choices=COLLECTIVES, action="append")
    parser.add_argument("--trials", type=int, default=11, help="for each library and size")
    parser.add_argument("--plot", type=Path, help="the picture to write, such as speed.svg")
    options = parser.parse_args()
    comparison.set_deadline()
    results = {ranks: compare(ranks, options) for ranks in options.ranks}
    rows = [
        [str(ranks), what, f"{ratio:.2f}", f"{least:.2f}", "met" if ratio >= least else "missed"]
        for ranks, (_, verdicts) in results.items()
        for what, ratio, least in verdicts
    ]
    print_table("Targets", ["ranks", "ratio", "measured", "target", ""], rows)
    if options.plot:
        from common import plot

        speedups = {
            ranks: {
                name: {size: speedup_over_best(seconds) for size, seconds in table.items()}
                for name, table in tables.items()
            }
            for ranks, (tables, _) in results.items()
        }
        plot.draw_speedups(speedups, options.plot)
    return int(any(row[-1] == "missed" for row in rows))


if __name__ == "__main__":
    sys.exit(main())
