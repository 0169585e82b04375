"""The named tuples that `Layout.coord` returns.

Stored pickles name this module and `restore`, so neither may be renamed.
"""

from collections import namedtuple
from functools import lru_cache


def reduce(coordinate: tuple[int, ...]) -> tuple[object, ...]:
    """Pickle cannot look up a class that was made at run time, so it is told how to make one."""
    return restore, (coordinate._fields, tuple(coordinate))  # type: ignore[attr-defined]


def restore(names: tuple[str, ...], values: tuple[int, ...]) -> tuple[int, ...]:
    return tuple.__new__(coordinate_type(names), values)


@lru_cache(maxsize=256)
def coordinate_type(names: tuple[str, ...]) -> type[tuple[int, ...]]:
    fields = namedtuple("fields", names)  # type: ignore[misc]
    return type("Coordinate", (fields,), {"__slots__": (), "__reduce__": reduce})
