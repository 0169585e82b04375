"""What takes a split model's entries: `clip_grad_norm_` and `ShardedOptimizer.entries`.

On any layout, both give the results of one process.
"""

import pytest
from support.torch_jobs import assert_equal, dist, torch

import orthostrat
from orthostrat import (
    CheckpointError,
    Layout,
    OrthogonalStrategy,
    ParallelContext,
    Part,
    load_sharded,
    save_sharded,
)
from orthostrat.torch import ShardedOptimizer, clip_grad_norm_
from orthostrat.torch._optimizer import clipping

nn, optim, assert_close = torch.nn, torch.optim, torch.testing.assert_close

SHAPES = {"embed": (5, 4), "fused": (9, 4), "norm": (4,), "last": (4, 7), "thin": (1, 2)}
PAIR = Layout({"dp": 2})


def whole_gradients(seed):
    generator = torch.Generator().manual_seed(seed)
    return {k: torch.randn(shape, generator=generator).double() for k, shape in SHAPES.items()}


def norm_of(tensors):
    return torch.cat([each.flatten() for each in tensors]).norm()


class Model:
    """The first stage ties "head" to "embed", and the last has it only as "head"."""

    def __init__(self, layout, dtype=torch.float64):
        coord = layout.coord(orthostrat.get_rank())
        stages, _, self.degree = layout.degrees
        self.mp, self.entries = coord.mp, {}
        names = ["embed", "fused", "thin"] * (coord.pp == 0)
        names += ["embed", "norm", "last"] * (coord.pp == stages - 1)
        self.own = {
            name: nn.Parameter(torch.zeros_like(self.cut(name, whole), dtype=dtype))
            for name, whole in whole_gradients(0).items()
            if name in names
        }
        own, entries = self.own, self.entries
        entries["head"] = own["embed"], ("mp", None)
        if coord.pp == 0:
            entries["embed"], entries["thin"] = entries["head"], (own["thin"], ["mp", None])
            entries |= {
                k: (v, ("mp", None)) for k, v in zip("qkv", own["fused"].chunk(3), strict=True)
            }
        if "last" in own:
            start = 0, self.mp * -(-7 // self.degree)
            entries |= {"norm": own["norm"], "last": Part(own["last"], start, (4, 7))}
        entries["frozen"] = nn.Parameter(torch.ones(3), requires_grad=False)

    def cut(self, name, whole):
        if name == "fused":
            return torch.cat([each.tensor_split(self.degree)[self.mp] for each in whole.chunk(3)])
        if name == "last":
            return whole.chunk(self.degree, 1)[self.mp].contiguous()
        return whole if name == "norm" else whole.tensor_split(self.degree)[self.mp]

    def backward(self, seed):
        for name, parameter in self.own.items():
            parameter.grad = self.cut(name, whole_gradients(seed)[name]).to(parameter, copy=True)


@pytest.mark.ranks(4)
def test_each_element_counts_once_on_any_layout(monkeypatch):
    planned, plan = [], clipping._choose_counted
    monkeypatch.setattr(clipping, "_choose_counted", lambda *a: planned.append(1) or plan(*a))
    for degrees in [(2, 1, 2), (1, 2, 2), (2, 2, 1), (1, 1, 4), (1, 4, 1)]:
        layout = Layout(zip(("pp", "dp", "mp"), degrees, strict=True))
        strategy, model = OrthogonalStrategy.from_layout(layout), Model(layout)
        dp, planned[:] = strategy.group("dp"), []
        for seed, most in enumerate([0.5, 1e3, 2]):
            model.backward(seed)
            whole = whole_gradients(seed)
            norm = clip_grad_norm_(model.entries, most, strategy)
            assert_close(norm, norm_of(whole.values()))
            for name, parameter in model.own.items():
                assert_close(
                    parameter.grad, model.cut(name, whole[name]) * min(1, most / (norm + 1e-6))
                )
        assert len(planned) == 1

        context = ParallelContext(optimizer_weight_shard_size=min(dp.nranks, 2))
        optimizer = ShardedOptimizer(
            model.own.values(), torch.optim.SGD, dp, context, op="sum", lr=1
        )
        for passes in (1, 2):
            for parameter in model.own.values():
                parameter.data.zero_()
            model.backward(dp.rank)
            whole = {k: sum(whole_gradients(n)[k] for n in range(dp.nranks)) for k in SHAPES}
            norm = clip_grad_norm_(model.entries, 0.5, strategy, optimizer=optimizer)
            assert_close(norm, norm_of(whole.values()))
            for parameter in model.own.values() if passes == 2 else ():
                parameter.grad *= 2  # The step has to reduce them again.
            optimizer.step()
            for name, parameter in model.own.items():
                assert_close(
                    parameter.data, model.cut(name, whole[name]) * -0.5 * passes / (norm + 1e-6)
                )
        assert len(planned) == 2
        optimizer.close()


def parameter_with(grad):
    parameter = nn.Parameter(torch.zeros(grad.shape, dtype=grad.dtype))
    parameter.grad = grad
    return parameter


def check_changing_entries(rank):
    a, b = (parameter_with(torch.tensor([value])) for value in (3.0, 4.0))
    for entries, expected in [
        ({"a": a}, 3),
        ({"a": a} | ({"b": b} if rank else {}), 5),
        ({"a": a}, 3),
        ({"b": b} if rank else {}, 4),
        ({"a": a} if rank else {}, 3),
        ({"b": b} if rank else {}, 4),
        ({}, 0),
        *(({f"a{n}": a}, 3) for n in range(20)),
    ]:
        assert clip_grad_norm_(entries, 100, PAIR) == expected


def check_kinds_of_gradients(rank):
    half = parameter_with(torch.full((4,), 300.0, dtype=torch.float16))
    sparse = parameter_with(
        torch.sparse_coo_tensor([[0, 0]], [400.0, 400.0], (3,), check_invariants=True)
    )
    columns = parameter_with(torch.tensor([[3j, 0], [0, 4]]))
    entries = {"half": half, "sparse": sparse, "unused": nn.Parameter(torch.ones(1))}
    assert_close(clip_grad_norm_(entries, 10, PAIR), torch.tensor(1000.0))
    assert (half.grad.tolist(), round(sparse.grad.to_dense()[0].item(), 3)) == ([3] * 4, 8)
    assert clip_grad_norm_({"left": columns[:, 0], "right": columns[:, 1]}, 1, PAIR) == 5
    assert_close(columns.grad, torch.tensor([[0.6j, 0], [0, 0.8]]))
    overflowed = parameter_with(torch.tensor([torch.inf if rank else 1.0]))
    assert clip_grad_norm_({"w": (overflowed, ("dp",))}, 1, PAIR) == torch.inf


def check_two_optimizers(rank):
    shared = parameter_with(torch.full((1, 2, 2, 2), 0.5).to(memory_format=torch.channels_last))
    shared.data = shared.data.to(memory_format=torch.channels_last)
    expert = parameter_with(torch.tensor([2.0]))
    optimizers = [
        ShardedOptimizer([shared], torch.optim.SGD, orthostrat.get_group(), op="sum", lr=1),
        ShardedOptimizer([expert], torch.optim.SGD, orthostrat.new_group([rank]), op="sum", lr=1),
    ]
    entries = {"shared": shared.detach(), "expert": (expert, ("dp",))}
    with pytest.raises(ValueError, match="a ShardedOptimizer holds 'shared'"):
        clip_grad_norm_(entries | {"shared": shared}, 2, PAIR)
    assert_close(clip_grad_norm_(entries, 2, PAIR, optimizer=optimizers), torch.tensor(4.0))
    for optimizer in optimizers:
        optimizer.step()
    assert_close((shared.data, expert.data), (torch.full((1, 2, 2, 2), -0.5), torch.tensor([-1.0])))


def check_refusals(rank):
    w = parameter_with(torch.ones(4))
    for odd, error, text in [
        ([w], TypeError, "must map names to entries"),
        ({"w": w.detach().numpy()}, TypeError, r"parameters\['w'\]: .* torch tensor"),
        ({"w": w * 1}, ValueError, "was computed from other tensors"),
        ({"w": w, "half": w[:2]}, ValueError, "'half' overlaps .*'w'"),
        ({"w": Part(w, (0,), (8,))}, CheckpointError, "'w' has the shape"),
        (
            {"w": w, "gap": Part(parameter_with(w.grad), (0,), (8,))},
            CheckpointError,
            "no rank holds",
        ),
    ]:
        assert clip_grad_norm_({"w": w}, 2.5, PAIR) == 2
        with pytest.raises(error, match=text):
            clip_grad_norm_(odd if rank else {"w": w}, 0.1, PAIR)
    with pytest.raises(ValueError, match=r"state_dict\(\) are detached"):
        clip_grad_norm_({"detached": w.detach()}, 0.1, PAIR)
    with pytest.raises(ValueError, match="different values as max_norm"):
        clip_grad_norm_({"new": w}, rank, PAIR)
    with pytest.raises(TypeError, match="must be a ShardedOptimizer, not SGD"):
        clip_grad_norm_({"w": w}, 0.1, PAIR, optimizer=torch.optim.SGD([w]))
    with pytest.raises(ValueError, match="max_norm must be at least 0, not -1"):
        clip_grad_norm_({"w": w}, -rank, PAIR)
    shard = parameter_with(torch.tensor([3.0 + rank]))
    for _ in range(2):
        with pytest.raises(
            orthostrat.MismatchError, match="'shard' has the norm 3 on rank 0, but 4 on rank 1"
        ):
            clip_grad_norm_({"w": w, "shard": shard}, 0.1, PAIR)
    noise = parameter_with(torch.tensor([1e-9 * rank]))
    assert clip_grad_norm_({"w": w, "noise": noise}, 2.5, PAIR) == 2
    assert w.grad.tolist() == [1] * 4


def check_dtensors(rank):
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

    dist.init_process_group("orthostrat")
    mesh, rows = dist.device_mesh.init_device_mesh("cpu", (2,)), torch.arange(6.0).view(3, 2)
    cut = nn.Parameter(distribute_tensor(torch.zeros(3, 2), mesh, [Shard(0)]))
    cut.grad = distribute_tensor(rows.clone(), mesh, [Shard(0)])
    summed = nn.Parameter(distribute_tensor(torch.zeros(1), mesh, [Replicate()]))
    summed.grad = DTensor.from_local(torch.tensor([1.0 + rank]), mesh, [Partial()])
    assert_close(clip_grad_norm_({"cut": cut, "summed": summed}, 4, PAIR), torch.tensor(8.0))
    assert_close(cut.grad.full_tensor(), rows / 2)
    assert_close(summed.grad.full_tensor(), torch.tensor([1.5]))
    dist.destroy_process_group()


@pytest.mark.ranks(2)
def test_unusual_entries_and_bad_ones():
    rank = orthostrat.get_group().rank
    check_changing_entries(rank)
    check_kinds_of_gradients(rank)
    check_two_optimizers(rank)
    check_refusals(rank)
    check_dtensors(rank)


@pytest.mark.usefixtures("no_job")
def test_one_process_and_a_rank_of_a_dry_job():
    w = parameter_with(torch.tensor([3.0, 4.0]))
    assert clip_grad_norm_({"w": w, "tied": w}, 1e3, Layout({"dp": 1})) == 5
    orthostrat.init("dry", rank=1, world_size=2)
    assert clip_grad_norm_({"w": (w, ("dp",))}, 1, PAIR) == 5
    assert_close(w.grad, torch.tensor([0.6, 0.8]))
    orthostrat.compare_replicas({"w": (w, ("dp",))}, PAIR)


# The optimizer's entries

TRAINED = {"fused": (6, 3), "columns": (2, 5), "bias": (3,), "rare": (1, 2), "never": (2,)}
ALONE = Layout({"pp": 1, "dp": 1, "mp": 1})


class Counting(optim.Optimizer):
    """It counts in Python, starts from the weights, and replaces its tensors in each step."""

    def __init__(self, params, lr=0.1, weight_decay=0):
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in (each for each in group["params"] if each.grad is not None):
                state = self.state[weight]
                state["count"] = state.get("count", 0) + 1
                state["anchor"] = state.get("anchor", weight) - group["lr"] * weight.grad
                weight.lerp_(state["anchor"], 1 / (1 + state["count"]))


def whole(name, seed):
    generator = torch.Generator().manual_seed(10 * seed + list(TRAINED).index(name))
    return torch.randint(-8, 9, TRAINED[name], generator=generator) / 8


class Run:
    def __init__(self, strategy, kind, dtype=torch.float64, seed=0, context=None, **options):
        rank, self.strategy = orthostrat.get_rank(), strategy
        layout = getattr(strategy, "layout", strategy)
        coord, (stages, _, self.degree) = layout.coord(rank % layout.size), layout.degrees
        self.mp, self.dtype = coord.mp, dtype
        self.own = {
            name: nn.Parameter(self.cut(name, seed))
            for number, name in enumerate(TRAINED)
            if number % stages == coord.pp
        }
        groups = [
            {"params": [p for p in self.own.values() if p.ndim > 1]},
            {"params": [p for p in self.own.values() if p.ndim == 1], "weight_decay": 0},
        ]
        dp = orthostrat.new_group([rank]) if strategy is ALONE else strategy.group("dp")
        self.optimizer = ShardedOptimizer(groups, kind, dp, context, op="avg", **options)

    def cut(self, name, seed):
        tensor = whole(name, seed).to(self.dtype)
        if name == "fused":
            return torch.cat([each.tensor_split(self.degree)[self.mp] for each in tensor.chunk(2)])
        if name == "columns":
            return tensor.chunk(self.degree, 1)[self.mp].contiguous()
        return tensor.tensor_split(self.degree)[self.mp].clone() if name == "rare" else tensor

    def entries(self):
        entries = {}
        for name, parameter in self.own.items():
            if name == "fused":
                gate, up = parameter.chunk(2)
                entries |= {"gate": (gate, ("mp", None)), "up": (up.detach(), ("mp", None))}
            elif name == "columns":
                entries[name] = Part(parameter, (0, self.mp * -(-5 // self.degree)), TRAINED[name])
            else:
                entries[name] = (parameter, ("mp", None)) if name == "rare" else parameter.detach()
        return entries | self.optimizer.entries(entries)

    def train(self, steps):
        for step in steps:
            for name, parameter in self.own.items():
                is_used = name != "never" and (name != "rare" or step >= 3)
                parameter.grad = self.cut(name, 1 + step) if is_used else None
            self.optimizer.step()
        return self


def check_resuming(folder, strategies, kind, **options):
    """Each run takes over from the one before it. The first saves before it has taken a step."""
    for number, strategy in enumerate(strategies):
        run = Run(strategy, kind, seed=10 * number, **options)
        state = run.entries()
        if number:
            load_sharded(folder, state, strategy)
            run.train(range(2 * number - 2, 2 * number))
        save_sharded(folder, run.entries() if number % 2 else state, strategy, sync_op=False).wait()
        run.optimizer.close()
    alone = Run(ALONE, kind, **options | {"context": None}).train(range(2 * number))
    for name, parameter in run.own.items():
        expected = alone.own[name].data
        assert name in ("rare", "never") or not torch.equal(expected, whole(name, 0).to(expected))
        torch.testing.assert_close(parameter.data, expected, rtol=1e-12, atol=1e-12)
    alone.optimizer.close()


def make_strategies(*degrees):
    layouts = (Layout(zip(("pp", "dp", "mp"), each, strict=True)) for each in degrees)
    return list(map(OrthogonalStrategy.from_layout, layouts))


@pytest.mark.ranks(4)
def test_training_resumes_under_other_layouts(tmp_path):
    strategies = make_strategies((2, 1, 2), (1, 2, 2), (1, 4, 1), (2, 2, 1))
    context = ParallelContext(optimizer_weight_shard_integrated_save=True)
    check_resuming(
        tmp_path / "half", strategies, optim.AdamW, dtype=torch.bfloat16, context=context, lr=0.1
    )
    check_resuming(tmp_path / "counting", strategies, Counting)


@pytest.mark.ranks(2)
def test_the_state_of_a_channels_last_weight_resumes_only_in_that_format(tmp_path):
    rank, (by_dp, by_mp) = orthostrat.get_rank(), make_strategies((1, 2, 1), (1, 1, 2))
    torch.manual_seed(0)
    start, *gradients = torch.randn(5, 3, 4, 3, 3, dtype=torch.float64)
    expected = nn.Parameter(start.clone())
    reference = optim.Adam([expected], 0.1)

    def resume(strategy, make_entry, memory_format=torch.channels_last):
        def cut(tensor):
            own = tensor.chunk(2, 1)[rank] if strategy is by_mp else tensor
            return own.clone(memory_format=memory_format)

        weight = nn.Parameter(cut(start))
        optimizer = ShardedOptimizer([weight], optim.Adam, strategy.group("dp"), op="avg", lr=0.1)
        state = {"w": make_entry(weight)}
        state |= optimizer.entries(state)
        if reference.state:
            load_sharded(tmp_path, state, strategy)
        expected.grad = gradients.pop()
        weight.grad = cut(expected.grad)
        optimizer.step()
        reference.step()
        torch.testing.assert_close(weight.data, cut(expected.data), rtol=1e-12, atol=1e-12)
        save_sharded(tmp_path, state, strategy)

    resume(by_dp, lambda weight: weight)
    resume(by_mp, lambda weight: (weight, (None, "mp", None, None)))
    resume(by_mp, lambda weight: Part(weight, (0, 2 * rank, 0, 0), start.shape))
    resume(by_dp, lambda weight: weight)
    with pytest.raises(orthostrat.CheckpointError, match=r"is exp_avg\.order0231"):
        resume(by_dp, lambda weight: weight, torch.contiguous_format)


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_each_of_torchs_optimizers_resumes(tmp_path):
    strategies = make_strategies((2, 1, 1), (1, 1, 2), (1, 2, 1), (1, 2, 1))
    names = "ASGD Adadelta Adagrad Adam Adamax NAdam RAdam RMSprop Rprop SGD"
    cases = [(name, {}) for name in names.split()] + [
        ("Adam", {"amsgrad": True, "fused": True}),
        ("AdamW", {"foreach": True, "weight_decay": 0.2}),
        ("SGD", {"momentum": 0.5, "dampening": 0.5}),
        ("Adagrad", {"initial_accumulator_value": 2.0}),
        ("RMSprop", {"centered": True, "momentum": 0.5}),
    ]
    for number, (name, options) in enumerate(cases):
        check_resuming(tmp_path / str(number), strategies, getattr(optim, name), **options)


def check_entries_follow_the_state(folder, strategy, kind, **options):
    run, plain = (Run(strategy, kind, torch.bfloat16, **options) for _ in range(2))
    state = run.entries()
    for each in (run, plain):
        for name, parameter in each.own.items():  # As when published weights are loaded.
            parameter.data.copy_(each.cut(name, 50))
    save_sharded(folder / "start", state, strategy)
    load_sharded(folder / "start", state, strategy)
    run.train(range(4)).optimizer.load_state_dict(plain.train(range(4)).optimizer.state_dict())
    assert_equal(run.own, plain.own)
    save_sharded(folder / "later", state, strategy)
    run.train(range(2))
    load_sharded(folder / "later", state, strategy)
    assert_equal(run.train([5]).own, plain.train([5]).own)
    for each in (run, plain):
        each.optimizer.state.clear()
    assert_equal(run.train([6]).own, plain.train([6]).own)
    load_sharded(folder / "start", state, strategy)
    assert_equal(
        run.train([1]).own, Run(strategy, kind, torch.bfloat16, 50, **options).train([1]).own
    )


class Shared(Counting):
    def step(self):
        self.param_groups[0]["step"] = self.param_groups[0].get("step", 0) + 1


class Listing(Counting):
    def step(self):
        self.state[self.param_groups[0]["params"][0]]["history"] = []


def check_names_and_refusals(world):
    def make(kind, *parameters):
        return ShardedOptimizer(parameters, kind, world, op="sum")

    w, late = nn.Parameter(torch.ones(4, 2)), nn.Parameter(torch.ones(9), requires_grad=False)
    optimizer = make(optim.AdamW, w, late)
    named = {"w": w, "tied": w, "late": late, "buffer": torch.ones(1)}
    keys = ["step", "exp_avg", "exp_avg_sq"]
    assert set(optimizer.entries(named)) == {
        f"{n}.optimizer.{k}" for n in ("w", "tied") for k in keys
    }
    late.requires_grad_()
    assert "late.optimizer.exp_avg" in optimizer.entries(named)
    for odd, error, text in [
        ([w], TypeError, "must map names to entries"),
        ({"late": late}, ValueError, r"no entry names parameter 0 of parameter group 0, of shape"),
        ({"w": w[1:], "late": late}, ValueError, "no entry names all of parameter 0"),
        (named | {"column": w[:, 0]}, ValueError, "'column' has gaps in memory"),
    ]:
        with pytest.raises(error, match=text):
            optimizer.entries(odd)
    for kind, text in [(Shared, "keeps 'step' outside"), (Listing, "keeps a list")]:
        with pytest.raises(ValueError, match=text):
            make(kind, w).entries(named)


def check_state_that_no_entry_names(world):
    w = nn.Parameter(torch.ones(4))
    w.grad = torch.ones(4)
    optimizer = ShardedOptimizer([w], optim.SGD, world, op="avg", lr=1.0)
    assert not optimizer.entries({"w": w})
    optimizer.step()
    optimizer.param_groups[0]["momentum"] = 0.5
    with pytest.raises(ValueError, match="has added 'momentum_buffer' to its state"):
        optimizer.step()
    assert "w.optimizer.momentum_buffer" in optimizer.entries({"w": w})
    optimizer.step()
    assert w.tolist() == [1 - 1 - 1 - 1.5] * 4


@pytest.mark.ranks(2)
def test_one_dict_of_entries_serves_a_whole_run_and_bad_ones_are_refused(tmp_path):
    (strategy,) = make_strategies((1, 2, 1))
    check_entries_follow_the_state(tmp_path / "adam", strategy, optim.Adam, lr=0.01)
    check_entries_follow_the_state(tmp_path / "counting", strategy, Counting)
    check_names_and_refusals(orthostrat.get_group())
    check_state_that_no_entry_names(orthostrat.get_group())


@pytest.mark.usefixtures("no_job")
def test_the_norm_of_a_large_gradient_is_accurate():
    values = torch.full((1, 3, 1 << 20), 0.1)
    expected = values.double().norm().item()
    for grad in (values, values.view(-1), values.view(3072, 1024).t()):
        norm = clip_grad_norm_({"w": parameter_with(grad)}, 1e9, Layout({"dp": 1}))
        assert norm.item() == pytest.approx(expected, rel=1e-4)
