"""Tells the variables that a child of `multiprocessing` inherited from those that it has set."""

from __future__ import annotations

import os
import sys

_NAMES = ("RANK", "LOCAL_RANK")
_at_fork: dict[str, str] | None = None


def remember_at_fork() -> None:
    global _at_fork
    _at_fork = {name: os.environ[name] for name in _NAMES if name in os.environ}


def inherited_environ() -> dict[str, str] | None:
    """RANK and LOCAL_RANK as this child began, or None if it was forked before the import."""
    if sys.modules["multiprocessing"].get_start_method(allow_none=True) in ("fork", None):
        return _at_fork
    try:
        with open("/proc/self/environ", "rb") as file:
            entries = [os.fsdecode(entry).partition("=") for entry in file.read().split(b"\0")]
    except OSError:
        return None
    return {name: value for name, _, value in entries if name in _NAMES}
