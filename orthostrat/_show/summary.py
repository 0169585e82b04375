"""The facts about a layout's groups on their hosts, which the terminal and the SVG both show."""

import operator
from collections.abc import Callable, Iterable
from typing import NamedTuple, SupportsIndex

from orthostrat._core import Layout
from orthostrat._errors import StrategyError
from orthostrat._text import counted, format_series, split_fused_axes

# Counting the hosts of every group visits every rank.
MOST_RANKS = 2**20

# These communicate in every layer, and with nothing or little to overlap.
_TENSOR_AXES = frozenset(("tp", "mp", "etp", "tensor", "model"))
_PER_LAYER_AXES = _TENSOR_AXES | {"cp", "sp", "ep"}

Namer = Callable[[str], str]
"""Makes a user's name fit where it is shown."""


class Axis(NamedTuple):
    """The groups along one axis, or along several that are fused."""

    names: tuple[str, ...]
    size: int
    groups: int
    fewest_hosts: int
    most_hosts: int
    crossing: int
    crossing_rank: int
    stride: int

    @property
    def label(self) -> str:
        return "+".join(self.names) or "(no axes)"

    @property
    def is_mixed(self) -> bool:
        return 0 < self.crossing < self.groups

    @property
    def is_slow(self) -> bool:
        """Whether a tensor axis crosses hosts, or only some groups of a per-layer axis do, for
        which all the others then wait. Other axes are meant to cross hosts."""
        slow = _PER_LAYER_AXES if self.is_mixed else _TENSOR_AXES
        return self.crossing > 0 and all(name.lower() in slow for name in self.names)

    @property
    def has_marks(self) -> bool:
        return self.is_mixed and self.is_slow

    @property
    def locality(self) -> str:
        return ("crosses hosts" if self.crossing else "inside a host") + "!" * self.is_slow

    @property
    def locality_detail(self) -> str:
        if not self.crossing:
            return self.locality
        remark = " (slow)" * self.is_slow
        if self.is_mixed:
            span = f"span{'s' * (self.crossing == 1)}{' up to' * (self.most_hosts > 2)}"
            share = f"{self.crossing:,} of {self.groups:,} groups"
            return f"crosses hosts: {share} {span} {self.most_hosts:,} hosts{remark}"
        fewest = f"{self.fewest_hosts:,} to " * (self.fewest_hosts < self.most_hosts)
        return f"crosses hosts: each group spans {fewest}{self.most_hosts:,} hosts{remark}"


class Table(NamedTuple):
    """The first column names an axis, the last is prose, and those between are numbers."""

    head: list[str]
    rows: list[list[str]]
    slow: list[bool]
    """For each row."""


def _chosen(layout: Layout, given: str | Iterable[str] | None) -> list[tuple[str, ...]]:
    if given is None:
        degrees = zip(layout.names, layout.degrees, strict=True)
        return [(name,) for name, degree in degrees if degree > 1] or [layout.names[:1]]
    texts = [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
    if not all(isinstance(text, str) for text in texts):
        raise TypeError(f"axes must be a name or names, such as ['pp', 'dp+mp'], not {given!r}")
    if not texts:
        raise ValueError("axes is empty; leave it out to draw every axis")
    return list(dict.fromkeys(map(split_fused_axes, texts)))


class Summary:
    def __init__(
        self,
        layout: Layout,
        per_host: int,
        axes: str | Iterable[str] | None = None,
        rank: SupportsIndex | None = None,
    ) -> None:
        if layout.size > MOST_RANKS:
            raise StrategyError(
                f"the layout has {layout.size:,} ranks, and at most {MOST_RANKS:,} can be drawn"
            )
        self.layout, self.per_host = layout, per_host
        self._coord = () if rank is None else layout.coord(rank)
        self.rank = None if rank is None else operator.index(rank)
        chosen = _chosen(layout, axes)
        every = dict.fromkeys([*((name,) for name in layout.names), *chosen])
        measured = {names: self._measure(names) for names in every}
        self.axes = list(measured.values())
        self.panels = [measured[names] for names in chosen]
        self.hosts = self.hosts_of(layout.ranks[0], layout.names)

    def _measure(self, names: tuple[str, ...]) -> Axis:
        groups = len(self.layout.groups(*names))
        spread = self.layout._locality(names, self.per_host)
        return Axis(names, self.layout.size // groups, groups, *spread)

    def hosts_of(self, rank: int, names: tuple[str, ...]) -> list[int]:
        return self.layout._host_parts(names, rank, self.per_host, self.per_host)

    def followed(self, axis: Axis) -> int:
        """The rank whose group a picture keeps in view when it cannot show them all."""
        if self.rank is not None:
            return self.rank
        return axis.crossing_rank if axis.crossing else self.layout.ranks[0]

    def _assigned(self, values: Iterable[int], namer: Namer) -> str:
        pairs = zip(self.layout.names, values, strict=True)
        return " ".join(f"{namer(name)}={value}" for name, value in pairs) or "no axes"

    def title(self, namer: Namer) -> str:
        return self._assigned(self.layout.degrees, namer)

    def subtitle(self) -> str:
        size, hosts = self.layout.size, len(self.hosts)
        text = f"{counted(size, 'rank')} on {counted(hosts, 'host')}, {self.per_host:,} per host"
        if not (spare := hosts * self.per_host - size):
            return text
        if self.layout.ranks == range(size) and hosts > 1:
            return f"{text}; the last has {self.per_host - spare:,}"
        return f"{text}, with room for {spare:,} more"

    def warning(self) -> str:
        """A sentence for the legend, or nothing."""
        if not any(axis.is_slow for axis in self.panels):
            return ""
        return " ! marks an axis that waits for the network in every layer."

    def axes_table(self, namer: Namer) -> Table:
        rows = [
            [
                namer(axis.label),
                f"{axis.size:,}",
                f"{axis.groups:,}",
                f"{axis.stride:,}" if axis.stride else "-" if axis.size == 1 else "varies",
                axis.locality_detail,
            ]
            for axis in self.axes
        ]
        slow = [axis.is_slow for axis in self.axes]
        return Table(["axis", "size", "groups", "stride", "locality"], rows, slow)

    def rank_title(self, rank: int, namer: Namer) -> str:
        host, local = divmod(rank, self.per_host)
        coord = self._assigned(self._coord, namer)
        return f"rank {rank} is local rank {local} on host {host}, at {coord}"

    def rank_groups(self, rank: int, namer: Namer) -> Table:
        table = Table(["axis", "group", "hosts", "members"], [], [])
        for axis in self.axes:
            members = self.layout.group_of(rank, *axis.names)
            hosts = self.hosts_of(rank, axis.names)
            number = self.layout._group_number(axis.names, rank)
            where = (
                f"{format_series(members)} on host{'s' * (len(hosts) > 1)} {format_series(hosts)}"
            )
            table.rows.append([namer(axis.label), str(number), f"{len(hosts):,}", where])
            table.slow.append(axis.is_slow and len(hosts) > 1)
        return table
