"""Sharded checkpoints, as docs/checkpoints.md describes them.

These modules decide who writes and reads what; csrc/checkpoint copies and checks the bytes. They
are imported at first use, which keeps hashlib and json out of the start of a job.
"""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from orthostrat._core import Layout, OrthogonalStrategy

if TYPE_CHECKING:
    from orthostrat._checkpoint.background import SaveTask


def save_sharded(
    path: str | os.PathLike[str],
    tensors: Mapping[str, Any],
    strategy: OrthogonalStrategy | Layout,
    *,
    extra: Any = None,
    replace: bool = False,
    sync_op: bool = True,
) -> "SaveTask | Any":
    """Save each name's `(tensor, placement)` in a folder, with the JSON values `extra`.

    Every rank of the strategy calls it. The folder's previous checkpoint stays whole until the new
    one is. Without `replace`, a save that would drop one of its tensors is refused. With
    `sync_op=False` it returns a task once it has copied the tensors, and goes on in the background.
    """
    from orthostrat._checkpoint.save import save

    return save(path, tensors, strategy, extra, replace, sync_op)


def load_sharded(
    path: str | os.PathLike[str],
    tensors: Mapping[str, Any],
    strategy: OrthogonalStrategy | Layout,
    *,
    cast: bool = False,
) -> Any:
    """Fill each name's entry from a checkpoint of any layout, and return its `extra`.

    `path` may also be a safetensors file or a Hugging Face model folder. `cast` converts between
    float types. Every rank of the strategy calls it. If any finds a fault, no tensor is changed.
    """
    from orthostrat._checkpoint.background import wait_for_earlier
    from orthostrat._checkpoint.load import load

    wait_for_earlier(path, with_this_threads=False)
    return load(path, tensors, strategy, cast)


def compare_replicas(tensors: Mapping[str, Any], strategy: OrthogonalStrategy | Layout) -> None:
    """Raise MismatchError, naming the tensor and the ranks, unless all replicas have the same bits.

    Every rank of the strategy calls it, with the entries that a save would take.
    """
    from orthostrat._checkpoint.replicas import compare

    compare(tensors, strategy)
