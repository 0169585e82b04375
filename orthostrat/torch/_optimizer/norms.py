"""The arithmetic of clipping, on the gradients that one rank holds."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from orthostrat._interop import torch_private

_MOST_ON_CPU = 1 << 17
"""torch's CPU norm keeps running sums in float32. Over 130 million elements it is 1.4% too low."""


def _alike(tensors: Iterable[Tensor]) -> Iterable[list[Tensor]]:
    lists: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for tensor in tensors:
        lists.setdefault((tensor.device, tensor.dtype), []).append(tensor)
    return lists.values()


def _split(tensor: Tensor) -> Iterator[Tensor]:
    if not tensor.is_cpu or tensor.numel() <= _MOST_ON_CPU:
        yield tensor
        return
    outermost = max((k for k in range(tensor.ndim) if tensor.size(k) > 1), key=tensor.stride)
    rows = max(1, _MOST_ON_CPU * tensor.size(outermost) // tensor.numel())
    for each in torch.split(tensor, rows, outermost):
        yield from _split(each)


def sum_squares(tensors: Iterable[Tensor], device: torch.device) -> Tensor:
    """The sum of the squares of all elements, as a float64 on `device`."""
    total = torch.zeros((), dtype=torch.float64, device=device)
    for alike in _alike(each for tensor in tensors for each in _split(tensor)):
        norms = torch_private.norms(alike, torch.promote_types(alike[0].dtype, torch.float32))
        total += torch.stack(norms).double().square().sum().to(device)
    return total


def clip(tensors: Iterable[Tensor], max_norm: float, norm: Tensor) -> None:
    """Scales the tensors as `torch.nn.utils.clip_grad_norm_` would, given their norm."""
    factor = (max_norm / (norm + 1e-6)).clamp(max=1)
    for alike in _alike(tensors):
        dtype = torch.promote_types(alike[0].dtype.to_real(), torch.float32)
        torch_private.multiply_all(alike, factor.to(alike[0].device, dtype))
