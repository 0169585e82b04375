"""Has the GradScalers of a group's members skip a step together, and so keep one scale.

A scaler hands an optimizer only a copy of the verdict by which it changes its scale. So the scaler
is found on the stack, and its own verdict is replaced. Comparing the scales guards against a torch
that keeps the verdict elsewhere.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.amp import GradScaler

from orthostrat import Group, MismatchError
from orthostrat._interop import torch_private


class ScaledStep(NamedTuple):
    """A call of `scaler.step(stepped)` that is under way. `stepped` may wrap the optimizer."""

    scaler: GradScaler
    stepped: Any

    def unscale(self, gradients: Sequence[Tensor], group: Group) -> bool:
        """Unscales reduced gradients. Returns whether any member overflowed."""
        device = gradients[0].device
        scale, found_by_scaler = torch_private.scaler_inputs(self.stepped)
        own = self.scaler.get_scale()
        agreed = torch.tensor([0, own, -own], device=device, dtype=torch.float32)
        found = agreed[0].add_(found_by_scaler)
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
        torch_private.report_overflow(self.scaler, self.stepped, found)
        return bool(overflows)

    def abandon(self) -> None:
        """After an error the scaler leaves these behind, and would apply its scale twice."""
        torch_private.drop_scaler_inputs(self.stepped)


def scaled_step(optimizer: object, group: Group) -> ScaledStep | None:
    """The scaler's call that led here, unless the scaler has already done all that is needed."""
    call = torch_private.find_scaler_step()
    if call is None:
        if torch_private.has_scaler_inputs(optimizer):
            raise RuntimeError("step: found_inf is set, but no GradScaler is stepping")
        return None
    scaler, stepped = call
    if torch_private.has_scaler_inputs(stepped):
        return ScaledStep(scaler, stepped)
    if scaler.is_enabled() and group.nranks > 1:
        raise RuntimeError(
            f"step: a GradScaler would skip this {type(stepped).__name__} only on the members that "
            "overflow. Give scaler.step() the ShardedOptimizer itself, or set "
            f"{torch_private.STEP_AFTER_OVERFLOW} = True on a wrapper that does nothing but call it"
        )
    return None
