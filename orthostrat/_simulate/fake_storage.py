"""Storages that take no memory.

A fake tensor is an ordinary CPU tensor on pages that are mapped and never touched. So code that
cannot be intercepted, such as DDP's reducer, finds addresses and sizes as usual, and reads zeros.
"""

from __future__ import annotations

import mmap
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from orthostrat._simulate.patching import wrap

# Up to these sizes a tensor has memory. Integers decide what ranks do next: lengths, counts,
# indices and flags.
_MOST_FLOAT_BYTES, _MOST_INTEGER_BYTES = 4 << 10, 4 << 20
# Without it, Linux refuses a mapping that is larger than the machine's memory.
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)
_MADE_UP, _SIZE = "orthostrat_made_up", "orthostrat_size"


def is_large(count: int, dtype: torch.dtype) -> bool:
    is_float = dtype.is_floating_point or dtype.is_complex
    return count * dtype.itemsize > (_MOST_FLOAT_BYTES if is_float else _MOST_INTEGER_BYTES)


def is_made_up(tensor: Tensor) -> bool:
    return _MADE_UP in tensor.untyped_storage().__dict__


def mark_made_up(tensor: Tensor) -> None:
    tensor.untyped_storage().__dict__[_MADE_UP] = True


def is_fake(tensor: Tensor) -> bool:
    """Whether nothing may compute on the tensor. A small view of a fake tensor is not fake."""
    return is_large(tensor.numel(), tensor.dtype) and is_made_up(tensor)


def make_fake(tensor: Tensor, nbytes: int, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
    """Gives the tensor a new storage with no memory. No dispatch mode may be active."""
    pages = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE | _MAP_NORESERVE)
    storage = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
    storage.__dict__[_MADE_UP] = True
    return tensor.set_(storage, 0, shape, strides)


def _resize(original: Any, storage: Any, size: int) -> Any:
    """FSDP frees and restores its storages, which torch allows only on memory of its own."""
    if _MADE_UP not in storage.__dict__ or storage.resizable() or size > _capacity(storage):
        return original(storage, size)
    storage.__dict__[_SIZE] = size
    return storage


def _size(original: Any, storage: Any) -> Any:
    return storage.__dict__.get(_SIZE, original(storage))


_capacity = UntypedStorage.nbytes


def install() -> None:
    wrap(UntypedStorage, "resize_", _resize)
    wrap(UntypedStorage, "nbytes", _size)
    wrap(UntypedStorage, "size", _size)
