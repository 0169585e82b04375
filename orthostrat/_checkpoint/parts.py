"""Works out the global tensors, their parts and each part's holders from what the ranks hold.

A large model has many tensors but few shapes. So tensors that every rank holds alike form a family,
whose parts are worked out, assigned and reported once.
"""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise, product
from typing import Any, NamedTuple

from orthostrat._checkpoint.cover import contains, find_miscovered
from orthostrat._checkpoint.entries import Cell, Entry
from orthostrat._checkpoint.index import Region
from orthostrat._checkpoint.participants import Participants, Shared
from orthostrat._checkpoint.safetensors import TYPES
from orthostrat._errors import CheckpointError
from orthostrat._placement import Box, Numbers, find_box

_FlatRange = tuple[int, int, int]
"""Of a flat entry that is not empty: its cell's number, and its first and last element."""
_Span = tuple[int, int, list[int]]
"""The first and last element that some ranks hold of a box, and those ranks."""


class Holding(NamedTuple):
    """What the ranks hold of each of the tensors `names`."""

    names: list[str]
    cells: Shared[Cell]
    ranges: Shared[tuple[Cell, int, int]]
    """Of the flat entries that are not empty: the cell, and the first and last element."""


class GlobalTensor(NamedTuple):
    dtype: str
    shape: Numbers
    integrated: bool


class HeldPart(NamedTuple):
    region: Region
    holders: list[int]


class Family(NamedTuple):
    """Tensors with the same type, shape, parts and holders. The parts cover each tensor once."""

    names: list[str]
    tensor: GlobalTensor
    parts: list[HeldPart]


class Batch(NamedTuple):
    """The same region of the tensors [begin, end) of the family with that number."""

    family: int
    begin: int
    end: int
    region: Region


def share_holdings(
    participants: Participants, read: Callable[[], Mapping[str, Entry]]
) -> list[Holding]:
    """Runs `read` as a step, and exchanges descriptions of its entries.

    A rank numbers its distinct cells. Its names and their numbers are usually the same as other
    ranks', and then travel once; only the short table of cells differs.
    """
    table: dict[int, Cell] = {}
    flat: dict[str, _FlatRange] = {}

    def list_names() -> tuple[list[str], list[int]]:
        entries = read()
        table.update({id(entry.cell): entry.cell for entry in entries.values()})
        numbers = {key: number for number, key in enumerate(table)}
        if any(cell.is_flat for cell in table.values()):
            for name, entry in entries.items():
                if entry.cell.is_flat and entry.first < entry.last:
                    flat[name] = numbers[id(entry.cell)], entry.first, entry.last
        return list(entries), [numbers[id(entry.cell)] for entry in entries.values()]

    listings = participants.share(list_names)
    details = participants.share(lambda: (list(table.values()), flat))
    detail_of = {rank: number for number, (_, ranks) in enumerate(details) for rank in ranks}
    # Tensors are alike if their keys are equal. A key's items are places in `cells` and `ranges`.
    cell_keys: dict[str, Numbers] = {}
    cells: list[tuple[int, Shared[list[Cell]]]] = []
    for (names, numbers), ranks in listings:
        by_detail: dict[int, list[int]] = {}
        for rank in ranks:
            by_detail.setdefault(detail_of[rank], []).append(rank)
        tables = [(details[number][0][0], each) for number, each in by_detail.items()]
        items = [(len(cells) + number,) for number in range(len(tables[0][0]))]
        cells += [(number, tables) for number in range(len(items))]
        for name, number in zip(names, numbers, strict=True):
            cell_keys[name] = cell_keys.get(name, ()) + items[number]
    range_keys: dict[str, tuple[tuple[_FlatRange, int], ...]] = {}
    for number, ((_, theirs), _) in enumerate(details):
        for name, each in theirs.items():
            range_keys[name] = (*range_keys.get(name, ()), (each, number))
    alike: dict[Any, list[str]] = {}
    for name, key in cell_keys.items():
        alike.setdefault((key, range_keys.get(name, ())), []).append(name)

    def find_cells(key: Numbers) -> Shared[Cell]:
        found = [(each[cells[at][0]], ranks) for at in key for each, ranks in cells[at][1]]
        return sorted(found, key=lambda held: held[1][0])

    def find_range(each: _FlatRange, number: int) -> tuple[tuple[Cell, int, int], list[int]]:
        (theirs, _), ranks = details[number]
        return (theirs[each[0]], each[1], each[2]), ranks

    return [
        Holding(names, find_cells(key), [find_range(*each) for each in ranges])
        for (key, ranges), names in alike.items()
    ]


def find_box_in(name: str, cell: Cell, whole: Numbers, where: str) -> Box:
    """The box of a cell in a tensor whose full shape is known from `where`."""
    if cell.whole is not None:
        if cell.whole != whole:
            raise CheckpointError(
                f"{name!r} has the full shape {cell.whole}, but {whole} in {where}"
            )
        return cell.start, cell.shape
    start = shape = whole
    if len(whole) == len(cell.shape):
        start, shape = find_box(whole, cell.degrees, cell.coords)
    if shape != cell.shape:
        cut = f", of which its placement gives this rank {shape}" * (shape != whole)
        raise CheckpointError(f"{name!r} has the shape {cell.shape}, but {whole} in {where}{cut}")
    return start, shape


def _list_spans(holding: Holding, whole: Numbers) -> dict[Box, list[_Span]]:
    """What the ranks hold of a tensor of that full shape. It may have overlaps and gaps."""
    stating = (ranks[0] for cell, ranks in holding.cells if cell.whole is not None)
    where = f"the entry of rank {next(stating, None)}"  # Placements alone have been checked.
    boxes: dict[Cell, Box] = {}
    held: dict[Box, list[_Span]] = {}
    for cell, ranks in holding.cells:
        if cell not in boxes:
            try:
                boxes[cell] = find_box_in(holding.names[0], cell, whole, where)
            except CheckpointError as error:
                raise CheckpointError(f"on rank {ranks[0]}: {error}") from None
        if not cell.is_flat and 0 not in cell.shape:
            held.setdefault(boxes[cell], []).append((0, math.prod(cell.shape), ranks))
    for (cell, first, last), ranks in holding.ranges:
        held.setdefault(boxes[cell], []).append((first, last, ranks))
    return held


def find_global_tensor(holding: Holding) -> GlobalTensor:
    name, held = holding.names[0], [(cell, ranks[0]) for cell, ranks in holding.cells]
    model, model_rank = held[0]
    for cell, rank in held:
        if cell.dtype != model.dtype:
            raise CheckpointError(
                f"{name!r} is {model.dtype} on rank {model_rank}, but {cell.dtype} on rank {rank}"
            )
    if (shape := next((cell.whole for cell, _ in held if cell.whole is not None), None)) is None:
        shape = _add_up(name, held)
    return GlobalTensor(model.dtype, shape, any(cell.integrated for cell, _ in held))


def _add_up(name: str, held: list[tuple[Cell, int]]) -> Numbers:
    """The full shape of a tensor of which every rank gives a placement."""
    model, model_rank = held[0]
    for cell, rank in held:
        is_uncut = not any(cell.degrees + model.degrees)
        if is_uncut and cell.shape != model.shape:
            raise CheckpointError(
                f"{name!r} has the shape {cell.shape} on rank {rank}, but {model.shape} on rank "
                f"{model_rank}; if these are parts of one tensor, give a placement or use Part"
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
    return shape


def _count_cuts(cell: Cell) -> str:
    return f"({', '.join(' x '.join(map(str, degrees)) or '1' for degrees in cell.degrees)})"


def _divide(name: str, start: Numbers, shape: Numbers, held: list[_Span]) -> Iterator[HeldPart]:
    """Cuts a cell wherever its holders change."""
    bounds = sorted({0, math.prod(shape)}.union(*(span[:2] for span in held)))
    parts = [HeldPart(Region(start, shape, *ends), []) for ends in pairwise(bounds)]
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


def _require_covered_once(name: str, shape: Numbers, held: Mapping[Box, list[_Span]]) -> None:
    if (index := find_miscovered(shape, held)) is None:
        return
    found = [
        f"rank {spans[0][2][0]} holds {box[1]} from {box[0]}"
        for box, spans in held.items()
        if contains(box, index)
    ]
    if found:
        raise CheckpointError(
            f"parts of {name!r} overlap at {index}, but are not the same box: {found[0]}, and "
            f"{found[1]}"
        )
    raise CheckpointError(
        f"no rank holds the element {index} of {name!r}, whose full shape is {shape}"
    )


def find_family(holding: Holding) -> Family:
    name, tensor = holding.names[0], find_global_tensor(holding)
    held = _list_spans(holding, tensor.shape)
    _require_covered_once(name, tensor.shape, held)
    parts = [part for box, spans in held.items() for part in _divide(name, *box, spans)]
    return Family(holding.names, tensor, parts)


def choose_writers(
    families: Sequence[Family], parts: list[tuple[int, HeldPart]], loads: Counter[int]
) -> Iterator[tuple[int, Batch]]:
    """Assigns these parts of the numbered families, each to the holder with the least to write.

    `loads` counts each rank's bytes. Parts with few holders go first, and among those large ones.
    """
    sized = [
        (number, part, part.region.count_elements() * TYPES[families[number].tensor.dtype].size)
        for number, part in parts
    ]
    sized.sort(key=lambda each: (len(each[1].holders), -each[2]))
    for number, (region, holders), size in sized:
        total = len(families[number].names)
        counts, left = dict.fromkeys(holders, 0), total
        while left:
            # One at a time, the holder with the least would get at least this many.
            writer, count = min(holders, key=loads.__getitem__), max(1, left // len(holders))
            counts[writer] += count
            loads[writer] += count * size
            left -= count
        for writer, count in counts.items():
            if count:
                yield writer, Batch(number, left, left + count, region)
                left += count
