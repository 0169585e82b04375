"""The user's lines on the stack, in a traceback, or in what faulthandler has printed."""

import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterable

import orthostrat
from orthostrat import _core

Line = tuple[str, int]
"""A file's path, and a line's number."""
Stack = tuple[Line, ...]
"""The innermost line first."""

_DEPTH = 3
_OURS = (os.path.dirname(orthostrat.__file__) + os.sep, "<")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_INSTALLED = re.compile(r"/(site|dist)-packages/")
_FRAMEWORK = re.compile(r"-packages/(torch|paddle)/")
_DUMPED_LINE = re.compile(r'^  File "(.*)", line (\d+) in ', re.M)
_ESCAPE = re.compile(r"\\x[0-9a-f]{2}|\\u[0-9a-f]{4}|\\U[0-9a-f]{8}")
_RUNNER = os.path.join(os.path.dirname(__file__), "rank.py")
_COMMAND = getattr(sys.modules["__main__"], "__file__", None)


def _of_user(lines: Iterable[Line]) -> Stack:
    """Lines in installed packages count only if there are no others."""
    own, installed = [], []
    for path, number in lines:
        if path == _RUNNER:
            break
        if path.startswith(_OURS) or _FRAMEWORK.search(path):
            continue
        if _INSTALLED.search(path):
            installed.append((path, number))
        elif not path.startswith(_STANDARD_LIBRARY):
            own.append((path, number))
    return tuple(own or installed)[:_DEPTH]


def current() -> Stack:
    """As errors give it, unless the script itself is in an installed package."""
    lines = _core._site()[1]
    if lines and lines[-1][0] == _COMMAND:
        lines = lines[:-1]
    return lines or _of_frames(traceback.extract_stack())


def _of_frames(frames: traceback.StackSummary) -> Stack:
    return _of_user((frame.filename, frame.lineno or 0) for frame in reversed(frames))


def of_exception(error: BaseException) -> Stack:
    return _of_frames(traceback.extract_tb(error.__traceback__))


def of_dump(dump: bytes) -> Stack:
    """The main thread's, which faulthandler prints last."""
    text = dump.decode(errors="replace").rpartition("(most recent call first):")[2]
    return _of_user(
        (_ESCAPE.sub(lambda escape: chr(int(escape[0][2:], 16)), path), int(number))
        for path, number in _DUMPED_LINE.findall(text)
    )


def format_exception(error: BaseException) -> str:
    """As Python prints it, without the frames that run the script."""
    described = traceback.TracebackException.from_exception(error)
    while described.stack and described.stack[0].filename.endswith(
        (_RUNNER, "<frozen runpy>", f"{_STANDARD_LIBRARY}runpy.py")
    ):
        del described.stack[0]
    return "".join(described.format()).rstrip()
