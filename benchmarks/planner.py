"""How well the planner predicts measured training runs, and how fast it searches.

    python benchmarks/planner.py vtrain_single_node.csv vtrain_multi_node.csv llm_foundry_fsdp.csv

A problem is one model, number of GPUs and global batch. One set of constants is fitted on alternate
problems of every file and judged on the others; then the halves swap.
"""

import argparse
import functools
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from common.measured_runs import Run, read_runs
from common.report import print_table
from scipy.optimize import least_squares

from orthostrat import Cluster, Constants, Model, Plan, estimate, plan

Values = dict[str, float]
Problem = list[Run]

# Round figures that owe nothing to a fit, so that the judged half cannot reach it this way.
FIRST_GUESS = {
    "matmul_efficiency": 0.75,
    "unaligned_efficiency": 0.4,
    "attention_efficiency": 0.5,
    "memory_efficiency": 0.75,
    "link_efficiency": 0.65,
    "network_efficiency": 0.8,
    "overlap_efficiency": 0.8,
    "matmul_seconds": 20e-6,
    "launch_seconds": 30e-6,
    "collective_seconds": 20e-6,
    "hop_seconds": 3e-6,
    "h100_sustained": 0.8,
}
ONLY_IN_SHARDED_RUNS = ("attention_efficiency", "overlap_efficiency", "h100_sustained")
# Two measurements of one run differ by about this much. Beyond it, errors count linearly.
NOISE = 0.02
# Layers, hidden, heads, pp, global batch, micro-batch, interleave, and the seconds of two steps.
LARGER_RUNS = (
    (48, 6144, 64, 1, 4, 4, 1, (1.42, 1.10)),
    (96, 12288, 96, 8, 64, 1, 3, (18.13, 13.75)),
    (105, 20480, 128, 35, 280, 1, 3, (49.05, 37.83)),
    (128, 25600, 160, 64, 512, 1, 1, (94.42, 71.49)),
)


def predict(runs: Sequence[Run], values: Values | None) -> list[Plan]:
    """With None, from the constants that the planner comes with."""

    @functools.cache
    def cluster_of(device: str, devices: int, network_gbps: int) -> Cluster:
        cluster = Cluster(device=device, devices=devices, network_gbps=network_gbps)
        if values is None:
            return cluster
        constants = dict(values)
        sustained = constants.pop("h100_sustained")
        constants["link_hop_seconds"] = constants["network_hop_seconds"] = constants.pop(
            "hop_seconds"
        )
        if device.startswith("h100"):
            cluster = replace(cluster, device=replace(cluster.device, sustained=sustained))
        return replace(cluster, constants=Constants(**constants))

    return [
        estimate(run.model, cluster_of(run.device, run.devices, run.network_gbps), **run.choices)
        for run in runs
    ]


def errors(problems: Sequence[Problem], values: Values | None) -> np.ndarray:
    runs = [run for problem in problems for run in problem]
    predicted = np.array([each.step_seconds for each in predict(runs, values)])
    return predicted / [run.seconds for run in runs] - 1


def fit_some(names: Sequence[str], files: Sequence[Sequence[Problem]], start: Values) -> Values:
    """Least mean error, with each file weighing the same."""
    first = np.array([start[name] for name in names])

    def values_at(steps: np.ndarray) -> Values:
        return start | dict(zip(names, np.minimum(first * np.exp(steps), 1).tolist(), strict=True))

    def residuals(steps: np.ndarray) -> np.ndarray:
        found = [errors(problems, values_at(steps)) for problems in files]
        weighed = [each / np.sqrt(np.hypot(each, NOISE) * len(each)) for each in found]
        # A slight pull keeps a constant that the runs do not exercise at its first guess.
        return np.concatenate([*weighed, NOISE * steps])

    bounds = (-5, np.minimum(-np.log(first), 5))
    return values_at(least_squares(residuals, 0 * first, bounds=bounds, ftol=1e-6).x)


def fit(files: Sequence[Sequence[Problem]]) -> Values:
    """Sharded runs vary no degree but dp, so they set only what the others cannot."""
    sharded = [problems for problems in files if "sharding" in problems[0][0].choices]
    others = [problems for problems in files if problems not in sharded]
    common = [name for name in FIRST_GUESS if name not in ONLY_IN_SHARDED_RUNS]
    if not (sharded and others):
        return fit_some(list(FIRST_GUESS), files, FIRST_GUESS)
    return fit_some(ONLY_IN_SHARDED_RUNS, sharded, fit_some(common, others, FIRST_GUESS))


def regret(problem: Problem, values: Values | None) -> float:
    """How much slower than the fastest measured run is the one that we rank first."""
    predicted = [each.step_seconds for each in predict(problem, values)]
    return problem[np.argmin(predicted)].seconds / min(run.seconds for run in problem) - 1


def judge(halves: Sequence[tuple[Sequence[Problem], Values | None]]) -> list[str]:
    found = [abs(errors(*half)) for half in halves]
    regrets = [[regret(each, values) for each in half if len(each) > 1] for half, values in halves]
    return [
        f"{statistics.mean(each.mean() for each in found):.2%}",
        " and ".join(f"{each.mean():.1%}" for each in found),
        f"{np.median(np.concatenate(found)):.1%}",
        f"{np.concatenate(found).max():.0%}",
        f"{statistics.mean(map(statistics.mean, regrets)):.2%}" if all(regrets) else "-",
    ]


def read_problems(path: Path) -> list[Problem]:
    by_problem = defaultdict(list)
    try:
        for run in read_runs(path):
            by_problem[run.problem].append(run)
    except (OSError, ValueError) as error:
        sys.exit(f"{path}: {error}")
    if len(by_problem) < 2:
        sys.exit(f"{path}: fitting and judging need two problems, but it has {len(by_problem)}")
    return [by_problem[key] for key in sorted(by_problem)]


def report_accuracy(paths: Sequence[Path]) -> None:
    files = {path.name: read_problems(path) for path in paths}
    fits = [fit([problems[half::2] for problems in files.values()]) for half in (0, 1)]
    heading = ["file", "mean error", "by half", "median", "worst", "first pick over fastest"]
    rows = [
        [name, *judge([(problems[1::2], fits[0]), (problems[::2], fits[1])])]
        for name, problems in files.items()
    ]
    print_table("On problems that the constants were not fitted on", heading, rows)

    rows = []
    for name, problems in files.items():
        plans = predict([run for problem in problems for run in problem], None)
        mean, _, *rest = judge([(problems, None)])
        rows.append([name, mean, *rest, f"{sum(each.fits for each in plans)} of {len(plans)}"])
    del heading[2]
    print_table("With the planner's own constants", [*heading, "said to fit"], rows)

    fits.append({name: (fits[0][name] + fits[1][name]) / 2 for name in FIRST_GUESS})
    rows = [[name, *(f"{values[name]:.3g}" for values in fits)] for name in FIRST_GUESS]
    print_table("The fitted constants", ["constant", "first half", "second half", "mean"], rows)


def report_larger_models() -> None:
    """Table 5 of Korthikanti et al., arXiv 2205.05198, on which nothing is fitted."""
    rows = []
    for layers, hidden, heads, pp, batch, micro_batch, interleave, measured in LARGER_RUNS:
        model = Model(layers=layers, hidden=hidden, heads=heads, seq_len=2048, vocab=51200)
        cluster = Cluster(device="a100-80gb", devices=8 * pp)
        choices = {"global_batch": batch, "micro_batch": micro_batch, "interleave": interleave}
        rows.append([f"{model.parameters / 1e9:.0f} billion", str(cluster.devices)])
        for recompute, seconds in zip(("full", "selective"), measured, strict=True):
            choices |= {"recompute": recompute, "sequence_parallel": recompute == "selective"}
            predicted = estimate(model, cluster, dp=1, mp=8, pp=pp, **choices).step_seconds
            rows[-1].append(f"{seconds} s, {predicted / seconds - 1:+.1%}")
    heading = ["parameters", "A100s", "full recomputation", "selective, sequence-parallel"]
    print_table("Larger models: the measured step, and our error", heading, rows)


def report_speed() -> None:
    gpt3 = Model(layers=96, hidden=12288, heads=96, seq_len=2048, vocab=51200)
    rows = []
    for devices, batch in ((1024, 1536), (16384, 4096), (16384, 16384), (20160, 20160)):
        cluster, row = Cluster(device="h100-80gb", devices=devices), [str(devices), str(batch)]
        for search in ("dynamic_programming", "recursive_programming"):
            start = time.perf_counter()
            best = plan(gpt3, cluster, global_batch=batch, search=search)[0]
            row += [f"{1000 * (time.perf_counter() - start):.1f} ms", f"{best.step_seconds:.3f} s"]
        rows.append(row)
    heading = ["GPUs", "batch", "exact search", "its step", "greedy search", "its step"]
    print_table("Planning 175 billion parameters", heading, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("files", nargs="*", type=Path, help="measured runs, as CSV")
    if paths := parser.parse_args().files:
        report_accuracy(paths)
    report_larger_models()
    report_speed()


if __name__ == "__main__":
    main()
