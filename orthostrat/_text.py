"""Text for reports: counts, lists of ranks and tables, measured in terminal columns."""

import unicodedata
from collections.abc import Callable, Iterable, Sequence

_MOST_LISTED = 8


def counted(count: int, noun: str, ending: str = "s") -> str:
    return f"{count:,} {noun}{ending * (count != 1)}"


def format_bytes(size: int) -> str:
    for unit, name in ((2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB")):
        if size >= unit:
            return f"{size / unit:,.1f} {name}"
    return f"{size} B"


def escaped(line: str) -> str:
    """Names come from files and programs, and must not control the terminal or start a line."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in line)


def format_ranks(ranks: Iterable[int], count: int | None = None, most: int = _MOST_LISTED) -> str:
    """Such as `ranks 0, 2 and 5 more`. `count` is the total, if `ranks` has only the first few."""
    listed = sorted(ranks)
    count = len(listed) if count is None else count
    more = f" and {count - most:,} more" if count > most else ""
    return f"rank{'s' * (count != 1)} {', '.join(map(str, listed[:most]))}{more}"


def format_series(numbers: Sequence[int]) -> str:
    """Keeps the order and shows the stride, as in `8-15`, `0, 16, 32` or `0, 8, 16, ..., 1016`."""
    first, last = numbers[0], numbers[-1]
    if last - first + 1 == len(numbers) > 2 and list(numbers) == list(range(first, last + 1)):
        return f"{first}-{last}"
    shown = numbers if len(numbers) <= _MOST_LISTED else [*numbers[:3], "...", last]
    return ", ".join(map(str, shown))


def split_fused_axes(text: str) -> tuple[str, ...]:
    """Reads `dp+mp`."""
    return tuple(name.strip() for name in text.split("+"))


def _char_width(char: str) -> int:
    if unicodedata.category(char) in ("Mn", "Me"):
        return 0
    return 2 if unicodedata.east_asian_width(char) in "WF" else 1


def width(text: str) -> int:
    return len(text) if text.isascii() else sum(map(_char_width, text))


def column_widths(
    rows: Iterable[Sequence[str]], measure: Callable[[str], int] = width
) -> list[int]:
    return [max(map(measure, column)) for column in zip(*rows, strict=True)]


def format_row(cells: Sequence[str], widths: Sequence[int], *, left: int, gap: str = "  ") -> str:
    """One line of a table. The first `left` cells are aligned left, and the others right."""
    padded = []
    for index, (cell, columns) in enumerate(zip(cells, widths, strict=True)):
        blanks = " " * (columns - width(cell))
        padded.append(cell + blanks if index < left else blanks + cell)
    return gap.join(padded)


def _fitting(chars: Iterable[str], columns: int) -> str:
    kept = []
    for char in chars:
        if (columns := columns - _char_width(char)) < 0:
            break
        kept.append(char)
    return "".join(kept)


def shorten(text: str, columns: int) -> str:
    """Cuts out the middle, since similar names differ at either end."""
    if _fitting(text, columns) == text:
        return text
    tail = _fitting(reversed(text), (columns - 3) // 2)[::-1]
    return f"{_fitting(text, columns - 3 - width(tail))}...{tail}"


def wrap(text: str, columns: int) -> list[str]:
    """Like textwrap, but it knows that some characters take two columns, or none."""
    lines: list[str] = []
    for word in text.split():
        if lines and width(lines[-1]) + 1 + width(word) <= columns:
            lines[-1] += f" {word}"
        else:
            lines.append(shorten(word, columns))
    return lines
