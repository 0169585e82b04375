"""Runs torch's operators on fake tensors: it gives the outputs their shapes, and computes nothing.

The shapes come from torch's meta kernels, once for each distinct call. An operator whose tensors
are all small runs as usual.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from orthostrat._interop import torch_simulation_private
from orthostrat._interop.torch_simulation_private import Operator, is_plain
from orthostrat._simulate import made_up
from orthostrat._simulate.fake_storage import is_fake, is_large, is_made_up, make_fake, mark_made_up

_MOST_REMEMBERED_CALLS = 20_000
_META, _CPU = torch.device("meta"), torch.device("cpu")
_UNINITIALISED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_COMPARING = {"equal", "allclose"}


class _Form(NamedTuple):
    """All that a meta kernel needs of a tensor, or says of one."""

    shape: Sequence[int]
    strides: Sequence[int]
    dtype: torch.dtype


class _Output(NamedTuple):
    form: _Form
    nbytes: int
    is_large: bool


class _Prediction(NamedTuple):
    result: Any
    """As the operator returns it, with an _Output for each tensor."""
    has_large_output: bool


def _tensors_in(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += [each for each in value if isinstance(each, Tensor)]
    return found


def _key(value: Any) -> Any:
    """Pairs a hashable form of an argument with its type, since 1, 1.0 and True are equal."""
    if isinstance(value, Tensor):
        return Tensor, (value.shape, value.stride(), value.dtype)
    if isinstance(value, list | tuple):
        return list, tuple(map(_key, value))
    return type(value), None if isinstance(value, torch.Generator) else value


def _on_meta(key: Any) -> Any:
    kind, value = key
    if kind is Tensor:
        return torch.empty_strided(value[0], value[1], dtype=value[2], device=_META)
    return list(map(_on_meta, value)) if kind is list else value


def _map_outputs(convert: Callable[[Any], Any], kind: type, result: Any) -> Any:
    if isinstance(result, kind):
        return convert(result)
    if isinstance(result, list | tuple):
        converted = [_map_outputs(convert, kind, each) for each in result]
        return converted if isinstance(result, list) else tuple(converted)
    return result


@functools.lru_cache(_MOST_REMEMBERED_CALLS)
def _predict(operator: Operator, keys: Any, names: Any, default: torch.dtype) -> _Prediction | None:
    """None if torch cannot tell, or refuses the call. `default` only separates the results."""
    values = list(map(_on_meta, keys))
    count = len(values) - len(names)
    named = dict(zip(names, values[count:], strict=True))
    if operator.takes_device:
        named["device"] = _META
    try:
        result = operator.function(*values[:count], **named)
    except Exception:
        return None
    outputs: list[_Output] = []

    def describe(tensor: Tensor) -> _Output:
        form, nbytes = (
            _Form(tensor.shape, tensor.stride(), tensor.dtype),
            tensor.untyped_storage().nbytes(),
        )
        outputs.append(_Output(form, nbytes, is_large(tensor.numel(), tensor.dtype)))
        return outputs[-1]

    result = _map_outputs(describe, Tensor, result)
    # torch's object collectives keep their pickles in tensors of bytes.
    return _Prediction(result, any(o.is_large and o.form.dtype != torch.uint8 for o in outputs))


def _allocate(operator: Operator, args: Any, kwargs: Any, output: _Output) -> Tensor:
    shape, strides, dtype = output.form
    if output.is_large:
        return make_fake(torch.empty(0, dtype=dtype, device=_CPU), output.nbytes, shape, strides)
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device=_CPU)
    made_up.make_up(tensor, operator.name, operator.bind(args, kwargs))
    return tensor


def _resize(operator: Operator, tensor: Tensor, shape: Sequence[int], **named: Any) -> Any:
    count, storage = math.prod(shape), tensor.untyped_storage()
    nbytes = count * tensor.element_size()
    needs_none = is_large(count, tensor.dtype) and tensor.dtype != torch.uint8
    if nbytes > storage.nbytes() and (
        needs_none or (is_made_up(tensor) and not storage.resizable())
    ):
        make_fake(tensor, nbytes, (count,), (1,))
    return operator.function(tensor, shape, **named)


def _is_on_plain_tensors(operator: Operator, tensors: list[Tensor], kwargs: Any) -> bool:
    device = kwargs.get("device")
    if (device and device.type != "cpu") or kwargs.get("layout") not in (None, torch.strided):
        return False
    # `to_empty` makes a tensor on the CPU like one on the meta device.
    return all(is_plain(t) or (t.is_meta and device and operator.is_factory) for t in tensors)


def _skip(operator: Operator, args: Any, kwargs: Any, has_fake: bool) -> Any:
    """The result without computing it, or NotImplemented if the operator is to run."""
    if not operator.allocates:
        written = _tensors_in(operator.written(args, kwargs)) if operator.has_out else []
        # An empty `out` is yet to be given its shape.
        if not has_fake or not all(each.numel() for each in written):
            return NotImplemented
        return operator.result_in_place(args, kwargs)
    keys = tuple(map(_key, (*args, *kwargs.values())))
    prediction = _predict(operator, keys, tuple(kwargs), torch.get_default_dtype())
    if prediction is None or not (has_fake or prediction.has_large_output):
        return NotImplemented
    # The mask of a fake tensor is that of zeros, so that tests such as isnan and isfinite agree.
    result = prediction.result
    if operator.is_pointwise and isinstance(result, _Output) and not result.is_large:
        return NotImplemented
    return _map_outputs(functools.partial(_allocate, operator, args, kwargs), _Output, result)


def _positions_for_masks(indices: Any, note: Callable[[str], None]) -> list[Tensor | None]:
    """Equivalent indices, from which a meta kernel can tell the shape of the result."""
    positions: list[Tensor | None] = []
    for index in indices:
        if index is None or index.dtype != torch.bool:
            positions.append(index)
            continue
        found = index.nonzero()
        if is_made_up(index):
            note("shape")
            mark_made_up(found)
        positions += found.unbind(1)
    return positions


def _run(note: Callable[[str], None], operator: Operator, args: Any, kwargs: Any) -> Any:
    tensors = _tensors_in((*args, *kwargs.values()))
    if not _is_on_plain_tensors(operator, tensors, kwargs):
        return operator.function(*args, **kwargs)
    if operator.name == "resize_":
        return _resize(operator, *args, **kwargs)
    if operator.name == "index":
        args = args[0], _positions_for_masks(args[1], note)
        tensors = _tensors_in(args)
    made_up_inputs = [] if operator.is_factory else list(filter(is_made_up, tensors))
    has_fake = any(map(is_fake, made_up_inputs)) or not operator.runs_on_cpu
    if operator.returns_number:
        if made_up_inputs:
            note("read")
        return (has_fake and operator.name in _COMPARING) or operator.function(*args, **kwargs)
    written = _tensors_in(operator.written(args, kwargs))
    result = _skip(operator, args, kwargs, has_fake)
    if result is NotImplemented:
        result = operator.function(*args, **kwargs)
        if operator.name in _UNINITIALISED:
            result.zero_()  # A collective that moves nothing may leave it as it is.
        if not made_up_inputs:
            return result
        if operator.shape_depends_on_values and operator.name != "index":
            note("shape")
        written += filter(is_plain, _tensors_in(result if isinstance(result, tuple) else [result]))
    for tensor in written:
        mark_made_up(tensor)
    return result


def install(note: Callable[[str], None]) -> None:
    # Meta kernels import torch's compiler, which would take each rank seconds and 130 MiB.
    torch.compiler.disable(print)  # type: ignore[no-untyped-call]
    torch_simulation_private.intercept_operators(functools.partial(_run, note))
