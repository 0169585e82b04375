"""What the flight records of a job hold. `reader` fills these in from the files."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple


class Link(NamedTuple):
    id: str
    """Equal on all members."""
    group: str
    size: int
    members: Sequence[int]
    """All of them, or only the first few of a large and irregular group."""
    is_pair: bool
    is_on_device: bool
    posted: tuple[int, int]
    """How many collectives or sends this rank has posted, and how many receives."""


class Site(NamedTuple):
    text: str
    """Such as `utils.py:5 (from train.py:14)`, and equal on ranks that are at the same lines."""
    lines: tuple[tuple[str, int], ...]
    """The path and number of the user's line, and then of the user's lines that called it."""


class Stack(NamedTuple):
    time: int
    text: str
    frames: tuple[tuple[str, int, str], ...]
    """The path, line and function of each, innermost first."""


class Call(NamedTuple):
    text: str
    link: Link | None
    number: int
    began: int
    ended: int | None
    is_receive: bool
    is_check: bool
    has_failed: bool
    is_in_background: bool
    """Unfinished, but no thread was waiting for it."""
    signature: str
    """What the members must agree on. A send and its receive have the same signature."""
    has_uneven_parts: bool
    site: Site | None

    @property
    def where(self) -> str:
        group = f" on {self.link.group}" if self.link else ""
        return f"{self.text}, call {self.number}{group}{self.at}"

    @property
    def at(self) -> str:
        return f" at {self.site.text}" if self.site else ""


class Failure(NamedTuple):
    time: int
    message: str
    culprits: tuple[int, ...]
    is_recovered: bool
    is_mismatch: bool
    call: tuple[str, int]
    """The text and the number of the call that failed. The number is 0 if it was no call."""


@dataclass
class Record:
    """Times are nanoseconds since 1970, by the clock of the rank's host."""

    job: str
    rank: int
    world_size: int
    host: str
    pid: int
    coordinates: str
    strategy: str
    joined: int
    written: int
    occasion: str
    failure: Failure | None = None
    stack: Stack | None = None
    links: dict[int, Link] = field(default_factory=dict)
    sites: dict[int, Site] = field(default_factory=dict)
    calls: list[Call] = field(default_factory=list)
    """Newest first."""
    is_whole: bool = False

    def __str__(self) -> str:
        place = f"{self.coordinates}, " if self.coordinates else ""
        return f"rank {self.rank} ({place}pid {self.pid} on {self.host})"


class Job(NamedTuple):
    name: str
    size: int
    records: dict[int, Record]


def format_time(nanoseconds: int) -> str:
    return datetime.fromtimestamp(nanoseconds / 1e9).isoformat(" ", "milliseconds")
