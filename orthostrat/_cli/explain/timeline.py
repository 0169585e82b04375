"""A job's calls in the JSON trace event format, which Perfetto and chrome://tracing open."""

import json
from collections.abc import Iterator
from typing import Any

from orthostrat._cli.explain import parting
from orthostrat._cli.explain.records import Job, Record


def _moment(rank: int, time: int, name: str, details: dict[str, Any]) -> dict[str, Any]:
    return {"ph": "i", "s": "p", "pid": rank + 1, "ts": time / 1e3, "name": name, "args": details}


def _rank_events(record: Record, start: int) -> Iterator[dict[str, Any]]:
    # Perfetto takes process and thread 0 for the kernel's, and thread ids for global ones.
    process = record.rank + 1
    yield {"ph": "M", "name": "process_name", "pid": process, "args": {"name": str(record)}}
    tracks: dict[tuple[str, bool], tuple[int, int]] = {}
    for call in reversed(record.calls):
        group = call.link.group if call.link else "an earlier group"
        key = call.link.id if call.link else "", call.is_receive
        thread, free_at = tracks.get(key, (process * 1024 + len(tracks), 0))
        place = {"pid": process, "tid": thread}
        if key not in tracks:
            name = group + " receives" * call.is_receive + " checks" * call.is_check
            yield {"ph": "M", "name": "thread_name", **place, "args": {"name": name}}
        # A track's slices may not intersect, so a queued call starts when the one before it ends.
        began = max(call.began, free_at)
        ended = max(began, call.ended or record.written)
        tracks[key] = thread, ended
        state = "failed" if call.has_failed else "finished" if call.ended else "unfinished"
        times = {"ts": (began - start) / 1e3, "dur": (ended - began) / 1e3}
        details = {"group": group, "call": call.number, "state": state}
        if call.site:
            details["line"] = call.site.text
        yield {"ph": "X", "name": call.text, "cat": state, **place, **times, "args": details}
    if failure := record.failure:
        yield _moment(record.rank, failure.time - start, "error", {"message": failure.message})
    if stack := record.stack:
        frames = [f"{path}:{line} in {function}" for path, line, function in stack.frames]
        yield _moment(record.rank, stack.time - start, "stack", {"frames": frames})


def _events(job: Job) -> Iterator[dict[str, Any]]:
    records = job.records.values()
    start = min(record.joined for record in records)
    for _, record in sorted(job.records.items()):
        yield from _rank_events(record, start)
    if any(each.failure or any(not call.ended for call in each.calls) for each in records):
        for found in parting.find_partings(job):
            details = {"message": str(found)}
            for rank, call in found.calls.items():
                yield _moment(rank, call.began - start, "lines parted", details)


def write(job: Job, path: str) -> None:
    with open(path, "wb") as file:
        file.write(b'{"traceEvents": [')
        separator = b"\n"
        for event in _events(job):
            file.write(separator + json.dumps(event).encode())
            separator = b",\n"
        file.write(b"\n]}\n")
