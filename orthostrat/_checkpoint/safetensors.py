"""The safetensors format: eight bytes of length, a JSON header, then the tensors without gaps."""

import hashlib
import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from json.encoder import encode_basestring_ascii as quoted
from typing import Any, NamedTuple

from orthostrat._documents import checked, field, numbers, parse_object
from orthostrat._errors import CheckpointError
from orthostrat._placement import Numbers

METADATA = "__metadata__"
LENGTH_BYTES = 8
MAX_HEADER_BYTES = 100_000_000
"""The safetensors library opens no file with a longer header."""
CHECKSUMS = "crc32c:"
"""Followed by a tensor's name, this is the key of its checksums in a file's metadata."""
CHECKSUM_BYTES = 4
CHUNK_BYTES = 4 << 20
"""How much of a tensor is copied at a time. It is a whole number of blocks."""
_BLOCK_BYTES = 4096
_MAX_DIMENSIONS, _MAX_ELEMENTS = 64, 1 << 56


class Type(NamedTuple):
    code: str
    size: int


TYPES = {
    "bool": Type("BOOL", 1),
    **{f"int{bits}": Type(f"I{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": Type(f"U{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": Type(f"F{bits}", bits // 8) for bits in (16, 32, 64)},
    "bfloat16": Type("BF16", 2),
    "complex64": Type("C64", 8),
    "float8_e4m3fn": Type("F8_E4M3", 1),
    "float8_e4m3fnuz": Type("F8_E4M3FNUZ", 1),
    "float8_e5m2": Type("F8_E5M2", 1),
    "float8_e5m2fnuz": Type("F8_E5M2FNUZ", 1),
    "float8_e8m0fnu": Type("F8_E8M0", 1),
}
_NAMES_AND_BITS = {
    **{each.code: (name, 8 * each.size) for name, each in TYPES.items()},
    # A file may hold these packed types, though no entry can have them.
    "F4": ("float4_e2m1fn", 4),
    "F6_E2M3": ("float6_e2m3fn", 6),
    "F6_E3M2": ("float6_e3m2fn", 6),
}
_OTHER_FORMATS = {
    b"version ": "it is a Git LFS pointer; run git lfs pull",
    b"PK\3\4": "it is a zip archive, as torch.save writes, and not a safetensors file",
    b"GGUF": "it is a GGUF file, and not a safetensors file",
}


class Stored(NamedTuple):
    """A tensor, and its bytes [begin, end) in a file."""

    dtype: str
    shape: Numbers
    begin: int
    end: int


class Header(NamedTuple):
    tensors: dict[str, Stored]
    metadata: dict[str, Any]
    sha256: str


class Listing(NamedTuple):
    """Tensors of one type and shape, which follow each other in a file."""

    names: Sequence[str]
    dtype: str
    shape: Numbers

    @property
    def bytes(self) -> int:
        """The size of each tensor."""
        return math.prod(self.shape) * TYPES[self.dtype].size

    @property
    def order(self) -> int:
        """Wide types go first, so that every tensor is aligned."""
        return -TYPES[self.dtype].size


def is_possible(shape: Numbers) -> bool:
    """Whether a tensor of this shape is within the limits of the C code's arithmetic."""
    return len(shape) <= _MAX_DIMENSIONS and math.prod(shape) <= _MAX_ELEMENTS


def count_checksums(size: int) -> int:
    return -(-size // _BLOCK_BYTES)


def chunk_ranges(first: int, last: int, dtype: str) -> Iterator[tuple[int, int]]:
    """Cuts a range of elements into chunks."""
    step = CHUNK_BYTES // TYPES[dtype].size
    return ((at, min(at + step, last)) for at in range(first, last, step))


def make_header(listings: Sequence[Listing], metadata: Mapping[str, str]) -> bytes:
    """The length and the JSON header of a file that holds these tensors in this order."""
    fields = [f'"{METADATA}":{json.dumps(metadata, separators=(",", ":"))}']
    end = 0
    for each in listings:
        size, shape = each.bytes, ",".join(map(str, each.shape))
        common = f'"dtype":"{TYPES[each.dtype].code}","shape":[{shape}],"data_offsets"'
        for name in each.names:
            fields.append(f"{quoted(name)}:{{{common}:[{end},{end + size}]}}")
            end += size
    text = f"{{{','.join(fields)}}}".encode()
    text += b" " * (-len(text) % LENGTH_BYTES)
    if len(text) > MAX_HEADER_BYTES:
        last = listings[-1].names[-1] if listings else METADATA
        raise CheckpointError(
            f"the header of the file for {last!r:.80} would take {len(text):,} bytes, "
            f"but safetensors allows {MAX_HEADER_BYTES:,}"
        )
    return len(text).to_bytes(LENGTH_BYTES, "little") + text


def _parse_stored(name: str, fields: Any, data_start: int) -> Stored:
    where = f" of tensor {name!r:.200}"
    checked(fields, dict, where.removeprefix(" of "))
    code, shape = field(fields, "dtype", str, where), numbers(fields, "shape", where)
    if code not in _NAMES_AND_BITS:
        raise ValueError(f"'dtype'{where} is the unknown {code!r:.40}")
    if not is_possible(shape):
        raise ValueError(f"'shape'{where} is the impossible {shape!r:.80}")
    (dtype, bits), offsets = _NAMES_AND_BITS[code], numbers(fields, "data_offsets", where)
    if len(offsets) != 2 or 8 * (offsets[1] - offsets[0]) != bits * math.prod(shape):
        raise ValueError(
            f"'data_offsets'{where} is {offsets!r:.80}, which does not fit {dtype} of shape "
            f"{shape!r:.80}"
        )
    return Stored(dtype, shape, data_start + offsets[0], data_start + offsets[1])


def _require_packed(tensors: Mapping[str, Stored], data_start: int, size: int) -> None:
    end, previous = data_start, ""
    for name, each in sorted(tensors.items(), key=lambda item: item[1][2:]):
        if each.end > size:
            raise ValueError(f"it is cut short: it has {size:,} bytes, and lacks {name!r:.200}")
        if each.begin < end:
            raise ValueError(f"the bytes of {previous!r:.200} and {name!r:.200} overlap")
        if each.begin > end:
            raise ValueError(f"the bytes before {name!r:.200} belong to no tensor")
        end, previous = each.end, name
    if end != size:
        raise ValueError(f"it is too long: it has {size:,} bytes, not {end:,}")


def read_header(file: int) -> Header:
    """Parses and validates any safetensors file's header. Raises ValueError with the reason."""
    size, head = os.fstat(file).st_size, os.pread(file, LENGTH_BYTES, 0)
    length = int.from_bytes(head, "little")
    if length > min(size - LENGTH_BYTES, MAX_HEADER_BYTES):
        for magic, reason in _OTHER_FORMATS.items():
            if head.startswith(magic):
                raise ValueError(reason)
        raise ValueError(
            f"it is cut short, or is not a safetensors file: it has {size:,} bytes, and states a "
            f"header of {length:,}, where at most {MAX_HEADER_BYTES:,} are allowed"
        )
    text, data_start = os.pread(file, length, LENGTH_BYTES), LENGTH_BYTES + length
    try:
        fields = parse_object(text)
        metadata = checked(fields.pop(METADATA, None) or {}, dict, repr(METADATA))
        tensors = {name: _parse_stored(name, each, data_start) for name, each in fields.items()}
    except ValueError as error:
        raise ValueError(f"its header is damaged: {error}") from None
    _require_packed(tensors, data_start, size)
    return Header(tensors, metadata, hashlib.sha256(text).hexdigest())
