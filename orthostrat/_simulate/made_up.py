"""Chooses the values that come from fake tensors, and follows them to where they are read."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from orthostrat import _core
from orthostrat._interop import torch_simulation_private
from orthostrat._simulate import fake_storage
from orthostrat._simulate.patching import when_imported, wrap

_SELECTING = {"topk", "sort", "argmax", "argmin", "max", "min", "multinomial"}


def make_up(output: Tensor, operator: str, arguments: dict[str, Any]) -> None:
    """Fills a small output of an operator that did not run, so that the script is likely to go on.

    A loss or a norm is finite and can be divided by. Selected indices are valid and spread evenly,
    so that a router sends tokens to every expert.
    """
    if output.dtype == torch.int64 and operator in _SELECTING and output.ndim:
        source, dim = arguments["self"], arguments.get("dim", -1)
        choices = source.size(dim) if dim is not None else source.numel()
        rows = output.movedim(dim, -1) if dim is not None and output.ndim == source.ndim else output
        rows.copy_(torch.arange(rows.numel(), device="cpu").view(rows.shape) % choices)
    else:
        output.fill_(output.is_floating_point() or operator == "all")
    fake_storage.mark_made_up(output)


def is_dense(tensor: object) -> bool:
    """Whether this is a torch tensor with a storage of its own on the CPU."""
    return isinstance(tensor, Tensor) and torch_simulation_private.is_plain(tensor)


def _dense_tensors(side: Any) -> list[Tensor]:
    return list(filter(is_dense, side if isinstance(side, list | tuple) else [side]))


def _before_call(input: Any, output: Any) -> bool:
    """Marks what a collective or a receive makes up, and says whether a tensor of it is fake."""
    with torch_simulation_private.without_function_modes():
        outputs = _dense_tensors(output)
        operands = _dense_tensors(input) + outputs
        is_fake = any(map(fake_storage.is_fake, operands))
        is_made_up = any(map(fake_storage.is_made_up, operands))
        for tensor in outputs:
            # Another rank's input may be made up, as the loss of a pipeline's last stage is.
            if is_made_up or tensor.is_floating_point():
                fake_storage.mark_made_up(tensor)
    return is_fake


def install(note: Callable[[str], None]) -> None:
    def read(original: Any, tensor: Tensor, /, *arguments: Any, **named: Any) -> Any:
        if is_dense(tensor) and fake_storage.is_made_up(tensor):
            note("read")
        return original(tensor, *arguments, **named)

    def patch_reshard(module: Any) -> None:
        """The ranks still meet and compare their entries. Copying would give the targets memory."""
        wrap(module.Reshard, "_compare_sources", lambda *arguments: None)
        wrap(module.Reshard, "_copy", lambda *arguments: note("reshard"))

    # `item()` and its like are operators, which fake_operators.py sees.
    for name in ("tolist", "numpy", "__repr__"):
        wrap(Tensor, name, read)
    when_imported("orthostrat._checkpoint.reshard", patch_reshard)
    when_imported(
        "orthostrat.torch._optimizer.clipping",
        lambda module: wrap(module, "_compare_replicas", lambda *arguments: None),
    )
    fake_storage.install()
    _core._set_fake_tensor_hook(_before_call)
