"""Writes one rank's parts into safetensors files, with their checksums."""

import base64
import hashlib
import itertools
import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from orthostrat import _core
from orthostrat._checkpoint.index import File, Region
from orthostrat._checkpoint.safetensors import Listing, make_header
from orthostrat._documents import naming_path
from orthostrat._permissions import Permissions, create, set_permissions

CHECKSUMS = "crc32c:"
"""Followed by a tensor's name, this is the key of its checksums in a file's metadata."""
_BLOCK_BYTES, _CHECKSUM_BYTES = 4096, 4
_WRITEBACK_BYTES = 8 << 20
"""Writeback starts after each span of this length, not for everything at the end."""
_FILE_BYTES, _FILE_PARTS = 2 << 30, 10_000
"""A new file starts at either limit, because a reader parses a file's whole header."""


class Source(NamedTuple):
    """A part to be written. `chunks` is read once; all but the last are whole blocks."""

    name: str
    dtype: str
    region: Region
    chunks: Iterable[memoryview]

    @property
    def listing(self) -> Listing:
        return Listing(self.name, self.dtype, self.region.stored_shape)


class Written(NamedTuple):
    files: dict[str, File]
    parts: dict[tuple[str, Region], tuple[str, bytes]]
    """Each part's file and fingerprint."""


def _fingerprint(checksums: bytes) -> bytes:
    return hashlib.sha256(checksums).digest()[:16]


def fingerprint(chunks: Iterable[memoryview]) -> bytes:
    """The fingerprint that writing these chunks as a part would report."""
    return _fingerprint(b"".join(map(_core._checksums, chunks)))


def _split_into_files(sources: list[Source]) -> Iterator[list[Source]]:
    batch: dict[str, Source] = {}
    size = 0
    for each in sorted(sources, key=lambda source: source.listing.order):
        size += each.listing.bytes
        if batch and (each.name in batch or size > _FILE_BYTES or len(batch) == _FILE_PARTS):
            yield list(batch.values())
            batch, size = {}, each.listing.bytes
        batch[each.name] = each
    if batch:
        yield list(batch.values())


def _header(sources: list[Source], checksums: Iterable[bytes]) -> bytes:
    metadata = {
        CHECKSUMS + source.name: base64.b64encode(sums).decode()
        for source, sums in zip(sources, checksums, strict=True)
    }
    return make_header((source.listing for source in sources), metadata)


def _write_file(
    path: str, sources: list[Source], permissions: Permissions | None
) -> tuple[File, list[bytes]]:
    blanks = (bytes(-(-each.listing.bytes // _BLOCK_BYTES) * _CHECKSUM_BYTES) for each in sources)
    size, sent = len(_header(sources, blanks)), 0
    checksums = []
    with naming_path(path), create(path, is_private=permissions is not None) as file:
        if permissions:
            set_permissions(file.fileno(), permissions)
        for source in sources:
            sums = []
            for chunk in source.chunks:
                for at in range(0, len(chunk), _WRITEBACK_BYTES):
                    span = chunk[at : at + _WRITEBACK_BYTES]
                    sums.append(_core._write_with_checksums(file.fileno(), size, span))
                    size += len(span)
                    if size >= sent + _WRITEBACK_BYTES:
                        _core._start_writeback(file.fileno(), sent, _WRITEBACK_BYTES)
                        sent += _WRITEBACK_BYTES
            checksums.append(b"".join(sums))
        header = _header(sources, checksums)
        file.write(header)
        file.flush()
        os.fsync(file.fileno())
    return File(size, hashlib.sha256(header).hexdigest()), checksums


class Writer:
    def __init__(
        self, folder: str, save_id: str, rank: int, permissions: Permissions | None
    ) -> None:
        self._folder, self._prefix = folder, f"{save_id}-{rank}"
        self._permissions, self._numbers = permissions, itertools.count()

    def write(self, sources: list[Source]) -> Written:
        """Writes the parts into new files, which are on disk when this returns."""
        written = Written({}, {})
        for batch in _split_into_files(sources):
            name = f"{self._prefix}-{next(self._numbers)}.safetensors"
            path = os.path.join(self._folder, name)
            written.files[name], checksums = _write_file(path, batch, self._permissions)
            for source, sums in zip(batch, checksums, strict=True):
                written.parts[source.name, source.region] = name, _fingerprint(sums)
        return written
