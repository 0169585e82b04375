"""The same call in several ranks' records: whether they agree on it, and who came last."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from orthostrat._cli.explain.records import Call, Job

Meeting = dict[int, Call]
"""By rank."""

_NOTICEABLE = 1_000_000
"""Nanoseconds. Below this, being last is a matter of scheduling."""
_FEWEST_CALLS, _NEARLY_ALWAYS = 5, 0.75


class Straggler(NamedTuple):
    rank: int
    last_in: int
    of: int
    seconds: float
    """By which it came after the last of the others, in all."""


def list_meetings(job: Job) -> list[Meeting]:
    meetings: dict[tuple[str, int, int], Meeting] = {}
    for rank, record in job.records.items():
        for call in record.calls:
            if not call.link:
                continue
            # A pair has a series of calls in each direction.
            from_first = call.link.is_pair and (rank in call.link.members[:1]) != call.is_receive
            meetings.setdefault((call.link.id, from_first, call.number), {})[rank] = call
    return [meeting for meeting in meetings.values() if len(meeting) > 1]


def _essence(call: Call) -> str:
    """A send and its receive differ in their names and peers."""
    is_pair = call.link and call.link.is_pair
    return call.text.partition("(")[2].partition(",")[0] if is_pair else call.text


def find_disagreements(meetings: list[Meeting]) -> Iterator[Meeting]:
    for meeting in meetings:
        texts = set(map(_essence, meeting.values()))
        # Sizes may rightly differ in these, and only the members could tell.
        if len(texts) > 1 and not any("uneven" in text for text in texts):
            yield meeting


def list_parties(meeting: Meeting) -> list[list[int]]:
    """The largest first."""
    parties: dict[str, list[int]] = {}
    for rank, call in sorted(meeting.items()):
        parties.setdefault(_essence(call), []).append(rank)
    return sorted(parties.values(), key=len, reverse=True)


def _lateness(job: Job, meeting: Meeting) -> dict[int, int]:
    """Hosts' clocks differ, but a call ends at about one time, so there the shortest came last."""
    if len({job.records[rank].host for rank in meeting}) == 1:
        return {rank: call.began for rank, call in meeting.items()}
    return {rank: call.began - (call.ended or 0) for rank, call in meeting.items()}


def find_straggler(job: Job, meetings: list[Meeting]) -> Straggler | None:
    """A rank that is only held up by another is last on some groups, but waits on theirs."""
    last_in: Counter[int] = Counter()
    of: Counter[int] = Counter()
    delay: Counter[int] = Counter()
    for meeting in meetings:
        if any(not call.ended or call.has_failed for call in meeting.values()):
            continue
        times = sorted((time, rank) for rank, time in _lateness(job, meeting).items())
        (before, _), (time, last) = times[-2:]
        if time - before >= _NOTICEABLE:
            of.update(meeting.keys())
            last_in[last] += 1
            delay[last] += time - before
    suspects = [
        Straggler(rank, count, of[rank], delay[rank] / 1e9)
        for rank, count in last_in.items()
        if count >= max(_FEWEST_CALLS, _NEARLY_ALWAYS * of[rank])
    ]
    return max(suspects, key=lambda each: each.seconds, default=None)
