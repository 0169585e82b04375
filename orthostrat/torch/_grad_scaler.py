"""Has the GradScalers of a group's members skip a step together, and so keep one scale.

A scaler hands an optimizer only a copy of the verdict by which it changes its scale. So the scaler
is found on the stack, and its own verdict is replaced. Comparing the scales guards against a torch
that keeps the verdict elsewhere.
"""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.amp import GradScaler

from orthostrat import Group, MismatchError


class ScaledStep(NamedTuple):
    """A call of `scaler.step(stepped)` that is under way. `stepped` may wrap the optimizer."""

    scaler: GradScaler
    stepped: Any

    def unscale(self, gradients: Sequence[Tensor], group: Group) -> bool:
        """Unscales reduced gradients. Returns whether any member overflowed."""
        device, scale = gradients[0].device, self.stepped.grad_scale
        own = self.scaler.get_scale()
        agreed = torch.tensor([0, own, -own], device=device, dtype=torch.float32)
        found = agreed[0].add_(self.stepped.found_inf)
        for each in gradients:
            if scale is not None:
                each.mul_(scale.double().reciprocal().float().to(each.device))
            if each.numel():
                found += ~torch.stack(each.aminmax()).isfinite().all().to(device)
        group.all_reduce(agreed, "max")
        overflows, highest, negated_lowest = agreed.tolist()
        if highest != -negated_lowest:
            raise MismatchError(
                f"step: the members' GradScalers have scales from {-negated_lowest} to {highest}. "
                "Make and load them alike, and step with them only optimizers whose gradients "
                "are reduced"
            )
        verdicts = self.scaler._per_optimizer_states[id(self.stepped)]["found_inf_per_device"]
        verdicts[device] = found + verdicts.get(device, 0)
        return bool(overflows)

    def abandon(self) -> None:
        """After an error the scaler leaves these behind, and would apply its scale twice."""
        for name in ("grad_scale", "found_inf"):
            vars(self.stepped).pop(name, None)


def scaled_step(optimizer: object, group: Group) -> ScaledStep | None:
    """The scaler's call that led here, unless the scaler has already done all that is needed."""
    frame = inspect.currentframe()
    while frame and not (
        frame.f_code.co_name == "step" and isinstance(frame.f_locals.get("self"), GradScaler)
    ):
        frame = frame.f_back
    if frame is None:
        if hasattr(optimizer, "found_inf"):
            raise RuntimeError("step: found_inf is set, but no GradScaler is stepping")
        return None
    scaler, stepped = (frame.f_locals[name] for name in frame.f_code.co_varnames[:2])
    if hasattr(stepped, "found_inf"):
        return ScaledStep(scaler, stepped)
    if scaler.is_enabled() and group.nranks > 1:
        raise RuntimeError(
            f"step: a GradScaler would skip this {type(stepped).__name__} only on the members that "
            "overflow. Give scaler.step() the ShardedOptimizer itself, or set "
            "_step_supports_amp_scaling = True on a wrapper that does nothing but call it"
        )
    return None
