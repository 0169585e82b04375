"""What the tensors hold before a call and must hold after it.

A tensor repeats one short pattern, so bytes are filled and compared in bulk, and the right result
is worked out here without the code that is being checked.
"""

import hashlib
import math
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from orthostrat._core import _Buffer, _TensorBytes

# Elements. A prime, so that data which is out of place by any chunk of a backend looks wrong.
PERIOD = 1021
_PERIODS_PER_COPY = 128


class Dtype(NamedTuple):
    name: str
    code: str
    """Of a scalar, for `struct`."""
    scalars: int = 1
    precision: int = 0
    """A float's significant bits."""

    @property
    def size(self) -> int:
        return self.scalars * struct.calcsize(self.code)

    def pack(self, values: Sequence[float]) -> bytes:
        if self.name == "bfloat16":  # The upper half of a float32.
            words = struct.unpack(f"{len(values)}I", struct.pack(f"{len(values)}f", *values))
            values = [(word + 0x7FFF + (word >> 16 & 1)) >> 16 for word in words]
        return struct.pack(f"{len(values)}{self.code}", *values)

    def unpack(self, data: bytes) -> Sequence[float]:
        count = len(data) // struct.calcsize(self.code)
        values = struct.unpack(f"{count}{self.code}", data)
        if self.name == "bfloat16":
            return struct.unpack(f"{count}f", struct.pack(f"{count}I", *(v << 16 for v in values)))
        return values


DTYPES = {
    dtype.name: dtype
    for dtype in (
        Dtype("bool", "B"),
        Dtype("int8", "b"),
        Dtype("uint8", "B"),
        Dtype("int16", "h"),
        Dtype("uint16", "H"),
        Dtype("int32", "i"),
        Dtype("uint32", "I"),
        Dtype("int64", "q"),
        Dtype("uint64", "Q"),
        Dtype("float8_e4m3fn", "B"),
        Dtype("float8_e5m2", "B"),
        Dtype("float16", "e", precision=11),
        Dtype("bfloat16", "H", precision=8),
        Dtype("float32", "f", precision=24),
        Dtype("float64", "d", precision=53),
        Dtype("complex64", "f", scalars=2, precision=24),
        Dtype("complex128", "d", scalars=2, precision=53),
    )
}


class _Operands(NamedTuple):
    """Whole numbers whose reduction is exact in every type and order, for any number of members.

    Only `contributors` members put one of `values` in an element, a different few in each.
    """

    reduce: Callable[[Iterable[int]], int]
    values: range
    neutral: int
    contributors: int


OPS = {
    "sum": _Operands(sum, range(1, 16), 0, 8),
    # Among several contributors, some member might never decide an element.
    "max": _Operands(max, range(3, 100), 2, 1),
    "min": _Operands(min, range(1, 100), 100, 1),
    "prod": _Operands(math.prod, range(1, 3), 1, 6),
    "avg": _Operands(sum, range(1, 16), 0, 8),
}
_BOOL_OPS = {"max": _Operands(max, range(2), 0, 2), "min": _Operands(min, range(2), 1, 2)}


class Pattern(NamedTuple):
    dtype: Dtype
    period: bytes
    tolerance: float = 0
    """Relative."""

    def from_element(self, first: int) -> "Pattern":
        cut = first % PERIOD * self.dtype.size
        return self._replace(period=self.period[cut:] + self.period[:cut])


def _noise(rank: int, length: int) -> bytes:
    return hashlib.shake_128(str(rank).encode()).digest(length)


class Patterns:
    """Of one group's members. They differ by global rank, so another group's data is wrong too."""

    def __init__(self, dtype: Dtype, op: str | None, ranks: Sequence[int]) -> None:
        self._dtype, self._ranks = dtype, ranks
        self._reduces = op is not None
        self._operands: list[dict[int, int]] = []
        """For each scalar of the period, the contributors' values by position."""
        if op is not None:
            self._rule = rule = (_BOOL_OPS if dtype.name == "bool" else OPS)[op]
            self._divisor = len(ranks) if op == "avg" else 1
            length = PERIOD * dtype.scalars
            noise = [_noise(rank, length) for rank in ranks[: length * rule.contributors]]
            for index in range(length):
                contributors = (
                    (index * rule.contributors + k) % len(ranks) for k in range(rule.contributors)
                )
                self._operands.append(
                    {at: rule.values[noise[at][index] % len(rule.values)] for at in contributors}
                )

    def of_member(self, position: int) -> Pattern:
        dtype = self._dtype
        if not self._reduces:
            return Pattern(dtype, _noise(self._ranks[position], PERIOD * dtype.size))
        values = [given.get(position, self._rule.neutral) for given in self._operands]
        return Pattern(dtype, dtype.pack(values))

    def reduced(self) -> Pattern:
        dtype, divisor = self._dtype, self._divisor
        totals = [self._rule.reduce(given.values()) for given in self._operands]
        if not dtype.precision:
            return Pattern(dtype, dtype.pack([total // divisor for total in totals]))
        # NCCL scales first and then adds, so it rounds at every step unless the scale is exact.
        roundings = 0 if divisor.bit_count() == 1 else min(divisor, self._rule.contributors) + 2
        values = [total / divisor for total in totals]
        return Pattern(dtype, dtype.pack(values), roundings * 2.0**-dtype.precision)


def _copies(pattern: Pattern, count: int) -> Iterator[tuple[int, bytes]]:
    """`count` elements of a pattern in stretches, each with its first element's index."""
    step = PERIOD * _PERIODS_PER_COPY
    stretch = pattern.period * min(_PERIODS_PER_COPY, count // PERIOD + 1)
    for start in range(0, count, step):
        yield start, stretch[: (count - start) * pattern.dtype.size]


def fill(tensor: _Buffer, pattern: Pattern) -> None:
    borrowed = _TensorBytes(tensor, True)
    for start, stretch in _copies(pattern, len(tensor)):
        borrowed.write_from(start, stretch)


def poison(tensor: _Buffer, dtype: Dtype) -> None:
    """Leave nothing of an earlier call's result. No reduction of our operands gives these bits."""
    fill(tensor, Pattern(dtype, b"\xff" * (PERIOD * dtype.size)))


# Results repeat as their inputs do, so few periods have to be looked into.
@lru_cache(64)
def _count_wrong_in_period(found: bytes, pattern: Pattern) -> int:
    dtype, right = pattern.dtype, pattern.period
    if not pattern.tolerance:
        size = dtype.size
        return sum(found[i : i + size] != right[i : i + size] for i in range(0, len(found), size))
    pairs = zip(dtype.unpack(found), dtype.unpack(right), strict=False)
    is_close = (abs(value - expected) <= expected * pattern.tolerance for value, expected in pairs)
    return len({index // dtype.scalars for index, close in enumerate(is_close) if not close})


def count_wrong(tensor: _Buffer, first: int, count: int, pattern: Pattern) -> int:
    """How many of `count` elements from `first` on do not follow the pattern."""
    borrowed, length, wrong = _TensorBytes(tensor, False), len(pattern.period), 0
    for start, right in _copies(pattern, count):
        found = bytearray(len(right))
        borrowed.read_into(first + start, found)
        if found != right:
            periods = (bytes(found[i : i + length]) for i in range(0, len(found), length))
            wrong += sum(_count_wrong_in_period(period, pattern) for period in periods)
    return wrong
