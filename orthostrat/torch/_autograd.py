"""Differentiable collectives on torch's autograd, for tensor, sequence and expert parallelism."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from orthostrat import Group
from orthostrat.torch import _functional
from orthostrat.torch._arguments import Counts, check_group, check_tensor, read_counts, read_dim
from orthostrat.torch._call_checks import compares_calls, require_same_call

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class Step:
    """A function of `_functional`, with its arguments."""

    def __init__(self, function: Callable[..., Tensor], **arguments: Any) -> None:
        self.function, self.arguments = function, arguments
        self.communicates = function not in (_functional.identity, _functional.own_part)

    def describe(self, tensor: Tensor) -> str:
        """The properties of the call that must be the same on all members."""
        if self.function is _functional.all_to_all_rows:
            return f"{tensor.dtype} rows of shape {tuple(tensor.shape[1:])}"
        dims = "".join(f", {name}={dim}" for name, dim in self.arguments.items())
        return f"{tensor.dtype} of shape {tuple(tensor.shape)}{dims}"


@dataclass
class Operation:
    """A step and its adjoint. Both are linear, so each is the other's backward pass."""

    name: str
    group: Group
    step: Step
    adjoint: Step
    is_backward: bool = False

    def __call__(self, tensor: Tensor) -> Tensor:
        will_communicate = self.adjoint.communicates and torch.is_grad_enabled()
        is_compared = self.step.communicates or (will_communicate and not self.is_backward)
        if is_compared and compares_calls(self.group, tensor):
            call = f"{self.name} with {self.step.describe(tensor)}"
            if will_communicate and tensor.requires_grad:
                call += ", needing a gradient"
            require_same_call(self.name, self.group, call)
        result: Tensor = Collective.apply(tensor, self)  # type: ignore[no-untyped-call]
        return result

    def backward(self, grad: Tensor) -> Tensor:
        # Autograd would store a view of the caller's gradient as `.grad`, and then add to it.
        if self.adjoint.function is _functional.identity and not torch.is_grad_enabled():
            return grad
        name = f"the backward pass of {self.name}"
        check_tensor(name, grad)
        return Operation(name, self.group, self.adjoint, self.step, is_backward=True)(grad)


class Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, operation: Operation) -> Tensor:
        ctx.operation = operation
        return operation.step.function(tensor, operation.group, **operation.step.arguments)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.operation.backward(grad), None


def uncompiled(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Keeps a function out of compiled graphs, which members might optimise differently."""

    @functools.wraps(function)
    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        # As a decorator, `disable` would import the compiler, which takes seconds.
        chosen: Callable[Parameters, Result] = function
        if torch.compiler.is_compiling():
            chosen = torch.compiler.disable(function)  # type: ignore[no-untyped-call]
        return chosen(*args, **kwargs)

    return call


def check(name: str, tensor: Tensor, group: Group) -> str:
    check_tensor(name, tensor)
    check_group(name, group)
    return name


@uncompiled
def copy_to_group(tensor: Tensor, group: Group) -> Tensor:
    """Pass a tensor that is equal on all members to a computation that differs between them.

    Forward, it returns a view of the tensor. Backward, it sums the members' gradients.
    """
    name = check("copy_to_group", tensor, group)
    return Operation(name, group, Step(_functional.identity), Step(_functional.all_reduce))(tensor)


@uncompiled
def reduce_from_group(tensor: Tensor, group: Group) -> Tensor:
    """Sum the members' tensors, for a computation that all members repeat.

    Backward, it passes the gradient on.
    """
    name = check("reduce_from_group", tensor, group)
    return Operation(name, group, Step(_functional.all_reduce), Step(_functional.identity))(tensor)


@uncompiled
def scatter_to_group(tensor: Tensor, group: Group, dim: int) -> Tensor:
    """Take this member's part, along `dim`, of a tensor that is equal on all members.

    Backward, it joins the members' gradients.
    """
    name = check("scatter_to_group", tensor, group)
    dim = read_dim(name, "dim", dim, tensor, group.nranks)
    take, join = Step(_functional.own_part, dim=dim), Step(_functional.all_gather, dim=dim)
    return Operation(name, group, take, join)(tensor)


@uncompiled
def gather_from_group(tensor: Tensor, group: Group, dim: int) -> Tensor:
    """Join the members' tensors along `dim`, for a computation that all members repeat.

    Backward, it takes this member's part of the gradient.
    """
    name = check("gather_from_group", tensor, group)
    dim = read_dim(name, "dim", dim, tensor)
    join, take = Step(_functional.all_gather, dim=dim), Step(_functional.own_part, dim=dim)
    return Operation(name, group, join, take)(tensor)


@uncompiled
def all_gather(tensor: Tensor, group: Group, dim: int) -> Tensor:
    """Join the members' tensors along `dim`, for a computation that differs between them.

    Backward, it is `reduce_scatter`.
    """
    name = check("all_gather", tensor, group)
    dim = read_dim(name, "dim", dim, tensor)
    gather = Step(_functional.all_gather, dim=dim)
    scatter = Step(_functional.reduce_scatter, dim=dim)
    return Operation(name, group, gather, scatter)(tensor)


@uncompiled
def reduce_scatter(tensor: Tensor, group: Group, dim: int) -> Tensor:
    """Sum the members' tensors, and keep this member's part along `dim`.

    Backward, it is `all_gather`.
    """
    name = check("reduce_scatter", tensor, group)
    dim = read_dim(name, "dim", dim, tensor, group.nranks)
    scatter = Step(_functional.reduce_scatter, dim=dim)
    gather = Step(_functional.all_gather, dim=dim)
    return Operation(name, group, scatter, gather)(tensor)


@uncompiled
def all_to_all(
    tensor: Tensor,
    group: Group,
    *,
    scatter_dim: int = 0,
    gather_dim: int = 0,
    counts: Counts | None = None,
    out_counts: Counts | None = None,
) -> Tensor:
    """Send member `i` part `i` along `scatter_dim`, and join what arrives along `gather_dim`.

    Parts are equal, unless `counts` and `out_counts` give the rows that go to and come from each
    member. Backward, each part of the gradient goes back to where it came from.
    """
    name = check("all_to_all", tensor, group)
    is_even = counts is None and out_counts is None
    scatter_dim = read_dim(name, "scatter_dim", scatter_dim, tensor, group.nranks if is_even else 1)
    gather_dim = read_dim(name, "gather_dim", gather_dim, tensor)
    if is_even:
        forward = Step(_functional.all_to_all, scatter_dim=scatter_dim, gather_dim=gather_dim)
        backward = Step(_functional.all_to_all, scatter_dim=gather_dim, gather_dim=scatter_dim)
        return Operation(name, group, forward, backward)(tensor)
    if counts is None or out_counts is None:
        raise ValueError(
            f"{name}: give both counts and out_counts, or neither; "
            "exchange_counts(counts, group) finds out_counts"
        )
    if scatter_dim or gather_dim:
        raise ValueError(f"{name}: counts are rows, so scatter_dim and gather_dim must be 0")
    sent, received = (
        read_counts(name, "counts", counts),
        read_counts(name, "out_counts", out_counts),
    )
    if not len(sent) == len(received) == group.nranks:
        raise ValueError(
            f"{name}: counts and out_counts need an entry for each of {group.nranks} members, "
            f"but have {len(sent)} and {len(received)}"
        )
    if sum(sent) != len(tensor):
        raise ValueError(
            f"{name}: counts {sent} add up to {sum(sent)}, but the tensor has {len(tensor)} rows"
        )
    forward = Step(_functional.all_to_all_rows, counts=sent, out_counts=received)
    backward = Step(_functional.all_to_all_rows, counts=received, out_counts=sent)
    return Operation(name, group, forward, backward)(tensor)


@uncompiled
def exchange_counts(counts: Counts, group: Group) -> list[int]:
    """Given how many rows go to each member, return how many come from each.

    There may be several counts for each member, such as one for each of its experts. A tensor of
    counts is exchanged on the device that holds it.
    """
    name = "exchange_counts"
    check_group(name, group)
    sent = read_counts(name, "counts", counts)
    if not sent or len(sent) % group.nranks:
        raise ValueError(
            f"{name}: counts need equally many entries for each of {group.nranks} members, "
            f"but have {len(sent)}"
        )
    if isinstance(counts, Tensor):
        return _functional.all_to_all(counts.long(), group, 0, 0).tolist()
    # Object collectives work in every job, whereas CPU tensors need MPI or Gloo between hosts.
    tables = group.all_gather_object(sent)
    lengths = [len(table) for table in tables]
    if len(set(lengths)) > 1:
        raise ValueError(f"{name}: the members must give equally many counts, but gave {lengths}")
    each = len(sent) // group.nranks
    return [count for table in tables for count in table[group.rank * each :][:each]]
