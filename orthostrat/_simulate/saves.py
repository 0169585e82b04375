"""Keeps made-up values out of checkpoints, where they could replace real ones."""

from __future__ import annotations

import contextlib
import io
import pickle
from collections.abc import Callable
from typing import Any

import torch

from orthostrat._simulate import existing_files, fake_storage, made_up
from orthostrat._simulate.patching import when_imported, wrap


class _Search(pickle.Pickler):
    """Visits all that `torch.save` would."""

    has_found = False

    def persistent_id(self, value: object) -> int | None:
        if not isinstance(value, torch.Tensor) or not made_up.is_dense(value):
            return None
        self.has_found |= fake_storage.is_made_up(value)
        return 0


def _holds_made_up(value: object) -> bool:
    search = _Search(io.BytesIO())
    # What only another pickler can save may hold anything.
    with contextlib.suppress(pickle.PicklingError, AttributeError, TypeError):
        search.dump(value)
        return search.has_found
    return True


def install(note: Callable[[str], None]) -> None:
    def save(original: Any, obj: Any, f: Any, *rest: Any, **named: Any) -> None:
        if not isinstance(f, io.BytesIO) and _holds_made_up(obj):
            note("save")
        elif existing_files.is_protected(f):  # Such as the step count beside a skipped model.
            note("keep")
        else:
            original(obj, f, *rest, **named)

    def save_file(original: Any, tensors: Any, filename: Any, *rest: Any, **named: Any) -> None:
        save(original, tensors, filename, *rest, **named)

    def plan(original: Any, writer: Any, plan: Any) -> Any:
        note("save")
        return plan

    def write(original: Any, writer: Any, plan: Any, planner: Any) -> Any:
        written: torch.futures.Future[list[Any]] = torch.futures.Future()
        written.set_result([])
        return written

    def patch_writer(module: Any) -> None:
        """The ranks still exchange their plans and results."""
        wrap(module.FileSystemWriter, "prepare_local_plan", plan)
        wrap(module.FileSystemWriter, "write_data", write)
        wrap(module.FileSystemWriter, "finish", lambda *arguments, **named: None)

    def save_no_entries(original: Any, path: Any, tensors: Any, *rest: Any) -> Any:
        note("save")
        return original(path, {}, *rest)

    def patch_ours(module: Any) -> None:
        """The ranks still meet, and compare their other arguments."""
        wrap(module, "save", save_no_entries)
        for step in ("claim", "write", "integrate", "commit"):
            setattr(module._Save, step, lambda *arguments, **named: None)

    def compare_no_entries(original: Any, tensors: Any, *rest: Any) -> None:
        """Replicas differ where a broadcast has moved nothing. The ranks still meet."""
        note("compare")
        original({}, *rest)

    existing_files.install()
    wrap(torch, "save", save)
    when_imported(
        "orthostrat._checkpoint.replicas",
        lambda module: wrap(module, "compare", compare_no_entries),
    )
    when_imported("orthostrat._checkpoint.save", patch_ours)
    when_imported("safetensors.torch", lambda module: wrap(module, "save_file", save_file))
    when_imported("torch.distributed.checkpoint", patch_writer)
