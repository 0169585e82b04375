"""The checks that a ShardedOptimizer makes before each step."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from orthostrat import Group, ShardedParameters
from orthostrat._interop import torch_private
from orthostrat.torch._devices import has_fast_cpu_backend, is_capturing
from orthostrat.torch._gradient_sync import attached
from orthostrat.torch._weight_checks import refuse_difference, require_equal

Options = dict[tuple[int, str], Any]

_STORE_INTERVAL = 128

_replaced = torch_private.weak_identity_dict()
"""The parameters that a module has replaced with others."""


def _on_registration(module: nn.Module, name: str, parameter: Tensor | None) -> None:
    parameters = torch_private.own_parameters(module)
    if name in parameters and (old := parameters[name]) is not None:
        _replaced[old] = True
    if parameter is not None and parameter in _replaced:
        del _replaced[parameter]


@cache
def _watch_modules() -> None:
    nn.modules.module.register_module_parameter_registration_hook(_on_registration)


def _numbers(value: Any) -> Any:
    """The value as numbers, or None if it is not a number or a one-element CPU tensor."""
    if isinstance(value, Tensor):
        return value.item() if value.is_cpu and value.numel() == 1 else None
    if isinstance(value, tuple | list):
        return tuple(map(_numbers, value))
    return float(value) if isinstance(value, int | float) else None


def _are_close(first: Any, second: Any) -> bool:
    """Compares with a tolerance, because hosts may round a schedule's cosine differently."""
    if isinstance(first, tuple) and isinstance(second, tuple):
        return all(map(_are_close, first, second))
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second) or (math.isnan(first) and math.isnan(second))
    return True


def _options(optimizer: Optimizer) -> Options:
    return {
        (number, key): _numbers(group.get(key))
        for number, group in enumerate(optimizer.param_groups)
        for key in optimizer.defaults
    }


def _versions(parameters: Iterable[Tensor]) -> list[int]:
    return [0 if each.is_inference() else torch_private.write_count(each) for each in parameters]


def _refuse_replaced(trained: Sequence[Tensor]) -> None:
    if trained and all(each.grad is None and each in _replaced for each in trained):
        raise RuntimeError(
            "step: the model's parameters were replaced, as by load_state_dict(assign=True), so "
            "this optimizer does not train it; load without assign, or before making the optimizer"
        )


def _refuse_second_sum(trained: Sequence[Tensor], group: Group) -> None:
    for sync in attached:
        is_same_group = sync._peers and set(sync._peers.ranks) == set(group.ranks)
        if is_same_group and not sync._listed.isdisjoint(map(id, trained)):
            raise RuntimeError(
                "step: sync_gradients reduces these gradients over the same ranks, so they would "
                "be summed again. ShardedOptimizer takes its place; remove it, or close() it"
            )


class StepChecks:
    """Members compare two checksums on the CPU in each step, and the details if those differ."""

    def __init__(self) -> None:
        _watch_modules()
        self._steps = 0
        self._versions: list[int] = []
        self._options: Options = {}
        self._counters: set[tuple[int, str]] = set()
        """The options that the inner optimizer writes. They may depend on the shard."""

    def before(
        self, optimizer: Optimizer, trained: list[Tensor], sharded: ShardedParameters, given: Group
    ) -> None:
        _refuse_replaced(trained)
        group = sharded._peers
        if group and sharded._factor > 1:
            _refuse_second_sum(trained, group)
        # A group from nccl.join would send the objects through the device, and wait for it.
        if group is None or group is given:
            return
        self._options = _options(optimizer)
        self._steps += 1
        # An exchange through a store can take longer than a step on GPUs.
        if self._steps > 2 and self._steps % _STORE_INTERVAL and not has_fast_cpu_backend(group):
            return
        options = {key: each for key, each in self._options.items() if key not in self._counters}
        written = [a != b for a, b in zip(_versions(trained), self._versions, strict=False)]
        own = zlib.crc32(repr(options).encode()), zlib.crc32(bytes(written))
        all_options, all_written = zip(*group.all_gather_object(own), strict=True)
        if len(set(all_options)) > 1:
            self._compare_options(group.all_gather_object(options), group)
        if len(set(all_written)) > 1 and not is_capturing(each.device for each in trained):
            weights = {f"trained parameter {i}": each for i, each in enumerate(trained)}
            require_equal(weights, sharded._checksum, group, "step")

    @staticmethod
    def _compare_options(everyone: list[Options], group: Group) -> None:
        for (number, key), first in everyone[0].items():
            values = [each.get((number, key)) for each in everyone]
            values = [first if _are_close(first, each) else each for each in values]
            if others := [each for each in values if each is not first]:
                refuse_difference(
                    group,
                    values,
                    f"step: {key} of parameter group {number} is {first} and {others[0]} on "
                    "{ranks}, which update parts of one model. Set it alike on every member, and "
                    "give a scheduler such as ReduceLROnPlateau a loss that is reduced over them",
                )

    def after(self, optimizer: Optimizer, trained: list[Tensor]) -> None:
        self._versions, now = _versions(trained), _options(optimizer)
        self._counters.update(key for key, each in self._options.items() if now.get(key) != each)
