"""The safetensors format: eight bytes of length, a JSON header, then the tensors without gaps."""

import json
import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from orthostrat._errors import CheckpointError
from orthostrat._placement import Numbers

METADATA = "__metadata__"
LENGTH_BYTES = 8
MAX_HEADER_BYTES = 100_000_000
"""The safetensors library opens no file with a longer header."""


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
    """A tensor in a file."""

    name: str
    dtype: str
    shape: Numbers

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * TYPES[self.dtype].size

    @property
    def order(self) -> int:
        """Wide types go first, so that every tensor is aligned."""
        return -TYPES[self.dtype].size


def make_header(listings: Iterable[Listing], metadata: Mapping[str, str]) -> bytes:
    """The length and the JSON header of a file that holds these tensors in this order."""
    fields: dict[str, object] = {METADATA: metadata}
    end = 0
    for each in listings:
        start, end = end, end + each.bytes
        code = TYPES[each.dtype].code
        fields[each.name] = {"dtype": code, "shape": each.shape, "data_offsets": (start, end)}
    text = json.dumps(fields, separators=(",", ":")).encode()
    text += b" " * (-len(text) % LENGTH_BYTES)
    if len(text) > MAX_HEADER_BYTES:
        raise CheckpointError(
            f"the header of the file for {list(fields)[-1]!r:.80} would take {len(text):,} bytes, "
            f"but safetensors allows {MAX_HEADER_BYTES:,}"
        )
    return len(text).to_bytes(LENGTH_BYTES, "little") + text
