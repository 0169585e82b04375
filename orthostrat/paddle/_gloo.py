"""Gives each of Paddle's Gloo groups its own store, which makes `new_group` reliable on CPUs.

All of Paddle's Gloo groups publish their members' addresses under the same keys. So a member may
read those of an earlier group, or of one that other ranks are making, and then fails or hangs.
"""

import itertools
import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import paddle.distributed as dist

from orthostrat._interop import paddle_private
from orthostrat._job.stores import send_without_delay

_groups_made = itertools.count()


def _serve(host: str) -> tuple[Any, int]:
    with socket.socket() as probe:
        probe.bind(("", 0))
        port = probe.getsockname()[1]
    return paddle_private.serve_store(host, port), port


def _open_store(job_store: Any, key: str, serves: bool) -> Any:
    if serves:
        host = os.environ["PADDLE_CURRENT_ENDPOINT"].rpartition(":")[0]
        store, port = _serve(host)
        job_store.set(key, f"{host}:{port}")
    else:
        host, _, number = job_store.get(key).decode().rpartition(":")
        store = paddle_private.connect_to_store(host, port := int(number))
    send_without_delay(port)
    return store


@contextmanager
def own_store(ranks: Sequence[int]) -> Iterator[None]:
    """The group made in this block gets a store of its own, served by its lowest rank."""
    key, rank = f"orthostrat/gloo/{next(_groups_made)}", dist.get_rank()
    job_store = paddle_private.default_store()
    if paddle_private.uses_gloo() and len(ranks) > 1 and rank in ranks:
        paddle_private.set_default_store(_open_store(job_store, key, serves=rank == min(ranks)))
    try:
        yield
    finally:
        paddle_private.set_default_store(job_store)
