"""How a torch tensor's elements lie in memory. Importing this module does not import torch."""

import sys
from typing import Any

from orthostrat._interop import torch_private
from orthostrat._interop.frameworks import framework_of


def is_plain(tensor: Any) -> bool:
    """Whether a torch tensor's values are the elements in its memory, unlike a DTensor's."""
    torch = sys.modules["torch"]
    is_wrapper = torch_private.is_wrapper_subclass(tensor)
    if is_wrapper or torch.nn.parameter.is_lazy(tensor) or not torch_private.has_storage(tensor):
        return False
    return tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_quantized)


def memory_order(tensor: Any) -> tuple[int, ...]:
    """The dimensions of a torch tensor, outermost first, or () if they are in C order."""
    if framework_of(tensor) != "torch" or tensor.is_contiguous():
        return ()
    return tuple(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))


def permuted(tensor: Any, order: tuple[int, ...]) -> Any:
    return tensor.detach().permute(order) if order else tensor


def require_layout(tensor: Any, order: tuple[int, ...]) -> None:
    if not permuted(tensor, order).is_contiguous():
        raise ValueError(
            "its memory layout has changed since it was listed; convert the model first"
        )
