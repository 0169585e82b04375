"""`save_sharded`: writes new files beside the old ones, and commits by renaming the index."""

import contextlib
import json
import math
import os
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from orthostrat import _core
from orthostrat._checkpoint import folder as folders
from orthostrat._checkpoint.entries import Cell, read_entries
from orthostrat._checkpoint.fingerprints import Fingerprints
from orthostrat._checkpoint.index import Index, Part, Region, Tensor, temporary_index_name
from orthostrat._checkpoint.participants import Participants
from orthostrat._checkpoint.parts import FlatRanges, HeldPart, find_global_tensors, find_parts
from orthostrat._checkpoint.reader import Reader
from orthostrat._checkpoint.safetensors import TYPES
from orthostrat._checkpoint.writer import Source, Writer, Written
from orthostrat._errors import CheckpointError, Error, MismatchError


def _require_json(value: Any, where: str) -> None:
    if isinstance(value, dict):
        for key, each in value.items():
            if not isinstance(key, str):
                raise TypeError(f"the key {key!r} of {where} would come back as a str")
            _require_json(each, f"{where}[{key!r}]")
    elif isinstance(value, list | tuple):
        for index, each in enumerate(value):
            _require_json(each, f"{where}[{index}]")
    elif isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"{where} is {value}")
    elif not isinstance(value, str | int | float | None):
        raise TypeError(f"{where} is of type {type(value).__name__}")


def _as_json(extra: Any) -> Any:
    try:
        _require_json(extra, "extra")
        return json.loads(json.dumps(extra))
    except (TypeError, ValueError, RecursionError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"extra must hold only JSON values: {error}") from None


class SaveAfterMismatchError(CheckpointError, MismatchError):
    """A save is refused, as the members of some group have made different calls."""


def _refuse_after_failure() -> None:
    try:
        _core._check_issued(False)
    except Error as error:
        kind = SaveAfterMismatchError if isinstance(error, MismatchError) else CheckpointError
        refusal = kind(f"the save is refused, as an operation failed in the background: {error}")
        vars(refusal).update(vars(error))
        raise refusal from None


class _Save:
    """The steps of a save, in their order. Each ends with an exchange."""

    def __init__(self, participants: Participants) -> None:
        self._participants = participants
        self._bytes_assigned: Counter[int] = Counter()

    def prepare(self, path: Any, tensors: Any, extra: Any, replace: Any) -> None:
        def describe() -> dict[str, Cell]:
            participants.identity = destination = folders.Destination(path)
            self._folder, self._extra = destination.folder, _as_json(extra)
            self._replace = bool(replace)
            self._entries = read_entries(tensors, participants, is_written=False)
            self._fingerprints = Fingerprints(self._entries)
            # This comes last: reading the tensors waited for their streams, so any failure has
            # happened.
            _refuse_after_failure()
            return {name: entry.cell for name, entry in self._entries.items()}

        def list_ranges() -> FlatRanges:
            return {
                name: (entry.cell.coords, entry.first, entry.last)
                for name, entry in self._entries.items()
                if entry.cell.is_flat and entry.first < entry.last
            }

        def list_options() -> tuple[bool, Any]:
            _refuse_after_failure()
            return self._replace, self._extra

        participants = self._participants
        cells, ranges = participants.share(describe), participants.share(list_ranges)
        participants.compare_issued()
        options = participants.share(list_options)
        replaces = [(each[0], ranks) for each, ranks in options]
        participants.require_same(replaces, "passed different values as replace")
        extras = [(each[1], ranks) for each, ranks in options if each[1] is not None]
        participants.require_same(extras, "passed different values as extra")
        self._extra = extras[0][0] if extras else None
        self._global_tensors = participants.run_locally(lambda: find_global_tensors(cells))
        self._parts = participants.run_locally(
            lambda: find_parts(self._global_tensors, cells, ranges)
        )
        self._fingerprints.compare_replicas(participants, self._parts)

    def claim(self, stack: contextlib.ExitStack) -> None:
        def start() -> folders.Claim:
            self._folder = folders.resolve(self._folder)  # A link may change in mid-save.
            return stack.enter_context(
                folders.claimed(self._folder, self._global_tensors, self._replace)
            )

        self._claim = claim = self._participants.run_on_first_rank(start)
        self._folder = folders.resolve(self._folder)
        self._writer = Writer(
            self._folder, claim.save_id, self._participants.rank, claim.permissions
        )

    def write(self) -> None:
        writers = self._choose_writers(self._parts)
        reports = self._participants.share(lambda: self._write_own(writers))
        self._index = self._make_index(written for written, _ in reports)

    def integrate(self) -> None:
        """Joins flat pieces into boxes through their files, which works on any host or device."""
        joiners: dict[tuple[str, Region], list[int]] = {}
        for part in filter(self._needs_joining, self._parts):
            box = Region.of_box(part.region.start, part.region.shape)
            joiners.setdefault((part.name, box), []).extend(part.holders)
        if not joiners:
            return
        boxes = [HeldPart(*key, holders) for key, holders in joiners.items()]
        writers = self._choose_writers(boxes)
        with contextlib.closing(Reader(self._folder, self._index)) as reader:
            own = [
                Source(name, self._global_tensors[name].dtype, box, reader.chunks(name, box))
                for (name, box, _), writer in zip(boxes, writers, strict=True)
                if writer == self._participants.rank
            ]
            joined = self._participants.share(lambda: self._writer.write(own))
        kept = {
            (name, part.region): (part.file, b"")
            for name, tensor in self._index.tensors.items()
            for part in tensor.parts
            if not self._needs_joining(HeldPart(name, part.region, []))
        }
        files = {file: self._index.files[file] for file, _ in kept.values()}
        self._index = self._make_index([Written(files, kept), *(written for written, _ in joined)])

    def commit(self, release: Callable[[], None]) -> None:
        def swap() -> None:
            folders.commit(self._folder, self._claim.save_id, self._index)
            folders.drop_previous(self._folder, self._claim, self._index)
            release()

        self._participants.run_on_first_rank(swap)

    def _needs_joining(self, part: HeldPart) -> bool:
        return self._global_tensors[part.name].integrated and not part.region.is_box

    def _choose_writers(self, parts: list[HeldPart]) -> list[int]:
        """Assigns each part to the holder with the fewest bytes to write so far.

        Parts with few holders are assigned first, and among those the large ones.
        """
        sizes = [
            (region.last - region.first) * TYPES[self._global_tensors[name].dtype].size
            for name, region, _ in parts
        ]
        writers = [0] * len(parts)
        for number in sorted(range(len(parts)), key=lambda n: (len(parts[n].holders), -sizes[n])):
            writers[number] = min(parts[number].holders, key=self._bytes_assigned.__getitem__)
            self._bytes_assigned[writers[number]] += sizes[number]
        return writers

    def _write_own(self, writers: list[int]) -> Written:
        if not os.path.exists(
            os.path.join(self._folder, temporary_index_name(self._claim.save_id))
        ):
            first = self._participants.ranks[0]
            if self._participants.rank == first:
                raise folders.files_removed(self._folder)
            raise CheckpointError(
                f"{self._folder!r} is not the folder that rank {first} saves to; all ranks "
                "need one folder, on a file system that they share"
            )
        final: list[Source] = []
        temporary: list[Source] = []
        for part, writer in zip(self._parts, writers, strict=True):
            if writer == self._participants.rank:
                entry, region = self._entries[part.name], part.region
                source = Source(part.name, entry.cell.dtype, region, entry.read(*region[2:]))
                (temporary if self._needs_joining(part) else final).append(source)
        one, other = self._writer.write(final), self._writer.write(temporary)
        written = Written(one.files | other.files, one.parts | other.parts)
        self._fingerprints.require_unchanged(written)
        return written

    def _make_index(self, reports: Iterable[Written]) -> Index:
        tensors = {
            name: Tensor(each.dtype, each.shape, []) for name, each in self._global_tensors.items()
        }
        files = {}
        for written in reports:
            files.update(written.files)
            for (name, region), (file, _) in written.parts.items():
                tensors[name].parts.append(Part(file, region))
        return Index(files, tensors, self._extra)


def save(path: Any, tensors: Any, strategy: Any, extra: Any, replace: Any) -> None:
    with Participants(strategy, "save_sharded") as participants, contextlib.ExitStack() as stack:
        work = _Save(participants)
        work.prepare(path, tensors, extra, replace)
        work.claim(stack)
        work.write()
        work.integrate()
        work.commit(release=stack.close)
