"""`save_sharded`: writes new files beside the old ones, and commits by renaming the index."""

import contextlib
import json
import math
import os
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

from orthostrat import _core
from orthostrat._checkpoint import background
from orthostrat._checkpoint import folder as folders
from orthostrat._checkpoint.entries import Entry, read_entries
from orthostrat._checkpoint.fingerprints import Fingerprints
from orthostrat._checkpoint.index import Index, Region, SavedPart, Tensor, temporary_index_name
from orthostrat._checkpoint.participants import CheckpointMismatchError, Participants
from orthostrat._checkpoint.parts import (
    Batch,
    HeldPart,
    choose_writers,
    find_family,
    share_holdings,
)
from orthostrat._checkpoint.reader import Reader, select
from orthostrat._checkpoint.snapshot import Snapshot
from orthostrat._checkpoint.writer import Writer, Written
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


def _refuse_after_failure() -> None:
    try:
        _core._check_issued(False)
    except Error as error:
        kind = CheckpointMismatchError if isinstance(error, MismatchError) else CheckpointError
        refusal = kind(f"the save is refused, as an operation failed in the background: {error}")
        vars(refusal).update(vars(error))
        raise refusal from None


class _Save:
    """The steps of a save, in their order. Each but the first ends with an exchange."""

    def __init__(self, participants: Participants) -> None:
        self._participants = participants
        self._bytes_assigned: Counter[int] = Counter()
        self._failures: list[Exception] = []

    def read(
        self, path: Any, tensors: Any, extra: Any, replace: Any, stack: contextlib.ExitStack | None
    ) -> None:
        """Takes all that the save needs from its caller. With a stack, that includes a snapshot."""
        participants = self._participants
        try:
            participants.identity = destination = folders.Destination(path)
            self._folder, self._extra = destination.folder, _as_json(extra)
            self._replace = bool(replace)
            self._entries = read_entries(tensors, participants, is_written=False)
            # The snapshot must match this first reading, which shows that it is of one moment.
            self._fingerprints = Fingerprints(self._entries)
            if stack:
                stack.callback(Snapshot(self._entries).close)
            # This comes last: reading the tensors waited for their streams, so any failure has
            # happened.
            _refuse_after_failure()
            self._issued = participants.summarise_issued()
        except Exception as error:
            self._failures.append(error)  # The first exchange raises it on every rank.
            if stack:  # The caller's frames would keep the task alive.
                error.__traceback__ = error.__context__ = None

    def finish(self, outer: contextlib.ExitStack) -> None:
        with outer, contextlib.ExitStack() as stack:
            self.prepare()
            self.claim(stack)
            self.write()
            self.integrate()
            self.commit(release=stack.close)

    def prepare(self) -> None:
        def describe() -> dict[str, Entry]:
            if self._failures:
                raise self._failures.pop()
            return self._entries

        def list_options() -> tuple[bool, Any]:
            _refuse_after_failure()
            return self._replace, self._extra

        participants = self._participants
        holdings = share_holdings(participants, describe)
        participants.compare_issued(self._issued)
        options = participants.share(list_options)
        replaces = [(each[0], ranks) for each, ranks in options]
        participants.require_same(replaces, "passed different values as replace")
        extras = [(each[1], ranks) for each, ranks in options if each[1] is not None]
        participants.require_same(extras, "passed different values as extra")
        self._extra = extras[0][0] if extras else None
        self._families = participants.run_locally(lambda: list(map(find_family, holdings)))
        self._fingerprints.compare_replicas(participants, self._families)

    def claim(self, stack: contextlib.ExitStack) -> None:
        def start() -> folders.Claim:
            self._folder = folders.resolve(self._folder)  # A link may change in mid-save.
            names = {name for family in self._families for name in family.names}
            return stack.enter_context(folders.claimed(self._folder, names, self._replace))

        self._claim = claim = self._participants.run_on_first_rank(start)
        self._folder = folders.resolve(self._folder)
        self._writer = Writer(
            self._folder, claim.save_id, self._participants.rank, claim.permissions, self._families
        )

    def write(self) -> None:
        parts = [(n, part) for n, family in enumerate(self._families) for part in family.parts]
        own = self._choose_own(parts)
        reports = self._participants.share(lambda: self._write_own(own))
        self._written = [each for written, _ in reports for each in written]

    def integrate(self) -> None:
        """Joins flat pieces into boxes through their files, which works on any host or device."""
        joiners: dict[tuple[int, Region], list[int]] = {}
        for number, family in enumerate(self._families):
            for region, holders in family.parts:
                if self._needs_joining(number, region):
                    joiners.setdefault((number, Region.of_box(*region[:2])), []).extend(holders)
        if not joiners:
            return
        own = self._choose_own([(n, HeldPart(box, ranks)) for (n, box), ranks in joiners.items()])
        joined = self._participants.share(lambda: self._join(own))
        # A file holds either pieces or final parts.
        self._written = [
            *(
                each
                for each in self._written
                if not self._needs_joining(each.batches[0].family, each.batches[0].region)
            ),
            *(each for written, _ in joined for each in written),
        ]

    def commit(self, release: Callable[[], None]) -> None:
        def swap() -> None:
            index = self._make_index()
            folders.commit(self._folder, self._claim.save_id, index)
            folders.drop_previous(self._folder, self._claim, index)
            release()

        self._participants.run_on_first_rank(swap)

    def _needs_joining(self, family: int, region: Region) -> bool:
        return self._families[family].tensor.integrated and not region.is_box

    def _choose_own(self, parts: list[tuple[int, HeldPart]]) -> list[Batch]:
        assigned = choose_writers(self._families, parts, self._bytes_assigned)
        return [batch for writer, batch in assigned if writer == self._participants.rank]

    def _write_own(self, batches: list[Batch]) -> list[Written]:
        def read(names: Sequence[str], region: Region) -> Iterator[Any]:
            first, last = region[2:]
            return (self._entries[name].read(first, last) for name in names)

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
        final: list[Batch] = []
        temporary: list[Batch] = []
        for batch in batches:
            (temporary if self._needs_joining(batch.family, batch.region) else final).append(batch)
        files = self._writer.write(final, read) + self._writer.write(temporary, read)
        self._fingerprints.require_unchanged(self._families, files)
        return [written for written, _ in files]

    def _join(self, batches: list[Batch]) -> list[Written]:
        index = self._make_index()
        selections = [
            selection
            for number, begin, end, box in batches
            for selection in select(index, self._families[number].names[begin:end], box)
        ]
        places = {
            (name, selection.wanted): (selection, number)
            for selection in selections
            for number, name in enumerate(selection.names)
        }
        with contextlib.closing(Reader(self._folder, index)) as reader:
            reader.locate(selections)
            files = self._writer.write(
                batches, lambda names, box: (reader.chunks(*places[name, box]) for name in names)
            )
        return [written for written, _ in files]

    def _make_index(self) -> Index:
        spans: list[list[tuple[int, int, SavedPart]]] = [[] for _ in self._families]
        for file, _, batches in self._written:
            for number, begin, end, region in batches:
                spans[number].append((begin, end, SavedPart(file, region)))
        tensors: dict[str, Tensor] = {}
        for (names, tensor, _), own in zip(self._families, spans, strict=True):
            # Between two bounds, the tensors have their parts in the same files.
            bounds = sorted({0, len(names)}.union(*(span[:2] for span in own)))
            alike = [Tensor(tensor.dtype, tensor.shape, []) for _ in bounds[1:]]
            for begin, end, part in own:
                for each in alike[bisect_left(bounds, begin) : bisect_left(bounds, end)]:
                    each.parts.append(part)
            for (begin, end), each in zip(pairwise(bounds), alike, strict=True):
                tensors.update(dict.fromkeys(names[begin:end], each))
        return Index({each.name: each.file for each in self._written}, tensors, self._extra)


def save(
    path: Any, tensors: Any, strategy: Any, extra: Any, replace: Any, sync_op: Any
) -> background.SaveTask | None:
    with contextlib.ExitStack() as stack:
        work = _Save(stack.enter_context(Participants(strategy, "save_sharded")))
        background.wait_for_earlier(path, with_this_threads=True)
        abandoned = background.find_abandoned()
        work.read(path, tensors, extra, replace, None if sync_op else stack)
        task = None
        if sync_op:
            work.finish(stack.pop_all())
        else:
            task = background.SaveTask(path, partial(work.finish, stack.pop_all()))
    # Only now, so that this checkpoint is not lost too, and no other rank is left waiting.
    if abandoned:
        background.raise_failure(abandoned)
    return task
