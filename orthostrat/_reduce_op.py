"""The reductions, as an enum."""

from enum import IntEnum


class ReduceOp(IntEnum):
    """A reduction, numbered as Paddle numbers them. Its lower-case name serves as well."""

    __module__ = "orthostrat"

    SUM = 0
    MAX = 1
    MIN = 2
    PROD = 3
    AVG = 4
