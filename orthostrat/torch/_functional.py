"""A group's collectives as functions that take a torch tensor and return a new one.

They work along any dimension. The caller has checked the arguments, made dimensions non-negative
and turned autograd off.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from orthostrat import Group


def packed(tensor: Tensor) -> Tensor:
    """A contiguous tensor with these values. It is a copy only if it has to be."""
    return tensor.resolve_conj().resolve_neg().contiguous()


def resized(shape: Sequence[int], dim: int, size: int) -> tuple[int, ...]:
    return (*shape[:dim], size, *shape[dim + 1 :])


def split_evenly(tensor: Tensor, parts: int, dim: int) -> Tensor:
    """A view whose entry `i` is part `i` along `dim`."""
    return torch.unflatten(tensor, dim, (parts, tensor.size(dim) // parts)).movedim(dim, 0)


class Concatenation:
    """A receive buffer for one part from each member, and the parts joined along `dim`."""

    def __init__(self, like: Tensor, parts: int, shape: Sequence[int], dim: int) -> None:
        self.whole = like.new_empty(resized(shape, dim, parts * shape[dim]))
        self.slots = split_evenly(self.whole, parts, dim)
        self.is_direct = parts == 1 or math.prod(shape[:dim]) == 1
        self.buffer = self.slots if self.is_direct else like.new_empty((parts, *shape))

    def result(self) -> Tensor:
        # It is never a view, because autograd would not let the caller change a view in place.
        if not self.is_direct:
            self.slots.copy_(self.buffer)
        return self.whole


def identity(tensor: Tensor, group: Group) -> Tensor:
    return tensor


def own_part(tensor: Tensor, group: Group, dim: int) -> Tensor:
    # Copying lets the whole tensor be freed.
    return split_evenly(tensor, group.nranks, dim)[group.rank].clone(
        memory_format=torch.contiguous_format
    )


def all_reduce(tensor: Tensor, group: Group) -> Tensor:
    total = tensor.new_empty(tensor.shape)
    group.all_reduce(packed(tensor), out=total)
    return total


def all_gather(tensor: Tensor, group: Group, dim: int) -> Tensor:
    joined = Concatenation(tensor, group.nranks, tensor.shape, dim)
    group.all_gather(joined.buffer, packed(tensor))
    return joined.result()


def reduce_scatter(tensor: Tensor, group: Group, dim: int) -> Tensor:
    parts = packed(split_evenly(tensor, group.nranks, dim))
    total = tensor.new_empty(parts.shape[1:])
    group.reduce_scatter(total, parts)
    return total


def all_to_all(tensor: Tensor, group: Group, scatter_dim: int, gather_dim: int) -> Tensor:
    parts = packed(split_evenly(tensor, group.nranks, scatter_dim))
    joined = Concatenation(tensor, group.nranks, parts.shape[1:], gather_dim)
    group.all_to_all(joined.buffer, parts)
    return joined.result()


def all_to_all_rows(
    tensor: Tensor, group: Group, counts: list[int], out_counts: list[int]
) -> Tensor:
    received = tensor.new_empty(resized(tensor.shape, 0, sum(out_counts)))
    group.all_to_all(received, packed(tensor), counts=counts, out_counts=out_counts)
    return received
