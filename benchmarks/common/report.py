"""How the benchmarks print their figures."""

import statistics
from collections.abc import Sequence

KIB, MIB = 1 << 10, 1 << 20


def size_name(size: int) -> str:
    unit, name = (MIB, "MiB") if size >= MIB else (KIB, "KiB") if size >= KIB else (1, "B")
    return f"{size // unit} {name}"


def microseconds(seconds: Sequence[float]) -> str:
    """The median, and half the distance between the quartiles."""
    low, median, high = statistics.quantiles(seconds)
    digits = 2 if median < 1e-5 else 1 if median < 1e-4 else 0
    return f"{median * 1e6:,.{digits}f} ±{(high - low) / 2 / median:.0%}"


def print_table(title: str, heading: list[str], rows: list[list[str]]) -> None:
    print(f"\n{title}\n")
    widths = [max(3, *map(len, column)) for column in zip(heading, *rows, strict=True)]
    for row in [heading, ["---"] * len(heading), *rows]:
        print("|", " | ".join(map(str.rjust, row, widths)), "|", flush=True)
