"""The key-value stores that launchers and frameworks provide."""

import contextlib
import datetime
import importlib
import os
import socket
import stat
import sys
from typing import Any

from orthostrat._interop import paddle_private, torch_private


def _of_torchrun(timeout: float) -> Any:
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        limit = datetime.timedelta(seconds=min(timeout, 10**6))
        store_class = importlib.import_module("torch.distributed").TCPStore
        return store_class(address, port, is_master=False, timeout=limit, wait_for_workers=False)
    return None


def send_without_delay(port: int) -> None:
    """Paddle's client writes a request in pieces, and so waits 40 ms for an acknowledgement."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError, IndexError):
            # `fromfd` leaks its copy of any other kind of descriptor.
            if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                continue
            with socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as connection:
                if connection.getpeername()[1] == port:
                    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)


def _of_paddle(timeout: float) -> Any:
    endpoints = os.environ.get("PADDLE_MASTER") or os.environ.get("PADDLE_TRAINER_ENDPOINTS")
    if not endpoints or "PADDLE_TRAINER_ID" not in os.environ:
        return None
    # Rank 0 serves it. A client of our own, since Paddle's must not be used by two threads.
    paddle_private.start_global_store()
    host, _, port = endpoints.partition(",")[0].rpartition(":")
    store = paddle_private.connect_to_store(host, int(port), int(min(timeout, 10**6)) + 1)
    send_without_delay(int(port))
    return store


def of_launcher(timeout: float) -> Any:
    """torchrun's store, or else Paddle's, or else None."""
    store = _of_torchrun(timeout)
    return _of_paddle(timeout) if store is None else store


def of_torch_distributed() -> Any:
    """The store of torch's default process group, or None if there is no such group."""
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_available() and dist.is_initialized():
        return torch_private.default_store()
    return None
