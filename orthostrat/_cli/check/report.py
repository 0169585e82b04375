"""A check's result, as text and as JSON. The caller escapes each line of the text."""

import linecache
import os
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from orthostrat import _documents
from orthostrat._cli.check import traffic
from orthostrat._cli.check.findings import Finding, Side, Step
from orthostrat._cli.check.rank_sets import RankNames
from orthostrat._cli.check.stacks import Line
from orthostrat._cli.check.trace import Trace
from orthostrat._text import column_widths, counted, format_bytes, format_row, shorten

PASSED, FAULTY, CANNOT_TELL = 0, 1, 2

_VERSION = 1
_COLUMNS, _SOURCE_COLUMNS = 100, 120
# The text leaves the rest to the JSON.
_MOST_FINDINGS, _MOST_SIDES, _MOST_GROUPS, _MOST_OPERATIONS = 4, 5, 12, 3


def _path(line: Line) -> str:
    """The core escapes a path that has an unprintable character, such as a no-break space."""
    if "\\" in line[0] and not os.path.exists(line[0]):
        with suppress(UnicodeError):
            path = line[0].encode("latin-1", "backslashreplace").decode("unicode_escape")
            if os.path.exists(path):
                return path
    return line[0]


def _source(line: Line) -> str:
    return linecache.getline(_path(line), line[1]).strip().expandtabs(1)


def _place(line: Line) -> str:
    relative = os.path.relpath(_path(line))
    return f"{os.path.basename(relative) if relative.startswith('../') else relative}:{line[1]}"


def _more(count: int, noun: str) -> Iterator[str]:
    if count > 0:
        yield f"... and {counted(count, f'more {noun}')}; --json has them all."


def _indented(lines: Iterator[str] | list[str]) -> Iterator[str]:
    return (f"  {line}".rstrip() for line in lines)


def _ordered_sides(finding: Finding) -> list[tuple[tuple[Step, ...], Side]]:
    """The culprits first, and otherwise the few before the many."""
    return sorted(
        finding.sides.items(),
        key=lambda each: (
            each[1].ranks.isdisjoint(finding.culprits),
            len(each[1].ranks),
            min(each[1].ranks),
        ),
    )


@dataclass
class Report:
    trace: Trace
    seconds: float = 0.0
    most_calls: int | None = None
    faults: list[Finding] = field(default_factory=list)
    problems: list[Finding] = field(default_factory=list)
    """Why the check cannot tell whether all is well."""
    notes: list[Finding] = field(default_factory=list)

    @property
    def status(self) -> int:
        return FAULTY if self.faults else CANNOT_TELL if self.problems else PASSED

    @cached_property
    def _names(self) -> RankNames:
        return RankNames([own.coordinates for own in self.trace.ranks])

    @cached_property
    def _traffic(self) -> list[traffic.Traffic]:
        return traffic.measure(self.trace)

    @cached_property
    def _call_counts(self) -> list[int]:
        ranks = range(len(self.trace.ranks))
        return [sum(each.calls[rank] for each in self._traffic) for rank in ranks]

    def _describe_step(self, step: Step, side: Side) -> str:
        text = " ".join(filter(None, [step.action, step.call, step.group and f"on {step.group}"]))
        if not side.peers:
            return text
        word = {"send": "to", "recv": "from"}.get(step.call[:4], "without")
        if side.peers == side.ranks and len(side.ranks) > 1:
            return f"{text}, {word} one another"
        return f"{text}, {word} {self._names.name(side.peers, with_coordinates=False)}"

    def _describe_sides(self, finding: Finding) -> Iterator[str]:
        sides = _ordered_sides(finding)[:_MOST_SIDES]
        for index, (steps, side) in enumerate(sides):
            for step in steps:
                if step is steps[0]:
                    text = self._describe_step(step, side)
                    yield f"{self._names.name(side.ranks)}: {text}".rstrip()
                else:
                    yield f"  {self._describe_step(step, Side())}"
                # Sides that differ only in their calls share their lines.
                following = sides[index + 1][0] if sides[index + 1 :] else ()
                if len(steps) == len(following) == 1 and following[0].stack == step.stack:
                    continue
                for depth, line in enumerate(step.stack):
                    source = shorten(_source(line), _SOURCE_COLUMNS)
                    yield f"    {'from ' * (depth > 0)}{_place(line)}  {source}"
        yield from _more(len(finding.sides) - _MOST_SIDES, "case")

    def _describe(self, finding: Finding) -> Iterator[str]:
        """All but its summary."""
        yield from self._describe_sides(finding)
        yield from finding.details.splitlines()
        is_telling = finding.kind in ("mismatch", "deadlock")
        if is_telling and set() < finding.culprits < {
            r for s in finding.sides.values() for r in s.ranks
        }:
            yield f"Most likely at fault: {self._names.name(finding.culprits)}."
        yield from textwrap.wrap(finding.advice, _COLUMNS - 2, break_long_words=False)
        if finding.origin:
            yield f"It may have begun earlier. {finding.origin.summary}"
            yield from _indented(self._describe_sides(finding.origin))

    def _describe_traffic(self) -> Iterator[str]:
        rows = [["Group", "Operations", "Groups", "Members", "Calls/rank", "Bytes/rank"]]
        for each in self._traffic[:_MOST_GROUPS]:
            operations = [name for name, _ in each.operations.most_common()]
            operations[_MOST_OPERATIONS:] = ["..."] * bool(operations[_MOST_OPERATIONS:])
            counts = len(each.groups), each.size, max(each.calls.values())
            moved = format_bytes(max(each.bytes.values()))
            rows.append([each.name, ", ".join(operations), *(f"{n:,}" for n in counts), moved])
        widths = column_widths(rows)
        yield from (format_row(row, widths, left=2) for row in rows)
        yield from _more(len(self._traffic) - _MOST_GROUPS, "group")

    def _describe_extent(self) -> str:
        ranks = self.trace.ranks
        fewest, most = min(self._call_counts), max(self._call_counts)
        calls = f"{fewest:,} to " * (fewest < most) + counted(most, "call")
        extent = f"{counted(len(ranks), 'rank')} made {calls}{' each' * (len(ranks) > 1)}"
        extent += f" in {self.seconds:.1f} s"
        if self.status != PASSED:
            return f"{extent}."
        if not (stopped := [own for own in ranks if own.is_stopping]):
            return f"{extent}, and the script ran to its end."
        where = f", at {_place(stopped[0].stack[0])}" if stopped[0].stack else ""
        return f"{extent}, until --calls {self.most_calls} stopped the script{where}."

    def lines(self) -> Iterator[str]:
        sections = (("Fault", self.faults), ("Cannot tell", self.problems), ("Note", self.notes))
        for heading, findings in sections:
            for finding in findings[:_MOST_FINDINGS]:
                yield f"{heading}: {finding.summary}"
                yield from _indented(self._describe(finding))
                yield ""
            yield from _more(len(findings) - _MOST_FINDINGS, heading.lower())
        if self.status == PASSED and self._traffic:
            yield from self._describe_traffic()
            yield ""
        verdicts = {PASSED: "No faults", FAULTY: counted(len(self.faults), "fault")}
        verdict = verdicts.get(self.status, "Not checked to the end")
        verdict += f", {counted(len(self.notes), 'note')}" * bool(self.notes)
        yield f"{verdict}. {self._describe_extent()}" if self.trace.ranks else "Nothing was run."

    def _step_as_json(self, step: Step) -> dict[str, Any]:
        lines = [{"file": _path(at), "line": at[1], "source": _source(at)} for at in step.stack]
        innermost = lines[0] if lines else dict.fromkeys(("file", "line", "source"))
        fields = {"action": step.action, "call": step.call, "group": step.group}
        return {**fields, **innermost, "callers": lines[1:]}

    def _finding_as_json(self, finding: Finding) -> dict[str, Any]:
        sides = [
            {
                "ranks": sorted(side.ranks),
                "coordinates": self._names.coordinates(side.ranks),
                "peers": sorted(side.peers),
                **self._step_as_json(steps[0]),
                "then": self._step_as_json(steps[1]) if steps[1:] else None,
            }
            for steps, side in _ordered_sides(finding)
        ]
        texts = ("kind", "summary", "details", "advice", "message")
        return {
            **{name: getattr(finding, name) for name in texts},
            "culprits": sorted(finding.culprits),
            "sides": sides,
            "origin": finding.origin and self._finding_as_json(finding.origin),
        }

    def as_json(self) -> bytes:
        groups = [
            {
                "name": each.name,
                "groups": len(each.groups),
                "members": each.size,
                "calls": max(each.calls.values()),
                "bytes": max(each.bytes.values()),
                "operations": [name for name, _ in each.operations.most_common()],
            }
            for each in self._traffic
        ]
        sections = {"faults": self.faults, "problems": self.problems, "notes": self.notes}
        document = {
            "format": "orthostrat-check",
            "version": _VERSION,
            "status": self.status,
            "ranks": len(self.trace.ranks),
            "seconds": round(self.seconds, 3),
            "finished": [rank for rank, own in enumerate(self.trace.ranks) if own.has_finished],
            "calls": self._call_counts,
            **{name: list(map(self._finding_as_json, found)) for name, found in sections.items()},
            "groups": groups,
        }
        return _documents.format_document(document, *sections, "groups")
