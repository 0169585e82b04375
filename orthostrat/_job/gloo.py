"""torch's Gloo, as csrc/backends/gloo/binding.h describes it. Its helper threads call this."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import sys
import threading
from datetime import timedelta
from pathlib import Path
from typing import Any

from orthostrat._nfs import refresh

# The core keeps the timeouts. One of Gloo's would close its sockets, and hide who is at fault.
_NO_LIMIT = timedelta(days=3650)
# For the sockets alone: by then every member has published its address.
_CONNECT_LIMIT = timedelta(seconds=60)
_UNUSED_TAG = 1 << 20

_job_store: Any = None


def use_store(store: Any) -> str:
    """Has Gloo exchange addresses in a folder or a torch store. Returns a remedy if it cannot."""
    global _job_store
    _job_store = store
    if isinstance(store, Path):
        return "" if importlib.util.find_spec("torch") else "install torch"
    dist = sys.modules.get("torch.distributed")
    is_torchs = dist and dist.is_available() and isinstance(store, dist.Store)
    return "" if is_torchs else "install torch and set ORTHOSTRAT_STORE"


def forget_store() -> None:
    """A torch store keeps its port or its file for as long as anything refers to it."""
    global _job_store
    _job_store = None


def explain(error: BaseException) -> str:
    """Leaves out Gloo's place in its source, and its advice."""
    line = str(error).strip().partition("\n")[0]
    return (line.partition("] ")[2] if line.startswith("[") else line).partition(". This is")[0]


class _FolderStore:
    """A file for each key. torch's FileStore needs locks, which cluster file systems may lack."""

    def __init__(self, folder: Path, prefix: str) -> None:
        self._folder, self._prefix = folder, prefix
        self._written: list[Path] = []

    def _path(self, key: str) -> Path:
        return self._folder / f"{self._prefix}-{key.encode().hex()}"

    def set(self, key: str, value: bytes) -> None:
        temporary = self._path(key).with_suffix(".tmp")
        temporary.write_bytes(value)
        self._written.append(temporary.rename(self._path(key)))

    def check(self, keys: list[str]) -> bool:
        refresh(self._folder)
        return all(self._path(key).exists() for key in keys)

    def get(self, key: str) -> bytes:
        return self._path(key).read_bytes()

    def clear(self) -> None:
        for path in self._written:
            path.unlink(missing_ok=True)


@functools.cache
def _abortable_store_class() -> Any:
    class AbortableStore(importlib.import_module("torch.distributed").Store):  # type: ignore[misc]
        """Polls, as a wait in a torch store cannot be ended, and would hold up the OOB thread."""

        def __init__(self, inner: Any, aborted: threading.Event) -> None:
            super().__init__()
            self.inner, self._aborted = inner, aborted

        def set(self, key: str, value: bytes) -> None:
            self.inner.set(key, value)

        def get(self, key: str) -> bytes:
            self.wait([key])
            return bytes(self.inner.get(key))

        def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
            delay = 0.001
            while not self.inner.check(keys):
                if self._aborted.wait(delay):
                    raise InterruptedError("the group was closed")
                delay = min(2 * delay, 0.1)

    return AbortableStore


class Context:
    def __init__(self, name: str, position: int, size: int) -> None:
        self._name, self._position, self._size = name, position, size
        self._aborted = threading.Event()
        self._group: Any = None
        self._store: Any = None
        # Gloo must not lose a buffer while its transfer is pending.
        self._pending: set[Any] = set()

    def connect(self) -> None:
        try:
            self._torch = importlib.import_module("torch")
            dist = importlib.import_module("torch.distributed")
            inner = (
                _FolderStore(_job_store, f"gloo-{self._name}")
                if isinstance(_job_store, Path)
                else dist.PrefixStore(f"orthostrat/gloo/{self._name}", _job_store)
            )
            self._store = _abortable_store_class()(inner, self._aborted)
            self._group = dist.ProcessGroupGloo(
                self._store, self._position, self._size, _CONNECT_LIMIT
            )
        except Exception as error:
            raise ConnectionError(
                f"torch's Gloo, which carries CPU tensors between hosts, cannot connect: "
                f"{explain(error)}; if it uses the wrong network, set GLOO_SOCKET_IFNAME"
            ) from error

    def start(self, sends: bool, memory: memoryview, peer: int, tag: int) -> Any:
        tensor = self._torch.frombuffer(memory, dtype=self._torch.uint8)
        work = (self._group.send if sends else self._group.recv)([tensor], peer, tag)
        self._pending.add(work)
        return work

    def wait(self, work: Any) -> None:
        work.wait(_NO_LIMIT)
        self._pending.remove(work)

    def abort(self) -> None:
        """Gloo has no abort, but a timeout on a live connection closes all and ends every wait."""
        self._aborted.set()
        for peer in range(self._size if self._group else 0):
            if peer != self._position:
                with contextlib.suppress(RuntimeError):
                    work = self.start(False, memoryview(bytearray(1)), peer, _UNUSED_TAG)
                    work.wait(timedelta(milliseconds=1))

    def close(self) -> None:
        self._group = None
        self._pending.clear()
        if self._store and isinstance(self._store.inner, _FolderStore):
            self._store.inner.clear()
