"""`orthostrat.torch.Pipeline` against one process, alone and with data parallelism."""

import contextlib
import itertools
import weakref

import pytest
from support.jobs import build_strategy, fails, sync_ranks
from support.torch_jobs import device_fixture, on_devices, torch  # noqa: F401

import orthostrat
from orthostrat import GradientSync, MismatchError, ParallelContext, PeerLostError, PPGroup
from orthostrat.torch import Pipeline, ShardedOptimizer, sync_gradients

nn, mse_loss = torch.nn, torch.nn.functional.mse_loss


def pipeline_group():
    return build_strategy(pp=orthostrat.get_world_size()).strategy_group("pp")


def make_pieces(count):
    """Each but the first begins by changing its input in place."""
    torch.manual_seed(0)
    linears = [nn.Linear(2 + i % 2, 2 + (i + 1) % 2, dtype=torch.float64) for i in range(count)]
    return [linears[0], *(nn.Sequential(nn.ELU(inplace=True), each) for each in linears[1:])]


def make_batches(count, pieces, seed=0):
    torch.manual_seed(seed)
    shapes = [(1 + i % 3, 1 + i % 2) for i in range(count)]
    widths = 2, 2 + pieces % 2
    return [[torch.randn(*shape, w, dtype=torch.float64) for shape in shapes] for w in widths]


def step_alone(pieces, inputs, targets, loss=mse_loss):
    losses = []
    for x, target in zip(inputs, targets, strict=True):
        for piece in pieces:
            is_spread = isinstance(x, tuple) and not isinstance(piece, nn.Sequential)
            x = piece(*x) if is_spread else piece(x)
        losses.append(loss(x, target))
    mean = torch.stack(losses).mean()
    mean.backward()
    return mean.detach()


def own(pieces, pp):
    return pieces[pp.stage :: pp.world_size]


def gradients(pieces):
    return [weight.grad for piece in pieces for weight in piece.parameters()]


def check_step(pp, make, inputs, targets, loss=mse_loss, **options):
    pieces, alone = make(), make()
    pipeline = Pipeline(own(pieces, pp), pp, loss, **options)
    expected, nothing = step_alone(alone, inputs, targets, loss), [None] * len(inputs)
    given = inputs if pp.is_first_stage else nothing, targets if pp.is_last_stage else nothing
    torch.testing.assert_close(pipeline.evaluate(*given), expected)
    assert not any(each is not None for each in gradients(pieces))
    mean = pipeline.step(*given)
    torch.testing.assert_close(mean, expected)
    assert not mean.requires_grad
    torch.testing.assert_close(gradients(own(pieces, pp)), gradients(own(alone, pp)))


@on_devices(1, 2, 3, 4, slow=[1, 2, 3, 4])
def test_every_small_schedule_gives_the_gradients_of_one_process(device):
    pp = pipeline_group()
    for kind, count, chunks in itertools.product(("1f1b", "gpipe"), range(1, 10), range(1, 4)):
        pieces = pp.world_size * chunks
        batches = make_batches(count, pieces)
        check_step(pp, lambda pieces=pieces: make_pieces(pieces), *batches, schedule=kind)


class Split(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.unused = nn.Linear(2, 3), nn.Linear(2, 3)

    def forward(self, x, lengths):
        hidden = self.used(x)
        return hidden.transpose(0, 1), (x > 0).float(), lengths.cpu(), None, self.unused(x), hidden


class Mix(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(2.0))

    def forward(self, hidden, mask, lengths, nothing, unused, skip):
        assert not mask.requires_grad
        assert lengths.is_cpu
        assert nothing is None
        return (hidden.transpose(0, 1) * mask.sum() * self.scale * int(lengths), skip)


class Backwards(nn.ModuleList):
    def forward(self, x):
        return self[0](self[1](x))


class Sum(nn.Module):
    def forward(self, both):
        return both[0].sum() + both[1].square().sum(), "for the loss"


@on_devices(3)
def test_tuples_frozen_stages_and_chunks_behave_as_in_one_process(device):
    def make(frozen=0):
        torch.manual_seed(0)
        pieces = [Split(), Mix(), nn.Sequential(Sum())]
        nn.ModuleList(pieces[:frozen]).requires_grad_(False)
        return pieces

    def loss(output, target):
        return output[0].new_zeros(()) if target == "ignored" else output[0].tanh() + output[0]

    pp = pipeline_group()
    torch.manual_seed(1)
    inputs = [(torch.randn(rows, 4, 2), torch.tensor(rows)) for rows in (1, 3, 0, 2)]
    targets = ["", "ignored", "", ""]
    check_step(pp, make, inputs, targets, loss)
    check_step(pp, lambda: make(frozen=1), inputs, targets, loss)
    check_step(pp, lambda: make_pieces(6), *make_batches(4, 6))
    pieces, batches = make_pieces(6), make_batches(2, 6)
    stage = Backwards([pieces[2 * pp.stage + 1], pieces[2 * pp.stage]])
    mean = Pipeline(stage, pp, mse_loss).evaluate(*batches)
    torch.testing.assert_close(mean, step_alone(pieces, *batches))


@pytest.mark.ranks(2)
def test_types_autocast_accumulation_and_memory(world):
    pp, (inputs, targets) = PPGroup([[1, 0]]), make_batches(3, 2)
    low = [[each.bfloat16() for each in batch] for batch in (inputs, targets)]
    stage = own(make_pieces(2), pp)[0].bfloat16()
    mean = Pipeline(stage, pp, mse_loss).step(*low)
    assert (mean.dtype, mean.shape) == (torch.bfloat16, ())
    assert len(set(world.all_gather_object(mean.item()))) == 1

    stage, outputs, states = own(make_pieces(2), pp)[0], [], []

    def on_output(module, args, output):
        states.append(sum(each() is not None for each in outputs))
        outputs.append(weakref.ref(output.untyped_storage()))
        output.register_hook(lambda _: states.append(torch.is_autocast_enabled("cpu")))

    stage.register_forward_hook(on_output)
    pipeline = Pipeline(stage, pp, lambda y, _: y.sum(), schedule="gpipe")
    with torch.no_grad(), torch.autocast("cpu"):
        pipeline.step(inputs, targets)
    assert states == [0] * 3 + [False] * 3
    once = [each.clone() for each in gradients([stage])]
    pipeline.step(inputs, targets)
    torch.testing.assert_close(gradients([stage]), [2 * each for each in once])


def train(pieces, optimizer, step, finish=lambda: None):
    for number in range(3):
        optimizer.zero_grad(set_to_none=number == 0)
        step(number)
        finish()
        optimizer.step()
    return [weight.detach() for piece in pieces for weight in piece.parameters()]


@on_devices(4, gpu_size=4)
@pytest.mark.parametrize(
    ("kind", "count"),
    [("1f1b", 2), *(pytest.param(*c, marks=pytest.mark.slow) for c in [("1f1b", 1), ("gpipe", 2)])],
)
def test_data_parallelism_gives_the_weights_of_one_process(device, kind, count):
    strategy = build_strategy(pp=2, dp=2)
    pp, dp = strategy.strategy_group("pp"), strategy.group("dp")
    for way in ("hooks", "forced", "per chunk", "fused", "plain", "sharded"):
        alone, chunks = make_pieces(2 * count), own(make_pieces(2 * count), pp)
        stage, syncs = nn.ModuleList(chunks), []
        optimizer = torch.optim.Adam(stage.parameters(), 0.1)
        if way == "sharded":
            optimizer = ShardedOptimizer(stage.parameters(), torch.optim.Adam, dp, op="avg", lr=0.1)
        elif way == "plain":
            syncs = [GradientSync(stage.parameters(), dp, op="avg")]
        else:
            context = ParallelContext(enable_all_reduce_fusion=way == "fused")
            modules = chunks if way == "per chunk" else [stage]
            syncs = [sync_gradients(each, dp, context, op="avg") for each in modules]
        pipeline = Pipeline(stage, pp, mse_loss, schedule=kind)

        def step(number, pipeline=pipeline):
            pipeline.step(*(each[dp.rank :: 2] for each in make_batches(6, 2, number)))

        def finish(syncs=syncs, way=way):
            assert all(sync.finish(force=way == "forced") for sync in syncs)

        def step_whole(number, alone=alone):
            step_alone(alone, *make_batches(6, 2, number))

        whole = torch.optim.Adam(nn.ModuleList(alone).parameters(), 0.1)
        expected = train(own(alone, pp), whole, step_whole)
        torch.testing.assert_close(train(chunks, optimizer, step, finish), expected)
        for each in syncs or [optimizer]:
            each.close()


@pytest.mark.ranks(2)
def test_reductions_overlap_with_the_last_pass_and_a_shared_weight_is_reduced_once(world):
    def make():
        pieces = make_pieces(4)
        pieces[2][1].weight = pieces[0].weight
        return pieces

    pp, pieces, alone, events = PPGroup([[0], [1]]), make(), make(), []
    sync = sync_gradients(nn.ModuleList(pieces), world, op="sum")
    sync.ready = lambda index, ready=sync.ready: (events.append(index), ready(index))
    pieces[0].register_forward_hook(
        lambda _, x, y: y.register_hook(lambda _: events.append("chunk 0")) and None
    )
    pipeline = Pipeline(pieces, pp, mse_loss)
    for early in [[], [2, 3, 4, 5, 6]]:
        events.clear()
        pipeline.step(*make_batches(2, 4, world.rank))
        assert events[: len(early) + 2] == ["chunk 0", *early, "chunk 0"]
        assert sorted(events[1:], key=str) == [*range(7), "chunk 0"]
        assert sync.finish()
        for rank in range(2):
            step_alone(alone, *make_batches(2, 4, rank))
        torch.testing.assert_close(gradients(pieces), gradients(alone))
    pipeline.step(*make_batches(2, 4))
    with pytest.raises(ValueError, match=r"finished twice.*; call finish"):
        pipeline.step(*make_batches(2, 4))
    with contextlib.suppress(RuntimeError):  # The second step has changed what was being reduced.
        sync.finish()


@pytest.mark.ranks(2)
def test_bad_input_is_named_on_every_stage(device):
    pp, (inputs, targets) = pipeline_group(), make_batches(4, 2)
    stage = own(make_pieces(2), pp)[0]
    pipeline, count = Pipeline(stage, pp, mse_loss), 4 - pp.stage
    text = "number of micro-batches: stage 0 has 4; stage 1 has 3"
    fails(MismatchError, text, [0, 1], pipeline.step, inputs[:count], targets[:count])
    call = pipeline.evaluate if pp.stage else pipeline.step
    fails(MismatchError, "whether to run backward passes", [0, 1], call, inputs, targets)

    def on_one_stage(number, call, error, text, remote):
        if pp.stage == number:
            with pytest.raises(error, match=text):
                call()
        else:
            text = rf"stage {number} \(rank {number}\) .* {error.__name__}: {text}"
            fails(remote, text, [number], pipeline.step, inputs, targets)
        sync_ranks()

    for call, error, text in [
        (lambda: pipeline.step(inputs[0], targets), TypeError, "inputs must be a list of micro"),
        (lambda: pipeline.step(inputs, None), TypeError, r"targets must .* \[None\] \* n"),
        (lambda: pipeline.step(inputs, targets[1:]), ValueError, "inputs .* but have 4 and 3"),
        (lambda: pipeline.step([], []), ValueError, "inputs .* at least one"),
        (torch.inference_mode()(lambda: pipeline.step(inputs, targets)), RuntimeError, "step comp"),
    ]:
        on_one_stage(0, call, error, text, MismatchError)
    assert gradients([stage]) == [None, None]

    class Lists(nn.Module):
        def forward(self, x):
            return [x]

    for number, module, loss, error, text in [
        (0, Lists(), mse_loss, TypeError, "a chunk must return a tensor, .* returned a list"),
        (1, stage, lambda y, _: 1.0, TypeError, "loss must return a tensor, not a float"),
        (1, stage, lambda y, _: y, ValueError, r"loss must return one .* shape \(1, 1, 2\)"),
        (1, stage, lambda y, _: y.sum().detach(), RuntimeError, "no micro-batch's loss depends"),
    ]:
        pipeline = Pipeline(module if pp.stage == number else stage, pipeline_group(), loss)
        on_one_stage(number, lambda p=pipeline: p.step(inputs, targets), error, text, PeerLostError)

    wrapped = nn.parallel.DistributedDataParallel(nn.Linear(1, 1))
    for call, error, text in [
        (lambda: Pipeline(stage, pp.group, mse_loss), TypeError, "pp must be a PPGroup"),
        (lambda: Pipeline([], pp, mse_loss), ValueError, "at least one chunk"),
        (lambda: Pipeline([stage, len], pp, mse_loss), TypeError, "must be a torch.nn.Module"),
        (lambda: Pipeline(stage, PPGroup([[0], [1]]), None), TypeError, "loss must be a function"),
        (lambda: Pipeline(stage, pp, nn.MSELoss), TypeError, r"pass MSELoss\(\) instead"),
        (lambda: Pipeline(stage, pp, mse_loss, schedule="v"), ValueError, "or 'gpipe', not 'v'"),
        (lambda: Pipeline(wrapped, pp, mse_loss), TypeError, "use sync_gradients or Sharded"),
    ]:
        with pytest.raises(error, match=text):
            call()


class Checkpointed(nn.Module):
    def __init__(self, inner, is_reentrant):
        super().__init__()
        self.inner, self.is_reentrant = inner, is_reentrant

    def forward(self, x):
        is_reentrant = self.is_reentrant and x.requires_grad
        checkpoint = torch.utils.checkpoint.checkpoint
        return checkpoint(lambda x: self.inner(x.clone()), x, use_reentrant=is_reentrant)


@pytest.mark.slow
@pytest.mark.ranks(2)
@pytest.mark.parametrize("way", ["checkpoint", "reentrant", "compiled"])
def test_chunks_may_be_recomputed_or_compiled(world, way):
    def wrap(piece):
        if way == "compiled":
            return torch.compile(piece, backend="aot_eager")
        return Checkpointed(piece, way == "reentrant")

    check_step(pipeline_group(), lambda: list(map(wrap, make_pieces(4))), *make_batches(3, 4))


@pytest.mark.slow
@pytest.mark.ranks(4)
def test_chunks_may_be_sharded_by_fsdp2(device):
    from torch.distributed.fsdp import fully_shard

    strategy = build_strategy(pp=2, dp=2)
    pp, dp = strategy.strategy_group("pp"), strategy.group("dp")
    mesh = orthostrat.torch.device_mesh(strategy.layout, "cpu")["dp"]
    alone = [Checkpointed(piece, False) for piece in make_pieces(4)]
    chunks = [fully_shard(Checkpointed(each, False), mesh=mesh) for each in own(make_pieces(4), pp)]
    Pipeline(chunks, pp, mse_loss).step(*(each[dp.rank :: 2] for each in make_batches(6, 4)))
    step_alone(alone, *make_batches(6, 4))
    whole = [each.full_tensor() for each in gradients(chunks)]
    torch.testing.assert_close(whole, gradients(own(alone, pp)))


class Signs(nn.Linear):
    def forward(self, x):
        return super().forward(x.sgn())


def step_both(model, stage, pp):
    batches = [torch.randn(4, 4) for _ in range(3)]
    expected = torch.stack([mse_loss(model(x), x) for x in batches]).mean()
    expected.backward()
    torch.testing.assert_close(Pipeline(stage, pp, mse_loss).step(batches, batches), expected)


def make_model(*makers):
    torch.manual_seed(0)
    return nn.Sequential(*(make(4, 4) for make in makers))


@pytest.mark.ranks(2)
def test_a_gradient_that_autograd_knows_to_be_zero_is_sent(device):
    pp = pipeline_group()
    model, stage = make_model(nn.Linear, Signs), make_model(nn.Linear, Signs)[pp.stage]
    step_both(model, stage, pp)
    torch.testing.assert_close(stage.weight.grad, model[pp.stage].weight.grad)


@pytest.mark.slow
@pytest.mark.ranks(4)
def test_stages_may_use_the_tensor_parallelism_of_torch(device):
    from torch.distributed.tensor import parallel

    def make_mlp(inputs, outputs):
        return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs))

    strategy = build_strategy(pp=2, mp=2)
    pp = strategy.strategy_group("pp")
    mesh = orthostrat.torch.device_mesh(strategy.layout, "cpu")["mp"]
    model, stage = make_model(make_mlp, make_mlp), make_model(make_mlp, make_mlp)[pp.stage]
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    step_both(model, parallel.parallelize_module(stage, mesh, plan), pp)
    whole = [each.grad.full_tensor() for each in stage.parameters()]
    torch.testing.assert_close(whole, [each.grad for each in model[pp.stage].parameters()])


@pytest.mark.ranks(1)
def test_each_step_under_autocast_reads_the_current_weights(world):
    stage, ones = nn.Linear(1, 1, bias=False), [torch.ones(1, 1)]
    pipeline = Pipeline(stage, PPGroup([[0]]), lambda y, _: y.sum())
    with torch.autocast("cpu"):
        for weight in (1.0, 2.0):
            nn.init.constant_(stage.weight, weight)
            assert pipeline.evaluate(ones, ones) == weight
            assert pipeline.step(ones, ones) == weight
    assert stage.weight.grad == 2


@pytest.mark.ranks(2)
def test_only_a_scaler_that_sees_every_stage_may_step(device):
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

    pp = pipeline_group()

    def step(scaler, first_weight, second_weight):
        stage, ones = nn.Linear(1, 1, bias=False), [torch.ones(1, 1)]
        nn.init.constant_(stage.weight, (first_weight, second_weight)[pp.stage])
        scaler.scale(torch.ones(()))
        pipeline = Pipeline(stage, pp, lambda y, _: scaler.scale(y.sum()))
        pipeline.step(ones, ones)
        scaler.step(torch.optim.SGD(stage.parameters(), lr=1))
        scaler.update()
        return stage.weight.item(), scaler.get_scale()

    with pytest.raises(RuntimeError, match="sees only its own stage's overflows"):
        step(torch.amp.GradScaler("cpu"), 2, 3)
    stepped = (2 - 3, 3 - 2)[pp.stage]
    assert step(torch.amp.GradScaler("cpu", enabled=False), 2, 3) == (stepped, 1)
    assert step(ShardedGradScaler("cpu", init_scale=4), 2, 3) == (stepped, 4)
    # Only the first stage's gradient overflows.
    assert step(ShardedGradScaler("cpu", init_scale=4), 2, 2.0**127) == ((2, 2.0**127)[pp.stage], 2)
