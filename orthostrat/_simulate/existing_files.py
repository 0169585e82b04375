"""Keeps a run on fake tensors from destroying what real runs have saved.

A script may write a checkpoint through a file that it opens itself, and may remove older ones after
a save that was skipped. Text files are left to the script, since it writes its logs anew.
"""

from __future__ import annotations

import os
import stat
import sys
import time
from typing import Any

_STARTED_AT = time.time()
_BYTES_READ = 4096


def is_protected(path: Any, *, follow_symlinks: bool = True) -> bool:
    """Whether this is the path of a binary file from before the check."""
    if not isinstance(path, str | bytes | os.PathLike):
        return False
    try:
        status = os.stat(path, follow_symlinks=follow_symlinks)
        if not stat.S_ISREG(status.st_mode) or status.st_mtime >= _STARTED_AT:
            return False
        with open(path, "rb") as file:
            return b"\0" in file.read(_BYTES_READ)
    except (OSError, ValueError):  # The script's own call reports these.
        return False


def _refuse(path: Any, folder: int | None = None, *, follow_symlinks: bool = False) -> None:
    """`folder` is the descriptor that a relative path starts from, if any."""
    if isinstance(path, int):
        return
    path = os.fsdecode(path)
    if folder is not None and folder >= 0:
        path = os.path.join(os.readlink(f"/proc/self/fd/{folder}"), path)
    if is_protected(path, follow_symlinks=follow_symlinks):
        raise PermissionError(
            f"with --fake-tensors the script may not replace or remove {path!r}, which may hold "
            "real results; point the script at an empty folder"
        )


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "os.truncate" or (event == "open" and arguments[2] & os.O_TRUNC):
        _refuse(arguments[0], follow_symlinks=True)
    elif event == "os.remove":
        _refuse(*arguments)
    elif event == "os.rename":
        _refuse(arguments[1], arguments[3])
    elif event == "shutil.rmtree":  # Before it removes the text files that go with a checkpoint.
        for folder, _, names in os.walk(arguments[0]):
            for name in names:
                _refuse(os.path.join(folder, name))


def install() -> None:
    sys.addaudithook(_audit)
