"""The costs of cp, experts, latent attention, fp8, overlap and uneven chunks."""

import functools
import itertools
from dataclasses import replace

import pytest
from pytest import approx  # noqa: PT013
from support.models import DEEPSEEK, GIB, GPT3, IDEAL, LLAMA, MIXTRAL, SMALL, ideally, price

from orthostrat import Schedule, StrategyError

H100 = {"device": "h100"}
LARGE = replace(LLAMA, layers=126, hidden=16384, heads=128, ffn_hidden=53248)
STATES = 2 * 8192 * 4096  # The bytes between two layers of LLAMA and of MIXTRAL.


@pytest.mark.parametrize("model", [MIXTRAL, DEEPSEEK, replace(DEEPSEEK, mtp_layers=1)])
def test_ideal_kernels_do_the_models_operations_and_flash_attentions_second_scores(model):
    scores = (model.layers + model.mtp_layers) * model.seq_len * model.heads * model.head_dim
    found = ideally(model, micro_batches=1)
    useful = found.utilisation * found.step_seconds * 1e12 / model.seq_len
    assert found.step_seconds * 1e12 / model.seq_len == approx(useful + scores, 1e-4)
    if not model.mtp_layers:
        attention = 3 * scores * (1 + (model.value_dim or 128) / model.head_dim)
        matrices = model.active_parameters - model.vocab * model.hidden
        assert useful == approx(6 * matrices + attention, 1e-4)


def test_layers_without_a_window_cost_their_share():
    def seconds(**changes):
        return ideally(replace(LLAMA, **changes)).step_seconds

    assert seconds(window=512, full_layers=8) == approx(0.75 * seconds(window=512) + seconds() / 4)
    saved = seconds() - seconds(window=1, chunked=True)
    assert seconds() - seconds(window=2048, chunked=True) == approx(0.75 * saved, 1e-3)


def test_cp_divides_work_and_activations_and_sends_keys_and_values_round():
    one, four = ideally(LLAMA), ideally(LLAMA, cp=4, sharding=-1)
    assert four.breakdown["compute"] == approx(one.breakdown["compute"] / 4, 1e-4)
    for part in ("activations", "optimizer"):
        assert four.memory_breakdown[part] == approx(one.memory_breakdown[part] / 4)
    keys_and_values = 2 * 2048 * 2 * 8 * 128
    assert four.breakdown["cp"] == approx(2 * 32 * 3 * 3 * keys_and_values / 100e9)
    assert four.breakdown["dp"] == approx(ideally(LLAMA, dp=4, sharding=-1).breakdown["dp"])
    assert ideally(LLAMA, cp=4, overlap=True).breakdown["cp"] == 0
    slow = ideally(LLAMA, cp=4, per_host=2, network_gbps=16)
    assert (slow.breakdown["cp"], slow.crosses_hosts["cp"]) == (
        approx(100 * four.breakdown["cp"]),
        1,
    )


def test_experts_are_folded_over_a_stages_ranks():
    experts = 32 * 8 * 3 * 4096 * 14336
    others = MIXTRAL.parameters - experts
    for ep, etp in ((1, 1), (8, 1), (2, 4)):
        found = ideally(MIXTRAL, dp=8, cp=2, ep=ep, etp=etp, sharding=-1, per_host=16)
        assert found.memory_breakdown["weights"] == approx(2 * (others + experts / ep / etp))
        assert found.memory_breakdown["optimizer"] == approx(12 * MIXTRAL.parameters / 16)
        assert found.breakdown["compute"] == approx(ideally(MIXTRAL).breakdown["compute"] / 2, 1e-4)
        replicas = 16 // (ep * etp)
        sent = others * 15 / 16 + experts / ep / etp * (replicas - 1) / replicas
        assert found.breakdown["dp"] == approx(6 * sent / 100e9)
        assert found.expert_layout.degrees == (1, replicas, ep, etp)


def test_tokens_go_to_their_experts_and_back_in_both_passes():
    def states_sent(gb_per_s, **choices):
        seconds = ideally(MIXTRAL, dp=8, micro_batches=1, **choices).breakdown["ep"]
        return seconds * gb_per_s * 1e9 / (32 * STATES)

    assert states_sent(100, ep=8) == approx(4 * 2 * 7 / 8)
    assert states_sent(100, ep=8, recompute="full") == approx(6 * 2 * 7 / 8)
    assert states_sent(100, etp=4) == approx(4 * 2 * 3)
    assert states_sent(100, ep=8, imbalance=1.5) == approx(1.5 * 4 * 2 * 7 / 8)
    hosts = {"ep": 8, "per_host": 4, "network_gbps": 32}
    assert states_sent(1, **hosts) == approx(4 * 2 / 2)
    # A token goes to the other host once, unless both of its experts are here.
    assert states_sent(1, **hosts, fused=True) == approx(4 * 3 / 4)


def test_imbalance_costs_the_busiest_rank_time_and_memory():
    even, skewed = (ideally(MIXTRAL, dp=8, ep=8, imbalance=x, micro_batches=1) for x in (1, 1.5))
    rows = 32 * 8192 * 2 * 0.5
    more = skewed.breakdown["compute"] - even.breakdown["compute"]
    assert more == approx(rows * 6 * 3 * 4096 * 14336 / 1e12, 1e-4)
    assert skewed.memory_bytes - even.memory_bytes == approx(rows * 2 * (4096 + 3 * 14336))
    assert ideally(MIXTRAL, imbalance=1.5).step_seconds == ideally(MIXTRAL).step_seconds


@pytest.mark.parametrize(("interleave", "expert_layers"), [(1, 3), (2, 3), (3, 4), (6, 4)])
def test_leading_dense_layers_lie_in_the_first_chunks(interleave, expert_layers):
    """Most layers are in the first stage, so that it is the fullest."""
    model = replace(MIXTRAL, layers=11, dense_layers=3, vocab=8)
    found = price(model, pp=2, interleave=interleave, stage_layers=[6, 5], micro_batch=64)
    expert, router = 3 * 4096 * 14336, 8 * 4096
    dense = (replace(LLAMA, layers=2).parameters - replace(LLAMA, layers=1).parameters) * 6
    expected = dense + expert_layers * (7 * expert + router) + 8 * 4096
    assert found.memory_breakdown["weights"] == 2 * expected


def test_selective_recomputation_drops_the_expanded_latent_vectors_and_the_experts_activation():
    model = replace(DEEPSEEK, layers=1, dense_layers=0)
    plain, lean = (price(model, recompute=each) for each in ("none", "selective"))
    saved = plain.memory_breakdown["activations"] - lean.memory_breakdown["activations"]
    assert saved == 2 * 4096 * (128 * (192 + 192 + 128) + 8 * 2048)
    assert 0 < lean.breakdown["recompute"] < 0.05 * plain.step_seconds


def test_fp8_speeds_up_only_the_layers_matmuls():
    options = {"device": IDEAL | {"fp8_tflops": 2}, "micro_batches": 1}
    wide, narrow = (ideally(LLAMA, precision=each, **options) for each in ("bf16", "fp8"))
    matrices = LLAMA.parameters - 2 * 128256 * 4096
    assert wide.step_seconds - narrow.step_seconds == approx(3 * matrices * 8192 / 1e12, 1e-3)
    assert narrow.utilisation == approx(
        wide.utilisation * wide.step_seconds / narrow.step_seconds / 2
    )


def test_current_devices_have_fused_kernels_and_overlap_by_default():
    def switches(model=GPT3, **options):
        found = price(model, **options)
        return found.fused, found.flash_attention, found.overlap, found.overlap_gradients

    assert switches() == switches(hardware=H100, fused=False) == (False,) * 4
    assert switches(hardware=H100) == switches(fused=True) == (True,) * 4
    assert switches(hardware=H100, overlap=False) == (True, True, False, False)
    assert switches(replace(GPT3, flash_attention=False), hardware=H100) == (
        True,
        False,
        True,
        True,
    )


def test_overlap_hides_mp_only_with_sequence_parallelism_and_pp_only_with_chunks():
    for split, chunks in itertools.product((False, True), (1, 2)):
        choices = {"mp": 2, "pp": 2, "sequence_parallel": split, "interleave": chunks}
        time = ideally(replace(LLAMA, vocab=8), overlap=True, **choices).breakdown
        plain = ideally(replace(LLAMA, vocab=8), **choices).breakdown
        assert (time["mp"] < 0.1 * plain["mp"], time["pp"] < plain["pp"]) == (split, chunks > 1)


@pytest.mark.parametrize(
    ("layers", "choices", "chunk_layers"),
    [
        (126, {"pp": 8, "interleave": 8}, (1, *[2] * 62, 1)),
        (30, {"pp": 4, "interleave": 8}, (0, *[1] * 30, 0)),
        (61, {"pp": 4, "interleave": 4, "stage_layers": [16, 16, 16, 13]}, (*[4] * 15, 1)),
        (14, {"pp": 3, "interleave": 2, "stage_layers": [6, 3, 5]}, (3, 2, 3, 3, 1, 2)),
    ],
)
def test_short_chunks_go_with_the_embedding_and_the_head(layers, choices, chunk_layers):
    assert price(replace(LLAMA, layers=layers), **choices).chunk_layers == chunk_layers


def simulate(schedule, stages, seconds):
    """Each pass starts when its stage and its input are ready. A third of a chunk is forward."""
    orders = [schedule.steps(stage) for stage in range(stages)]
    places = [{step: place for place, step in enumerate(order)} for order in orders]

    @functools.cache
    def end(stage, place):
        way, micro_batch, chunk = orders[stage][place]
        piece = chunk * stages + stage
        start = end(stage, place - 1) if place else 0
        if 0 <= (source := piece + (-1 if way == "forward" else 1)) < len(seconds):
            step = way, micro_batch, source // stages
            start = max(start, end(source % stages, places[source % stages][step]))
        return start + seconds[piece] * (1 if way == "forward" else 2) / 3

    return max(end(stage, place) for place in range(len(orders[0])) for stage in range(stages))


def test_interleaved_stages_take_as_long_as_in_a_simulation_of_the_runners_schedule():
    layer = ideally(replace(SMALL, layers=1, vocab=8), micro_batches=1).step_seconds
    every = []
    cases = itertools.product((2, 4), (2, 3), (2, 4), (0, 1, 2), (4, 7, 16))
    for pp, chunks, size, short, m in cases:
        model = replace(SMALL, layers=pp * chunks * size - short, vocab=8)
        found = ideally(model, pp=pp, interleave=chunks, micro_batches=m)
        schedule = Schedule("1f1b", pp, m, chunks=chunks)
        seconds = simulate(schedule, pp, [layer * each for each in found.chunk_layers])
        every.append(found.step_seconds / seconds)
        if not short:
            time = found.breakdown
            assert time["bubble"] / time["compute"] == approx(schedule.bubble, 1e-2)
    assert 0.999 < min(every) < sum(every) / len(every) < 1.04
    assert max(every) < 1.11


def test_the_default_constants_are_near_published_runs_of_current_software():
    """From the tables of DGXC and SimuMax, on which they were fitted."""
    choices = {"mp": 8, "cp": 2, "pp": 8, "dp": 4, "interleave": 8, "micro_batches": 64}
    choices |= {"sequence_parallel": True, "sharding": -1, "hardware": H100}
    for precision, seconds in (("bf16", 19.78), ("fp8", 12.37)):
        assert price(LARGE, precision=precision, **choices).step_seconds == approx(seconds, 0.1)
    short = replace(DEEPSEEK, layers=4, dense_layers=1)
    choices = {"dp": 8, "ep": 8, "micro_batches": 8, "sharding": -1, "overlap": False}
    found = price(short, hardware={"device": "b200"}, **choices)
    assert (found.step_seconds, found.memory_bytes / GIB) == (approx(1.1, 0.1), approx(104.3, 0.05))


@pytest.mark.parametrize(
    ("model", "choices", "message"),
    [
        (MIXTRAL, {"dp": 6, "ep": 3}, r"experts \(8\) is not divisible by ep \(3\)"),
        (MIXTRAL, {"dp": 6, "etp": 3}, r"expert_hidden \(14336\) is not divisible by etp \(3\)"),
        (MIXTRAL, {"dp": 6, "ep": 2, "etp": 2}, r"\(6 x 1 x 1\) is not divisible by ep x etp"),
        (MIXTRAL, {"dp": 2, "pp": 2, "order": ("dp", "pp", "mp")}, "order must begin with pp"),
        (replace(MIXTRAL, shared_hidden=7), {"mp": 2}, r"shared_hidden \(7\) is not divisible"),
        (GPT3, {"cp": 2}, r"cp \(2\) needs flash_attention"),
        (LLAMA, {"cp": 2, "dp": 3, "sharding": 4}, r"dp x cp \(3 x 2\) is not divisible by sha"),
        (LLAMA, {"cp": 4096, "mp": 4, "sequence_parallel": True}, "not divisible by cp x mp"),
    ],
)
def test_impossible_degrees_name_the_division_that_fails(model, choices, message):
    with pytest.raises(StrategyError, match=message):
        price(model, **choices)
