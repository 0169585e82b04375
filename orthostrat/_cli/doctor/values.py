"""Inputs, and the results that they must give, worked out without the code that is checked."""

import hashlib
import math
import operator
from collections.abc import Callable, Sequence
from functools import cache, reduce
from typing import Any

from orthostrat._cli.bench.patterns import PERIOD, Dtype

_ARITHMETIC = ("sum", "max", "min", "prod", "avg")
_BITWISE = ("band", "bor", "bxor")
_COMBINE: dict[str, Callable[[Any, Any], Any]] = {
    "sum": operator.add,
    "avg": operator.add,
    "prod": operator.mul,
    "max": max,
    "min": min,
    "band": operator.and_,
    "bor": operator.or_,
    "bxor": operator.xor,
}
_NEUTRAL = {"sum": 0, "avg": 0, "bxor": 0, "prod": 1}
# Sums and products of three of these are exact in every float, in any order.
_FLOATS = (-5, -4, -3, -2, -1, 1, 2, 3, 4, 5)
_FLOAT8S = (-2, -1, 1, 2)
_CONTRIBUTORS = 3
# Of 1/n, of each scaled input and of each sum, where NCCL averages floats.
_ROUNDINGS = 2 * _CONTRIBUTORS


class _Float8(Dtype):
    """Finite values only."""

    @cache  # noqa: B019  There are two, and they last.
    def _values(self) -> list[float]:
        """By their bits."""
        bits = self.precision - 1
        scale = 2.0 ** (1 - 2 ** (6 - bits) - bits)
        fields = (divmod(byte, 1 << bits) for byte in range(128))
        positive = [scale * (m + (e > 0) * 2**bits) * 2 ** max(e, 1) for e, m in fields]
        return positive + [-value for value in positive]

    def pack(self, values: Sequence[float]) -> bytes:
        table = self._values()
        nearest = {x: min(range(256), key=lambda byte: abs(table[byte] - x)) for x in set(values)}
        return bytes(nearest[value] for value in values)

    def unpack(self, data: bytes) -> Sequence[float]:
        return [self._values()[byte] for byte in data]


FLOAT8 = (_Float8("float8_e4m3fn", "B", precision=4), _Float8("float8_e5m2", "B", precision=3))
"""As numbers, for the GPUs that reduce them. The table of all types has them as mere bytes."""


def noise(size: int, *label: object) -> bytes:
    """Bytes that every rank can work out from the label."""
    return hashlib.shake_128(repr(label).encode()).digest(size)


def reductions_of(dtype: Dtype, on_gpu: bool) -> tuple[str, ...]:
    """What the manual promises."""
    if dtype.name == "bool":
        return ("max", "min", "band", "bor") + (() if on_gpu else ("bxor",))
    if dtype.precision:
        return ("sum", "avg") if dtype.scalars == 2 else _ARITHMETIC
    if dtype.name.startswith("float8"):
        return ()
    return (() if dtype.size == 2 else _ARITHMETIC) + (() if on_gpu else _BITWISE)


def _wrapped(value: int, dtype: Dtype) -> int:
    modulus = 1 << 8 * dtype.size
    lowest = -modulus // 2 if dtype.code.islower() else 0
    return (value - lowest) % modulus + lowest


class Reduction:
    """The members' inputs to a reduction, and its result. Both repeat every PERIOD elements.

    A different few members decide each element, and the others give a value that changes nothing.
    So the result is exact for any number of members. Integers span their whole range.
    """

    def __init__(self, dtype: Dtype, op: str, members: int, *label: object) -> None:
        self._dtype, self._op, self._members = dtype, op, members
        length, few = PERIOD * dtype.scalars, min(_CONTRIBUTORS, members)
        floats = _FLOAT8S if dtype in FLOAT8 else _FLOATS
        drawn: Sequence[float]
        if dtype.precision or dtype.name == "bool":
            choices = floats if dtype.precision else (0, 1)
            drawn = [choices[byte % len(choices)] for byte in noise(length * few, op, *label)]
        else:
            drawn = dtype.unpack(noise(length * few * dtype.size, op, *label))
        self._operands = [
            {at % members: drawn[at] for at in range(index * few, (index + 1) * few)}
            for index in range(length)
        ]
        self.tolerance = 0.0
        """Absolute."""
        if op == "avg" and dtype.precision and members.bit_count() > 1:
            self.tolerance = _ROUNDINGS * few * max(floats) / members * 2.0**-dtype.precision

    def _repeated(self, period: Sequence[float], first: int, count: int) -> bytes:
        size, first = self._dtype.size, first % PERIOD
        data = self._dtype.pack(period) * math.ceil((first + count) / PERIOD)
        return data[first * size : (first + count) * size]

    def input(self, position: int, count: int) -> bytes:
        values = [
            given.get(position, _NEUTRAL.get(self._op, next(iter(given.values()))))
            for given in self._operands
        ]
        return self._repeated(values, 0, count)

    def _finished(self, total: Any) -> float:
        if self._dtype.precision:
            return float(total / self._members if self._op == "avg" else total)
        if self._op == "avg":
            return int(abs(total) // self._members) * (-1 if total < 0 else 1)
        return _wrapped(total, self._dtype)

    def result(self, count: int, first: int = 0) -> bytes:
        totals = (reduce(_COMBINE[self._op], given.values()) for given in self._operands)
        return self._repeated(list(map(self._finished, totals)), first, count)


def first_difference(dtype: Dtype, found: bytes, right: bytes, tolerance: float) -> str:
    """Describes the first wrong element, if there is one. Without a tolerance, bits must agree."""
    if found == right:
        return ""
    size, stretch = dtype.size, PERIOD * dtype.size
    for start in range(0, len(right), stretch):
        if found[start : start + stretch] == right[start : start + stretch]:
            continue
        for at in range(start, min(start + stretch, len(right)), size):
            ours, theirs = found[at : at + size], right[at : at + size]
            values, expected = dtype.unpack(ours), dtype.unpack(theirs)
            is_close = all(abs(a - b) < tolerance for a, b in zip(values, expected, strict=True))
            if ours != theirs and not is_close:
                was, wanted = (each if each[1:] else each[0] for each in (values, expected))
                return f"element {at // size} is {was}, not {wanted}"
    return ""
