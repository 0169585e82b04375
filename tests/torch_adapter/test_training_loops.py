"""Mistakes in a training loop give one process's result or an error. Right loops give none."""

import copy
import os
import pickle
import warnings
from types import SimpleNamespace

import pytest
from support.torch_jobs import assert_equal, torch
from support.torch_models import batch, gradients, layers

import orthostrat
from orthostrat import GradientSync, MismatchError, ParallelContext, ShardedParameters
from orthostrat.torch import ShardedOptimizer, sync_gradients

nn, SGD = torch.nn, torch.optim.SGD


def backward(model, *ranks, step=0):
    for rank in ranks:
        model(batch(rank, step)).square().mean().backward()


def on_parameters(model, *arguments, **options):
    return GradientSync(model.parameters(), *arguments, **options)


def check_force(world):
    for accumulation in (1, 2):
        context = ParallelContext(gradients_mean=False, grad_accumulation_step=accumulation)
        for make in (sync_gradients, on_parameters):
            sync, alone = make(model := layers(), world, context), layers()
            for step in range(2):
                model.zero_grad() if accumulation == 1 else None
                alone.zero_grad() if accumulation == 1 else None
                backward(model, world.rank, step=step), backward(alone, 0, 1, step=step)
                sync.finish()
            assert not sync.finish(force=True)
            torch.testing.assert_close(gradients(model), gradients(alone))
            model.zero_grad(), alone.zero_grad()
            assert not sync.finish(force=True)
            assert gradients(model) == [None] * 8

            # Only one member has a last batch.
            backward(model, *[1] * world.rank), backward(alone, 1)
            assert sync.finish(force=True)
            assert not sync.finish(force=True)
            torch.testing.assert_close(gradients(model), gradients(alone))

        model, alone = layers(count=1), layers(count=1)
        sharded = ShardedParameters(model.parameters(), model.parameters(), world, context)
        backward(model, *[1] * world.rank), backward(alone, 1)
        assert sharded.reduce(force=True)
        assert not sharded.reduce(force=True)
        model.zero_grad()
        assert not sharded.reduce(force=True)
        expected = torch.cat([each.flatten() for each in gradients(alone)]).chunk(2)[world.rank]
        torch.testing.assert_close(torch.from_dlpack(sharded.grad_shard), expected)
        assert sharded.unused == []


def check_sums_that_are_not_cleared(world):
    model, alone = layers(), layers()
    sync = sync_gradients(model, world, op="sum")
    for step in range(5):
        if step == 3:
            for gradient in gradients(model) + gradients(alone):
                gradient.data.zero_()
        backward(model[: 4 - step % 2 * world.rank], world.rank, step=step)
        backward(alone, 0, step=step), backward(alone[: 4 - step % 2], 1, step=step)
        sync.finish()
        torch.autograd.grad(model(batch(0)).sum(), list(model.parameters()))
        torch.testing.assert_close(gradients(model), gradients(alone))


def check_early_steps(world):
    for make, accumulation in [(sync_gradients, 1), (sync_gradients, 2), (on_parameters, 2)]:
        context = ParallelContext(gradients_mean=True, grad_accumulation_step=accumulation)
        sync = make(model := layers(), world, context)
        optimizer, other = SGD(model.parameters(), 0.1), layers()
        backward(model, world.rank), backward(other, 0)
        assert accumulation == 1 or not sync.finish()
        SGD(other.parameters(), 0.1).step()
        with pytest.raises(RuntimeError, match=r"('0\.weight'|grads\[0\]) has not been reduced"):
            optimizer.step()
        assert_equal(model.state_dict(), layers().state_dict())
        assert sync.finish(force=True)
        optimizer.step()


def check_gan(world):
    def train(ranks, inputs=lambda generator: list(generator.parameters())):
        generator, critic = layers(1), layers(2)
        syncs = [sync_gradients(m, world, op="sum") for m in (generator, critic) if len(ranks) == 1]
        for step in range(4):
            trains_critic = step % 2 == 0
            trained = critic if trains_critic else generator
            trained.zero_grad()
            fakes = generator(torch.cat([batch(rank, step) for rank in ranks]))
            if trains_critic:
                critic(fakes.detach()).sum().backward()
            else:
                critic(fakes).sum().neg().backward(inputs=inputs(generator))
            assert not syncs or syncs[trains_critic].finish()
            SGD(trained.parameters(), 0.1).step()
        return generator.state_dict(), critic.state_dict()

    torch.testing.assert_close(train([world.rank]), train([0, 1]))
    with pytest.raises(ValueError, match=r"GAN's generator.* backward\(inputs="):
        train([world.rank], lambda _: None)


def check_late_loads(world):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # torch 2.16 has no TorchScript.
        scripted = getattr(torch.jit, "script", lambda module: module)(layers(count=1))
    for looks_first, seeds in [(False, (0, 1)), (False, (1, 1)), (True, (1, 1))]:
        sync = sync_gradients(model := layers(), world, op="avg")
        pickle.dumps(model)
        scripted(batch(0))
        if looks_first and world.rank == 0:
            model(batch(0))
        model[2].load_state_dict(layers(seeds[world.rank])[2].state_dict())
        backward(model, world.rank)
        if seeds == (1, 1):
            assert sync.finish()
        else:
            with pytest.raises(MismatchError, match=r"'2\.weight' differ between ranks 0 and 1"):
                sync.finish()

    sync = sync_gradients(table := nn.Embedding(2, 3, max_norm=0.01), world, op="avg")
    table(torch.tensor([world.rank])).sum().backward()
    assert sync.finish()
    assert not nn.modules.module._global_forward_pre_hooks


def check_sharded(world):
    def trained():
        optimizer = ShardedOptimizer((model := layers()).parameters(), SGD, world, op="sum", lr=0.1)
        backward(model, world.rank)
        optimizer.step()
        optimizer.zero_grad()
        return model, optimizer

    model, optimizer = trained()
    if world.rank == 0:
        model.load_state_dict(copy.deepcopy(model.state_dict()))
    optimizer.step()
    if world.rank == 0:
        model.load_state_dict(layers(1).state_dict())
    with pytest.raises(MismatchError, match="parameter 0 differ between ranks 0 and 1"):
        optimizer.step()
    model.load_state_dict(layers(1).state_dict())
    optimizer.step()
    assert_equal(model.state_dict(), layers(1).state_dict())

    optimizer.param_groups[0]["lr"] = 0.1 + 1e-16 * world.rank
    optimizer.step()
    optimizer.param_groups[0]["lr"] = [0.1, 0.01][world.rank]
    with pytest.raises(MismatchError, match=r"lr of parameter group 0 is 0\.1 and 0\.01 on ranks"):
        optimizer.step()

    model, optimizer = trained()
    sync = sync_gradients(model, world, op="sum")
    backward(model, world.rank)
    sync.finish()
    with pytest.raises(RuntimeError, match="summed again"):
        optimizer.step()
    sync.close()
    optimizer.step()
    optimizer.zero_grad()
    model.load_state_dict(layers(1).state_dict(), assign=True)
    backward(model, world.rank)
    with pytest.raises(RuntimeError, match=r"load_state_dict\(assign=True\)"):
        optimizer.step()


def check_differences(world):
    for usual, odd, message in [
        (nn.Linear(3, 4), nn.Linear(3, 5), r"shape of 'weight' is \(4, 3\) on rank 0 and \(5, 3\)"),
        (nn.Linear(3, 4), nn.Linear(3, 4).double(), "type of 'weight' is float32 .* float64"),
        (nn.Linear(3, 4), nn.Linear(3, 4, bias=False), "number is 2 on rank 0 and 1 on rank 1"),
        (
            nn.Conv2d(2, 3, 4),
            nn.Conv2d(2, 3, 4).to(memory_format=torch.channels_last),
            "layout of 'weight' is C-contiguous on rank 0 and channels_last on rank 1",
        ),
    ]:
        with pytest.raises(MismatchError, match=message):
            sync_gradients(odd if world.rank else usual, world, op="sum").finish()


@pytest.mark.ranks(2)
def test_mistakes_in_a_loop_give_the_right_result_or_an_error():
    world = orthostrat.get_group()
    check_force(world)
    check_sums_that_are_not_cleared(world)
    check_early_steps(world)
    check_late_loads(world)
    check_sharded(world)
    check_differences(world)
    check_gan(world)


@pytest.mark.ranks(2)
def test_options_cross_a_store_only_now_and_then(monkeypatch, tmp_path):
    """Only GPUs could train here, so the checks run by themselves."""
    from orthostrat.torch._optimizer.step_checks import StepChecks

    monkeypatch.setenv("ORTHOSTRAT_HOST_ID", os.environ["RANK"])
    orthostrat.init(store=tmp_path)
    world, checks = orthostrat.get_group(), StepChecks()
    optimizer, sharded = (
        SGD(layers().parameters(), lr=0.1),
        SimpleNamespace(_peers=world, _factor=1),
    )
    for step in range(1, 128):
        checks.before(optimizer, [], sharded, None)
        optimizer.param_groups[0]["lr"] += world.rank * (step == 2)
    assert world.stats().calls == 4
    with pytest.raises(MismatchError, match="lr of parameter group 0"):
        checks.before(optimizer, [], sharded, None)
