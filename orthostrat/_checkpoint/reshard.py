"""`Reshard`: checks that two layouts describe the same tensors. csrc/checkpoint/reshard plans."""

import contextlib
import itertools
import threading
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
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
from orthostrat._checkpoint.participants import Participants
from orthostrat._checkpoint.parts import Family, HeldPart, find_family, share_holdings
from orthostrat._checkpoint.reshard_sources import RepeatedSources
from orthostrat._checkpoint.safetensors import TYPES
from orthostrat._core import Group, Layout, OrthogonalStrategy
from orthostrat._errors import BackendError, CheckpointError, StrategyError

_SIDES = ("source", "target")
_CPU = -1

_open_numbers: dict[int, object] = {}
"""Of the Reshards of which this is the first rank. Such a number names a channel."""


class _Pair(NamedTuple):
    """Tensors that are cut alike in the source, and alike in the target."""

    names: list[str]
    dtypes: list[tuple[str, int]]
    """The name and size of each side's."""
    parts: tuple[list[HeldPart], list[HeldPart]]


def _read_layout(given: Any, side: str) -> Layout:
    layout = getattr(given, "layout", given)
    if not isinstance(layout, Layout):
        raise TypeError(
            f"{side}_layout must be an OrthogonalStrategy or a Layout, not {type(given).__name__}"
        )
    return layout


@contextlib.contextmanager
def _naming(side: str) -> Iterator[None]:
    """Says in a refusal which side it is about."""
    try:
        yield
    except (TypeError, ValueError) as error:
        error.args = (f"in the {side}, {error}",)
        raise


def _find_copies(targets: Mapping[str, Entry], sources: Collection[str]) -> dict[str, str]:
    """For each target that is filled through another name, to which it is tied, that name."""
    copies: dict[str, str] = {}
    for names in find_ties(targets):
        first, *others = sorted(names, key=lambda name: (name not in sources, name))
        copies |= dict.fromkeys(others, first)
    return copies


def _require_sources(targets: dict[str, Entry], sources: Collection[str]) -> None:
    for name in drop_tied(targets, sources):
        if name not in sources:
            hint = suggest_name(name, sources)
            raise CheckpointError(f"the target wants {name!r}, which the source lacks{hint}")


def _make_pair(
    names: list[str], source: Family, target: Family, skipping: Collection[int], cast: bool
) -> _Pair:
    have, want = source.tensor, target.tensor
    if have.shape != want.shape:
        raise CheckpointError(
            f"{names[0]!r} has the full shape {want.shape} in the target, but {have.shape} in the "
            "source"
        )
    with _naming("target"):
        require_type(names[0], want.dtype, have.dtype, "the source", cast)
    held = [HeldPart(region, sorted(ranks)) for region, ranks in source.parts]
    wanted = [HeldPart(region, sorted({*ranks} - {*skipping})) for region, ranks in target.parts]
    dtypes = [(each.dtype, TYPES[each.dtype].size) for each in (have, want)]
    return _Pair(names, dtypes, (held, wanted))


def _pair_up(
    sources: list[Family], targets: list[Family], skipping: Mapping[str, list[int]], cast: bool
) -> list[_Pair]:
    """`skipping` has the ranks on which a target is filled through another name."""
    family_of = {name: number for number, family in enumerate(sources) for name in family.names}
    pairs = []
    for target in targets:
        alike: dict[tuple[int, tuple[int, ...]], list[str]] = {}
        for name in filter(family_of.__contains__, target.names):
            alike.setdefault((family_of[name], tuple(skipping.get(name, ()))), []).append(name)
        for (number, ranks), names in alike.items():
            pairs.append(_make_pair(names, sources[number], target, ranks, cast))
    return pairs


def _choose_device(entries: Collection[Entry]) -> int:
    """The GPU that holds most of the elements, or else the CPU."""
    elements: Counter[int] = Counter()
    for entry in entries:
        elements[entry.memory.arrangement[0]] += entry.last - entry.first
    del elements[_CPU]
    return max(elements, key=elements.__getitem__, default=_CPU)


def _describe(entries: Mapping[str, Entry]) -> dict[str, object]:
    return {name: (each.cell, each.first, each.last) for name, each in entries.items()}


class Reshard:
    """Moves tensors from one layout to another, in memory.

    `source` and `target` map names to entries, as for `save_sharded`. Every rank of either layout
    makes, runs and closes it, and passes `{}` for a side that it is not on. `cast` converts between
    float types.
    """

    __module__ = "orthostrat"

    received_bytes: int
    """The tensor data that one run brings this rank from others, as it travels."""
    sent_bytes: int
    """The same for what this rank sends."""

    def __init__(
        self,
        source: Mapping[str, Any],
        source_layout: OrthogonalStrategy | Layout,
        target: Mapping[str, Any],
        target_layout: OrthogonalStrategy | Layout,
        *,
        cast: bool = False,
    ) -> None:
        self._layouts = _read_layout(source_layout, "source"), _read_layout(target_layout, "target")
        ranks = sorted({*self._layouts[0].ranks, *self._layouts[1].ranks})
        self._everyone = Layout({"ranks": len(ranks)}, ranks)
        self._given = [
            dict(each) if isinstance(each, Mapping) else each for each in (source, target)
        ]
        self._lock = threading.Lock()
        self._number: int | None = None
        self._group: Group | None = None
        self._transfers: _core._Transfers | None = None
        self._uncompared: RepeatedSources | None = None
        try:
            with Participants(self._everyone, "Reshard") as participants:
                self._rank = participants.rank
                self._make(participants, cast)
        except BaseException:
            self.close()
            raise

    def run(self) -> None:
        """Copies the source's current values, and returns when this rank's target has them."""
        entries: list[dict[str, Entry]] = []
        tensors: list[tuple[Any, ...]] = []

        def prepare() -> str:
            participants.identity = CallIdentity(self._channel)
            if not is_free:
                raise BackendError("this Reshard is already running, on another thread")
            if not self._transfers:
                raise ValueError("this Reshard is closed")
            entries.extend([self._read(0), self._read(1)])
            self._require_unchanged(entries)
            tensors.extend(self._check(self._transfers, entries))
            return self._channel

        is_free = self._lock.acquire(blocking=False)
        try:
            with Participants(self._everyone, "Reshard.run") as participants:
                participants.require_same(participants.share(prepare), "ran different Reshards")
                self._compare_sources(participants, entries[0])
            self._copy(tensors)
        finally:
            if is_free:
                self._lock.release()

    def close(self) -> None:
        """Ends its communicator, and lets go of its scratch memory and of the tensors."""
        if not self._lock.acquire(blocking=False):
            raise BackendError("this Reshard cannot be closed while it runs")
        try:
            if self._group:
                self._group.close()
        finally:
            if self._number is not None:
                del _open_numbers[self._number]
            self._number = self._group = self._transfers = None
            self._given = []
            self._lock.release()

    def __enter__(self) -> "Reshard":
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self.close()

    def _compare_sources(self, participants: Participants, entries: dict[str, Entry]) -> None:
        """Only the first run does. Before it, the tensors need have no values."""
        if self._uncompared:
            self._uncompared.compare(participants, entries)
            self._uncompared = None

    def _copy(self, tensors: list[tuple[Any, ...]]) -> None:
        assert self._transfers
        self._transfers.run(tensors[0], tensors[1], self._group)

    def _read(self, side: int) -> dict[str, Entry]:
        layout, given = self._layouts[side], self._given[side]
        with _naming(_SIDES[side]):
            entries = read_entries(given, layout, is_written=side == 1)
        if entries and self._rank not in layout:
            raise StrategyError(
                f"the {_SIDES[side]} has {next(iter(entries))!r} on rank {self._rank}, which its "
                "layout lacks; pass {} there"
            )
        return entries

    def _make(self, participants: Participants, cast: object) -> None:
        entries: list[dict[str, Entry]] = []

        def list_arguments() -> dict[str, object]:
            forms = [(each.names, each.degrees, tuple(each.ranks)) for each in self._layouts]
            participants.identity = CallIdentity(repr([form[:2] for form in forms]))
            entries.extend([self._read(0), self._read(1)])
            return {"source_layout": forms[0], "target_layout": forms[1], "cast": bool(cast)}

        def find_families(side: int) -> list[Family]:
            holdings = share_holdings(participants, lambda: entries[side])
            with _naming(_SIDES[side]):
                return participants.run_locally(lambda: list(map(find_family, holdings)))

        def list_copies() -> dict[str, str]:
            self._source_names = {name for family in sources for name in family.names}
            _require_sources(entries[1], self._source_names)
            self._copies = _find_copies(entries[1], self._source_names)
            return self._copies

        arguments = participants.share(list_arguments)
        participants.require_same(arguments, "passed different arguments to Reshard")
        sources, targets = find_families(0), find_families(1)
        if sources and not targets:
            raise CheckpointError("the target is empty on every rank, so a run would move nothing")
        skipping: dict[str, list[int]] = {}
        ties: set[tuple[str, str]] = set()
        for copies, ranks in participants.share(list_copies):
            for name, first in copies.items():
                skipping.setdefault(name, []).extend(ranks)
                if name in self._source_names:
                    ties.add((first, name))
        pairs = participants.run_locally(lambda: _pair_up(sources, targets, skipping, bool(cast)))
        wanted = {name for pair in pairs for name in pair.names}
        self._uncompared = participants.run_locally(lambda: RepeatedSources(sources, wanted, ties))
        self._forms = list(map(_describe, entries))
        self._prepare_rounds(participants, pairs, entries)

    def _plan(self, pairs: list[_Pair]) -> _core._Transfers:
        """Also numbers this rank's tensors of each side, in `_names`."""
        self._names: tuple[list[str], list[str]] = [], []
        families = []
        for names, dtypes, parts in pairs:
            held = [any(self._rank in part.holders for part in side) for side in parts]
            if any(held):
                families.append(
                    (len(names), *zip(dtypes, map(len, self._names), parts, strict=True))
                )
                for own in itertools.compress(self._names, held):
                    own.extend(names)
        return _core._Transfers(self._rank, families)

    def _prepare_rounds(
        self, participants: Participants, pairs: list[_Pair], entries: list[dict[str, Entry]]
    ) -> None:
        device = _CPU

        def list_needs() -> tuple[bool, int, int]:
            nonlocal device
            self._transfers = plan = self._plan(pairs)
            device = _choose_device([entries[s][name] for s in (0, 1) for name in self._names[s]])
            return device != _CPU, plan.count_rounds(False), plan.count_rounds(True)

        def allocate() -> int | None:
            assert self._transfers
            self._transfers.allocate(rounds if self._rank in members else 0, device, is_on_device)
            self._check(self._transfers, entries)
            if self._rank == participants.ranks[0]:
                own = object()
                self._number = next(
                    n for n in itertools.count() if _open_numbers.setdefault(n, own) is own
                )
            return self._number

        # A rank that neither sends nor receives may have no device, and so stays out of the group.
        needs = [(need, ranks) for need, ranks in participants.share(list_needs) if need[1]]
        members = sorted(rank for _, ranks in needs for rank in ranks)
        is_on_device = all(need[0] for need, _ in needs)
        rounds = max((need[2 if is_on_device else 1] for need, _ in needs), default=0)
        self._channel = f"reshard {participants.ranks[0]}.{participants.share(allocate)[0][0]}"
        if self._rank in members:
            self._group = _core.new_group(members, channel=self._channel)
        assert self._transfers
        self.received_bytes = self._transfers.received_bytes
        self.sent_bytes = self._transfers.sent_bytes

    def _require_unchanged(self, entries: list[dict[str, Entry]]) -> None:
        advice = "since this Reshard was made; make a new one"
        for side, before, now in zip(_SIDES, self._forms, map(_describe, entries), strict=True):
            if now != before:
                name = next(name for name in before | now if before.get(name) != now.get(name))
                raise CheckpointError(
                    f"{name!r} of the {side} has changed its shape, type or place {advice}"
                )
        if changed := self._copies.items() ^ _find_copies(entries[1], self._source_names).items():
            raise CheckpointError(f"{min(changed)[0]!r} of the target was tied or untied {advice}")

    def _check(
        self, transfers: _core._Transfers, entries: list[dict[str, Entry]]
    ) -> list[tuple[Any, ...]]:
        """Returns the tensors of each side as C takes them, unless a run would spoil one."""
        tensors = [
            tuple(
                (each.memory, each.offset, each.first, each.last, each.cell.shape)
                for each in map(own.__getitem__, names)
            )
            for own, names in zip(entries, self._names, strict=True)
        ]
        if overlap := transfers.check(tensors[0], tensors[1]):
            target, side, other = overlap
            raise ValueError(
                f"{self._names[1][target]!r} of the target shares memory with "
                f"{self._names[side][other]!r} of the {_SIDES[side]}; give it memory of its own"
            )
        return tensors
