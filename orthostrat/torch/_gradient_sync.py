"""`sync_gradients`: a GradientSync that torch's autograd hooks drive."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from orthostrat import GradientSync, Group, ParallelContext, auto_parallel_context
from orthostrat._interop import torch_private
from orthostrat._interop.gradients import TorchGradient
from orthostrat._interop.step_guard import OTHER_MODULE, Unreduced
from orthostrat._interop.torch_memory import is_plain
from orthostrat.torch._devices import is_capturing
from orthostrat.torch._weight_checks import FirstForward


def _unshared(gradient: Tensor | None) -> Tensor | None:
    """Returns a copy of the gradient if another tensor aliases it, and otherwise None.

    In `x + weight[None]`, autograd makes a view of x's gradient the weight's `.grad`. Reducing that
    in place would change what the rest of the backward pass reads.
    """
    if gradient is None or gradient.layout != torch.strided:
        return None
    return gradient.clone() if torch_private.shares_storage(gradient) else None


class _HookedGradient(TorchGradient):
    def __init__(self, name: str, parameter: Tensor) -> None:
        super().__init__(parameter)
        self.name = name
        self.backward_pass = -1
        """The id of the backward pass that last finished this gradient."""
        self.earlier: Tensor | None = None
        """A copy of the reduced gradient that a backward pass is about to add to."""

    def is_pending(self) -> bool:
        # The hooks report backward passes, so a write in place is clipping or clearing.
        return super().is_pending() and not self.is_known()

    def is_shared(self) -> bool:
        return False  # _unshared has copied it.

    def explain_second_ready(self, index: int) -> str:
        start = (
            f"the gradient of {self.name!r} was finished twice, and may have been sent too early"
        )
        shared = (
            "it is used in a reentrant checkpoint and also elsewhere. Pass use_reentrant=False, or "
            "use GradientSync(module.parameters(), ...), which reduces only in finish()"
        )
        # A pass that began after the running one and has already ended was nested inside it.
        if self.backward_pass > torch_private.backward_pass_id() >= 0:
            return f"{start}: {shared}"
        if torch_private.is_in_custom_backward():
            return f"{start}: unless backward ran twice with no finish() between, {shared}"
        return (
            f"{start}; call finish() after every backward pass that reaches it. {OTHER_MODULE}. "
            "If the passes are to add up to one optimizer step, set grad_accumulation_step"
        )


def _without_repeats(buffer: Tensor) -> Tensor:
    """A view without the repeats of an expanded tensor, which could not be written to."""
    return buffer.data[tuple(slice(None if stride else 1) for stride in buffer.stride())]


class AttachedSync(GradientSync):
    _module: nn.Module
    _device: torch.device
    _listed: set[int]
    _hooks: list[RemovableHandle]
    _sources: list[_HookedGradient]
    _unreduced: Unreduced
    """The gradients that a backward pass has reached since the last reduction."""
    _first_forward: FirstForward | None = None
    _has_reduced = False
    _deferred: set[int] | None = None
    """In a pipeline's step: the gradients that have been reached, and are not yet called ready."""
    _defers = False

    def _on_finished(self, index: int) -> None:
        if self._deferred is not None and self._defers:
            self._deferred.add(index)
            return
        if self._deferred:
            self._deferred.discard(index)
        self.ready(index)

    def _divide_reduced(self, added_to: _HookedGradient, earlier: Tensor) -> None:
        """Scales down gradients that are already reduced, so the next sum counts them once."""
        with torch.no_grad():
            added_to.parameter.grad.sub_(earlier, alpha=1 - 1 / self._factor)
            for source in self._sources:
                if id(source.parameter) not in self._unreduced.labels and source.is_as_reduced():
                    source.parameter.grad.div_(self._factor)

    def _all_buffers(self, with_non_persistent: bool) -> Iterator[Tensor]:
        for module in self._module.modules():
            yield from torch_private.own_buffers(module, with_non_persistent)

    def _broadcast_buffers(self, with_non_persistent: bool = False) -> None:
        sent, staged = [], []
        for buffer in {id(each): each for each in self._all_buffers(with_non_persistent)}.values():
            if not is_plain(buffer):
                continue
            if buffer.device == self._device and buffer.is_contiguous():
                sent.append(buffer)
            # Replaying a CUDA graph changes no buffer on another device, so a capture skips those
            # buffers.
            elif buffer.device == self._device or not is_capturing([self._device]):
                original = _without_repeats(buffer)
                sent.append(original.to(self._device).contiguous())
                staged.append((original, sent[-1]))
        self._copy_buffers(sent)
        for original, copy in staged:
            original.copy_(copy)

    def _refuse_new_parameters(self) -> None:
        for prefix, module in self._module.named_modules():
            for name, parameter in torch_private.own_parameters(module).items():
                if parameter is None or id(parameter) in self._listed or not parameter.is_leaf:
                    continue
                if parameter.grad is not None:
                    raise RuntimeError(
                        f"finish: the parameter {f'{prefix}.{name}'.lstrip('.')!r} has a gradient, "
                        "but came into the module after sync_gradients, so it would not be "
                        "reduced; close() this object and call sync_gradients again"
                    )

    def finish(self, *, force: bool = False) -> bool:
        reduced = super().finish(force=force)
        if reduced:
            self._has_reduced = True
            self._unreduced.labels.clear()
            self._broadcast_buffers()
            first_forward, self._first_forward = self._first_forward, None
            if first_forward and self._peers:
                first_forward.compare(self._peers)
        if reduced or force:
            self._refuse_new_parameters()
        return reduced

    def close(self) -> None:
        super().close()
        for hook in self._hooks:
            hook.remove()
        self._module, self._sources, self._first_forward = nn.Module(), [], None
        self._unreduced.labels.clear()
        attached.discard(self)
        _open.pop(id(self), None)


attached: weakref.WeakSet[AttachedSync] = weakref.WeakSet()
"""The syncs that are open and have more than one member."""
_open: weakref.WeakValueDictionary[int, AttachedSync] = weakref.WeakValueDictionary()
"""All that are open, in the order in which they were made, which is the same on every member."""


def _parameter_ids(modules: Iterable[nn.Module]) -> set[int]:
    return {id(parameter) for module in modules for parameter in module.parameters()}


class DeferredReductions:
    """Makes all the backward passes of a pipeline's step count as one, for the modules' syncs."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        ids = _parameter_ids(modules) if _open else set()
        self._syncs = [sync for sync in _open.values() if not sync._listed.isdisjoint(ids)]

    def __enter__(self) -> DeferredReductions:
        for sync in self._syncs:
            sync._deferred, sync._defers = set(), True
        return self

    def begin_last_pass(self, finished: Iterable[nn.Module], unfinished: nn.Module) -> None:
        """Lets the reductions overlap with the stage's last backward pass, which is `unfinished`'s.

        A first reduction does not. It waits for the other members to connect, and meanwhile the
        earlier stages would wait for this one.
        """
        syncs = [sync for sync in self._syncs if sync._has_reduced]
        ids = _parameter_ids(finished) - _parameter_ids([unfinished]) if syncs else set()
        for sync in syncs:
            sync._defers = False
            for index in sorted(sync._deferred or ()):
                if id(sync._sources[index].parameter) in ids:
                    sync._on_finished(index)

    def __exit__(self, raised: object, *_: object) -> None:
        pending = [(sync, index) for sync in self._syncs for index in sorted(sync._deferred or ())]
        for sync in self._syncs:
            sync._deferred = None
        for sync, index in pending if raised is None else ():
            sync.ready(index)


def _before_adding(source: weakref.ref[_HookedGradient], _: Tensor) -> None:
    """Saves a copy of a reduced gradient. It changes nothing: `autograd.grad` calls it too."""
    if gradient := source():
        is_reduced = gradient.is_as_reduced()
        gradient.earlier = gradient.parameter.grad.detach().clone() if is_reduced else None


# Python's collector cannot see through torch's hooks, so a strong reference would leak the module.
def _on_gradient(
    reference: weakref.ref[AttachedSync],
    source: weakref.ref[_HookedGradient],
    index: int,
    _: Tensor,
) -> None:
    sync, gradient = reference(), source()
    if sync is None or gradient is None:
        raise RuntimeError(
            "the result of sync_gradients was dropped; keep it and call its finish() after every "
            "backward pass, or close() it to detach it from the module"
        )
    if sync._first_forward:
        sync._first_forward.stop()
    earlier, gradient.earlier = gradient.earlier, None
    if earlier is not None and id(gradient.parameter) not in sync._unreduced.labels:
        sync._divide_reduced(gradient, earlier)
    if sync in attached:
        sync._unreduced.labels[id(gradient.parameter)] = repr(gradient.name)
    sync._on_finished(index)
    gradient.backward_pass = torch_private.backward_pass_id()


def _hook(sync: AttachedSync, source: _HookedGradient, index: int) -> list[RemovableHandle]:
    """Registers a parameter's hooks. A frozen parameter gets them too, as it may be unfrozen."""
    parameter = source.parameter
    if parameter.is_inference() or not (parameter.is_floating_point() or parameter.is_complex()):
        return []
    requires_grad, parameter.requires_grad = parameter.requires_grad, True
    on_gradient = partial(_on_gradient, weakref.ref(sync), weakref.ref(source), index)
    hooks = [
        parameter.register_hook(_unshared),
        parameter.register_post_accumulate_grad_hook(on_gradient),
    ]
    if sync._peers and sync._factor != 1:
        hooks.append(parameter.register_hook(partial(_before_adding, weakref.ref(source))))
    parameter.requires_grad = requires_grad
    return hooks


def sync_gradients(
    module: nn.Module,
    group: Group,
    context: ParallelContext | None = None,
    *,
    op: Any = None,
    loss_repeats: int = 1,
) -> GradientSync:
    """Reduce the module's gradients as backward finishes them. Call `finish()` after each backward.

    Indices are positions in `module.parameters()`. `close()` detaches it.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, not {type(module).__name__}")
    sources: list[Any] = [_HookedGradient(*named) for named in module.named_parameters()]
    sync = AttachedSync(sources, group, context, op=op, loss_repeats=loss_repeats)
    filled = (source.parameter.device for source in sources if source.parameter.numel())
    sync._module, sync._device = module, next(filled, torch.device("cpu"))
    sync._listed = {id(source.parameter) for source in sources}
    sync._sources, sync._unreduced = sources, Unreduced()
    context = auto_parallel_context() if context is None else context
    if context.parameter_broadcast or not context.is_set("parameter_broadcast"):
        sync._broadcast_buffers(with_non_persistent=context.parameter_broadcast)
        sync._first_forward = FirstForward(module, sync._checksum) if sync._peers else None
    if sync._peers:
        attached.add(sync)
    _open[id(sync)] = sync
    sync._hooks = [hook for index, each in enumerate(sources) for hook in _hook(sync, each, index)]
    return sync
