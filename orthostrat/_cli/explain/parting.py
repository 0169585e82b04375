"""Finds the calls at which the members' source lines parted. The core aligns their calls."""

from typing import NamedTuple

from orthostrat import _core
from orthostrat._cli.explain.matching import MatchedCall
from orthostrat._cli.explain.records import Call, Job, Record
from orthostrat._text import format_ranks

_MOST_SHOWN = 4


class Parting(NamedTuple):
    group: str
    number: int
    calls: MatchedCall
    may_be_earlier: bool
    is_recovered: bool
    """The group failed, and a member then went on with other calls."""

    def __str__(self) -> str:
        by_site: dict[str, list[int]] = {}
        for rank, call in sorted(self.calls.items()):
            if call.site:
                by_site.setdefault(call.site.text, []).append(rank)
        fewest_first = sorted(by_site.items(), key=lambda each: len(each[1]))
        sites = ", and ".join(
            f"{format_ranks(ranks)} {'were' if ranks[1:] else 'was'} at {site}"
            for site, ranks in fewest_first[:_MOST_SHOWN]
        )
        number = f"{self.number}{' or before' * self.may_be_earlier}"
        return (
            f"The members' lines parted at call {number} on {self.group} and never rejoined: "
            f"{sites}."
        )


def _list_collectives(record: Record) -> dict[str, list[Call]]:
    """For each link, the latest calls whose numbers leave no gap, newest first."""
    by_link: dict[str, list[Call]] = {}
    for call in record.calls:
        if call.link and not call.link.is_pair:
            calls = by_link.setdefault(call.link.id, [])
            if not calls or calls[-1].number == call.number + 1:
                calls.append(call)
    return by_link


def _keys(calls: list[Call]) -> list[tuple[int, int]]:
    return [(hash(call.site.text) if call.site else 0, hash(call.signature)) for call in calls]


def _has_gone_on(record: Record, last: Call) -> bool:
    return last.has_failed and any(
        call.ended and not call.has_failed and call.began > (last.ended or 0)
        for call in record.calls
    )


def find_partings(job: Job) -> list[Parting]:
    """At most one for each group, the earliest first."""
    links: dict[str, dict[int, list[Call]]] = {}
    for rank, record in job.records.items():
        for link, calls in _list_collectives(record).items():
            links.setdefault(link, {})[rank] = calls
    partings = []
    for members in links.values():
        series = [(calls[-1].number, _keys(calls[::-1])) for calls in members.values()]
        if not (found := _core._find_parting(series)):
            continue
        number, may_be_earlier = found
        matched = {
            rank: calls[calls[0].number - number]
            for rank, calls in members.items()
            if calls[-1].number <= number <= calls[0].number
        }
        group = next(call.link.group for call in matched.values() if call.link)
        recovered = any(_has_gone_on(job.records[rank], its[0]) for rank, its in members.items())
        partings.append(Parting(group, number, matched, may_be_earlier, recovered))
    return sorted(partings, key=lambda each: max(call.began for call in each.calls.values()))
