"""The flat shards of a ShardedOptimizer, and where a named tensor lies in them."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.dlpack import from_dlpack

from orthostrat import ShardedParameters
from orthostrat._interop import torch_private
from orthostrat._interop.torch_memory import is_plain


class Piece(NamedTuple):
    """This rank's elements of one parameter, as views of the shards."""

    position: int
    """The parameter's index in its ShardedParameters."""
    parameter: Tensor
    start: int
    """Its first element in the parameter, counted in memory order."""
    master: Tensor
    gradient: Tensor

    def intersect(self, view: Tensor) -> tuple[int, int, int]:
        """Of a dense view of the parameter, the piece has [first, last) from an offset on.

        Returns that offset, `first` and `last`.
        """
        begin = offset_in(self.parameter, view)
        low = max(begin, self.start)
        high = min(begin + view.numel(), self.start + len(self.master))
        return (low - self.start, low - begin, high - begin) if low < high else (0, 0, 0)


class Shard:
    """The parameters that began to train at the same time. A shard cannot grow."""

    def __init__(
        self, sharded: ShardedParameters, parameters: list[Any], trained: list[Tensor]
    ) -> None:
        self.sharded, self.trained = sharded, trained
        masters = from_dlpack(sharded.param_shard)
        self.gradients = from_dlpack(sharded.grad_shard)
        self.has_masters = any(each.dtype != masters.dtype for each in trained)
        self.pieces = []
        for index, start, stop, offset in sharded.segments:
            held = slice(offset, offset + stop - start)
            self.pieces.append(
                Piece(index, parameters[index], start, masters[held], self.gradients[held])
            )
        nothing = masters[:0], self.gradients[:0]
        self.piece_of = {each: Piece(-1, each, 0, *nothing) for each in trained}
        """It also has empty pieces, for the parameters that only other members update."""
        self.piece_of.update((piece.parameter, piece) for piece in self.pieces)


def offset_in(parameter: Tensor, view: Tensor) -> int:
    """How many elements into the parameter's memory a view of it begins."""
    if view is parameter or not view.numel():
        return 0
    return (view.data_ptr() - parameter.data_ptr()) // parameter.element_size()


class ParameterFinder:
    """Finds the dense parameter that a tensor is or views, also if it was detached."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self._known = set(parameters)

    @cached_property
    def _by_address(self) -> list[Tensor]:
        return sorted((each for each in self._known if each.numel()), key=Tensor.data_ptr)

    def find(self, tensor: Tensor) -> Tensor | None:
        if tensor in self._known:
            return tensor
        if not (self._known and is_plain(tensor)):
            return None
        if not tensor.numel():
            return base if (base := torch_private.view_base(tensor)) in self._known else None
        if after := bisect_right(self._by_address, tensor.data_ptr(), key=Tensor.data_ptr):
            found = self._by_address[after - 1]
            is_alike = (found.device, found.dtype) == (tensor.device, tensor.dtype)
            if is_alike and offset_in(found, tensor) < found.numel():
                return found
        return None
