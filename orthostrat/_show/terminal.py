"""The picture as lines of text. Colour only repeats what the characters say."""

from collections.abc import Iterator, Sequence

from orthostrat._show.grid import Cell, Grid, Row, in_bands
from orthostrat._show.summary import Axis, Summary, Table
from orthostrat._text import column_widths, format_row, shorten, width, wrap

# Of xterm's 256: eight hues in four tones. Both colours are set, to suit any theme.
_CELL_STYLES = [
    f"38;5;{ink};48;5;{fill}"
    for ink, fills in [
        (16, (111, 215, 114, 218, 116, 221, 183, 250)),
        (231, (25, 130, 28, 161, 30, 94, 91, 240)),
        (16, (189, 223, 194, 224, 195, 230, 225, 255)),
        (16, (33, 208, 34, 205, 37, 178, 135, 245)),
    ]
    for fill in fills
]
_PEER, _ASKED = _CELL_STYLES[0], _CELL_STYLES[8]
_BOLD, _FAINT, _SLOW, _HEALTHY = "1", "2", "1;31", "32"

_NARROWEST = 40
_LONGEST_NAME = 24
_LEAST_PROSE = 24
_BETWEEN_PANELS = "  "
# Rows in all the bands together: how many are drawn whole, and how many are kept of more.
_WHOLE_ROWS, _KEPT_ROWS = 36, 20


class _Page:
    def __init__(self, summary: Summary, columns: int, encoding: str, has_colour: bool) -> None:
        self._summary, self._encoding, self._has_colour = summary, encoding, has_colour
        self._width = max(columns, _NARROWEST)
        last_host = summary.hosts[-1]
        self._host_width = max(len("host"), len(str(last_host)))
        last_rank = (last_host + 1) * summary.per_host - 1
        self._ranks_width = max(len("ranks"), len(f"{last_rank}-{last_rank}"))
        self._room = self._width - width(self._margin("", ""))
        widest = max(map(self._cell_width, summary.panels))
        self._grid = Grid(summary, self._room // widest)

    def _paint(self, text: str, style: str) -> str:
        return f"\x1b[{style}m{text}\x1b[0m" if self._has_colour else text

    def _name(self, name: str) -> str:
        # Escaped here and not by the stream, so that the columns allow for it.
        printable = name.encode(self._encoding, "backslashreplace").decode(self._encoding)
        return shorten(printable, min(_LONGEST_NAME, self._width // 4))

    def _prose(self, text: str, style: str = "") -> list[str]:
        return [self._paint(line, style) if style else line for line in wrap(text, self._width)]

    def _table(self, table: Table) -> Iterator[str]:
        rows = [table.head, *table.rows]
        widths = column_widths(rows)
        styles = [_FAINT, *(_SLOW if is_slow else _HEALTHY for is_slow in table.slow)]
        for (*cells, prose), style in zip(rows, styles, strict=True):
            start = format_row(cells, widths[:-1], left=1)
            indent = width(start) + 2
            start = self._paint(start, _FAINT) if style == _FAINT else start
            if self._width - indent < min(_LEAST_PROSE, widths[-1]):
                yield start
                start, indent = "", 2
            for line in wrap(prose, self._width - indent):
                yield (f"{start}  " if start else " " * indent) + self._paint(line, style)
                start = ""

    def _margin(self, host: str, ranks: str) -> str:
        return f"{host:>{self._host_width}} {ranks:>{self._ranks_width}}  "

    def _cell_width(self, axis: Axis) -> int:
        has_marks = axis.has_marks or self._summary.rank is not None
        return len(str(axis.groups - 1)) + 1 + has_marks

    def _panel_width(self, axis: Axis) -> int:
        heading = max(width(self._name(axis.label)), len(axis.locality))
        return max(self._grid.columns * self._cell_width(axis), heading)

    def _cell(self, axis: Axis, rank: int, cell: Cell | None) -> str:
        digits, columns = len(str(axis.groups - 1)), self._cell_width(axis)
        if cell is None:
            return self._paint(f" {'.':>{digits}} "[-columns:], _FAINT)
        asked = self._summary.rank
        if asked is not None and cell.is_followed:
            opening, closing = "[]" if rank == asked else "()"
        else:
            opening, closing = " ", "*" if cell.is_marked else " "
        text = f"{opening}{cell.group}{closing}".rjust(digits + 2)[-columns:]
        if asked is None:
            return self._paint(text, _CELL_STYLES[cell.colour])
        return self._paint(text, _ASKED if rank == asked else _PEER if cell.is_followed else _FAINT)

    def _panel(self, axis: Axis, rows: Sequence[Row]) -> Iterator[str]:
        """Two lines of heading and one for each row, all of one width."""
        columns, cells = self._panel_width(axis), self._grid.cells(axis, rows)
        locality_style = _SLOW if axis.is_slow else _HEALTHY
        for text, style in [(self._name(axis.label), _BOLD), (axis.locality, locality_style)]:
            yield self._paint(text, style) + " " * (columns - width(text))
        for row in rows:
            line = "".join(self._cell(axis, rank, cells.get(rank)) for rank in row.ranks)
            yield line + " " * (columns - len(row.ranks) * self._cell_width(axis))

    def _band(self, band: Sequence[Axis], rows: Sequence[Row]) -> Iterator[str]:
        panels = (self._panel(axis, rows) for axis in band)
        names, localities, *lines = map(_BETWEEN_PANELS.join, zip(*panels, strict=True))
        yield self._margin("", "") + names
        yield self._paint(self._margin("host", "ranks"), _FAINT) + localities
        for row, line in zip(rows, lines, strict=True):
            if row.left_out:
                yield self._paint(f"{'...':>{self._host_width}}  {self._grid.gap(row)}", _FAINT)
            ranks = f"{row.ranks[0]}-{row.ranks[-1]}" if len(row.ranks) > 1 else str(row.ranks[0])
            yield self._margin(str(row.host), ranks) + line

    def _bands(self) -> list[Sequence[Axis]]:
        panels = self._summary.panels
        for most in range(len(panels), 1, -1):
            bands = in_bands(panels, most)
            blanks = ([" " * self._panel_width(axis) for axis in band] for band in bands)
            if all(len(_BETWEEN_PANELS.join(each)) <= self._room for each in blanks):
                return bands
        return in_bands(panels, 1)

    def _legend(self) -> str:
        legend = "Each cell is a rank, and shows the number of its group." + self._summary.warning()
        if any(axis.has_marks for axis in self._summary.panels):
            legend += " * marks the groups that cross hosts."
        if self._summary.rank is not None:
            legend += f" [n] is rank {self._summary.rank}, and (n) the rest of its group."
        return legend

    def lines(self) -> Iterator[str]:
        summary = self._summary
        yield from self._prose(f"{summary.title(self._name)}: {summary.subtitle()}", _BOLD)
        yield ""
        yield from self._table(summary.axes_table(self._name))
        bands = self._bands()
        whole, kept = max(_WHOLE_ROWS // len(bands), 12), min(max(_KEPT_ROWS // len(bands), 6), 12)
        for band in bands:
            yield ""
            yield from self._band(band, self._grid.rows(band, whole, kept))
        yield ""
        yield from self._prose(self._legend(), _FAINT)
        # Last, where it stays on the screen.
        if summary.rank is not None:
            yield ""
            yield from self._prose(summary.rank_title(summary.rank, self._name), _BOLD)
            yield from self._table(summary.rank_groups(summary.rank, self._name))


def draw(summary: Summary, columns: int, encoding: str, has_colour: bool) -> str:
    return "\n".join(
        line.rstrip() for line in _Page(summary, columns, encoding, has_colour).lines()
    )
