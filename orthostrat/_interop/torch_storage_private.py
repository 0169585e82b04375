"""Keeps the memory of a CPU torch tensor allocated while an asynchronous call uses it.

A reference to a storage is not enough, as `storage.resize_(0)` frees its memory. So that method is
overridden during the call. Resizes from C++ bypass the override. Stopping those would need the
storage marked as not resizable, which breaks programs that never wait for a finished call, and
cannot be told from the permanent mark that `numpy()` sets.

Importing this module does not import torch.
"""

from __future__ import annotations

import sys

from orthostrat._interop.torch_private import hide_from_compiler
from orthostrat._typing import Any


class _ResizeOverride:
    """Serves as a storage's `resize_` until the last hold on it is dropped, or the first resize."""

    __slots__ = ("_old_memory", "holds", "storage")

    def __init__(self, storage: Any) -> None:
        self.storage, self.holds = storage, 0

    def __call__(self, size: int) -> Any:
        """Gives the storage new memory, as torch does, but leaves the old memory allocated."""
        storage, make = self.storage, type(self.storage)
        if storage.__dict__.get("resize_") is not self:
            return storage.resize_(size)
        # torch knows shared and pinned memory by its owner, so that must remain the storage.
        if not storage.resizable() or storage.is_shared() or storage.is_pinned():
            return make.resize_(storage, size)
        if size != storage.nbytes():
            resized = make(device="cpu") if size == 0 else storage.clone().resize_(size)
            # torch swaps only storages of equal size, unless one is empty.
            self._old_memory = make(device="cpu")
            storage._swap_data_ptr_(self._old_memory)
            storage._swap_data_ptr_(resized)
            storage.__dict__.pop("resize_", None)
        return storage


class _Hold:
    """One call's share in the override.

    No function is called between reading the storage's attributes and changing them, so Python does
    not switch threads there. A lock could deadlock in `__del__`.
    """

    __slots__ = ("_override",)

    def __init__(self, storage: Any) -> None:
        attributes, override = storage.__dict__, _ResizeOverride(storage)
        if "resize_" not in attributes:
            attributes["resize_"] = override
        elif attributes["resize_"].__class__ is _ResizeOverride:
            override = attributes["resize_"]
        override.holds += 1
        self._override = override

    def __del__(self) -> None:
        override = self._override
        attributes = override.storage.__dict__
        override.holds -= 1
        if not override.holds and "resize_" in attributes and attributes["resize_"] is override:
            del attributes["resize_"]


def keep_memory(tensor: Any) -> object:
    """Returns an object that keeps the tensor's memory allocated, as far as torch allows."""
    storage = tensor.untyped_storage()
    return _Hold(storage) if tensor.is_cpu and hasattr(storage, "_swap_data_ptr_") else storage


if sys.modules.get("torch"):
    hide_from_compiler(_ResizeOverride, _Hold, keep_memory)
