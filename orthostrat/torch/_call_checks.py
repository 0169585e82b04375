"""Checks that members call a differentiable collective with the same shapes and gradient needs.

The group's own comparison of calls sees neither. A member that skips a backward pass leaves the
others waiting. Worse, its next collective may have the same size as the one they wait in, and the
two would then be summed without an error.
"""

from collections import Counter

from torch import Tensor

from orthostrat import Group, MismatchError, _core, _job


def compares_calls(group: Group, tensor: Tensor) -> bool:
    """Whether the group compares calls before they return. On NCCL that needs `check=True`."""
    settings = _job.current_settings()
    if group.nranks == 1 or settings is None or settings.backend == "dry":
        return False
    if settings.check or not tensor.is_cpu:
        return bool(settings.check)
    return settings.check is None or group.backend_for(b"") == "shm"


def require_same_call(name: str, group: Group, call: str) -> None:
    calls = dict(zip(group.ranks, group.all_gather_object(call), strict=True))
    variants = Counter(calls.values()).most_common()
    if len(variants) == 1:
        return
    found = "; ".join(
        f"ranks {[rank for rank in calls if calls[rank] == variant]} are in {variant}"
        for variant, _ in variants
    )
    error = MismatchError(
        f"{name} on group {group.name!r} {list(calls)}, rank {group.get_global_rank(group.rank)}: "
        f"the members disagree: {found}. All must make the same calls, with tensors that all need "
        "gradients or none, and use the results in what they differentiate"
    )
    error.culprits = _core._blame(calls)
    raise error
