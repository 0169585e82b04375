"""Matches each call across the ranks' records, to find mismatches and stragglers."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from orthostrat._cli.explain.records import Call, Job

MatchedCall = dict[int, Call]
"""One call as each member recorded it, keyed by rank."""

_NOTICEABLE = 1_000_000
"""Nanoseconds. Below this, being last is a matter of scheduling."""
_FEWEST_CALLS, _NEARLY_ALWAYS = 5, 0.75


class Straggler(NamedTuple):
    rank: int
    last_in: int
    of: int
    seconds: float
    """The total time by which it arrived after the last of the others."""


def match_calls(job: Job) -> list[MatchedCall]:
    matches: dict[tuple[str, int, int], MatchedCall] = {}
    for rank, record in job.records.items():
        for call in record.calls:
            if not call.link:
                continue
            # A pair has a series of calls in each direction.
            from_first = call.link.is_pair and (rank in call.link.members[:1]) != call.is_receive
            matches.setdefault((call.link.id, from_first, call.number), {})[rank] = call
    return [matched for matched in matches.values() if len(matched) > 1]


def find_mismatches(matches: list[MatchedCall]) -> Iterator[MatchedCall]:
    for matched in matches:
        calls = matched.values()
        # Uneven parts may rightly differ in size, and a record does not hold their sizes.
        is_comparable = not any(call.has_uneven_parts for call in calls)
        if is_comparable and len({call.signature for call in calls}) > 1:
            yield matched


def group_by_signature(matched: MatchedCall) -> list[list[int]]:
    """The ranks that agree with each other, the largest set first."""
    agreeing: dict[str, list[int]] = {}
    for rank, call in sorted(matched.items()):
        agreeing.setdefault(call.signature, []).append(rank)
    return sorted(agreeing.values(), key=len, reverse=True)


def _lateness(job: Job, matched: MatchedCall) -> dict[int, int]:
    """Hosts' clocks differ, but a call ends on all at about once, so the shortest began last."""
    if len({job.records[rank].host for rank in matched}) == 1:
        return {rank: call.began for rank, call in matched.items()}
    return {rank: call.began - (call.ended or 0) for rank, call in matched.items()}


def find_straggler(job: Job, matches: list[MatchedCall]) -> Straggler | None:
    """A straggler is nearly always last. A rank that it holds up is last only on other groups."""
    last_in: Counter[int] = Counter()
    of: Counter[int] = Counter()
    delay: Counter[int] = Counter()
    for matched in matches:
        if any(not call.ended or call.has_failed for call in matched.values()):
            continue
        times = sorted((time, rank) for rank, time in _lateness(job, matched).items())
        (before, _), (time, last) = times[-2:]
        if time - before >= _NOTICEABLE:
            of.update(matched.keys())
            last_in[last] += 1
            delay[last] += time - before
    suspects = [
        Straggler(rank, count, of[rank], delay[rank] / 1e9)
        for rank, count in last_in.items()
        if count >= max(_FEWEST_CALLS, _NEARLY_ALWAYS * of[rank])
    ]
    return max(suspects, key=lambda each: each.seconds, default=None)
