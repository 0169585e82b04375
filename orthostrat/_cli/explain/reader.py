"""Reads flight records of format version 1, as far as each is intact, and sorts them into jobs."""

import contextlib
import json
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

from orthostrat import _documents
from orthostrat._cli.explain.records import Call, Failure, Job, Link, Record, Site, Stack

_VERSION = 1
_MAX_BYTES = 4 << 20
"""A rank writes less than a tenth of this."""
_MAX_TIME, _MAX_RANKS = 1 << 63, 1 << 31


class NoRecordsError(Exception):
    """Nothing can be explained."""


# Older records hold some facts only as text. Only the next two functions read that text.


def _read_call_text(text: str, link: Link | None) -> tuple[str, bool]:
    """A call's signature, and whether its parts are uneven, from `send(2 x float64, peer=1)`."""
    # A send and its receive differ in their names and peers, so only the first argument counts.
    signature = text.partition("(")[2].partition(",")[0] if link and link.is_pair else text
    return signature, "uneven" in signature


def _read_failure_text(message: str) -> tuple[bool, tuple[str, int]]:
    """Whether a failure is a mismatch, and its call, in a record that has no fields for them."""
    call = re.match(r"(.*?), call ([0-9]{1,19}) ", message)
    return "disagree" in message, (call[1], int(call[2])) if call else ("", 0)


def _text(fields: dict[str, Any], key: str) -> str:
    return str(_documents.field(fields, key, str))


def _number(fields: dict[str, Any], key: str, limit: int = _MAX_TIME) -> int:
    if not 0 <= (number := int(_documents.field(fields, key, int))) < limit:
        raise ValueError(f"{key!r} is out of range")
    return number


def _parse(line: str) -> dict[str, Any]:
    return dict(_documents.checked(json.loads(line), dict, "a line"))


def _parse_header(fields: dict[str, Any]) -> Record:
    _documents.require_format(fields, "record", _VERSION)
    size = _number(fields, "world_size", _MAX_RANKS)
    return Record(
        _text(fields, "job"),
        _number(fields, "rank", size),
        size,
        _text(fields, "host"),
        _number(fields, "pid"),
        _text(fields, "coordinates"),
        _text(fields, "strategy"),
        _number(fields, "joined"),
        _number(fields, "written"),
        _text(fields, "occasion"),
    )


def _parse_link(fields: dict[str, Any], world_size: int) -> Link:
    size, step = _number(fields, "size", world_size + 1), _documents.field(fields, "step", int)
    members: Sequence[int] = _documents.numbers(fields, "ranks")
    if step and members:
        members = range(members[0], members[0] + size * step, step)
    posted = _number(fields, "calls"), _number(fields, "receives")
    flags = "pair" in fields, "device" in fields
    return Link(_text(fields, "id"), _text(fields, "group"), size, members, *flags, posted)


def _objects(fields: dict[str, Any], key: str) -> list[dict[str, Any]]:
    return [_documents.checked(each, dict, key) for each in _documents.field(fields, key, list)]


def _parse_site(fields: dict[str, Any]) -> Site:
    lines = ((_text(each, "file"), _number(each, "number")) for each in _objects(fields, "lines"))
    return Site(_text(fields, "text"), tuple(lines))


def _parse_stack(fields: dict[str, Any]) -> Stack:
    frames = (
        (_text(each, "file"), _number(each, "number"), _text(each, "function"))
        for each in _objects(fields, "frames")
    )
    return Stack(_number(fields, "time"), _text(fields, "text"), tuple(frames))


def _parse_call(fields: dict[str, Any], record: Record) -> Call:
    text, link = _text(fields, "call"), record.links.get(_number(fields, "link"))
    times = _number(fields, "began"), _number(fields, "ended") if "ended" in fields else None
    flags = "receive" in fields, "check" in fields, "failed" in fields, "background" in fields
    if "signature" in fields:
        signature = _text(fields, "signature"), "uneven" in fields
    else:
        signature = _read_call_text(text, link)
    site = record.sites.get(_number(fields, "site")) if "site" in fields else None
    return Call(text, link, _number(fields, "number"), *times, *flags, *signature, site)


def _parse_failure(fields: dict[str, Any]) -> Failure:
    message, culprits = _text(fields, "message"), _documents.numbers(fields, "culprits")
    if "mismatch" in fields:
        is_mismatch = _documents.field(fields, "mismatch", bool)
        call = _text(fields, "call"), _number(fields, "number")
    else:
        is_mismatch, call = _read_failure_text(message)
    time, is_recovered = _number(fields, "time"), "recovered" in fields
    return Failure(time, message, culprits, is_recovered, is_mismatch, call)


def _add_line(record: Record, fields: dict[str, Any]) -> None:
    kind = fields.get("line")
    if kind == "call":
        record.calls.append(_parse_call(fields, record))
    elif kind == "link":
        record.links[_number(fields, "link")] = _parse_link(fields, record.world_size)
    elif kind == "site":
        record.sites[_number(fields, "site")] = _parse_site(fields)
    elif kind == "stack":
        record.stack = _parse_stack(fields)
    elif kind == "failure":
        record.failure = _parse_failure(fields)
    elif kind == "end":
        record.is_whole = True


def _read_record(path: str, *, header_only: bool = False) -> Record:
    """Raises ValueError unless at least its first line is intact."""
    if not os.path.isfile(path):
        raise ValueError("it is not a regular file")
    if os.path.getsize(path) > _MAX_BYTES:
        raise ValueError(f"it is larger than {_MAX_BYTES >> 20} MiB")
    # A name that was too long may end in half a character.
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        lines = filter(str.strip, file)
        try:
            record = _parse_header(_parse(next(lines, "")))
        except (json.JSONDecodeError, RecursionError):
            raise ValueError("its first line is cut short, or is not JSON in UTF-8") from None
        if header_only:
            return record
        is_damaged = False
        for line in lines:
            try:
                _add_line(record, _parse(line))
            except (ValueError, RecursionError):
                is_damaged = True
    record.is_whole &= not is_damaged
    return record


def _sort_into_jobs(records: list[Record]) -> list[Job]:
    """Oldest first. Runs may share a job id, so a rank's second process starts the next job."""
    jobs: list[Job] = []
    latest: dict[tuple[str, int], Job] = {}
    runs: dict[str, int] = {}
    for record in sorted(records, key=lambda record: (record.joined, record.written)):
        job = latest.get((record.job, record.world_size))
        known = job.records.get(record.rank) if job else None
        if not job or (known and (known.pid, known.host) != (record.pid, record.host)):
            run = runs[record.job] = runs.get(record.job, 0) + 1
            job = Job(record.job[-8:] + f".{run}" * (run > 1), record.world_size, {})
            latest[record.job, record.world_size] = job
            jobs.append(job)
        if record.rank not in job.records or record.written >= job.records[record.rank].written:
            job.records[record.rank] = record
    return jobs


def read_job(folder: str, chosen: str | None, say: Callable[[str], None]) -> Job:
    """`say` is called with a line about each file or job that is left out."""
    records, paths, unread = [], {}, []
    for name in sorted(name for name in os.listdir(folder) if name.endswith(".jsonl")):
        try:
            # A folder may hold many earlier jobs, whose calls are not needed.
            records.append(_read_record(path := os.path.join(folder, name), header_only=True))
            paths[id(records[-1])] = path
        except (OSError, ValueError) as error:
            unread.append(f"Left out {name}: {error}.")
    for line in unread[:3]:
        say(line)
    if unread[3:]:
        say(f"Left out {len(unread) - 3:,} more files.")
    jobs = _sort_into_jobs(records)
    if not jobs:
        raise NoRecordsError(
            f"there are no flight records in {folder!r}; a job writes them there if "
            "ORTHOSTRAT_RECORD_DIR names it"
        )
    names = ", ".join(job.name for job in jobs[-8:])
    matching = [job for job in jobs if chosen in (None, job.name)]
    if not matching:
        raise NoRecordsError(f"there is no job {chosen!r}; the newest are {names}")
    if len(jobs) > 1 and chosen is None:
        say(f"The folder has {len(jobs)} jobs ({names}). This is the newest; --job picks another.")
    job = matching[-1]
    for rank, header in job.records.items():
        # One that has gone since counts as truncated.
        with contextlib.suppress(OSError, ValueError):
            job.records[rank] = _read_record(paths[id(header)])
    return job
