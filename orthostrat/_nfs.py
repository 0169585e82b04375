"""Makes this host see what other hosts have created in a shared folder.

An NFS client remembers which names it did not find in a folder, and what the others led to, for as
long as it trusts the folder's attributes: up to a minute by default. Opening the folder makes it
ask the server for those attributes, and forget the names if the folder has changed.
"""

import contextlib
import os
from pathlib import Path

_MOST_LINKS = 40


def refresh(folder: str | os.PathLike[str]) -> None:
    """Opens the folder and each one on the way to it. Whoever uses the path reports any error."""
    reached, ahead, links = Path(), list(Path(folder).parts), 0
    while True:
        with contextlib.suppress(OSError):
            os.close(os.open(reached, os.O_RDONLY | os.O_DIRECTORY))
        if not ahead or links > _MOST_LINKS:
            return
        step = reached / ahead.pop(0)
        try:
            ahead[:0] = step.readlink().parts
            links += 1
        except OSError:
            reached = step
