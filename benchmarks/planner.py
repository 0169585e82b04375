"""How well the planner predicts measured training runs, and how fast it searches.

    python benchmarks/planner.py [TABLE.csv ... | FOLDER]

docs/cost-model.md says where the tables are published. Runs with fused kernels are judged with a
whole model held out: the constants are fitted on all other models of all tables. The older runs are
judged by problem, which is one model, number of GPUs and global batch: the constants are fitted on
alternate problems of every table and judged on the others, and then the halves swap.
"""

import argparse
import functools
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from common.measured_runs import Run, read_runs
from common.published_models import make_model
from common.report import Target, print_table, print_targets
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
}
ONLY_IN_SHARDED_RUNS = ("attention_efficiency", "overlap_efficiency")
# The other constants keep their defaults, which no run with fused kernels has touched.
FIRST_GUESS_FUSED = {
    "attention_efficiency": 0.6,
    "fp8_efficiency": 0.9,
    "link_efficiency": 0.8,
    "overlap_efficiency": 0.8,
    "routing_seconds": 3e-3,
    "h100_sustained": 0.8,
    "b200_sustained": 0.8,
    "gb200_sustained": 0.8,
}
# Two measurements of one run differ by about this much. Beyond it, errors count linearly.
NOISE = 0.02
# Layers, hidden, heads, pp, global batch, micro-batch, interleave, and the seconds of two steps.
LARGER_RUNS = (
    (48, 6144, 64, 1, 4, 4, 1, (1.42, 1.10)),
    (96, 12288, 96, 8, 64, 1, 3, (18.13, 13.75)),
    (105, 20480, 128, 35, 280, 1, 3, (49.05, 37.83)),
    (128, 25600, 160, 64, 512, 1, 1, (94.42, 71.49)),
)

# GPUs, cp, dp, sequence length and TFLOP/s of each GPU, all with mp=8, pp=16 and 16 Mi tokens.
LLAMA_RUNS = ((8192, 1, 64, 8192, 430), (16384, 1, 128, 8192, 400), (16384, 16, 8, 131072, 380))


def predict(runs: Sequence[Run], values: Values | None) -> list[Plan]:
    """With None, from the constants that the planner comes with."""

    @functools.cache
    def cluster_of(device: str, devices: int, network_gbps: int | None) -> Cluster:
        cluster = Cluster(device=device, devices=devices, network_gbps=network_gbps)
        if values is None:
            return cluster
        constants = dict(values)
        if hop := constants.pop("hop_seconds", None):
            constants["link_hop_seconds"] = constants["network_hop_seconds"] = hop
        shares = {name: constants.pop(name) for name in values if name.endswith("_sustained")}
        if sustained := shares.get(cluster.device.name.split("-")[0] + "_sustained"):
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


def read_table(path: Path) -> list[Run]:
    try:
        runs = list(read_runs(path))
    except (OSError, ValueError) as error:
        sys.exit(f"{path}: {error}")
    if len(problems := {run.problem for run in runs}) < 2:
        sys.exit(f"{path}: fitting and judging need two problems, but it has {len(problems)}")
    return runs


def group_by(runs: Sequence[Run], key: Callable[[Run], Any]) -> list[list[Run]]:
    groups = defaultdict(list)
    for run in runs:
        groups[key(run)].append(run)
    return [groups[each] for each in sorted(groups)]


def fit_fused(tables: Sequence[Sequence[Run]], without: str = "") -> Values:
    kept = [[run for run in runs if run.name != without] for runs in tables]
    return fit_some(list(FIRST_GUESS_FUSED), [[runs] for runs in kept if runs], FIRST_GUESS_FUSED)


def report_fused(tables: dict[str, list[Run]]) -> None:
    every = list(tables.values())
    names = sorted({run.name for runs in every for run in runs})
    if len(names) < 2:
        sys.exit("holding a model out needs the runs of two models")
    fits = {name: fit_fused(every, without=name) for name in names}

    def row(label: str, runs: Sequence[Run]) -> list[str]:
        models = group_by(runs, lambda run: run.name)
        found = np.concatenate([errors([each], fits[each[0].name]) for each in models])
        sizes, own = abs(found), abs(errors([runs], None)).mean()
        figures = (sizes.mean(), np.median(sizes), sizes.max())
        return [
            label,
            str(len(runs)),
            *map("{:.1%}".format, figures),
            f"{found.mean():+.1%}",
            f"{own:.1%}",
        ]

    def in_parts(key: Callable[[Run], str], runs: Sequence[Run], table: str) -> list[list[str]]:
        return [row(f"{table}{key(part[0])}", part) for part in group_by(runs, key)]

    heading = ["", "runs", "mean error", "median", "worst", "bias", "with the default constants"]
    rows = []
    for table, runs in tables.items():
        rows.append(row(table, runs))
        rows += in_parts(
            lambda run: f"{run.device} {run.choices.get('precision', 'bf16')}", runs, "... "
        )
    print_table("Fused kernels, on models that the constants were not fitted on", heading, rows)
    runs = [run for runs in every for run in runs]
    rows = in_parts(lambda run: run.name, runs, "")
    rows += in_parts(lambda run: "all with experts" if run.model.experts else "all dense", runs, "")
    print_table("The same, by model", heading, rows)

    if weighed := [run for run in runs if run.memory_gib]:
        predicted = np.array([each.memory_bytes / 2**30 for each in predict(weighed, None)])
        sizes = abs(predicted / [run.memory_gib for run in weighed] - 1)
        rows = [[str(len(weighed)), f"{sizes.mean():.1%}", f"{sizes.max():.1%}"]]
        print_table("Memory, which has no fitted constant", ["runs", "mean error", "worst"], rows)

    rows = []
    for name, value in fit_fused(every).items():
        values = [each[name] for each in fits.values()]
        rows.append([name, f"{value:.3g}", f"{min(values):.3g} to {max(values):.3g}"])
    print_table("Their constants", ["constant", "on all models", "with one held out"], rows)


def report_unfused(tables: dict[str, list[Run]]) -> None:
    files = {name: group_by(runs, lambda run: run.problem) for name, runs in tables.items()}
    fits = [fit([problems[half::2] for problems in files.values()]) for half in (0, 1)]
    heading = ["file", "mean error", "by half", "median", "worst", "first pick over fastest"]
    rows = [
        [name, *judge([(problems[1::2], fits[0]), (problems[::2], fits[1])])]
        for name, problems in files.items()
    ]
    print_table("Unfused kernels, on problems that the constants were not fitted on", heading, rows)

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


def report_llama() -> None:
    """Table 4 of The Llama 3 Herd of Models, arXiv 2407.21783, on which nothing is fitted."""
    rows = []
    for devices, cp, dp, seq_len, tflops in LLAMA_RUNS:
        model, cluster = (
            make_model("Llama 3 405B", seq_len),
            Cluster(device="h100", devices=devices),
        )
        choices: dict[str, Any] = {"dp": dp, "cp": cp, "mp": 8, "pp": 16, "interleave": 8}
        choices |= {"micro_batch": 1, "sequence_parallel": True, "sharding": -1}
        found = estimate(model, cluster, global_batch=2**24 // seq_len, **choices)
        error = tflops / (found.utilisation * cluster.device.tflops) - 1
        rows.append([str(devices), str(seq_len), str(tflops), f"{error:+.1%}"])
    print_table("Llama 3 405B", ["H100s", "tokens", "TFLOP/s measured", "error in step time"], rows)


def report_speed() -> None:
    gpt3 = Model(layers=96, hidden=12288, heads=96, seq_len=2048, vocab=51200)
    deepseek = make_model("DeepSeek-V3", 4096, mtp_layers=1)
    problems = (
        ("GPT-3", gpt3, 16384, 4096),
        ("GPT-3", gpt3, 20160, 20160),
        ("Llama 3 405B", make_model("Llama 3 405B", 8192), 16384, 2048),
        ("DeepSeek-V3", deepseek, 2048, 15360),
    )
    rows, seconds = [], {}
    for name, model, devices, batch in problems:
        cluster, row = Cluster(device="h100", devices=devices), [name, str(devices), str(batch)]
        for search in ("dynamic_programming", "recursive_programming"):
            start = time.perf_counter()
            best = plan(model, cluster, global_batch=batch, search=search)[0]
            seconds[name, search] = time.perf_counter() - start
            row += [f"{1000 * seconds[name, search]:.1f} ms", f"{best.step_seconds:.3f} s"]
        rows.append(row)
    heading = ["model", "H100s", "batch", "exact search", "its step", "greedy search", "its step"]
    print_table("Planning", heading, rows)
    taken = seconds["DeepSeek-V3", "dynamic_programming"]
    print_targets([Target("Seconds to plan DeepSeek-V3", taken, 2, is_ceiling=True)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("paths", nargs="*", type=Path, help="tables as CSV, or a folder of them")
    named = parser.parse_args().paths
    paths = [
        each for path in named for each in (sorted(path.glob("*.csv")) if path.is_dir() else [path])
    ]
    tables = {path.name: read_table(path) for path in paths}
    if fused := {name: runs for name, runs in tables.items() if runs[0].name}:
        report_fused(fused)
    if unfused := {name: runs for name, runs in tables.items() if not runs[0].name}:
        report_unfused(unfused)
    report_larger_models()
    report_llama()
    report_speed()


if __name__ == "__main__":
    main()
