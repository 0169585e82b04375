"""Refuses a torch optimizer's step on gradients that a GradientSync has yet to reduce."""

import sys
import weakref
from collections.abc import Iterable
from functools import cache
from typing import Any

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


_guards: weakref.WeakSet[Unreduced] = weakref.WeakSet()


def _refuse(optimizer: Any, labels: dict[int, str]) -> None:
    for parameter in (each for group in optimizer.param_groups for each in group["params"]):
        if id(parameter) in labels and parameter.grad is not None and parameter.grad.any():
            raise RuntimeError(
                f"step: the gradient of {labels[id(parameter)]} has not been reduced, so the "
                "members' weights would differ. Step only after a finish() that returns True; "
                f"finish(force=True) ends an accumulation early. {OTHER_MODULE}"
            )


def _before_step(optimizer: Any, *_: object) -> None:
    if sys.modules["torch"].compiler.is_compiling() or hasattr(optimizer, "_reduces_gradients"):
        return
    for guard in _guards:
        if guard.labels:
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
