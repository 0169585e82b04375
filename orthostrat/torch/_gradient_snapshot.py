"""Tells whether gradients are still as they were, without a copy of them."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from orthostrat import Group
from orthostrat._interop import torch_private


class GradientSnapshot:
    """The norms show what torch does not count as a write: one through `.data`, or `unscale_`."""

    def __init__(self, parameters: Sequence[Tensor], device: torch.device) -> None:
        gradients = [parameter.grad for parameter in parameters]
        self._stamps = [
            g if g is None else (torch_private.weak_identity(g), torch_private.write_count(g))
            for g in gradients
        ]
        present = [g for g in gradients if g is not None] or [torch.zeros(1, device=device)]
        is_double = any(g.dtype == torch.float64 for g in present)
        norms = torch_private.norms(present, torch.float64 if is_double else torch.float32)
        self._norms = torch.stack([norm.to(device) for norm in norms])

    def holds_everywhere(self, parameters: Sequence[Tensor], group: Group) -> bool:
        """Every member calls it and gets the same answer, for which it waits for the device."""
        device = self._norms.device
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return False
        now = GradientSnapshot(parameters, device)
        changed = torch.ones(1, device=device, dtype=torch.uint8)
        if now._stamps == self._stamps and now._norms.shape == self._norms.shape:
            changed.copy_((now._norms != self._norms).any())
        group.all_reduce(changed, "max")
        return not changed
