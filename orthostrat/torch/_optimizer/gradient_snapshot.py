"""Detects whether torch gradients have changed since a snapshot, without copying them."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from orthostrat import Group
from orthostrat._interop import torch_private
from orthostrat.torch._devices import is_capturing


class GradientSnapshot:
    """Each gradient's identity, write count and norm.

    The norms reveal writes that torch does not count: those through `.data`, and `unscale_`.
    """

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

    def is_unchanged_on_all_members(self, parameters: Sequence[Tensor], group: Group) -> bool:
        """Every member must call it, and all get the same answer. It waits for the device."""
        device = self._norms.device
        if is_capturing([device]):
            return False
        now = GradientSnapshot(parameters, device)
        changed = torch.ones(1, device=device, dtype=torch.uint8)
        if now._stamps == self._stamps and now._norms.shape == self._norms.shape:
            changed.copy_((now._norms != self._norms).any())
        group.all_reduce(changed, "max")
        return not changed
