"""`ShardedOptimizer`: a `torch.optim.Optimizer` whose state is sharded over a group's members."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer

from orthostrat import Group, ParallelContext, ShardedParameters, auto_parallel_context
from orthostrat._interop import torch_private
from orthostrat._interop.gradients import TorchGradient
from orthostrat._interop.parameters import listed
from orthostrat._interop.torch_memory import memory_order
from orthostrat.torch._optimizer import norms
from orthostrat.torch._optimizer.elementwise import refuse_by_experiment, refuse_by_name
from orthostrat.torch._optimizer.grad_scaler import ScaledStep, find_scaled_step
from orthostrat.torch._optimizer.gradient_snapshot import GradientSnapshot
from orthostrat.torch._optimizer.shards import Piece, Shard
from orthostrat.torch._optimizer.state_entries import StateEntries
from orthostrat.torch._optimizer.step_checks import StepChecks

open_optimizers: weakref.WeakSet[ShardedOptimizer] = weakref.WeakSet()


class _Gradient(TorchGradient):
    """The optimizer decides which parameters a shard holds, whatever `requires_grad` becomes."""

    def __init__(self, parameter: Tensor, is_trained: bool) -> None:
        super().__init__(parameter)
        self.is_trained = is_trained

    def is_frozen(self) -> bool:
        return not self.is_trained


def _options(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def _identities(groups: list[dict[str, Any]]) -> list[list[int]]:
    return [list(map(id, group["params"])) for group in groups]


def _rekeyed(state: Mapping[Any, Any], keys: Mapping[Any, Any]) -> dict[Any, Any]:
    """Translates the keys of an optimizer's state. Entries under a string key are kept as is."""
    named = {key: value for key, value in state.items() if isinstance(key, str)}
    return named | {keys[key]: value for key, value in state.items() if key in keys}


def _is_trained(parameter: Tensor) -> bool:
    return parameter.requires_grad or parameter.grad is not None


# After an overflow step() must still run, because the other members have to hear of it.
@torch_private.steps_after_overflow
class ShardedOptimizer(Optimizer):
    """Runs `optimizer_class` on this rank's shard of the parameters, as ZeRO's first stage does.

    `step()` reduces the gradients, updates the shard and gathers the parameters. The parameters'
    `.grad` stay this rank's own, so clip with `clip_grad_norm_` of this class, or pass the
    optimizer to `orthostrat.torch.clip_grad_norm_`.
    """

    # Tells the step guard that this optimizer may step on unreduced gradients.
    _reduces_gradients = True

    def __init__(
        self,
        params: Iterable[Any],
        optimizer_class: Callable[..., Optimizer],
        group: Group,
        context: ParallelContext | None = None,
        *,
        op: Any = None,
        **defaults: Any,
    ) -> None:
        if isinstance(optimizer_class, Optimizer) or not callable(optimizer_class):
            raise TypeError(
                "optimizer_class must be a class such as torch.optim.AdamW, not an instance of "
                f"{type(optimizer_class).__name__}"
            )
        refuse_by_name(optimizer_class)
        self._class, self._given_defaults = optimizer_class, defaults
        self._group, self._op = group, op
        context = auto_parallel_context() if context is None else context
        self._context = copy.copy(context)
        self._shards: list[Shard] = []
        self._checks = StepChecks()
        self._entries: StateEntries | None = None
        self._inner: Optimizer | None = None
        self._reduced: GradientSnapshot | None = None
        """A snapshot of the gradients that clipping has reduced, until a step uses them."""
        super().__init__(listed(params, "params"), {})
        for each in self.param_groups:
            self._require_elementwise(each)
        self._add_shard(self._all_parameters())
        self._sync_inner()

    def _all_parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def _pieces(self) -> Iterator[Piece]:
        return (piece for shard in self._shards for piece in shard.pieces)

    def _piece_of(self) -> dict[Tensor, Piece]:
        """This rank's piece, which may be empty, of each parameter that the members update."""
        pieces = {key: each for shard in self._shards for key, each in shard.piece_of.items()}
        return {each: pieces[each] for each in self._all_parameters() if each in pieces}

    def _require_elementwise(self, group: dict[str, Any]) -> None:
        if group["params"]:
            refuse_by_experiment(
                self._class, self._given_defaults, _options(group), group["params"][0]
            )

    def _add_shard(
        self, parameters: list[Any], is_trained: Callable[[Tensor], bool] = _is_trained
    ) -> None:
        """Shards the trained parameters. Frozen ones only receive the first member's weights."""
        if parameters:
            grads: list[Any] = [_Gradient(each, is_trained(each)) for each in parameters]
            sharded = ShardedParameters(parameters, grads, self._group, self._context, op=self._op)
            trained = [each.parameter for each in grads if each.is_trained]
            self._shards.append(Shard(sharded, parameters, trained))
            open_optimizers.add(self)

    def _shard_unfrozen(self) -> None:
        held = {parameter for shard in self._shards for parameter in shard.trained}
        self._add_shard([p for p in self._all_parameters() if p not in held and _is_trained(p)])

    def _reconcile_entries(self) -> None:
        if self._entries:
            self._entries.reconcile(self)

    def _sync_inner(self) -> Optimizer:
        """Copies our groups and state to the inner optimizer, with pieces for parameters."""
        masters = {piece.parameter: piece.master for piece in self._pieces()}
        groups = [
            _options(group) | {"params": [masters[p] for p in group["params"] if p in masters]}
            for group in self.param_groups
        ]
        known = self._inner.param_groups if self._inner else []
        if self._inner is None or _identities(groups) != _identities(known):
            # Some optimizers make their state, and all fill in their defaults, when they are made.
            fresh = self._class(groups, **self._given_defaults)
            for parameter, master in masters.items():
                if master in fresh.state and parameter not in self.state:
                    self.state[parameter] = fresh.state[master]
            if self._inner is None:
                self._inner, self.defaults = fresh, dict(fresh.defaults)
            self._inner.param_groups = fresh.param_groups
            self._take_options()
        else:
            for inner, group in zip(known, groups, strict=True):
                inner.update(_options(group))
        self._inner.state.clear()
        self._inner.state.update(_rekeyed(self.state, masters))
        return self._inner

    def _take_options(self) -> None:
        assert self._inner is not None
        for group, inner in zip(self.param_groups, self._inner.param_groups, strict=True):
            group.update(_options(inner))

    def _take_state(self, inner: Optimizer) -> None:
        self._take_options()
        owners = {piece.master: piece.parameter for piece in self._pieces()}
        self.state.update(_rekeyed(inner.state, owners))
        self._reconcile_entries()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Every member calls it at the same point. The new parameters get a shard of their own."""
        if isinstance(param_group, dict) and not isinstance(param_group.get("params"), Tensor):
            param_group["params"] = listed(param_group["params"], "a group's params")
        super().add_param_group(param_group)
        if self._inner is None:
            return
        try:
            self._require_elementwise(param_group)
            self._add_shard(param_group["params"])
        except BaseException:
            self.param_groups.pop()
            raise
        self._sync_inner()

    def _channel(self) -> Group:
        return self._shards[0].sharded._channel

    def _reduce(self) -> bool:
        """Reduces the gradients into the shards. Returns False if clipping has already done so."""
        if self._reduced and self._reduced.is_unchanged_on_all_members(
            self._all_parameters(), self._channel()
        ):
            return False
        self._shard_unfrozen()
        for shard in self._shards:
            if self._entries and shard.has_masters:  # A load may have filled the masters.
                shard.sharded._prefer_weights()
            shard.sharded._reduce_now()
            unused = set(shard.sharded.unused)
            for piece in shard.pieces:
                piece.master.grad = None if piece.position in unused else piece.gradient
        return True

    @torch.no_grad()
    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """Clip the reduced gradients that the next `step()` uses, and return their 2-norm.

        Every member calls it. With a GradScaler, call `unscale_` first, as in one process.
        """
        self._reduce()
        if not self._shards:
            return torch.zeros(())
        listed_here, first = set(self._all_parameters()), self._shards[0].gradients
        squares = []
        for shard in self._shards:
            own = (piece.gradient for piece in shard.pieces if piece.parameter in listed_here)
            squares.append(norms.sum_squares(own, shard.gradients.device))
            shard.sharded.shard_group.all_reduce(squares[-1])
        norm = torch.stack([each.to(first.device) for each in squares]).sum().sqrt()
        # Clip this rank's own gradients too, in case they have to be reduced again.
        unreduced = [each.grad for each in self._all_parameters() if each.grad is not None]
        norms.clip([*unreduced, *(shard.gradients for shard in self._shards)], max_norm, norm)
        self._keep_reduced()
        return norm.to(torch.promote_types(first.dtype, torch.float32))

    def _keep_reduced(self) -> None:
        """Lets the next step use the shards' gradients, unless the parameters' own change."""
        if self._shards:
            device = self._shards[0].gradients.device
            self._reduced = GradientSnapshot(self._all_parameters(), device)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Reduce the gradients, update this rank's shard and gather. Every member calls it."""
        scaled = find_scaled_step(self, self._group)
        try:
            with torch.enable_grad():
                loss = None if closure is None else closure()
            self._step(scaled)
        except BaseException:
            if scaled:
                scaled.abandon()
            raise
        return loss

    def _step(self, scaled: ScaledStep | None) -> None:
        with torch.no_grad():
            is_fresh = self._reduce()
            self._reduced = None
            trained = [parameter for shard in self._shards for parameter in shard.trained]
            if self._shards:
                self._checks.before(self, trained, self._shards[0].sharded, self._group)
            gradients = [shard.gradients for shard in self._shards]
            if scaled and gradients and scaled.unscale(gradients, self._channel()):
                return
        self._reconcile_entries()
        inner = self._sync_inner()
        inner.step()
        self._take_state(inner)
        for shard in self._shards:
            if is_fresh:
                shard.sharded._gather_update()
            else:
                shard.sharded.gather()  # The program has run since, and may have changed weights.
        self._checks.after(self, trained)
        if self._entries:
            self._entries.require_whole(self)

    def entries(self, parameters: Mapping[str, Any]) -> dict[str, Any]:
        """The state as entries for `save_sharded` and `load_sharded`, under any layout.

        `parameters` is the model's dict of entries, and the names are "NAME.optimizer.KEY". The
        entries can be loaded before the first step, and stay valid from step to step.
        """
        self._shard_unfrozen()
        self._sync_inner()
        integrated = self._context.optimizer_weight_shard_integrated_save
        self._entries = self._entries or StateEntries(self._class, self._given_defaults, integrated)
        return self._entries.make(self, parameters, self._piece_of())

    def _owner(self) -> dict[str, int]:
        group = self._group
        shards = self._shards[0].sharded.shard_group.nranks if self._shards else 1
        rank = group.ranks[group.rank]
        return {"rank": rank, "position": group.rank, "members": group.nranks, "shards": shards}

    def _numbers(self) -> dict[Tensor, int]:
        """The parameters' keys in a state dict."""
        return {parameter: number for number, parameter in enumerate(self._all_parameters())}

    def _shapes_and_orders(self) -> list[list[int]]:
        """Each parameter's shape, and then the order in which a shard counts its dimensions."""
        return [[*p.shape, -1, *memory_order(p)] for p in self._all_parameters()]

    def _partition(self) -> list[list[int]]:
        """Which parameters each shard holds."""
        numbers = self._numbers()
        if any(p not in numbers for shard in self._shards for p in shard.trained):
            raise ValueError("a shard holds a parameter that was taken out of param_groups")
        return [[numbers[p] for p in each.trained] for each in self._shards if each.trained]

    def state_dict(self) -> dict[str, Any]:
        """This rank's shard of the state, with the float32 masters of 16-bit weights."""
        self._reconcile_entries()
        partition, numbers = self._partition(), self._numbers()
        masters = {
            numbers[piece.parameter]: piece.master.detach()
            for piece in self._pieces()
            if piece.master.dtype != piece.parameter.dtype
        }
        shard = {"place": self._owner(), "partition": partition, "forms": self._shapes_and_orders()}
        return super().state_dict() | {"shard": shard | {"masters": masters}}

    def _check_saved(self, state_dict: Mapping[str, Any]) -> None:
        if "shard" not in state_dict:
            raise ValueError("this is not the state_dict() of a ShardedOptimizer")
        shard = state_dict["shard"]
        if shard["place"] != self._owner():
            text = "rank {rank} (member {position} of {members}, with {shards} shards)"
            raise ValueError(
                f"this state is the shard of {text.format(**shard['place'])}, but it is being "
                f"loaded on {text.format(**self._owner())}; each rank saves and loads its own"
            )
        if shard["forms"] != self._shapes_and_orders():
            raise ValueError(
                "this state is of parameters of another number, order, shape or memory layout"
            )

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load what `state_dict()` gave on this rank. Load the model's weights before or after."""
        self._check_saved(state_dict)
        shard, parameters = state_dict["shard"], self._all_parameters()
        # The base class would round the state to the type of the model's weights.
        super().load_state_dict(state_dict | {"state": {}})
        if shard["partition"] != self._partition():
            self.close()
            self._shards, self._entries = [], None
            for held in shard["partition"]:
                self._add_shard([parameters[number] for number in held], lambda _: True)
        inner = self._sync_inner()
        numbers = self._numbers()
        owners = {piece.master: numbers[piece.parameter] for piece in self._pieces()}
        order = [owners[master] for group in inner.param_groups for master in group["params"]]
        state = _rekeyed(state_dict["state"], {outer: own for own, outer in enumerate(order)})
        inner.load_state_dict(inner.state_dict() | {"state": state})
        self._take_state(inner)
        masters = {parameters[number]: master for number, master in shard["masters"].items()}
        for piece in self._pieces():
            if piece.parameter in masters:
                piece.master.detach().copy_(masters[piece.parameter])
        for each in self._shards:
            each.sharded._prefer_weights()
        self._reduced = None

    def close(self) -> None:
        """Free the channels and buffers. Members call it at the same point."""
        open_optimizers.discard(self)
        for shard in self._shards:
            shard.sharded.close()

    def __getstate__(self) -> NoReturn:
        raise TypeError("a ShardedOptimizer cannot be copied or pickled; save its state_dict()")
