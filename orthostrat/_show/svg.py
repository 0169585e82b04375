"""The picture as SVG."""

import itertools
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from typing import SupportsIndex
from xml.etree.ElementTree import Element

from orthostrat._core import Layout
from orthostrat._show.canvas import INK, MARGIN, PALE_INK, PAPER, RULE, Canvas, text_width
from orthostrat._show.grid import Cell, Grid, Row, in_bands
from orthostrat._show.summary import MOST_RANKS, Axis, Summary, Table
from orthostrat._text import column_widths, counted, shorten, wrap

# Eight hues in four tones.
_LIGHT = ["#93c2f0", "#ffb877", "#9fdcae", "#f7a3bb", "#8fe0e3", "#f3dc6b", "#c7aef2", "#d0bfa8"]
_DARK = ["#2563b0", "#b4530f", "#23794a", "#b83262", "#0f7480", "#856c00", "#6f46b8", "#6b5b4b"]
_PALE = ["#d6e8fb", "#ffe3c7", "#d8f3de", "#fddbe5", "#d2f5f6", "#fbf3c2", "#e9defc", "#ebe3d6"]
_VIVID = ["#4d9bec", "#f58a2e", "#4fb873", "#ee6f98", "#2fb8c0", "#d4b012", "#a885ec", "#a89478"]
_FILLS = [*_LIGHT, *_DARK, *_PALE, *_VIVID]
_SLOW, _HEALTHY, _HOST, _UNCHOSEN = "#c0301c", "#1c7040", "#f1f3f6", "#e4e7ec"

_USUAL_WIDTH = 1240
_LEAST_PANEL_WIDTH = 256
_LONGEST_NAME = 24
_LINE, _CELL_HEIGHT, _GAP_HEIGHT, _SPACE, _PADDING, _BETWEEN_PANELS = 20, 28, 18, 2, 3, 20
_WHOLE_ROWS, _KEPT_ROWS = 32, 9
_MOST_SQUARES = 2048


def _name(name: str) -> str:
    return shorten(name, _LONGEST_NAME)


def _locality_colour(is_slow: bool) -> str:
    return _SLOW if is_slow else _HEALTHY


class _Picture:
    """Draws from the top down; `_y` is the bottom of what is there."""

    def __init__(self, summary: Summary) -> None:
        self._summary, self._grid, self._y = summary, Grid(summary), MARGIN
        details = (f"{axis.label}: {axis.locality_detail}" for axis in summary.axes)
        self._canvas = Canvas(summary.title(str), "; ".join([summary.subtitle(), *details]))
        self._has_overview = self._grid.height > _WHOLE_ROWS and len(summary.hosts) > 1
        last = self._grid.last_row
        self._left = (
            MARGIN + max(text_width(f"host {last.host}", 12), text_width("all hosts", 12)) + 10
        )
        self._cell_width = max(text_width(str(last.ranks[-1]), 11) + 6, 30)
        self._host_width = self._grid.columns * (self._cell_width + _SPACE) - _SPACE + 2 * _PADDING
        headings = map(self._heading_width, summary.panels)
        self._panel_width = max(self._host_width, _LEAST_PANEL_WIDTH, *headings)

    def _prose(self, text: str, size: int, **values: str) -> None:
        for line in wrap(text, self._canvas.room(size)):
            self._y += size + 6
            self._canvas.write(MARGIN, self._y - 5, line, font_size=size, **values)

    def _table(self, table: Table) -> None:
        rows = [table.head, *table.rows]
        widths = column_widths(rows, lambda text: text_width(text, is_bold=True))
        for (name, *numbers, prose), is_slow in zip(rows, [None, *table.slow], strict=True):
            self._y += _LINE
            y, x = self._y - 5, MARGIN + widths[0]
            if is_slow is None:
                ink = last_ink = PALE_INK
                self._canvas.write(MARGIN, y, name, fill=ink)
            else:
                ink, last_ink = INK, _locality_colour(is_slow)
                self._canvas.write(MARGIN, y, name, font_weight="bold")
            for number, width in zip(numbers, widths[1:], strict=False):
                x += width + 16
                self._canvas.write(x, y, number, text_anchor="end", fill=ink)
            self._canvas.write(x + 20, y, prose, fill=last_ink)

    @staticmethod
    def _badge_width(axis: Axis) -> int:
        return text_width(axis.locality, 11, is_bold=True) + 14

    def _heading_width(self, axis: Axis) -> int:
        return text_width(_name(axis.label), 15, is_bold=True) + 10 + self._badge_width(axis)

    def _heading(self, axis: Axis, x: int, y: int) -> None:
        self._canvas.write(x, y + 14, _name(axis.label), font_size=15, font_weight="bold")
        width, colour = self._badge_width(axis), _locality_colour(axis.is_slow)
        x += self._heading_width(axis) - width
        fill, ink = (colour, PAPER) if axis.is_slow else (PAPER, colour)
        self._canvas.add("rect", x=x, y=y, width=width, height=18, rx=9, fill=fill, stroke=colour)
        self._canvas.write(
            x + width / 2,
            y + 13,
            axis.locality,
            font_size=11,
            font_weight="bold",
            text_anchor="middle",
            fill=ink,
        )

    def _cell(self, panel: Element, rank: int, cell: Cell | None, x: int, y: int) -> None:
        add, width = self._canvas.add, self._cell_width
        box = {"width": width, "height": _CELL_HEIGHT, "rx": 3}
        if cell is None:
            add("rect", panel, x=x, y=y, fill="none", stroke=RULE, stroke_dasharray=2, **box)
            return
        fill = _FILLS[cell.colour]
        ink = PAPER if fill in _DARK else INK
        if self._summary.rank is not None:
            fill, ink = (_LIGHT[0], INK) if cell.is_followed else (_UNCHOSEN, PALE_INK)
            if rank == self._summary.rank:
                fill, ink = _DARK[0], PAPER
        group = add("g", panel, transform=f"translate({x + width / 2:g} {y})", fill=ink)
        shape = add("rect", group, x=-width / 2, fill=fill, **box)
        if cell.is_followed and (self._has_overview or self._summary.rank is not None):
            shape.attrib |= {"stroke": INK, "stroke-width": "1.5"}
        add("text", group, y=13).text = str(rank)
        add("text", group, y=24, font_size=9).text = f"g{cell.group}"
        if cell.is_marked:
            add("path", group, d=f"M{width / 2 - 7:g} {_CELL_HEIGHT - 1}h6v-6z")

    def _hosts(self, axis: Axis, x: int, rows: Sequence[Row], tops: Sequence[int]) -> None:
        panel = self._canvas.add("g", font_size=11, text_anchor="middle", aria_label=axis.label)
        for _, same_host in itertools.groupby(zip(rows, tops, strict=True), lambda p: p[0].host):
            ys = [top for _, top in same_host]
            height = ys[-1] - ys[0] + _CELL_HEIGHT + 2 * _PADDING
            box = {"x": x, "y": ys[0] - _PADDING, "width": self._host_width, "height": height}
            self._canvas.add("rect", panel, rx=5, fill=_HOST, stroke=RULE, **box)
        cells = self._grid.cells(axis, rows)
        for row, top in zip(rows, tops, strict=True):
            if row.left_out:
                gap = f"\N{VERTICAL ELLIPSIS} {self._grid.gap(row)}"
                self._canvas.write(x + 8, top - 8, gap, font_size=11, fill=PALE_INK)
            for column, rank in enumerate(row.ranks):
                left = x + _PADDING + column * (self._cell_width + _SPACE)
                self._cell(panel, rank, cells.get(rank), left, top)

    def _margin(self, rows: Sequence[Row]) -> list[int]:
        """Names the hosts, and returns the top of each row's cells."""
        tops, host = [], None
        for row in rows:
            self._y += _SPACE if row.host == host else 2 * _PADDING + 4
            self._y += _GAP_HEIGHT if row.left_out else 0
            tops.append(self._y)
            if row.host != host:
                label = f"host {row.host}"
                self._canvas.write(MARGIN, self._y + 18, label, font_size=12, fill=PALE_INK)
            self._y, host = self._y + _CELL_HEIGHT, row.host
        self._y += _PADDING
        return tops

    def _overview(self, axis: Axis, x: int) -> int:
        """A square for every host, filled where one group lies. Returns the bottom."""
        summary, hosts = self._summary, self._summary.hosts
        per_square = -(-len(hosts) // _MOST_SQUARES)
        count = -(-len(hosts) // per_square)
        columns = 32 if count <= 512 else 64
        pitch, top = self._panel_width / columns, self._y + 30
        rank = summary.followed(axis)
        own = summary.hosts_of(rank, axis.names)
        number = summary.layout._group_number(axis.names, rank)
        caption = f"group {number} is on {len(own):,} of {counted(len(hosts), 'host')}"
        self._canvas.write(x, top - 8, caption, font_size=12)

        def place(square: int) -> tuple[float, float]:
            line, column = divmod(square, columns)
            return round(x + column * pitch, 2), round(top + (line + 0.5) * pitch, 2)

        def draw(squares: Iterable[int], colour: str) -> None:
            """A run of squares is one dashed line, which keeps the file small."""
            runs = itertools.groupby(enumerate(squares), lambda p: (p[1] - p[0], p[1] // columns))
            path = ""
            for _, pairs in runs:
                run = [square for _, square in pairs]
                path += "M{:g} {:g}h{:g}".format(*place(run[0]), len(run) * pitch - 0.5)
            side = pitch - 1
            dashes = f"{side:g} 1"
            self._canvas.add(
                "path", d=path, stroke=colour, stroke_width=side, stroke_dasharray=dashes
            )

        draw(range(count), _UNCHOSEN)
        starts = [bisect_left(own, host) for host in hosts[::per_square]]
        spans = enumerate(itertools.pairwise([*starts, len(own)]))
        draw([square for square, (start, stop) in spans if start < stop], _DARK[0])
        if summary.rank is not None:
            left, middle = place(bisect_left(hosts, rank // summary.per_host) // per_square)
            ring = {"cx": left + (pitch - 1) / 2, "cy": middle, "r": pitch / 2 + 3}
            self._canvas.add("circle", None, fill="none", stroke=INK, stroke_width=1.5, **ring)
        return round(top + -(-count // columns) * pitch)

    def _band(self, band: Sequence[Axis]) -> None:
        lefts = [self._left + i * (self._panel_width + _BETWEEN_PANELS) for i in range(len(band))]
        self._canvas.reach(lefts[-1] + self._panel_width)
        rows = self._grid.rows(band, _WHOLE_ROWS, _KEPT_ROWS)
        heading = self._y + _LINE
        self._y = heading + 18
        tops = self._margin(rows)
        for axis, x in zip(band, lefts, strict=True):
            self._heading(axis, x, heading)
            self._hosts(axis, x, rows, tops)
        if self._has_overview:
            self._canvas.write(MARGIN, self._y + 22, "all hosts", font_size=12, fill=PALE_INK)
            self._y = max(map(self._overview, band, lefts))

    def _legend(self) -> str:
        summary = self._summary
        legend = "Each cell is a rank, above the number of its group." + summary.warning()
        if any(axis.has_marks for axis in summary.panels):
            legend += " A triangle marks the groups that cross hosts."
        if summary.rank is not None:
            legend += f" Rank {summary.rank} is dark blue, and the rest of its group light blue."
        if self._has_overview:
            per_square = counted(-(-len(summary.hosts) // _MOST_SQUARES), "host")
            legend += f" Each small square is {per_square}, blue where the outlined group lies."
        return legend

    def draw(self) -> str:
        summary = self._summary
        self._prose(summary.title(_name), 18, font_weight="bold")
        self._prose(summary.subtitle(), 13, fill=PALE_INK)
        self._y += 8
        self._table(summary.axes_table(_name))
        if summary.rank is not None:
            self._y += 14
            self._prose(summary.rank_title(summary.rank, _name), 13, font_weight="bold")
            self._table(summary.rank_groups(summary.rank, _name))
        side_by_side = (_USUAL_WIDTH - self._left) // (self._panel_width + _BETWEEN_PANELS)
        for band in in_bands(summary.panels, side_by_side):
            self._band(band)
        self._y += 12
        self._prose(self._legend(), 12, fill=PALE_INK)
        return self._canvas.finish(self._y - 6)


def draw(summary: Summary) -> str:
    return _Picture(summary).draw()


def to_svg(
    layout: Layout, per_host: int, axes: str | Iterable[str] | None, rank: SupportsIndex | None
) -> str:
    return draw(Summary(layout, per_host, axes, rank))


def for_notebook(layout: Layout, per_host: int) -> str | None:
    """None makes the notebook show the layout's repr."""
    return draw(Summary(layout, per_host)) if layout.size <= MOST_RANKS else None
