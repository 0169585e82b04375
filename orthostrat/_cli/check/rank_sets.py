"""Names sets of ranks briefly, by their numbers and their coordinates."""

import math
from collections.abc import Collection
from itertools import groupby

_MOST_RUNS = 5


def _runs(numbers: Collection[int]) -> str:
    """Such as `0, 1, 4-7` or `1, 9, ..., 505`."""
    ordered = sorted(numbers)
    grouped = groupby(enumerate(ordered), lambda each: each[1] - each[0])
    parts: list[list[int]] = []
    for run in ([number for _, number in run] for _, run in grouped):
        parts += [run] if len(run) > 2 else [[number] for number in run]
    texts = [f"{part[0]}-{part[-1]}" if part[1:] else str(part[0]) for part in parts]
    if len(parts) <= _MOST_RUNS:
        return ", ".join(texts)
    if ordered == list(range(ordered[0], ordered[-1] + 1, ordered[1] - ordered[0])):
        return f"{ordered[0]}, {ordered[1]}, ..., {ordered[-1]}"
    shown = _MOST_RUNS - 1
    return f"{', '.join(texts[:shown])} and {sum(map(len, parts[shown:])):,} more"


class RankNames:
    def __init__(self, coordinates: list[str]) -> None:
        """Each rank's coordinates are like "pp=1, tp=0", or empty."""
        self._size = len(coordinates)
        self._places: list[dict[str, int]] = []
        self._values: dict[str, set[int]] = {}
        for text in coordinates:
            pairs = (each.rpartition("=") for each in text.split(", "))
            self._places.append({axis: int(n) for axis, _, n in pairs if n.isdecimal()})
            for axis, value in self._places[-1].items():
                self._values.setdefault(axis, set()).add(value)

    def coordinates(self, ranks: Collection[int]) -> str:
        """Those that select exactly these ranks, leaving out the axes that they span; or ""."""
        places = [self._places[rank] for rank in ranks]
        if not places or any(place.keys() != places[0].keys() for place in places):
            return ""
        values = {axis: {place[axis] for place in places} for axis in places[0]}
        if math.prod(map(len, values.values())) != len(places):
            return ""
        return " ".join(
            f"{axis}={_runs(own).replace(', ', ',')}"
            for axis, own in values.items()
            if own != self._values[axis] or len(own) == 1
        )

    def name(self, ranks: Collection[int], *, with_coordinates: bool = True) -> str:
        if len(ranks) == self._size > 1:
            return "both ranks" if self._size == 2 else f"all {self._size:,} ranks"
        place = self.coordinates(ranks) if with_coordinates else ""
        return f"rank{'s' * (len(ranks) > 1)} {_runs(ranks)}" + f" ({place})" * bool(place)
