"""Dropout under random streams: across ranks, recomputed, and resumed from a file."""

import functools
import gc
import importlib
import random
import subprocess
import sys
import weakref
from contextlib import contextmanager, nullcontext

import numpy as np
import pytest
from support.backends import on_backends
from support.processes import DEADLINE, clean_environ

import orthostrat
from orthostrat import RNGStatesTracker, StrategyError

torch = pytest.importorskip("torch", reason="torch is not installed")

# Seconds of importing, which the ranks that are forked from here share.
importlib.import_module("torch._dynamo")
from torch.utils import checkpoint as checkpointing  # noqa: E402

on_devices = functools.partial(on_backends, only=("shm", "nccl"), timeout=180)
reentrant = functools.partial(checkpointing.checkpoint, use_reentrant=True)
non_reentrant = functools.partial(checkpointing.checkpoint, use_reentrant=False)


def directly(function, x):
    return function(x)


def selective(function, x):
    kept = [torch.ops.aten.sin.default]
    contexts = functools.partial(checkpointing.create_selective_checkpoint_contexts, kept)
    return non_reentrant(function, x, context_fn=contexts)


@pytest.fixture
def device(backend):
    return "cuda" if backend.on_device else "cpu"


def new_tracker():
    tracker = RNGStatesTracker()
    tracker.add("a", 1)
    tracker.add("b", 2)
    return tracker


def drop(x):
    return torch.nn.functional.dropout(x, 0.25).cos().sin()


def draws(tracker, device="cpu"):
    """The next numbers outside, and in each stream."""
    drawn = [torch.rand(2, device=device).tolist()]
    for name in "ab":
        with tracker.rng_state(name):
            drawn += [torch.rand(2, device=device).tolist(), random.random(), np.random.normal()]
    return drawn


def train(device, outer, inner, forward_in=None, backward_in=None, backward_passes=1):
    """A pipeline's order of passes. Returns the gradients, and where every stream ends."""
    tracker = new_tracker()
    torch.manual_seed(0)

    def region(name):
        return tracker.rng_state(name) if name else nullcontext()

    def layer(x):
        x = drop(x)
        with region("a"):
            x = drop(x) * (1 + random.random())
            with region("b"):
                x = drop(x)
                with region("a"):
                    x = drop(x) * (1 + np.random.random())
            x = drop(x) * (1 + random.random())
        return drop(x)

    def stage(x):
        with region("b"):
            x = inner(drop, drop(x))
        return inner(layer, drop(inner(layer, x)))

    xs = [torch.ones(64, device=device, requires_grad=True) for _ in range(3)]
    waiting, losses = iter(xs), []
    for turn in "FFBFBB":
        with region(forward_in if turn == "F" else backward_in):
            if turn == "F":
                losses.append(outer(stage, next(waiting)).sum())
                continue
            for _ in range(backward_passes):
                losses[0].backward(retain_graph=backward_passes > 1)
            del losses[0]
    return [x.grad.tolist() for x in xs], draws(tracker, device)


@on_devices(1)
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_recomputation_changes_neither_gradients_nor_streams(device):
    forms = [directly, reentrant, non_reentrant]
    for options in (
        {},
        {"forward_in": "a"},
        {"forward_in": "a", "backward_in": "a"},
        {"forward_in": "b", "backward_in": "a", "backward_passes": 2},
    ):
        expected = train(device, directly, directly, **options)
        assert len({tuple(grad) for grad in expected[0]}) == 3
        pairs = [(outer, inner) for outer in forms for inner in forms][1:]
        for outer, inner in pairs + [(selective, directly)] * ("backward_passes" not in options):
            assert train(device, outer, inner, **options) == expected, (outer, inner, options)


def gradient(recompute, tracker, noisy=drop, wrap=lambda function: function):
    def layer(x):
        with tracker.rng_state("a"):
            return noisy(x)

    torch.manual_seed(0)
    x = torch.ones(64, requires_grad=True)
    recompute(wrap(layer), recompute(wrap(layer), x)).sum().backward()
    return x.grad.tolist(), draws(tracker)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*Dynamo")
def test_recomputation_of_compiled_code_and_in_it():
    compiled = functools.partial(torch.compile, backend="aot_eager")
    expected = gradient(directly, new_tracker())
    assert gradient(non_reentrant, new_tracker(), wrap=compiled) == expected
    assert gradient(compiled(lambda *args: non_reentrant(*args)), new_tracker()) == expected


class Recompute(torch.autograd.Function):
    """A library's own checkpointing, which takes the tracker back if it is given one."""

    @staticmethod
    def forward(ctx, function, x, tracker=None):
        ctx.function, ctx.x, ctx.tracker = function, x.detach().requires_grad_(), tracker
        ctx.states = tracker and tracker.get_states_tracker()
        return function(x)

    @staticmethod
    def backward(ctx, grad):
        with (
            torch.enable_grad(),
            taken_back(ctx.tracker, ctx.states) if ctx.tracker else nullcontext(),
        ):
            y = ctx.function(ctx.x)
        y.backward(grad)
        return None, ctx.x.grad, None


@contextmanager
def taken_back(tracker, states):
    now = tracker.get_states_tracker()
    tracker.set_states_tracker(states)
    yield
    tracker.set_states_tracker(now)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_other_recomputation_is_right_or_refused():
    def refusal():
        return pytest.raises(StrategyError, match="'a' was drawn from in a recomputation")

    def forgetful(function, x):
        return Recompute.apply(function, x, None)

    def careful(function, x):
        return Recompute.apply(function, x, tracker)

    tracker = new_tracker()
    expected = gradient(directly, new_tracker())
    assert gradient(careful, tracker) == expected
    for outer in (reentrant, non_reentrant):
        tracker = new_tracker()
        assert gradient(outer, tracker, wrap=lambda f: functools.partial(careful, f)) == expected
        tracker = new_tracker()
        assert (
            gradient(careful, tracker, wrap=lambda f, o=outer: functools.partial(o, f)) == expected
        )
    for noisy in (drop, lambda x: x * np.random.random()):
        with refusal():
            gradient(forgetful, tracker, noisy)
    # Taking it back for one recomputation does not excuse the next.
    forms = [careful, forgetful]
    with refusal():
        gradient(lambda *args: forms.pop()(*args), tracker)
    # With no dropout there is nothing to get wrong.
    assert gradient(forgetful, new_tracker(), torch.sin) == gradient(
        directly, new_tracker(), torch.sin
    )

    names = ["a", "b"]

    def fickle(x):
        with tracker.rng_state(names.pop()):
            return drop(x)

    with refusal():
        non_reentrant(fickle, torch.ones(4, requires_grad=True)).sum().backward()


@pytest.mark.parametrize("recompute", [directly, reentrant, non_reentrant])
def test_a_gradient_hook_draws_new_numbers(recompute):
    tracker = new_tracker()

    def add_noise(grad):
        with tracker.rng_state("a"):
            return grad + torch.rand(2)

    weight = torch.zeros(2, requires_grad=True)
    weight.register_hook(add_noise)
    recompute(weight.mul, torch.zeros(2, requires_grad=True)).sum().backward()
    assert weight.grad.tolist() == draws(new_tracker())[1]


@pytest.mark.parametrize("recompute", [reentrant, non_reentrant])
def test_the_replay_log_is_freed_with_the_autograd_graph(recompute, monkeypatch):
    tracker, blocks = new_tracker(), weakref.WeakSet()

    class Counted(orthostrat._rng.Block):
        def __init__(self, stream):
            super().__init__(stream)
            blocks.add(self)

    monkeypatch.setattr(orthostrat._rng, "Block", Counted)
    gc.disable()
    try:
        y = recompute(tracker.rng_state("a")(drop), torch.ones(4, requires_grad=True))
        assert len(blocks) == 1
        y.sum().backward()
        del y
        assert not blocks
    finally:
        gc.enable()


@on_devices(4)
def test_dropout_differs_inside_a_region_and_agrees_outside(device):
    layout = orthostrat.Layout({"dp": 2, "mp": 2})
    strategy, rank = orthostrat.OrthogonalStrategy.from_layout(layout), orthostrat.get_rank()
    tracker = RNGStatesTracker()
    tracker.add("model_parallel_rng", layout.seed(7, rank, "dp", "mp"))
    torch.manual_seed(layout.seed(7, rank, "dp"))

    def layer(before, inside, after):
        before = drop(before)
        with tracker.rng_state():
            inside = drop(inside)
        return torch.stack([before, inside, drop(after)])

    for recompute in (reentrant, non_reentrant):
        x = torch.ones(3, 256, device=device, requires_grad=True)
        y = recompute(layer, *x)
        y.sum().backward()
        kept = y < 0.8  # A dropped element comes out as sin(1).
        assert kept.equal(x.grad != 0)
        for axis, agree in {"mp": [True, False, True], "dp": [False] * 3}.items():
            first, second = strategy.group(axis).all_gather_object(kept.tolist())
            assert [a == b for a, b in zip(first, second, strict=True)] == agree


RESUME = """
import random, sys, numpy as np, torch, orthostrat
path, device = sys.argv[1:]
tracker = orthostrat.RNGStatesTracker()
tracker.add("a", 8)
tracker.add("b", 9)
saved = torch.load(path, map_location=device, weights_only=True)
tracker.set_states_tracker(saved["tracker"])
drawn = []
for name in "ab":
    with tracker.rng_state(name):
        drawn += [torch.rand(2, device=device).tolist(), random.random(), np.random.normal()]
assert drawn == saved["next"], (drawn, saved["next"])
"""


@on_devices(1)
def test_a_new_process_resumes_from_a_saved_state(device, tmp_path):
    tracker, path = new_tracker(), tmp_path / "state.pt"
    draws(tracker, device)
    torch.save({"tracker": tracker.get_states_tracker(), "next": draws(tracker, device)[1:]}, path)
    command = [sys.executable, "-c", RESUME, path, device]
    result = subprocess.run(command, env=clean_environ(), capture_output=True, timeout=DEADLINE)
    assert result.returncode == 0, result.stderr.decode()


@pytest.mark.filterwarnings("ignore")
def test_a_block_is_traced_only_if_it_draws_nothing():
    from torch.fx.experimental.proxy_tensor import make_fx

    tracker, x = orthostrat.RNGStatesTracker(), torch.ones(1, 1, 4, 4)
    tracker.add("model_parallel_rng", 1)

    class Layer(torch.nn.Module):
        def forward(self, x):
            x = x + 0 * torch.rand(())
            with tracker.rng_state():
                x = torch.nn.functional.scaled_dot_product_attention(x, x, x)
                return torch.nn.functional.dropout(x, training=self.training)

    tracers = [
        lambda layer: torch.export.export(layer, (x,), strict=False).module(),
        lambda layer: make_fx(layer)(x),
    ]
    if hasattr(torch.jit, "trace"):  # torch 2.16 has no TorchScript.
        tracers.append(lambda layer: torch.jit.trace(layer, x, check_trace=False))
    for trace in tracers:
        with pytest.raises(orthostrat.StrategyError, match="cannot be traced"):
            trace(Layer())
        assert trace(Layer().eval())(x).equal(x)
