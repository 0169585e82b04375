"""The searches, against brute force, and under auto_parallel."""

import contextlib
import itertools
import math
import pickle
import random
from dataclasses import replace

import numpy as np
import pytest
from pytest import approx  # noqa: PT013
from support.models import DEEPSEEK, GPT3, LLAMA, MIXTRAL

import orthostrat
from orthostrat import (
    Cluster,
    Layout,
    Model,
    NothingFitsError,
    ParallelContext,
    PPGroup,
    StrategyError,
    estimate,
    plan,
)

pytestmark = pytest.mark.usefixtures("no_job")

EXACT, GREEDY = SEARCHES = ("dynamic_programming", "recursive_programming")
ORDERS = list(itertools.permutations(("pp", "dp", "mp")))


def divisors(number):
    return [each for each in range(1, number + 1) if number % each == 0]


def cuts(layers, stages):
    for inner in itertools.combinations(range(1, layers), stages - 1):
        yield [stop - start for start, stop in itertools.pairwise((0, *inner, layers))]


def is_searched(cut, chunks, layers):
    """Interleaved stages have equal chunks, but for one in each stage or for those at the ends."""
    size = -(-layers // (len(cut) * chunks))
    lacking = [size * chunks - each for each in cut]
    if chunks == 1 or (min(lacking) >= 0 and max(lacking) <= size and not any(lacking[1:-1])):
        return True
    extra = layers % len(cut)
    even = [layers // len(cut) + (0 < later <= extra) for later in reversed(range(len(cut)))]
    return cut == even and max(cut) == size * chunks


def every_plan(model, cluster, batch, **fixed):
    """Only `estimate` says what is possible, and the manual what is searched."""
    framework = fixed.pop("framework", None)
    for dp, cp, mp, pp in itertools.product(divisors(cluster.devices), repeat=4):
        if dp * cp * mp * pp != cluster.devices or (cp > 1 and model.seq_len < 1024 * cp):
            continue
        folds = [(1, 1)]
        if model.experts:
            pairs = itertools.product(divisors(model.experts), divisors(dp * cp * mp))
            folds = [(ep, etp) for ep, etp in pairs if dp * cp * mp % (ep * etp) == 0]
        options = {
            "order": ORDERS,
            "micro_batch": divisors(batch // dp),
            "recompute": ("none", "selective", "full"),
            "sequence_parallel": (False, True) if mp > 1 else [False],
            "sharding": divisors(dp * cp),
            "sharding_stage": (1, 2, 3) if pp == 1 else [1],
        } | {name: [value] for name, value in fixed.items()}
        stages = [
            {"interleave": chunks, "stage_layers": cut}
            for chunks in (range(1, model.layers) if pp > 1 else [1])
            for cut in cuts(model.layers, pp)
            if is_searched(cut, chunks, model.layers)
        ]
        for (ep, etp), stage, *values in itertools.product(folds, stages, *options.values()):
            choices = dict(zip(options, values, strict=True)) | stage | {"ep": ep, "etp": etp}
            with contextlib.suppress(StrategyError):
                each = estimate(
                    model, cluster, global_batch=batch, dp=dp, cp=cp, mp=mp, pp=pp, **choices
                )
                may_cross = fixed.get("order", ["mp"])[-1] != "mp"
                if (may_cross or not each.crosses_hosts["mp"]) and not each.crosses_hosts.get(
                    "etp"
                ):
                    if framework:
                        each.arguments(framework)
                    yield each


def random_problem(seed):
    pick = random.Random(seed).choice
    hidden = pick([768, 3072])
    model = Model(
        family=pick(["gpt", "llama"]),
        layers=pick([4, 5, 6, 7]),
        hidden=hidden,
        heads=12,
        kv_heads=pick([3, 4, 12]),
        ffn_hidden=4 * hidden,
        seq_len=pick([510, 4096]),
        vocab=pick([1001, 50000, 250000]),
    )
    cluster = Cluster(
        device="a100-80gb",
        devices=pick([3, 4, 6]),
        per_host=pick([2, 3, 8]),
        network_gbps=pick([10, 800]),
    )
    return model, cluster, pick([6, 12]), {"overlap_gradients": pick([False, True])}


def random_current_problem(seed):
    pick = random.Random(seed).choice
    sizes = {
        "layers": pick([4, 5, 7]),
        "seq_len": pick([512, 4096]),
        "dense_layers": pick([0, 1, 3]),
    }
    sizes |= {"experts": pick([4, 6]), "experts_per_token": 2, "mtp_layers": pick([0, 1])}
    sizes |= {"ffn_hidden": pick([1024, 65536]), "vocab": pick([1000, 129280])}
    sizes |= {"kv_rank": 0, "q_rank": 0, "rope_dim": 0} if pick([False, True]) else {}
    cluster = Cluster(device="h100", devices=pick([4, 4, 6]), per_host=pick([2, 8]))
    fixed = {"precision": pick(["bf16", "fp8"]), "imbalance": pick([1, 1.5])}
    fixed |= pick(
        [
            {"order": ("pp", "dp", "mp")},
            {"recompute": "none"},
            {"framework": "megatron", "micro_batch": 1},
        ]
    )
    return replace(DEEPSEEK, **sizes), cluster, pick([4, 6]), fixed


def with_memory(cluster, usable):
    memory_gib = (usable + 1) / cluster.constants.usable_memory / 2**30
    return replace(cluster, device=replace(cluster.device, memory_gib=memory_gib))


def degrees(each):
    return each.dp, each.cp, each.mp, each.pp


@pytest.mark.parametrize("make_problem", [random_problem, random_current_problem])
@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= 5)) for seed in range(30)]
)
def test_the_exact_search_agrees_with_brute_force(make_problem, seed):
    model, cluster, batch, fixed = make_problem(seed)
    if seed % 3 == 0 and not model.experts:
        fixed |= {"recompute": "none", "order": ("dp", "mp", "pp")}
    plans = list(every_plan(model, cluster, batch, **fixed))
    sizes = sorted({each.memory_bytes for each in plans})
    for usable in (sizes[0], sizes[len(sizes) // 20], sizes[len(sizes) // 4], sizes[-1]):
        tight, expected = with_memory(cluster, usable), {}
        capacity = estimate(model, tight, **plans[0].choices).capacity_bytes
        for each in plans:
            if each.memory_bytes <= capacity:
                expected[degrees(each)] = min(each.step_seconds, expected.get(degrees(each), 1e9))
        found = plan(model, tight, global_batch=batch, headroom=0, **fixed)
        assert {degrees(each): each.step_seconds for each in found} == approx(expected, 1e-12)
        assert [each.step_seconds for each in found] == approx(sorted(expected.values()), 1e-12)
        assert all(each.fits and estimate(model, tight, **each.choices) == each for each in found)

    with pytest.raises(NothingFitsError) as caught:
        plan(model, with_memory(cluster, sizes[0] // 2), global_batch=batch, **fixed)
    assert caught.value.closest.memory_bytes == approx(sizes[0], 1e-9)


def test_a_large_vocabulary_takes_layers_from_the_last_stage():
    cluster = Cluster(device="h100-80gb", devices=4)
    choices = {"global_batch": 64, "pp": 4, "interleave": 1}
    (uneven,) = plan(LLAMA, cluster, **choices)
    (even,) = plan(LLAMA, cluster, even_stages=True, **choices)
    assert (even.stage_layers, sum(uneven.stage_layers)) == ((8, 8, 8, 8), 32)
    assert uneven.stage_layers[-1] < 8
    assert uneven.step_seconds < even.step_seconds


def is_one_prime_apart(a, b):
    ratios = sorted(max(x, y) / min(x, y) for x, y in zip(a, b, strict=True))
    return ratios[1] == 1 and ratios[2] == ratios[3] and ratios[2] in (2, 3, 5, 7)


@pytest.mark.parametrize(
    ("devices", "batch"), [(420, 840), (360, 720), (1024, 1536), (16384, 4096)]
)
def test_the_greedy_search_stops_where_no_prime_factor_gains(devices, batch):
    cluster = Cluster(device="h100-80gb", devices=devices)
    greedy = plan(GPT3, cluster, global_batch=batch, search=GREEDY)
    exact = {
        degrees(each): each for each in plan(GPT3, cluster, global_batch=batch, even_stages=True)
    }
    assert all(each == exact[degrees(each)] for each in greedy)
    neighbours = [exact[key] for key in exact if is_one_prime_apart(key, degrees(greedy[0]))]
    assert min(each.step_seconds for each in neighbours) >= greedy[0].step_seconds
    assert len(greedy) < len(exact)
    assert math.prod(degrees(greedy[0])) == devices


@pytest.mark.parametrize("search", SEARCHES)
def test_given_choices_are_kept(search):
    cluster = Cluster(device="h100-80gb", devices=96)
    for fixed in (
        {"dp": 6},
        {"mp": 2, "pp": 3},
        {"micro_batch": 3, "recompute": "full", "sequence_parallel": False},
        {"interleave": 4, "order": ("mp", "dp", "pp")},
        {"sharding": 12, "sharding_stage": 3},
    ):
        for each in plan(LLAMA, cluster, global_batch=288, search=search, **fixed):
            assert {name: getattr(each, name) for name in fixed} == fixed
    assert all(
        p.sharding == p.dp * p.cp for p in plan(LLAMA, cluster, global_batch=288, sharding=-1)
    )


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize(
    ("devices", "fixed", "message"),
    [
        (37, {}, r"no layout of 37 devices .* pp=37, layers \(32\) .* global_batch \(64\)"),
        (48, {"mp": 5}, r"devices \(48\) is not divisible by mp \(5\)"),
        (48, {"dp": 8, "pp": 4}, r"devices \(48\) is not divisible by dp x pp \(8 x 4\)"),
        (48, {"dp": 2, "mp": 2, "pp": 2}, "2 x 2 x 2 = 8, but there are 48 devices"),
        (48, {"mp": 16}, r"kv_heads \(8\) is not divisible by mp \(16\)"),
        (48, {"dp": 3}, r"global_batch \(64\) is not divisible by dp \(3\)"),
        (16, {"micro_batch": 5}, r"not divisible by dp x micro_batch \(16 x 5\)"),
        (16, {"interleave": 20}, r"layers \(32\) cannot be divided among pp x interleave"),
        (48, {"cp": 5}, r"devices \(48\) is not divisible by cp \(5\)"),
        (48, {"cp": 3}, r"seq_len \(8192\) is not divisible by 2 x cp \(2 x 3\)"),
        (16, {"sharding": 3}, r"dp \(16\) is not divisible by sharding \(3\)"),
    ],
)
def test_with_no_possible_layout_the_failing_division_is_named(search, devices, fixed, message):
    cluster = Cluster(device="h100-80gb", devices=devices)
    with pytest.raises(StrategyError, match=message):
        plan(LLAMA, cluster, global_batch=64, search=search, **fixed)


def test_a_search_of_endless_divisors_is_refused_until_a_choice_is_fixed():
    model = Model(layers=720, hidden=5040, heads=2520, seq_len=8, vocab=8)
    problem = {"cluster": Cluster(device="h100-80gb", devices=720720), "global_batch": 14414400}
    with pytest.raises(ValueError, match=r"too many plans to search: .* limit 20 billion"):
        plan(model, **problem)
    assert plan(model, **problem, mp=1, pp=1)[0].dp == 720720


def test_when_nothing_fits_the_closest_is_named_with_its_excess():
    with pytest.raises(NothingFitsError) as caught:
        plan(GPT3, Cluster(device="a100-80gb", devices=16), global_batch=64)
    closest = pickle.loads(pickle.dumps(caught.value)).closest
    excess = (closest.memory_bytes - closest.capacity_bytes) / 2**30
    assert closest.memory_bytes == approx(18 * GPT3.parameters / 16, 0.02)
    assert f"mp={closest.mp} " in str(caught.value)
    assert f"which is {excess:.1f} GiB more than the 74.4 GiB" in str(caught.value)
    assert str(caught.value).endswith("mp crosses hosts only if it is given")
    assert (closest.fits, closest.recompute) == (False, "full")


def test_plans_keep_headroom_unless_nothing_fits_then():
    problem = {"model": LLAMA, "cluster": Cluster(device="h100", devices=16), "global_batch": 64}

    def fullest(**changes):
        return max(each.memory_bytes / each.capacity_bytes for each in plan(**problem | changes))

    assert fullest(headroom=0.5) <= 0.5 < fullest() <= 0.9 < fullest(headroom=0) <= 1
    with pytest.raises(NothingFitsError, match=r"7\.4 GiB .* with a headroom of 0\.9") as caught:
        fullest(headroom=0.9)
    for share, most in ((0.93, 0.95), (0.99, 1)):
        tight = with_memory(problem["cluster"], caught.value.closest.memory_bytes / share)
        assert 0.9 < fullest(cluster=tight) <= most


def test_mp_crosses_hosts_only_if_that_is_asked_for():
    cluster = Cluster(device="h100", devices=16384)
    assert not any(each.crosses_hosts["mp"] for each in plan(GPT3, cluster, global_batch=2048))
    assert not any(
        each.crosses_hosts["mp"] for each in plan(GPT3, cluster, global_batch=2048, mp=8)
    )
    for fixed in (
        {"mp": 32},
        {"dp": 32, "pp": 16, "cp": 1},
        {"order": ("mp", "dp", "pp"), "mp": 8},
    ):
        best = plan(GPT3, cluster, global_batch=2048, **fixed)[0]
        assert "mp or etp between hosts" in best.unmeasured
    with pytest.raises(StrategyError, match="mp crosses hosts only if you give it"):
        plan(GPT3, cluster, global_batch=8)
    rack = Cluster(device="gb200", devices=64)
    assert max(each.mp for each in plan(GPT3, rack, global_batch=64)) == 32


def test_long_sequences_are_split_along_cp():
    model = replace(LLAMA, layers=126, hidden=16384, heads=128, ffn_hidden=53248, seq_len=131072)
    best = plan(model, Cluster(device="h100", devices=16384), global_batch=128)[0]
    assert (best.cp >= 8, best.mp <= 8, best.utilisation > 0.3) == (True, True, True)
    assert best.layout.names.index("cp") == best.layout.names.index("dp") + 1


def test_deepseek_is_planned_with_its_experts_spread():
    best = plan(DEEPSEEK, Cluster(device="h100", devices=2048), global_batch=15360)[0]
    assert (best.ep >= 8, best.pp >= 4, best.etp) == (True, True, 1)
    best.layout.require_same_groups(best.expert_layout, "pp")


# The greedy search cannot take layers from the last stage, so a pipeline does not pay for it.
DIVIDING = {
    "model": replace(LLAMA, layers=7, seq_len=2048, vocab=256000),
    "cluster": Cluster(device="a100-80gb", devices=4, per_host=1, network_gbps=200),
    "global_batch": 64,
}


@pytest.mark.ranks(4)
def test_auto_parallel_builds_each_search_s_best_plan_on_every_rank():
    layouts = []
    for search in SEARCHES:
        context = ParallelContext(parallel_mode="auto_parallel", auto_parallel_search_mode=search)
        strategy = context.build_strategy({"model": ["pp", "mp"]}, **DIVIDING)
        best = plan(**DIVIDING, search=search, sharding=1, cp=1)[0]
        assert context.plan(**DIVIDING) == best
        assert orthostrat.get_group().all_gather_object(strategy.layout) == [best.layout] * 4
        for axis in best.order:
            total = np.array([orthostrat.get_rank()])
            strategy.group(axis).all_reduce(total)
            assert total[0] == sum(best.layout.group_of(orthostrat.get_rank(), axis))
        layouts.append(strategy.layout)
    assert layouts[0] != layouts[1]


PROBLEM = {"model": LLAMA, "cluster": Cluster(device="h100-80gb", devices=24), "global_batch": 96}


def automatic(**settings):
    return ParallelContext(parallel_mode="auto_parallel", **settings)


def test_a_context_s_settings_bind_the_search():
    def found(*names, choices=None, **settings):
        best = automatic(**settings).plan(**PROBLEM, **choices or {})
        return [getattr(best, name) for name in names]

    assert found("pp", "sharding", pipeline_stages=3) == [3, 1]
    assert found("gradient_fp32_sync", gradient_fp32_sync=False) == [False]
    dp, *sharding = found("dp", "sharding", "sharding_stage", enable_parallel_optimizer=True)
    assert sharding == [dp, 1]
    assert dp > 1
    assert found("sharding", enable_parallel_optimizer=True, optimizer_weight_shard_size=3) == [3]
    assert found("mp", "sharding", choices={"mp": 4, "sharding": 2}) == [4, 2]
    with pytest.raises(StrategyError, match="pp is 2, but pipeline_stages makes it 3"):
        found(choices={"pp": 2}, pipeline_stages=3)
    with pytest.raises(StrategyError, match="sharding is 2, but enable_parallel_optimizer"):
        found(choices={"sharding": 2}, enable_parallel_optimizer=False)
    assert found("sharding", choices={"sharding_stage": 3, "mp": 1})[0] > 1
    assert found(
        "micro_batches", choices={"dp": 6, "micro_batch": 2}, grad_accumulation_step=8
    ) == [8]
    with pytest.raises(StrategyError, match=r"grad_accumulation_step is 7, but .* micro-batches"):
        found(grad_accumulation_step=7)
    with pytest.raises(StrategyError, match="'sp' is no keyword of plan"):
        found(choices={"sp": 2})


def test_auto_parallel_says_what_it_lacks():
    orthostrat.init("dry", rank=0, world_size=8)
    with pytest.raises(StrategyError, match="was given no cluster or global_batch"):
        automatic().build_strategy(model=LLAMA)
    with pytest.raises(StrategyError, match="has 24 devices, but the job's size is 8"):
        automatic().build_strategy(**PROBLEM)
    with pytest.raises(StrategyError, match="has 24 devices, but the job's size is 8"):
        plan(**PROBLEM)[0].build_strategy()
    hybrid = ParallelContext(parallel_mode="hybrid_parallel")
    for method in (hybrid.build_strategy, hybrid.plan):
        with pytest.raises(StrategyError, match="must be 'auto_parallel', not 'hybrid_parallel'"):
            method(**PROBLEM | {"cluster": replace(PROBLEM["cluster"], devices=8)})
    assert hybrid.build_strategy(model=2).layout.names == ("pp", "dp", "model", "mp")


def test_a_saved_strategy_is_kept_when_the_plan_changes(tmp_path):
    orthostrat.init("dry", rank=7, world_size=24)
    path, ranks = tmp_path / "strategy.json", range(23, -1, -1)
    first = automatic(strategy_ckpt_save_file=path).build_strategy(**PROBLEM, ranks=ranks, pp=3)
    assert first.layout.ranks == ranks
    assert automatic().plan(**PROBLEM).pp != 3
    resumed = automatic(strategy_ckpt_load_file=path)
    assert resumed.plan(**PROBLEM) == automatic().plan(**PROBLEM, pp=3)
    too_small = PROBLEM | {"cluster": with_memory(PROBLEM["cluster"], 2**30)}
    for keywords in (PROBLEM, too_small, {}):
        assert resumed.build_strategy(**keywords).layout == first.layout
    with pytest.raises(StrategyError, match=r"global_batch \(7\) is not divisible by dp"):
        resumed.build_strategy(**PROBLEM | {"global_batch": 7})
    with pytest.raises(StrategyError, match="pp is 2, but strategy_ckpt_load_file makes it 3"):
        resumed.build_strategy(**PROBLEM, pp=2)


def test_a_plan_builds_its_strategy():
    orthostrat.init("dry", rank=7, world_size=24)
    chosen = estimate(**PROBLEM, dp=3, mp=4, pp=2, micro_batch=1, order=["dp", "pp", "mp"])
    strategy = chosen.build_strategy({"model": ["pp", "mp"]})
    assert strategy.layout == chosen.layout == Layout({"dp": 3, "pp": 2, "mp": 4})
    assert isinstance(strategy.strategy_group("pp"), PPGroup)
    assert strategy.fused_strategy_group("model").group.ranks == list(range(8))


def test_auto_parallel_builds_the_experts_layout_and_cp_if_it_is_passed(tmp_path):
    orthostrat.init("dry", rank=7, world_size=32)
    problem = {"model": MIXTRAL, "cluster": Cluster(device="h100", devices=32), "global_batch": 2}
    assert plan(**problem)[0].cp > 1
    assert sorted(automatic().build_strategy(**problem).layout.names) == ["dp", "mp", "pp"]
    assert automatic().plan(**problem, cp=None).cp > 1

    path, ranks = tmp_path / "strategy.json", range(31, -1, -1)
    context = automatic(strategy_ckpt_save_file=path)
    strategy = context.build_strategy(**problem, cp=2, ep=4, etp=1, ranks=ranks)
    best = context.plan(**problem, cp=2, ep=4, etp=1)
    assert len(strategy.group("cp").ranks) == 2
    assert strategy.experts.layout.degrees == best.expert_layout.degrees
    assert strategy.experts.group("ep").ranks == [7, 6, 5, 4]
    strategy.layout.require_same_groups(strategy.experts.layout, "pp")
    resumed = automatic(strategy_ckpt_load_file=path).build_strategy(**problem, ep=4, etp=1)
    assert (resumed.layout, resumed.experts.layout) == (strategy.layout, strategy.experts.layout)
    assert best.build_strategy().experts.layout == best.expert_layout
    assert plan(LLAMA, problem["cluster"], global_batch=32)[0].expert_layout is None
