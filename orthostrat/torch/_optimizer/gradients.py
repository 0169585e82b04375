"""Finds the gradient of each entry of a model: in `.grad`, or in a ShardedOptimizer's shard."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from orthostrat import Layout
from orthostrat._checkpoint.entries import Entry, local_tensor, read_entries
from orthostrat._interop import torch_private
from orthostrat._interop.torch_dtensor_private import dtensor_types
from orthostrat.torch._optimizer.shards import ParameterFinder, Piece, offset_in


class Gradient(NamedTuple):
    """This rank's gradient of one entry, which is the entry's elements [first, last)."""

    entry: Entry
    parameter: Tensor
    """The entry's tensor, or the parameter that it is a view of."""
    span: Hashable
    """Equal for names of the same elements, and from one step to the next."""
    first: int
    last: int
    is_flat: bool
    values: Tensor | None
    scaled: list[Tensor]
    """The tensors that clipping scales."""

    def select(self, first: int, last: int) -> Tensor | None:
        if self.values is None or (first, last) == (self.first, self.last):
            return self.values
        return self.values.reshape(-1)[first - self.first : last - self.first]


def _view_like(tensor: Tensor, view: Tensor, parameter: Tensor) -> Tensor:
    """The elements of a tensor with the parameter's strides that `view` has of the parameter."""
    offset = tensor.storage_offset() + offset_in(parameter, view)
    return tensor.as_strided(view.shape, view.stride(), int(offset))


def _find_parameter(tensor: Tensor) -> Tensor:
    base = torch_private.view_base(tensor)
    is_view = base is not None and (base.requires_grad or base.grad is not None)
    parameter: Tensor = base if is_view else tensor
    if not (parameter.is_leaf or parameter.retains_grad):
        raise ValueError(
            "it was computed from other tensors, and so gets no .grad; name the parameter itself, "
            "or a view of it"
        )
    if is_view and (isinstance(parameter, dtensor_types()) or tensor.dtype != parameter.dtype):
        raise ValueError("a view of a DTensor, or of another type, has no gradient to clip")
    if is_view and tensor.untyped_storage().data_ptr() != parameter.untyped_storage().data_ptr():
        raise ValueError("it views memory that its parameter has left; make views after to()")
    return parameter


def _find_own(tensor: Tensor, parameter: Tensor) -> tuple[Tensor | None, list[Tensor]]:
    """The values of `.grad` for this entry, and the memory that holds them."""
    if (grad := parameter.grad) is None:
        return None, []
    if isinstance(parameter, dtensor_types()):
        # Under sequence parallelism, the gradient of a replicated weight is a partial sum.
        placed: Any = grad
        placements = parameter.placements
        if placed.placements != placements:
            placed = placed.redistribute(placements=placements)
        return local_tensor(placed), [grad.to_local()]  # type: ignore[attr-defined]
    if tensor is parameter:
        return grad.to_dense() if grad.is_sparse else grad, [grad]
    strides = zip(parameter.shape, parameter.stride(), grad.stride(), strict=True)
    if grad.is_sparse or any(length > 1 and one != other for length, one, other in strides):
        raise ValueError("it is a view of a parameter whose gradient has another memory layout")
    return (own := _view_like(grad, tensor, parameter)), [own]


class _Reader:
    def __init__(self, pieces: Mapping[Tensor, Piece]) -> None:
        self._pieces, self._finder = pieces, ParameterFinder(pieces)
        self._numbers: dict[Tensor, int] = {}

    def read(self, entry: Entry) -> Gradient:
        if not isinstance(tensor := entry.tensor, Tensor):
            raise TypeError(f"its tensor must be a torch tensor, not {type(tensor).__name__}")
        if (parameter := self._finder.find(tensor)) is None:
            parameter = _find_parameter(tensor)
        number = self._numbers.setdefault(parameter, len(self._numbers))
        span: Any = number
        is_whole = tensor is parameter or (
            (tensor.shape, tensor.stride()) == (parameter.shape, parameter.stride())
        )
        if not is_whole:
            span = number, offset_in(parameter, tensor), tensor.shape, tensor.stride()
        values, scaled = _find_own(parameter if is_whole else tensor, parameter)
        if not (piece := self._pieces.get(parameter)):
            return Gradient(entry, parameter, span, 0, entry.last, False, values, scaled)
        if not (is_whole or (tensor.is_contiguous() and parameter.is_contiguous())):
            raise ValueError(
                "it is a view that is not C-contiguous, and the optimizer's shard is flat; name "
                "the whole parameter"
            )
        offset, first, last = piece.intersect(tensor)
        values = piece.gradient[offset : offset + last - first]
        # This rank's own gradient is clipped too, in case it has to be reduced again.
        return Gradient(entry, parameter, span, first, last, True, values, [values, *scaled])


def read_gradients(
    parameters: Any, layout: Layout, pieces: Mapping[Tensor, Piece]
) -> dict[str, Gradient]:
    if not isinstance(parameters, Mapping):
        raise TypeError(
            "parameters must map names to entries, as dict(model.named_parameters()) does, but "
            f"is {type(parameters).__name__}"
        )
    gradients, read = {}, _Reader(pieces).read
    for name, entry in read_entries(parameters, layout, is_written=False).items():
        try:
            gradients[name] = read(entry)
        except (TypeError, ValueError) as error:
            raise type(error)(f"parameters[{name!r}]: {error}") from None
    return gradients


def distinct(gradients: Iterable[Gradient]) -> Iterable[Gradient]:
    """One for each set of tied names."""
    return {each.span: each for each in gradients}.values()


def find_tied_names(gradients: Mapping[str, Gradient]) -> list[list[str]]:
    """The sets of names of the same elements. Names that share only some are refused."""
    tied: dict[Hashable, list[str]] = {}
    for name, each in gradients.items():
        if each.entry.last:
            tied.setdefault(each.span, []).append(name)
    views: dict[Tensor, list[str]] = {}
    for name, *_ in tied.values():
        views.setdefault(gradients[name].parameter, []).append(name)
    for parameter, names in views.items():
        if len(names) > 1:
            _require_disjoint(parameter, {name: gradients[name].entry.tensor for name in names})
    return [names for names in tied.values() if len(names) > 1]


def _require_disjoint(parameter: Tensor, views: Mapping[str, Tensor]) -> None:
    marks = torch.empty_strided(parameter.shape, parameter.stride(), dtype=torch.bool, device="cpu")
    marks.zero_()
    for name, view in views.items():
        if (own := _view_like(marks, view, parameter)).any():
            others = ", ".join(repr(each) for each in list(views)[: list(views).index(name)][:3])
            raise ValueError(
                f"{name!r} overlaps another view of its parameter ({others}), but is not the same "
                "view; name each element of a parameter in one way"
            )
        own.fill_(True)
