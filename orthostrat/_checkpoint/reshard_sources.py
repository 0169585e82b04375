"""Checks that the source of a Reshard has only one value for each element that the target wants."""

from collections.abc import Collection, Mapping

from orthostrat._checkpoint.entries import Entry
from orthostrat._checkpoint.fingerprints import Fingerprints
from orthostrat._checkpoint.participants import Participants
from orthostrat._checkpoint.parts import Family
from orthostrat._errors import CheckpointError


def _refuse_tie(one: str, other: str, fault: str) -> CheckpointError:
    return CheckpointError(
        f"{one!r} and {other!r} are one tensor in the target, but {fault} in the source; untie "
        "them, or leave one of the names out of the source"
    )


class RepeatedSources:
    """The wanted tensors that the source has twice: as replicas, or as both names of a tie."""

    def __init__(
        self, families: list[Family], wanted: Collection[str], ties: Collection[tuple[str, str]]
    ) -> None:
        self._ties, self._tied = sorted(ties), {name for tie in ties for name in tie}
        self._families: list[Family] = []
        cuts = {}
        for family in families:
            has_replicas = any(len(part.holders) > 1 for part in family.parts)
            repeated = wanted if has_replicas else self._tied
            if names := [name for name in family.names if name in repeated]:
                self._families.append(family._replace(names=names))
            for name in self._tied.intersection(names):
                cuts[name] = family.tensor.dtype, {part.region for part in family.parts}
        for one, other in self._ties:
            if cuts[one] != cuts[other]:
                raise _refuse_tie(one, other, "differ in their types or cuts")

    def compare(self, participants: Participants, entries: Mapping[str, Entry]) -> None:
        families, fingerprints = self._families, Fingerprints({})

        def read() -> None:
            nonlocal fingerprints
            names = (name for family in families for name in family.names if name in entries)
            fingerprints = Fingerprints({name: entries[name] for name in names})

        if not families:
            return
        participants.share(read)
        fingerprints.compare_replicas(participants, families)
        values: dict[str, dict[object, int]] = {name: {} for name in self._tied}
        for found, _ in participants.share(lambda: fingerprints.list_parts(families, self._tied)):
            for (name, region), fingerprint in found.items():
                values[name][region] = fingerprint
        for one, other in self._ties:
            if values[one] != values[other]:
                raise participants.on_all_ranks(_refuse_tie(one, other, "have different values"))
