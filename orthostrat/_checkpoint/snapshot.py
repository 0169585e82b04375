"""Copies a save's tensors into CPU memory, so that they may change while the save goes on."""

import contextlib
import mmap
from collections.abc import Hashable

from orthostrat._checkpoint.entries import Entry
from orthostrat._checkpoint.safetensors import TYPES, chunk_ranges
from orthostrat._core import _TensorBytes

# Conda's Python, which is built for old kernels, has no names for these.
_MADV_FREE, _MADV_WIPEONFORK = 8, 18
_ALIGNMENT = 64
_ADVISED_BYTES = 64 << 20
"""The most for one call of madvise, which holds the GIL."""

spare_memory: list[mmap.mmap] = []
"""That of the last snapshot. Touching new pages takes longer than the copy itself."""


def _advise(memory: mmap.mmap, advice: int) -> None:
    with contextlib.suppress(OSError):  # Any advice is only for speed.
        for start in range(0, len(memory), _ADVISED_BYTES):
            memory.madvise(advice, start, _ADVISED_BYTES)


def _take_memory(size: int) -> mmap.mmap:
    with contextlib.suppress(IndexError):
        if len(memory := spare_memory.pop()) >= size:
            return memory
    memory = mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    _advise(memory, mmap.MADV_HUGEPAGE)
    _advise(memory, _MADV_WIPEONFORK)  # After a data loader's fork, each page would fault again.
    return memory


def _copy(entry: Entry, into: memoryview) -> None:
    size, count = TYPES[entry.cell.dtype].size, entry.last - entry.first
    is_plain = entry.memory.is_plain
    for begin, end in [(0, count)] if is_plain else chunk_ranges(0, count, entry.cell.dtype):
        entry.memory.read_into(entry.offset + begin, into[begin * size : end * size])


class Snapshot:
    """Replaces each of the entries with one of a copy. Tied names share one copy."""

    def __init__(self, entries: dict[str, Entry]) -> None:
        places = [entry.place for entry in entries.values()]
        distinct = dict(zip(places, entries.values(), strict=True))
        spans: list[slice] = []
        end = 0
        for entry in distinct.values():
            start = end + -end % _ALIGNMENT
            end = start + (entry.last - entry.first) * TYPES[entry.cell.dtype].size
            spans.append(slice(start, end))
        self._memory = _take_memory(end)
        whole = memoryview(self._memory)
        copies: dict[Hashable, Entry] = {}
        for (place, entry), span in zip(distinct.items(), spans, strict=True):
            if entry.first < entry.last:
                _copy(entry, whole[span])
            memory = _TensorBytes(whole[span], False)
            copies[place] = entry._replace(tensor=None, memory=memory, offset=0)
        entries.update(zip(list(entries), map(copies.__getitem__, places), strict=True))

    def close(self) -> None:
        """Keeps the memory for the next snapshot, but lets the kernel take it whenever it needs."""
        _advise(self._memory, _MADV_FREE)
        spare_memory[:] = [self._memory]
