"""Reads any region of a checkpoint's tensors, and checks every byte on the way."""

import base64
import contextlib
import errno
import fcntl
import hashlib
import json
import os
import stat
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from orthostrat import _core
from orthostrat._checkpoint import index as index_format
from orthostrat._checkpoint.index import (
    Index,
    Part,
    Region,
    save_id_of,
    stopped_name,
    temporary_index_name,
)
from orthostrat._checkpoint.safetensors import LENGTH_BYTES, MAX_HEADER_BYTES, METADATA, TYPES
from orthostrat._checkpoint.writer import CHECKSUMS
from orthostrat._documents import checked, field, naming_path, numbers
from orthostrat._errors import CheckpointError
from orthostrat._nfs import refresh

MOST_ATTEMPTS = 200
"""How often to try reading a checkpoint that saves keep replacing."""
_MOST_OPEN_FILES = 200
_CHUNK_BYTES = 16 << 20


def _unusable(path: str, reason: object) -> CheckpointError:
    return CheckpointError(f"the checkpoint's file {path!r} cannot be used: {reason}")


def _open_plain_file(path: str) -> int:
    """Opens only a regular file: a link could leave the folder, and a pipe would block."""
    try:
        file = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError as error:
        if error.errno != errno.ELOOP:
            raise
        raise _unusable(path, "it is a symbolic link; copy the folder with cp -rL") from None
    if not stat.S_ISREG(os.fstat(file).st_mode):
        os.close(file)
        raise _unusable(path, "it is not a regular file")
    return file


def _had_index(names: set[str]) -> bool:
    """Whether some parts belong to a committed save, which has no temporary or stopped index."""
    save_ids = set(map(save_id_of, filter(index_format.PART_FILE.fullmatch, names)))
    return any(
        names.isdisjoint([temporary_index_name(each), stopped_name(each)]) for each in save_ids
    )


def _open_index_file(folder: str, path: str) -> int:
    earlier = None
    while True:
        try:
            return _open_plain_file(path)
        except NotADirectoryError:
            raise NotADirectoryError(errno.ENOTDIR, "a checkpoint is a folder", folder) from None
        except FileNotFoundError:
            names = set(os.listdir(folder) if os.path.isdir(folder) else ())
        if not _had_index(names):
            raise FileNotFoundError(errno.ENOENT, "there is no checkpoint", folder)
        if names == earlier:  # Otherwise a first save may just have committed.
            raise _unusable(path, "it is missing, so a save or a copy did not finish")
        earlier = names


def open_index(folder: str) -> Index:
    refresh(folder)
    path = os.path.join(folder, index_format.NAME)
    with open(_open_index_file(folder, path), "rb") as file:
        try:
            return index_format.read_index(file)
        except (ValueError, RecursionError) as error:
            raise _unusable(path, error) from None


def is_replaced(folder: str, index: Index) -> bool:
    """Whether the folder holds another checkpoint by now, which is worth another attempt."""
    try:
        return open_index(folder).sha256 != index.sha256
    except (OSError, CheckpointError):
        return False


def always_replaced(folder: str) -> CheckpointError:
    return CheckpointError(
        f"saves replaced the checkpoint {folder!r} {MOST_ATTEMPTS} times while it was being read"
    )


def is_being_read(folder: str, files: Collection[str]) -> bool:
    """Whether a Reader has locked these files of one checkpoint against removal."""
    if not files:
        return False
    path = os.path.join(folder, min(files))
    access = os.O_RDWR if os.access(path, os.W_OK) else os.O_RDONLY  # NFS locks need the former.
    try:
        with open(os.open(path, access | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _may_intersect(saved: Region, wanted: Region) -> bool:
    """Whether the regions' bounding boxes intersect. If not, the file need not be opened."""

    def spans(region: Region) -> Iterator[tuple[int, int]]:
        first, last, row = region.first, region.last - 1, Region.of_box(*region[:2]).last
        for start, length in zip(region.start, region.shape, strict=True):
            row //= length
            yield start + first // row, start + last // row
            first, last = (first % row, last % row) if first // row == last // row else (0, row - 1)

    return all(
        a[0] <= b[1] and b[0] <= a[1] for a, b in zip(spans(saved), spans(wanted), strict=True)
    )


class Reader:
    def __init__(self, folder: str, index: Index) -> None:
        self._folder, self.index = folder, index
        self._open: dict[str, int] = {}
        self._headers: dict[str, tuple[int, dict[str, Any]]] = {}
        self._parts: dict[tuple[str, Region], list[Part]] = {}
        self._lock: int | None = None

    def close(self) -> None:
        while self._open:
            os.close(self._open.popitem()[1])
        if (lock := self._lock) is not None:
            self._lock = None
            with contextlib.suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_UN)  # A child forked meanwhile would keep it.
            os.close(lock)

    def hold(self, files: Collection[str]) -> None:
        """Checks these files, and keeps them readable while a save replaces the checkpoint.

        On a local disk an open file outlives its name. Network file systems, which have no device
        number, promise no such thing; there a lock asks the save to leave the files to a later one.
        """
        is_local = os.major(os.stat(self._folder).st_dev) != 0
        if files and (len(files) > _MOST_OPEN_FILES or not is_local):
            with contextlib.suppress(OSError):
                self._lock = _open_plain_file(os.path.join(self._folder, min(self.index.files)))
                fcntl.flock(self._lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        self.check_files(files)

    def find_parts(self, name: str, wanted: Region) -> list[Part]:
        """The saved parts that may intersect the wanted region."""
        if (name, wanted) not in self._parts:
            parts = self.index.tensors[name].parts
            self._parts[name, wanted] = [
                each for each in parts if _may_intersect(each.region, wanted)
            ]
        return self._parts[name, wanted]

    def check_files(self, names: Iterable[str]) -> None:
        """Checks that the files exist and have the length that the index states."""
        for name in names:
            self._file(name)

    def read(self, name: str, wanted: Region, into: memoryview | None) -> None:
        """Fills `into` with a region that is not empty, or without it only checks the region."""
        self._visit(name, wanted, lambda part: _core._read_intersection(part, wanted, into))

    def request(self, name: str, wanted: Region) -> None:
        """Starts read-ahead for the bytes that `read` will need."""
        self._visit(name, wanted, lambda part: _core._prefetch_intersection(part, wanted))

    def _visit(self, name: str, wanted: Region, action: Callable[[Any], None]) -> None:
        size = TYPES[self.index.tensors[name].dtype].size
        for part in self.find_parts(name, wanted):
            file, path = self._file(part.file), os.path.join(self._folder, part.file)
            try:
                with naming_path(path):
                    action((file, *self._locate(file, name, part), size, part.region))
            except (ValueError, RecursionError) as error:
                raise _unusable(path, f"reading {name!r}: {error}") from None

    def chunks(self, name: str, box: Region) -> Iterator[memoryview]:
        """Yields a box of any size in chunks, which reuse one small buffer."""
        size = TYPES[self.index.tensors[name].dtype].size
        buffer = memoryview(bytearray(min(_CHUNK_BYTES, box.last * size)))
        for first in range(0, box.last, _CHUNK_BYTES // size):
            last = min(first + _CHUNK_BYTES // size, box.last)
            chunk = buffer[: (last - first) * size]
            self.read(name, box._replace(first=first, last=last), chunk)
            yield chunk

    def _file(self, name: str) -> int:
        if name not in self._open:
            if len(self._open) == _MOST_OPEN_FILES:
                os.close(self._open.popitem()[1])
            path = os.path.join(self._folder, name)
            try:
                file = _open_plain_file(path)
            except FileNotFoundError:
                raise _unusable(path, "it is missing") from None
            found, expected = os.fstat(file).st_size, self.index.files[name].bytes
            if found != expected:
                os.close(file)
                fault = "cut short" if found < expected else "too long"
                raise _unusable(path, f"it is {fault}: it has {found:,} bytes, not {expected:,}")
            self._open[name] = file
        return self._open[name]

    def _header(self, file: int, name: str) -> tuple[int, dict[str, Any]]:
        if name not in self._headers:
            expected = self.index.files[name]
            length = int.from_bytes(os.pread(file, LENGTH_BYTES, 0), "little")
            header = os.pread(
                file, min(LENGTH_BYTES + min(length, MAX_HEADER_BYTES), expected.bytes), 0
            )
            if hashlib.sha256(header).hexdigest() != expected.header_sha256:
                raise ValueError("its header does not match its checksum")
            fields = checked(json.loads(header[LENGTH_BYTES:]), dict, "its header")
            self._headers[name] = len(header), fields
        return self._headers[name]

    def _locate(self, file: int, name: str, part: Part) -> tuple[int, bytes]:
        """A part's offset in its file, and its checksums."""
        data_start, header = self._header(file, part.file)
        fields = field(header, name, dict)
        offsets = numbers(fields, "data_offsets")
        expected = TYPES[self.index.tensors[name].dtype].code, part.region.stored_shape
        if (fields.get("dtype"), numbers(fields, "shape")) != expected or len(offsets) != 2:
            raise ValueError("its header and the index disagree")
        if offsets[0] > self.index.files[part.file].bytes:
            raise ValueError("its offset lies beyond the file")
        sums = field(field(header, METADATA, dict), CHECKSUMS + name, str)
        return data_start + offsets[0], base64.b64decode(sums)
