"""A checkpoint's index, which names its files and says where each part of each tensor is.

The index has a line for each tensor, in the compact form that its checksum covers. So a reader
hashes those lines as they are, and parses only one of each set of equal descriptions. An index with
any other spacing is parsed whole.
"""

import contextlib
import hashlib
import json
import math
import os
import re
from itertools import pairwise
from json.encoder import encode_basestring_ascii as quoted
from typing import Any, BinaryIO, NamedTuple

from orthostrat._checkpoint.cover import find_miscovered
from orthostrat._checkpoint.safetensors import METADATA, TYPES, is_possible
from orthostrat._documents import (
    checked,
    field,
    format_document,
    numbers,
    parse_object,
    read_document,
    require_format,
)
from orthostrat._errors import CheckpointError
from orthostrat._placement import Box, Numbers

NAME = "orthostrat.index.json"
PART_FILE = re.compile(r"[0-9a-f]{16}-[0-9]{1,10}-[0-9]{1,10}\.safetensors")
_VERSION = 1
MAX_BYTES = 256 << 20
_BEFORE_LINES, _AFTER_NAME = b' "tensors": {\n', b'":{"dtype":'
_LINES_AT_ONCE = 256
_compact = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


def temporary_index_name(save_id: str) -> str:
    """The file that becomes the index. The other ranks look for it to confirm the folder."""
    return f".{save_id}.index"


def stopped_name(save_id: str) -> str:
    """The name to which a later save renames the temporary index, to stop this save."""
    return f".{save_id}.stopped"


def save_id_of(name: str) -> str:
    """The id of the save that made a temporary index or a file of parts."""
    return name.removeprefix(".")[:16]


class Region(NamedTuple):
    """The elements [first, last), in C order, of a box in a tensor."""

    start: Numbers
    shape: Numbers
    first: int
    last: int

    @classmethod
    def of_box(cls, start: Numbers, shape: Numbers) -> "Region":
        return cls(start, shape, 0, math.prod(shape))

    def count_elements(self) -> int:
        return self.last - self.first

    @property
    def is_box(self) -> bool:
        return self.last - self.first == math.prod(self.shape)

    @property
    def stored_shape(self) -> Numbers:
        return self.shape if self.is_box else (self.last - self.first,)


class SavedPart(NamedTuple):
    file: str
    region: Region


class Tensor(NamedTuple):
    """An index gives the same object to names whose descriptions are equal."""

    dtype: str
    shape: Numbers
    parts: list[SavedPart]


class File(NamedTuple):
    bytes: int
    header_sha256: str


class Index(NamedTuple):
    files: dict[str, File]
    tensors: dict[str, Tensor]
    extra: Any
    sha256: str = ""


def _digest(document: dict[str, Any]) -> str:
    """Hashes the parsed content, so that spacing, line ends and encoding do not matter."""
    content = {key: value for key, value in document.items() if key != "sha256"}
    return hashlib.sha256(_compact(content).encode()).hexdigest()


def _around_lines(document: dict[str, Any]) -> tuple[bytes, bytes]:
    """The text that the checksum covers before the tensors' lines, and after them."""
    before = _compact({key: document[key] for key in ("extra", "files", "format")})
    return f'{before[:-1]},"tensors":{{'.encode(), b'},"version":%d}' % _VERSION


def _ending(sha256: str) -> bytes:
    return f' }},\n "sha256": "{sha256}"\n}}\n'.encode()


def _describe(tensor: Tensor) -> bytes:
    parts = [
        {"file": file, "start": region.start, "shape": region.shape}
        | ({} if region.is_box else {"range": region[2:]})
        for file, region in tensor.parts
    ]
    return _compact({"dtype": tensor.dtype, "shape": tensor.shape, "parts": parts}).encode()


def write_index(file: BinaryIO, index: Index) -> None:
    document = {
        "format": "orthostrat-checkpoint",
        "version": _VERSION,
        "extra": index.extra,
        "files": {name: each._asdict() for name, each in index.files.items()},
    }
    size = 0

    def write(text: bytes) -> None:
        nonlocal size
        if (size := size + len(text)) > MAX_BYTES:
            raise CheckpointError(f"the checkpoint's index would pass {MAX_BYTES >> 20} MiB")
        file.write(text)

    before, after = _around_lines(document)
    digest = hashlib.sha256(before)
    write(format_document(document, "files").removesuffix(b"\n}\n") + b",\n" + _BEFORE_LINES)
    distinct = {id(each): each for each in index.tensors.values()}
    texts = {key: _describe(each) for key, each in distinct.items()}
    names = sorted(index.tensors)
    for at in range(0, len(names), _LINES_AT_ONCE):
        lines = [
            b"%b:%b," % (quoted(name).encode(), texts[id(index.tensors[name])])
            for name in names[at : at + _LINES_AT_ONCE]
        ]
        if at + _LINES_AT_ONCE >= len(names):
            lines[-1] = lines[-1].removesuffix(b",")
        digest.update(b"".join(lines))
        write(b"\n".join([*lines, b""]))
    digest.update(after)
    write(_ending(digest.hexdigest()))


def _parse_file(name: str, fields: Any) -> File:
    if not PART_FILE.fullmatch(name):
        raise ValueError(f"{name!r:.80} is not the name of a file of parts")
    where = f" of file {name!r}"
    checked(fields, dict, f"file {name!r}")
    return File(field(fields, "bytes", int, where), field(fields, "header_sha256", str, where))


def _parse_part(fields: Any, where: str, dimensions: int, files: dict[str, File]) -> SavedPart:
    checked(fields, dict, f"each part{where}")
    where = f" of a part{where}"
    if (file := field(fields, "file", str, where)) not in files:
        raise ValueError(f"'file'{where} is {file!r:.80}, which 'files' does not list")
    start, shape = numbers(fields, "start", where), numbers(fields, "shape", where)
    if not len(start) == len(shape) == dimensions:
        raise ValueError(f"'start' and 'shape'{where} need {dimensions} numbers each")
    ends = numbers(fields, "range", where) if "range" in fields else (0, math.prod(shape))
    if len(ends) != 2:
        raise ValueError(f"'range'{where} needs 2 numbers")
    return SavedPart(file, Region(start, shape, *ends))


def _is_tiled(length: int, ranges: list[tuple[int, int]]) -> bool:
    ordered = [(0, 0), *sorted(ranges), (length, length)]
    return all(first < last for first, last in ranges) and all(
        before[1] == after[0] for before, after in pairwise(ordered)
    )


def _is_covered_once(shape: Numbers, parts: list[SavedPart]) -> bool:
    boxes: dict[Box, list[tuple[int, int]]] = {}
    for _, region in parts:
        boxes.setdefault(region[:2], []).append(region[2:])
    return (
        all(_is_tiled(math.prod(size), ranges) for (_, size), ranges in boxes.items())
        and find_miscovered(shape, boxes) is None
    )


def _parse_tensor(name: str, fields: Any, files: dict[str, File]) -> Tensor:
    where = f" of tensor {name!r}"
    checked(fields, dict, f"tensor {name!r}")
    dtype, shape = field(fields, "dtype", str, where), numbers(fields, "shape", where)
    if dtype not in TYPES:
        raise ValueError(f"'dtype'{where} is the unknown {dtype!r:.40}")
    if name == METADATA or not is_possible(shape):
        raise ValueError(f"there can be no tensor {name!r} of shape {shape!r:.80}")
    listed = field(fields, "parts", list, where)
    parts = [_parse_part(each, where, len(shape), files) for each in listed]
    if not _is_covered_once(shape, parts):
        raise ValueError(f"the parts{where} do not cover it once")
    return Tensor(dtype, shape, parts)


def _parse_files(document: dict[str, Any]) -> dict[str, File]:
    return {name: _parse_file(name, each) for name, each in field(document, "files", dict).items()}


def _read_lines(file: BinaryIO) -> Index:
    """Reads an index as `write_index` spaces it. Raises ValueError for any other."""
    head = bytearray()
    while not head.endswith(_BEFORE_LINES):
        if not (line := file.readline()):
            raise ValueError
        head += line
    document = parse_object(head + b"}}")
    require_format(document, "checkpoint", _VERSION)
    if list(document) != ["format", "version", "extra", "files", "tensors"]:
        raise ValueError
    files, (before, after) = _parse_files(document), _around_lines(document)
    digest, names, tensors = hashlib.sha256(before), [], []
    known: dict[bytes, Tensor] = {}
    # Hashing a long description for a dict is slower than comparing it with a likely one.
    likely: dict[bytes, tuple[bytes, Tensor]] = {}
    for line in file:
        name, is_tensor, text = line.partition(_AFTER_NAME)
        if not is_tensor or text[-1:] != b"\n":
            break
        digest.update(line[:-1])
        guess = likely.get(key := text[:80] + text[-80:])
        if not guess or guess[0] != text:
            if text not in known:
                fields = parse_object(b'{"dtype":' + text[:-1].removesuffix(b","))
                known[text] = _parse_tensor("", fields, files)
            guess = likely[key] = text, known[text]
        names.append(name + b'"')
        tensors.append(guess[1])
    digest.update(after)
    if line + file.read(256) != _ending(digest.hexdigest()):
        raise ValueError
    listed = json.loads(b"[%b]" % b",".join(names))
    if not {*map(type, listed)} <= {str}:
        raise ValueError
    by_name = dict(zip(listed, tensors, strict=True))
    if len(by_name) != len(tensors) or METADATA in by_name:
        raise ValueError
    return Index(files, by_name, document["extra"], digest.hexdigest())


def _read_whole(file: BinaryIO) -> Index:
    document = read_document(file, "checkpoint", _VERSION, MAX_BYTES)
    if field(document, "sha256", str) != _digest(document):
        raise ValueError("its content does not match its checksum, so it was damaged or edited")
    files, tensors = _parse_files(document), {}
    known: dict[str, Tensor] = {}
    for name, fields in field(document, "tensors", dict).items():
        if (text := repr(fields)) not in known or name == METADATA:
            known[text] = _parse_tensor(name, fields, files)
        tensors[name] = known[text]
    return Index(files, tensors, document.get("extra"), document["sha256"])


def read_index(file: BinaryIO) -> Index:
    """Parses and validates an index. Raises ValueError with the reason if it cannot be used."""
    if os.fstat(file.fileno()).st_size <= MAX_BYTES:
        with contextlib.suppress(ValueError):
            return _read_lines(file)
    file.seek(0)
    return _read_whole(file)
