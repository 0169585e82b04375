"""A checkpoint's index, which names its files and says where each part of each tensor is."""

import hashlib
import json
import math
import re
from itertools import pairwise
from typing import Any, BinaryIO, NamedTuple

from orthostrat._checkpoint.safetensors import METADATA, TYPES
from orthostrat._documents import checked, field, format_document, numbers, read_document
from orthostrat._errors import CheckpointError
from orthostrat._placement import Numbers

NAME = "orthostrat.index.json"
PART_FILE = re.compile(r"[0-9a-f]{16}-[0-9]{1,10}-[0-9]{1,10}\.safetensors")
_VERSION = 1
_MAX_BYTES = 256 << 20
_MAX_DIMENSIONS, _MAX_ELEMENTS = 64, 1 << 56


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

    @property
    def is_box(self) -> bool:
        return self.last - self.first == math.prod(self.shape)

    @property
    def stored_shape(self) -> Numbers:
        return self.shape if self.is_box else (self.last - self.first,)


class Part(NamedTuple):
    file: str
    region: Region


class Tensor(NamedTuple):
    dtype: str
    shape: Numbers
    parts: list[Part]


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
    text = json.dumps(content, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def _part_fields(part: Part) -> dict[str, Any]:
    fields = {"file": part.file, "start": part.region.start, "shape": part.region.shape}
    return fields if part.region.is_box else fields | {"range": part.region[2:]}


def format_index(index: Index) -> bytes:
    document = {
        "format": "orthostrat-checkpoint",
        "version": _VERSION,
        "extra": index.extra,
        "files": {name: file._asdict() for name, file in index.files.items()},
        "tensors": {
            name: tensor._asdict() | {"parts": list(map(_part_fields, tensor.parts))}
            for name, tensor in index.tensors.items()
        },
    }
    text = format_document(document | {"sha256": _digest(document)}, "files", "tensors")
    if len(text) > _MAX_BYTES:
        raise CheckpointError(f"the checkpoint's index would pass {_MAX_BYTES >> 20} MiB")
    return text


def _parse_file(name: str, fields: Any) -> File:
    if not PART_FILE.fullmatch(name):
        raise ValueError(f"{name!r:.80} is not the name of a file of parts")
    where = f" of file {name!r}"
    checked(fields, dict, f"file {name!r}")
    return File(field(fields, "bytes", int, where), field(fields, "header_sha256", str, where))


def _parse_part(fields: Any, where: str, dimensions: int, files: dict[str, File]) -> Part:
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
    return Part(file, Region(start, shape, *ends))


def _is_tiled(length: int, ranges: list[tuple[int, int]]) -> bool:
    ordered = [(0, 0), *sorted(ranges), (length, length)]
    return all(first < last for first, last in ranges) and all(
        before[1] == after[0] for before, after in pairwise(ordered)
    )


def _is_covered_once(shape: Numbers, parts: list[Part]) -> bool:
    if 0 in shape:
        return not parts
    boxes: dict[tuple[Numbers, Numbers], list[tuple[int, int]]] = {}
    for _, region in parts:
        boxes.setdefault(region[:2], []).append(region[2:])
    grid = [list({(at[k], at[k] + size[k]) for at, size in boxes}) for k in range(len(shape))]
    return (
        all(map(_is_tiled, shape, grid))
        and len(boxes) == math.prod(map(len, grid))
        and all(_is_tiled(math.prod(size), ranges) for (_, size), ranges in boxes.items())
    )


def _parse_tensor(name: str, fields: Any, files: dict[str, File]) -> Tensor:
    where = f" of tensor {name!r}"
    checked(fields, dict, f"tensor {name!r}")
    dtype, shape = field(fields, "dtype", str, where), numbers(fields, "shape", where)
    if dtype not in TYPES:
        raise ValueError(f"'dtype'{where} is the unknown {dtype!r:.40}")
    if name == METADATA or len(shape) > _MAX_DIMENSIONS or math.prod(shape) > _MAX_ELEMENTS:
        raise ValueError(f"there can be no tensor {name!r} of shape {shape!r:.80}")
    listed = field(fields, "parts", list, where)
    parts = [_parse_part(each, where, len(shape), files) for each in listed]
    if not _is_covered_once(shape, parts):
        raise ValueError(f"the parts{where} do not cover it once")
    return Tensor(dtype, shape, parts)


def read_index(file: BinaryIO) -> Index:
    """Parses and validates an index. Raises ValueError with the reason if it cannot be used."""
    document = read_document(file, "checkpoint", _VERSION, _MAX_BYTES)
    if field(document, "sha256", str) != _digest(document):
        raise ValueError("its content does not match its checksum, so it was damaged or edited")
    files = {name: _parse_file(name, each) for name, each in field(document, "files", dict).items()}
    listed = field(document, "tensors", dict)
    tensors = {name: _parse_tensor(name, each, files) for name, each in listed.items()}
    return Index(files, tensors, document.get("extra"), document["sha256"])
