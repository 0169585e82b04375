"""Merges a checkpoint into one safetensors file, through a small buffer."""

import contextlib
import errno
import json
import os
import stat
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import BinaryIO

from orthostrat._checkpoint import index as index_format
from orthostrat._checkpoint.index import Index, Region
from orthostrat._checkpoint.reader import (
    MOST_ATTEMPTS,
    Reader,
    Selection,
    always_replaced,
    is_replaced,
    open_index,
    select,
)
from orthostrat._checkpoint.safetensors import Listing, make_header
from orthostrat._documents import replacing
from orthostrat._errors import CheckpointError
from orthostrat._permissions import read_permissions
from orthostrat._placement import Numbers

_LOST_FILE = (errno.ESTALE, errno.ENOENT, errno.EIO)
"""The errors that network file systems give for an open file that another host has removed."""


def _choose(index: Index, excluded: Sequence[str]) -> list[Listing]:
    left_out: set[str] = set()
    for pattern in excluded:
        matches = [name for name in index.tensors if name == pattern or fnmatchcase(name, pattern)]
        if not matches:
            raise CheckpointError(f"no tensor's name matches {pattern!r}")
        left_out.update(matches)
    alike: dict[tuple[str, Numbers], list[str]] = {}
    for name, (dtype, shape, _) in index.tensors.items():
        if name not in left_out:
            alike.setdefault((dtype, shape), []).append(name)
    return sorted((Listing(names, *key) for key, names in alike.items()), key=lambda x: x.order)


def _write(
    reader: Reader, chosen: list[Listing], file: BinaryIO, report: Callable[[int, int], None]
) -> None:
    listings: list[Listing] = []
    selections: list[Selection] = []
    for listing in chosen:
        box = Region.of_box((0,) * len(listing.shape), listing.shape)
        found = list(select(reader.index, listing.names, box)) if box.last else []
        listings += [listing._replace(names=each.names) for each in found] or [listing]
        selections += found
    reader.locate(selections)
    # Hugging Face's loaders ask for "format".
    file.write(make_header(listings, {"format": "pt", "extra": json.dumps(reader.index.extra)}))
    done, total = 0, sum(each.bytes for each in selections)
    for selection in selections:
        for number in range(len(selection.names)):
            for chunk in reader.chunks(selection, number):
                done += file.write(chunk)
                report(done, total)


def merge(
    folder: str,
    output: str,
    excluded: Sequence[str],
    report: Callable[[int, int], None],
    *,
    force: bool = False,
) -> int:
    """Returns the number of tensors. `report` gets the bytes done and the bytes in all."""
    for _ in range(MOST_ATTEMPTS):
        index, place = open_index(folder), os.path.realpath(folder)
        own = [os.path.join(place, name) for name in (index_format.NAME, *index.files)]
        if os.path.realpath(output) in own:
            raise CheckpointError(f"{output!r} is one of the checkpoint's own files")
        listings = _choose(index, excluded)
        try:
            with contextlib.closing(Reader(folder, index)) as reader:
                reader.hold(index.files)
                source = read_permissions(own)
                is_public = source is not None and source.mode & stat.S_IROTH
                with replacing(output, is_private=not is_public) as file:
                    _write(reader, listings, file, report)
                    if not force and os.path.exists(output):
                        raise FileExistsError(f"{output!r} exists; pass --force to replace it")
            return sum(len(each.names) for each in listings)
        except (OSError, CheckpointError) as error:
            is_lost = isinstance(error, CheckpointError) or error.errno in _LOST_FILE
            if not (is_lost and is_replaced(folder, index)):
                raise
    raise always_replaced(folder)
