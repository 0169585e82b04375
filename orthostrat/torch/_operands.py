"""Converts the tensors and reductions of `torch.distributed` calls into a Group's operands."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from orthostrat import Group
from orthostrat._interop import torch_backend_private, torch_private
from orthostrat._interop.torch_storage_private import keep_memory
from orthostrat.torch import _aliasing
from orthostrat.torch._aliasing import Region
from orthostrat.torch._nccl.scaled_sum import ScaledSum

# The keys are the values of torch's enum, as comparing its members is slow. A ReduceOp's hash is
# that value too, and is quicker to get.
_RedOpType: Any = type(ReduceOp.SUM)
REDUCTIONS: dict[int, str] = {
    _RedOpType.SUM.value: "sum",
    _RedOpType.AVG.value: "avg",
    _RedOpType.PRODUCT.value: "prod",
    _RedOpType.MIN.value: "min",
    _RedOpType.MAX.value: "max",
    _RedOpType.BAND.value: "band",
    _RedOpType.BOR.value: "bor",
    _RedOpType.BXOR.value: "bxor",
}
_OF_BOOLS = REDUCTIONS | {_RedOpType.SUM.value: "max", _RedOpType.PRODUCT.value: "min"}


def reduction(options: Any, tensor: Tensor) -> str | ScaledSum:
    """The reduction in `options`: a collective's options, a ReduceOp, or None."""
    op = getattr(options, "reduceOp", options)
    names = _OF_BOOLS if tensor.dtype is torch.bool else REDUCTIONS
    if type(op) is ReduceOp and (name := names.get(hash(op))):
        return name
    kind = getattr(op, "op", op)
    if type(kind) is _RedOpType and (name := names.get(kind.value)):
        return name
    if op is None:
        return reduction(ReduceOp.SUM, tensor)
    if getattr(kind, "name", None) != "PREMUL_SUM":
        raise ValueError(f"orthostrat lacks ReduceOp.{getattr(kind, 'name', kind)}")
    factor = torch_backend_private.premultiplier(op)
    if not isinstance(factor, float) and not (isinstance(factor, Tensor) and factor.numel() == 1):
        raise ValueError(f"ReduceOp.PREMUL_SUM needs one number as its factor, not {factor!r}")
    if not tensor.is_floating_point():
        raise ValueError(f"ReduceOp.PREMUL_SUM needs a floating-point tensor, not {tensor.dtype}")
    return ScaledSum(factor if isinstance(factor, float) else factor.detach().reshape(()), tensor)


def only(tensors: Any) -> Any:
    """Unwraps the one-element list in which torch passes most tensors."""
    if type(tensors) is not list and isinstance(tensors, Tensor):
        return tensors
    if len(tensors) != 1:
        raise ValueError(f"orthostrat takes one tensor for each rank, not {len(tensors)}")
    return tensors[0]


def _plain(given: Tensor) -> Tensor:
    tensor: Tensor = torch_private.wait_if_pending(given)
    if tensor.layout != torch.strided or tensor.is_nested:
        kind = "nested" if tensor.is_nested else str(tensor.layout).removeprefix("torch.")
        raise ValueError(f"orthostrat takes dense tensors, not {kind} ones")
    if torch_private.is_wrapper_subclass(tensor):
        raise ValueError(
            f"orthostrat takes plain tensors, not a {type(tensor).__name__}; pass its local data"
        )
    if not _has_memory(tensor):
        raise ValueError("the tensor's storage has been freed or shrunk; resize it first")
    return tensor.detach()


def _has_memory(tensor: Tensor) -> bool:
    """Whether the storage reaches the tensor's last element. If not, torch's `copy_` crashes."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    last = int(tensor.storage_offset()) + sum((size - 1) * stride for size, stride in steps)
    return not tensor.numel() or last * tensor.element_size() < tensor.untyped_storage().nbytes()


def _flat_copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format).view(-1)


def _is_flat(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and not tensor.is_neg() and not tensor.is_conj()


def _region(tensor: Tensor, written: bool) -> Region:
    is_plain = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested
    region = _aliasing.region_of(tensor if is_plain else _plain(tensor), written)
    if written and region.steps and _aliasing.aliases_itself(region):
        raise ValueError(
            "an expanded tensor, or another whose elements share memory, cannot be an output; "
            "call contiguous() on it"
        )
    return region


def _require_disjoint(outputs: Sequence[Region]) -> None:
    if _aliasing.conflict(outputs):
        raise ValueError("two outputs share memory; give each one memory of its own")


def require_disjoint_transfers(tensors: Sequence[Tensor], receives: Sequence[bool]) -> None:
    if _aliasing.conflict(list(map(_region, tensors, receives))):
        raise ValueError(
            "in transfers that are posted together, a tensor that is received into may not "
            "share memory with any other"
        )


def _listed(output: Any) -> list[Tensor]:
    return output if isinstance(output, list) else [output]


def _identify(output: Any, tensor: Tensor) -> object:
    views = *_listed(output), tensor
    return tuple((_region(each, False), each.stride(), each.dtype) for each in views)


def separate_calls(outputs: Sequence[Any], inputs: Sequence[Tensor]) -> list[Tensor]:
    """Refuses coalesced calls whose outputs alias, unless they are one call listed twice.

    Returns the inputs, with a copy of each that another call might overwrite before it is read.
    """
    written = [(call, each) for call, output in enumerate(outputs) for each in _listed(output)]
    calls = [*(call for call, _ in written), *range(len(inputs))]
    regions = [_region(each, True) for _, each in written]
    regions += [_region(each, False) for each in inputs]
    safe = list(inputs)
    for cluster in _aliasing.clusters(regions):
        writes = [index for index in cluster if regions[index].written]
        writers = {calls[index] for index in writes}
        if len(writes) > 1:
            distinct = set({_identify(outputs[i], inputs[i]): i for i in sorted(writers)}.values())
            _require_disjoint([regions[index] for index in writes if calls[index] in distinct])
        for call in (calls[index] for index in cluster if not regions[index].written):
            if len(writers) > 1 or call not in writers:
                safe[call] = _flat_copy(_plain(inputs[call])).view(inputs[call].shape)
    return safe


def may_share_elements(tensors: Sequence[Tensor]) -> bool:
    """Whether tensors that are reduced in place together may have elements in common.

    It refuses tensors that alias with different types, or at offsets that split an element.
    """
    regions = [_region(tensor, True) for tensor in tensors]
    clusters = list(_aliasing.clusters(regions))
    for cluster in clusters:
        grids = {(tensors[i].dtype, regions[i].start % tensors[i].element_size()) for i in cluster}
        if len(grids) > 1:
            _require_disjoint([regions[index] for index in cluster])
    return bool(clusters)


class Staging:
    """Contiguous copies for the tensors of a call that a Group has refused.

    A Group refuses some strides, shapes and aliasing that Gloo accepts.
    """

    def __init__(self, factor: float | Tensor | None = None) -> None:
        """With a `factor`, the copies hold the tensors' values times that factor."""
        self._factor = factor
        self._kept: list[object] = []
        self.copies: list[tuple[Tensor, Tensor]] = []
        """Pairs of an output and its copy, for the outputs that needed a copy."""

    def of_input(self, given: Any) -> Any:
        if isinstance(given, list):
            return [self.of_input(each) for each in given]
        return given if given is None else self._scaled_copy(_plain(given))

    def _scaled_copy(self, tensor: Tensor) -> Tensor:
        copy = _flat_copy(tensor)
        return copy if self._factor is None else copy.mul_(self._factor)

    def of_output(self, given: Any, is_input: bool = False) -> Any:
        if given is None:
            return None
        tensors = [_plain(each) for each in _listed(given)]
        _require_disjoint([_region(tensor, True) for tensor in tensors])
        copies_all = is_input and self._factor is not None
        flat = [
            each.view(-1) if _is_flat(each) and not copies_all else self.copy(each)
            for each in tensors
        ]
        return flat if isinstance(given, list) else flat[0]

    def copy(self, output: Tensor) -> Tensor:
        """A contiguous tensor with the output's values, which `write_back` copies to it."""
        tensor = _plain(output)
        self.copies.append((tensor, self._scaled_copy(tensor)))
        self._kept.append(keep_memory(tensor))
        return self.copies[-1][1]

    def write_back(self) -> None:
        # An inference tensor may change only in this mode. `data` hides the write from autograd.
        with torch.inference_mode():
            for tensor, stand_in in self.copies:
                if _has_memory(tensor):  # The program may have freed it during the call.
                    tensor.data.copy_(stand_in.view(tensor.shape))
        self.copies, self._kept = [], []


def stage_call(
    group: Group, operands: Sequence[Any], rest: Sequence[Any], *, writes_first: bool
) -> tuple[Staging, list[Any]]:
    """The arguments with which to repeat a call that the group has refused.

    `operands` are its one tensor, or its output and input. `rest` are its other arguments.
    """
    staging = Staging()
    if rest and isinstance(op := rest[-1], ScaledSum):
        staging, rest = Staging(op.factor), (*rest[:-1], op.after_scaling(group.nranks))
    if writes_first:
        first = staging.of_output(operands[0], is_input=len(operands) == 1)
    else:
        first = staging.of_input(operands[0])
    return staging, [first, *map(staging.of_input, operands[1:]), *rest]
