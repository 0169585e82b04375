"""A ShardedOptimizer's entries resume training exactly, under any layout."""

import pytest
from support.torch_jobs import assert_equal, torch

import orthostrat
from orthostrat import Layout, OrthogonalStrategy, ParallelContext, Part, load_sharded, save_sharded
from orthostrat.torch import ShardedOptimizer

nn, optim = torch.nn, torch.optim

SHAPES = {"fused": (6, 3), "columns": (2, 5), "bias": (3,), "rare": (1, 2), "never": (2,)}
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
    generator = torch.Generator().manual_seed(10 * seed + list(SHAPES).index(name))
    return torch.randint(-8, 9, SHAPES[name], generator=generator) / 8


class Run:
    def __init__(self, strategy, kind, dtype=torch.float64, seed=0, context=None, **options):
        rank, self.strategy = orthostrat.get_rank(), strategy
        layout = getattr(strategy, "layout", strategy)
        coord, (stages, _, self.degree) = layout.coord(rank % layout.size), layout.degrees
        self.mp, self.dtype = coord.mp, dtype
        self.own = {
            name: nn.Parameter(self.cut(name, seed))
            for number, name in enumerate(SHAPES)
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
                entries[name] = Part(parameter, (0, self.mp * -(-5 // self.degree)), SHAPES[name])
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
    with pytest.raises(orthostrat.CheckpointError, match=r"nearest .*exp_avg\.order0231"):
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


@pytest.mark.ranks(2)
def test_one_dict_of_entries_serves_a_whole_run_and_bad_ones_are_refused(tmp_path):
    (strategy,) = make_strategies((1, 2, 1))
    check_entries_follow_the_state(tmp_path / "adam", strategy, optim.Adam, lr=0.01)
    check_entries_follow_the_state(tmp_path / "counting", strategy, Counting)
    check_names_and_refusals(orthostrat.get_group())
