"""Sorts all that a trace shows into faults, notes, and problems that leave the check undecided."""

from collections.abc import Iterator

from orthostrat._cli.check import faults, gpu_rules, notes
from orthostrat._cli.check.findings import Finding, Step, fold
from orthostrat._cli.check.report import Report
from orthostrat._cli.check.trace import ENDED_FROM_OUTSIDE, Ending, Trace
from orthostrat._launch.processes import describe_exit, signal_name
from orthostrat._text import format_bytes

_MOST_STDERR_LINES = 20


def _find_failed_ranks(trace: Trace) -> list[int]:
    """Those whose scripts failed for reasons of their own, the first to raise first."""
    lost = {rank for failure in trace.failures for rank in failure.culprits}
    exited = [
        rank
        for rank, own in enumerate(trace.ranks)
        if own.code and not (own.code in ENDED_FROM_OUTSIDE and rank in lost)
    ]
    return [rank for rank in dict.fromkeys(trace.errors + exited) if not trace.ranks[rank].failure]


def _describe_script_failure(trace: Trace, ending: Ending, failed: list[int]) -> Finding:
    finding = Finding("script-failed", "The script fails for a reason of its own.")
    first = trace.ranks[failed[0]]
    stderr = ending.stderr.get(failed[0], "").strip().splitlines()[-_MOST_STDERR_LINES:]
    finding.details = first.error or "\n".join(stderr)
    for rank in failed:
        own = trace.ranks[rank]
        if own.error:
            finding.add(rank, Step("failing", own.stack))
        elif own.stack:
            finding.add(rank, Step(describe_exit(own.code or 1), own.stack))
        else:
            faults.add_position(trace, ending, finding, rank)
    finding.culprits = set(failed)
    return finding


def _describe_memory(size: int, available: int, largest: int) -> Finding:
    fitting = min(size - 1, available // max(largest, 1))
    summary = (
        f"The ranks ran out of memory. {format_bytes(available)} was available, and a rank had "
        f"taken {format_bytes(largest)} by then, so at most {fitting:,} would fit."
    )
    return Finding("memory", summary, advice="With --fake-tensors, torch's tensors take none.")


def _find_problems(trace: Trace, ending: Ending, failed: list[int]) -> Iterator[Finding]:
    if ending.memory:
        yield _describe_memory(len(trace.ranks), *ending.memory)
        return
    if failed:
        yield _describe_script_failure(trace, ending, failed)
    if ending.signal:
        finding = Finding("interrupted", f"The check was ended by {signal_name(ending.signal)}.")
    elif ending.idle_seconds and not any(own.is_stopping for own in trace.ranks):
        summary = f"No rank has made a call or computed for {ending.idle_seconds:.0f} s."
        finding = Finding("idle", summary, advice="If that is meant to happen, raise --patience.")
    else:
        return
    for rank in range(len(trace.ranks)):
        faults.add_position(trace, ending, finding, rank)
    yield finding


def judge(trace: Trace, ending: Ending, most_calls: int | None) -> Report:
    trace.match()
    report = Report(trace, ending.seconds, most_calls)
    failed = _find_failed_ranks(trace)
    report.problems += _find_problems(trace, ending, failed)
    report.faults += fold(faults.find_mismatches(trace))
    if hang := faults.find_hang(trace, ending):
        (report.problems if hang.kind == "timeout" else report.faults).append(hang)
    if not ending.memory and (ends := faults.find_early_ends(trace, ending, set(failed))):
        (report.notes if ends.kind == "recovered" else report.faults).append(ends)
    has_hung = bool(report.faults)
    report.faults += faults.find_leftovers(trace)
    report.faults += gpu_rules.find_faults(trace, has_hung=has_hung)
    for stray in notes.find_stray_calls(trace):
        caused = [each for each in report.faults if each.groups & stray.groups and not each.origin]
        if not caused:
            report.notes.append(stray)
        elif caused[0].kind != "gpu-order":  # That shows the same lines already.
            caused[0].origin = stray
    report.notes += notes.find_failed_threads(trace)
    report.notes += notes.find_unawaited_tasks(trace)
    report.notes += gpu_rules.find_wildcards(trace)
    report.notes += notes.find_made_up(trace)
    if not (report.faults or report.problems):
        report.problems += _find_gaps(trace)
    return report


def _find_gaps(trace: Trace) -> Iterator[Finding]:
    """A run passes only if its ranks have communicated, and none has failed."""
    fatal = (each for each in trace.failures if each.kind != "lost" or trace.ranks[each.rank].error)
    if failure := next(fatal, None):
        summary = "A call has failed, for no reason that the check can name."
        yield Finding("call-failed", summary, details=failure.message)
    elif not any(own.calls for own in trace.ranks):
        advice = (
            "The check starts the ranks itself, as torchrun does. It does not see processes that "
            "the script starts, or libraries other than orthostrat and torch.distributed."
        )
        yield Finding("no-calls", "No rank has made a call, so nothing was checked.", advice=advice)
