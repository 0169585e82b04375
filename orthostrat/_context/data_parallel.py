"""The methods of ParallelContext that split a batch, and that broadcast the parameters."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, SupportsIndex

from orthostrat import _core
from orthostrat._core import Group, Layout, OrthogonalStrategy, ParallelContext
from orthostrat._errors import StrategyError
from orthostrat._placement import find_box, find_cell


def _require_group(group: object) -> None:
    if not isinstance(group, Group):
        raise TypeError(f"group must be a Group, not {type(group).__name__}")
    if not group.is_member():
        raise ValueError(f"this rank is not a member of {group!r}")


def batch_rows(
    context: ParallelContext, rows: SupportsIndex, group: Group | OrthogonalStrategy | Layout
) -> slice:
    if isinstance(rows, bool) or not hasattr(rows, "__index__"):
        raise TypeError(f"rows must be the number of rows, not {type(rows).__name__}")
    if (rows := operator.index(rows)) < 0:
        raise ValueError(f"rows must be at least 0, not {rows}")
    if isinstance(group, Layout):
        if "dp" not in group.names:
            raise StrategyError(f"{group!r} has no axis 'dp'; pass the group that splits the batch")
        degrees, coords = find_cell(("dp",), group, _core.get_rank())
    else:
        if isinstance(group, OrthogonalStrategy):
            group = group.group("dp")
        _require_group(group)
        degrees, coords = ((group.nranks,),), ((group.rank,),)
    if context.full_batch:
        return slice(0, rows)
    (start,), (count,) = find_box((rows,), degrees, coords)
    return slice(start, start + count)


class _Replica(NamedTuple):
    """One member's copy of a parameter."""

    signature: str
    """Its type, shape and device, which all members' copies must have in common."""
    address: int
    nbytes: int


def _describe_all(tensors: Sequence[Any], written: bool) -> list[_Replica]:
    replicas = []
    for index, tensor in enumerate(tensors):
        try:
            replicas.append(_Replica(*ParallelContext._describe_parameter(tensor, written)))
        except (TypeError, ValueError, BufferError, RuntimeError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"tensor {index} cannot be used: {error}") from None
    return replicas


def _compare(own: list[_Replica], first: list[_Replica]) -> None:
    for index, (here, there) in enumerate(zip(own, first, strict=False)):
        if here.signature != there.signature:
            raise ValueError(
                f"tensor {index} is {here.signature}, but the first member's is {there.signature}"
            )
    if len(own) != len(first):
        raise ValueError(f"there are {len(own)} tensors, but the first member has {len(first)}")


def _find_ties(own: list[_Replica], first: list[_Replica]) -> set[int]:
    """The tensors that lie within another. Any aliasing must be the same on the first member."""
    covered, end, widest = set(), 0, 0
    filled = (index for index, each in enumerate(own) if each.nbytes)
    for index in sorted(filled, key=lambda index: (own[index].address, -own[index].nbytes)):
        _, address, nbytes = own[index]
        offset = first[index].address - first[widest].address
        if address < end and address - own[widest].address != offset:
            raise ValueError(
                f"tensors {min(index, widest)} and {max(index, widest)} share memory, but the "
                "first member's do not share it in the same way"
            )
        if address + nbytes <= end:
            covered.add(index)
        else:
            end, widest = address + nbytes, index
    return covered


def _list_parameters(tensors: Iterable[Any], first_names: list[str]) -> list[Any]:
    if not isinstance(tensors, Mapping):
        return list(_core._require_order(tensors, "the tensors"))
    if first_names and tensors.keys() == set(first_names):
        return [tensors[name] for name in first_names]
    return list(tensors.values())


def _agree_on_parameters(tensors: Iterable[Any], group: Group) -> list[Any]:
    """The tensors to broadcast. If one is unfit, every member raises before any tensor changes."""
    is_named = isinstance(tensors, Mapping) and all(type(name) is str for name in tensors)
    first_names = group.broadcast_object(list(tensors) if is_named else [], 0)
    outcome: Exception | set[int] = set()
    try:
        listed = _list_parameters(tensors, first_names)
        own = _describe_all(listed, written=group.rank > 0)
    except (TypeError, ValueError) as error:
        own, outcome = [], error
    first = group.broadcast_object(own, 0)
    if not isinstance(outcome, Exception):
        try:
            _compare(own, first)
            outcome = _find_ties(own, first)
        except ValueError as error:
            outcome = error
    outcomes = group.all_gather_object(outcome)
    for rank, outcome in zip(group.ranks, outcomes, strict=True):
        if isinstance(outcome, Exception):
            raise type(outcome)(
                f"parameter_broadcast on group {group.name!r}: on rank {rank}, {outcome}"
            )
    tied = set.intersection(*outcomes)
    return [tensor for index, tensor in enumerate(listed) if index not in tied]


def broadcast_parameters(context: ParallelContext, tensors: Iterable[Any], group: Group) -> bool:
    _require_group(group)
    if context.is_set("parameter_broadcast") and not context.parameter_broadcast:
        return False
    if hasattr(tensors, "shape"):
        tensors = [tensors]
    for tensor in _agree_on_parameters(tensors, group):
        group.broadcast(tensor, 0)
    return True
