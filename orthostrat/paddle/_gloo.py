"""Makes Paddle's `new_group` dependable on CPUs.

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
from paddle.base import core
from paddle.distributed import collective

from orthostrat._job.stores import send_without_delay

_groups_made = itertools.count()


def _serve(host: str) -> tuple[Any, int]:
    with socket.socket() as probe:
        probe.bind(("", 0))
        port = probe.getsockname()[1]
    return core.TCPStore(host, port, True, 0), port


def _open_store(jobs_store: Any, key: str, serves: bool) -> Any:
    if serves:
        host = os.environ["PADDLE_CURRENT_ENDPOINT"].rpartition(":")[0]
        store, port = _serve(host)
        jobs_store.set(key, f"{host}:{port}")
    else:
        host, _, number = jobs_store.get(key).decode().rpartition(":")
        store = core.TCPStore(host, port := int(number), False, 0)
    send_without_delay(port)
    return store


@contextmanager
def own_store(ranks: Sequence[int]) -> Iterator[None]:
    """Gives the group that this block makes a store to itself, which its lowest rank serves."""
    key, rank = f"orthostrat/gloo/{next(_groups_made)}", dist.get_rank()
    jobs_store = collective._default_store
    if collective._default_backend == "gloo" and len(ranks) > 1 and rank in ranks:
        collective._set_default_store(_open_store(jobs_store, key, serves=rank == min(ranks)))
    try:
        yield
    finally:
        collective._set_default_store(jobs_store)
