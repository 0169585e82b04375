"""Works out what went wrong in a job, as the lines that `explain` prints."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from orthostrat._cli.explain import matching, parting
from orthostrat._cli.explain.matching import MatchedCall
from orthostrat._cli.explain.records import Call, Job, Record, format_time
from orthostrat._text import counted, format_ranks

_MOST_SHOWN, _MOST_MEMBERS = 3, 1 << 17
_ENDINGS = {"death": "died", "shutdown": "shut down", "SIGTERM": "was terminated"}


def _describe_job(job: Job) -> Iterator[str]:
    records = job.records
    yield f"Job {job.name}: {counted(job.size, 'rank')}, {len(records):,} with a record."
    if missing := job.size - len(records):
        first = islice((rank for rank in range(job.size) if rank not in records), 8)
        yield f"No record of {format_ranks(first, missing)}."
    if cut := [rank for rank, record in records.items() if not record.is_whole]:
        yield f"Truncated or damaged, and used as far as it goes: {format_ranks(cut)}."
    by_strategy: dict[str, list[int]] = {}
    for rank, record in sorted(records.items()):
        if record.strategy:
            by_strategy.setdefault(record.strategy, []).append(rank)
    if len(by_strategy) > 1:
        parts = [f"{format_ranks(ranks)} [{text}]" for text, ranks in by_strategy.items()]
        yield f"Their last strategies differ: {'; '.join(parts[:_MOST_SHOWN])}."


def _pending(record: Record) -> list[Call]:
    """Oldest first."""
    return [call for call in reversed(record.calls) if call.ended is None]


def _awaited(record: Record) -> list[Call]:
    return [call for call in _pending(record) if not call.is_in_background]


def _describe_rank(job: Job, rank: int) -> str:
    if not (record := job.records.get(rank)):
        return f"rank {rank} left no record: it never joined, or was stopped, killed or cut off."
    ending = _ENDINGS.get(record.occasion, "was")
    if not record.calls:
        doing = "outside any call, with none made" if record.is_whole else "cut off"
        return f"{record} {ending} {doing}."
    last = next(iter(_awaited(record)), record.calls[0])
    seconds = (record.written - (last.ended or last.began)) / 1e9
    if last.ended is None and not last.is_in_background:
        return f"{record} {ending} {seconds:.1f} s into {last.where}."
    after = "the failure of " * last.has_failed + "posting " * last.is_in_background
    return f"{record} {ending} outside any call, {seconds:.1f} s after {after}{last.where}."


def _describe_culprit(job: Job, rank: int, told: str = "") -> Iterator[str]:
    yield f"  {_describe_rank(job, rank)}"
    record = job.records.get(rank)
    if record and record.stack and record.stack.text not in told and not _awaited(record):
        yield f"    It was at {record.stack.text}."


def _describe_sites(job: Job) -> Iterator[str]:
    """Folds the ranks by the call that each waits in, or failed in, or else made last."""
    by_site: dict[str, list[int]] = {}
    for rank, record in sorted(job.records.items()):
        call = next(iter(_awaited(record) + record.calls), None)
        if call and call.site:
            state = "at" if _awaited(record) or call.has_failed else "past"
            by_site.setdefault(f"{state} {call.site.text}", []).append(rank)
    fewest_first = sorted(by_site.items(), key=lambda each: len(each[1]))
    parts = [f"{format_ranks(ranks)} {site}" for site, ranks in fewest_first]
    if len(parts) > 2 * _MOST_SHOWN:
        parts[2 * _MOST_SHOWN - 1 : -1] = ["others elsewhere"]
    if parts:
        yield f"Last calls: {'; '.join(parts)}."


def _describe_parting(job: Job, *, is_recovered: bool) -> Iterator[str]:
    """A group from whose failure the job recovered matters only if that failure is the one told."""
    for each in parting.find_partings(job):
        if is_recovered or not each.is_recovered:
            yield str(each)
            return


def _describe_mismatch(matched: MatchedCall) -> str:
    agreeing = matching.group_by_signature(matched)
    call = matched[agreeing[0][0]]
    parts = (
        f"{format_ranks(ranks)} called {matched[ranks[0]].text}{matched[ranks[0]].at}"
        for ranks in agreeing
    )
    return (
        f"members disagree on call {call.number} on {call.link.group if call.link else ''}: "
        f"{'; '.join(islice(parts, _MOST_SHOWN))}."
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


def _follow_wait_chain(job: Job, start: Record) -> tuple[str, int | None]:
    """Describes one wait chain, and returns the rank at its end, if it ends at a rank.

    Of several absent members it follows the likeliest root cause: one with a record and no wait.
    """
    posted: dict[str, dict[int, tuple[int, int]]] = {}
    for record in job.records.values():
        for link in record.links.values():
            posted.setdefault(link.id, {})[record.rank] = link.posted
    steps: list[str] = []
    seen: set[int] = set()
    rank, has_root = start.rank, True
    calls = _awaited(start) or _pending(start)
    while rank not in seen and calls:
        seen.add(rank)
        waits = ((call, _find_absent(rank, call, posted)) for call in calls)
        call, absent = next((wait for wait in waits if wait[1]), (calls[0], []))
        if not absent:
            steps.append(f"waits in {call.where}")
            has_root = False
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
        calls = _awaited(job.records[rank]) if rank in job.records else []
    if len(steps) > 2 * _MOST_SHOWN:
        steps[_MOST_SHOWN:-1] = ["waits for others, the last of"]
    chain = f"{start} {', which '.join(steps)}"
    if not has_root:
        return f"{chain}, though no member is known to be missing.", None
    return (f"{chain}: a deadlock.", None) if rank in seen else (f"{chain}.", rank)


def _describe_hang(job: Job, waiters: list[Record], dead: list[int]) -> Iterator[str]:
    start = min(waiters, key=lambda record: (not _awaited(record), _pending(record)[0].began))
    chain, root = _follow_wait_chain(job, start)
    yield f"No error was raised, but {len(waiters):,} of the ranks had a call unfinished."
    yield f"  {chain}"
    # The chain may end at a call that was only slow when the launcher ended the job.
    for rank in dict.fromkeys([root, *dead[:_MOST_SHOWN]]):
        if rank is not None:
            yield from _describe_culprit(job, rank)


def _before_failure(record: Record) -> Record:
    """The record, with the call that failed still unfinished."""
    if not (failure := record.failure) or failure.is_recovered:
        return record
    calls = [
        call._replace(ended=None)
        if call.has_failed and (call.text, call.number) == failure.call
        else call
        for call in record.calls
    ]
    return replace(record, calls=calls)


def _describe_interruption(job: Job, rank: int) -> Iterator[str]:
    """People press Ctrl-C because a job hangs, so the first rank to notice is not at fault."""
    before = {each: _before_failure(record) for each, record in job.records.items()}
    if _pending(before[rank]):
        chain, root = _follow_wait_chain(job._replace(records=before), before[rank])
        yield f"At that moment, {chain}"
        if root is not None:
            yield from _describe_culprit(job, root)


def _describe_problems(job: Job, matches: list[MatchedCall]) -> Iterator[str]:
    records = job.records.values()
    failures = [(record.failure, record) for record in records if record.failure]
    # A failure that the job recovered from matters only if nothing else went wrong.
    failures.sort(key=lambda each: (each[0].is_recovered, each[0].time))
    standing = [failure for failure, _ in failures if not failure.is_recovered]
    unnoticed = min(
        (each for each in matching.find_mismatches(matches) if not _is_noticed(job, each)),
        key=lambda matched: max(call.began for call in matched.values()),
        default=None,
    )
    if unnoticed:
        yield f"Unnoticed by the job, {_describe_mismatch(unnoticed)}"
    waiters = [record for record in records if _pending(record)]
    dead = sorted(record.rank for record in records if record.occasion == "death")
    if waiters and not standing:
        yield from _describe_hang(job, waiters, dead)
    elif failures:
        failure, record = failures[0]
        outcome = ", which then went on" if failure.is_recovered else ""
        yield f"First error, at {format_time(failure.time)} on {record}{outcome}:"
        yield f"  {failure.message}"
        is_interrupt = f": rank {record.rank} was interrupted" in failure.message
        if is_interrupt and (waits := list(_describe_interruption(job, record.rank))):
            yield from waits
        elif failure.culprits:
            yield f"At fault: {format_ranks(failure.culprits)}."
            for rank in failure.culprits[:_MOST_SHOWN]:
                yield from _describe_culprit(job, rank, failure.message)
        if later := [record.rank for _, record in failures[1:]]:
            yield f"Errors on {format_ranks(later)} too."
    elif dead:
        yield from (_describe_rank(job, rank) for rank in dead[:_MOST_SHOWN])
    elif not unnoticed:
        yield "The records show no error, and no unfinished call."
        return
    is_recovered = bool(failures) and not standing and not waiters
    if not is_recovered:
        yield from _describe_sites(job)
    yield from _describe_parting(job, is_recovered=is_recovered)


def _is_noticed(job: Job, matched: MatchedCall) -> bool:
    """Whether a rank may have been told of this mismatch.

    A record keeps only one failure. If that is another call's, this call's cause is unknown.
    """
    for rank, call in matched.items():
        failure = job.records[rank].failure
        is_known_other_cause = (
            failure and failure.call == (call.text, call.number) and not failure.is_mismatch
        )
        if call.has_failed and not is_known_other_cause:
            return True
    return False


def explain(job: Job) -> Iterator[str]:
    yield from _describe_job(job)
    matches = matching.match_calls(job)
    yield from _describe_problems(job, matches)
    if slow := matching.find_straggler(job, matches):
        yield (
            f"Straggler: {job.records[slow.rank]} came last to {slow.last_in:,} of the {slow.of:,} "
            f"calls in which it or a fellow member was late, by {slow.seconds:.2f} s in all."
        )
