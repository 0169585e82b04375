"""Launches coalesced collectives on CUDA tensors as one NCCL group."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import orthostrat
from orthostrat import Group, Task
from orthostrat.torch._operands import Staging, stage_call

Started = tuple[Task | None, Staging | None]


def _start(group: Group, method: Any, call: Sequence[Any], rest: Any, sync_op: bool) -> Started:
    try:
        return method(group, *call, *rest, sync_op=sync_op), None
    except ValueError:
        staging, arguments = stage_call(group, call, rest, writes_first=True)
    return method(group, *arguments, sync_op=sync_op), staging


def launch_together(
    group: Group, method: Any, calls: Sequence[tuple[Sequence[Any], Any]], sync_op: bool
) -> list[Started] | None:
    """Each call is its tensors, output first, and its other arguments.

    Returns None, and launches nothing, if one call writes memory that another uses.
    """
    batch = orthostrat.batch()
    batch._enter_for_collectives()
    try:
        started = [_start(group, method, call, rest, sync_op) for call, rest in calls]
    except BaseException as error:
        batch.__exit__(type(error), error, None)
        raise
    try:
        batch._leave_running()
    except ValueError:
        return None
    return started
