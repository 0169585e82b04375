"""Carries out-of-band (OOB) messages between hosts, through a directory or a framework's store.

Each rank receives at an address, which is random but for its low bits. Those count the jobs that
the process has run before, so that a rank's next job cannot connect to a peer still in the last.
"""

import contextlib
import os
import secrets
import shutil
import time
from collections import Counter
from pathlib import Path
from typing import Any, Protocol

from orthostrat._nfs import refresh

_GENERATIONS = 1 << 12


class Transport(Protocol):
    """One rank's end of the OOB channel. After `claim`, only the OOB thread calls it."""

    address: int

    def claim(self) -> None:
        """Publish the address, in place of any that an earlier run of this rank left."""

    def find(self, rank: int) -> int:
        """The address that the rank published last, or 0."""

    def post(self, rank: int, address: int, message: bytes) -> None: ...

    def collect(self) -> list[bytes]:
        """The messages that have arrived, with each sender's in order."""

    def leave(self) -> None: ...

    def explain(self, error: BaseException) -> str:
        """The error message for a failure of one of the other methods."""


def _new_address(generation: int) -> int:
    return (1 + secrets.randbits(48)) * _GENERATIONS + generation % _GENERATIONS


def _if_same_generation(found: int, own: int) -> int:
    return found if (found - own) % _GENERATIONS == 0 else 0


def _listed(directory: Path) -> list[str]:
    try:
        return os.listdir(directory)
    except FileNotFoundError:
        return []


class DirectoryTransport:
    """`<store>/<job>/<rank>/<address>/`, with a file for each message."""

    # Seconds after which an untouched folder counts as left behind by a killed job.
    ABANDONED_AFTER = 24 * 3600

    def __init__(self, store: str, job: str, rank: int, generation: int) -> None:
        self.address = _new_address(generation)
        self._store, self._rank = Path(store), rank
        self.folder = self._store / f"orthostrat-{job}"
        self._own = self.folder / str(rank) / str(self.address)
        self._sent: Counter[int] = Counter()
        self._received: Counter[str] = Counter()

    def _discard(self, inbox: Path) -> None:
        # Renamed first, so that no sender adds to it.
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(inbox.rename(inbox.with_suffix(".old")), ignore_errors=True)

    def claim(self) -> None:
        self._store.mkdir(parents=True, exist_ok=True)
        for name in _listed(self._own.parent):
            self._discard(self._own.with_name(name))
        # The last rank to leave an earlier job removes these folders, and may be doing so now.
        for tries_left in reversed(range(5)):
            try:
                self.folder.mkdir(0o700, exist_ok=True)
                self._own.parent.mkdir(exist_ok=True)
                self._own.mkdir()
                break
            except (FileNotFoundError, FileExistsError):
                if not tries_left:
                    raise
        if self._rank == 0:
            self._remove_abandoned_jobs()

    def _remove_abandoned_jobs(self) -> None:
        now = self._own.stat().st_mtime  # By the file server's clock.
        for job in self._store.glob("orthostrat-" + "[0-9a-f]" * 24):
            with contextlib.suppress(OSError):
                if now - job.stat().st_mtime > self.ABANDONED_AFTER:
                    shutil.rmtree(job)

    def find(self, rank: int) -> int:
        with contextlib.suppress(FileNotFoundError):
            # The OOB thread checks its own address every few seconds, which marks the job alive.
            if rank == self._rank:
                os.utime(self.folder)
        refresh(self.folder)
        names = filter(str.isdecimal, _listed(self.folder / str(rank)))
        return _if_same_generation(max(map(int, names), default=0), self.address)

    def post(self, rank: int, address: int, message: bytes) -> None:
        path = self.folder / f"{rank}/{address}/{self.address}-{self._sent[address]}"
        if not self._sent[address]:
            refresh(path.parent)
        self._sent[address] += 1
        with contextlib.suppress(FileNotFoundError):
            temporary = path.with_suffix(".tmp")
            temporary.write_bytes(message)
            temporary.rename(path)

    def collect(self) -> list[bytes]:
        messages, names = [], set(_listed(self._own))
        # A listing may miss a file that is newer than the listing, and show a still newer one.
        for sender in {name.partition("-")[0] for name in names}:
            while (name := f"{sender}-{self._received[sender]}") in names:
                messages.append((self._own / name).read_bytes())
                (self._own / name).unlink()
                self._received[sender] += 1
        return messages

    def leave(self) -> None:
        self._discard(self._own)
        with contextlib.suppress(OSError):
            self._own.parent.rmdir()
            self.folder.rmdir()

    def explain(self, error: BaseException) -> str:
        return (
            f"the store {str(self._store)!r} cannot be used: {error}; "
            "it must be a directory that all ranks can write to"
        )


class KeyValueTransport:
    """Uses `add`, `set` and `get`, which are all that torch's and Paddle's stores have in common.

    `get` waits for its key, so whatever is polled is a number, read by adding 0.
    """

    # torch refuses a value above 8 MiB, and Paddle hangs on one that is somewhat larger.
    CHUNK_BYTES = 1 << 20
    LINGER_SECONDS = 3.0

    def __init__(self, store: Any, job: str, rank: int, size: int, generation: int) -> None:
        self.address = _new_address(generation)
        self._store, self._prefix, self._rank, self._size = store, f"orthostrat/{job}", rank, size
        self._received = 0

    def claim(self) -> None:
        self._store.set(f"{self._prefix}/rank/{self._rank}", str(self.address))

    def find(self, rank: int) -> int:
        return _if_same_generation(self._store.add(f"{self._prefix}/rank/{rank}", 0), self.address)

    def post(self, rank: int, address: int, message: bytes) -> None:
        inbox, starts = f"{self._prefix}/{address}", range(0, len(message), self.CHUNK_BYTES)
        first = self._store.add(inbox, len(starts)) - len(starts)
        for slot, start in enumerate(starts, first):
            mark = b"." if start == starts[-1] else b"+"
            self._store.set(f"{inbox}/{slot}", mark + message[start : start + self.CHUNK_BYTES])

    def _forget(self, key: str) -> None:
        if hasattr(self._store, "delete_key"):
            self._store.delete_key(key)
        else:
            self._store.set(key, "")

    def collect(self) -> list[bytes]:
        inbox, messages, chunks = f"{self._prefix}/{self.address}", [], []
        # torch's FileStore grows with every `add`, so an idle rank must only check.
        if hasattr(self._store, "check") and not self._store.check([f"{inbox}/{self._received}"]):
            return []
        for slot in range(self._received, self._store.add(inbox, 0)):
            chunk = self._store.get(f"{inbox}/{slot}")
            self._forget(f"{inbox}/{slot}")
            self._received += 1
            chunks.append(chunk[1:])
            if chunk[:1] == b".":
                messages.append(b"".join(chunks))
                chunks.clear()
        return messages

    def _departures_key(self) -> str:
        return f"{self._prefix}/{self.address if self._rank == 0 else self.find(0)}/left"

    def leave(self) -> None:
        """Rank 0 often hosts the store, so it gives the others time to read their last messages."""
        left, give_up = self._departures_key(), time.monotonic() + self.LINGER_SECONDS
        count = self._store.add(left, 1)
        while self._rank == 0 and count < self._size and time.monotonic() < give_up:
            time.sleep(0.01)
            count = self._store.add(left, 0)

    def explain(self, error: BaseException) -> str:
        reason = str(error).strip().partition("\n")[0]
        return f"the job's {type(self._store).__name__} failed, or its host has exited: {reason}"


class FallbackTransport(KeyValueTransport):
    """For a job that only may span hosts. The OOB thread leaves once all ranks prove node-local.

    Such a job outlives the store's server, and torch prints a stack trace for each failed poll.
    """

    IS_FALLBACK = True  # The OOB thread looks for this attribute.

    def _departures_key(self) -> str:
        # A rank may leave before rank 0 has published its address.
        return f"{self._prefix}/left/{self.address % _GENERATIONS}"


def name_job(store: Any) -> str:
    """A name that all users of this store agree on, and that no other store gives."""
    if store.add("orthostrat/namers", 1) == 1:
        store.set("orthostrat/name", secrets.token_hex(12))
    return str(store.get("orthostrat/name").decode())
