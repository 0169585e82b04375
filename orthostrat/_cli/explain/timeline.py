"""A job's calls in the JSON trace event format, which Perfetto and chrome://tracing open."""

import json
from collections.abc import Iterator
from typing import Any

from orthostrat._cli.explain.records import Job, Record


def _events(record: Record, start: int) -> Iterator[dict[str, Any]]:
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
        yield {"ph": "X", "name": call.text, "cat": state, **place, **times, "args": details}
    if failure := record.failure:
        moment = {"ph": "i", "s": "p", "pid": process, "ts": (failure.time - start) / 1e3}
        yield {**moment, "name": "error", "args": {"message": failure.message}}


def write(job: Job, path: str) -> None:
    start = min(record.joined for record in job.records.values())
    with open(path, "wb") as file:
        file.write(b'{"traceEvents": [')
        separator = b"\n"
        for _, record in sorted(job.records.items()):
            for event in _events(record, start):
                file.write(separator + json.dumps(event).encode())
                separator = b",\n"
        file.write(b"\n]}\n")
