"""`clip_grad_norm_`: clips by the norm of a model that is spread over ranks in any way.

The ranks plan once which of them counts each element, as a save chooses who writes it. A later call
is one all-reduce, which also tells whether all ranks have found their entries in the same plan.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from orthostrat import Group, Layout, MismatchError, OrthogonalStrategy, _job, new_group
from orthostrat._checkpoint.entries import Cell, Entry
from orthostrat._checkpoint.participants import Participants
from orthostrat._checkpoint.parts import Family, choose_writers, find_family, share_holdings
from orthostrat.torch._devices import is_capturing
from orthostrat.torch._optimizer import norms
from orthostrat.torch._optimizer.gradients import (
    Gradient,
    distinct,
    find_tied_names,
    read_gradients,
)
from orthostrat.torch._optimizer.sharded import ShardedOptimizer, open_optimizers
from orthostrat.torch._optimizer.shards import Piece

_MOST_PLANS = 16
_MOST_DISAGREEMENT = 0.01
"""Between replicas, as a share of the sum of squares. GPU kernels need not round alike on each."""
_CPU = torch.device("cpu")

Gradients = Mapping[str, Gradient]


class _Plan(NamedTuple):
    key: list[Any]
    counted: list[tuple[str, int, int]]
    """The ranges of elements that this rank counts."""

    def sum_squares(self, gradients: Gradients, device: torch.device) -> Tensor:
        own = (gradients[name].select(first, last) for name, first, last in self.counted)
        return norms.sum_squares((each for each in own if each is not None), device)


def _key_of(gradients: Gradients) -> list[Any]:
    return [
        (name, g.entry.cell, g.span, g.first, g.last, g.is_flat) for name, g in gradients.items()
    ]


def _join_names(sets: Iterable[list[str]]) -> dict[str, str]:
    """Maps names that any rank has tied, also by way of other names, to one of them."""
    joined: dict[str, set[str]] = {}
    for names in sets:
        union = set(names).union(*(joined.get(name, ()) for name in names))
        joined.update(dict.fromkeys(union, union))
    return {name: min(union) for name, union in joined.items()}


def _refuse_unreduced(gradients: Gradients) -> None:
    for optimizer in open_optimizers:
        pieces = optimizer._piece_of() if optimizer._group.nranks > 1 else {}
        for name, each in gradients.items():
            if each.parameter in pieces and not each.is_flat:
                raise ValueError(
                    f"a ShardedOptimizer holds {name!r}, so its .grad has not been reduced; pass "
                    "that optimizer as optimizer=, or close() it"
                )


def _compare_replicas(
    participants: Participants, families: list[Family], gradients: Gradients
) -> None:
    """Refuses gradients whose norm depends on which replica is counted."""

    def measure() -> dict[tuple[str, int], float]:
        if is_capturing([each.parameter.device for each in gradients.values()]):
            return {}
        found = {}
        for names, _, parts in families:
            for number, (region, holders) in enumerate(parts):
                for name in names if participants.rank in holders else ():
                    own = gradients[name].select(region.first, region.last)
                    squares = 0 if own is None else norms.sum_squares([own], _CPU)
                    found[name, number] = float(squares)
        return found

    if all(len(part.holders) == 1 for family in families for part in family.parts):
        return
    measured: dict[tuple[str, int], list[tuple[float, int]]] = {}
    for found, ranks in participants.share(measure):
        for key, squares in found.items():
            if math.isfinite(squares):  # A GradScaler's first steps overflow.
                measured.setdefault(key, []).append((squares, ranks[0]))
    spreads = {key: max(each)[0] - min(each)[0] for key, each in measured.items()}
    if sum(spreads.values()) > _MOST_DISAGREEMENT * sum(max(each)[0] for each in measured.values()):
        key = max(spreads, key=spreads.__getitem__)
        (low, one), (high, other) = min(measured[key]), max(measured[key])
        raise participants.on_all_ranks(
            MismatchError(
                f"clip_grad_norm_: the gradient of {key[0]!r} has the norm {low**0.5:.4g} on rank "
                f"{one}, but {high**0.5:.4g} on rank {other}, which its entries make replicas. "
                "Reduce the gradients first. If it is cut, say so with a placement or a Part. If "
                "these are different tensors, give them different names"
            )
        )


def _choose_counted(
    participants: Participants, gradients: Gradients, common: Mapping[str, str]
) -> list[tuple[str, int, int]]:
    own_names = {common.get(name, name): name for name in gradients}

    def describe() -> dict[str, Entry]:
        cells: dict[Cell, Cell] = {}
        entries = {}
        for name, own in own_names.items():
            each = gradients[own]
            cell = each.entry.cell._replace(is_flat=each.is_flat)
            entries[name] = each.entry._replace(
                first=each.first, last=each.last, cell=cells.setdefault(cell, cell)
            )
        return entries

    holdings = share_holdings(participants, describe)
    families = participants.run_locally(lambda: list(map(find_family, holdings)))
    _compare_replicas(participants, families, {n: gradients[own] for n, own in own_names.items()})
    parts = [(n, part) for n, family in enumerate(families) for part in family.parts]
    return [
        (own_names[name], batch.region.first, batch.region.last)
        for rank, batch in choose_writers(families, parts, Counter())
        if rank == participants.rank
        for name in families[batch.family].names[batch.begin : batch.end]
    ]


class _Plans:
    """The plans of one set of ranks, which all of them number alike."""

    def __init__(self) -> None:
        self._plans: list[_Plan] = []
        self._group: Group | None = None
        self._device = _CPU

    def sum_squares(self, gradients: Gradients | None) -> Tensor | None:
        """Returns None on all ranks unless all have the same plan for their entries."""
        if not self._plans:
            return None
        key = None if gradients is None else _key_of(gradients)
        numbers = range(len(self._plans), 0, -1)
        number = next((n for n in numbers if self._plans[n - 1].key == key), 0)
        sums = torch.zeros(3, dtype=torch.float64, device=self._device)
        if number and gradients is not None:
            sums[0] = self._plans[number - 1].sum_squares(gradients, self._device)
        sums[1].fill_(number)
        sums[2].fill_(number**2)
        if self._group:
            self._group.all_reduce(sums)
        if self._group and number and not is_capturing([self._device]):
            total, squared = sums[1:].tolist()
            if total**2 != squared * self._group.nranks:  # Not all numbers are equal.
                return None
        return sums[0] if number else None

    def add(
        self, participants: Participants, gradients: Gradients | Exception, max_norm: Any
    ) -> Tensor:
        """Plans for these entries, and returns their sum of squares."""

        def describe() -> tuple[list[list[str]], float, set[bool], bool]:
            if isinstance(gradients, Exception):
                raise gradients
            _refuse_unreduced(gradients)
            parameters = [each.parameter for each in gradients.values()]
            are_trainable = {
                isinstance(p, torch.nn.Parameter) or p.requires_grad or p.grad is not None
                for p in parameters
            }
            has_gpu = any(each.is_cuda for each in parameters)
            return find_tied_names(gradients), max_norm, are_trainable, has_gpu

        shared = participants.share(describe)
        assert not isinstance(gradients, Exception)
        ties, _, are_trainable, have_gpus = zip(*(each for each, _ in shared), strict=True)
        limits = [(each[1], ranks) for each, ranks in shared]
        participants.require_same(limits, "passed different values as max_norm")
        if set().union(*are_trainable) == {False}:
            raise participants.on_all_ranks(
                ValueError(
                    "no entry is a parameter or has a gradient; the tensors of state_dict() are "
                    "detached, so make the entries from named_parameters()"
                )
            )
        common = _join_names(names for each in ties for names in each)
        plan = _Plan(_key_of(gradients), _choose_counted(participants, gradients, common))
        self._plans = [*self._plans, plan] if len(self._plans) < _MOST_PLANS else [plan]
        devices = (each.parameter.device for each in gradients.values() if each.parameter.is_cuda)
        self._device = next(devices) if all(have_gpus) else _CPU
        squares = plan.sum_squares(gradients, self._device)
        if len(participants.ranks) > 1:
            self._group = self._group or new_group(participants.ranks, channel="clip_grad_norm_")
            self._group.all_reduce(squares)
        return squares


def _list_optimizers(optimizer: Any) -> Sequence[ShardedOptimizer]:
    given = optimizer if isinstance(optimizer, list | tuple) else [optimizer] * bool(optimizer)
    for each in given:
        if not isinstance(each, ShardedOptimizer):
            raise TypeError(
                f"optimizer must be a ShardedOptimizer, not {type(each).__name__}; any other "
                "optimizer uses .grad, and need not be passed"
            )
    return given


@torch.no_grad()
def clip_grad_norm_(
    parameters: Mapping[str, Any],
    max_norm: float,
    strategy: OrthogonalStrategy | Layout,
    *,
    optimizer: ShardedOptimizer | Sequence[ShardedOptimizer] | None = None,
) -> Tensor:
    """Clip the gradients of a dict of entries by the 2-norm of the whole model, and return it.

    Each element counts once, however many ranks or names hold it. Every rank of the strategy calls
    it, once the replicas' gradients are equal. Given a ShardedOptimizer, or a list of them, it
    clips the reduced gradients that the next `step()` uses.
    """
    optimizers = _list_optimizers(optimizer)
    participants = Participants(strategy, "clip_grad_norm_", runs_alone_if_dry=True)
    pieces: dict[Tensor, Piece] = {}
    for each in optimizers:
        each._reduce()
        pieces |= each._piece_of()
    gradients: dict[str, Gradient] = {}
    failure = None
    try:
        if not (max_norm := float(max_norm)) >= 0:
            raise ValueError(f"max_norm must be at least 0, not {max_norm}")
        gradients = read_gradients(parameters, participants.layout, pieces)
    except (TypeError, ValueError) as error:
        failure = error  # Planning raises it on every rank.
    if len(participants.ranks) == participants.layout.size:
        key = "clip_grad_norm_", *participants.ranks
        plans = _job.checkpoint_channels().setdefault(key, _Plans())
        if (squares := plans.sum_squares(None if failure else gradients)) is None:
            with participants:
                squares = plans.add(participants, failure or gradients, max_norm)
    elif failure:
        raise failure
    else:  # A rank of a dry job has no peers to plan with.
        own = (each.values for each in distinct(gradients.values()))
        squares = norms.sum_squares((each for each in own if each is not None), _CPU)
    norm: Tensor = squares.sqrt()
    norms.clip((t for each in distinct(gradients.values()) for t in each.scaled), max_norm, norm)
    for each in optimizers:
        each._keep_reduced()
    tensors = [each.parameter for each in gradients.values()]
    is_double = any(each.dtype == torch.float64 for each in tensors)
    device = tensors[0].device if tensors else norm.device
    return norm.to(device, torch.float64 if is_double else torch.float32)
