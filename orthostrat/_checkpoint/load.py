"""`load_sharded`: every rank verifies the data that it needs before any rank fills a tensor."""

import contextlib
from collections import deque
from collections.abc import Collection, Iterator
from itertools import chain
from typing import Any, NamedTuple

from orthostrat import _core
from orthostrat._checkpoint.channels import CallIdentity
from orthostrat._checkpoint.entries import (
    Entry,
    drop_tied,
    find_ties,
    read_entries,
    require_type,
    suggest_name,
)
from orthostrat._checkpoint.folder import read_path
from orthostrat._checkpoint.index import Region
from orthostrat._checkpoint.participants import Participants
from orthostrat._checkpoint.parts import find_box_in
from orthostrat._checkpoint.pretrained import open_reader
from orthostrat._checkpoint.reader import MOST_ATTEMPTS, Reader, Selection, always_replaced, select
from orthostrat._errors import CheckpointError

_AHEAD_BYTES = 128 << 20


def _explain_missing(name: str, names: Collection[str]) -> str:
    """The end of the message. The name nearest to an optimizer's state is often its weight's."""
    weight, infix, _ = name.rpartition(".optimizer.")
    if weight not in names or not infix:
        return suggest_name(name, names)
    prefix = weight + infix
    if keys := sorted(each.removeprefix(prefix) for each in names if each.startswith(prefix)):
        return (
            f"; its optimizer state for {weight!r} is {', '.join(keys)}, so make the optimizer "
            "and the parameter as they were for the save, or load only the model's entries"
        )
    return f"; it has no optimizer state for {weight!r}, so leave those entries out of this load"


class _Origin(CallIdentity):
    """A load's path. Ranks with other spellings or with copies match on the index's hash."""

    def __init__(self, path: Any) -> None:
        self.path = read_path(path)
        super().__init__(self.path)

    def add_keys(self, first_rank_keys: Collection[str] | None) -> None:
        try:
            self.keys.add(open_reader(self.path, ()).index.sha256)
        except (OSError, ValueError) as error:
            self.keys.add(type(error).__name__)


class _Request(NamedTuple):
    path: str
    entries: dict[str, Entry]
    ties: list[list[str]]
    cast: bool


class _Load:
    """One attempt to load the checkpoint that the path holds when the attempt starts."""

    def __init__(
        self, participants: Participants, request: _Request, stack: contextlib.ExitStack
    ) -> None:
        self._participants, self._stack = participants, stack
        self._path, self._entries, self._ties, self._cast = request
        self._where = f"the checkpoint {self._path!r}"
        self._selections: list[Selection] = []
        self._tied: list[list[Selection]] = []
        """For each tensor that the checkpoint has under several names, one for each name."""
        self._opened: Reader | None = None

    def run(self) -> bool:
        """Returns False, on every rank, if it failed and a save has replaced the checkpoint."""
        participants = self._participants
        try:
            participants.require_same(participants.share(self._open), "found different checkpoints")
            participants.share(self._check_blocks)
            participants.share(self._fill)
        except Exception as error:
            if participants.failed_on_all_ranks(error) and any(
                each for each, _ in participants.share(self._is_outdated)
            ):
                return False
            raise
        return True

    def _open(self) -> str:
        self._opened = self._reader = reader = open_reader(self._path, self._entries)
        self._stack.callback(reader.close)
        index, self.extra = reader.index, reader.index.extra
        # Files that no rank needs are checked too, each by one rank.
        ranks = self._participants.ranks
        files = set(list(index.files)[ranks.index(self._participants.rank) :: len(ranks)])
        entries = drop_tied(self._entries, index.tensors)
        reader.add_tied(entries)
        repeats: set[str] = set()
        for names in self._ties:
            if len(saved := [name for name in names if name in entries]) > 1:
                self._tied.append([each for name in saved for each in self._select([name])])
                repeats.update(saved[1:])
        alike: dict[tuple[int, int, int, int], list[str]] = {}
        for name, entry in entries.items():
            if name not in repeats:
                key = id(index.tensors.get(name)), id(entry.cell), entry.first, entry.last
                alike.setdefault(key, []).append(name)
        for names in alike.values():
            self._selections += self._select(names)
        needed = chain(self._selections, *self._tied)
        files.update(part.file for each in needed for part in each.parts)
        reader.hold(sorted(files))
        return index.sha256[:12]

    def _select(self, names: list[str]) -> list[Selection]:
        """The names' entries are alike, and so are their saved tensors."""
        name, index, where = names[0], self._reader.index, self._where
        if name not in index.tensors:
            hint = _explain_missing(name, self._reader.list_names())
            raise CheckpointError(f"{where} has no tensor {name!r}{hint}")
        saved, entry = index.tensors[name], self._entries[name]
        require_type(name, entry.cell.dtype, saved.dtype, where, self._cast)
        region = Region(*find_box_in(name, entry.cell, saved.shape, where), entry.first, entry.last)
        return list(select(index, names, region)) if region.first < region.last else []

    def _is_outdated(self) -> bool:
        return self._opened is not None and self._opened.is_outdated()

    def _read_ahead(self) -> Iterator[Selection]:
        """The selections, requested early, but not so early that the page cache would overflow."""
        requested: deque[Selection] = deque()
        ahead = 0
        for selection in self._selections:
            self._reader.request(selection)
            requested.append(selection)
            ahead += selection.bytes
            while ahead > _AHEAD_BYTES:
                ahead -= requested[0].bytes
                yield requested.popleft()
        yield from requested

    def _check_blocks(self) -> None:
        reader = self._reader
        reader.require_current()
        reader.locate(chain(self._selections, *self._tied))
        if reader.has_checksums:
            for selection in self._read_ahead():
                reader.read(selection, None)
        for tied in self._tied:
            found = _core._fingerprints(reader.chunks(each, 0) for each in tied)
            for each, fingerprint in zip(tied, found, strict=True):
                if fingerprint != found[0]:
                    raise CheckpointError(
                        f"{tied[0].names[0]!r} and {each.names[0]!r} are one tensor, but differ in "
                        f"{self._where}; untie them, or leave one of the names out"
                    )

    def _fill(self) -> None:
        reader = self._reader
        for selection in self._selections if reader.has_checksums else self._read_ahead():
            entries, dtype = [self._entries[name] for name in selection.names], selection.dtype
            if entries[0].cell.dtype == dtype and all(each.memory.is_plain for each in entries):
                reader.read(selection, [each.view(each.first, each.last) for each in entries])
            elif len(entries) == 1:
                entries[0].fill(reader.chunks(selection, 0), dtype)
            else:  # Together they are small.
                copies = [memoryview(bytearray(selection.bytes // len(entries))) for _ in entries]
                reader.read(selection, copies)
                for entry, copy in zip(entries, copies, strict=True):
                    entry.fill([copy], dtype)
        reader.require_unchanged()


def load(path: Any, tensors: Any, strategy: Any, cast: Any) -> Any:
    request: _Request | None = None

    def prepare() -> None:
        nonlocal request
        participants.identity = origin = _Origin(path)
        entries = read_entries(tensors, participants, is_written=True)
        request = _Request(origin.path, entries, find_ties(entries), bool(cast))

    with Participants(strategy, "load_sharded", runs_alone_if_dry=True) as participants:
        participants.share(prepare)
        assert request
        for _ in range(MOST_ATTEMPTS):
            with contextlib.ExitStack() as stack:
                work = _Load(participants, request, stack)
                if work.run():
                    return work.extra
    raise always_replaced(request.path)
