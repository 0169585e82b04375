"""`compare_replicas`: the check of replicas that a save makes, by itself."""

from typing import Any

from orthostrat import _core
from orthostrat._checkpoint.entries import Entry, read_entries
from orthostrat._checkpoint.fingerprints import Fingerprints
from orthostrat._checkpoint.participants import CheckpointMismatchError, Participants
from orthostrat._checkpoint.parts import find_family, share_holdings
from orthostrat._errors import CheckpointError, MismatchError
from orthostrat._text import format_ranks


def _refuse(name: str, by_rank: dict[int, int]) -> MismatchError:
    alike: dict[int, list[int]] = {}
    for rank, fingerprint in by_rank.items():
        alike.setdefault(fingerprint, []).append(rank)
    one, other, *more = map(format_ranks, alike.values())
    error = MismatchError(
        f"compare_replicas: {name!r} differs between {one} and {other}{', and more' * bool(more)}, "
        "which its entries make replicas"
    )
    error.culprits = _core._blame(by_rank)
    return error


def compare(tensors: Any, strategy: Any) -> None:
    fingerprints = Fingerprints({})

    def describe() -> dict[str, Entry]:
        nonlocal fingerprints
        entries = read_entries(tensors, participants, is_written=False)
        fingerprints = Fingerprints(entries)
        return entries

    with Participants(strategy, "compare_replicas", runs_alone_if_dry=True) as participants:
        holdings = share_holdings(participants, describe)
        if len(participants.ranks) == 1:
            return
        try:
            families = list(map(find_family, holdings))
        except CheckpointError as error:
            raise participants.on_all_ranks(CheckpointMismatchError(*error.args)) from None
        if difference := fingerprints.find_difference(participants, families):
            raise participants.on_all_ranks(_refuse(*difference))
