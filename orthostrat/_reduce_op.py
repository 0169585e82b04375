"""The reductions, as an enum."""

from enum import IntEnum


class ReduceOp(IntEnum):
    """A reduction. Its lower-case name serves as well. Those that Paddle has keep its numbers."""

    __module__ = "orthostrat"

    SUM = 0
    MAX = 1
    MIN = 2
    PROD = 3
    AVG = 4
    BAND = 5
    BOR = 6
    BXOR = 7
