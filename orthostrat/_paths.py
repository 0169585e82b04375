"""Paths that users give. Every rank may import it, so it needs only `os`."""

from __future__ import annotations

import os


def user_path(path: str | bytes | os.PathLike[str] | os.PathLike[bytes]) -> str:
    """Expands a leading `~`, which no shell does for a path in code or in `--option=~/file`."""
    return os.path.expanduser(os.fsdecode(path))
