"""Checks that no tensor changes during a save, and that replicas are equal.

Each rank reads its tensors before it waits for any other, and what it writes later must match.
"""

import hashlib
from array import array
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import TypeVar

from orthostrat import _core
from orthostrat._checkpoint.entries import Entry
from orthostrat._checkpoint.index import Region
from orthostrat._checkpoint.participants import Participants, Shared
from orthostrat._checkpoint.parts import Family
from orthostrat._checkpoint.writer import Written
from orthostrat._errors import CheckpointError

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


def _changed(name: str) -> CheckpointError:
    return CheckpointError(
        f"{name!r} changed during the save, so nothing was saved; leave the tensors alone until "
        "save_sharded returns, or save copies of them"
    )


def _find_difference(shared: Shared[Mapping[_Key, _Value]]) -> _Key | None:
    """A key whose value differs between ranks."""
    first: dict[_Key, _Value] = {}
    for theirs, _ in shared:
        for key, found in theirs.items():
            if found != first.setdefault(key, found):
                return key
    return None


def _require_equal(names: Sequence[str], found: list[int], expected: list[int]) -> None:
    if found != expected:
        raise _changed(next(n for n, a, b in zip(names, found, expected, strict=True) if a != b))


class Fingerprints:
    def __init__(self, entries: Mapping[str, Entry]) -> None:
        self._entries = entries
        names = [name for name, each in entries.items() if each.first < each.last]
        self._of_entries = dict(zip(names, self._read_entries(names), strict=True))
        self._of_parts: dict[tuple[int, Region], list[int]] = {}
        """For each family's number and region that this rank holds, those of its tensors."""
        self._divided: set[str] = set()
        """Entries of several parts, whose bounds are known only after the first exchange."""

    def find_difference(
        self, participants: Participants, families: list[Family]
    ) -> tuple[str, dict[int, int]] | None:
        """A tensor whose replicas differ, and the fingerprint on each rank that holds that part."""

        def list_replicas() -> Mapping[tuple[int, int], bytes]:
            digests = {}
            for number, (names, _, parts) in enumerate(families):
                for place, (region, holders) in enumerate(parts):
                    if participants.rank in holders:
                        found = self._of_parts[number, region] = self._read_parts(names, region)
                        if len(holders) > 1:
                            digests[number, place] = hashlib.sha256(array("Q", found)).digest()
            return digests

        def list_suspects() -> Mapping[str, int]:
            found = self._of_parts.get((number, families[number].parts[place].region))
            return dict(zip(families[number].names, found, strict=True)) if found else {}

        if not (difference := _find_difference(participants.share(list_replicas))):
            return None
        number, place = difference
        suspects = participants.share(list_suspects)
        name = _find_difference(suspects)
        assert name is not None
        found = ((rank, each[name]) for each, ranks in suspects if each for rank in ranks)
        return name, dict(sorted(found))

    def compare_replicas(self, participants: Participants, families: list[Family]) -> None:
        def refuse() -> None:
            raise CheckpointError(
                f"{name!r} differs between ranks {one} and {other}, which its entries make "
                "replicas. If it is a buffer such as BatchNorm's, name it on one rank only. If it "
                "is cut, say so with a placement or a Part. If these are different tensors, as on "
                "two stages, give them different names. No other thread may change it"
            )

        if difference := self.find_difference(participants, families):
            name, by_rank = difference
            one = min(by_rank)
            other = next(rank for rank in by_rank if by_rank[rank] != by_rank[one])
            participants.share(lambda: self._read_again([name] * (name in self._of_entries)))
            participants.run_locally(refuse)

    def list_parts(
        self, families: list[Family], names: Container[str]
    ) -> dict[tuple[str, Region], int]:
        """Those of this rank's parts of these tensors. Call it after comparing the replicas."""
        return {
            (name, region): fingerprint
            for (number, region), found in self._of_parts.items()
            for name, fingerprint in zip(families[number].names, found, strict=True)
            if name in names
        }

    def require_unchanged(
        self, families: list[Family], files: Iterable[tuple[Written, list[int]]]
    ) -> None:
        for written, saved in files:
            names, expected = [], []
            for number, begin, end, region in written.batches:
                names += families[number].names[begin:end]
                expected += self._of_parts[number, region][begin:end]
            _require_equal(names, saved, expected)
        # Reading once more catches a change that was under way from the start. That is cheap only
        # for tensors that need no copying.
        self._read_again(
            [
                name
                for name in self._of_entries
                if self._entries[name].memory.is_plain or name in self._divided
            ]
        )

    def _read_entries(self, names: list[str]) -> list[int]:
        entries = map(self._entries.__getitem__, names)
        return _core._fingerprints(each.read(each.first, each.last) for each in entries)

    def _read_parts(self, names: list[str], region: Region) -> list[int]:
        """This rank holds the same range of all tensors of a family."""
        entry = self._entries[names[0]]
        if region[2:] == (entry.first, entry.last):
            return list(map(self._of_entries.__getitem__, names))
        self._divided.update(names)
        return _core._fingerprints(self._entries[name].read(*region[2:]) for name in names)

    def _read_again(self, names: list[str]) -> None:
        expected = list(map(self._of_entries.__getitem__, names))
        _require_equal(names, self._read_entries(names), expected)
