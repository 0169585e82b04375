"""Writes one rank's parts into safetensors files, with their checksums."""

import hashlib
import itertools
import os
from binascii import b2a_base64
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from orthostrat import _core
from orthostrat._checkpoint.index import File, Region
from orthostrat._checkpoint.parts import Batch, Family
from orthostrat._checkpoint.safetensors import (
    CHECKSUM_BYTES,
    CHECKSUMS,
    Listing,
    count_checksums,
    make_header,
)
from orthostrat._documents import naming_path
from orthostrat._permissions import Permissions, create, set_permissions

_FILE_BYTES, _FILE_PARTS = 2 << 30, 10_000
"""A new file starts at either limit, because a reader parses a file's whole header."""

Read = Callable[[Sequence[str], Region], Iterable[Any]]
"""Gives a region of each of the named tensors, as `Entry.read` does."""


class Written(NamedTuple):
    """One file, and the parts in it."""

    name: str
    file: File
    batches: list[Batch]


def _header(listings: list[Listing], checksums: bytes) -> bytes:
    metadata, at = {}, 0
    for each in listings:
        size = count_checksums(each.bytes) * CHECKSUM_BYTES
        for name in each.names:
            sums = checksums[at : at + size]
            metadata[CHECKSUMS + name] = b2a_base64(sums, newline=False).decode()
            at += size
    return make_header(listings, metadata)


class Writer:
    def __init__(
        self,
        folder: str,
        save_id: str,
        rank: int,
        permissions: Permissions | None,
        families: Sequence[Family],
    ) -> None:
        self._folder, self._prefix, self._families = folder, f"{save_id}-{rank}", families
        self._permissions, self._numbers = permissions, itertools.count()

    def write(self, batches: list[Batch], read: Read) -> list[tuple[Written, list[int]]]:
        """Writes the parts into new files, which are on disk when this returns.

        Each file comes with the fingerprints of its parts, in their order.
        """
        return [self._write_file(each, read) for each in self._split_into_files(batches)]

    def _list(self, batch: Batch) -> Listing:
        names, tensor, _ = self._families[batch.family]
        return Listing(names[batch.begin : batch.end], tensor.dtype, batch.region.stored_shape)

    def _split_into_files(self, batches: list[Batch]) -> Iterator[list[Batch]]:
        file: list[Batch] = []
        names: set[str] = set()
        size = 0
        listed = [(self._list(batch), batch) for batch in batches]
        for listing, batch in sorted(listed, key=lambda each: each[0].order):
            at, each_size = 0, listing.bytes
            while at < len(listing.names):
                room = min(_FILE_PARTS - len(names), (_FILE_BYTES - size) // each_size)
                taken = listing.names[at : at + max(room, 1)]
                if file and (room < 1 or not names.isdisjoint(taken)):
                    yield file
                    file, names, size = [], set(), 0
                    continue
                begin = batch.begin + at
                file.append(Batch(batch.family, begin, begin + len(taken), batch.region))
                names.update(taken)
                size += len(taken) * each_size
                at += len(taken)
        if file:
            yield file

    def _write_file(self, batches: list[Batch], read: Read) -> tuple[Written, list[int]]:
        name = f"{self._prefix}-{next(self._numbers)}.safetensors"
        path, listings = os.path.join(self._folder, name), list(map(self._list, batches))
        count = sum(len(each.names) * count_checksums(each.bytes) for each in listings)
        start = len(_header(listings, bytes(count * CHECKSUM_BYTES)))
        data = itertools.chain.from_iterable(
            read(each.names, batch.region) for each, batch in zip(listings, batches, strict=True)
        )
        with naming_path(path), create(path, is_private=self._permissions is not None) as file:
            if self._permissions:
                set_permissions(file.fileno(), self._permissions)
            checksums, fingerprints = _core._write_parts(file.fileno(), start, data, count)
            file.write(header := _header(listings, checksums))
            file.flush()
            os.fsync(file.fileno())
        size = start + sum(len(each.names) * each.bytes for each in listings)
        return Written(name, File(size, hashlib.sha256(header).hexdigest()), batches), fingerprints
