"""The file to which all ranks append their events, and which the supervisor reads as it grows.

An event is a line of JSON: the rank, the name of a method of `Trace`, and that method's arguments.
Appends are atomic, so the file also gives the order of all ranks' events.
"""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

_READ_BYTES = 1 << 20


def write(descriptor: int, rank: int, *event: object) -> None:
    # The first newline ends the line of any rank that was killed while it wrote.
    data = f"\n{json.dumps((rank, *event))}\n".encode()
    if os.write(descriptor, data) < len(data):
        raise OSError("the folder for temporary files is full; set TMPDIR to another")


class Reader:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._offset = 0
        self._unfinished = b""

    def read(self) -> Iterator[list[Any]]:
        """The events that had been written when this was called, and have not been read before."""
        end = os.fstat(self._descriptor).st_size
        while data := os.pread(
            self._descriptor, min(_READ_BYTES, end - self._offset), self._offset
        ):
            self._offset += len(data)
            *lines, self._unfinished = (self._unfinished + data).split(b"\n")
            for line in filter(None, lines):
                with suppress(ValueError):
                    yield json.loads(line)
