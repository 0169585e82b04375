"""Sums sparse tensors by gathering every member's indices and values."""

import torch
from torch import Tensor

from orthostrat import Group, MismatchError
from orthostrat._core import _blame


def _exchange_counts(group: Group, own: Tensor) -> list[int]:
    """Returns each member's number of entries, once the members agree on everything else."""
    form = f"shape {tuple(own.shape)}, sparse_dim {own.sparse_dim()} and {own.dtype}"
    forms, counts = zip(*group.all_gather_object((form, len(own.values()))), strict=True)
    if len(set(forms)) > 1:
        by_rank = dict(zip(group.ranks, forms, strict=True))
        found = "; ".join(f"rank {rank} has {each}" for rank, each in by_rank.items())
        error = MismatchError(f"the sparse tensors of an all_reduce on {group!r} differ: {found}")
        error.culprits = _blame(by_rank)
        raise error
    return list(counts)


def _gather_rows(group: Group, rows: Tensor, counts: list[int]) -> Tensor:
    gathered = rows.new_empty((sum(counts), *rows.shape[1:]))
    group.all_gather(gathered, rows.contiguous(), counts=counts)
    return gathered


@torch.no_grad()
def all_reduce(group: Group, tensor: Tensor) -> None:
    """Replaces a COO tensor with the coalesced sum. It blocks, as the sizes must arrive first."""
    own = tensor.detach().coalesce()
    counts = _exchange_counts(group, own)
    indices = _gather_rows(group, own.indices().t(), counts).t()
    values = _gather_rows(group, own.values(), counts)
    total = torch.sparse_coo_tensor(
        indices, values, own.shape, device=own.device, check_invariants=False
    )
    tensor.copy_(total.coalesce())
