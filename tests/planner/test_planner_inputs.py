"""Models, clusters and measurements: what is understood, and what is refused."""

import json
import pickle
from dataclasses import replace

import numpy as np
import pytest
from pytest import approx  # noqa: PT013
from support.models import BENCH, DEEPSEEK, GPT3, LLAMA

from orthostrat import Cluster, Constants, Device, estimate, plan

CLUSTER = Cluster(device="a100-80gb", devices=64)
FIGURES = {"tflops": 100, "memory_gib": 24, "memory_gb_per_s": 900, "link_gb_per_s": 25}


def price(**changes):
    choices = {"global_batch": 64, "dp": 1, "mp": 8, "pp": 8, "micro_batch": 1} | changes
    return estimate(GPT3, CLUSTER, **choices)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: replace(GPT3, layers=0), ValueError, "layers must be from 1 to 1024, not 0"),
        (lambda: replace(GPT3, layers=96.0), TypeError, "layers must be an integer, not float"),
        (lambda: replace(GPT3, layers=None), TypeError, "layers must be an integer, not NoneType"),
        (lambda: replace(GPT3, gated="no"), TypeError, "gated must be True or False"),
        (lambda: replace(GPT3, heads=7, head_dim=None), ValueError, r"hidden \(12288\) is not div"),
        (lambda: replace(GPT3, seq_len=4096), ValueError, "has only 2048 positions"),
        (lambda: replace(LLAMA, ffn_hidden=None), ValueError, "give ffn_hidden"),
        (lambda: replace(GPT3, family="bert"), ValueError, "'gpt' or 'llama', not 'bert'"),
        (lambda: replace(LLAMA, experts=8), ValueError, r"from 1 to experts \(8\), not 0"),
        (lambda: replace(LLAMA, dense_layers=1), ValueError, "need experts, but experts is 0"),
        (lambda: replace(DEEPSEEK, layers=3), ValueError, "3 of the 3 layers are dense"),
        (lambda: replace(DEEPSEEK, kv_heads=8), ValueError, "a key for each of the 128 heads"),
        (lambda: replace(DEEPSEEK, kv_rank=0), ValueError, "latent attention, but kv_rank is 0"),
        (lambda: replace(DEEPSEEK, head_dim=32), ValueError, "part of head_dim, which is only 32"),
        (lambda: replace(LLAMA, full_layers=33), ValueError, "full_layers is 33, but layers is 32"),
        (lambda: price(precision="fp4"), ValueError, "'bf16' or 'fp8', not 'fp4'"),
        (lambda: price(precision="fp8"), ValueError, "needs a device with 8-bit arithmetic"),
        (lambda: price(imbalance=0.5), ValueError, "imbalance must be from 1 to 100"),
        (lambda: price(fused=1), TypeError, "fused must be True or False"),
        (lambda: price(dp=2**20, cp=2**20, sharding=-1), ValueError, "but there are 64 devices"),
        (lambda: plan(GPT3, CLUSTER, global_batch=8, headroom=10), ValueError, "from 0 to 0.9"),
        (lambda: replace(CLUSTER, device="h100-pcie"), ValueError, "which are the SXM parts"),
        (lambda: replace(CLUSTER, device="H100 NVL"), ValueError, "which are the SXM parts"),
        (lambda: replace(CLUSTER, device="h100-40gb"), ValueError, "no device 'h100-40gb'"),
        (lambda: replace(CLUSTER, device="180gb"), ValueError, "no device '180gb'"),
        (lambda: replace(CLUSTER, device=""), ValueError, "no device ''"),
        (lambda: CLUSTER.calibrated(price(), 0), ValueError, "must be above 0"),
        (lambda: CLUSTER.calibrated(price(), "9"), TypeError, "must be a number, not str"),
        (lambda: CLUSTER.calibrated(9, price()), TypeError, "plan must be a Plan, not int"),
        (lambda: CLUSTER.calibrated(price(), 1), ValueError, "no speed of the kernels gives"),
        (lambda: CLUSTER.calibrated(price(), 15000), ValueError, "that the time is in seconds"),
        (lambda: replace(CLUSTER, device="h100").calibrated(price(), 9), ValueError, "is for Dev"),
        (lambda: replace(CLUSTER, device="tpu"), ValueError, "no device 'tpu'; choose from a100"),
        (lambda: replace(CLUSTER, device=8), TypeError, "a name or a Device, not int"),
        (lambda: replace(CLUSTER, devices=2**20 + 1), ValueError, "devices must be from 1 to"),
        (lambda: replace(CLUSTER, network_gbps=0), ValueError, "network_gbps must be from 0.001"),
        (lambda: replace(CLUSTER, network_gbps="800"), TypeError, "must be a number, not str"),
        (lambda: Cluster(device=FIGURES, devices=9), ValueError, "8 per host need network_gbps"),
        (lambda: Device(**FIGURES | {"tflops": float("nan")}), ValueError, "tflops must be from"),
        (lambda: Device(**FIGURES | {"tflops": 10**400}), ValueError, "tflops must be from"),
        (lambda: Constants(link_efficiency=80), ValueError, "from 0.001 to 1, not 80"),
        (lambda: price(recompute=True), ValueError, "'none', 'selective' or 'full', not True"),
        (lambda: price(order=("pp", "dp", "tp")), ValueError, "order must list 'pp', 'dp' and"),
        (lambda: price(sharding=0), ValueError, "sharding must be -1 or from 1"),
        (lambda: price(stage_layers=[0] * 8), ValueError, "an entry of stage_layers must be from"),
        (lambda: price(stage_layers=12), ValueError, "stage_layers must list"),
        (lambda: price(dp=None), TypeError, "dp must be an integer"),
        (lambda: plan(CLUSTER, GPT3, global_batch=1), TypeError, "model must be a Model, not Cl"),
        (lambda: plan(GPT3, CLUSTER, global_batch=1, search="best"), ValueError, "not 'best'"),
    ],
)
def test_bad_arguments_are_named(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_the_parts_of_a_problem_are_plain_values():
    model = replace(GPT3, layers=np.int64(96))
    assert (type(model.layers), model, hash(model)) == (int, GPT3, hash(GPT3))
    assert pickle.loads(pickle.dumps(price())) == price() in {price()}
    assert (CLUSTER.network_gbps, replace(CLUSTER, device="H100-80GB").device.tflops) == (1600, 989)
    alone = Cluster(device=FIGURES, devices=8)
    assert (alone.device, alone.network_gbps, replace(alone)) == (Device(**FIGURES), None, alone)
    assert plan(LLAMA, alone, global_batch=8)[0].crosses_hosts == {"pp": 0, "dp": 0, "mp": 0}


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        *[(typed, "h100-80gb") for typed in ("h100", "H100 SXM", "NVIDIA H100 80GB HBM3")],
        *[(typed, "a100-40gb") for typed in ("NVIDIA A100-SXM4-40GB", "a100_40g", "A100 40 GB")],
        *[("a100", "a100-80gb"), ("H200", "h200-141gb"), ("DGX-B200", "b200-180gb")],
        ("GB200 NVL72", "gb200-186gb"),
    ],
)
def test_a_device_is_named_as_people_type_it(typed, name):
    assert Cluster(device=typed, devices=8).device.name == name


def test_a_host_of_gb200s_is_a_rack():
    sizes = (8, 72, 128, 144)
    assert [Cluster(device="gb200", devices=n).per_host for n in sizes] == [72, 72, 64, 72]
    assert Cluster(device="gb200", devices=128).network_gbps == 64 * 400


@pytest.mark.parametrize("factor", [0.8, 2.5])
def test_a_calibrated_cluster_gives_the_measured_step_and_keeps_its_links(factor):
    small = price()
    large = replace(CLUSTER, devices=1024).calibrated(small, factor * small.step_seconds)
    again = estimate(GPT3, replace(large, devices=64), **small.choices)
    assert (large.devices, again.step_seconds) == (1024, approx(factor * small.step_seconds))
    assert again.breakdown["mp"] == small.breakdown["mp"]
    assert again.cluster.calibrated(again, small.step_seconds).constants.kernel_speed == approx(1)


def test_a_plan_says_what_was_never_measured():
    assert price().unmeasured == ()
    assert price(fused=True).unmeasured == ("fused kernels on a100-80gb",)
    choices = {"global_batch": 512, "dp": 256, "cp": 16, "mp": 1, "pp": 1, "micro_batch": 1}
    found = estimate(replace(LLAMA, seq_len=2**20), Cluster(device="h200", devices=4096), **choices)
    assert found.unmeasured == (
        *("fused kernels on h200-141gb", "over 2,048 devices", "sequences of over 131,072 tokens"),
        *("cp above 2 between hosts", "cp above 8"),
    )


def measure(tmp_path, change, **given):
    document = json.loads(BENCH.read_text())
    for result in document["results"]:
        result["backends"] = ["nccl"]
    change(document)
    (tmp_path / "links.json").write_text(json.dumps(document))
    given = {"per_host": 2, "measurements": tmp_path / "links.json"} | given
    return Cluster(device="a100-80gb", devices=4, **given)


def test_measurements_of_another_kind_of_job_bring_a_warning(tmp_path):
    with pytest.warns(RuntimeWarning, match="of CPU memory, not of GPUs"):
        measured = measure(tmp_path, len, measurements=BENCH)
    with pytest.warns(RuntimeWarning, match="of 2 per host, .* that 8 would"):
        assert measure(tmp_path, len, per_host=8).network_gbps == measured.network_gbps
    given = measure(tmp_path, len, network_gbps=100)
    assert (given.network_gbps, given.device) == (100, measured.device)
    assert given.constants.network_efficiency == Constants().network_efficiency


def test_measured_links_give_back_the_measured_times(tmp_path):
    def without_latency(document):
        del document["axes"]["mp+dp"]
        results = document["results"]
        results[:] = [each for each in results if each["axis"] != "mp+dp" and each["bytes"] > 8]

    cluster = measure(tmp_path, without_latency)
    assert cluster.constants.link_hop_seconds == Constants().link_hop_seconds
    delays = {"collective_seconds": 0, "link_hop_seconds": 0, "network_hop_seconds": 0}
    cluster = replace(cluster, constants=replace(cluster.constants, **delays))
    results = json.loads(BENCH.read_text())["results"]
    for order, axis in ((("dp", "pp", "mp"), "dp"), (("pp", "mp", "dp"), "mp")):
        large = next(each for each in results if each["axis"] == axis and each["bytes"] == 2**20)
        choices = {"global_batch": 2, "dp": 2, "mp": 2, "pp": 1, "micro_batch": 1, "order": order}
        found = estimate(LLAMA, cluster, **choices)
        size = found.memory_breakdown["gradients"]
        assert found.breakdown["dp"] == approx(size / large["algorithm_bandwidth"])


def test_what_was_not_measured_stays(tmp_path):
    def only_inside_hosts(document):
        document["results"] = [each for each in document["results"] if each["axis"] == "mp"]

    cluster = measure(tmp_path, only_inside_hosts)
    assert (cluster.network_gbps, cluster.device.link_gb_per_s) == (400, approx(6.9737, 1e-4))
    assert cluster.constants == Constants(
        link_efficiency=1, link_hop_seconds=1.001039283934003e-05 / 2
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d.update(results=d["results"][:1]), "no all_reduce, .* of 1 MiB or more"),
        (lambda d: d.update(version=2), "a newer orthostrat wrote it"),
        (lambda d: d.update(hosts=["alpha"]), "a rank that 'hosts' lacks"),
        (lambda d: d["axes"].pop("dp"), "along 'dp', which 'axes' lacks"),
        (lambda d: d["results"][1].update(wrong=3), "its all_reduce gave wrong elements"),
        (lambda d: d["results"][1].update(seconds=0), "has 0 seconds for 1048576 bytes"),
        (lambda d: d["results"][1].pop("bytes"), "'bytes' of a result is missing"),
    ],
)
def test_unusable_measurements_are_refused(tmp_path, change, message):
    with pytest.raises(ValueError, match=f"links.json' cannot be used: .*{message}"):
        measure(tmp_path, change)
