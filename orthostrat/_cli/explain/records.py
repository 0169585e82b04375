"""Reads flight records, as much of each as is sound, and sorts them into jobs."""

import contextlib
import json
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

from orthostrat import _documents

_VERSION = 1
_MAX_BYTES = 4 << 20
"""A rank writes less than a tenth of this."""
_MAX_TIME, _MAX_RANKS = 1 << 63, 1 << 31


class NoRecordsError(Exception):
    """Nothing can be explained."""


class Link(NamedTuple):
    id: str
    """Equal on all members."""
    group: str
    size: int
    members: Sequence[int]
    """All of them, or only the first few of a large and irregular group."""
    is_pair: bool
    is_on_device: bool
    posted: tuple[int, int]
    """In the lane of collectives or sends, and in that of receives."""


class Call(NamedTuple):
    text: str
    link: Link | None
    number: int
    began: int
    ended: int | None
    is_receive: bool
    is_check: bool
    has_failed: bool
    is_in_background: bool
    """Unfinished, but no thread was waiting for it."""

    @property
    def where(self) -> str:
        return f"{self.text}, call {self.number}" + (f" on {self.link.group}" if self.link else "")


class Failure(NamedTuple):
    time: int
    message: str
    culprits: tuple[int, ...]
    is_recovered: bool


@dataclass
class Record:
    """Times are nanoseconds since 1970, by the clock of the rank's host."""

    job: str
    rank: int
    world_size: int
    host: str
    pid: int
    coordinates: str
    strategy: str
    joined: int
    written: int
    occasion: str
    failure: Failure | None = None
    links: dict[int, Link] = field(default_factory=dict)
    calls: list[Call] = field(default_factory=list)
    """Newest first."""
    is_whole: bool = False

    def __str__(self) -> str:
        place = f"{self.coordinates}, " if self.coordinates else ""
        return f"rank {self.rank} ({place}pid {self.pid} on {self.host})"


class Job(NamedTuple):
    name: str
    size: int
    records: dict[int, Record]


def format_time(nanoseconds: int) -> str:
    return datetime.fromtimestamp(nanoseconds / 1e9).isoformat(" ", "milliseconds")


def format_ranks(ranks: Iterable[int], count: int | None = None) -> str:
    """`count` is how many there are, if `ranks` has only the first few."""
    listed = sorted(ranks)
    count = len(listed) if count is None else count
    more = f" and {count - 8:,} more" if count > 8 else ""
    return f"rank{'s' * (count != 1)} {', '.join(map(str, listed[:8]))}{more}"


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


def _add_line(record: Record, fields: dict[str, Any]) -> None:
    kind = fields.get("line")
    if kind == "call":
        link = record.links.get(_number(fields, "link"))
        times = _number(fields, "began"), _number(fields, "ended") if "ended" in fields else None
        flags = "receive" in fields, "check" in fields, "failed" in fields, "background" in fields
        record.calls.append(
            Call(_text(fields, "call"), link, _number(fields, "number"), *times, *flags)
        )
    elif kind == "link":
        record.links[_number(fields, "link")] = _parse_link(fields, record.world_size)
    elif kind == "failure":
        culprits = _documents.numbers(fields, "culprits")
        record.failure = Failure(
            _number(fields, "time"), _text(fields, "message"), culprits, "recovered" in fields
        )
    elif kind == "end":
        record.is_whole = True


def _read_record(path: str, *, header_only: bool = False) -> Record:
    """Raises ValueError unless at least its first line is sound."""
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
    """Oldest first. Runs at one address share an id, so a rank that comes again starts the next."""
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
    """`say` is told what could not be used."""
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
