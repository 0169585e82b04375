"""Lets a recomputation by `torch.utils.checkpoint` replay the random streams of its forward pass.

torch has no hook for random state other than its own, and libraries call `checkpoint` on the user's
behalf, so we look for its frames on the stack. If a release of torch renames them, a recomputation
counts as unrecorded and its draws are refused; they are never wrong. This never imports torch.
"""

from __future__ import annotations

import sys

from orthostrat._interop import torch_private
from orthostrat._typing import Any


class ReplayLog:
    """The `rng_state` blocks of one checkpoint's forward pass, in order."""

    def __init__(self) -> None:
        self.blocks: list[Any] = []
        self._recomputation: object = None
        self._unread: list[Any] = []

    def unread_by(self, recomputation: object) -> list[Any]:
        """The blocks that this recomputation has yet to replay. The caller pops them."""
        if recomputation != self._recomputation:
            self._recomputation, self._unread = recomputation, list(self.blocks)
        return self._unread


def _log_of(checkpoint: object) -> ReplayLog:
    """The log is stored on torch's object for the checkpoint, so it is freed with the graph."""
    log: ReplayLog = vars(checkpoint).setdefault("orthostrat_replay_log", ReplayLog())
    return log


def find_replay_logs() -> tuple[list[ReplayLog], list[Any] | None]:
    """The logs being recorded, and the blocks left to replay if this is a recomputation."""
    torch = sys.modules.get("torch")
    if torch is None:
        return [], None
    search = _search_stack
    if torch.compiler.is_compiling():  # The compiler would warn that it cannot trace the search.
        search = torch.compiler.disable(search)
    return search()


def _search_stack() -> tuple[list[ReplayLog], list[Any] | None]:
    running, recomputed = torch_private.enclosing_checkpoints()
    recording = [_log_of(checkpoint) for checkpoint in running]
    if recomputed:
        checkpoint, recomputation = recomputed
        return recording, _log_of(checkpoint).unread_by(recomputation)
    # A backward pass turns gradients off, so code that has turned them on again is recomputing.
    return recording, [] if torch_private.backward_step() and is_grad_enabled() else None


def is_grad_enabled() -> bool:
    return bool(sys.modules["torch"].is_grad_enabled())
