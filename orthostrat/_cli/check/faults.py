"""Words the failures that the backend has raised, and finds the calls that nothing has matched."""

from collections.abc import Iterator

from orthostrat._cli.check.findings import Finding, Step, peers_of, step_of
from orthostrat._cli.check.trace import Call, Ending, Failure, Trace, Wait
from orthostrat._launch.processes import describe_exit

_NEVER_RECEIVED = "unreceived-send", "A send is never received."


def _start(kind: str, summary: str, failures: list[Failure]) -> Finding:
    finding = Finding(kind, summary, message=failures[0].message)
    finding.groups = {call.site.group for failure in failures for call in failure.calls}
    if handling := next((failure for failure in failures if failure.during), None):
        finding.details = f"Rank {handling.rank} was handling this exception:\n{handling.during}"
    return finding


def _as_members_made_it(trace: Trace, failures: list[Failure]) -> list[Call]:
    """The mismatched call. A failure also ends its group's other calls, which may be right."""
    keys = dict.fromkeys(call.key for each in failures for call in each.calls if call.key)
    made = [list(trace.matches[key].values()) for key in keys]
    for is_it in (
        lambda calls: len({_operands(call) for call in calls}) > 1,
        lambda calls: not trace.absent(calls[0]) and len({c.site.signature for c in calls}) > 1,
        lambda calls: not trace.absent(calls[0]),
    ):
        if found := next(filter(is_it, made), None):
            return found
    return [failure.calls[0] for failure in failures if failure.calls]


def _operands(call: Call) -> object:
    return call.site.signature if call.site.is_transfer else call.site.text


def find_mismatches(trace: Trace) -> Iterator[Finding]:
    by_group: dict[int | None, list[Failure]] = {}
    for failure in trace.failures:
        if failure.kind == "mismatch":
            group = failure.calls[0].site.group if failure.calls else None
            by_group.setdefault(group, []).append(failure)
    # A failed group repeats its error in waits that name no call.
    for group in [group for group in by_group if group is not None] or by_group:
        failures = by_group[group]
        calls = _as_members_made_it(trace, failures)
        is_transfer = bool(calls) and calls[0].site.is_transfer
        which = "A send and its receive do" if is_transfer else "The members' calls do"
        summary = f"{which} not match." if calls else "The ranks disagree."
        finding = _start("mismatch", summary, failures)
        finding.culprits = set(failures[0].culprits)
        for call in calls:
            finding.add(call.launch.rank, step_of(trace, "calling", call), peers=peers_of(call))
        for failure in [] if calls else failures:
            finding.add(failure.rank, Step("failing", failure.stack))
        if len({steps[0].call.partition("(")[2] for steps in finding.sides}) == 1 and (
            is_transfer or len({call.site.text for call in calls}) < 2
        ):
            # The calls' text does not show shapes, counts or strategies.
            cause = finding.message.partition(f", rank {failures[0].rank}: ")[2] or finding.message
            finding.advice = f"{cause[:1].upper()}{cause[1:]}."
        yield finding


def _unfinished(trace: Trace, waits: list[Wait]) -> tuple[Wait, Call] | None:
    """The first awaited call that lacks a member. The script's own threads come first."""
    lacking = ((wait, call) for wait in waits for call in wait.calls if trace.absent(call))
    return min(lacking, key=lambda each: not each[0].stack, default=None)


def _add_wait(trace: Trace, finding: Finding, wait: Wait, call: Call) -> None:
    action = "ended without waiting for" if wait.is_after_script else "waiting in"
    steps = [step_of(trace, action, call)]
    if wait.stack and wait.stack != call.site.stack and not wait.is_after_script:
        steps = [steps[0]._replace(action="started"), Step("and waiting for it", wait.stack)]
    finding.add(call.launch.rank, *steps, peers=trace.absent(call))


def add_position(trace: Trace, ending: Ending, finding: Finding, rank: int) -> None:
    """Adds what a rank was doing when the job ended."""
    own = trace.ranks[rank]
    if waiting := _unfinished(trace, own.waits):
        _add_wait(trace, finding, *waiting)
        return
    if own.code is not None or own.has_ended_calls:
        action = describe_exit(own.code) if own.code else "ended"
    elif rank in ending.suspended:
        action = "suspended by a signal"
    else:
        action = "stopped by the check" if own.is_stopping else "in no call"
    if own.stack or not own.calls:
        finding.add(rank, Step(action + ", having made no call" * (not own.calls), own.stack))
    else:
        finding.add(rank, step_of(trace, f"{action}, after", own.calls[-1]))


def _deadlocked(awaited: dict[int, set[int]]) -> set[int]:
    """The waiting ranks, less those that only queue behind a cycle."""
    ranks = set(awaited)
    while bystanders := ranks.difference(*(awaited[rank] for rank in ranks)):
        ranks -= bystanders
    return ranks


def find_hang(trace: Trace, ending: Ending) -> Finding | None:
    """Its kind is "timeout" if the ranks may only have been slow."""
    timeouts = [failure for failure in trace.failures if failure.kind == "timeout"]
    waiting = {
        rank: found
        for rank, waits in trace.waits_at_timeout.items()
        if (found := _unfinished(trace, waits))
    }
    if not timeouts or (waiting and all(wait.is_after_script for wait, _ in waiting.values())):
        return None
    culprits = set(timeouts[0].culprits)
    if culprits and culprits <= waiting.keys():
        finding = _start("deadlock", "Deadlock: ranks wait for each other.", timeouts)
        # A timeout names only the rank that the first to time out was waiting for.
        awaited = {rank: set(trace.absent(call)) for rank, (_, call) in waiting.items()}
        culprits = _deadlocked(awaited) or culprits
    elif waiting and (ending.idle_seconds or not ending.was_busy):
        finding = _start("hang", "Hang: ranks wait for a rank that does nothing.", timeouts)
        if ending.idle_seconds and not ending.suspended:
            finding.advice = (
                f"No rank computed for {ending.idle_seconds:.0f} s. If the script is meant to "
                "pause for so long, raise --patience."
            )
    else:
        finding = _start("timeout", "The script's own timeout passed on a slow rank.", timeouts)
        finding.advice = "The ranks share this machine's cores, so give it a longer timeout."
    if finding.kind != "deadlock":
        culprits = {rank for failure in timeouts for rank in failure.culprits} - waiting.keys()
        for rank in sorted(culprits):
            add_position(trace, ending, finding, rank)
    for wait, call in waiting.values():
        _add_wait(trace, finding, wait, call)
    for failure in timeouts:
        if failure.rank not in waiting and failure.rank not in culprits and failure.calls:
            finding.add(failure.rank, step_of(trace, "timed out in", failure.calls[0]))
    finding.culprits = culprits
    return finding


def find_early_ends(trace: Trace, ending: Ending, failed: set[int]) -> Finding | None:
    """Its kind is "recovered" if the others went on. The `failed` ranks are reported elsewhere."""
    losses, enders = [], set()
    for failure in trace.failures:
        culprits = set(failure.culprits) - failure.bystanders - failed
        # `find_leftovers` has those, but for sends to a rank that receives from any source.
        is_leftover = failure.is_after_script and not any(
            call.site.method == "send" and not call.key for call in failure.calls
        )
        if failure.kind == "lost" and culprits and not is_leftover:
            losses.append(failure)
            enders |= culprits
    if not losses:
        return None
    waits = [
        (Wait(failure.calls, failure.stack, failure.is_after_script), call)
        for failure in losses
        for call in failure.calls
        if enders.intersection(trace.absent(call))
    ]
    waits = list({call.launch.rank: (wait, call) for wait, call in reversed(waits)}.values())
    victims = [trace.ranks[failure.rank] for failure in losses if failure.rank not in enders]
    if victims and all(own.has_regrouped and not own.failure for own in victims):
        kind, summary = "recovered", "A rank ends early, and the others regroup without it."
    elif waits and all(call.site.method == "send" for _, call in waits):
        kind, summary = _NEVER_RECEIVED
    else:
        kind, summary = "ended-early", "A rank ends while others wait for it."
    finding = _start(kind, summary, losses)
    for rank in sorted(enders):
        own = trace.ranks[rank]
        if own.code is None and not own.has_ended_calls and own.calls:
            shared = [call for call in own.calls if call.site.group in finding.groups] or own.calls
            finding.add(rank, step_of(trace, "closed the group or shut down, after", shared[-1]))
        else:
            add_position(trace, ending, finding, rank)
    for wait, call in waits:
        _add_wait(trace, finding, wait, call)
    finding.culprits = enders
    return finding


def find_leftovers(trace: Trace) -> Iterator[Finding]:
    """Calls that were never waited for, and that members which ran to their end never made."""
    findings: dict[str, Finding] = {}
    for calls in trace.matches.values():
        call = next(iter(calls.values()))
        if call.site.method == "recv" or any(each.launch.is_awaited for each in calls.values()):
            continue
        absent = trace.absent(call)
        if not absent or not all(trace.ranks[rank].has_finished for rank in (*absent, *calls)):
            continue
        kind, summary = "unmatched-call", "A collective is never called by some of its members."
        if call.site.method == "send":
            kind, summary = _NEVER_RECEIVED
        finding = findings.setdefault(kind, Finding(kind, summary))
        finding.groups.add(call.site.group)
        finding.culprits.update(absent)
        for each in calls.values():
            _add_wait(trace, finding, Wait([each], (), is_after_script=True), each)
    return iter(findings.values())
