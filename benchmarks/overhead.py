"""What the flight record, the totals and the comparing of calls add to an 8-byte all-reduce.

It builds the extension with and without them, loads both builds into each of two ranks, and
interleaves their trials. They should add less than 10%. With --lines, the other build lacks instead
the search for source lines, and calls through torch.distributed are compared too. With --since, the
other build is that of an earlier commit, the import and the launch are compared too, and each limit
is 5%.
"""

import argparse
import importlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from common import startup_times
from common.comparison import DEADLINE, import_copy
from common.report import Target, print_table, print_targets

ROOT = Path(__file__).parents[1]
BUILDS = ("this build", "the other")
CALLS, GROUPS, TRIALS = 1000, 40, 400
LIMIT, LIMIT_SINCE = 1.10, 1.05


def build(folder: Path, source: Path, flags: str = "") -> None:
    shutil.copytree(
        source / "orthostrat", folder / "orthostrat", ignore=shutil.ignore_patterns("*.so")
    )
    places = ["--build-lib", str(folder), "--build-temp", str(folder / "objects")]
    command = [sys.executable, "setup.py", "--quiet", "build_ext", *places]
    # CFLAGS would replace Python's own flags, with which users build.
    subprocess.run(command, cwd=source, env=os.environ | {"CPPFLAGS": flags}, check=True)


def load(folder: Path, through_torch: bool) -> list[Any]:
    """Many groups, as the time depends on where in memory a group's slots happen to lie."""
    module = import_copy(folder, folder.name)
    groups = [module.new_group([0, 1], channel=str(n)) for n in range(GROUPS)]
    for group in groups:
        group.barrier()
    if not (folder.parent / "earlier").exists():
        has_lines = '"site"' in Path(module.write_record(folder)).read_text("utf-8")
        if has_lines != (folder.name == BUILDS[0]):
            sys.exit("the builds do not differ")
    if not through_torch:
        return groups
    process_group = importlib.import_module("orthostrat.torch._process_group").ProcessGroup
    return [process_group(group) for group in groups]


def nanoseconds_per_call(group: Any) -> float:
    tensor, all_reduce = np.zeros(2, "float32"), group.all_reduce
    group.barrier()
    start = time.perf_counter_ns()
    for _ in range(CALLS):
        all_reduce(tensor)
    return (time.perf_counter_ns() - start) / CALLS


def nanoseconds_through_torch(group: Any) -> float:
    import torch
    import torch.distributed as dist

    tensor = torch.zeros(2)
    dist.all_reduce(tensor, group=group)
    start = time.perf_counter_ns()
    for _ in range(CALLS):
        dist.all_reduce(tensor, group=group)
    return (time.perf_counter_ns() - start) / CALLS


def run_rank(folder: Path, through_torch: bool) -> None:
    ours, bare = (load(folder / name, through_torch) for name in BUILDS)
    measure = nanoseconds_through_torch if through_torch else nanoseconds_per_call
    times = [
        [measure(groups[trial % GROUPS]) for groups in (ours, bare)] for trial in range(TRIALS)
    ]
    if os.environ["RANK"] == "0":
        print(json.dumps(times))


def compare(folder: str, launches: int, through_torch: bool = False) -> float:
    """Over many launches, as the time also depends on where each build happens to be loaded."""
    command = [sys.executable, "-m", "orthostrat", "run", "-n", "2", __file__, "--rank-of", folder]
    command += ["--through-torch"] * through_torch
    call = "dist.all_reduce" if through_torch else "all-reduce"
    times: list[list[float]] = [
        trial
        for _ in range(launches)
        for trial in json.loads(subprocess.check_output(command, timeout=DEADLINE))
    ]
    low, ratio, high = statistics.quantiles(with_them / without for with_them, without in times)
    medians = [f"{statistics.median(column):.0f}" for column in zip(*times, strict=True)]
    print_table(
        f"8-byte {call} on 2 ranks: median ns over {len(times):,} trials",
        [*BUILDS, "ratio", "quartiles"],
        [[*medians, f"{ratio:.3f}", f"{low:.2f} to {high:.2f}"]],
    )
    return ratio


def compare_startup(folder: Path, ranks: int, trials: int) -> None:
    """Prints the times of the import and of the launch, and returns whether both meet the limit."""
    script = folder / "rank.py"
    script.write_text(startup_times.RANK_SCRIPT.format(ranks=ranks, **startup_times.OUR_LINES))
    command = [sys.executable, "-m", "orthostrat", "run", "-n", str(ranks), str(script)]
    imports: dict[str, startup_times.Timer] = {}
    launches: dict[str, startup_times.Timer] = {}
    for name in BUILDS:
        # `-c` and `-m` look in the working directory first, and a rank's script in PYTHONPATH.
        settings, cwd = {"PYTHONPATH": str(folder / name)}, folder / name
        imports[name] = partial(startup_times.time_import, "orthostrat", settings, cwd)
        launches[name] = partial(startup_times.time_launch, command, settings, ranks, cwd)
    tables = {
        "The import statement, in a new Python": imports,
        f"From the launch until all {ranks} ranks have finished an all-reduce": launches,
    }
    for table in tables.items():
        startup_times.compare(*table, trials, LIMIT_SINCE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--launches", type=int, default=25, help="of the all-reduce's job")
    other_build = parser.add_mutually_exclusive_group()
    other_build.add_argument("--lines", action="store_true", help="only what source lines add")
    other_build.add_argument("--since", metavar="COMMIT")
    parser.add_argument("--trials", type=int, default=51, help="of the import and of the launch")
    parser.add_argument("--ranks", type=int, default=8, help="of the launch")
    parser.add_argument("--rank-of", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--through-torch", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.trials < 2:
        parser.error("--trials must be at least 2, to give a spread")
    if options.rank_of:
        run_rank(options.rank_of, options.through_torch)
        return
    with tempfile.TemporaryDirectory() as folder:
        ours, other, earlier = (Path(folder, name) for name in (*BUILDS, "earlier"))
        build(ours, ROOT)
        if options.since:
            subprocess.run(["git", "clone", "--quiet", ROOT, earlier], check=True)
            subprocess.run(["git", "checkout", "--quiet", options.since], cwd=earlier, check=True)
            build(other, earlier)
        else:
            build(other, ROOT, f"-DOST_{'SITES' if options.lines else 'CHECKS'}_ENABLED=false")
        ratio, limit = compare(folder, options.launches), LIMIT_SINCE if options.since else LIMIT
        targets = [Target("time over the other build's", ratio, limit, is_ceiling=True)]
        if options.lines:
            ratio = compare(folder, -(-options.launches // 5), through_torch=True)
            targets.append(Target("the same through torch", ratio, limit, is_ceiling=True))
        print_targets(targets)
        if options.since:
            compare_startup(Path(folder), options.ranks, options.trials)


if __name__ == "__main__":
    main()
