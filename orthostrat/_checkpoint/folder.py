"""What the first rank does to the folder: claims it, swaps the index, and clears what is left.

The names of a save's files start with its token. The save commits by renaming its draft, so whoever
renames that draft first has stopped it for good. Files are removed only after that, which keeps a
checkpoint whole even where the lock does nothing.
"""

import contextlib
import errno
import fcntl
import os
import re
from collections.abc import Collection, Container, Iterator
from typing import NamedTuple

from orthostrat._checkpoint import index as index_format
from orthostrat._checkpoint.channels import Subject
from orthostrat._checkpoint.index import PART_FILE, Index, draft_name, stopped_name, token_of
from orthostrat._checkpoint.reader import is_being_read, open_index
from orthostrat._documents import blaming, swap_in
from orthostrat._errors import CheckpointError
from orthostrat._paths import user_path
from orthostrat._permissions import Permissions, create, read_permissions
from orthostrat._plurals import counted

_LOCK = ".orthostrat.lock"
_DRAFT = re.compile(r"\.[0-9a-f]{16}\.index")
_OURS = re.compile(rf"{PART_FILE.pattern}|\.[0-9a-f]{{16}}\.(index|stopped)")
_ADVICE = "save to another folder, or pass replace=True to discard what this one holds"


class Claim(NamedTuple):
    token: str
    older: set[str]
    """The tokens of the saves that came before. None of them can commit any more."""
    permissions: Permissions | None
    """For the files of parts."""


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
    """Absolute, as another thread may change the working directory. It is not looked up."""
    if re.match(r"\w+://", folder := user_path(path)):
        raise ValueError(f"path must be a folder on a mounted file system, not the URL {folder!r}")
    return folder if os.path.isabs(folder) else os.path.join(os.getcwd(), folder)


class Destination(Subject):
    """A save's folder. Ranks that spell it differently know it by a draft that the first makes."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not os.fspath(path):
            raise ValueError("path is empty")
        self.folder = read_path(path)
        self._marker = draft_name(os.urandom(8).hex())
        super().__init__(self.folder)

    def add_keys(self, first_ranks: Collection[str] | None) -> None:
        if first_ranks is None:
            with contextlib.suppress(OSError):  # The claim reports it.
                _make(os.path.realpath(self.folder))
                open(os.path.join(self.folder, self._marker), "ab").close()
                self.keys.add(self._marker)
        for name in filter(_DRAFT.fullmatch, first_ranks or ()):
            if os.path.exists(os.path.join(self.folder, name)):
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
    """Returns the tokens of the saves that have committed already, or never will."""
    tokens = set(map(token_of, filter(_OURS.fullmatch, os.listdir(folder)))) - {own}
    for token in list(tokens):
        try:
            os.rename(*(os.path.join(folder, name(token)) for name in (draft_name, stopped_name)))
        except OSError:
            if os.path.lexists(os.path.join(folder, draft_name(token))):
                tokens.remove(token)
    return tokens


def _sweep(folder: str, tokens: Collection[str], kept: Container[str]) -> None:
    unused: dict[str, list[str]] = {token: [] for token in tokens}
    for name in filter(PART_FILE.fullmatch, os.listdir(folder)):
        if token_of(name) in unused and name not in kept:
            unused[token_of(name)].append(name)
    for token, names in unused.items():
        if not is_being_read(folder, names):
            # The draft goes last: files without it or an index would look like damage.
            for name in (*names, stopped_name(token)):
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


def _take_over(folder: str, token: str, names: Container[str], replace: bool) -> Claim:
    older = _stop_others(folder, token)
    try:
        previous = _open_previous(folder)
    except (OSError, CheckpointError) as error:
        if replace:  # Only a sound index says which files are unused, so all stay until the swap.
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
        _sweep(folder, older, previous.files)
        files = list(previous.files)
    # A part may move to any file, so each file gets only what all of the old ones allowed.
    permissions = read_permissions(os.path.join(folder, name) for name in files)
    return Claim(token, older, permissions or read_permissions([_index_path(folder)]))


def _index_path(folder: str) -> str:
    return os.path.join(folder, index_format.NAME)


def _undo(folder: str, token: str, has_begun: bool) -> None:
    has_index = os.path.lexists(_index_path(folder))
    # A signal's handler may have raised just after the swap.
    may_have_swapped = has_index and not os.path.lexists(os.path.join(folder, draft_name(token)))
    _sweep(folder, [token], open_index(folder).files if may_have_swapped else ())
    # Other ranks may still be writing, and only the draft shows that no index has been lost.
    if has_index or not has_begun:
        _remove(folder, draft_name(token))


@contextlib.contextmanager
def claimed(folder: str, names: Container[str] = (), replace: bool = False) -> Iterator[Claim]:
    """Starts a save of `names`, and removes its files on failure.

    No other rank removes a file, as none can know that the index has not been swapped meanwhile.
    """
    _make(folder)
    with _locked(folder):
        token = os.urandom(8).hex()
        # What a killed save left could fill the disk, so that not even a draft can be made.
        if any(map(_DRAFT.fullmatch, os.listdir(folder))):
            with contextlib.suppress(OSError, CheckpointError):
                older = _stop_others(folder, token)
                _sweep(folder, older, _open_previous(folder).files)
        # The draft comes before the look at the folder, so of two saves one sees the other.
        draft = os.path.join(folder, draft_name(token))
        create(draft, is_private=os.path.exists(_index_path(folder))).close()
        claim = None
        try:
            yield (claim := _take_over(folder, token, names, replace))
        except BaseException:
            with contextlib.suppress(OSError, CheckpointError):
                _undo(folder, token, has_begun=claim is not None)
            raise


def commit(folder: str, token: str, index: Index) -> None:
    """The one step that replaces the old checkpoint."""
    text, path = index_format.format_index(index), _index_path(folder)
    draft = os.path.join(folder, draft_name(token))
    _sync(folder)
    try:
        for name in index.files:
            os.stat(os.path.join(folder, name))
        with blaming(path, draft), open(draft, "r+b") as file:
            file.write(text)
            swap_in(file, draft, path)
    except FileNotFoundError:
        raise CheckpointError(
            f"this save's files in {folder!r} were removed, perhaps by another save"
        ) from None


def drop_previous(folder: str, claim: Claim, index: Index) -> None:
    _sync(folder)  # Or a power cut could bring the old index back without its files.
    _sweep(folder, {claim.token, *claim.older}, index.files)
