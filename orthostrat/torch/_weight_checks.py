"""Detects torch weights that were changed on only some members of a group."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from orthostrat import Group, MismatchError, _core
from orthostrat._interop import torch_private
from orthostrat._interop.torch_memory import is_plain
from orthostrat.torch._devices import is_capturing

Checksum = Callable[[Tensor], int]


def checksums(weights: Mapping[str, Tensor], checksum: Checksum) -> list[int]:
    return [checksum(w.detach().contiguous()) if is_plain(w) else 0 for w in weights.values()]


def refuse_difference(group: Group, values: list[Any], message: str) -> NoReturn:
    """Raises `message`, with `{ranks}` replaced by the first member and one that differs."""
    by_rank = dict(zip(group.ranks, map(str, values), strict=True))
    first = group.ranks[0]
    other = next(rank for rank in by_rank if by_rank[rank] != by_rank[first])
    error = MismatchError(message.replace("{ranks}", f"ranks {first} and {other}"))
    error.culprits = _core._blame(by_rank)
    raise error


def require_equal(
    weights: Mapping[str, Tensor], checksum: Checksum, group: Group, caller: str
) -> None:
    """Compares checksums of the weights. Every member must call it. It waits for the device."""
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
    """Checksums of the weights before the first forward pass, which may itself change them.

    The hook is a global one, because a module's own would go into its copies and pickles.
    """

    def __init__(self, module: nn.Module, checksum: Checksum) -> None:
        self._modules = {id(each) for each in module.modules()}
        self._weights = {repr(n): p for n, p in module.named_parameters() if p.requires_grad}
        self._checksum = checksum
        self._found: tuple[int, ...] | None = None
        reference = weakref.ref(self)

        def hook(called: nn.Module, _: object) -> None:
            if not torch.compiler.is_compiling() and (owner := reference()):
                owner._record(called)

        torch_private.ignore_global_hook_warning()  # An extra call of this hook does no harm.
        handle = nn.modules.module.register_module_forward_pre_hook(hook)
        self.stop = weakref.finalize(self, handle.remove)

    def _record(self, called: nn.Module) -> None:
        if self._modules.isdisjoint((id(called), id(torch_private.module_inside_compiled(called)))):
            return
        self.stop()
        if not (torch_private.is_intercepting_operators() or self._is_capturing()):
            self._found = tuple(checksums(self._weights, self._checksum))

    def _is_capturing(self) -> bool:
        return is_capturing(each.device for each in self._weights.values())

    def compare(self, group: Group) -> None:
        """Compares the checksums and, only if those differ, the current weights.

        Members may have run their first forward pass at different times, and loaded the same
        weights since.
        """
        self.stop()
        found = group.all_gather_object(self._found and hash(self._found))
        if len(set(found) - {None}) > 1 and not self._is_capturing():
            require_equal(self._weights, self._checksum, group, "finish")
