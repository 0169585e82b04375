"""Turns the lists given to GradientSync and ShardedParameters into a Source for each entry.

A program may replace a tensor after listing it, so its source checks for that in each step.
"""

import bisect
import gc
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from orthostrat._core import Group, _require_order
from orthostrat._interop import paddle_private, torch_private
from orthostrat._interop.frameworks import framework_of
from orthostrat._interop.gradients import (
    TENSOR,
    Gradient,
    Source,
    gradient_of,
    is_parameter,
    values_of,
)
from orthostrat._interop.torch_memory import is_plain, memory_order, permuted, require_layout

# What sys.getrefcount gives for an attribute's value that nothing else holds.
_ALONE = 2


def listed(given: Iterable[Any], name: str) -> list[Any]:
    # Iterating over one tensor would give its rows, and over a mapping its keys.
    if hasattr(given, "shape") or isinstance(given, Mapping) or not isinstance(given, Iterable):
        raise TypeError(f"{name} must be a sequence of tensors, not a {type(given).__name__}")
    return list(_require_order(given, name))


def _extent(tensor: Any) -> range:
    """The addresses of a dense torch or Paddle tensor. Anything else has none."""
    framework, start = framework_of(tensor), 0
    if framework == "torch" and is_plain(tensor):
        start, count = tensor.data_ptr(), tensor.numel()
    elif framework == "paddle" and tensor.is_dense() and paddle_private.has_storage(tensor):
        start, count = tensor.data_ptr(), tensor.size
    return range(start, start + count * tensor.element_size()) if start else range(0)


def _all_parameters(framework: str) -> list[Any]:
    """All leaf tensors of the process, as no framework leads from a gradient to its parameter."""
    base = sys.modules[framework].Tensor
    classes = [base] if framework == "torch" else base.__subclasses__()
    for each in classes:
        classes.extend(each.__subclasses__())
    tensors = (each for each in gc.get_referrers(*classes) if issubclass(type(each), base))
    return [each for each in tensors if (framework != "torch" or is_plain(each)) and each.is_leaf]


def _held_gradients(parameter: Any) -> list[Any]:
    held = parameter.grad, getattr(parameter, "main_grad", None)
    return [gradient for gradient in held if gradient is not None]


class _Container:
    """The argument that was given, and the parameters whose gradients may be among its entries."""

    def __init__(self, given: Iterable[Any], length: int) -> None:
        self.given, self.length = given, length
        self.gradients: list[_ListedGradient] = []
        self.is_searched = False

    def holds(self, index: int, source: "_Listed") -> bool:
        is_indexed = isinstance(self.given, list | tuple) and index < len(self.given)
        return is_indexed and self.given[index] is source.tensor  # type: ignore[index]

    def find_owners(self) -> None:
        for framework in {each.framework for each in self.gradients} & {"torch", "paddle"}:
            entries = [each for each in self.gradients if each.framework == framework]
            extents = sorted(
                ((extent, each) for each in entries if (extent := _extent(each.tensor))),
                key=lambda pair: pair[0].start,
            )
            starts = [extent.start for extent, _ in extents]
            for parameter in _all_parameters(framework):
                for extent in filter(None, map(_extent, _held_gradients(parameter))):
                    at = bisect.bisect(starts, extent.start) - 1
                    if at >= 0 and extent.start in extents[at][0]:
                        extents[at][1].owners[id(parameter)] = parameter, extents[at][0]


class _Listed(Source):
    """A tensor that the program must keep, and change in place."""

    def __init__(self, tensor: Any, container: _Container, index: int) -> None:
        self.tensor, self.container, self.index = tensor, container, index
        self.framework = framework_of(tensor)
        self.had_other_holders = False

    def describe(self) -> tuple[int, Any, bytes]:
        return TENSOR, self.tensor, b""

    def holders(self) -> int:
        return sys.getrefcount(self.tensor) - _ALONE

    def _is_abandoned(self) -> bool:
        holders, container = self.holders(), self.container
        if holders > 1:
            return False
        if holders == 1:
            is_private = self.had_other_holders and sys.getrefcount(container.given) == _ALONE
            return is_private and container.holds(self.index, self)
        is_sized = isinstance(container.given, Collection)
        return self.had_other_holders or (is_sized and len(container.given) == container.length)  # type: ignore[arg-type]

    def _owns_memory(self) -> bool:
        if self.framework != "torch":
            return getattr(self.tensor, "base", self) is None
        is_allocated = self.tensor.untyped_storage().resizable()
        return (
            is_allocated
            and torch_private.is_held_only_by_python(self.tensor)
            and not torch_private.shares_storage(self.tensor)
        )

    def current(self) -> Any:
        if self._is_abandoned() and self._owns_memory():
            raise ValueError(
                "the program has replaced the tensor that was listed, and nothing else holds it; "
                "change it in place, as with tensor[...] = value"
            )
        return self.tensor


class _ListedGradient(_Listed):
    def __init__(self, tensor: Any, container: _Container, index: int) -> None:
        super().__init__(tensor, container, index)
        self.owners: dict[int, tuple[Any, range]] = {}
        container.gradients.append(self)

    def current(self) -> Any:
        if not self.container.is_searched:
            # Search again, as a program may list its buffers first and make them gradients later.
            self.container.find_owners()
            self.container.is_searched = True
            self.container.gradients.clear()
        for owner, extent in self.owners.values():
            # Paddle frees a gradient that is still listed, so the next may have the same address.
            is_freed = self.framework == "paddle" and not paddle_private.has_storage(self.tensor)
            if is_freed or not any(_extent(g).start in extent for g in _held_gradients(owner)):
                raise ValueError(
                    "it was a parameter's gradient, which has since been replaced, as zero_grad() "
                    "does; list the parameters instead"
                )
        return super().current()


class _Weights(_Listed):
    """A parameter's values."""

    def __init__(self, parameter: Any, container: _Container, index: int) -> None:
        super().__init__(parameter, container, index)
        self.order = memory_order(parameter)

    def weights(self) -> Any:
        is_wrapper = not self.framework and hasattr(self.tensor, "grad")
        return permuted(values_of(self.tensor) if is_wrapper else self.tensor, self.order)

    def describe(self) -> tuple[int, Any, bytes]:
        return TENSOR, self.weights(), bytes(self.order)

    def current(self) -> Any:
        super().current()
        if self.order:
            require_layout(self.tensor, self.order)
        return self.weights()


def _entries(given: Iterable[Any], name: str) -> tuple[list[Any], _Container]:
    entries = listed(given, name)
    if not entries:
        raise ValueError(f"{name} is empty; an iterator such as parameters() can be read only once")
    return entries, _Container(given, len(entries))


def parameters(given: Iterable[Any]) -> tuple[Source, ...]:
    entries, container = _entries(given, "params")
    return tuple(_Weights(entry, container, index) for index, entry in enumerate(entries))


def _is_gradient_of(entry: Any, parameter: Any) -> bool:
    """Whether `entry` is the gradient that the parameter's source reads."""
    has_main = framework_of(parameter) == "paddle" and hasattr(parameter, "main_grad")
    gradient = parameter.main_grad if has_main else parameter.grad
    extent = _extent(entry)
    return entry is gradient or (bool(extent) and extent == _extent(gradient))


def _follow_parameters(entries: list[Any], params: Sequence[_Weights]) -> None:
    """Replaces None, and a parameter's present gradient, by its gradient in each step."""
    by_memory: dict[str, dict[range, Any]] = {}
    for index, (entry, weights) in enumerate(zip(entries, params, strict=False)):
        source, framework = gradient_of(weights.tensor), weights.framework
        if source is None and entry is None and framework in ("torch", "paddle"):
            # The weights may be a parameter's `.data`.
            if framework not in by_memory:
                found = filter(is_parameter, _all_parameters(framework))
                by_memory[framework] = {_extent(each): each for each in found}
            extent = _extent(weights.tensor)
            source = gradient_of(by_memory[framework].get(extent)) if extent else None
        if source and (entry is None or _is_gradient_of(entry, source.parameter)):
            entries[index] = source


def _source(entry: Any, container: _Container, index: int) -> Source:
    if entry is None or isinstance(entry, Source):
        return entry or Source()
    return gradient_of(entry) or _ListedGradient(entry, container, index)


def _reclassify_paddle_gradients(sources: list[Source], container: _Container) -> None:
    """Corrects entries taken for parameters: a Paddle gradient is a trainable leaf too."""
    leaves = [
        index
        for index, source in enumerate(sources)
        if framework_of(source.parameter) == "paddle" and not hasattr(source.parameter, "trainable")
    ]
    if leaves:
        held = map(_held_gradients, _all_parameters("paddle"))
        extents = {_extent(gradient) for each in held for gradient in each} - {range(0)}
        for index in leaves:
            if _extent(sources[index].parameter) in extents:
                sources[index] = _ListedGradient(sources[index].parameter, container, index)


def gradients(given: Iterable[Any], params: Sequence[_Weights] | None) -> tuple[Source, ...]:
    """The sources of `grads`. `params` comes from ShardedParameters, which only reads them."""
    entries, container = _entries(given, "grads")
    if params:
        _follow_parameters(entries, params)
    sources = [_source(entry, container, index) for index, entry in enumerate(entries)]
    del entries
    _reclassify_paddle_gradients(sources, container)
    container.find_owners()
    # An input that only we hold may be a constant, but an output that only we hold is a mistake.
    for each in [] if params else container.gradients:
        each.had_other_holders = each.holders() > container.holds(each.index, each)
    return tuple(sources)


def weights(grads: Sequence[Source], params: Sequence[_Weights] | None, frozen: bool) -> list[Any]:
    """The values of the trained parameters, and of the frozen ones if asked for."""
    found = []
    for index, source in enumerate(grads):
        if not isinstance(source, Gradient):
            found += [params[index].weights()] if params else []
        elif frozen or source.is_trained:
            found.append((params[index] if params else source).weights())
    return found


def _properties(source: Source, weights: Source) -> dict[str, str]:
    _, tensor, order = weights.describe()
    if tensor is None:
        return {}
    shape = tuple((tensor if hasattr(tensor, "shape") else memoryview(tensor)).shape or ())
    layout = "channels_last" if tuple(order) == (0, 2, 3, 1) else f"in the order {tuple(order)}"
    is_frozen = isinstance(source, Gradient) and not source.is_trained
    return {
        "shape": str(tuple(shape[order.index(i)] for i in range(len(order))) or shape),
        "type": str(getattr(tensor, "dtype", "unknown")).rpartition(".")[2],
        "memory layout": layout if order else "C-contiguous",
        "state": "frozen" if is_frozen else "trained",
    }


def first_difference(grads: Sequence[Source], params: Sequence[Source] | None, group: Group) -> str:
    """Describes how the members' tensors differ, or returns "". Every member must call it."""
    own = [(a.name, _properties(a, b)) for a, b in zip(grads, params or grads, strict=True)]
    first, *others = group.all_gather_object(own)
    for rank, other in zip(group.ranks[1:], others, strict=True):
        where = f"{{}} on rank {group.ranks[0]} and {{}} on rank {rank}"
        if len(first) != len(other):
            return "their number is " + where.format(len(first), len(other))
        for index, ((name, ours), (_, theirs)) in enumerate(zip(first, other, strict=True)):
            for key, value in ours.items():
                if theirs.get(key, value) != value:
                    label = ascii(name) if name else f"entry {index}"
                    return f"the {key} of {label} is " + where.format(value, theirs[key])
    return ""


def statistics(grads: Sequence[Source]) -> list[Any]:
    return [each.weights() for each in grads if isinstance(each, Gradient) and each.is_statistic()]
