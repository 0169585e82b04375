"""ShardedOptimizer trains as its optimizer does in one process."""

import copy
import functools
import io

import pytest
from support.torch_jobs import assert_equal, on_devices, torch
from support.torch_models import device_fixture  # noqa: F401

import orthostrat
from orthostrat import ParallelContext
from orthostrat.torch import ShardedOptimizer

nn, optim = torch.nn, torch.optim


class Model(nn.Module):
    """With a tied weight, a layer that is used now and then, and one that never is."""

    def __init__(self, seed=0, dtype=torch.float64):
        super().__init__()
        torch.manual_seed(seed)
        self.conv, self.norm = nn.Conv2d(2, 5, 2), nn.LayerNorm(5)
        self.first, self.rare, self.never, self.tied = (nn.Linear(5, 5) for _ in range(4))
        self.tied.weight = self.first.weight
        self.to(dtype, memory_format=torch.channels_last)

    def loss(self, rank, step):
        torch.manual_seed(100 + 10 * step + rank)
        y = self.conv(torch.randn(3, 2, 2, 2).to(self.conv.weight.dtype)).flatten(1)
        y = self.norm(self.first(y)).tanh()
        return (self.tied(self.rare(y) if rank == step % 4 else y) - 1).square().mean()

    def groups(self):
        return [
            {"params": [p for p in self.parameters() if p.ndim > 1]},
            {"params": [p for p in self.parameters() if p.ndim == 1], "weight_decay": 0},
        ]


class Run:
    """A model and its optimizer, sharded or in one process that sees every rank's batch."""

    def __init__(self, is_sharded, kind, params=Model.groups, dtype=torch.float64, **options):
        world = orthostrat.get_group()
        context = ParallelContext(gradients_mean=True, **options.pop("settings", {}))
        self.ranks = [world.rank] if is_sharded else world.ranks
        self.model = Model(world.rank if is_sharded else 0, dtype)
        params = params(self.model)
        if is_sharded:
            self.optimizer = ShardedOptimizer(params, kind, world, context, **options)
            self.clip = self.optimizer.clip_grad_norm_
        else:
            self.optimizer = kind(params, **options)
            self.clip = lambda most: nn.utils.clip_grad_norm_(self.model.parameters(), most)

    def backward(self, step, scale=lambda loss, rank: loss):
        for rank in self.ranks:
            scale(self.model.loss(rank, step) / len(self.ranks), rank).backward()

    def train(self, steps):
        for step in steps:
            self.optimizer.zero_grad()
            self.backward(step)
            self.optimizer.step()


def assert_as_in_one_process(program, *arguments, **options):
    sharded, alone = (Run(is_sharded, *arguments, **options) for is_sharded in (True, False))
    torch.testing.assert_close(program(sharded), program(alone), equal_nan=True)
    torch.testing.assert_close(sharded.model.state_dict(), alone.model.state_dict())
    assert not torch.equal(sharded.model.first.bias.double(), Model().first.bias)
    sharded.optimizer.close()
    return sharded


@on_devices(3)
def test_groups_schedulers_closures_accumulation_and_clipping(device):
    def program(run):
        optimizer, norms = run.optimizer, []
        scheduler = optim.lr_scheduler.OneCycleLR(
            optimizer, 0.05, total_steps=8, cycle_momentum=cycles
        )
        for step in range(7):
            optimizer.zero_grad(set_to_none=step != 5)
            run.backward(step)
            if step % 2:
                norms.append(run.clip(0.3))
            if step == 3:
                run.model.zero_grad()  # A batch that is given up after clipping.
            if step in (2, 3, 5):
                assert optimizer.step(lambda step=step: run.backward(step + 1) or "loss") == "loss"
            else:
                optimizer.step()
            scheduler.step()
        return norms

    cycles = True
    run = assert_as_in_one_process(program, optim.AdamW, weight_decay=0.5)
    assert_equal(run.model.never.weight, Model().never.weight)
    held = sum(state["exp_avg"].numel() for state in run.optimizer.state.values())
    used = sum(p.numel() for name, p in run.model.named_parameters() if "never" not in name)
    assert sum(orthostrat.get_group().all_gather_object(held)) == used
    assert held < used / 2

    assert_as_in_one_process(program, optim.SGD, momentum=0.9, nesterov=True, foreach=True)
    unsharded = {"enable_parallel_optimizer": False, "grad_accumulation_step": 2}
    assert_as_in_one_process(program, optim.Adam, fused=True, settings=unsharded)
    cycles = False
    for kind in (optim.Adagrad, optim.RMSprop, optim.NAdam, Signs, functools.partial(Signs)):
        assert_as_in_one_process(program, kind)


@on_devices(2)
def test_what_is_done_to_the_gradients_after_clipping_counts(device):
    def program(run):
        model, optimizer = run.model, run.optimizer
        for step, change in enumerate(
            [
                lambda gradient: gradient.data.mul_(0.5),
                lambda gradient: gradient.neg_(),
                lambda gradient: gradient.data[0].zero_(),
            ]
        ):
            for parameter in (model.norm.bias, model.rare.bias):  # Only one member uses `rare`.
                optimizer.zero_grad()
                run.backward(step % 2)
                run.clip(0.3)
                if parameter.grad is not None:
                    change(parameter.grad)
                optimizer.step()

    assert_as_in_one_process(program, optim.SGD, lr=0.1)

    # Gradients that stay as they are travel once.
    run = Run(True, optim.SGD, lr=0.1)
    run.backward(0)
    run.clip(0.3)
    assert not run.optimizer._reduce()


class Signs(optim.Optimizer):
    """An unknown optimizer that treats all elements alike, and counts its own steps."""

    def __init__(self, params, lr=0.01):
        super().__init__(params, {"lr": lr})

    def direction(self, parameter):
        return parameter.grad.tanh()

    @torch.no_grad()
    def step(self, closure=None):
        loss = closure and torch.enable_grad()(closure)()
        self.state["steps"] = steps = self.state.get("steps", 0) + 1
        for group in self.param_groups:
            for parameter in (p for p in group["params"] if p.grad is not None):
                parameter -= group["lr"] / steps * self.direction(parameter)
        return loss


def saved(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@on_devices(2)
def test_loading_unfreezing_adding_groups_and_resuming(device):
    def early(model):
        model.first.requires_grad_(False)
        return [p for name, p in model.named_parameters() if "rare" not in name]

    def grow(run):
        run.optimizer.add_param_group({"params": run.model.rare.parameters(), "lr": 0.03})
        run.model.first.requires_grad_()

    def program(run):
        run.model.load_state_dict(Model(7).state_dict())
        run.train(range(2))
        run.model.conv.load_state_dict(Model(8).conv.state_dict())
        run.model.rare.zero_grad()
        grow(run)
        run.train(range(2, 5))
        run.checkpoint = saved([run.model.state_dict(), run.optimizer.state_dict()])
        run.train(range(5, 8))

    # In torch 2.7, Adagrad itself fails on a group that was added.
    for kind in (optim.AdamW, Signs, *[optim.Adagrad] * (torch.__version__ >= "2.13")):
        run = assert_as_in_one_process(program, kind, early, lr=0.02)
        resumed = Run(True, kind, early, lr=1)
        grow(resumed)
        resumed.optimizer.load_state_dict(run.checkpoint[1])
        resumed.model.load_state_dict(run.checkpoint[0])
        resumed.train(range(5, 8))
        assert_equal(resumed.model.state_dict(), run.model.state_dict())

    world, state = orthostrat.get_group(), run.checkpoint[1]
    with pytest.raises(
        ValueError, match=f"is the shard of rank {1 - world.rank} .* loaded on rank"
    ):
        resumed.optimizer.load_state_dict(world.all_gather_object(state)[1 - world.rank])
    alone = orthostrat.new_group([world.rank])
    with pytest.raises(ValueError, match=r"of 2, with 2 shards.*of 1, with 1 shards"):
        ShardedOptimizer(Model().groups(), Signs, alone, op="sum").load_state_dict(state)
    with pytest.raises(ValueError, match="another number, order, shape"):
        Run(True, Signs).optimizer.load_state_dict(state)
    state = Run(True, Signs).optimizer.state_dict()
    contiguous = Model().to(memory_format=torch.contiguous_format)
    with pytest.raises(ValueError, match="memory layout"):
        ShardedOptimizer(contiguous.groups(), Signs, world, op="sum").load_state_dict(state)
    with pytest.raises(ValueError, match="not the state_dict"):
        resumed.optimizer.load_state_dict(Run(False, Signs).optimizer.state_dict())
    with pytest.raises(TypeError, match="save its state_dict"):
        copy.deepcopy(resumed.optimizer)


@on_devices(2)
def test_16_bit_weights_have_a_float32_master_that_is_saved(device):
    def new_run():
        return Run(True, optim.AdamW, Model.parameters, torch.bfloat16, lr=2e-4)

    run, alone, world = new_run(), Model(0, torch.bfloat16), orthostrat.get_group()
    masters = [weight.detach().float() for weight in alone.parameters()]
    optimizer = optim.AdamW(masters, lr=2e-4)
    for step in range(24):
        for rank in world.ranks:
            alone.zero_grad()
            alone.loss(rank, step).backward()
            for master, weight in zip(masters, alone.parameters(), strict=True):
                if weight.grad is not None:
                    share = weight.grad.float() / world.nranks
                    master.grad = share if master.grad is None else master.grad + share
        optimizer.step()
        optimizer.zero_grad()
        for master, weight in zip(masters, alone.parameters(), strict=True):
            weight.data.copy_(master)
    run.train(range(12))
    weights, state = saved([run.model.state_dict(), run.optimizer.state_dict()])
    run.train(range(12, 24))
    assert_equal(run.model.state_dict(), alone.state_dict())
    assert (run.model.norm.weight != 1).any(), "a step alone is too small to move it"

    for order in (1, -1):
        resumed = new_run()
        for target, each in [(resumed.model, weights), (resumed.optimizer, state)][::order]:
            target.load_state_dict(saved(each))
        resumed.train(range(12, 24))
        assert_equal(resumed.model.state_dict(), alone.state_dict())

    # As in one process, an optimizer's state does not bring weights with it.
    (other := new_run()).optimizer.load_state_dict(state)
    other.optimizer.step()
    assert_equal(other.model.state_dict(), Model(0, torch.bfloat16).state_dict())


@on_devices(2)
def test_members_skip_a_step_together_and_keep_one_scale(device):
    def program(run):
        kind = run.model.conv.weight.device.type
        scaler, seen = torch.amp.GradScaler(kind, init_scale=1024, growth_interval=2), []
        for step in range(7):

            def scale(loss, rank, step=step):
                return scaler.scale(loss) * (torch.inf if (step, rank) in [(1, 1), (4, 0)] else 1)

            run.optimizer.zero_grad()
            run.backward(step, scale)
            for action in actions:
                if action == "unscale":
                    scaler.unscale_(run.optimizer)
                elif action == "sanitise":
                    for parameter in (p for p in run.model.parameters() if p.grad is not None):
                        parameter.grad.nan_to_num_(0, 0, 0)
                else:
                    seen.append(run.clip(action).nan_to_num(-1, -1))
            scaler.step(run.optimizer)
            scaler.update()
            seen.append(scaler.get_scale())
        assert seen[-1] == 1024 / 2 * 2 / 2 * 2
        return seen

    for actions in (  # noqa: B007
        [],
        ["unscale"],
        ["unscale", 0.3],
        [300],
        [300, "unscale"],
        ["unscale", "sanitise"],
    ):
        assert_as_in_one_process(program, optim.SGD, dtype=torch.float32, lr=0.1, momentum=0.9)

    # A member without any gradient has nothing for its scaler to look at.
    run, world = Run(True, optim.SGD, dtype=torch.float32, lr=0.1), orthostrat.get_group()
    scaler = torch.amp.GradScaler(run.model.conv.weight.device.type, init_scale=8)
    loss = scaler.scale(run.model.loss(0, 0) * torch.inf)
    if world.rank:
        loss.backward()
    scaler.step(run.optimizer)
    scaler.update()
    assert scaler.get_scale() == 4
    assert_equal(run.model.state_dict(), Model(0, torch.float32).state_dict())


class Wrapper:
    """As trainers wrap an optimizer. What a scaler sets on it does not reach the optimizer."""

    def __init__(self, optimizer):
        self.optimizer, self.param_groups = optimizer, optimizer.param_groups

    def step(self):
        return self.optimizer.step()


class Forwarder(Wrapper):
    def __getattr__(self, name):
        return getattr(self.optimizer, name)


def overflowing(scaler, step):
    return lambda loss, rank: scaler.scale(loss) * (torch.inf if (step, rank) == (1, 1) else 1)


@on_devices(2)
def test_a_scaler_with_wrapped_fused_and_several_optimizers(device):
    def program(run):
        model, scales = run.model, []
        scaler = torch.amp.GradScaler(device, init_scale=1024)
        is_sharded, rest = len(run.ranks) == 1, model.groups()[1:]
        second = (
            ShardedOptimizer(rest, optim.Adam, world, op="avg", fused=True)
            if is_sharded
            else optim.Adam(rest, fused=True)
        )
        stepped = [Forwarder(each) if is_sharded else each for each in (run.optimizer, second)]
        for step in range(4):
            model.zero_grad()
            run.backward(step, overflowing(scaler, step))
            if step == 2:
                scaler.unscale_(stepped[0])
            for each in stepped:
                scaler.step(each)
            scaler.update()
            scales.append(scaler.get_scale())
        assert scales == [1024, 512, 512, 512]
        return scales

    world, options = orthostrat.get_group(), {"dtype": torch.float32, "lr": 0.1}
    assert_as_in_one_process(program, optim.SGD, lambda model: model.groups()[:1], **options)

    run, scaler = Run(True, optim.SGD, **options), torch.amp.GradScaler(device)
    run.backward(0, overflowing(scaler, 0))
    with pytest.raises(RuntimeError, match="skip this Wrapper only on the members that overflow"):
        scaler.step(Wrapper(run.optimizer))
    torch.amp.GradScaler(device, enabled=False).step(Wrapper(run.optimizer))

    def after_other_scales(run):
        if len(run.ranks) == 1:
            scaler = torch.amp.GradScaler(device, init_scale=8 << world.rank)
            run.backward(0, overflowing(scaler, 0))
            with pytest.raises(orthostrat.MismatchError, match=r"scales from 8\.0 to 16\.0"):
                scaler.step(run.optimizer)
        scaler = torch.amp.GradScaler(device)
        run.optimizer.zero_grad()
        run.backward(0, overflowing(scaler, 0))
        scaler.step(run.optimizer)

    assert_as_in_one_process(after_other_scales, optim.SGD, **options)


@on_devices(2)
def test_torchs_own_clipping_is_of_each_member_and_keeps_them_in_step(device):
    run, alone = (Run(each, optim.SGD, dtype=torch.float32, lr=0.1) for each in (True, False))
    scaler = torch.amp.GradScaler(device, init_scale=1024)
    for step in range(3):
        run.optimizer.zero_grad()
        run.backward(step, overflowing(scaler, step))
        scaler.unscale_(run.optimizer)
        nn.utils.clip_grad_norm_(run.model.parameters(), 0.01)
        scaler.step(run.optimizer)
        scaler.update()
        for rank in alone.ranks if step != 1 else []:
            member = copy.deepcopy(alone.model)
            member.zero_grad()
            member.loss(rank, step).backward()
            nn.utils.clip_grad_norm_(member.parameters(), 0.01)
            for ours, its in zip(alone.model.parameters(), member.parameters(), strict=True):
                if its.grad is not None:
                    ours.grad = its.grad / 2 + (0 if ours.grad is None else ours.grad)
        alone.optimizer.step()
        alone.optimizer.zero_grad()
    assert scaler.get_scale() == 512
    torch.testing.assert_close(run.model.state_dict(), alone.model.state_dict())


class Trust(Signs):
    def direction(self, parameter):
        return parameter.grad * parameter.norm() / parameter.grad.norm()


class Whiten(Signs):
    def direction(self, parameter):
        return torch.linalg.svd(parameter.grad, full_matrices=False).Vh[0].expand_as(parameter)


class Noisy(Signs):
    def direction(self, parameter):
        return parameter.grad + torch.randn_like(parameter)


@pytest.mark.ranks(1)
def test_an_optimizer_that_needs_whole_tensors_is_refused_by_name():
    world, params = orthostrat.get_group(), list(Model().parameters())
    known = [getattr(optim, name, optim.LBFGS) for name in ("Adafactor", "Muon", "SparseAdam")]
    for kind in (*known, optim.LBFGS, type("Mine", (optim.Adafactor,), {}), Trust, Whiten):
        for given in (kind, functools.partial(kind, lr=0.0)):
            with pytest.raises(ValueError, match=f"^{kind.__name__} cannot be sharded"):
                ShardedOptimizer(params, given, world, op="sum")
    state = torch.get_rng_state()
    ShardedOptimizer(params, Noisy, world, op="sum")
    assert_equal(torch.get_rng_state(), state)

    for error, match, given, kind in [
        (TypeError, "definite order", set(params), optim.SGD),
        (TypeError, "definite order", [{"params": frozenset(params)}], optim.SGD),
        (TypeError, "not an instance of SGD", params, optim.SGD(params)),
        (ValueError, "empty parameter list", [], optim.SGD),
    ]:
        with pytest.raises(error, match=match):
            ShardedOptimizer(given, kind, world, op="sum")
    with pytest.raises(ValueError, match="does not guess"):
        ShardedOptimizer(params, optim.SGD, world)
