"""The README's picture."""

import os
from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure

from common.report import size_name

TICKS = (0.5, 1, 2, 4, 8)


def draw_speedups(speedups: dict[int, dict[str, dict[int, float]]], path: Path) -> None:
    """`speedups` is by number of ranks, collective and size."""
    figure = Figure(figsize=(4.6 * len(speedups) + 1, 3.6), layout="constrained")
    panels = figure.subplots(ncols=len(speedups), sharey=True, squeeze=False)[0]
    for panel, (ranks, collectives) in zip(panels, speedups.items(), strict=True):
        for (name, by_size), marker in zip(collectives.items(), "osD^vP", strict=False):
            width = 2.8 if name == "all_reduce" else 1.2
            sizes = [size_name(size) for size in by_size]
            panel.plot(sizes, list(by_size.values()), marker=marker, linewidth=width, label=name)
        panel.axhline(1, color="black", linewidth=1)
        panel.set_title(f"{ranks} ranks on {len(os.sched_getaffinity(0))} cores")
        panel.set_yscale("log")
        panel.set_yticks(TICKS, [f"{tick:g}x" for tick in TICKS])
        panel.minorticks_off()
        panel.grid(axis="y", alpha=0.3)
        panel.spines[["top", "right"]].set_visible(False)
    figure.suptitle("Speed relative to the fastest other library at each size")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside center right", frameon=False)
    with mpl.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
