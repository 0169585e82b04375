"""Placements: which axes of a layout cut each dimension of a tensor."""

from collections.abc import Sequence, Set
from typing import Any

from orthostrat._core import Layout, _require_order
from orthostrat._errors import StrategyError

Placement = tuple[str | tuple[str, ...] | None, ...]
Numbers = tuple[int, ...]
Cuts = tuple[Numbers, ...]
"""For each dimension, a number for each axis that cuts it, outermost first."""
Box = tuple[Numbers, Numbers]
"""Where a box starts in a tensor, and its shape."""


def _as_axes(entry: Any) -> tuple[Any, ...]:
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def check_placement(given: Sequence[Any], dimensions: int, layout: Layout) -> Placement:
    """Returns the placement with lists as tuples. The caller puts its name before any error."""
    for entry in given:
        _require_order(entry, "the axes that cut a dimension")
    placement = tuple(tuple(entry) if isinstance(entry, list | Set) else entry for entry in given)
    if len(placement) != dimensions:
        raise StrategyError(f"needs an entry for each of {dimensions} dimensions, not {given!r}")
    axes = [axis for entry in placement for axis in _as_axes(entry)]
    for position, axis in enumerate(axes):
        if axis not in layout.names:
            raise StrategyError(f"has {axis!r}, which is none of the axes {layout.names}")
        if axis in axes[:position]:
            raise StrategyError(f"has {axis!r} twice")
    return placement


def find_cell(placement: Placement, layout: Layout, rank: int) -> tuple[Cuts, Cuts]:
    """The degrees of the axes that cut, and the rank's coordinates on them."""
    degrees = dict(zip(layout.names, layout.degrees, strict=True))
    coords = dict(zip(layout.names, layout.coord(rank), strict=True))
    cutting = [[axis for axis in _as_axes(entry) if degrees[axis] > 1] for entry in placement]
    return (
        tuple(tuple(degrees[axis] for axis in axes) for axes in cutting),
        tuple(tuple(coords[axis] for axis in axes) for axes in cutting),
    )


def find_box(whole: Numbers, degrees: Cuts, cell: Cuts) -> Box:
    """A cell's start and shape, as numpy.array_split cuts it out, axis after axis."""
    starts, shape = [0] * len(whole), list(whole)
    for k in range(len(whole)):
        for degree, coord in zip(degrees[k], cell[k], strict=True):
            each, more = divmod(shape[k], degree)
            starts[k] += coord * each + min(coord, more)
            shape[k] = each + (coord < more)
    return tuple(starts), tuple(shape)
