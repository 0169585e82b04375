"""DataParallel, fleet, recomputation and the example, on `orthostrat.paddle`; and gradients."""

import contextlib
import copy
import inspect
import io
import pickle
import re
import runpy
import sys
import weakref

import numpy as np
import pytest
from support.paths import EXAMPLES
from support.processes import clean_environ, loopback_only, run_together

import orthostrat
from orthostrat import GradientSync, ParallelContext, ShardedParameters

paddle = pytest.importorskip("paddle", reason="paddlepaddle is not installed")

import paddle.distributed as dist  # noqa: E402
from paddle.distributed import fleet  # noqa: E402
from paddle.distributed.fleet.base import topology  # noqa: E402
from paddle.distributed.fleet.layers.mpu.random import get_rng_state_tracker  # noqa: E402
from paddle.distributed.fleet.recompute import recompute  # noqa: E402
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionLayer  # noqa: E402
from paddle.nn.functional import dropout  # noqa: E402
from support.paddle_jobs import dependable_new_group, start_paddle  # noqa: E402

from orthostrat.paddle import (  # noqa: E402
    CommunicateTopology,
    DPGroup,
    MPGroup,
    OrthogonalStrategy,
    RNGStatesTracker,
)

EXAMPLE = EXAMPLES / "train_paddle.py"


def assert_trained(output, title):
    assert title in output.splitlines()
    steps, parallel, alone = np.array(re.findall(r"^ *(\d+)  (\S+)  (\S+)$", output, re.M), float).T
    assert steps.tolist() == list(range(1, 31))
    np.testing.assert_allclose(parallel, alone, rtol=1e-5, equal_nan=False)
    assert parallel[-1] < parallel[0] / 4


def run_example(path):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(path, run_name="__main__")
    return output.getvalue()


@pytest.mark.parametrize(
    ("flags", "title"),
    [
        pytest.param([], "dp2 x pp2", marks=[pytest.mark.ranks(4, timeout=120), pytest.mark.slow]),
        pytest.param(
            ["--pp", "3"], "dp1 x pp3", marks=[pytest.mark.ranks(3, timeout=120), pytest.mark.slow]
        ),
    ],
)
def test_the_example_trains_alike_under_either_import(flags, title, tmp_path, monkeypatch):
    start_paddle()
    monkeypatch.setattr(sys, "argv", [EXAMPLE.name, *flags])
    source = EXAMPLE.read_text().split('"""', 2)
    imports = "\n".join(re.findall(r"from paddle\..*", source[1]))
    original = re.sub(r"from orthostrat\.paddle import .*", imports, source[2])
    assert "orthostrat" not in original
    (path := tmp_path / f"original_{dist.get_rank()}.py").write_text(original)
    output = run_example(str(EXAMPLE))
    with dependable_new_group():
        assert output == run_example(str(path))
    if dist.get_rank() == dist.get_world_size() - 1:
        assert_trained(output, title)


@pytest.mark.slow
def test_the_example_under_paddles_launcher(tmp_path):
    launcher = [sys.executable, "-m", "paddle.distributed.launch", "--nproc_per_node=2"]
    environ = clean_environ() | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    command = [*loopback_only(), *launcher, EXAMPLE, "--pp", "1"]
    (result,) = run_together([command], environ, tmp_path, timeout=120)
    assert result.returncode == 0, result.stdout + result.stderr
    assert_trained((tmp_path / "log" / "workerlog.1").read_text(), "dp2 x pp1")


def test_the_example_fails_on_wrong_losses():
    compare = runpy.run_path(str(EXAMPLE))["compare"]
    with pytest.raises(SystemExit, match="differ"):
        compare([5, 4.001], [5, 4])
    with pytest.raises(SystemExit, match="did not fall"):
        compare([5, 5], [5, 5])


def train_linear(wrap, rows):
    paddle.seed(0)
    layers = paddle.nn.Sequential(paddle.nn.Linear(4, 4), paddle.nn.Linear(4, 1))
    inputs = paddle.randn([8, 4])[rows]
    model, optimizer = wrap(layers, paddle.optimizer.AdamW(0.1, parameters=layers.parameters()))
    for _ in range(5):
        (model(inputs) - inputs.sum(1, keepdim=True)).square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()
    return np.concatenate([each.numpy().ravel() for each in layers.parameters()])


@pytest.mark.filterwarnings("ignore:Current global rank")
@pytest.mark.ranks(2, timeout=120)
def test_fleet_runs_on_our_topology_and_groups(monkeypatch):
    start_paddle()
    monkeypatch.setattr(topology, "CommunicateTopology", CommunicateTopology)
    settings, rank = fleet.DistributedStrategy(), dist.get_rank()
    settings.hybrid_configs = {"dp_degree": 2}
    with dependable_new_group():
        fleet.init(is_collective=True, strategy=settings)
    assert type(fleet.get_hybrid_communicate_group().topology()) is CommunicateTopology

    dp = DPGroup([[0, 1]])
    expected = train_linear(lambda *both: both, slice(None))
    for wrap in (
        lambda model, optimizer: (paddle.DataParallel(model, group=dp.group), optimizer),
        lambda model, opt: (fleet.distributed_model(model), fleet.distributed_optimizer(opt)),
    ):
        trained = train_linear(wrap, slice(4 * rank, 4 * rank + 4))
        np.testing.assert_allclose(
            trained, expected, rtol=1e-4, atol=1e-5, err_msg=inspect.getsource(wrap)
        )

    # A CPU build of Paddle can make its tensor-parallel layers, but lacks the kernels to run them.
    layers, group = fleet.meta_parallel, MPGroup([[0, 1]]).group
    get_rng_state_tracker().reset()
    get_rng_state_tracker().add("model_parallel_rng", rank)
    assert layers.ColumnParallelLinear(4, 6, mp_group=group).weight.shape == [4, 3]
    assert layers.RowParallelLinear(4, 6, mp_group=group).weight.shape == [2, 6]
    assert layers.VocabParallelEmbedding(8, 4, mp_group=group).vocab_start_index == 4 * rank


def masks(tracker):
    ones = paddle.ones([64])
    with tracker.rng_state("local"):
        inside = dropout(ones).tolist()
    return inside, dropout(ones).tolist()


class Noisy(paddle.nn.Layer):
    """Draws from the default stream, from ours and from fleet's."""

    def __init__(self, tracker):
        super().__init__()
        self.tracker = tracker

    def forward(self, x):
        x = x + dropout(x.sin())
        with self.tracker.rng_state("local"):
            x = x + dropout(x.sin())
        with get_rng_state_tracker().rng_state():
            return x + dropout(x.sin())


def gradients_and_next_masks(tracker, run):
    """Both forward passes come first, as in a pipeline, so that the streams have moved on."""
    layers = [Noisy(tracker) for _ in range(3)]
    inputs = [paddle.linspace(0, end, 64) for end in (1, 2)]
    for x in inputs:
        x.stop_gradient = False
    for y in [run(layers, x) for x in inputs]:
        y.sum().backward()
    return [x.grad.tolist() for x in inputs], masks(tracker)


def chained(call):
    def run(layers, x):
        for layer in layers:
            x = call(layer, x)
        return x

    return run


def in_a_block(call):
    def run(layers, x):
        with layers[0].tracker.rng_state("local"):
            return call(lambda x: dropout(x.sin()), x)

    return run


def check_recomputation(tracker):
    def outcome(run):
        paddle.set_rng_state(start[0])
        get_rng_state_tracker().set_states_tracker(start[1])
        tracker.set_states_tracker(start[2])
        return gradients_and_next_masks(tracker, run)

    def plainly(function, x):
        return function(x)

    start = paddle.get_rng_state(), dict(get_rng_state_tracker().get_states_tracker())
    start += (tracker.get_states_tracker(),)
    expected = outcome(chained(plainly))
    for run in (
        chained(recompute),
        chained(lambda layer, x: recompute(layer, x, use_reentrant=False)),
        chained(lambda layer, x: recompute(lambda x: recompute(layer, x), x)),
    ):
        assert outcome(run) == expected, inspect.getsource(run)
    assert outcome(in_a_block(recompute)) == outcome(in_a_block(plainly))


@pytest.mark.ranks(2, timeout=120)
def test_dropout_differs_inside_a_tensor_parallel_region_and_agrees_outside(tmp_path):
    start_paddle()
    strategy, rank = OrthogonalStrategy([("mp", 2, MPGroup)]), dist.get_rank()
    mp, file = strategy.strategy_group("mp"), str(tmp_path / f"{rank}.pdstates")
    tracker = mp.get_random_states_tracker()
    paddle.seed(7)
    mp.add_random_seed("local", strategy.layout.seed(7, rank, "mp"))
    get_rng_state_tracker().add("model_parallel_rng", 8 + rank)

    def assert_only_the_inside_differs(inside, outside):
        dist.all_gather_object(both := [], (inside, outside), mp.group)
        assert (both[0][0] == both[1][0], both[0][1] == both[1][1]) == (False, True)

    assert_only_the_inside_differs(*masks(tracker))
    check_recomputation(tracker)
    assert_only_the_inside_differs(*masks(tracker))

    ours, fleets = tracker.get_states_tracker(), get_rng_state_tracker().get_states_tracker()
    paddle.save({"default": paddle.get_rng_state(), "fleet": fleets, "ours": ours}, file)
    expected, loaded, resumed = masks(tracker), paddle.load(file), RNGStatesTracker()
    assert expected[0] != masks(tracker)[0]
    resumed.add("local", 0)
    resumed.set_states_tracker(loaded["ours"])
    paddle.set_rng_state(loaded["default"])
    assert masks(resumed) == expected
    assert_only_the_inside_differs(*masks(resumed))


def test_a_checkpoint_of_fleets_tracker_holds_nothing_of_ours():
    (tracker := RNGStatesTracker()).add("local", 1)
    states = get_rng_state_tracker().get_states_tracker()
    assert b"orthostrat" not in pickle.dumps(states)
    first = masks(tracker)[0]
    get_rng_state_tracker().set_states_tracker(copy.deepcopy(states))
    assert masks(tracker)[0] != first
    get_rng_state_tracker().set_states_tracker(states)
    assert masks(tracker)[0] == first
    alive = weakref.ref(tracker)
    del tracker, states
    assert alive() is None


@pytest.mark.ranks(1, timeout=120)
def test_the_trackers_of_the_c_classes_recompute_too():
    mp = orthostrat.MPGroup([[0]])
    mp.add_random_seed("local", 1)
    get_rng_state_tracker().add("model_parallel_rng", 2)
    check_recomputation(mp.get_random_states_tracker())


def four_layers(seed=0):
    paddle.seed(seed)
    return paddle.nn.LayerList(paddle.nn.Linear(3, 3) for _ in range(4))


def loss_of(model, rank):
    """Only rank 1 uses the third layer, and none the last."""
    y = model[1](model[0](paddle.full([2, 3], rank + 1.0)))
    return (model[2](y) if rank else y).square().mean()


def assert_close(found, expected):
    for one, other in zip(found, expected, strict=True):
        assert (one is None) == (other is None)
        if one is not None:
            np.testing.assert_allclose(one.numpy(), other.numpy(), rtol=1e-5, atol=1e-6)


@pytest.mark.filterwarnings("ignore:When training")
@pytest.mark.ranks(2)
def test_unused_unfrozen_and_differing_parameters():
    world = orthostrat.get_group()
    model, alone = four_layers(seed=world.rank), four_layers()
    model[0].bias.stop_gradient = alone[0].bias.stop_gradient = True
    sync = GradientSync(model.parameters(), world, op="sum")
    optimizers = [paddle.optimizer.AdamW(0.1, parameters=m.parameters()) for m in (model, alone)]
    for _ in range(3):
        loss_of(model, world.rank).backward()
        assert sync.finish()
        (loss_of(alone, 0) + loss_of(alone, 1)).backward()
        assert_close(*([p.grad for p in each.parameters()] for each in (model, alone)))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.clear_grad()
        model[0].bias.stop_gradient = alone[0].bias.stop_gradient = False
    assert_close(model.parameters(), alone.parameters())
    assert_close(model[3].parameters(), four_layers()[3].parameters())

    # BatchNorm's statistics are parameters, and differ by the time that the weights are compared.
    norm, first = paddle.nn.BatchNorm1D(3), paddle.nn.BatchNorm1D(3)
    sync = GradientSync(
        norm.parameters(), world, ParallelContext(parameter_broadcast=False), op="sum"
    )
    norm(paddle.eye(3) + world.rank).sum().backward()
    first(paddle.eye(3))
    sync.finish()
    assert_close(norm.parameters(), first.parameters())


@pytest.mark.ranks(2)
def test_main_grad_and_listed_gradients():
    world, alone = orthostrat.get_group(), four_layers()
    (loss_of(alone, 0) + loss_of(alone, 1)).backward()
    expected = [parameter.grad for parameter in alone.parameters()]
    flat = np.concatenate([g.numpy().ravel() for g in expected[:6]] + [np.zeros(12)])

    for is_mixed in (True, False):
        model = four_layers()
        if is_mixed:
            MixPrecisionLayer(model, "bfloat16")
        params = model.parameters()
        sharded = ShardedParameters(params, [each.grad for each in params], world, op="sum")
        sync = GradientSync(params, world, op="sum")
        loss_of(model, world.rank).backward()
        sharded.reduce()
        sync.finish()
        assert_close([p.main_grad if is_mixed else p.grad for p in params], expected)
        shard = np.from_dlpack(sharded.grad_shard)
        np.testing.assert_allclose(shard, np.split(flat, 2)[world.rank], rtol=1e-5, atol=1e-6)
        assert sharded.unused == [6, 7]

    # The gradient of a 16-bit weight is float32.
    weight = paddle.create_parameter([2], "float32")
    weight._to(dtype="bfloat16")
    weight.main_grad = None
    sync = GradientSync([weight], world, op="sum")
    weight.main_grad = paddle.full([2], 1.001) if world.rank else None
    sync.finish()
    assert_close([weight.main_grad], [paddle.full([2], 1.001)])

    model = four_layers()
    loss_of(model, world.rank).backward()
    sync = GradientSync([each.grad for each in model[0].parameters()], world, op="sum")
    sync.finish()
    assert_close([each.grad for each in model[0].parameters()], expected[:2])
    model.clear_gradients(set_to_zero=False)
    loss_of(model, world.rank).backward()
    with pytest.raises(ValueError, match="has since been replaced"):
        sync.finish()

    # Paddle frees the listed gradient's memory, and may give it to the next gradient.
    memory, weight = paddle.ones([2]), paddle.create_parameter([2], "float32")
    weight.main_grad = paddle.from_dlpack(memory)
    sync = GradientSync(listed := [weight.main_grad], world, op="sum")
    sync.finish()
    listed[0]._clear_data()
    weight.main_grad = memory
    with pytest.raises(ValueError, match="has since been replaced"):
        sync.finish()
