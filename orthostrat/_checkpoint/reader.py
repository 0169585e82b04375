"""Reads any region of a checkpoint's tensors, and checks every byte on the way."""

import contextlib
import errno
import fcntl
import hashlib
import json
import os
import stat
from array import array
from binascii import a2b_base64
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from orthostrat import _core
from orthostrat._checkpoint import index as index_format
from orthostrat._checkpoint.index import (
    File,
    Index,
    Region,
    SavedPart,
    save_id_of,
    stopped_name,
    temporary_index_name,
)
from orthostrat._checkpoint.safetensors import (
    CHECKSUM_BYTES,
    CHECKSUMS,
    CHUNK_BYTES,
    LENGTH_BYTES,
    MAX_HEADER_BYTES,
    METADATA,
    TYPES,
    chunk_ranges,
    count_checksums,
)
from orthostrat._documents import checked, field, naming_path
from orthostrat._errors import CheckpointError
from orthostrat._nfs import refresh

MOST_ATTEMPTS = 200
"""How often to try reading a checkpoint that saves keep replacing."""
_MOST_OPEN_FILES = 200
_SELECTION_BYTES, _SELECTION_TENSORS = 8 << 20, 1000
"""These limit one call into C, during which no signal is handled."""
_OFFSET_BYTES = 8
_INDEX_BUFFER_BYTES = 128 << 10


def unusable(path: str, reason: object) -> CheckpointError:
    return CheckpointError(f"the checkpoint's file {path!r} cannot be used: {reason}")


def open_plain_file(path: str) -> int:
    """Opens only a regular file: a link could leave the folder, and a pipe would block."""
    try:
        file = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError as error:
        if error.errno != errno.ELOOP:
            raise
        raise unusable(path, "it is a symbolic link; copy the folder with cp -rL") from None
    if not stat.S_ISREG(os.fstat(file).st_mode):
        os.close(file)
        raise unusable(path, "it is not a regular file")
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
            return open_plain_file(path)
        except NotADirectoryError:
            raise NotADirectoryError(errno.ENOTDIR, "a checkpoint is a folder", folder) from None
        except FileNotFoundError:
            names = set(os.listdir(folder) if os.path.isdir(folder) else ())
        if not _had_index(names):
            raise FileNotFoundError(errno.ENOENT, "there is no checkpoint", folder)
        if names == earlier:  # Otherwise a first save may just have committed.
            raise unusable(path, "it is missing, so a save or a copy did not finish")
        earlier = names


def open_index(folder: str) -> Index:
    refresh(folder)
    path = os.path.join(folder, index_format.NAME)
    with open(_open_index_file(folder, path), "rb", _INDEX_BUFFER_BYTES) as file:
        try:
            return index_format.read_index(file)
        except (ValueError, RecursionError) as error:
            raise unusable(path, error) from None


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


class Located(NamedTuple):
    """Where one part lies of each of a selection's tensors, packed as C reads it."""

    part: SavedPart
    offsets: bytes
    checksums: bytes
    """Empty if the file has none."""

    def of_tensor(self, number: int) -> "Located":
        size = len(self.checksums) * _OFFSET_BYTES // len(self.offsets)
        offset = self.offsets[number * _OFFSET_BYTES : (number + 1) * _OFFSET_BYTES]
        return Located(self.part, offset, self.checksums[number * size : (number + 1) * size])


class Selection(NamedTuple):
    """The same region, which is not empty, of tensors that are saved alike."""

    names: Sequence[str]
    dtype: str
    wanted: Region
    parts: list[SavedPart]
    """The saved parts that intersect the region."""
    located: list[Located]
    """Filled by `Reader.locate`."""

    @property
    def bytes(self) -> int:
        return len(self.names) * self.wanted.count_elements() * TYPES[self.dtype].size


def select(index: Index, names: Sequence[str], wanted: Region) -> Iterator[Selection]:
    """Selects the same region of tensors, which need not have the same parts."""
    alike: dict[int, list[str]] = {}
    for name in names:
        alike.setdefault(id(index.tensors[name]), []).append(name)
    for each in alike.values():
        dtype, _, saved = index.tensors[each[0]]
        parts = [part for part in saved if _core._intersect(part.region, wanted)]
        fitting = _SELECTION_BYTES // (wanted.count_elements() * TYPES[dtype].size)
        step = max(1, min(fitting, _SELECTION_TENSORS))
        for at in range(0, len(each), step):
            yield Selection(each[at : at + step], dtype, wanted, parts, [])


class Reader:
    """Reads the files that an index of ours lists."""

    has_checksums = True

    def __init__(self, folder: str, index: Index) -> None:
        self._folder, self.index = folder, index
        self._open: dict[str, int] = {}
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
                self._lock = open_plain_file(os.path.join(self._folder, min(self.index.files)))
                fcntl.flock(self._lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        self.check_files(files)

    def list_names(self) -> Collection[str]:
        return self.index.tensors

    def add_tied(self, wanted: Container[str]) -> None:
        """Adds to the index the wanted names that the source declares to be tied to its own."""

    def is_outdated(self) -> bool:
        """Whether the path leads to other content by now, which is worth another attempt."""
        return is_replaced(self._folder, self.index)

    def require_current(self) -> None:
        """Called once all ranks hold their files. Our files never change under one name."""

    def require_unchanged(self) -> None:
        """Called after the last read. In our files, the checksums have shown any change."""

    def check_files(self, names: Iterable[str]) -> None:
        """Checks that the files exist and have the length that the index states."""
        for name in names:
            self._file(name)

    def locate(self, selections: Iterable[Selection]) -> None:
        """Finds the selections' parts in their files. It holds one file's header at a time."""
        by_file: dict[str, list[tuple[Selection, SavedPart]]] = {}
        for selection in selections:
            for part in selection.parts:
                by_file.setdefault(part.file, []).append((selection, part))
        for name, wanted in by_file.items():
            self._locate_in_file(name, wanted)

    def read(self, selection: Selection, into: Sequence[Any] | None) -> None:
        """Fills a buffer for each tensor, or without them only checks the region."""
        self._visit(selection, _core._read_intersections, into)

    def request(self, selection: Selection) -> None:
        """Starts read-ahead for the bytes that `read` will need."""
        self._visit(selection, _core._prefetch_intersections)

    def chunks(self, selection: Selection, number: int) -> Iterator[memoryview]:
        """Yields the region of one of the tensors in chunks, which reuse one small buffer."""
        names, dtype, wanted, _, located = selection
        located, size = [each.of_tensor(number) for each in located], TYPES[dtype].size
        buffer = memoryview(bytearray(min(CHUNK_BYTES, wanted.count_elements() * size)))
        for first, last in chunk_ranges(wanted.first, wanted.last, dtype):
            region = Region(wanted.start, wanted.shape, first, last)
            chunk = buffer[: (last - first) * size]
            near = [each for each in located if _core._intersect(each.part.region, region)]
            parts = [each.part for each in near]
            self.read(Selection([names[number]], dtype, region, parts, near), [chunk])
            yield chunk

    def _visit(self, selection: Selection, action: Callable[..., Any], *arguments: Any) -> None:
        assert len(selection.located) == len(selection.parts)
        size = TYPES[selection.dtype].size
        for part, offsets, checksums in selection.located:
            saved = self._file(part.file), offsets, checksums, size, part.region
            try:
                damage = action(saved, selection.wanted, *arguments)
            except ValueError as error:
                damage = 0, error
            except OSError:
                with naming_path(self._path(part.file)):
                    raise
            if damage:
                name = selection.names[damage[0]]
                raise unusable(self._path(part.file), f"reading {name!r}: {damage[1]}")

    def _path(self, name: str) -> str:
        return os.path.join(self._folder, name)

    def _file(self, name: str) -> int:
        if name not in self._open:
            if len(self._open) == _MOST_OPEN_FILES:
                os.close(self._open.popitem()[1])
            self._open[name] = self._open_file(name)
        return self._open[name]

    def _open_file(self, name: str) -> int:
        path = self._path(name)
        try:
            file = open_plain_file(path)
        except FileNotFoundError:
            raise unusable(path, "it is missing") from None
        found, expected = os.fstat(file).st_size, self.index.files[name].bytes
        if found != expected:
            os.close(file)
            fault = "cut short" if found < expected else "too long"
            raise unusable(path, f"it is {fault}: it has {found:,} bytes, not {expected:,}")
        return file

    def _read_header(self, file: int, expected: File) -> tuple[int, dict[str, Any]]:
        length = int.from_bytes(os.pread(file, LENGTH_BYTES, 0), "little")
        text = os.pread(file, min(LENGTH_BYTES + min(length, MAX_HEADER_BYTES), expected.bytes), 0)
        if hashlib.sha256(text).hexdigest() != expected.header_sha256:
            raise ValueError("its header does not match its checksum")
        return len(text), checked(json.loads(text[LENGTH_BYTES:]), dict, "its header")

    def _locate_in_file(self, file_name: str, wanted: list[tuple[Selection, SavedPart]]) -> None:
        file, expected = self._file(file_name), self.index.files[file_name]
        path, name = self._path(file_name), wanted[0][0].names[0]
        try:
            with naming_path(path):
                data_start, header = self._read_header(file, expected)
            metadata = field(header, METADATA, dict)
            for selection, part in wanted:
                code, size = TYPES[selection.dtype]
                shape, offsets, checksums = list(part.region.stored_shape), array("q"), []
                length = count_checksums(part.region.count_elements() * size) * CHECKSUM_BYTES
                for name in selection.names:
                    fields = header[name]
                    begin, _ = fields["data_offsets"]
                    if fields["dtype"] != code or fields["shape"] != shape:
                        raise ValueError("its header and the index disagree")
                    if type(begin) is not int or not 0 <= begin <= expected.bytes:
                        raise ValueError("its offset lies beyond the file")
                    if len(sums := a2b_base64(metadata[CHECKSUMS + name])) != length:
                        raise ValueError("it has the wrong number of checksums")
                    offsets.append(data_start + begin)
                    checksums.append(sums)
                selection.located.append(Located(part, offsets.tobytes(), b"".join(checksums)))
        except KeyError as error:
            raise unusable(path, f"reading {name!r}: its header lacks {error}") from None
        except (TypeError, ValueError, RecursionError) as error:
            raise unusable(path, f"reading {name!r}: {error}") from None
