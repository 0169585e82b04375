"""The cost model, against published formulae and sums that can be done by hand."""

import functools
import itertools
import random
from collections import Counter
from dataclasses import replace

import pytest
from pytest import approx  # noqa: PT013
from support.models import GIB, GPT3, IDEAL, LLAMA, SMALL, ideally, price

from orthostrat import Cluster, Constants, Model, StrategyError, estimate


@pytest.mark.parametrize("t", [1, 4, 8])
@pytest.mark.parametrize("pp", [1, 8])
def test_activations_equal_the_formulae_of_korthikanti(t, pp):
    s, b, h, a = 2048, 2, 12288, 96
    formulae = {
        ("none", False): 10 + 24 / t + 5 * a * s / (h * t),
        ("none", True): (34 + 5 * a * s / h) / t,
        ("selective", False): 10 + 24 / t,
        ("selective", True): 34 / t,
        ("full", False): 2,
    }
    small_head = replace(GPT3, vocab=64)  # So that the first stage is the fullest.
    for (recompute, sequence_parallel), units in formulae.items():
        choices = {"recompute": recompute, "sequence_parallel": sequence_parallel}
        for chunks in (1, 3) if pp > 1 else (1,):
            found = price(small_head, mp=t, pp=pp, micro_batch=b, interleave=chunks, **choices)
            more = 1 + (pp - 1) / (pp * chunks) if chunks > 1 else 1
            assert found.memory_breakdown["activations"] == approx(96 * s * b * h * units * more)
            assert found.memory_bytes == approx(sum(found.memory_breakdown.values()))


@pytest.mark.parametrize(
    ("sizes", "choices", "state", "plain", "lean"),
    [
        ((48, 6144, 64), {"micro_batch": 4}, 45.5625, 59.25, 9.5625),
        ((96, 12288, 96), {"pp": 8, "interleave": 3}, 45.5625, 66.84375, 12.3515625),
        ((105, 20480, 128), {"pp": 35, "interleave": 3}, 31.640625, 114.0234375, 23.076171875),
        ((128, 25600, 160), {"pp": 64}, 32.958984375, 131.25, 26.5625),
    ],
)
def test_memory_equals_figure_1_of_korthikanti(sizes, choices, state, plain, lean):
    """The figure leaves out the embeddings, and so does this."""
    layers, hidden, heads = sizes
    model = Model(layers=layers, hidden=hidden, heads=heads, seq_len=2048, vocab=1, positions=0)
    memory = price(model, mp=8, **choices).memory_breakdown
    assert memory["weights"] + memory["gradients"] + memory["optimizer"] == approx(
        state * GIB, 1e-3
    )
    assert memory["activations"] == plain * GIB
    found = price(model, mp=8, recompute="selective", sequence_parallel=True, **choices)
    assert found.memory_breakdown["activations"] == lean * GIB


def test_a_gated_layer_with_grouped_queries_keeps_what_its_backward_pass_reads():
    norms_and_products, queries_and_output, keys_and_values, gate = (
        4 * 4096,
        2 * 4096,
        2048,
        3 * 14336,
    )
    each = 2 * (norms_and_products + queries_and_output + keys_and_values + gate)
    assert price(LLAMA).memory_breakdown["activations"] == 32 * 8192 * each
    assert price(LLAMA, recompute="selective").step_seconds == price(LLAMA).step_seconds


@pytest.mark.parametrize(
    ("stage", "expected"),
    [(1, (2, 4, 12 / 4)), (2, (2, 4 / 4, 12 / 4)), (3, (2 / 4, 4 / 4, 12 / 4))],
)
def test_each_stage_of_sharding_divides_more_of_the_18_bytes(stage, expected):
    memory = price(LLAMA, dp=8, sharding=4, sharding_stage=stage).memory_breakdown
    found = [memory[name] / LLAMA.parameters for name in ("weights", "gradients", "optimizer")]
    assert found == approx(expected)
    assert price(LLAMA, dp=8, sharding=-1, sharding_stage=stage).sharding == 8
    assert price(LLAMA, dp=8, sharding_stage=stage).sharding == (1 if stage == 1 else 8)


def test_a_stage_holds_no_more_micro_batches_than_there_are():
    held = [price(GPT3, pp=8, micro_batches=m).memory_breakdown["activations"] for m in (2, 8, 64)]
    assert [4 * held[0], held[1]] == [held[2], held[2]]


def test_fitting_is_a_matter_of_usable_memory():
    needed = price(SMALL).memory_bytes
    for capacity, fits in ((needed, True), (needed - 1, False)):
        device = IDEAL | {"memory_gib": 2 * capacity / GIB}
        found = price(SMALL, hardware={"device": device, "constants": Constants(usable_memory=0.5)})
        assert (found.capacity_bytes, found.fits) == (capacity, fits)


def test_operations_equal_the_formula_of_narayanan():
    batch, s, layers, h, v = 4, 2048, 96, 12288, 51200
    flops = 96 * batch * s * layers * h**2 * (1 + s / (6 * h) + v / (16 * layers * h))
    found = ideally(GPT3, micro_batches=batch, recompute="full")
    assert found.step_seconds * 1e12 == approx(flops, 1e-4)
    assert found.utilisation == approx(0.75, 3e-3)
    assert ideally(GPT3).utilisation == approx(1, 1e-4)


def test_flash_attention_skips_masked_scores():
    def attention(**changes):
        return (
            ideally(replace(LLAMA, **changes)).step_seconds
            - ideally(replace(LLAMA, window=1)).step_seconds
        )

    assert attention() == approx(2 * 32 * 7 * 2 * 8192 * 4096 * 4096 / 1e12, 1e-3)
    assert attention(window=4096) == approx(0.75 * attention(), 1e-3)
    assert attention(window=10**6) == attention()


@pytest.mark.parametrize(("pp", "chunks", "m"), [(2, 1, 1), (8, 1, 3), (8, 1, 64), (8, 4, 16)])
def test_the_bubble_is_the_published_share(pp, chunks, m):
    model = replace(GPT3, vocab=8)
    time = ideally(model, pp=pp, interleave=chunks, micro_batches=m).breakdown
    assert time["bubble"] / time["compute"] == approx((pp - 1) / (chunks * m), 1e-3)


def simulate_1f1b(seconds, micro_batches):
    """Each stage warms up, alternates, and drains. A third of its time is forward."""
    stages = len(seconds)
    orders = []
    for stage in range(stages):
        lead = min(stages - 1 - stage, micro_batches)
        steady = [
            (way, k + lead * (way == 1)) for k in range(micro_batches - lead) for way in (1, -1)
        ]
        drain = [(-1, k) for k in range(micro_batches - lead, micro_batches)]
        orders.append([(1, k) for k in range(lead)] + steady + drain)

    @functools.cache
    def end(stage, place):
        way, k = orders[stage][place]
        start = end(stage, place - 1) if place else 0
        if 0 <= (source := stage - way) < stages:
            start = max(start, end(source, orders[source].index((way, k))))
        return start + seconds[stage] * (1 if way == 1 else 2) / 3

    return end(0, 2 * micro_batches - 1)


def test_uneven_stages_take_as_long_as_in_a_simulation_of_the_schedule():
    pick = random.Random(0).randint
    layer = ideally(replace(SMALL, layers=1, vocab=8), micro_batches=1).step_seconds
    ratios = []
    for _ in range(300):
        cut = [pick(2, 6) for _ in range(pick(2, 6))]
        model, m = replace(SMALL, layers=sum(cut), vocab=8), pick(1, 4 * len(cut))
        found = ideally(model, pp=len(cut), micro_batches=m, stage_layers=cut).step_seconds
        ratios.append(found / simulate_1f1b([layer * layers for layers in cut], m))
    assert 0.96 < min(ratios) <= max(ratios) < 1.001
    assert sum(ratios) / len(ratios) == approx(1, 2e-3)


def test_traffic_inside_a_host_is_that_of_rings():
    states, ring = 2 * 1536 * 1536, 2 * 3 / 4 / 100e9
    for recompute, sums in (("none", 4), ("full", 6)):
        for sequence_parallel in (False, True):
            found = ideally(SMALL, mp=4, recompute=recompute, sequence_parallel=sequence_parallel)
            assert found.breakdown["mp"] == approx(2 * (24 * sums + 2) * states * ring, 1e-4)

    def bytes_per_parameter(**choices):
        return ideally(SMALL, dp=4, **choices).breakdown["dp"] / ring * 2 / SMALL.parameters

    assert bytes_per_parameter() == approx(8)
    assert bytes_per_parameter(gradient_fp32_sync=False) == approx(4)
    assert bytes_per_parameter(sharding=4) == approx(6)
    # Only the embedding's traffic has nothing to hide behind.
    ends = (49152 + 1536 + 2) * 1536 / SMALL.parameters
    assert bytes_per_parameter(overlap_gradients=True) == approx(8 * ends)
    assert bytes_per_parameter(sharding=4, sharding_stage=2) == approx((2 * 4 + 2) * ends)
    assert bytes_per_parameter(sharding=4, sharding_stage=3) == approx(2 * (4 + 2 + 2) * ends)


@pytest.mark.parametrize("per_host", [1, 4, 6, 8, 72])
def test_each_axis_is_priced_by_the_hosts_that_its_groups_are_on(per_host):
    orders = itertools.permutations(("pp", "dp", "mp"))
    for order, dp, mp, pp in itertools.product(orders, (1, 2, 5, 12), (1, 3, 8), (1, 2)):
        choices = {"order": order, "dp": dp, "mp": mp, "pp": pp}
        found = ideally(SMALL, per_host=per_host, network_gbps=8 * per_host, **choices)
        alone = ideally(SMALL, per_host=1024, **choices)
        for axis in order:
            groups = [Counter(r // per_host for r in row) for row in found.layout.groups(axis)]
            shares = [count for hosts in groups if len(hosts) > 1 for count in hosts.values()]
            assert found.crosses_hosts[axis] == bool(shares)
            if axis != "pp" and pp == 1:
                gb_per_s = min(shares, default=100)
                assert found.breakdown[axis] * gb_per_s == approx(alone.breakdown[axis] * 100)


def test_a_send_has_only_its_own_share_of_the_network():
    model, states = replace(SMALL, tied_embeddings=False), 2 * 1536 * 1536
    choices = {"mp": 2, "pp": 2, "micro_batches": 4, "sequence_parallel": True}
    for per_host, gb_per_s in ((4, 100), (2, 5)):
        for chunks in (1, 3):
            found = ideally(model, per_host=per_host, interleave=chunks, **choices)
            assert found.breakdown["pp"] == approx(4 * 2 * chunks * states / 2 / gb_per_s / 1e9)


def test_sharding_inside_hosts_sends_only_shards_between_them():
    found = ideally(SMALL, dp=16, sharding=8, per_host=8, network_gbps=64)
    inside, between = (4 + 2) * 7 / 8 / 100e9, 2 * (1 / 2) * 4 / 8 / 1e9
    assert found.breakdown["dp"] == approx(SMALL.parameters * (inside + between))


def test_a_small_micro_batch_waits_for_the_host():
    tiny = replace(SMALL, seq_len=64)
    one, two, many = (price(tiny, micro_batch=b) for b in (1, 2, 256))
    assert two.step_seconds == approx(one.step_seconds, 0.02)
    assert one.breakdown["launch"] > one.step_seconds / 3
    assert many.breakdown["launch"] == 0


def test_an_unpadded_vocabulary_is_slow_only_while_it_is_whole():
    odd = replace(SMALL, vocab=49151)
    assert price(odd).step_seconds > price(SMALL).step_seconds
    assert price(odd, mp=2).step_seconds == price(SMALL, mp=2).step_seconds


def test_the_breakdown_adds_up_to_the_step():
    for pp, recompute, overlap in itertools.product((1, 5), ("none", "full"), (False, True)):
        found = price(GPT3, dp=4, mp=8, pp=pp, recompute=recompute, overlap_gradients=overlap)
        assert sum(found.breakdown.values()) == approx(found.step_seconds)
        assert min(found.breakdown.values()) >= 0


def test_layers_left_over_spare_the_last_stage():
    assert price(SMALL, pp=5).stage_layers == (5, 5, 5, 5, 4)
    assert price(SMALL, pp=7).stage_layers == (3, 3, 3, 4, 4, 4, 3)


def test_the_default_constants_predict_a_published_run():
    """Table 5 of Korthikanti et al., on which they were not fitted."""
    choices = {"mp": 8, "pp": 8, "micro_batches": 64, "interleave": 3}
    assert price(GPT3, recompute="full", **choices).step_seconds == approx(18.13, 0.05)
    lean = price(GPT3, recompute="selective", sequence_parallel=True, **choices)
    assert lean.step_seconds == approx(13.75, 0.05)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dp": 3}, "dp x mp x pp is 3 x 2 x 4 = 24, but there are 48 devices"),
        ({"dp": 4, "mp": 3}, r"heads \(32\) is not divisible by mp \(3\)"),
        ({"dp": 1, "mp": 16, "pp": 3}, r"kv_heads \(8\) is not divisible by mp \(16\)"),
        ({"dp": 3, "mp": 8, "pp": 2}, r"ffn_hidden \(14340\) is not divisible by mp \(8\)"),
        ({"global_batch": 50}, r"global_batch \(50\) is not divisible by dp \(6\)"),
        ({"micro_batch": 3}, r"global_batch \(48\) is not divisible by dp x micro_batch \(6 x 3\)"),
        ({"dp": 1, "mp": 1, "pp": 48}, r"layers \(32\) cannot be divided among pp \(48\) stages"),
        ({"sequence_parallel": True}, r"seq_len \(999\) is not divisible by mp \(2\)"),
        ({"interleave": 9}, r"layers \(32\) cannot be divided among pp x interleave \(4 x 9\)"),
        ({"cp": 2}, "dp x cp x mp x pp is 6 x 2 x 2 x 4 = 96, but there are 48 devices"),
        ({"dp": 3, "cp": 2}, r"seq_len \(999\) is not divisible by 2 x cp \(2 x 2\)"),
        ({"ep": 2}, "ep is 2 and etp is 1, but the model has no experts"),
        ({"interleave": 2, "dp": 24, "pp": 1}, "needs a pipeline"),
        ({"sharding": 4}, r"dp \(6\) is not divisible by sharding \(4\)"),
        ({"sharding": 3, "sharding_stage": 2}, "stage 2 cannot be combined with a pipeline"),
        ({"stage_layers": [16, 16]}, "stage_layers has 2 entries, but pp is 4"),
        ({"stage_layers": [8, 8, 8, 9]}, "adds up to 33, but layers is 32"),
        ({"stage_layers": [8, 3, 13, 8], "interleave": 4}, "gives stage 1 only 3, too few for"),
    ],
)
def test_impossible_choices_name_the_division_that_fails(changes, message):
    model = replace(LLAMA, ffn_hidden=14340, seq_len=999)
    choices = {"global_batch": 48, "dp": 6, "mp": 2, "pp": 4, "micro_batch": 1} | changes
    with pytest.raises(StrategyError, match=message):
        estimate(model, Cluster(device="h100-80gb", devices=48), **choices)
