"""Training torch models with GradientSync and ShardedParameters matches one process."""

import contextlib
import copy
import gc

import pytest
from support.torch_jobs import assert_equal, on_devices, torch
from support.torch_models import batch, device_fixture, gradients, layers  # noqa: F401

import orthostrat
from orthostrat import GradientSync, MismatchError, ParallelContext, ShardedParameters
from orthostrat.torch import sync_gradients

nn = torch.nn
checkpoint = torch.utils.checkpoint.checkpoint
STEPS, ACCUMULATED = 4, 2


class Model(nn.Module):
    """With a layer that only shard 1 uses, one that none does, a frozen one and a tied one."""

    def __init__(self, dtype, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.rare, self.never, self.frozen, self.tied = (
            nn.Linear(7, 7, dtype=dtype) for _ in range(5)
        )
        self.frozen.requires_grad_(False)
        self.tied.weight = self.first.weight

    def loss(self, shard, micro_step):
        torch.manual_seed(100 + 10 * shard + micro_step)
        x = torch.randn(5, 7).to(self.first.weight.dtype)
        y = self.frozen(self.first(x).tanh())
        return (self.tied(self.rare(y) if shard == 1 else y) - x).square().mean()


def trainable(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def adam(parameters):
    return torch.optim.Adam(parameters, 0.02, eps=1e-3)


def train_alone(dtype, shards, with_master_copy):
    """Each shard's gradient is made in `dtype`, and their mean is taken in float32."""
    model = Model(dtype)
    weights = trainable(model)
    masters = [w.detach().float() for w in weights] if with_master_copy else weights
    optimizer = adam(masters)
    for _ in range(STEPS):
        totals = [torch.zeros(weight.shape) for weight in weights]
        for shard in range(shards):
            model.zero_grad()
            for micro_step in range(ACCUMULATED):
                model.loss(shard, micro_step).backward()
            for total, weight in zip(totals, weights, strict=True):
                total += 0 if weight.grad is None else weight.grad
        for master, total in zip(masters, totals, strict=True):
            master.grad = (total / shards).to(master.dtype)
        optimizer.step()
        for weight, master in zip(weights, masters, strict=True):
            weight.data.copy_(master)
    return model


def assert_trained_alike(model, expected):
    dtype = model.first.weight.dtype
    assert (model.rare.bias - Model(dtype).rare.bias).abs().max() > 0.03
    # In bfloat16, one step of rounding at the weights' size.
    tolerance = {"atol": 2e-3, "rtol": 0} if dtype == torch.bfloat16 else {}
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), **tolerance)


def context(**settings):
    return ParallelContext(
        gradients_mean=True,
        grad_accumulation_step=ACCUMULATED,
        **settings,
    )


@on_devices(2, 3, slow=[3])
def test_gradient_sync(device):
    world = orthostrat.get_group()
    for dtype in (torch.float32, torch.bfloat16):
        for fusion in ({}, {"all_reduce_fusion_bytes": 250}):
            model = Model(dtype, seed=world.rank)
            sync, optimizer = (
                sync_gradients(model, world, context(**fusion)),
                adam(trainable(model)),
            )
            for micro_step in range(STEPS * ACCUMULATED):
                model.loss(world.rank, micro_step % ACCUMULATED).backward()
                if sync.finish():
                    optimizer.step()
                    optimizer.zero_grad()
            assert model.frozen.weight.grad is None
            assert_trained_alike(model, train_alone(dtype, world.nranks, with_master_copy=False))


@on_devices(2, 3)
def test_sharded_adam(device):
    world = orthostrat.get_group()
    for dtype in (torch.float32, torch.bfloat16):
        model = Model(dtype, seed=world.rank)
        sharded = ShardedParameters(model.parameters(), model.parameters(), world, context())
        shard = torch.from_dlpack(sharded.param_shard)
        shard.grad, optimizer = torch.from_dlpack(sharded.grad_shard), adam([shard])
        for micro_step in range(STEPS * ACCUMULATED):
            model.loss(world.rank, micro_step % ACCUMULATED).backward()
            if sharded.reduce():
                optimizer.step()
                sharded.gather()
                model.zero_grad()
        assert_trained_alike(model, train_alone(dtype, world.nranks, with_master_copy=True))
        whole = sum(weight.numel() for weight in trainable(model))
        assert optimizer.state[shard]["exp_avg"].numel() == -(-whole // world.nranks)
        with pytest.raises(ValueError, match=r"params\[6\] is frozen"):
            sharded.part(shard, 6)


# One rank's gradient has another memory format than its weight on purpose.
@pytest.mark.filterwarnings("ignore:grad and param do not obey the gradient layout contract")
@on_devices(2)
def test_layouts_buffers_and_mistakes(device):
    def new_model():
        torch.manual_seed(0)
        return nn.Sequential(nn.Conv2d(3, 4, 2), nn.BatchNorm2d(4)).double()

    world, model = orthostrat.get_group(), new_model().to(memory_format=torch.channels_last)
    model[1].running_mean += world.rank
    sync = sync_gradients(model, world, ParallelContext(parameter_broadcast=True), op="sum")
    assert not model[1].running_mean.any()
    images, whole = torch.randn(2, 1, 3, 4, 4).double(), new_model()
    model[0].weight.grad = torch.zeros(4, 3, 2, 2).double() if world.rank else None
    model(images[world.rank]).pow(3).sum().backward()
    sync.finish()
    sum(whole(image).pow(3).sum() for image in images).backward()
    torch.testing.assert_close(*([w.grad for w in each.parameters()] for each in (model, whole)))

    sync.ready(3)
    sync.ready(2)
    with pytest.raises(ValueError, match=r"call finish\(\) after every backward"):
        model(images[0]).sum().backward()
    sync.close()
    model(images[0]).sum().backward()

    # Autograd gives all three the same memory. The last one's is reduced while the others need it.
    three, made = nn.ParameterList(torch.zeros(2) for _ in range(3)), []
    three[0].register_hook(lambda gradient: made.append(gradient.data_ptr()))
    sync = sync_gradients(three, world, op="sum")
    (3 * (three[0][None] + three[1][None] + three[2][None])).sum().backward()
    sync.finish()
    assert [each.grad.tolist() for each in three] == [[6, 6]] * 3
    assert made == [three[0].grad.data_ptr()], "memory that is no longer shared needs no copy"

    table = nn.Embedding(3, 2, sparse=True)
    sync = sync_gradients(table, world, op="sum")
    with pytest.raises(ValueError, match="its gradient is sparse"):
        table(torch.tensor([0])).sum().backward()
    del sync
    gc.collect()
    with pytest.raises(RuntimeError, match="result of sync_gradients was dropped"):
        table(torch.tensor([0])).sum().backward()
    frozen = nn.Linear(1, 1).requires_grad_(False)
    frozen.bias.grad = torch.ones(1)
    sync = sync_gradients(frozen, world, op="sum")
    assert (sync.finish(), frozen.bias.grad.item()) == (True, 1)


@pytest.mark.ranks(2)
def test_unused_frozen_and_unfrozen_parameters_under_adamw():
    def loss(model, rank, step):
        """The last layer is never used, and the one before it by one rank in some steps."""
        y = model[:2](batch(rank, step))
        return (model[2](y) if rank == step % 3 else y).square().mean()

    def freeze(model, step):
        model[0].weight.requires_grad_(step >= 2)
        model[0].bias.requires_grad_(step >= 4)
        model[1].bias.requires_grad_(step not in (3, 4))

    world = orthostrat.get_group()
    for settings, buckets in [
        ({}, [[1], [0], [2], [3], [4], [5], [6], [7]]),
        ({"enable_all_reduce_fusion": True}, [[1], [0], [2, 3, 4, 5, 6, 7]]),
    ]:
        model, alone = layers(seed=world.rank), layers()
        freeze(model, 0)
        sync = sync_gradients(model, world, ParallelContext(**settings), op="sum")
        optimizers = [torch.optim.AdamW(m.parameters(), 0.1) for m in (model, alone)]
        for step in range(6):
            freeze(model, step), freeze(alone, step)
            loss(model, world.rank, step).backward()
            if step == 2:
                model[0].weight.requires_grad_(False)  # As a GAN does between its two passes.
            assert sync.finish()
            sum(loss(alone, rank, step) for rank in range(2)).backward()
            torch.testing.assert_close(gradients(model), gradients(alone))
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        torch.testing.assert_close(model.state_dict(), alone.state_dict())
        assert_equal(model[3].weight, layers()[3].weight)
        assert sync.buckets == buckets

    # Frozen weights that differ, as the shards of a base model do, stay if nothing is to be copied.
    model = layers()
    model[0].requires_grad_(False).weight.fill_(world.rank)
    assert sync_gradients(
        model, world, ParallelContext(parameter_broadcast=False), op="sum"
    ).finish()
    assert (model[0].weight == world.rank).all()

    # ShardedParameters' shards cannot grow.
    model = layers()
    model[0].requires_grad_(False)
    sharded = ShardedParameters(model.parameters(), model.parameters(), world, op="sum")
    model.requires_grad_()(batch(0)).sum().backward()
    with pytest.raises(ValueError, match=r"grads\[0\] has a gradient now, but was frozen"):
        sharded.reduce()


@pytest.mark.ranks(2)
def test_listed_gradients_are_the_real_ones_or_are_refused():
    world, alone = orthostrat.get_group(), layers(count=1)
    sum(alone(batch(rank)).sum() for rank in range(2)).backward()
    expected = torch.cat([each.flatten() for each in gradients(alone)])
    others = (
        nn.LazyLinear(1),
        nn.Parameter(torch.eye(2).to_sparse()),
        nn.Linear(1, 1, device="meta"),
    )

    def backward(model):
        model(batch(world.rank)).sum().backward()

    def flat_gradient(model):
        flat = torch.zeros(12).double()
        sync = GradientSync([flat], world, op="sum")
        model[0].weight.grad, model[0].bias.grad = flat[:9].view(3, 3), flat[9:]
        return sync

    for make in (
        lambda model: GradientSync(gradients(model), world, op="sum"),
        lambda model: GradientSync([g.data.view(-1) for g in gradients(model)], world, op="sum"),
        flat_gradient,
    ):
        backward(model := layers(count=1))
        sync = make(model)
        for _ in range(2):
            model.zero_grad(set_to_none=False)
            backward(model)
            sync.finish()
            torch.testing.assert_close(torch.cat([g.flatten() for g in gradients(model)]), expected)
        model.zero_grad()
        backward(model)
        with pytest.raises(ValueError, match=r"has since been replaced, as zero_grad\(\) does"):
            sync.finish()
    del others

    grad = torch.zeros(2)
    sync = GradientSync([grad], world, op="sum")
    grad = torch.ones(2)
    with pytest.raises(ValueError, match="the program has replaced the tensor"):
        sync.finish()

    for has_run, values in [(False, lambda p: p), (False, lambda p: p.data), (True, lambda p: p)]:
        model = layers(count=1)
        if has_run:
            backward(model)
        params = map(values, model.parameters())
        sharded = ShardedParameters(params, gradients(model), world, op="sum")
        model.zero_grad()
        backward(model)
        sharded.reduce()
        torch.testing.assert_close(
            torch.from_dlpack(sharded.grad_shard), expected.chunk(2)[world.rank]
        )

    model = layers(count=1)
    model[0].bias.main_grad = torch.ones(3)
    with pytest.raises(ValueError, match="its gradient is in main_grad"):
        GradientSync(model.parameters(), world, op="sum").finish()


@pytest.mark.ranks(3)
def test_another_layout_or_order_is_refused():
    world, is_odd = orthostrat.get_group(), orthostrat.get_rank() == 1

    def assert_refused(step, match):
        with pytest.raises(MismatchError, match=f"on rank 1 the {match}"):
            step()

    # The shape is the same in either layout.
    conv = nn.Conv2d(2, 2, 2).to(
        memory_format=torch.channels_last if is_odd else torch.preserve_format
    )
    before = conv.weight.clone()
    sync = sync_gradients(conv, world, op="sum")
    sharded = ShardedParameters(conv.parameters(), conv.parameters(), world, op="sum")
    conv(torch.ones(1, 2, 2, 2)).sum().backward()
    assert_refused(sync.finish, "tensors .* memory layout")
    assert_refused(sharded.reduce, "tensors .* memory layout")
    assert_equal(conv.weight, before)

    conv = nn.Conv2d(2, 2, 2)
    sync = sync_gradients(conv, world, op="sum")
    with pytest.raises(ValueError, match=r"\('weight'\) cannot be used: its memory layout has"):
        conv.to(memory_format=torch.channels_last)(torch.ones(1, 2, 2, 2)).sum().backward()

    torch.manual_seed(world.rank)
    heads = nn.ModuleDict([(name, nn.Linear(1, 1)) for name in ("ba" if is_odd else "ab")])
    assert_refused(sync_gradients(heads, world, op="sum").finish, "positions of the parameters")
    with pytest.raises(TypeError, match="definite order"):
        GradientSync(set(heads.parameters()), world, op="sum")

    # Other names for the same parameters are no fault.
    model = layers(seed=world.rank)
    assert sync_gradients(nn.Sequential(model) if is_odd else model, world, op="sum").finish()
    assert_equal(model.state_dict(), layers().state_dict())


class WithBuffers(nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.linear, self.norm = layers(count=1), nn.BatchNorm1d(3).double()
        self.norm.running_var += seed
        self.register_buffer("own", torch.zeros(seed + 1), persistent=False)
        self.register_buffer("rebound", torch.zeros(0))
        self.register_buffer("large", torch.zeros(20_000))
        self.register_buffer("strided", torch.zeros(3, 2).t())
        self.register_buffer("expanded", torch.full((2,), seed).expand(3, 2))
        self.register_buffer("flag", torch.tensor(bool(seed)))
        self.register_buffer("sparse", torch.eye(2).to_sparse())
        self.register_buffer("absent", None)

    def forward(self, x):
        self.rebound = torch.cat([self.rebound, x[0].float()])
        for buffer in (self.own, self.large, self.strided[0]):
            buffer += x[0, 0]
        return self.norm(self.linear(x)).pow(3).sum()


@pytest.mark.ranks(2)
def test_persistent_buffers_become_the_first_members(tmp_path):
    world = orthostrat.get_group()
    for settings in ({}, {"parameter_broadcast": False}):
        model, first, own = WithBuffers(world.rank), WithBuffers(0), WithBuffers(world.rank)
        context = ParallelContext(grad_accumulation_step=2, **settings)
        sync = sync_gradients(model, world, context, op="avg")
        assert model.norm.running_var[0] == 1 + (world.rank if settings else 0)
        for step in range(3):
            model(batch(world.rank, step)).backward()
            first(batch(0, step)), own(batch(world.rank, step))
            if sync.finish(force=step == 2):
                assert_equal(model.state_dict(), first.state_dict())
            elif world.rank:
                assert not torch.equal(model.norm.running_mean, first.norm.running_mean)
            assert_equal(model.own, own.own)
    state = {name: (each, (None,) * each.ndim) for name, each in model.norm.state_dict().items()}
    orthostrat.save_sharded(tmp_path, state, orthostrat.Layout({"dp": 2}))

    model.rebound = torch.zeros(1 + world.rank)
    model.linear(batch(0)).sum().backward()
    with pytest.raises(MismatchError, match="the buffers"):
        sync.finish(force=True)


@pytest.mark.ranks(2)
def test_mistakes_in_a_step_are_named():
    world, x = orthostrat.get_group(), batch(0).requires_grad_()

    def again(layer, x):
        return checkpoint(layer, x, use_reentrant=True)

    for forward in (
        lambda layer: again(layer, again(layer, x)),
        lambda layer: again(layer, layer(x)),
        lambda layer: layer(again(layer, x)),
    ):
        sync = sync_gradients(model := layers(count=1), world, op="sum")
        with pytest.raises(
            ValueError, match=r"'0\.(bias|weight)' .* reentrant checkpoint"
        ) as caught:
            forward(model).sum().backward()
        assert "accumulation" not in str(caught.value)
        sync.finish()
        sync.close()

    # What the message advises gives one process's gradients.
    model, alone = layers(count=1), layers(count=1)
    sync = GradientSync(model.parameters(), world, op="avg")
    again(model, again(model, x)).sum().backward()
    sync.finish()
    alone(alone(x)).sum().backward()
    torch.testing.assert_close(gradients(model), gradients(alone))

    sync = sync_gradients(model := layers(), world, op="sum")
    model(x).sum().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    with pytest.raises(RuntimeError, match=r"\('3.bias'\) was changed while it was being reduced"):
        sync.finish()
    model.zero_grad()
    model(x).sum().backward()
    model.zero_grad()  # All give up the batch.
    assert sync.finish()
    assert gradients(model) == [None] * 8
    model(x).sum().backward()
    if world.rank:
        model.zero_grad()
    with (
        pytest.raises(RuntimeError, match="was changed") if world.rank else contextlib.nullcontext()
    ):
        sync.finish()
    model.zero_grad()

    model.append(nn.Linear(3, 1).double())
    model[:4](x).sum().backward()
    assert sync.finish()
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    model(x).sum().backward()
    with pytest.raises(RuntimeError, match=r"'0\.weight' has a gradient, but came into the module"):
        sync.finish()


@pytest.mark.ranks(2)
def test_hooks_of_ones_own_need_not_copy_a_gradient_that_backward_still_reads():
    world, first, second = orthostrat.get_group(), *(nn.Parameter(torch.ones(2)) for _ in range(2))
    sync = GradientSync([first, second], world, op="sum")

    def ready_and_give_it_time(index):
        sync.ready(index)
        for _ in range(200):
            world.barrier()

    for index, parameter in enumerate((first, second)):
        parameter.register_post_accumulate_grad_hook(lambda _, i=index: ready_and_give_it_time(i))
    (3 * (first[None] * 2 + second[None])).sum().backward()
    sync.finish()
    assert (first.grad.tolist(), second.grad.tolist()) == ([12, 12], [6, 6])

    # Views of one buffer count each other's changes, and share its memory.
    flat = torch.zeros(4)
    first.grad, second.grad = flat[:2], flat[2:]
    for _ in range(2):
        flat.zero_()
        (3 * (first * 2 + second)).sum().backward()
        sync.finish()
        assert flat.tolist() == [12, 12, 6, 6]


@pytest.mark.ranks(1)
def test_a_checkpoint_entry_of_a_shard_in_another_layout_is_refused():
    conv = nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last)
    world = orthostrat.get_group()
    sharded = ShardedParameters(conv.parameters(), conv.parameters(), world, op="sum")
    with pytest.raises(ValueError, match="not C-contiguous, as in channels_last"):
        sharded.part(sharded.param_shard, 0)
    assert sharded.part(sharded.param_shard, 1)[0].shape == (2,)
