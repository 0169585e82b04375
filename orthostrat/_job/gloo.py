"""torch's Gloo, as csrc/backends/gloo/binding.h describes it. Its helper threads call this."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import os
import socket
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
_CHOOSE_NETWORK = "if it uses the wrong network, set GLOO_SOCKET_IFNAME"

_job_store: Any = None
_connections: dict[str, set[tuple[int, str]]] = {}
"""Those that appeared while each live context connected, as Gloo does not list its own."""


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


def _tcp_connections() -> set[tuple[int, str]]:
    """Each one's descriptor, and what that refers to."""
    found = set()
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            target = os.readlink(f"/proc/self/fd/{descriptor}")
            if target.startswith("socket:"):
                with socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as copy:
                    if isinstance(copy.getpeername(), tuple):
                        found.add((descriptor, target))
    return found


def _release_connections() -> None:
    """A forked child, such as a data loader's worker, would hide its parent's death from peers."""
    for descriptor, target in set().union(*_connections.values()):
        with contextlib.suppress(OSError), open(os.devnull, "rb") as nothing:
            if os.readlink(f"/proc/self/fd/{descriptor}") == target:
                os.dup2(nothing.fileno(), descriptor, inheritable=False)
    _connections.clear()


os.register_at_fork(after_in_child=_release_connections)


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
            before = _tcp_connections()
            self._group = dist.ProcessGroupGloo(
                self._store, self._position, self._size, _CONNECT_LIMIT
            )
            _connections[self._name] = _tcp_connections() - before
        except Exception as error:
            interface = os.environ.get("GLOO_SOCKET_IFNAME")
            advice = f"GLOO_SOCKET_IFNAME is {interface!r}" if interface else _CHOOSE_NETWORK
            raise ConnectionError(
                f"torch's Gloo, which carries CPU tensors between hosts, cannot connect: "
                f"{explain(error)}; {advice}"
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
        _connections.pop(self._name, None)
        self._group = None
        self._pending.clear()
        if self._store and isinstance(self._store.inner, _FolderStore):
            self._store.inner.clear()
