"""The safetensors format: eight bytes of length, a JSON header, then the tensors without gaps."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from json.encoder import encode_basestring_ascii as quoted
from typing import NamedTuple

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
