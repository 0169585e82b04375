"""Finds out whether torch is checkpointing or recomputing the caller. It never imports torch.

`torch.utils.checkpoint` has no hook for other random state than its own, and libraries call it on
the user's behalf. So its frames are looked for on the stack. Should a release of torch rename
them, its recomputations count as unrecorded, which are refused and never wrong.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import FrameType

TYPE_CHECKING = False  # importing typing would slow `import orthostrat`
if TYPE_CHECKING:
    from typing import Any

_CHECKPOINT = ("checkpoint", "_checkpoint_impl")  # The second holds the generator from torch 2.14.


class Tape:
    """What one checkpoint's forward pass recorded, for each recomputation to read in order."""

    def __init__(self) -> None:
        self.records: list[Any] = []
        self.reader: object = None
        self.unread: list[Any] = []

    def read_by(self, recomputation: object) -> list[Any]:
        if recomputation != self.reader:
            self.reader, self.unread = recomputation, list(self.records)
        return self.unread


def tape_of(checkpoint: object) -> Tape:
    """It hangs on torch's own object for the checkpoint, and so is freed with the graph."""
    tape: Tape = vars(checkpoint).setdefault("_orthostrat_tape", Tape())
    return tape


def checkpoint_frames() -> Iterator[FrameType]:
    """Innermost first, and only those inside the current backward pass, if there is one."""
    frame: FrameType | None = sys._getframe()
    while frame and (module := frame.f_globals.get("__name__")) != "torch.autograd.graph":
        if module == "torch.utils.checkpoint":
            yield frame
        frame = frame.f_back


def find_tapes() -> tuple[list[Tape], list[Any] | None]:
    """The tapes being recorded, and the unread records of the recomputation that is under way."""
    torch = sys.modules.get("torch")
    if torch is None:
        return [], None
    search = search_stack
    if torch.compiler.is_compiling():  # The compiler would warn that it cannot trace the search.
        search = torch.compiler.disable(search)
    return search()


def search_stack() -> tuple[list[Tape], list[Any] | None]:
    recording: list[Tape] = []
    for frame in checkpoint_frames():
        function, names = frame.f_code.co_name, frame.f_locals
        # The reentrant form is an autograd function.
        if function == "forward" and "ctx" in names:
            recording.append(tape_of(names["ctx"]))
        elif function == "backward" and "ctx" in names:
            return recording, tape_of(names["ctx"]).read_by(backward_step())
        # The other form is a generator, and recomputes when a saved tensor is unpacked.
        elif function in _CHECKPOINT and (paused := getattr(names.get("gen"), "gi_frame", None)):
            if checkpoint := paused.f_locals.get("new_frame"):
                recording.append(tape_of(checkpoint))
        elif function == "unpack_hook" and "frame" in names and "gid" in names:
            return recording, tape_of(names["frame"]).read_by(names["gid"])
    # A backward pass turns gradients off, so whoever has them on again is recomputing.
    return recording, [] if backward_step() and is_grad_enabled() else None


def is_grad_enabled() -> bool:
    return bool(sys.modules["torch"].is_grad_enabled())


def backward_step() -> tuple[int, int] | None:
    """Identifies the backward pass that this thread is in, and the node that it has reached."""
    torch = sys.modules.get("torch")
    if torch is None or (node := torch._C._current_autograd_node()) is None:
        return None
    return torch._C._current_graph_task_id(), node._sequence_nr()
