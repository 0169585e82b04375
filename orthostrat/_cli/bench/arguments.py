"""Reads the text of the options."""

import re
from argparse import ArgumentTypeError

from orthostrat._cli.bench.collectives import COLLECTIVES

_UNITS = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}
_LONGEST_SECONDS = 3600


def collective(text: str) -> str:
    if text not in (*COLLECTIVES, "all"):
        raise ArgumentTypeError(f"{text!r} is none of {', '.join(COLLECTIVES)} and all")
    return text


def _size(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,30})(?:([KMGT])(?:IB)?|B)?", text.strip().upper())
    if not match or int(match[1]) == 0:
        raise ArgumentTypeError(f"{text!r} is not a number of bytes from 1 up, such as 8 or 64M")
    size = int(match[1]) * _UNITS[match[2] or ""]
    if size >= 2**62:
        raise ArgumentTypeError(f"{text!r} is more than any memory holds")
    return size


def sizes(text: str) -> list[int]:
    found = set()
    for entry in text.split(","):
        first, colon, last = entry.partition(":")
        size, largest = _size(first), _size(last if colon else first)
        if size > largest:
            raise ArgumentTypeError(f"the range {entry!r} ends before it begins")
        while size < largest:
            found.add(size)
            size *= 2
        found.add(largest)
    return sorted(found)


def seconds(text: str) -> float:
    try:
        if 0 <= float(text) <= _LONGEST_SECONDS:
            return float(text)
    except ValueError:
        pass
    raise ArgumentTypeError(f"must be from 0 to {_LONGEST_SECONDS}, not {text!r}")
