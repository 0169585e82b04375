"""How the benchmarks print their figures."""

import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

KIB, MIB = 1 << 10, 1 << 20


def size_name(size: int) -> str:
    unit, name = (MIB, "MiB") if size >= MIB else (KIB, "KiB") if size >= KIB else (1, "B")
    return f"{size // unit} {name}"


def size_named(name: str) -> int:
    """From such as 8, 4K or 16MiB."""
    name = name.upper().removesuffix("B").removesuffix("I")
    return int(name.rstrip("KM")) * {"K": KIB, "M": MIB}.get(name[-1:], 1)


def microseconds(seconds: Sequence[float]) -> str:
    """The median, and half the distance between the quartiles."""
    low, median, high = statistics.quantiles(seconds) if seconds[1:] else [*seconds] * 3
    digits = 2 if median < 1e-5 else 1 if median < 1e-4 else 0
    return f"{median * 1e6:,.{digits}f} ±{(high - low) / 2 / median:.0%}"


def print_table(title: str, heading: list[str], rows: list[list[str]]) -> None:
    print(f"\n{title}\n")
    widths = [max(3, *map(len, column)) for column in zip(heading, *rows, strict=True)]
    for row in [heading, ["---"] * len(heading), *rows]:
        print("|", " | ".join(map(str.rjust, row, widths)), "|", flush=True)


class Target(NamedTuple):
    what: str
    measured: float
    limit: float
    is_ceiling: bool = False

    def row(self) -> list[str]:
        is_met = self.measured <= self.limit if self.is_ceiling else self.measured >= self.limit
        limit = f"at {'most' if self.is_ceiling else 'least'} {self.limit:.3g}"
        return [self.what, f"{self.measured:.2f}", limit, "met" if is_met else "MISSED"]


def print_targets(targets: Iterable[Target]) -> None:
    """A missed target is only reported. A benchmark fails on a wrong result or a crash."""
    if rows := [target.row() for target in targets]:
        print_table("Targets", ["", "measured", "target", ""], rows)
