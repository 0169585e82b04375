"""`ReduceOp.PREMUL_SUM`: NCCL's own where that gives the same result, and else a scaled copy."""

from __future__ import annotations

import struct

from torch import Tensor

_FORMATS = {"float16": "<e", "bfloat16": "<f", "float32": "<f", "float64": "<d"}


def _encode(factor: float, dtype: str) -> bytes | None:
    """The factor as one element, or None if that would round it more than torch's `mul` does."""
    try:
        packed = struct.pack(_FORMATS[dtype], factor)
    except OverflowError:
        return None
    if dtype == "bfloat16":
        return None if any(packed[:2]) else packed[2:]
    return None if dtype == "float16" and struct.unpack("<e", packed)[0] != factor else packed


class ScaledSum:
    """A Group takes it as `op` if NCCL can apply the factor. Otherwise the call is staged."""

    def __init__(self, factor: float | Tensor, tensor: Tensor) -> None:
        self.factor, self._tensor = factor, tensor
        dtype = str(tensor.dtype).removeprefix("torch.")
        self._is_for_nccl = tensor.is_cuda and dtype in _FORMATS
        self.nccl_scalar = (
            _encode(factor, dtype) if self._is_for_nccl and isinstance(factor, float) else None
        )
        """The core looks for this attribute."""

    def after_scaling(self, members: int) -> ScaledSum | str:
        """The reduction for a scaled copy. On NCCL, all members must premultiply if any does."""
        return ScaledSum(1.0, self._tensor) if self._is_for_nccl and members > 1 else "sum"

    def __repr__(self) -> str:
        return "PREMUL_SUM"
