"""Options that several commands share: axes with their degrees, and an output file."""

import os
import re
import sys
from argparse import ArgumentTypeError

from orthostrat import _documents


class UsageError(Exception):
    """The options ask for what cannot be done."""


def degrees(text: str) -> list[tuple[str, int]]:
    """Reads `dp=2,mp=4`."""
    axes = []
    for entry in text.split(","):
        if not (match := re.fullmatch(r"\s*([^=]*?)\s*=\s*(-?[0-9]{1,18})\s*", entry)):
            raise ArgumentTypeError(f"{entry!r} is not a name and a degree, such as dp=2")
        axes.append((match[1], int(match[2])))
    return axes


def is_stream(path: str) -> bool:
    """Whether the path is like /dev/stdout, which must be written to and not replaced."""
    return os.path.exists(path) and not os.path.isfile(path)


def check_destination(option: str, path: str) -> None:
    folder = os.path.dirname(os.path.realpath(path))
    if not os.path.basename(path) or os.path.isdir(path):
        raise UsageError(f"{option}: {path!r} is not a file's name")
    if not is_stream(path) and not (os.path.isdir(folder) and os.access(folder, os.W_OK)):
        raise UsageError(f"{option}: {folder!r} is not a folder that can be written to")


def write(path: str, content: bytes) -> None:
    """A file gets all of the content, or stays as it was."""
    in_place = is_stream(path)
    with open(path, "wb") if in_place else _documents.replacing(path) as file:
        file.write(content)


def discard_stdout() -> None:
    """Call once stdout's reader has gone, or Python's last flush would print an error."""
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), sys.stdout.fileno())
