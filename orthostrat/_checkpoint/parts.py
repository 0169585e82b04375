"""Works out the global tensors, their parts and each part's holders from what the ranks hold."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from itertools import pairwise, product
from typing import NamedTuple

from orthostrat._checkpoint.entries import Cell
from orthostrat._checkpoint.index import Region
from orthostrat._checkpoint.participants import Shared
from orthostrat._errors import CheckpointError
from orthostrat._placement import Cuts, Numbers, find_box

FlatRanges = dict[str, tuple[Cuts, int, int]]
"""A rank's flat entries that are not empty: each one's cell, and its first and last element."""


class GlobalTensor(NamedTuple):
    dtype: str
    shape: Numbers
    degrees: Cuts
    integrated: bool


class HeldPart(NamedTuple):
    name: str
    region: Region
    holders: list[int]


def _find_global_tensor(name: str, held: list[tuple[Cell, int]]) -> GlobalTensor:
    model, model_rank = held[0]
    for cell, rank in held:
        if cell.dtype != model.dtype:
            raise CheckpointError(
                f"{name!r} is {model.dtype} on rank {model_rank}, but {cell.dtype} on rank {rank}"
            )
        if cell.degrees != model.degrees:
            raise CheckpointError(
                f"{name!r} is cut into {_count_cuts(model)} parts on rank {model_rank}, but into "
                f"{_count_cuts(cell)} on rank {rank}; check its placements"
            )
    shapes = {cell.coords: cell.shape for cell, _ in reversed(held)}
    for coords in product(*(product(*map(range, degrees)) for degrees in model.degrees)):
        if coords not in shapes:
            axes = [coord for dimension in coords for coord in dimension]
            raise CheckpointError(
                f"no rank holds the part of {name!r} at {axes} on the axes of its placement"
            )
    shape = tuple(
        sum({coords[k]: local[k] for coords, local in shapes.items()}.values())
        for k in range(len(model.shape))
    )
    for cell, rank in held:
        if cell.shape != (expected := find_box(shape, cell.degrees, cell.coords)[1]):
            raise CheckpointError(
                f"{name!r} has the shape {cell.shape} on rank {rank}, but the parts add up to "
                f"{shape}, of which its placement gives that rank {expected}, as "
                "numpy.array_split cuts"
            )
    return GlobalTensor(model.dtype, shape, model.degrees, any(cell.integrated for cell, _ in held))


def _count_cuts(cell: Cell) -> str:
    return f"({', '.join(' x '.join(map(str, degrees)) or '1' for degrees in cell.degrees)})"


def find_global_tensors(cells: Shared[dict[str, Cell]]) -> dict[str, GlobalTensor]:
    held: dict[str, list[tuple[Cell, int]]] = {}
    for theirs, ranks in cells:
        for name, cell in theirs.items():
            held.setdefault(name, []).append((cell, ranks[0]))
    return {name: _find_global_tensor(name, each) for name, each in held.items()}


def _divide(
    name: str, start: Numbers, shape: Numbers, held: list[tuple[int, int, list[int]]]
) -> Iterator[HeldPart]:
    """Cuts a cell wherever its holders change."""
    bounds = sorted({0, math.prod(shape)}.union(*(span[:2] for span in held)))
    parts = [HeldPart(name, Region(start, shape, *ends), []) for ends in pairwise(bounds)]
    for first, last, ranks in held:
        for part in parts[bisect_left(bounds, first) : bisect_left(bounds, last)]:
            part.holders.extend(ranks)
    for part in parts:
        if not part.holders:
            raise CheckpointError(
                f"no rank holds elements {part.region.first} to {part.region.last} of the part of "
                f"{name!r} that starts at {start}"
            )
        yield part


def find_parts(
    tensors: dict[str, GlobalTensor], cells: Shared[dict[str, Cell]], ranges: Shared[FlatRanges]
) -> list[HeldPart]:
    """Parts that are not empty, and that cover every tensor once."""
    held: dict[tuple[str, Cuts], list[tuple[int, int, list[int]]]] = {}
    for theirs, ranks in cells:
        for name, cell in theirs.items():
            known = held.setdefault((name, cell.coords), [])
            if not cell.is_flat:
                known.append((0, math.prod(cell.shape), ranks))
    for flat, ranks in ranges:
        for name, (coords, first, last) in flat.items():
            held[name, coords].append((first, last, ranks))
    return [
        part
        for (name, coords), each in held.items()
        for part in _divide(
            name, *find_box(tensors[name].shape, tensors[name].degrees, coords), each
        )
    ]
