"""Makes the GradScalers of a group's members skip a step together, so that their scales stay equal.

A scaler gives the optimizer only a copy of the overflow flag by which it updates its scale. So we
find the scaler on the stack and set its own flag. Comparing the scales catches a release of torch
that keeps the flag elsewhere.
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
    """A running call of `scaler.step(optimizer)`. `optimizer` may wrap the ShardedOptimizer."""

    scaler: GradScaler
    optimizer: Any

    def unscale(self, gradients: Sequence[Tensor], group: Group) -> bool:
        """Unscales reduced gradients. Returns whether any member overflowed."""
        device = gradients[0].device
        scale, found_by_scaler = torch_private.scaler_inputs(self.optimizer)
        own = self.scaler.get_scale()
        maxima = torch.tensor([0, own, -own], device=device, dtype=torch.float32)
        found = maxima[0].add_(found_by_scaler)
        for each in gradients:
            if scale is not None:
                each.mul_(scale.double().reciprocal().float().to(each.device))
            if each.numel():
                found += ~torch.stack(each.aminmax()).isfinite().all().to(device)
        group.all_reduce(maxima, "max")
        overflows, highest, negated_lowest = maxima.tolist()
        if highest != -negated_lowest:
            raise MismatchError(
                f"step: the members' GradScalers have scales from {-negated_lowest} to {highest}. "
                "Make and load them alike, and step with them only optimizers whose gradients "
                "are reduced"
            )
        torch_private.report_overflow(self.scaler, self.optimizer, found)
        return bool(overflows)

    def abandon(self) -> None:
        """Removes what the scaler leaves after an error. It would apply its scale twice."""
        torch_private.drop_scaler_inputs(self.optimizer)


def find_scaled_step(sharded: object, group: Group) -> ScaledStep | None:
    """The scaler's call that led here, or None if no unscaling or skipping is left to us."""
    call = torch_private.find_scaler_step()
    if call is None:
        if torch_private.has_scaler_inputs(sharded):
            raise RuntimeError("step: found_inf is set, but no GradScaler is stepping")
        return None
    scaler, optimizer = call
    if torch_private.has_scaler_inputs(optimizer):
        return ScaledStep(scaler, optimizer)
    if scaler.is_enabled() and group.nranks > 1:
        raise RuntimeError(
            f"step: a GradScaler would skip this {type(optimizer).__name__} only on the members "
            "that overflow. Give scaler.step() the ShardedOptimizer itself, or set "
            f"{torch_private.STEP_AFTER_OVERFLOW} = True on a wrapper that does nothing but call it"
        )
    return None
