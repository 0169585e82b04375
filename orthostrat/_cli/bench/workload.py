"""What to measure, once the options have been checked against the size of the job."""

import argparse
import math
from typing import NamedTuple

from orthostrat import _core
from orthostrat._cli.bench.collectives import COLLECTIVES, Extent
from orthostrat._cli.bench.patterns import DTYPES, Dtype
from orthostrat._cli.options import UsageError
from orthostrat._errors import StrategyError
from orthostrat._text import split_fused_axes


class Series(NamedTuple):
    """One collective along one axis."""

    axes: tuple[str, ...]
    members: int
    collective: str
    op: str | None
    counts: list[int]
    """For each size, the elements of the whole tensor."""

    @property
    def moves_data(self) -> bool:
        return self.counts != [0]

    def elements(self, extent: Extent, count: int) -> int:
        return {"whole": count, "part": count // self.members, "none": 0}[extent]


class Workload(NamedTuple):
    layout: _core.Layout
    dtype: Dtype
    series: list[Series]

    @classmethod
    def of(cls, options: argparse.Namespace, world_size: int) -> "Workload":
        if world_size == 1:
            raise UsageError("it takes at least 2 ranks: give -n, or start it with a launcher")
        if options.size not in (None, world_size):
            raise UsageError(f"-n is {options.size}, but a launcher has started {world_size} ranks")
        try:
            layout = _core.Layout(options.layout, range(world_size))
        except StrategyError as error:
            raise UsageError(f"--layout: {error}") from None
        dtype = DTYPES[options.dtype]
        names = list(COLLECTIVES) if "all" in options.collectives else options.collectives
        series = [
            _series(axes, members, name, dtype, options)
            for axes, members in _axes(layout, options.axes).items()
            for name in dict.fromkeys(names or ["all_reduce"])
        ]
        return cls(layout, dtype, series)

    def largest(self) -> tuple[int, int]:
        """The most elements that any input has, and any output."""
        pairs = [(series, COLLECTIVES[series.collective]) for series in self.series]
        return (
            max(series.elements(kind.tensor, series.counts[-1]) for series, kind in pairs),
            max(series.elements(kind.out, series.counts[-1]) for series, kind in pairs),
        )


def _axes(layout: _core.Layout, given: list[str] | None) -> dict[tuple[str, ...], int]:
    """Each axis to measure, with the members of its groups."""
    degrees = dict(zip(layout.names, layout.degrees, strict=True))
    chosen = {}
    for text in given or [name for name in degrees if degrees[name] > 1]:
        axes = split_fused_axes(text)
        try:
            layout.groups(*axes)
        except StrategyError as error:
            raise UsageError(f"--axis: {error}") from None
        chosen[axes] = math.prod(degrees[name] for name in axes)
        if chosen[axes] == 1:
            raise UsageError(f"--axis: {text!r} has degree 1, so nothing travels along it")
    return chosen


def _series(
    axes: tuple[str, ...], members: int, name: str, dtype: Dtype, options: argparse.Namespace
) -> Series:
    collective = COLLECTIVES[name]
    if collective.reduces:
        try:
            _core._check_reduction(dtype.name, dtype.size, options.op)
        except ValueError as error:
            raise UsageError(f"{name}: {error}") from None
    parts = collective.parts(members)
    counts = sorted({max(size // dtype.size // parts, 1) * parts for size in options.sizes})
    op = options.op if collective.reduces else None
    return Series(axes, members, name, op, [0] if collective.tensor == "none" else counts)
