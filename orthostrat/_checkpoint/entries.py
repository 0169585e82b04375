"""Reads the `tensors` argument of a save or load into an Entry for each name."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from orthostrat._checkpoint.participants import Participants
from orthostrat._checkpoint.safetensors import CHUNK_BYTES, METADATA, TYPES, chunk_ranges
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

    def view(self, first: int, last: int) -> Any:
        """A buffer over some of the elements, if the memory is plain."""
        if not self.cell.is_flat and first == 0 and last == self.last:
            return self.memory
        size, at = TYPES[self.cell.dtype].size, self.offset + first - self.first
        return memoryview(self.memory)[at * size : (at + last - first) * size]

    def read(self, first: int, last: int) -> Any:
        """Some of the elements: a buffer, or an iterator of chunks that reuse one buffer."""
        return self.view(first, last) if self.memory.is_plain else self._copy_out(first, last)

    def fill(self, chunks: Iterable[memoryview]) -> None:
        """Sets all of the elements."""
        at = self.offset
        for chunk in chunks:
            self.memory.write_from(at, chunk)
            at += len(chunk) // TYPES[self.cell.dtype].size

    def _copy_out(self, first: int, last: int) -> Iterator[memoryview]:
        size = TYPES[self.cell.dtype].size
        buffer = memoryview(bytearray(min(CHUNK_BYTES, (last - first) * size)))
        for begin, end in chunk_ranges(first, last, self.cell.dtype):
            chunk = buffer[: (end - begin) * size]
            self.memory.read_into(self.offset + begin - self.first, chunk)
            yield chunk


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


class _EntryReader:
    """Checks each placement once, and gives entries that are alike the same Cell object."""

    def __init__(self, layout: Layout, is_written: bool) -> None:
        self._layout, self._is_written = layout, is_written
        # A key has a layout's id, which is quicker to hash. The value keeps that layout alive.
        self._cuts: dict[object, tuple[Placement, Cuts, Cuts, Layout]] = {}
        self._cells: dict[object, tuple[int, Cell, Placement, Layout]] = {}

    def read(self, given: Any) -> Entry:
        if not isinstance(given, (tuple, list)) or len(given) not in (2, 3):
            raise TypeError("it must be (tensor, placement) or (tensor, placement, layout)")
        tensor, placement, layout = given[0], given[1], self._layout
        if len(given) == 3:
            own = getattr(given[2], "layout", given[2])
            if not isinstance(own, Layout):
                raise TypeError(f"its layout must be a Layout, not {type(given[2]).__name__}")
            layout = own
        if not isinstance(placement, (tuple, list)):
            raise TypeError(
                "its placement must be a tuple with an entry for each dimension, not "
                f"{placement!r:.60}"
            )
        is_flat = isinstance(tensor, FlatPart)
        memory = _borrow(tensor.buffer if is_flat else tensor, self._is_written)
        shape = tensor.shape if is_flat else memory.shape
        form = memory.dtype, shape, is_flat, is_flat and tensor.integrated
        try:
            known = self._cells.get(key := (form, tuple(placement), id(layout)))
        except TypeError:  # The placement holds a list.
            placement = _check(placement, len(shape), layout)
            known = self._cells.get(key := (form, placement, id(layout)))
        if not known:
            known = self._cells[key] = self._describe(form, placement, layout)
        if is_flat:
            return Entry(memory, tensor.offset, tensor.first, tensor.last, *known[1:])
        return Entry(memory, 0, 0, *known)

    def _describe(
        self, form: tuple[str, Numbers, bool, bool], given: Any, layout: Layout
    ) -> tuple[int, Cell, Placement, Layout]:
        dtype, shape, is_flat, integrated = form
        if dtype not in TYPES:
            raise ValueError(f"safetensors has no type for {dtype}; pass a view of another type")
        if (key := (tuple(given), len(shape), id(layout))) not in self._cuts:
            # A process that works alone takes the rank that its own layout names, which may not be
            # this one.
            rank = get_rank() if layout.size > 1 else layout.ranks[0]
            if rank not in layout:
                raise StrategyError(
                    f"its layout lacks rank {rank}, which should leave the name out"
                )
            placement = _check(given, len(shape), layout)
            self._cuts[key] = placement, *find_cell(placement, layout, rank), layout
        placement, degrees, coords, _ = self._cuts[key]
        cell = Cell(dtype, shape, degrees, coords, is_flat, integrated)
        return math.prod(shape), cell, placement, layout


def _check(placement: Any, dimensions: int, layout: Layout) -> Placement:
    try:
        return check_placement(placement, dimensions, layout)
    except StrategyError as error:
        raise StrategyError(f"its placement {error}") from None


def read_entries(tensors: Any, participants: Participants, *, is_written: bool) -> dict[str, Entry]:
    if not isinstance(tensors, Mapping):
        raise TypeError(f"tensors must map names to entries, but is {type(tensors).__name__}")
    entries, read = {}, _EntryReader(participants.layout, is_written).read
    for name, given in tensors.items():
        try:
            _check_name(name)
            entries[name] = read(given)
        except (TypeError, ValueError) as error:
            kind = next(k for k in (StrategyError, TypeError, ValueError) if isinstance(error, k))
            raise kind(f"tensors[{name!r}]: {error}") from None
    return entries
