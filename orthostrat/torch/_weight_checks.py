"""Finds weights that were changed on only some members of a group."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from orthostrat import Group, MismatchError, _core
from orthostrat._interop import torch_private
from orthostrat._interop.gradients import is_plain

Checksum = Callable[[Tensor], int]


def is_capturing(tensors: Iterable[Tensor]) -> bool:
    return any(each.is_cuda for each in tensors) and torch.cuda.is_current_stream_capturing()


def checksums(weights: Mapping[str, Tensor], checksum: Checksum) -> list[int]:
    return [checksum(w.detach().contiguous()) if is_plain(w) else 0 for w in weights.values()]


def refuse_difference(group: Group, values: list[Any], message: str) -> NoReturn:
    """`message` has a `{ranks}` for the first member and one whose value is not the same."""
    votes = dict(zip(group.ranks, map(str, values), strict=True))
    first = group.ranks[0]
    other = next(rank for rank in votes if votes[rank] != votes[first])
    error = MismatchError(message.replace("{ranks}", f"ranks {first} and {other}"))
    error.culprits = _core._blame(votes)
    raise error


def require_equal(
    weights: Mapping[str, Tensor], checksum: Checksum, group: Group, caller: str
) -> None:
    """Every member calls it. It waits for the device."""
    everyone = group.all_gather_object(checksums(weights, checksum))
    for label, *values in zip(weights, *everyone, strict=True):
        if len(set(values)) > 1:
            refuse_difference(
                group,
                values,
                f"{caller}: the weights of {label} differ between {{ranks}}. The first member's "
                "are copied only when this object is made; load or initialise the model before "
                "that, or alike on every member",
            )


class FirstForward:
    """The weights as the first forward pass found them, before it could rightly change them.

    The hook is a global one, because a module's own would go into its copies and pickles.
    """

    def __init__(self, module: nn.Module, checksum: Checksum) -> None:
        self._modules = {id(each) for each in module.modules()}
        self._weights = {repr(n): p for n, p in module.named_parameters() if p.requires_grad}
        self._checksum = checksum
        self._found: tuple[int, ...] | None = None
        reference = weakref.ref(self)

        def hook(called: nn.Module, _: object) -> None:
            if not torch.compiler.is_compiling() and (watcher := reference()):
                watcher._look(called)

        torch_private.ignore_global_hook_warning()  # An extra call of this hook does no harm.
        handle = nn.modules.module.register_module_forward_pre_hook(hook)
        self.stop = weakref.finalize(self, handle.remove)

    def _look(self, called: nn.Module) -> None:
        if self._modules.isdisjoint((id(called), id(torch_private.module_inside_compiled(called)))):
            return
        self.stop()
        if not (torch_private.is_intercepting_operators() or is_capturing(self._weights.values())):
            self._found = tuple(checksums(self._weights, self._checksum))

    def compare(self, group: Group) -> None:
        """Members may have run a forward pass at different times, and loaded alike since."""
        self.stop()
        found = group.all_gather_object(self._found and hash(self._found))
        if len(set(found) - {None}) > 1 and not is_capturing(self._weights.values()):
            require_equal(self._weights, self._checksum, group, "finish")
