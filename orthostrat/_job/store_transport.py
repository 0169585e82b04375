"""Mailboxes for the extension's letters, in a directory or a framework's store.

An address is random but for its low bits, which count the jobs that the process has run before:
a rank's next job must not meet a peer that is still in the last one.
"""

import contextlib
import os
import secrets
import shutil
import time
from collections import Counter
from pathlib import Path
from typing import Any, Protocol

_GENERATIONS = 1 << 12


class Mailbox(Protocol):
    """One rank's. After `claim`, only the clerk's thread calls it."""

    address: int

    def claim(self) -> None:
        """Publish the address, in place of any that an earlier run of this rank left."""

    def find(self, rank: int) -> int:
        """The address that the rank published last, or 0."""

    def post(self, rank: int, address: int, letter: bytes) -> None: ...

    def collect(self) -> list[bytes]:
        """What has come, with each sender's letters in order."""

    def leave(self) -> None: ...

    def explain(self, error: BaseException) -> str:
        """Word a failure of one of the other methods."""


def _new_address(generation: int) -> int:
    return (1 + secrets.randbits(48)) * _GENERATIONS + generation % _GENERATIONS


def _if_same_generation(found: int, own: int) -> int:
    return found if (found - own) % _GENERATIONS == 0 else 0


def _listed(directory: Path) -> list[str]:
    try:
        return os.listdir(directory)
    except FileNotFoundError:
        return []


class DirectoryMailbox:
    """`<store>/<job>/<rank>/<address>/`, with a file for each letter."""

    # Seconds after which an untouched job's folder is taken for that of one that was killed.
    ABANDONED_AFTER = 24 * 3600

    def __init__(self, store: str, job: str, rank: int, generation: int) -> None:
        self.address = _new_address(generation)
        self._store, self._rank = Path(store), rank
        self._root = self._store / f"orthostrat-{job}"
        self._own = self._root / str(rank) / str(self.address)
        self._sent: Counter[int] = Counter()
        self._received: Counter[str] = Counter()

    def _discard(self, mailbox: Path) -> None:
        # Renamed first, so that no sender adds to it.
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(mailbox.rename(mailbox.with_suffix(".old")), ignore_errors=True)

    def claim(self) -> None:
        self._store.mkdir(parents=True, exist_ok=True)
        for name in _listed(self._own.parent):
            self._discard(self._own.with_name(name))
        # The last rank to leave an earlier job removes these folders, and may be doing so now.
        for tries_left in reversed(range(5)):
            try:
                self._root.mkdir(0o700, exist_ok=True)
                self._own.parent.mkdir(exist_ok=True)
                self._own.mkdir()
                break
            except (FileNotFoundError, FileExistsError):
                if not tries_left:
                    raise
        if self._rank == 0:
            self._sweep()

    def _sweep(self) -> None:
        now = self._own.stat().st_mtime  # By the file server's clock.
        for job in self._store.glob("orthostrat-" + "[0-9a-f]" * 24):
            with contextlib.suppress(OSError):
                if now - job.stat().st_mtime > self.ABANDONED_AFTER:
                    shutil.rmtree(job)

    def find(self, rank: int) -> int:
        with contextlib.suppress(FileNotFoundError):
            # The clerk checks this rank's claim every few seconds, which shows that the job lives.
            if rank == self._rank:
                os.utime(self._root)
            # Opening a folder makes NFS forget which names it did not find there.
            os.close(os.open(self._root, os.O_RDONLY))
        names = filter(str.isdecimal, _listed(self._root / str(rank)))
        return _if_same_generation(max(map(int, names), default=0), self.address)

    def post(self, rank: int, address: int, letter: bytes) -> None:
        path = self._root / f"{rank}/{address}/{self.address}-{self._sent[address]}"
        self._sent[address] += 1
        with contextlib.suppress(FileNotFoundError):
            draft = path.with_suffix(".draft")
            draft.write_bytes(letter)
            draft.rename(path)

    def collect(self) -> list[bytes]:
        letters, names = [], set(_listed(self._own))
        # A listing may miss a file that is newer than the listing, and show a still newer one.
        for sender in {name.partition("-")[0] for name in names}:
            while (name := f"{sender}-{self._received[sender]}") in names:
                letters.append((self._own / name).read_bytes())
                (self._own / name).unlink()
                self._received[sender] += 1
        return letters

    def leave(self) -> None:
        self._discard(self._own)
        with contextlib.suppress(OSError):
            self._own.parent.rmdir()
            self._root.rmdir()

    def explain(self, error: BaseException) -> str:
        return (
            f"the store {str(self._store)!r} cannot be used: {error}; "
            "it must be a directory that all ranks can write to"
        )


class KeyValueMailbox:
    """On `add`, `set` and `get`, which are all that torch's and Paddle's stores have in common.

    `get` waits for its key, so whatever is polled is a number, read by adding 0.
    """

    # torch refuses a value above 8 MiB, and Paddle hangs on one that is somewhat larger.
    PIECE = 1 << 20
    LINGER = 3.0

    def __init__(self, store: Any, job: str, rank: int, size: int, generation: int) -> None:
        self.address = _new_address(generation)
        self._store, self._prefix, self._rank, self._size = store, f"orthostrat/{job}", rank, size
        self._received = 0

    def claim(self) -> None:
        self._store.set(f"{self._prefix}/rank/{self._rank}", str(self.address))

    def find(self, rank: int) -> int:
        return _if_same_generation(self._store.add(f"{self._prefix}/rank/{rank}", 0), self.address)

    def post(self, rank: int, address: int, letter: bytes) -> None:
        box, starts = f"{self._prefix}/{address}", range(0, len(letter), self.PIECE)
        first = self._store.add(box, len(starts)) - len(starts)
        for slot, start in enumerate(starts, first):
            mark = b"." if start == starts[-1] else b"+"
            self._store.set(f"{box}/{slot}", mark + letter[start : start + self.PIECE])

    def _forget(self, key: str) -> None:
        if hasattr(self._store, "delete_key"):
            self._store.delete_key(key)
        else:
            self._store.set(key, "")

    def collect(self) -> list[bytes]:
        box, letters, pieces = f"{self._prefix}/{self.address}", [], []
        # torch's FileStore grows with every `add`, so an idle rank must only look.
        if hasattr(self._store, "check") and not self._store.check([f"{box}/{self._received}"]):
            return []
        for slot in range(self._received, self._store.add(box, 0)):
            piece = self._store.get(f"{box}/{slot}")
            self._forget(f"{box}/{slot}")
            self._received += 1
            pieces.append(piece[1:])
            if piece[:1] == b".":
                letters.append(b"".join(pieces))
                pieces.clear()
        return letters

    def leave(self) -> None:
        """Rank 0 often hosts the store, so it gives the others time to read their last letters."""
        first = self.address if self._rank == 0 else self.find(0)
        left, give_up = f"{self._prefix}/{first}/left", time.monotonic() + self.LINGER
        count = self._store.add(left, 1)
        while self._rank == 0 and count < self._size and time.monotonic() < give_up:
            time.sleep(0.01)
            count = self._store.add(left, 0)

    def explain(self, error: BaseException) -> str:
        reason = str(error).strip().partition("\n")[0]
        return f"the job's {type(self._store).__name__} failed, or its host has exited: {reason}"


def name_job(store: Any) -> str:
    """A name that all users of this store agree on, and that no other store gives."""
    if store.add("orthostrat/namers", 1) == 1:
        store.set("orthostrat/name", secrets.token_hex(12))
    return str(store.get("orthostrat/name").decode())
