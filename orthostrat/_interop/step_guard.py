"""Refuses the steps of torch optimizers that would let the ranks diverge in silence."""

import sys
import weakref
from collections.abc import Iterable
from functools import cache
from typing import Any

from orthostrat._interop import torch_private
from orthostrat._interop.gradients import Source, TorchGradient

OTHER_MODULE = (
    "Keep a pass that trains another module, such as a GAN's generator, away from this one with "
    "backward(inputs=list(other.parameters()))"
)


class Unreduced:
    """While it lives, steps on the parameters in `labels` are refused. The keys are their ids."""

    def __init__(self) -> None:
        self.labels: dict[int, str] = {}
        _watch_optimizers()
        _guards.add(self)


class Stage:
    """While it lives, a GradScaler that sees only this rank may not step these modules."""

    def __init__(self, modules: Iterable[Any]) -> None:
        self.modules = list(modules)
        _watch_optimizers()
        _stages.add(self)


_guards: weakref.WeakSet[Unreduced] = weakref.WeakSet()
_stages: weakref.WeakSet[Stage] = weakref.WeakSet()


def _refuse(optimizer: Any, labels: dict[int, str]) -> None:
    for parameter in (each for group in optimizer.param_groups for each in group["params"]):
        if id(parameter) in labels and parameter.grad is not None and parameter.grad.any():
            raise RuntimeError(
                f"step: the gradient of {labels[id(parameter)]} has not been reduced, so the "
                "members' weights would differ. Step only after a finish() that returns True; "
                f"finish(force=True) ends an accumulation early. {OTHER_MODULE}"
            )


def _refuse_local_scaler(optimizer: Any) -> None:
    call = torch_private.find_scaler_step()
    if not (call and call[0].is_enabled()):
        return
    # The subclasses that share overflows between ranks, FSDP's and Megatron's, replace `update`.
    if type(call[0]).update is not sys.modules["torch"].amp.GradScaler.update:
        return
    staged = {id(p) for stage in _stages for each in stage.modules for p in each.parameters()}
    if any(id(each) in staged for group in optimizer.param_groups for each in group["params"]):
        raise RuntimeError(
            "step: a GradScaler sees only its own stage's overflows, so the stages of a Pipeline "
            "would unscale by different factors. Train in bfloat16, or use "
            "torch.distributed.fsdp.sharded_grad_scaler.ShardedGradScaler"
        )


def _before_step(optimizer: Any, *_: object) -> None:
    if sys.modules["torch"].compiler.is_compiling():
        return
    if _stages:
        _refuse_local_scaler(optimizer)
    for guard in _guards:
        if guard.labels and not hasattr(optimizer, "_reduces_gradients"):
            _refuse(optimizer, guard.labels)


@cache
def _watch_optimizers() -> None:
    sys.modules["torch.optim.optimizer"].register_optimizer_step_pre_hook(_before_step)


def accumulating(sources: Iterable[Source]) -> Unreduced | None:
    """The guard that a GradientSync holds while it accumulates gradients over several passes."""
    labels = {
        id(each.parameter): repr(each.name) if each.name else f"grads[{index}]"
        for index, each in enumerate(sources)
        if isinstance(each, TorchGradient) and each.is_trained
    }
    if not labels:
        return None
    guard = Unreduced()
    guard.labels = labels
    return guard
