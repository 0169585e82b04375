"""`ShardedOptimizer.entries`: the optimizer's state as entries of a checkpoint.

An optimizer makes its state in its first step, but a load fills only tensors that exist. So each
parameter gets tensors to load into, which from then on are its state.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from orthostrat._checkpoint.entries import FlatPart, Part
from orthostrat._interop.torch_memory import memory_order, permuted
from orthostrat.torch._optimizer.elementwise import name_of
from orthostrat.torch._optimizer.shards import ParameterFinder, Piece, offset_in

_STARTS_FROM_ZEROS = frozenset(
    getattr(torch.optim, name)
    for name in ("Adadelta", "Adam", "AdamW", "Adamax", "RAdam", "RMSprop")
)
"""Their first step is the same on a state of zeros as on none."""
_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64}
_SAMPLE_SHAPE = (7,)

State = dict[str, Any]


class Field(NamedTuple):
    """One value in a parameter's state."""

    example: Any
    is_elementwise: bool

    def zeros(self, count: int) -> Tensor:
        if not isinstance(self.example, Tensor):
            return torch.zeros((), dtype=_NUMBERS[type(self.example)], device="cpu")
        return self.example.new_zeros(count if self.is_elementwise else self.example.shape)

    def fits(self, value: Any, tensor: Tensor) -> bool:
        if not isinstance(self.example, Tensor):
            return type(value) is type(self.example)
        # load_state_dict gives a scalar the type of its parameter.
        is_alike = isinstance(value, Tensor) and value.shape == tensor.shape
        return is_alike and (value.dtype == tensor.dtype or not self.is_elementwise)


def _refuse(optimizer_class: Callable[..., Optimizer], reason: str) -> ValueError:
    return ValueError(
        f"entries: {name_of(optimizer_class)} {reason}, which no entry can hold; save each rank's "
        "state_dict() instead"
    )


def _list_fields(
    optimizer_class: Callable[..., Optimizer], state: State, shape: tuple[int, ...]
) -> dict[str, Field]:
    fields = {}
    for key, value in state.items():
        if isinstance(value, Tensor):
            fields[key] = Field(value, value.shape == shape)
        elif type(value) in _NUMBERS:
            fields[key] = Field(value, False)
        elif value is not None:
            raise _refuse(optimizer_class, f"keeps a {type(value).__name__} as its state {key!r}")
    return fields


class _Slots:
    """The tensors that entries name for one piece. They stay the same objects for good."""

    def __init__(self, starts_from_zeros: bool) -> None:
        self.fields: dict[str, Field] = {}
        self.tensors: dict[str, Tensor] = {}
        self.started = None if starts_from_zeros else torch.tensor(False, device="cpu")
        """Whether the tensors hold a state. If not, the optimizer is left to make its own."""
        self._seen: State | None = None

    def add(self, fields: Mapping[str, Field], count: int, state: State) -> None:
        for key, field in fields.items():
            if key not in self.fields:
                value = state.get(key) if field.is_elementwise else None
                self.fields[key], self._seen = field, None
                self.tensors[key] = field.zeros(count) if value is None else value

    def reconcile(self, state: State) -> None:
        """Takes the values that have been replaced in `state`. If none has, a load may have run."""
        seen = self._seen
        if (
            seen is None
            or len(seen) != len(state)
            or any(state.get(k) is not seen[k] for k in seen)
        ):
            self._take(state)
        if self.started is None or self.started:
            for key, tensor in self.tensors.items():
                is_tensor = isinstance(self.fields[key].example, Tensor)
                state[key] = tensor if is_tensor else tensor.item()
        else:
            state.clear()
        self._seen = dict(state)

    def _take(self, state: State) -> None:
        for key, tensor in self.tensors.items():
            if (value := state.get(key)) is None:
                tensor.zero_()
            elif value is not tensor:
                if not self.fields[key].fits(value, tensor):
                    raise ValueError(
                        f"the optimizer's state {key!r} has changed its type or shape, so "
                        "entries() cannot hold it; save each rank's state_dict() instead"
                    )
                tensor.copy_(value)
        if self.started is not None:
            self.started.fill_(any(value is not None for value in state.values()))


def _tensor_of(entry: Any) -> Any:
    if isinstance(entry, tuple | list) and entry:
        return entry[0]
    return entry.tensor if isinstance(entry, Part) else entry


def _cut_like(entry: Any, part: FlatPart, order: tuple[int, ...]) -> Any:
    """`part` has the dimensions of the entry's tensor in that order."""

    def reorder(items: Any) -> Any:
        if not (order and isinstance(items, Collection) and len(items) == len(order)):
            return items  # If it is wrong, the call that takes the entry says so.
        return tuple(map(list(items).__getitem__, order))

    if isinstance(entry, tuple | list):
        return (part, *map(reorder, entry[1:2]), *entry[2:])
    if isinstance(entry, Part):
        return Part(part, reorder(entry.start), reorder(entry.shape))
    return part


def _find_views(
    parameters: Any, labels: Mapping[Tensor, str]
) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Yields each name that is of a parameter in `labels`, its tensor and that parameter."""
    if not isinstance(parameters, Mapping):
        raise TypeError(
            "entries: parameters must map names to entries, as dict(model.named_parameters()) "
            f"does, but is {type(parameters).__name__}"
        )
    finder = ParameterFinder(labels)
    spans: dict[Tensor, list[tuple[int, int]]] = {each: [] for each in labels}
    for name, entry in parameters.items():
        view = _tensor_of(entry)
        if isinstance(view, Tensor) and (parameter := finder.find(view)) is not None:
            if not permuted(view, memory_order(view)).is_contiguous():
                raise ValueError(
                    f"entries: {name!r} has gaps in memory, as a view of some columns does, so a "
                    "checkpoint cannot place its piece of a shard"
                )
            spans[parameter].append((offset_in(parameter, view), view.numel()))
            yield name, view, parameter
    for parameter, own in spans.items():
        covered = 0
        for begin, count in sorted(own):
            if begin <= covered:
                covered = max(covered, begin + count)
        if covered < parameter.numel():
            raise ValueError(
                f"entries: no entry names {'all of ' * bool(own)}{labels[parameter]}, of shape "
                f"{tuple(parameter.shape)}, so its state would be lost"
            )


class StateEntries:
    def __init__(
        self, optimizer_class: Callable[..., Optimizer], defaults: dict[str, Any], integrated: bool
    ) -> None:
        self._class, self._defaults, self._integrated = optimizer_class, defaults, integrated
        called = getattr(optimizer_class, "func", optimizer_class)
        self._starts_from_zeros = called in _STARTS_FROM_ZEROS
        self.slots: dict[Tensor, _Slots] = {}

    @torch.no_grad()
    def reconcile(self, optimizer: Optimizer) -> None:
        for parameter, slots in self.slots.items():
            slots.reconcile(optimizer.state[parameter])

    def require_whole(self, optimizer: Optimizer) -> None:
        """Raises if the state has a value that the entries which were handed out do not name."""
        for parameter, slots in self.slots.items():
            for key, value in optimizer.state[parameter].items():
                if value is not None and key not in slots.tensors:
                    raise ValueError(
                        f"the optimizer has added {key!r} to its state since entries() was called, "
                        "so a checkpoint would lose it; call entries() again after you change an "
                        "option, or save each rank's state_dict() instead"
                    )

    def make(
        self, optimizer: Optimizer, parameters: Any, pieces: Mapping[Tensor, Piece]
    ) -> dict[str, Any]:
        labels, fields_of = {}, {}
        for number, group in enumerate(optimizer.param_groups):
            by_type: dict[torch.dtype, dict[str, Field]] = {}
            for index, parameter in enumerate(group["params"]):
                if piece := pieces.get(parameter):
                    if (dtype := piece.master.dtype) not in by_type:
                        by_type[dtype] = self._find_fields(group, piece.master)
                    labels[parameter] = f"parameter {index} of parameter group {number}"
                    fields_of[parameter] = by_type[dtype]
        views = list(_find_views(parameters, labels))
        self.reconcile(optimizer)
        for parameter, fields in fields_of.items():
            if count := len(pieces[parameter].master):
                state = optimizer.state[parameter]
                slots = self.slots.setdefault(parameter, _Slots(self._starts_from_zeros))
                slots.add(_list_fields(self._class, state, (count,)) | fields, count, state)
        self.reconcile(optimizer)
        return {
            f"{name}.optimizer.{key}": entry
            for name, view, parameter in views
            for key, entry in self._list(
                parameters[name], view, pieces[parameter], fields_of[parameter]
            )
        }

    def _list(
        self, entry: Any, view: Tensor, piece: Piece, fields: Mapping[str, Field]
    ) -> Iterator[tuple[str, Any]]:
        span, order = piece.intersect(view), memory_order(view)
        shape = tuple(permuted(view, order).shape)
        # A shard follows the order in memory. With that in the name, no other order can load it.
        suffix = f".order{''.join(map(str, order))}" if order else ""

        def cut(key: str, buffer: Tensor) -> tuple[str, Any]:
            part = FlatPart(buffer, *span, shape, self._integrated)
            return f"{key}{suffix}", _cut_like(entry, part, order)

        if piece.master.dtype != piece.parameter.dtype:
            yield cut("master", piece.master)
        if slots := self.slots.get(piece.parameter):
            for key, tensor in slots.tensors.items():
                yield cut(key, tensor) if slots.fields[key].is_elementwise else (key, tensor)
            if slots.tensors and slots.started is not None:
                yield "started", slots.started
        else:  # A placement needs the shape of each cell, even of one that is empty.
            yield from (cut(key, f.zeros(0)) for key, f in fields.items() if f.is_elementwise)

    def _find_fields(self, group: dict[str, Any], like: Tensor) -> dict[str, Field]:
        """Steps another optimizer, with this group's options, on a few numbers."""
        weight = like.new_ones(_SAMPLE_SHAPE)
        weight.grad = torch.ones_like(weight)
        options = {k: copy.copy(v) for k, v in group.items() if k not in ("params", "param_names")}
        with torch.random.fork_rng([like.device] if like.is_cuda else []):
            sample = self._class([options | {"params": [weight]}], **self._defaults)
            own = sample.param_groups[0]
            before = {key: repr(value) for key, value in own.items()}
            sample.step()
        outside: list[Any] = [
            k for k, v in own.items() if k != "params" and repr(v) != before.get(k)
        ]
        outside.extend(key for key in sample.state if key is not weight)
        if outside:
            raise _refuse(self._class, f"keeps {outside[0]!r} outside the parameters' state")
        return _list_fields(self._class, sample.state[weight], _SAMPLE_SHAPE)
