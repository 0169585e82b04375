"""Every collective on one host, beside Gloo, three MPIs, DeepSpeed and a bare C loop, in one run.

Each size's result is verified. The last table compares the speed-ups with their targets. Only a
wrong result or a crash makes the run fail. A library whose folder is not given is left out.
"""

import argparse
import statistics
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from common import comparison, deepspeed_build
from common.comparison import OURS, SIZES, Job, JobSpec, Runner, Work, ratio
from common.report import (
    KIB,
    MIB,
    Target,
    microseconds,
    print_table,
    print_targets,
    size_name,
    size_named,
)

MOVING = ("broadcast", "all_to_all", "send_recv")
COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", *MOVING)
# All-reduces of torch tensors: in bfloat16 beside DeepSpeed, and of 8 B beside everyone.
BFLOAT16, TORCH = "all_reduce_bfloat16", "all_reduce_torch"
TABLES = (*COLLECTIVES, BFLOAT16, TORCH)

MPIS = ("MPICH", "Open MPI", "Intel MPI")
PEERS = ("Gloo", *MPIS, "DeepSpeed")
BARE, SHARED, HALVES = "bare loop", "shared tensor", ("float16", "bfloat16")
LIBRARIES = {
    "gloo": "Gloo",
    "mpich": "MPICH",
    "openmpi": "Open MPI",
    "impi": "Intel MPI",
    "deepspeed": "DeepSpeed",
    "bare": BARE,
    "shared": SHARED,
    **{dtype: dtype for dtype in HALVES},
}
"""The columns beside ours, by their names on the command line."""


class Condition(NamedTuple):
    description: str
    bound: bool
    tables: tuple[str, ...] = ("all_reduce",)
    rewritten: bool = False
    busy: bool = False


CONDITIONS = {
    "bound": Condition("bound", True, TABLES),
    "unbound": Condition("unbound", False),
    "rewritten": Condition("inputs rewritten", True, ("all_reduce", "all_to_all"), rewritten=True),
    "busy-bound": Condition("bound, beside a busy process", True, busy=True),
    "busy-unbound": Condition("unbound, beside a busy process", False, busy=True),
}

Seconds = dict[str, list[float]]
"""Of each column, per call, trial by trial."""
Table = dict[int, Seconds]


def choose_conditions(ranks: int, chosen: list[str] | None) -> list[Condition]:
    if ranks <= len(comparison.cores()):
        return [CONDITIONS[name] for name in chosen or CONDITIONS]
    if not chosen:
        return [CONDITIONS["unbound"]._replace(tables=COLLECTIVES)]
    unbindable = [name for name in chosen if CONDITIONS[name].bound and name != "rewritten"]
    for name in unbindable:
        print(f"\nLeft out {name} on {ranks} ranks, which outnumber the cores")
    return [CONDITIONS[name]._replace(bound=False) for name in chosen if name not in unbindable]


def choose_sizes(ranks: int, condition: Condition, table: str) -> list[int]:
    if table == TORCH:
        return [8]
    if condition.busy:
        return [4 * KIB, MIB]
    return [size for size in SIZES if size <= comparison.largest_size(ranks)]


def job_specs(ranks: int, condition: Condition, options: argparse.Namespace) -> dict[str, JobSpec]:
    """A name with a comma is that of another setting of the library before the comma."""
    bound = condition.bound
    libraries = {OURS: OURS, "Gloo": "gloo", BARE: "bare"}
    specs = {n: comparison.under_our_launcher(ranks, each, bound) for n, each in libraries.items()}
    specs |= comparison.mpis(ranks, options, bound)
    if "Open MPI" in specs:
        specs["Open MPI, copying"] = comparison.without_kernel_copies(specs["Open MPI"])
    if condition.busy and not bound:  # Two ranks may now find themselves on one core.
        yielding = comparison.mpis(ranks, options, bound, yielding=True)
        specs |= {f"{name}, yielding": spec for name, spec in yielding.items()}
    # DeepSpeed never yields, so ranks that share a core would wait for whole time slices.
    if options.deepspeed and not comparison.is_crowded(ranks):
        spec = comparison.under_our_launcher(ranks, "deepspeed", bound)
        operator = {"OPERATOR": str(deepspeed_build.built_in(options.deepspeed))}
        specs["DeepSpeed"] = spec._replace(environment={**spec.environment, **operator})
    return specs


def column_of(name: str) -> str:
    return name.partition(", ")[0]


def choose_works(
    jobs: Iterable[str], table: str, size: int, condition: Condition
) -> dict[str, tuple[str, Work]]:
    """For each runner, its job and its work."""
    collective = table if table in COLLECTIVES else "all_reduce"
    work = Work(collective, size, rewritten=condition.rewritten, busy=condition.busy)
    if table == BFLOAT16:
        work = work._replace(size=2 * size, form="torch", dtype="bfloat16")
        return {job: (job, work) for job in jobs if job in (OURS, "DeepSpeed")}
    work = work._replace(form="torch" if table == TORCH else "plain")
    is_usual = not (condition.busy or condition.rewritten)
    lacking = {"DeepSpeed": collective != "all_reduce", BARE: table != "all_reduce" or not is_usual}
    works = {job: (job, work) for job in jobs if not lacking.get(job)}
    if table == TORCH or condition.busy:
        return works
    # Intel MPI 2021.19 fails when a persistent broadcast on 8 ranks is started again.
    mpis = MPIS if table == "send_recv" else ("MPICH", "Open MPI")
    persistent = work._replace(form="persistent")
    works |= {f"{job}, persistent": (job, persistent) for job in jobs if column_of(job) in mpis}
    if table in ("all_reduce", *MOVING):
        works[SHARED] = OURS, work._replace(form="shared")
    if table == "all_reduce" and is_usual:
        works |= {dtype: (OURS, work._replace(dtype=dtype)) for dtype in HALVES}
    return works


def measure(runners: dict[str, Runner], trials: int, condition: Condition) -> Seconds:
    """Each library is represented by the best of its settings and calls."""
    peers = [name for name in runners if column_of(name) in PEERS]
    # Beside a busy process, a trial must span many of the scheduler's time slices.
    seconds = comparison.measure(runners, trials, 0.06 if condition.busy else 0.01, peers)
    for variant in [name for name in seconds if ", " in name]:
        name = column_of(variant)
        if ratio(other := seconds.pop(variant), seconds[name]) < 1:
            seconds[name] = other
    return seconds


def speedup(seconds: Seconds, of: str = OURS, over: Iterable[str] = PEERS) -> float | None:
    """Over the fastest of those, if any ran."""
    ran = [name for name in over if name in seconds and of in seconds]
    return min((ratio(seconds[name], seconds[of]) for name in ran), default=None)


def show(title: str, table: Table) -> None:
    first = next(iter(table.values()))
    ours = {OURS: "speed-up", SHARED: "shared speed-up"}
    ours = {name: heading for name, heading in ours.items() if speedup(first, name)}
    rows = [
        [
            size_name(size),
            *map(microseconds, row.values()),
            *(f"{speedup(row, n):.2f}" for n in ours),
        ]
        for size, row in table.items()
    ]
    print_table(f"{title}: µs per call", ["size", *first, *ours.values()], rows)


def judge(title: str, name: str, condition: Condition, table: Table) -> Iterator[Target]:
    def target(
        what: str,
        limit: float,
        of: str = OURS,
        over: Iterable[str] = PEERS,
        least_size: int = 0,
        summary: Callable[[list[float]], float] = min,
    ) -> Iterator[Target]:
        found = [speedup(row, of, over) for size, row in table.items() if size >= least_size]
        if speedups := [each for each in found if each]:
            yield Target(f"{title}: {what}", summary(speedups), limit)

    mean = statistics.geometric_mean
    if condition.busy:
        yield from target("least speed-up", 1)
    elif name == TORCH:
        yield from target("speed-up over mpi4py", 5, over=MPIS)
        yield from target("speed-up over Gloo", 100, over=["Gloo"])
    elif name == BFLOAT16:
        yield from target("mean speed-up over DeepSpeed", 2.5, summary=mean)
    elif name == "all_reduce":
        yield from target("mean speed-up", 2.5, summary=mean)
        yield from target("least speed-up", 1.4)
        yield from target("least of the bare loop's speed", 1 / 1.2, OURS, [BARE], 64 * KIB)
        for dtype in HALVES:
            yield from target(f"least speed-up of {dtype} over float32", 1, dtype, [OURS], MIB)
    elif name in MOVING:
        yield from target("mean speed-up", 1.25, summary=mean)
        yield from target("least speed-up", 0.9)
        yield from target("least speed-up on shared tensors from 1 MiB", 2, SHARED, PEERS, MIB)
    else:
        yield from target("mean speed-up", 1.5, summary=mean)


def compare(
    ranks: int, condition: Condition, options: argparse.Namespace
) -> Iterator[tuple[str, Table, list[Target]]]:
    specs = job_specs(ranks, condition, options)
    columns = [OURS, *(LIBRARIES[name] for name in options.libraries)]
    with ExitStack() as stack:
        jobs: dict[str, Job] = {}

        def runner(job: str, work: Work) -> Runner:
            if job not in jobs:
                jobs[job] = stack.enter_context(comparison.start(specs[job], ranks))
                cpus = comparison.affinities(jobs[job])
                if (sum(map(len, cpus)) == len(set().union(*cpus))) != condition.bound:
                    raise SystemExit(f"{job} is not {condition.description}: its CPUs are {cpus}")
            return Runner(jobs[job], work)

        for name in options.collectives or condition.tables:
            table = {}
            for size in options.sizes or choose_sizes(ranks, condition, name):
                works = choose_works(specs, name, size, condition).items()
                runners = {n: runner(*each) for n, each in works if column_of(n) in columns}
                table[size] = measure(runners, options.trials, condition)
            title = f"{name} on {ranks} ranks, {condition.description}"
            show(title, table)
            yield name, table, list(judge(title, name, condition, table))


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    comparison.add_mpi_options(parser)
    parser.add_argument("--deepspeed", type=Path, help="the folder given to deepspeed_build.py")
    parser.add_argument("--ranks", type=int, nargs="+", choices=[2, 4, 8], default=[2, 8])
    parser.add_argument("--conditions", nargs="+", choices=CONDITIONS)
    parser.add_argument("--collectives", nargs="+", choices=TABLES)
    parser.add_argument("--sizes", type=size_named, nargs="+", help="such as 8, 4K and 16M")
    parser.add_argument("--libraries", nargs="*", choices=LIBRARIES, default=[*LIBRARIES])
    parser.add_argument("--trials", type=int, default=9, help="for each library and size")
    parser.add_argument("--plot", type=Path, help="the picture to write, such as speed.svg")
    options = parser.parse_args()
    largest = comparison.largest_size(max(options.ranks))
    if not all(0 < size <= largest and size % 4 == 0 for size in options.sizes or ()):
        parser.error(f"each size must be a multiple of 4 bytes, up to {size_name(largest)}")
    return options


def main() -> None:
    options = parse_options()
    comparison.set_deadline()
    if options.deepspeed and deepspeed_build.needs_port():
        print("This processor lacks AVX-512, so DeepSpeed runs on common/deepspeed_avx2.h.")
    targets: list[Target] = []
    speedups: dict[int, dict[str, dict[int, float]]] = {}
    for ranks in options.ranks:
        for number, condition in enumerate(choose_conditions(ranks, options.conditions)):
            for name, table, judged in compare(ranks, condition, options):
                targets += judged
                if number == 0 and name in COLLECTIVES:
                    line = {size: each for size, row in table.items() if (each := speedup(row))}
                    speedups.setdefault(ranks, {})[name] = line
    print_targets(targets)
    if options.plot:
        from common import plot

        plot.draw_speedups(speedups, options.plot)


if __name__ == "__main__":
    main()
