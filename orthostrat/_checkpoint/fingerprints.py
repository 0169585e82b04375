"""Checks that no tensor changes during a save, and that replicas are equal.

Each rank reads its tensors before it waits for any other, and what it writes later must match.
"""

from collections.abc import Iterable, Mapping

from orthostrat._checkpoint.entries import Entry
from orthostrat._checkpoint.index import Region
from orthostrat._checkpoint.participants import Participants, Shared
from orthostrat._checkpoint.parts import HeldPart
from orthostrat._checkpoint.writer import Written, fingerprint
from orthostrat._errors import CheckpointError


def _changed(name: str) -> CheckpointError:
    return CheckpointError(
        f"{name!r} changed during the save, so nothing was saved; leave the tensors alone until "
        "save_sharded returns, or save copies of them"
    )


def _find_difference(shared: Shared[dict[int, bytes]]) -> tuple[int, int, int] | None:
    """The number of a part that differs between replicas, and two ranks that differ."""
    first: dict[int, tuple[bytes, int]] = {}
    for theirs, ranks in shared:
        for number, found in theirs.items():
            expected, rank = first.setdefault(number, (found, ranks[0]))
            if found != expected:
                return number, rank, ranks[0]
    return None


class Fingerprints:
    def __init__(self, entries: Mapping[str, Entry]) -> None:
        self._entries = {name: each for name, each in entries.items() if each.first < each.last}
        self._of_entries = {name: self._read_entry(name) for name in self._entries}
        self._of_parts: dict[tuple[str, Region], bytes] = {}
        self._divided: set[str] = set()
        """Entries of several parts, whose bounds are known only after the first exchange."""

    def compare_replicas(self, participants: Participants, parts: list[HeldPart]) -> None:
        def list_replicas() -> dict[int, bytes]:
            held = {n: part for n, part in enumerate(parts) if participants.rank in part.holders}
            self._of_parts = {part[:2]: self._read_part(*part[:2]) for part in held.values()}
            return {n: self._of_parts[part[:2]] for n, part in held.items() if part.holders[1:]}

        def refuse() -> None:
            raise CheckpointError(
                f"{name!r} differs between ranks {one} and {other}, which its placement makes "
                "replicas; name the axis that cuts it, or give each rank's tensor a name of its "
                "own. If it is a buffer such as BatchNorm's, copy it with broadcast_parameters "
                "first. No other thread may change it"
            )

        if difference := _find_difference(participants.share(list_replicas)):
            number, one, other = difference
            name = parts[number].name
            participants.share(lambda: self._read_again(self._entries.keys() & {name}))
            participants.run_locally(refuse)

    def require_unchanged(self, written: Written) -> None:
        for (name, region), (_, saved) in written.parts.items():
            if saved != self._of_parts[name, region]:
                raise _changed(name)
        # Reading once more catches a change that was under way from the start. That is cheap only
        # for tensors that need no copying.
        self._read_again(
            name
            for name, entry in self._entries.items()
            if entry.memory.is_plain or name in self._divided
        )

    def _read_entry(self, name: str) -> bytes:
        entry = self._entries[name]
        return fingerprint(entry.read(entry.first, entry.last))

    def _read_part(self, name: str, region: Region) -> bytes:
        entry = self._entries[name]
        if region[2:] == (entry.first, entry.last):
            return self._of_entries[name]
        self._divided.add(name)
        return fingerprint(entry.read(*region[2:]))

    def _read_again(self, names: Iterable[str]) -> None:
        for name in names:
            if self._read_entry(name) != self._of_entries[name]:
                raise _changed(name)
