"""The few lines that `explain` prints."""

from collections.abc import Iterator
from itertools import islice

from orthostrat._cli.explain import meetings as matching
from orthostrat._cli.explain.meetings import Meeting
from orthostrat._cli.explain.records import Call, Job, Record, format_ranks, format_time

_MOST_TOLD, _MOST_MEMBERS = 3, 1 << 17
_FATES = {"death": "died", "shutdown": "shut down", "SIGTERM": "was terminated"}


def _survey(job: Job) -> Iterator[str]:
    records = job.records
    ranks = f"{job.size:,} rank{'s' * (job.size != 1)}"
    yield f"Job {job.name}: {ranks}, {len(records):,} with a record."
    if missing := job.size - len(records):
        first = islice((rank for rank in range(job.size) if rank not in records), 8)
        yield f"No record of {format_ranks(first, missing)}."
    if cut := [rank for rank, record in records.items() if not record.is_whole]:
        yield f"Truncated or damaged, and used as far as it goes: {format_ranks(cut)}."
    declared: dict[str, list[int]] = {}
    for rank, record in sorted(records.items()):
        if record.strategy:
            declared.setdefault(record.strategy, []).append(rank)
    if len(declared) > 1:
        told = [f"{format_ranks(party)} [{text}]" for text, party in declared.items()]
        yield f"Their last strategies differ: {'; '.join(told[:_MOST_TOLD])}."


def _pending(record: Record) -> list[Call]:
    """Oldest first."""
    return [call for call in reversed(record.calls) if call.ended is None]


def _awaited(record: Record) -> list[Call]:
    return [call for call in _pending(record) if not call.is_in_background]


def _tell_rank(job: Job, rank: int) -> str:
    if not (record := job.records.get(rank)):
        return f"rank {rank} left no record: it never joined, or was stopped, killed or cut off."
    fate = _FATES.get(record.occasion, "was")
    if not record.calls:
        doing = "outside any call, with none made" if record.is_whole else "cut off"
        return f"{record} {fate} {doing}."
    last = next(iter(_awaited(record)), record.calls[0])
    seconds = (record.written - (last.ended or last.began)) / 1e9
    if last.ended is None and not last.is_in_background:
        return f"{record} {fate} {seconds:.1f} s into {last.where}."
    after = "the failure of " * last.has_failed + "posting " * last.is_in_background
    return f"{record} {fate} outside any call, {seconds:.1f} s after {after}{last.where}."


def _tell_disagreement(meeting: Meeting) -> str:
    parties = matching.list_parties(meeting)
    call = meeting[parties[0][0]]
    told = (f"{format_ranks(ranks)} called {meeting[ranks[0]].text}" for ranks in parties)
    return (
        f"members disagree on call {call.number} on {call.link.group if call.link else ''}: "
        f"{'; '.join(islice(told, _MOST_TOLD))}."
    )


def _find_absent(rank: int, call: Call, posted: dict[str, dict[int, tuple[int, int]]]) -> list[int]:
    if not call.link:
        return []
    lane = call.link.is_pair and not call.is_receive
    # A large and irregular group lists only its first members, but the others' records have it too.
    members = dict.fromkeys(call.link.members[:_MOST_MEMBERS], (0, 0)) | posted.get(
        call.link.id, {}
    )
    return [
        member for member, made in members.items() if member != rank and made[lane] < call.number
    ]


def _tell_hang(job: Job, start: Record) -> Iterator[str]:
    """Follows one trail. A member that has a record and is not waiting is the likeliest end."""
    posted: dict[str, dict[int, tuple[int, int]]] = {}
    for record in job.records.values():
        for link in record.links.values():
            posted.setdefault(link.id, {})[record.rank] = link.posted
    steps: list[str] = []
    seen: set[int] = set()
    rank, ending = start.rank, ""
    calls = _awaited(start) or _pending(start)
    while rank not in seen and calls:
        seen.add(rank)
        waits = ((call, _find_absent(rank, call, posted)) for call in calls)
        call, absent = next((wait for wait in waits if wait[1]), (calls[0], []))
        if not absent:
            steps.append(f"waits in {call.where}")
            ending = ", though no member is known to be missing"
            break
        rank = min(
            absent,
            key=lambda r: (
                r not in job.records,
                r in job.records and bool(_awaited(job.records[r])),
            ),
        )
        others = f" (and {len(absent) - 1:,} more)" if absent[1:] else ""
        steps.append(f"waits in {call.where} for rank {rank}{others}")
        ending = ": a deadlock" if rank in seen else ""
        calls = _awaited(job.records[rank]) if rank in job.records else []
    if len(steps) > 2 * _MOST_TOLD:
        steps[_MOST_TOLD:-1] = ["waits for others, the last of"]
    waiting = sum(bool(_pending(record)) for record in job.records.values())
    yield f"No error was raised, but {waiting:,} of the ranks had a call unfinished."
    yield f"  {start} {', which '.join(steps)}{ending}."
    if not ending:
        yield f"  {_tell_rank(job, rank)}"


def _tell_trouble(job: Job, meetings: list[Meeting]) -> Iterator[str]:
    records = job.records.values()
    failures = [(record.failure, record) for record in records if record.failure]
    # What the job got over matters only if nothing else went wrong.
    failures.sort(key=lambda each: (each[0].is_recovered, each[0].time))
    standing = [failure for failure, _ in failures if not failure.is_recovered]
    odd = min(
        (each for each in matching.find_disagreements(meetings) if not _is_noticed(job, each)),
        key=lambda meeting: max(call.began for call in meeting.values()),
        default=None,
    )
    if odd:
        yield f"Unnoticed by the job, {_tell_disagreement(odd)}"
    waiters = [record for record in records if _pending(record)]
    dead = sorted(record.rank for record in records if record.occasion == "death")
    if waiters and not standing:
        start = min(waiters, key=lambda record: (not _awaited(record), _pending(record)[0].began))
        yield from (trail := list(_tell_hang(job, start)))
        # The trail may end at a call that was only slow when the launcher ended the job.
        deaths = (f"  {_tell_rank(job, rank)}" for rank in dead[:_MOST_TOLD])
        yield from (line for line in deaths if line not in trail)
    elif failures:
        failure, record = failures[0]
        outcome = ", which then went on" if failure.is_recovered else ""
        yield f"First error, at {format_time(failure.time)} on {record}{outcome}:"
        yield f"  {failure.message}"
        if failure.culprits:
            yield f"At fault: {format_ranks(failure.culprits)}."
        yield from (f"  {_tell_rank(job, rank)}" for rank in failure.culprits[:_MOST_TOLD])
        if later := [record.rank for _, record in failures[1:]]:
            yield f"Errors on {format_ranks(later)} too."
    elif dead:
        yield from (_tell_rank(job, rank) for rank in dead[:_MOST_TOLD])
    elif not odd:
        yield "The records show no error, and no unfinished call."


def _is_noticed(job: Job, meeting: Meeting) -> bool:
    """A record keeps one error. If that is another call's, this call's may have told it."""
    for rank, call in meeting.items():
        message = failure.message if (failure := job.records[rank].failure) else ""
        is_its_own = message.startswith(f"{call.text}, call {call.number} ")
        if call.has_failed and ("disagree" in message or not is_its_own):
            return True
    return False


def explain(job: Job) -> Iterator[str]:
    yield from _survey(job)
    meetings = matching.list_meetings(job)
    yield from _tell_trouble(job, meetings)
    if slow := matching.find_straggler(job, meetings):
        yield (
            f"Straggler: {job.records[slow.rank]} came last to {slow.last_in:,} of the {slow.of:,} "
            f"calls in which it or a fellow member was late, by {slow.seconds:.2f} s in all."
        )
