"""What a picture holds: a row for each host, which rows are left out, and each cell's colour."""

import itertools
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from orthostrat._show.summary import Axis, Summary
from orthostrat._text import counted

MOST_COLUMNS = 16
COLOURS = 32


class Row(NamedTuple):
    """A host, or a part of one that is too wide."""

    host: int
    ranks: range
    left_out: int
    """How many rows are missing above this one."""


class Cell(NamedTuple):
    group: int
    colour: int
    is_marked: bool
    """Its group crosses hosts, along a per-layer axis where some do not."""
    is_followed: bool
    """It is in the group of `Summary.followed`."""


def in_bands(panels: Sequence[Axis], most: int) -> list[Sequence[Axis]]:
    """Shares out the panels evenly, at most `most` side by side."""
    bands = -(-len(panels) // max(most, 1))
    each = -(-len(panels) // bands)
    return [panels[start : start + each] for start in range(0, len(panels), each)]


class Grid:
    def __init__(self, summary: Summary, most_columns: int = MOST_COLUMNS) -> None:
        self._summary, per_host = summary, summary.per_host
        most = max(min(most_columns, MOST_COLUMNS, per_host), 1)
        even = (count for count in range(most, most // 2, -1) if per_host % count == 0)
        self.columns = next(even, most)
        self._rows_per_host = -(-per_host // self.columns)
        self._numbers = (
            summary.hosts
            if self._rows_per_host == 1
            else self._rows_of(summary.layout.ranks[0], summary.layout.names)
        )
        self.height = len(self._numbers)
        self.last_row = self._row(self.height - 1)

    def _rows_of(self, rank: int, names: tuple[str, ...]) -> list[int]:
        return self._summary.layout._host_parts(names, rank, self._summary.per_host, self.columns)

    def _row(self, index: int, left_out: int = 0) -> Row:
        host, part = divmod(self._numbers[index], self._rows_per_host)
        ranks = range(host * self._summary.per_host, (host + 1) * self._summary.per_host)
        return Row(host, ranks[part * self.columns :][: self.columns], left_out)

    def _rows_to_keep(self, axis: Axis) -> list[int]:
        """Enough rows of the followed group to show its stride, the most important first."""
        rank = self._summary.followed(axis)
        numbers = self._rows_of(rank, axis.names)
        own = bisect_left(numbers, self._rows_of(rank, ())[0])
        places = [own, own + 1, len(numbers) - 1, 0, own - 1, own + 2]
        return [bisect_left(self._numbers, numbers[i]) for i in places if 0 <= i < len(numbers)]

    def _by_interest(self, band: Sequence[Axis]) -> Iterator[int]:
        wanted = [self._rows_to_keep(axis) for axis in band]
        yield from (0, self.height - 1)
        for tier in itertools.zip_longest(*wanted, fillvalue=0):
            yield from tier
        for index in itertools.count():
            yield from (index, min(wanted[0][0] + index, self.height - 1))

    def rows(self, band: Sequence[Axis], whole_up_to: int, otherwise: int) -> list[Row]:
        """Every row if there are few, and otherwise about that many."""
        if self.height <= max(whole_up_to, otherwise):
            return [self._row(index) for index in range(self.height)]
        kept: set[int] = set()
        candidates = self._by_interest(band)
        while len(kept) < otherwise:
            kept.add(next(candidates))
        # Saying that one row is missing would take as much room as the row.
        kept |= {index + 1 for index in kept if index + 2 in kept}
        pairs = itertools.pairwise([-1, *sorted(kept)])
        return [self._row(index, index - above - 1) for above, index in pairs]

    def gap(self, row: Row) -> str:
        return f"{counted(row.left_out, 'host' if self._rows_per_host == 1 else 'row')} not shown"

    def cells(self, axis: Axis, rows: Sequence[Row]) -> dict[int, Cell]:
        """By rank, for the ranks of those rows that are in the layout."""
        summary, layout = self._summary, self._summary.layout
        ranks = [rank for row in rows for rank in row.ranks if rank in layout]
        groups = {rank: layout._group_number(axis.names, rank) for rank in ranks}
        colours = _colours(groups, rows)
        members = {group: rank for rank, group in groups.items()} if axis.has_marks else {}
        marked = {
            group for group, rank in members.items() if len(summary.hosts_of(rank, axis.names)) > 1
        }
        followed = layout._group_number(axis.names, summary.followed(axis))
        return {
            rank: Cell(group, colours[group], group in marked, group == followed)
            for rank, group in groups.items()
        }


def _colours(groups: dict[int, int], rows: Sequence[Row]) -> dict[int, int]:
    """Gives the groups each colour in turn, but never the colour of an adjacent group."""
    beside = (pair for row in rows for pair in itertools.pairwise(row.ranks))
    below = (
        pair
        for upper, lower in itertools.pairwise(rows)
        for pair in zip(upper.ranks, lower.ranks, strict=False)
    )
    touching = defaultdict(set)
    for one, other in itertools.chain(beside, below):
        if one in groups and other in groups:
            touching[groups[one]].add(groups[other])
            touching[groups[other]].add(groups[one])
    colours: dict[int, int] = {}
    palette = itertools.cycle(range(COLOURS))
    for group in dict.fromkeys(groups.values()):
        taken = {colours.get(other) for other in touching[group]}
        free = (colour for colour in itertools.islice(palette, COLOURS) if colour not in taken)
        colours[group] = next(free, group % COLOURS)
    return colours
