"""What `Group.stats` returns. Stored pickles name this module, so the class must stay in it."""

from typing import NamedTuple


class GroupStats(NamedTuple):
    """This rank's finished calls on a group, through any handle, since the group last connected."""

    __module__ = "orthostrat"  # type: ignore[misc]

    calls: int
    bytes: int
    """The size of the calls' inputs, or of their outputs where this rank had no input."""
    seconds: float
    """The time from each call's start to its end, summed."""
    waited_for: dict[int, float]
    """Seconds spent waiting for each node-local peer to arrive, keyed by its global rank."""
