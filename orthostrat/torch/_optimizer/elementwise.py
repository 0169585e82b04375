"""Refuses to shard a torch optimizer that does not update each element independently."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

_ELEMENTWISE = frozenset(
    getattr(torch.optim, name)
    for name in "ASGD Adadelta Adagrad Adam AdamW Adamax NAdam RAdam RMSprop Rprop SGD".split()  # noqa: SIM905
)
_NEEDS = {
    "adafactor": "factors its state by the rows and columns of whole tensors",
    "muon": "orthogonalises whole matrices",
    "lbfgs": "searches along the gradient of the whole model",
    "sparseadam": "needs whole sparse gradients",
}
_SHAPE, _CUT, _STEPS = (6, 8), 19, 3


def _refuse(name: str, reason: str) -> ValueError:
    return ValueError(
        f"{name} cannot be sharded, as it {reason}; a rank holds only flat pieces of the "
        "parameters. Use it with sync_gradients instead"
    )


def name_of(optimizer_class: Callable[..., Optimizer]) -> str:
    called = getattr(optimizer_class, "func", optimizer_class)
    return str(getattr(called, "__name__", called))


def refuse_by_name(optimizer_class: Callable[..., Optimizer]) -> None:
    called = getattr(optimizer_class, "func", optimizer_class)
    for base in getattr(called, "__mro__", [called]):
        for word, reason in _NEEDS.items():
            if word in name_of(base).lower():
                raise _refuse(name_of(called), reason)


def _updates(make: Callable[[list[Tensor]], Optimizer], like: Tensor, is_cut: bool) -> Tensor:
    """The change that a few steps make to a small matrix, whole or cut into two pieces.

    The gradients of the two pieces differ greatly in magnitude.
    """
    generator = torch.Generator().manual_seed(0)
    numbers = torch.randn(1 + _STEPS, _SHAPE[0] * _SHAPE[1], generator=generator, device="cpu")
    numbers[1:, :_CUT] *= 30
    start, *gradients = numbers.to(like.device, torch.float32)

    def pieces(flat: Tensor) -> list[Tensor]:
        return (
            [each.clone() for each in flat.tensor_split([_CUT])]
            if is_cut
            else [flat.view(_SHAPE).clone()]
        )

    weights = pieces(start)
    optimizer = make(weights)
    for gradient in gradients:
        for weight, piece in zip(weights, pieces(gradient), strict=True):
            weight.grad = piece
        optimizer.step()
    return torch.cat([weight.flatten() for weight in weights]).sub(start)


def refuse_by_experiment(
    optimizer_class: Callable[..., Optimizer],
    defaults: dict[str, Any],
    options: dict[str, Any],
    like: Tensor,
) -> None:
    """Tries an unknown optimizer, with one group's options, on a whole matrix and on its pieces."""
    if getattr(optimizer_class, "func", optimizer_class) in _ELEMENTWISE:
        return

    def make(weights: list[Tensor]) -> Optimizer:
        optimizer = optimizer_class([options | {"params": weights}], **defaults)
        for group in optimizer.param_groups:
            # A schedule may begin at 0, and a tiny step would be lost in rounding.
            if isinstance(group.get("lr"), int | float):
                group["lr"] = max(group["lr"], 0.01)
        return optimizer

    def agree(first: Tensor, second: Tensor) -> bool:
        return not (first - second).abs().max() > 1e-3 * first.abs().max() + 1e-6

    name = name_of(optimizer_class)
    with torch.random.fork_rng([like.device] if like.is_cuda else []), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            whole, again = (_updates(make, like, is_cut=False) for _ in range(2))
        except Exception:
            return  # It needs more than this experiment offers, which says nothing about shards.
        try:
            cut = _updates(make, like, is_cut=True)
        except Exception as error:
            raise _refuse(name, f"fails on a piece of a matrix ({error})") from error
    # An optimizer that adds noise differs between two runs, so it cannot be judged.
    if agree(whole, again) and not agree(whole, cut):
        raise _refuse(name, "updates a piece of a matrix otherwise than it does the whole")
