"""What a check has found, with the ranks that behave alike folded together."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from orthostrat._cli.check.stacks import Stack
from orthostrat._cli.check.trace import Call, Trace


class Step(NamedTuple):
    """Something that a rank did, such as "waiting in", a call, "on", a group, at a line."""

    action: str
    stack: Stack
    call: str = ""
    group: str = ""


@dataclass
class Side:
    """The ranks that took the same steps."""

    ranks: set[int] = field(default_factory=set)
    peers: set[int] = field(default_factory=set)
    """The ranks that they wait for, send to or receive from."""


@dataclass
class Finding:
    kind: str
    summary: str
    sides: dict[tuple[Step, ...], Side] = field(default_factory=dict)
    culprits: set[int] = field(default_factory=set)
    details: str = ""
    """Lines to show as they are, such as a traceback."""
    advice: str = ""
    message: str = ""
    """The backend's error."""
    groups: set[int] = field(default_factory=set)
    origin: "Finding | None" = None
    """An earlier call at which the fault may have begun."""

    def add(self, rank: int, *steps: Step, peers: Iterable[int] = ()) -> None:
        side = self.sides.setdefault(steps, Side())
        side.ranks.add(rank)
        side.peers.update(peers)


def fold(findings: Iterable[Finding]) -> list[Finding]:
    """Merges those that differ only in their ranks, as one fault does along a whole axis."""
    merged: dict[tuple[str, frozenset[tuple[Step, ...]]], Finding] = {}
    for finding in findings:
        first = merged.setdefault((finding.kind, frozenset(finding.sides)), finding)
        first.culprits |= finding.culprits
        first.groups |= finding.groups
        for steps, side in finding.sides.items():
            first.sides[steps].ranks |= side.ranks
            first.sides[steps].peers |= side.peers
    return list(merged.values())


def name_group(trace: Trace, call: Call) -> str:
    """The same for all groups along an axis."""
    site = call.site
    origin = trace.ranks[call.launch.rank].origins.get(site.group)
    if origin and site.name == "default_pg":
        return "the default group"
    if origin and origin.stack and (site.name or "").startswith("pg "):
        return f"the group from {os.path.basename(origin.stack[0][0])}:{origin.stack[0][1]}"
    if name := site.name or site.channel:
        return f"'{name.removeprefix('mesh_') if origin else name}'"
    return f"a group of {len(trace.members[site.group])}"


def step_of(trace: Trace, action: str, call: Call) -> Step:
    """A transfer's peer is left out, as it differs between ranks that behave alike."""
    site = call.site
    text = site.text.rpartition(", peer=")[0] + ")" if site.is_transfer and site.peer >= 0 else None
    return Step(action, site.stack, text or site.text, name_group(trace, call))


def peers_of(call: Call) -> list[int]:
    return [call.site.peer] if call.site.is_transfer and call.site.peer >= 0 else []
