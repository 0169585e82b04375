"""Finds the box that a DTensor's local tensor fills. This does not import torch.

torch's own function for it is private too, is slow, and misplaces some uneven strided shards.
"""

import math
import sys
from itertools import accumulate
from operator import mul
from typing import Any

from orthostrat._interop.torch_private import wait_if_pending


def dtensor_types() -> Any:
    """A tuple for `isinstance`: DTensor's class, or nothing if it has not been imported."""
    found = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    return (found,) if found else ()


def _find_cutting_order(tensor: Any) -> dict[int, list[int]]:
    """For each dimension that is cut, the mesh's dimensions that cut it, outermost first."""
    order: dict[int, list[int]] = {}
    placements, degrees = tensor.placements, tensor.device_mesh.shape
    for axis, placement in reversed(list(enumerate(placements))):
        if placement.is_partial():
            raise ValueError(
                f"it is a DTensor that holds partial values, with the placements {placements}; "
                "redistribute() it to Replicate() or Shard() first"
            )
        if placement.is_replicate() or degrees[axis] == 1:
            continue
        if placement.is_shard() or hasattr(placement, "split_factor"):
            # A strided shard cuts what later axes have cut already into `split_factor` parts.
            later = order.setdefault(placement.dim % tensor.ndim, [])
            counts = list(accumulate((degrees[each] for each in later), mul, initial=1))
            if (factor := getattr(placement, "split_factor", 1)) in counts:
                later.insert(counts.index(factor), axis)
                continue
        raise ValueError(
            f"it is a DTensor whose placements {placements} do not give each rank one box; pass "
            "each box of its to_local() as a Part with a name of its own, or redistribute() it"
        )
    if not any(hasattr(placement, "split_factor") for placement in placements):
        for dimension, axes in getattr(tensor._spec, "shard_order", None) or ():
            order[dimension] = list(axes)
    return order


def find_shard(tensor: Any) -> tuple[Any, tuple[int, ...] | None]:
    """The local tensor and its start, which is None if the mesh lacks this rank."""
    mesh, local = tensor.device_mesh, wait_if_pending(tensor._local_tensor)
    order = _find_cutting_order(tensor)
    if (coords := mesh.get_coordinate()) is None:
        return local, None
    start, shape = [0] * tensor.ndim, list(tensor.shape)
    for k, axes in order.items():
        for axis in axes:
            each = -(-shape[k] // mesh.size(axis))  # As torch.chunk cuts.
            before = min(shape[k], coords[axis] * each)
            start[k] += before
            shape[k] = min(shape[k] - before, each)
    if list(local.shape) != shape:
        if local.numel() or math.prod(shape):
            raise ValueError(
                f"it is a DTensor of shape {tuple(tensor.shape)}, of which {tensor.placements} "
                f"gives this rank {tuple(shape)}, but its local tensor has the shape "
                f"{tuple(local.shape)}; pass that as a Part"
            )
        local = local.new_empty(shape)  # torch gives some empty shards the shape (0,).
    return local, tuple(start)
