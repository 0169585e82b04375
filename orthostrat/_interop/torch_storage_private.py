"""Keeps the memory of a CPU torch tensor allocated while an asynchronous call uses it.

A reference to a storage is not enough, as `storage.resize_(0)` frees its memory. Importing this
module does not import torch.
"""

from __future__ import annotations

import sys
import weakref

from orthostrat._interop.torch_private import hide_from_compiler
from orthostrat._typing import Any


class _MemoryOwner:
    """Owns a storage's memory until it is dropped. The storage still points at that memory.

    Meanwhile torch refuses to resize the storage, so this object also serves as its `resize_`.
    """

    __slots__ = ("__weakref__", "_memory", "_proxy", "_served")

    def __init__(self, storage: Any, pointer_only: Any) -> None:
        self._served, self._memory = storage, pointer_only
        storage._swap_data_ptr_(pointer_only)
        storage.resize_ = self._proxy = weakref.proxy(self)

    def itself(self) -> _MemoryOwner:
        """Turns the weak proxy into a strong reference."""
        return self

    def __call__(self, size: int) -> Any:
        """Gives the storage new memory, as torch does, but leaves the old memory allocated."""
        storage = self._served
        if size != storage.nbytes():
            resized = type(storage)(device="cpu") if size == 0 else storage.clone().resize_(size)
            # torch swaps only storages of equal size, unless one is empty.
            storage._swap_data_ptr_(type(storage)(device="cpu"))
            storage._swap_data_ptr_(resized)
            del storage.resize_
        return storage

    def __del__(self) -> None:
        storage, memory = self._served, self._memory
        # If two threads made owners at once, only one has the memory, and that one is resizable.
        if storage.data_ptr() == memory.data_ptr() and memory.resizable():
            storage._swap_data_ptr_(memory)
        if storage.__dict__.get("resize_") is self._proxy:
            del storage.resize_


def keep_memory(tensor: Any) -> object:
    """Returns an object that keeps the tensor's memory allocated, as far as torch allows."""
    storage = tensor.untyped_storage()
    if not storage.resizable():
        owner = storage.__dict__.get("resize_")
        return storage if owner is None else owner.itself()
    # torch knows shared and pinned memory by its owner, so that must remain the storage.
    if not tensor.is_cpu or storage.is_shared() or tensor.is_pinned():
        return storage
    if not hasattr(storage, "_swap_data_ptr_"):
        return storage
    point_at = sys.modules["torch"]._C._construct_storage_from_data_pointer
    return _MemoryOwner(storage, point_at(storage.data_ptr(), storage.device, storage.nbytes()))


if sys.modules.get("torch"):
    hide_from_compiler(_MemoryOwner, keep_memory)
