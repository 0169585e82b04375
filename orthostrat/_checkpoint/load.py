"""`load_sharded`: every rank verifies the data that it needs before any rank fills a tensor."""

import contextlib
import difflib
from collections import deque
from collections.abc import Collection
from typing import Any

from orthostrat._checkpoint.channels import CallIdentity
from orthostrat._checkpoint.entries import Entry, read_entries
from orthostrat._checkpoint.folder import read_path
from orthostrat._checkpoint.index import Index, Region
from orthostrat._checkpoint.participants import Participants
from orthostrat._checkpoint.reader import (
    MOST_ATTEMPTS,
    Reader,
    Selection,
    always_replaced,
    is_replaced,
    open_index,
    select,
)
from orthostrat._errors import CheckpointError
from orthostrat._placement import find_box

_AHEAD_BYTES = 128 << 20


def _find_region(folder: str, index: Index, name: str, entry: Entry) -> Region:
    where = f"the checkpoint {folder!r}"
    if name not in index.tensors:
        near = difflib.get_close_matches(name, index.tensors, 1)
        hint = f"; the nearest name is {near[0]!r}" if near else ""
        raise CheckpointError(f"{where} has no tensor {name!r}{hint}")
    saved, cell = index.tensors[name], entry.cell
    if saved.dtype != cell.dtype:
        raise CheckpointError(f"{name!r} is {cell.dtype}, but {saved.dtype} in {where}")
    start = shape = saved.shape
    if len(saved.shape) == len(cell.shape):
        start, shape = find_box(saved.shape, cell.degrees, cell.coords)
    if shape != cell.shape:
        cut = f", of which {entry.placement} gives this rank {shape}" * (shape != saved.shape)
        raise CheckpointError(
            f"{name!r} has the shape {cell.shape}, but {saved.shape} in {where}{cut}"
        )
    return Region(start, shape, entry.first, entry.last)


class _Origin(CallIdentity):
    """A load's folder. Ranks with other spellings or with copies match on the index's hash."""

    def __init__(self, path: Any) -> None:
        self.folder = read_path(path)
        super().__init__(self.folder)

    def add_keys(self, first_rank_keys: Collection[str] | None) -> None:
        try:
            self.keys.add(open_index(self.folder).sha256)
        except (OSError, ValueError) as error:
            self.keys.add(type(error).__name__)


class _Load:
    """One attempt to load the checkpoint that the folder holds when the attempt starts."""

    def __init__(
        self,
        participants: Participants,
        folder: str,
        entries: dict[str, Entry],
        stack: contextlib.ExitStack,
    ) -> None:
        self._participants, self._folder, self._entries, self._stack = (
            participants,
            folder,
            entries,
            stack,
        )
        self._selections: list[Selection] = []
        self._index: Index | None = None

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
        self._index = index = open_index(self._folder)
        self.extra = index.extra
        self._reader = self._stack.enter_context(contextlib.closing(Reader(self._folder, index)))
        # Files that no rank needs are checked too, each by one rank.
        ranks = self._participants.ranks
        files = set(list(index.files)[ranks.index(self._participants.rank) :: len(ranks)])
        alike: dict[tuple[int, int, int, int], list[str]] = {}
        for name, entry in self._entries.items():
            key = id(index.tensors.get(name)), id(entry.cell), entry.first, entry.last
            alike.setdefault(key, []).append(name)
        for names in alike.values():
            region = _find_region(self._folder, index, names[0], self._entries[names[0]])
            if region.first < region.last:
                self._selections += select(index, names, region)
        files.update(part.file for each in self._selections for part in each.parts)
        self._reader.hold(sorted(files))
        return index.sha256[:12]

    def _is_outdated(self) -> bool:
        return self._index is not None and is_replaced(self._folder, self._index)

    def _check_blocks(self) -> None:
        """Verifies checksums. It reads ahead, but not so far that the page cache would overflow."""
        self._reader.locate(self._selections)
        requested: deque[Selection] = deque()
        ahead = 0
        for selection in self._selections:
            self._reader.request(selection)
            requested.append(selection)
            ahead += selection.bytes
            while ahead > _AHEAD_BYTES:
                self._reader.read(oldest := requested.popleft(), None)
                ahead -= oldest.bytes
        for selection in requested:
            self._reader.read(selection, None)

    def _fill(self) -> None:
        for selection in self._selections:
            entries = [self._entries[name] for name in selection.names]
            if all(each.memory.is_plain for each in entries):
                self._reader.read(selection, [each.view(each.first, each.last) for each in entries])
            elif len(entries) == 1:
                entries[0].fill(self._reader.chunks(selection, 0))
            else:  # Together they are small.
                copies = [memoryview(bytearray(selection.bytes // len(entries))) for _ in entries]
                self._reader.read(selection, copies)
                for entry, copy in zip(entries, copies, strict=True):
                    entry.fill([copy])


def load(path: Any, tensors: Any, strategy: Any) -> Any:
    folder = ""
    entries: dict[str, Entry] = {}

    def prepare() -> None:
        nonlocal folder
        participants.identity = origin = _Origin(path)
        folder = origin.folder
        entries.update(read_entries(tensors, participants, is_written=True))

    with Participants(strategy, "load_sharded", runs_alone_if_dry=True) as participants:
        participants.share(prepare)
        for _ in range(MOST_ATTEMPTS):
            with contextlib.ExitStack() as stack:
                work = _Load(participants, folder, entries, stack)
                if work.run():
                    return work.extra
    raise always_replaced(folder)
