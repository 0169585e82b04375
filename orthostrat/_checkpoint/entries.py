"""Reads the dict that says where this rank's tensors lie into an Entry for each name."""

import difflib
import math
import operator
from collections.abc import Collection, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from orthostrat._checkpoint.participants import Participants
from orthostrat._checkpoint.safetensors import (
    CHUNK_BYTES,
    METADATA,
    TYPES,
    chunk_ranges,
    is_possible,
)
from orthostrat._core import Layout, _cast, _TensorBytes, get_rank
from orthostrat._errors import CheckpointError, Error, StrategyError
from orthostrat._interop.gradients import Source
from orthostrat._interop.torch_dtensor_private import dtensor_types, find_shard
from orthostrat._placement import Cuts, Numbers, Placement, check_placement, find_cell

_CAST_TYPES = ("float16", "bfloat16", "float32", "float64")


class Part:
    """Says that `tensor` is the box that begins at `start` in a tensor of the full shape `shape`.

    Ranks that name the same box hold replicas.
    """

    __module__ = "orthostrat"
    __slots__ = ("shape", "start", "tensor")

    def __init__(self, tensor: Any, start: Sequence[int], shape: Sequence[int]) -> None:
        # The call that takes it checks it, as there a fault raises on every rank.
        self.tensor, self.start, self.shape = tensor, start, shape

    def __repr__(self) -> str:
        return f"Part(<{type(self.tensor).__name__}>, start={self.start!r}, shape={self.shape!r})"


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
            "its piece of a shard; ShardedOptimizer.entries can"
        )
    shaped: Any = parameter if hasattr(parameter, "shape") else memoryview(parameter)
    shape = tuple(shaped.shape)
    part = FlatPart(buffer, *piece, shape, integrated)
    placement = (None,) * len(shape) if placement is None else placement
    return (part, placement) if layout is None else (part, placement, layout)


class Cell(NamedTuple):
    """Describes a rank's local tensor. It is equal on all replicas.

    A Part or a DTensor states its `start` and the `whole` shape. Under a placement `whole` is None,
    and both follow from `degrees` and `coords` once the other parts or the source are known.
    """

    dtype: str
    shape: Numbers
    is_flat: bool
    integrated: bool
    degrees: Cuts = ()
    coords: Cuts = ()
    start: Numbers = ()
    whole: Numbers | None = None


class Entry(NamedTuple):
    """The elements [first, last) of `cell`, which lie in `memory` from element `offset` on."""

    tensor: Any
    """As it was passed: a DTensor, and not its local tensor."""
    memory: Any
    offset: int
    first: int
    last: int
    cell: Cell
    placement: Placement | None
    layout: Layout

    @property
    def place(self) -> Hashable:
        """Equal for tied names, which are the same cut of the same memory."""
        memory = self.memory
        if self.first == self.last:
            return self.cell
        return memory.address, memory.arrangement, self.offset, self.first, self.last, self.cell

    def view(self, first: int, last: int) -> Any:
        """A buffer over some of the elements, if the memory is plain."""
        if not self.cell.is_flat and first == 0 and last == self.last:
            return self.memory
        size, at = TYPES[self.cell.dtype].size, self.offset + first - self.first
        return memoryview(self.memory)[at * size : (at + last - first) * size]

    def read(self, first: int, last: int) -> Any:
        """Some of the elements: a buffer, or an iterator of chunks that reuse one buffer."""
        return self.view(first, last) if self.memory.is_plain else self._copy_out(first, last)

    def fill(self, chunks: Iterable[memoryview], dtype: str = "") -> None:
        """Sets all of the elements, from chunks of that type. The first chunk is the largest."""
        at, own, converted = self.offset, self.cell.dtype, None
        for chunk in chunks:
            count = len(chunk) // TYPES[dtype or own].size
            if dtype in ("", own):
                self.memory.write_from(at, chunk)
            else:
                size = count * TYPES[own].size
                converted = (converted or memoryview(bytearray(size)))[:size]
                _cast(chunk, dtype, converted, own)
                self.memory.write_from(at, converted)
            at += count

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


def local_tensor(tensor: Any) -> Any:
    """A DTensor's local tensor. Any other tensor is returned as it is."""
    return find_shard(tensor)[0] if isinstance(tensor, dtensor_types()) else tensor


def _read_numbers(given: Any, what: str) -> Numbers:
    try:
        return tuple(map(operator.index, given))
    except TypeError:
        raise TypeError(
            f"its {what} must be a tuple with a whole number for each dimension, not {given!r:.60}"
        ) from None


_Form = tuple[str, Numbers, bool, bool]
"""The first fields of a Cell."""
_Known = tuple[int, Cell, Placement | None, Layout]
"""The last fields of an Entry that is not flat."""


class _EntryReader:
    """Checks each cut once, and gives entries that are alike the same Cell object."""

    def __init__(self, layout: Layout, is_written: bool) -> None:
        self._layout, self._is_written, self._dtensor = layout, is_written, dtensor_types()
        # A key has a layout's id, which is quicker to hash. The value keeps that layout alive.
        self._cuts: dict[object, tuple[Placement, Cuts, Cuts, Layout]] = {}
        self._cells: dict[object, _Known] = {}

    def read(self, given: Any) -> Entry | None:
        """Returns None for a DTensor whose mesh lacks this rank."""
        placement, layout, part = None, self._layout, None
        if isinstance(given, (tuple, list)):
            if len(given) not in (2, 3):
                raise TypeError(
                    "it must be a tensor, a Part, (tensor, placement) or "
                    "(tensor, placement, layout)"
                )
            tensor = local = given[0]
            placement = given[1]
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
        elif isinstance(given, Part):
            tensor = local = given.tensor
            part = given
        elif isinstance(given, self._dtensor):
            tensor = given
            local, start = find_shard(tensor)
            if start is None:
                if not any(rank in layout for rank in tensor.device_mesh.mesh.flatten().tolist()):
                    raise StrategyError(f"it is a DTensor whose mesh has no rank of {layout!r}")
                return None
            part = Part(local, start, tensor.shape)
        elif isinstance(given, dict):
            raise TypeError("it is a dict; give each tensor in it a name of its own")
        else:
            tensor = local = given
        is_flat = isinstance(local, FlatPart)
        memory = _borrow(local.buffer if is_flat else local, self._is_written)
        shape = local.shape if is_flat else memory.shape
        form = memory.dtype, shape, is_flat, is_flat and local.integrated
        if part:
            known = self._find_stated(form, part)
        else:
            placement = (None,) * len(shape) if placement is None else placement
            try:
                found = self._cells.get(key := (form, tuple(placement), id(layout)))
            except TypeError:  # The placement holds a list.
                placement = _check(placement, len(shape), layout)
                found = self._cells.get(key := (form, placement, id(layout)))
            known = found or self._cells.setdefault(key, self._place(form, placement, layout))
        if is_flat:
            return Entry(tensor, memory, local.offset, local.first, local.last, *known[1:])
        return Entry(tensor, memory, 0, 0, *known)

    def _find_stated(self, form: _Form, part: Part) -> _Known:
        start, whole = _read_numbers(part.start, "start"), _read_numbers(part.shape, "full shape")
        if known := self._cells.get(key := (form, start, whole)):
            return known
        _check_type(form[0])
        if not len(shape := form[1]) == len(start) == len(whole):
            raise ValueError(
                f"its tensor of shape {shape}, its start {start} and its full shape {whole} "
                "differ in their numbers of dimensions"
            )
        if 0 in shape:  # Rank times chunk size may lie past the end.
            start = (0,) * len(shape)
        if not all(0 <= a <= c - b for a, b, c in zip(start, shape, whole, strict=True)):
            raise ValueError(
                f"its tensor of shape {shape}, which starts at {start}, does not fit into the "
                f"full shape {whole}"
            )
        if not is_possible(whole):
            raise ValueError(f"there can be no tensor of its full shape {whole}")
        cell = Cell(*form, start=start, whole=whole)
        return self._cells.setdefault(key, (math.prod(shape), cell, None, self._layout))

    def _place(self, form: _Form, given: Any, layout: Layout) -> _Known:
        _check_type(form[0])
        shape = form[1]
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
        return math.prod(shape), Cell(*form, degrees, coords), placement, layout


def _check_type(dtype: str) -> None:
    if dtype not in TYPES:
        raise ValueError(f"safetensors has no type for {dtype}; pass a view of another type")


def _check(placement: Any, dimensions: int, layout: Layout) -> Placement:
    try:
        return check_placement(placement, dimensions, layout)
    except StrategyError as error:
        raise StrategyError(f"its placement {error}") from None


def read_entries(
    tensors: Any, strategy: Participants | Layout, *, is_written: bool
) -> dict[str, Entry]:
    if not isinstance(tensors, Mapping):
        raise TypeError(f"tensors must map names to entries, but is {type(tensors).__name__}")
    layout = strategy if isinstance(strategy, Layout) else strategy.layout
    entries, read = {}, _EntryReader(layout, is_written).read
    for name, given in tensors.items():
        try:
            _check_name(name)
            if entry := read(given):
                entries[name] = entry
        except (TypeError, ValueError) as error:
            kind = next(k for k in (StrategyError, TypeError, ValueError) if isinstance(error, k))
            raise kind(f"tensors[{name!r}]: {error}") from None
    return entries


def require_type(name: str, dtype: str, source: str, where: str, cast: bool) -> None:
    """Refuses to fill a tensor of type `dtype` from one of type `source`, unless a cast may."""
    can_cast = dtype in _CAST_TYPES and source in _CAST_TYPES
    if dtype != source and not (cast and can_cast):
        advice = "; pass cast=True to convert it" * can_cast
        advice += f"; cast converts only between {', '.join(_CAST_TYPES)}" * bool(cast)
        raise CheckpointError(f"{name!r} is {dtype}, but {source} in {where}{advice}")


def suggest_name(name: str, names: Collection[str]) -> str:
    """The end of a message about a missing name. A suffix or prefix is the likeliest difference."""
    related = [each for each in names if f".{name}." in f".{each}." or f".{each}." in f".{name}."]
    near = difflib.get_close_matches(name, related or names, 1, 0 if related else 0.6)
    return f"; the nearest name is {near[0]!r}" if near else ""


def find_ties(entries: Mapping[str, Entry]) -> list[list[str]]:
    """The sets of names that are tied to each other. Empty entries are in none."""
    if len({entry.memory.address + entry.offset for entry in entries.values()}) == len(entries):
        return []
    places: dict[Hashable, list[str]] = {}
    for name, entry in entries.items():
        if entry.first < entry.last:
            places.setdefault(entry.place, []).append(name)
    return [names for names in places.values() if len(names) > 1]


def drop_tied(entries: dict[str, Entry], names: Container[str]) -> dict[str, Entry]:
    """Leaves out the entries that `names` lacks, but that are tied to one that it has."""
    if all(map(names.__contains__, entries)):
        return entries
    filled = {entry.place for name, entry in entries.items() if name in names}
    return {
        name: entry for name, entry in entries.items() if name in names or entry.place not in filled
    }
