"""Reads the `tensors` argument of a save or load into an Entry for each name."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from orthostrat._checkpoint.participants import Participants
from orthostrat._checkpoint.safetensors import METADATA, TYPES
from orthostrat._core import Layout, _TensorBytes, get_rank
from orthostrat._errors import Error, StrategyError
from orthostrat._interop.gradients import Source
from orthostrat._placement import Cuts, Numbers, Placement, check_placement, find_cell


class FlatPart:
    """Stands for a tensor of which this rank holds only the elements [first, last), in C order.

    They lie in the 1-D tensor `buffer` from element `offset` on. `shape` is the rank's local tensor
    under the entry's placement. If `integrated`, saving joins the ranks' pieces into one part.
    """

    def __init__(
        self, buffer: Any, offset: int, first: int, last: int, shape: Numbers, integrated: bool
    ) -> None:
        self.buffer, self.offset, self.first, self.last = buffer, offset, first, last
        self.shape, self.integrated = shape, integrated

    def __repr__(self) -> str:
        return f"<elements {self.first} to {self.last} of a tensor of shape {self.shape}>"


def entry_of_shard(
    buffer: Any,
    piece: tuple[int, int, int],
    source: Source,
    integrated: bool,
    placement: Any,
    layout: Any,
) -> tuple[Any, ...]:
    """The entry for one parameter's piece of a shard. ShardedParameters calls this from C."""
    _, parameter, order = source.describe()
    if order:
        raise ValueError(
            "the parameter is not C-contiguous, as in channels_last, so a checkpoint cannot place "
            "its piece of a shard"
        )
    shaped: Any = parameter if hasattr(parameter, "shape") else memoryview(parameter)
    shape = tuple(shaped.shape)
    part = FlatPart(buffer, *piece, shape, integrated)
    placement = (None,) * len(shape) if placement is None else placement
    return (part, placement) if layout is None else (part, placement, layout)


class Cell(NamedTuple):
    """Describes a rank's local tensor. It is equal on all replicas."""

    dtype: str
    shape: Numbers
    degrees: Cuts
    coords: Cuts
    is_flat: bool
    integrated: bool


class Entry(NamedTuple):
    """The elements [first, last) of `cell`, which lie in `memory` from element `offset` on."""

    memory: Any
    offset: int
    first: int
    last: int
    cell: Cell
    placement: Placement
    layout: Layout

    def span(self, first: int, last: int) -> tuple[int, memoryview]:
        """The elements' offset in `memory`, and a view of their bytes or a buffer for them."""
        size, at = TYPES[self.cell.dtype].size, self.offset + first - self.first
        if self.memory.is_plain:
            return at, memoryview(self.memory)[at * size : (at + last - first) * size]
        return at, memoryview(bytearray((last - first) * size))

    def read(self, first: int, last: int) -> Iterator[memoryview]:
        at, packed = self.span(first, last)
        if not self.memory.is_plain:
            self.memory.read_into(at, packed)
        yield packed


def _check_name(name: Any) -> None:
    if not isinstance(name, str):
        raise TypeError(f"a name must be a str, not {type(name).__name__}")
    if name == METADATA:
        raise ValueError("safetensors reserves that name")
    name.encode()


def _borrow(tensor: Any, is_written: bool) -> Any:
    try:
        return _TensorBytes(tensor, is_written)
    except Error:
        raise
    except (BufferError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]  # A C++ stack trace may follow.
        raise ValueError(f"its framework cannot export its memory: {reason}") from None


def _read_entry(given: Any, participants: Participants, is_written: bool) -> Entry:
    if not isinstance(given, tuple | list) or len(given) not in (2, 3):
        raise TypeError("it must be (tensor, placement) or (tensor, placement, layout)")
    tensor, placement = given[:2]
    strategy = given[2] if len(given) == 3 else participants.layout
    layout = getattr(strategy, "layout", strategy)
    if not isinstance(layout, Layout):
        raise TypeError(f"its layout must be a Layout, not {type(strategy).__name__}")
    # A process that works alone takes the rank that its own layout names, which may not be this
    # one.
    rank = get_rank() if layout.size > 1 else layout.ranks[0]
    if rank not in layout:
        raise StrategyError(f"its layout lacks rank {rank}, which should leave the name out")
    if not isinstance(placement, tuple | list):
        raise TypeError(
            f"its placement must be a tuple with an entry for each dimension, not {placement!r:.60}"
        )
    is_flat = isinstance(tensor, FlatPart)
    memory = _borrow(tensor.buffer if is_flat else tensor, is_written)
    if memory.dtype not in TYPES:
        raise ValueError(f"safetensors has no type for {memory.dtype}; pass a view of another type")
    shape = tensor.shape if is_flat else memory.shape
    try:
        placement = check_placement(placement, len(shape), layout)
    except StrategyError as error:
        raise StrategyError(f"its placement {error}") from None
    cuts = find_cell(placement, layout, rank)
    cell = Cell(memory.dtype, shape, *cuts, is_flat, is_flat and tensor.integrated)
    offset, first, last = (
        (tensor.offset, tensor.first, tensor.last) if is_flat else (0, 0, math.prod(shape))
    )
    return Entry(memory, offset, first, last, cell, placement, layout)


def read_entries(tensors: Any, participants: Participants, *, is_written: bool) -> dict[str, Entry]:
    if not isinstance(tensors, Mapping):
        raise TypeError(f"tensors must map names to entries, but is {type(tensors).__name__}")
    entries = {}
    for name, given in tensors.items():
        try:
            _check_name(name)
            entries[name] = _read_entry(given, participants, is_written)
        except (TypeError, ValueError) as error:
            kind = next(k for k in (StrategyError, TypeError, ValueError) if isinstance(error, k))
            raise kind(f"tensors[{name!r}]: {error}") from None
    return entries
