"""What may be a mistake, though nothing fails because of it."""

from collections.abc import Iterator
from itertools import combinations

from orthostrat._cli.check.branches import are_out_of_step
from orthostrat._cli.check.findings import Finding, Step, fold, step_of
from orthostrat._cli.check.trace import Call, Trace

_MOST_STACKS_COMPARED = 16


def _is_out_of_step(calls: dict[int, Call]) -> bool:
    """A barrier may let one rank go first, and a root may have a branch of its own."""
    site = next(iter(calls.values())).site
    if site.is_transfer or site.method == "barrier":
        return False
    stacks = dict.fromkeys(call.site.stack for rank, call in calls.items() if rank != site.peer)
    pairs = combinations(list(stacks)[:_MOST_STACKS_COMPARED], 2)
    return any(are_out_of_step(*pair) for pair in pairs)


def _is_extra_barrier(calls: dict[int, Call], following: dict[int, Call]) -> bool:
    """Whether a rank fails next at the very line from which others have passed this barrier."""
    stacks = {call.site.stack for call in calls.values() if call.site.method == "barrier"}
    return any(
        call.has_failed and rank in calls and call.site.stack in stacks - {calls[rank].site.stack}
        for rank, call in following.items()
    )


def find_stray_calls(trace: Trace) -> list[Finding]:
    """Only each group's first, since all later calls are likely to be out of step too."""
    first: dict[int, Finding] = {}
    for (group, source, target, number), calls in sorted(trace.matches.items()):
        if group in first or any(call.has_failed for call in calls.values()):
            continue
        following = trace.matches.get((group, source, target, number + 1), {})
        if _is_out_of_step(calls) or _is_extra_barrier(calls, following):
            summary = f"Members reach call {number:,} of a group from different lines."
            finding = first[group] = Finding("stray-call", summary, groups={group})
            finding.advice = (
                "If one of them is an extra or a skipped call, unrelated data is mixed."
            )
            for rank, call in calls.items():
                finding.add(rank, step_of(trace, "calling", call))
    return fold(first.values())


def find_unawaited_tasks(trace: Trace) -> Iterator[Finding]:
    """Those that torch starts for itself, as in DDP's `join()`, are its own business."""
    finding = Finding("never-waited", "A task is never waited for.")
    finding.advice = "Until it is, its tensors are neither safe to read nor safe to change."
    for rank, own in enumerate(trace.ranks):
        for launch in own.launches if own.has_finished else ():
            call = launch.calls[0] if launch.calls and not launch.is_awaited else None
            is_fault = call and (call.has_failed or (call.key and trace.absent(call)))
            if call and call.site.is_direct and not is_fault:
                finding.add(rank, step_of(trace, "starting", call))
    if finding.sides:
        yield finding


def find_failed_threads(trace: Trace) -> Iterator[Finding]:
    """Python goes on after these, and most ranks' stderr is not shown."""
    finding = Finding("thread-failed", "A thread ends with an exception, and makes no more calls.")
    for rank, error, stack in trace.thread_errors:
        finding.details = finding.details or error
        finding.add(rank, Step("failing", stack))
    if finding.sides:
        yield finding


def find_made_up(trace: Trace) -> Iterator[Finding]:
    """Where fake tensors, or a pretended GPU, make the run differ from a real one."""
    findings: dict[str, Finding] = {}
    for rank, text, stack in trace.notes:
        summary = f"{text[:1].upper()}{text[1:]}."
        findings.setdefault(text, Finding("made-up", summary)).add(rank, Step("", stack))
    return iter(findings.values())
