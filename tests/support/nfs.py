"""Simulates one thing about an NFS client, in Python's own file functions: its cache of misses.

A name that was not found stays missing until this process opens or changes the folder that holds
it. A real client also forgets the name after a minute, which no test waits for.
"""

import builtins
import contextlib
import errno
import io
import os

import pytest

_lstat, _readlink = os.lstat, os.readlink


def _look_up(path, missing, follows):
    """Resolves a path name by name, as the kernel does, and adds the first miss to `missing`."""
    reached, ahead = "/", path.split("/")
    while ahead:
        step = os.path.normpath(os.path.join(reached, ahead.pop(0)))
        try:
            _lstat(step)
        except FileNotFoundError:
            missing.add(step)
        if step in missing or not (ahead or follows):
            return step, bool(ahead)
        try:
            ahead[:0] = os.path.join(reached, _readlink(step)).split("/")
            reached = "/"
        except OSError:
            reached = step
    return reached, False


@contextlib.contextmanager
def remembering_misses(share):
    """Paths that start with `share` are on the simulated mount."""
    missing = set()

    def forget(folder):
        missing.difference_update([each for each in missing if os.path.dirname(each) == folder])

    def wrap(function, creates=lambda *_: False, opens=False, follows=True):
        def call(path, *arguments, **options):
            if isinstance(path, int) or not os.fsdecode(path).startswith(str(share)):
                return function(path, *arguments, **options)
            reached, is_partial = _look_up(os.fsdecode(path), missing, follows)
            if creates(*arguments) and not is_partial:
                forget(os.path.dirname(reached))
            elif reached in missing:
                raise FileNotFoundError(errno.ENOENT, "a remembered miss", os.fspath(path))
            elif opens:
                forget(reached)
            return function(path, *arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("stat", "lstat", "readlink"):
            patch.setattr(os, name, wrap(getattr(os, name), follows=name == "stat"))
        patch.setattr(os, "listdir", wrap(os.listdir, opens=True))
        patch.setattr(os, "open", wrap(os.open, lambda flags, *_: flags & os.O_CREAT, opens=True))
        for name in ("mkdir", "rename", "replace"):
            patch.setattr(os, name, wrap(getattr(os, name), lambda *_: True, follows=False))
        for module in (builtins, io):
            patch.setattr(module, "open", wrap(module.open, lambda mode="r", *_: "r" not in mode))
        yield
