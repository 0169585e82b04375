"""Models, configs, clusters and measurements: what is understood, and what is refused."""

import json
import pickle
from dataclasses import replace

import numpy as np
import pytest
from pytest import approx  # noqa: PT013
from support.models import BENCH, GPT3, LLAMA, LLAMA3, decoder

from orthostrat import Cluster, Constants, Device, Model, estimate, plan

GPT2 = {"model_type": "gpt2", "n_layer": 12, "n_embd": 768, "n_head": 12, "n_inner": None}
GPT2 |= {"n_positions": 1024, "vocab_size": 50257, "attn_pdrop": 0.1, "resid_pdrop": 0.1}
MISTRAL = decoder("mistral", 32, 4096, 32, 14336, 32000, 32768, num_key_value_heads=8)
QWEN2 = decoder("qwen2", 28, 3584, 28, 18944, 152064, 32768, num_key_value_heads=4)
QWEN3 = decoder("qwen3", 28, 1024, 16, 3072, 151936, 40960, num_key_value_heads=8, head_dim=128)


@pytest.fixture
def load(tmp_path):
    def load(config, **overrides):
        content = config if isinstance(config, bytes) else json.dumps(config).encode()
        (tmp_path / "config.json").write_bytes(content)
        return Model.from_config(tmp_path / "config.json", **overrides)

    return load


@pytest.mark.parametrize(
    ("config", "parameters", "slack"),
    [
        (GPT2, 124_439_808, 0),
        (decoder("llama", 32, 4096, 32, 11008, 32000, 2048), 6_738_415_616, 0),
        (LLAMA3, 8_030_261_248, 0),
        (MISTRAL | {"sliding_window": 4096}, 7_241_732_096, 0),
        (decoder("qwen", 32, 4096, 32, 22016, 151936, 32768, seq_length=8192), 7_721_324_544, 2e-4),
        (QWEN2 | {"sliding_window": 4096, "use_sliding_window": False}, 7_615_616_512, 2e-4),
        (QWEN3 | {"tie_word_embeddings": True}, 596_049_920, 2e-4),
    ],
    ids=["gpt2", "llama", "llama3", "mistral", "qwen", "qwen2", "qwen3"],
)
def test_configs_give_the_published_number_of_parameters(load, config, parameters, slack):
    assert load(config).parameters == approx(parameters, rel=slack, abs=0)


def test_what_a_config_says_besides_sizes(load, tmp_path):
    assert load(LLAMA3) == LLAMA == Model.from_config(tmp_path)
    assert load(LLAMA3, seq_len=512, flash_attention=False, layers=None) == replace(
        LLAMA, seq_len=512, flash_attention=False
    )
    assert [load(MISTRAL | {"sliding_window": size}).window for size in (4096, None)] == [4096, 0]
    assert load(QWEN2 | {"sliding_window": 4096}).window == 0
    assert load(GPT2, seq_len=2048).positions == 2048
    with pytest.raises(ValueError, match="names its own family"):
        load(LLAMA3, family="gpt")
    short = load(GPT2, seq_len=128)
    assert (short.positions, short.dropout, short.tied_embeddings) == (1024, True, True)
    assert not load(GPT2 | {"attn_pdrop": 0.0, "resid_pdrop": 0}).dropout


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_may_be_saved_on_windows(load, encoding):
    assert load(json.dumps(LLAMA3, indent=2).replace("\n", "\r\n").encode(encoding)) == LLAMA


@pytest.mark.parametrize(
    "config", [GPT2, MISTRAL, QWEN2, QWEN3], ids=lambda each: each["model_type"]
)
def test_no_missing_size_is_guessed(load, config):
    for key in [key for key, value in config.items() if type(value) in (int, str)]:
        with pytest.raises(ValueError, match=f"config.json' cannot be used: '{key}' is missing"):
            load({name: value for name, value in config.items() if name != key})


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (
            MISTRAL | {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"]},
            r"'mixtral' \('MixtralForCausalLM'\) is not supported; these are: gpt2, llama",
        ),
        (QWEN2 | {"model_type": "qwen2_moe"}, "'qwen2_moe' is not supported"),
        (GPT2 | {"add_cross_attention": True}, "'add_cross_attention' is not supported"),
        (QWEN2 | {"use_sliding_window": True, "sliding_window": 4096}, "only some layers"),
        (LLAMA3 | {"hidden_size": "4096"}, "'hidden_size' must be a whole number, not \"4096\""),
        (LLAMA3 | {"num_key_value_heads": 0}, "'num_key_value_heads' must be at least 1"),
        (LLAMA3 | {"num_key_value_heads": 5}, r"heads \(32\) is not divisible by kv_heads \(5\)"),
        (LLAMA3 | {"vocab_size": 10**30}, "vocab must be from 1 to 16777216"),
        (LLAMA3 | {"tie_word_embeddings": "false"}, "must be true or false"),
        ([LLAMA3], "it must be an object"),
        (b'{"model_type": "llama", "hidden_si', "not JSON, or is cut short"),
        (b'{"vocab_size": 1, "vocab_size": 2}', "'vocab_size' appears twice"),
        (b" " * (2 << 20), "larger than 1 MiB"),
    ],
    ids=lambda each: each[:20] if isinstance(each, str) else "",
)
def test_a_config_is_refused_by_name(load, config, message):
    with pytest.raises(ValueError, match=message):
        load(config)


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
