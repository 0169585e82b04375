"""The first rank's work on a checkpoint's folder: lock it, commit the new index, remove old files.

The names of a save's files start with a random save id. The save commits by renaming its temporary
index, so another save that renames that file first has stopped it for good. Files are removed only
after that, which keeps a checkpoint whole even on a file system without locks.
"""

import contextlib
import errno
import fcntl
import os
import re
from collections.abc import Collection, Container, Iterator
from typing import NamedTuple

from orthostrat._checkpoint import index as index_format
from orthostrat._checkpoint.channels import CallIdentity
from orthostrat._checkpoint.index import (
    PART_FILE,
    Index,
    save_id_of,
    stopped_name,
    temporary_index_name,
)
from orthostrat._checkpoint.reader import is_being_read, open_index
from orthostrat._documents import commit_file, naming_path
from orthostrat._errors import CheckpointError
from orthostrat._nfs import refresh
from orthostrat._paths import user_path
from orthostrat._permissions import Permissions, create, read_permissions
from orthostrat._text import counted

_LOCK = ".orthostrat.lock"
_TEMPORARY_INDEX = re.compile(r"\.[0-9a-f]{16}\.index")
_OURS = re.compile(rf"{PART_FILE.pattern}|\.[0-9a-f]{{16}}\.(index|stopped)")
_ADVICE = "save to another folder, or pass replace=True to discard what this one holds"


class Claim(NamedTuple):
    save_id: str
    older: set[str]
    """The ids of earlier saves. None of them can commit any more."""
    permissions: Permissions | None
    """The permissions to give the files of parts."""


def _sync(folder: str) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # The file system has nothing to sync for a folder.
            raise
    finally:
        os.close(descriptor)


def _make(folder: str) -> None:
    if not os.path.isdir(folder):
        _make(parent := os.path.dirname(folder))
        os.makedirs(folder, exist_ok=True)
        _sync(parent)


def _remove(folder: str, name: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(os.path.join(folder, name))


def read_path(path: str | os.PathLike[str]) -> str:
    """Makes the path absolute, as another thread may change directory. Links are not resolved."""
    if re.match(r"\w+://", folder := user_path(path)):
        raise ValueError(f"path must be a folder on a mounted file system, not the URL {folder!r}")
    return folder if os.path.isabs(folder) else os.path.join(os.getcwd(), folder)


def resolve(folder: str) -> str:
    """The path without links, once this host has forgotten which names it found missing."""
    refresh(folder)
    return os.path.realpath(folder)


class Destination(CallIdentity):
    """A save's folder. Ranks that spell it differently match on a file that the first creates."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not os.fspath(path):
            raise ValueError("path is empty")
        self.folder = read_path(path)
        self._marker = temporary_index_name(os.urandom(8).hex())
        super().__init__(self.folder)

    def add_keys(self, first_rank_keys: Collection[str] | None) -> None:
        folder = resolve(self.folder)
        if first_rank_keys is None:
            with contextlib.suppress(OSError):  # `claimed` reports the error.
                _make(folder)
                open(os.path.join(folder, self._marker), "ab").close()
                self.keys.add(self._marker)
        for name in filter(_TEMPORARY_INDEX.fullmatch, first_rank_keys or ()):
            if os.path.exists(os.path.join(folder, name)):
                self.keys.add(name)

    def close(self) -> None:
        if self._marker in self.keys:
            _remove(self.folder, self._marker)


@contextlib.contextmanager
def _locked(folder: str) -> Iterator[None]:
    lock = os.open(os.path.join(folder, _LOCK), os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CheckpointError(f"another save is writing to {folder!r}") from None
        except OSError:
            pass  # Some cluster file systems are mounted without locks.
        yield
    finally:
        with contextlib.suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_UN)  # A child forked meanwhile would keep it.
        os.close(lock)


def _stop_others(folder: str, own: str) -> set[str]:
    """Stops other saves, and returns the ids of those that have committed or never will."""
    save_ids = set(map(save_id_of, filter(_OURS.fullmatch, os.listdir(folder)))) - {own}
    for save_id in list(save_ids):
        try:
            os.rename(_temporary_path(folder, save_id), os.path.join(folder, stopped_name(save_id)))
        except OSError:
            if os.path.lexists(_temporary_path(folder, save_id)):
                save_ids.remove(save_id)
    return save_ids


def _remove_unused(folder: str, save_ids: Collection[str], kept: Container[str]) -> None:
    unused: dict[str, list[str]] = {save_id: [] for save_id in save_ids}
    for name in filter(PART_FILE.fullmatch, os.listdir(folder)):
        if save_id_of(name) in unused and name not in kept:
            unused[save_id_of(name)].append(name)
    for save_id, names in unused.items():
        if not is_being_read(folder, names):
            # The stopped index goes last: parts with no index of any kind would look like damage.
            for name in (*names, stopped_name(save_id)):
                _remove(folder, name)


def _open_previous(folder: str) -> Index:
    try:
        return open_index(folder)
    except FileNotFoundError:
        return Index({}, {}, None)


def _require_all_kept(folder: str, previous: Index, names: Container[str]) -> None:
    if dropped := [name for name in previous.tensors if name not in names]:
        listed = ", ".join(map(repr, dropped[:3])) + ", ..." * (len(dropped) > 3)
        raise CheckpointError(
            f"this save would drop {counted(len(dropped), 'tensor')} of the checkpoint "
            f"{folder!r}: {listed}; save all tensors in one call, {_ADVICE}"
        )


def _take_over(folder: str, save_id: str, names: Container[str], replace: bool) -> Claim:
    older = _stop_others(folder, save_id)
    try:
        previous = _open_previous(folder)
    except (OSError, CheckpointError) as error:
        # Without a valid index no file is known to be unused, so all stay until the commit.
        if replace:
            files = list(filter(PART_FILE.fullmatch, os.listdir(folder)))
        elif isinstance(error, CheckpointError):
            raise CheckpointError(f"{error}; {_ADVICE}") from None
        elif error.errno:
            raise OSError(error.errno, f"{error.strerror}; {_ADVICE}", error.filename) from None
        else:
            raise
    else:
        if not replace:
            _require_all_kept(folder, previous, names)
        _remove_unused(folder, older, previous.files)
        files = list(previous.files)
    # A part may end up in any file, so each file gets only what all of the old ones allowed.
    permissions = read_permissions(os.path.join(folder, name) for name in files)
    return Claim(save_id, older, permissions or read_permissions([_index_path(folder)]))


def _temporary_path(folder: str, save_id: str) -> str:
    return os.path.join(folder, temporary_index_name(save_id))


def _index_path(folder: str) -> str:
    return os.path.join(folder, index_format.NAME)


def _undo(folder: str, save_id: str, has_begun: bool) -> None:
    has_index = os.path.lexists(_index_path(folder))
    # A signal handler may have raised just after the commit.
    may_have_committed = has_index and not os.path.lexists(_temporary_path(folder, save_id))
    _remove_unused(folder, [save_id], open_index(folder).files if may_have_committed else ())
    # Other ranks may still be writing, and only the temporary index shows that their files belong
    # to an unfinished save.
    if has_index or not has_begun:
        _remove(folder, temporary_index_name(save_id))


@contextlib.contextmanager
def claimed(folder: str, names: Container[str] = (), replace: bool = False) -> Iterator[Claim]:
    """Starts a save of `names`, and removes its files on failure.

    No other rank removes a file, as none can know that the save has not committed meanwhile.
    """
    _make(folder)
    with _locked(folder):
        save_id = os.urandom(8).hex()
        # A killed save's files could fill the disk, leaving no room for the temporary index.
        if any(map(_TEMPORARY_INDEX.fullmatch, os.listdir(folder))):
            with contextlib.suppress(OSError, CheckpointError):
                older = _stop_others(folder, save_id)
                _remove_unused(folder, older, _open_previous(folder).files)
        # This file is created before the folder is listed, so one of two saves sees the other.
        temporary = _temporary_path(folder, save_id)
        create(temporary, is_private=os.path.exists(_index_path(folder))).close()
        claim = None
        try:
            yield (claim := _take_over(folder, save_id, names, replace))
        except BaseException:
            with contextlib.suppress(OSError, CheckpointError):
                _undo(folder, save_id, has_begun=claim is not None)
            raise


def files_removed(folder: str) -> CheckpointError:
    return CheckpointError(f"this save's files in {folder!r} were removed, perhaps by another save")


def commit(folder: str, save_id: str, index: Index) -> None:
    """Replaces the old checkpoint, in one atomic rename."""
    path, temporary = _index_path(folder), _temporary_path(folder, save_id)
    _sync(folder)
    try:
        for name in index.files:
            os.stat(os.path.join(folder, name))
        with naming_path(path, temporary), open(temporary, "r+b") as file:
            index_format.write_index(file, index)
            commit_file(file, temporary, path)
    except FileNotFoundError:
        raise files_removed(folder) from None


def drop_previous(folder: str, claim: Claim, index: Index) -> None:
    _sync(folder)  # Otherwise a power cut could restore the old index without its files.
    _remove_unused(folder, {claim.save_id, *claim.older}, index.files)
