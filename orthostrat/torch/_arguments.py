"""Validates the arguments of the differentiable collectives, before anything is sent."""

import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from orthostrat import Group
from orthostrat._core import _require_order
from orthostrat._interop import torch_private

Counts = Sequence[int] | Tensor


def check_group(name: str, group: Group) -> None:
    if not isinstance(group, Group):
        raise TypeError(
            f"{name}: group must be an orthostrat.Group, such as strategy.group('mp'), "
            f"not {type(group).__name__}"
        )
    if not group.is_member():
        raise ValueError(f"{name}: this rank is not a member of group {group.name!r}")


def check_tensor(name: str, tensor: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name}: expected a torch.Tensor, not {type(tensor).__name__}")
    if tensor.is_nested or tensor.is_quantized:
        kind = "nested" if tensor.is_nested else "quantized"
        raise ValueError(f"{name}: a {kind} tensor is not supported")
    if tensor.layout != torch.strided:
        raise ValueError(f"{name}: a {tensor.layout} tensor is not supported; use to_dense()")
    if torch_private.is_wrapper_subclass(tensor):
        raise TypeError(
            f"{name}: a {type(tensor).__name__} is not supported; pass the plain tensor that it "
            "holds, such as a DTensor's to_local()"
        )
    # The traced graph would record the result's allocation, but not the collective that fills it.
    if torch_private.graph_being_traced() is not None:
        raise RuntimeError(f"{name} cannot be traced by make_fx or torch.export")


def read_dim(name: str, what: str, dim: int, tensor: Tensor, parts: int = 1) -> int:
    """Returns `dim` as a non-negative index, and checks that its size is divisible by `parts`."""
    shape = tuple(tensor.shape)
    if not hasattr(dim, "__index__"):
        raise TypeError(f"{name}: {what} must be an integer, not {type(dim).__name__}")
    if not -len(shape) <= dim < len(shape):
        raise ValueError(f"{name}: {what}={dim} is out of range for shape {shape}")
    if shape[dim] % parts:
        raise ValueError(
            f"{name}: {what}={dim} of shape {shape} has size {shape[dim]}, "
            f"which {parts} members cannot share evenly"
        )
    return operator.index(dim) % len(shape)


def read_counts(name: str, what: str, counts: Counts) -> list[int]:
    """Returns a copy, because the caller may change `counts` before the backward pass."""
    _require_order(counts, f"{name}: {what}")
    try:
        given = counts.tolist() if isinstance(counts, Tensor) else counts
        rows = [operator.index(count) for count in given]
    except TypeError:
        raise TypeError(f"{name}: {what} must be a sequence of integers, not {counts!r}") from None
    if any(count < 0 for count in rows):
        raise ValueError(f"{name}: {what} must not be negative, but are {rows}")
    return rows
