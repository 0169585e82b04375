"""Hugging Face configs: what is understood, and what is refused."""

import contextlib
import importlib.util
import json
from dataclasses import replace

import pytest
from pytest import approx  # noqa: PT013
from support.models import DEEPSEEK, LLAMA, LLAMA3, decoder

from orthostrat import Model
from orthostrat._planner.architectures import DEFAULTS

GPT2 = {"model_type": "gpt2", "n_layer": 12, "n_embd": 768, "n_head": 12, "n_inner": None}
GPT2 |= {"n_positions": 1024, "vocab_size": 50257, "attn_pdrop": 0.1, "resid_pdrop": 0.1}
MISTRAL = decoder("mistral", 32, 4096, 32, 14336, 32000, 32768, num_key_value_heads=8)
QWEN2 = decoder("qwen2", 28, 3584, 28, 18944, 152064, 32768, num_key_value_heads=4)
QWEN3 = decoder("qwen3", 28, 1024, 16, 3072, 151936, 40960, num_key_value_heads=8, head_dim=128)
MIXTRAL = MISTRAL | {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}
V3 = decoder("deepseek_v3", 61, 7168, 128, 18432, 129280, 4096, kv_lora_rank=512, q_lora_rank=1536)
V3 |= {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "n_shared_experts": 1}
V3 |= {"n_routed_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 2048}
V3 |= {"first_k_dense_replace": 3}
OSS = decoder("gpt_oss", 24, 2880, 64, 2880, 201088, 131072, num_key_value_heads=8, head_dim=64)
OSS |= {"num_local_experts": 32, "num_experts_per_tok": 4, "attention_bias": True}
GEMMA = decoder("gemma2", 42, 3584, 16, 14336, 256000, 8192, num_key_value_heads=8)
OPT = decoder("opt", 24, 2048, 32, None, 50272, 2048, ffn_dim=8192, word_embed_proj_dim=2048)
SCOUT = decoder(
    "llama4_text", 48, 5120, 40, 8192, 202048, 65536, num_key_value_heads=8, head_dim=128
)
SCOUT |= {"intermediate_size_mlp": 16384, "num_local_experts": 16, "num_experts_per_tok": 1}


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
        (MIXTRAL, 46_702_792_704, 0),
        (V3, 671_026_404_352, 0),
        (OSS, 20_914_757_184, 2e-4),
        (GEMMA, 9_241_705_984, 2e-4),
        (OPT, 1_315_758_080, 2e-4),
        (decoder("gpt_neox", 32, 4096, 32, 16384, 50432, 2048), 6_857_302_016, 0),
    ],
    ids=lambda each: each["model_type"] if isinstance(each, dict) else "",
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
            {"model_type": "jamba", "architectures": ["JambaForCausalLM"], "mamba_d_state": 16},
            r"'jamba' \('JambaForCausalLM'\) has state-space .* 'mamba_d_state' .* plain sizes",
        ),
        (QWEN2 | {"linear_num_key_heads": 16}, "'qwen2' has linear attention"),
        (V3 | {"index_topk": 2048}, "has sparse or compressed attention"),
        (QWEN2 | {"layer_types": ["conv"] * 28}, "has layers of the type 'conv'"),
        (QWEN2 | {"layer_types": [[]] * 28}, r"has layers of the type \[\]"),
        (QWEN2 | {"layer_types": ["full_attention"]}, "has 1 entries, for 28 layers"),
        (LLAMA3 | {"layer_types": ["sliding_attention"] * 32}, "'sliding_window' is missing"),
        (MIXTRAL | {"zero_expert_num": 4}, "cannot price, as 'zero_expert_num' shows"),
        (LLAMA3 | {"num_query_groups": 2}, "cannot price, as 'num_query_groups' shows"),
        (GEMMA | {"num_key_value_heads": None}, "'num_key_value_heads' is missing"),
        (V3 | {"moe_intermediate_size": None}, "'moe_intermediate_size' is missing"),
        (MISTRAL | {"model_type": "mixtral"}, "'num_experts_per_tok' is missing"),
        (MISTRAL | {"moe": {"num_experts": 8}}, "cannot price, as 'moe' shows"),
        (MISTRAL | {"num_experts_per_tok": 2}, "'num_local_experts' is missing"),
        (MISTRAL | {"num_local_experts": 8}, "'num_experts_per_tok' is missing"),
        (LLAMA3 | {"model_type": "new", "architectures": ["NewForMaskedLM"]}, "a task other than"),
        (GPT2 | {"add_cross_attention": True}, "an encoder .* 'add_cross_attention'"),
        (OPT | {"word_embed_proj_dim": 512}, "embeddings of another width"),
        (LLAMA3 | {"num_hidden_layers": 10**12}, "layers must be from 1 to 1024"),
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


@pytest.mark.parametrize(
    ("config", "window", "full_layers"),
    [
        (MISTRAL, 4096, 0),
        (MIXTRAL, 0, 0),
        (MISTRAL | {"layer_types": ["full_attention", "sliding_attention"] * 16}, 4096, 16),
        (MISTRAL | {"layer_types": ["full_attention"] * 32}, 0, 0),
        (
            QWEN2 | {"use_sliding_window": True, "sliding_window": 99, "max_window_layers": 21},
            99,
            21,
        ),
        (GEMMA, 4096, 21),
        (GEMMA | {"model_type": "gemma3_text", "sliding_window": 512}, 512, 7),
        (LLAMA3 | {"sliding_window": 99, "sliding_window_pattern": "LLLG"}, 99, 8),
        (OSS, 128, 12),
        (SCOUT, 8192, 12),
    ],
)
def test_layers_with_and_without_a_window(load, config, window, full_layers):
    model = load(config)
    assert (model.window, model.full_layers, model.chunked) == (
        window,
        full_layers,
        config is SCOUT,
    )


def test_layers_with_and_without_experts(load):
    def dense(**keys):
        model = load(MIXTRAL | keys)
        return model.dense_layers, model.later_dense_layers

    assert (load(V3), load(V3).active_parameters) == (DEEPSEEK, approx(37.55e9, 1e-3))
    assert load(MIXTRAL | {"model_type": "mistral", "sliding_window": None}) == load(MIXTRAL)
    assert dense(decoder_sparse_step=2) == dense(interleave_moe_layer_step=2) == (1, 15)
    assert dense(mlp_only_layers=[0, 1, 31]) == (2, 1)
    assert dense(mlp_layer_types=["dense"] + ["sparse"] * 31) == dense(num_dense_layers=1) == (1, 0)
    assert dense(moe_layer_freq=2) == dense(moe_layer_freq=[1, 0] * 16) == (0, 16)
    assert load(V3, layers=2).experts == 0
    assert (load(SCOUT).shared_hidden, load(SCOUT).ffn_hidden) == (8192, 16384)


def test_absent_keys_mean_what_they_do_to_transformers(load):
    usual = ("n_shared_experts", "q_lora_rank", "first_k_dense_replace")
    assert load({key: x for key, x in V3.items() if key not in usual}) == DEEPSEEK
    assert load(V3 | {"q_lora_rank": None}).q_rank == 0


def test_what_is_left_out_or_unknown_is_said(load):
    whole = {"model_type": "llava", "text_config": LLAMA3, "tie_word_embeddings": True}
    with pytest.warns(RuntimeWarning, match="only its text model is planned"):
        assert load(whole) == replace(LLAMA, tied_embeddings=True)
    with pytest.warns(RuntimeWarning, match="unknown model_type 'kimi_k2', so only its keys"):
        assert load(V3 | {"model_type": "kimi_k2"}) == DEEPSEEK
    with pytest.warns(RuntimeWarning, match="set mtp_layers to 1 if you train it"):
        assert load(V3 | {"num_nextn_predict_layers": 1}) == DEEPSEEK
    with_prediction = load(V3 | {"num_nextn_predict_layers": 1}, mtp_layers=1)
    assert with_prediction.parameters - DEEPSEEK.parameters == approx(11.61e9, 1e-3)


@pytest.mark.filterwarnings("ignore:.*unknown model_type")
def test_an_unknown_type_is_gated_as_its_activation_suggests(load):
    def is_gated(activation, kind="new", **overrides):
        return load(LLAMA3 | {"model_type": kind, "hidden_act": activation}, **overrides).gated

    assert [is_gated(name) for name in (" SiLU", "geglu", "gelu_new", "relu2")] == [1, 1, 0, 0]
    assert is_gated("gelu", kind="Llama") == is_gated("tanh", gated=True) is True
    with pytest.raises(ValueError, match="'tanh' does not show whether it is gated"):
        is_gated("tanh")


def test_whole_numbers_may_be_written_as_floats(load):
    assert load({key: float(x) if isinstance(x, int) else x for key, x in V3.items()}) == DEEPSEEK


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", sorted(DEFAULTS.keys() - {"qwen"}))  # transformers lacks that one.
def test_each_known_type_is_read_as_transformers_builds_it(load, kind):
    if not importlib.util.find_spec("transformers"):
        pytest.skip("transformers is not installed")
    import torch
    from transformers import AutoConfig, AutoModel

    # Sizes without which these classes' defaults make no model.
    lacking = {"deepseek_v2": {"num_experts_per_tok": 6}, "glm4_moe": {"head_dim": 128}}
    config = AutoConfig.for_model(
        kind, **lacking.get(kind, {"head_dim": 128} if kind == "ministral" else {})
    )
    keys = json.loads(config.to_json_string(use_diff=False))
    with torch.device("meta"):
        parameters = sum(each.numel() for each in AutoModel.from_config(config).parameters())
    model = load(keys)
    head = 0 if model.tied_embeddings else model.vocab * model.hidden
    assert model.parameters - head == approx(parameters, 2e-3)
    # Older releases left these keys out.
    terse = {
        key: x
        for key, x in keys.items()
        if key not in ("tie_word_embeddings", "layer_types", "sliding_window")
    }
    assert load(terse) == model
    # These keys all have their defaults, so leaving one out changes nothing, or is refused.
    terse.pop("mlp_layer_types", None)
    for absent in terse.keys() - lacking.get(kind, {}).keys():
        with contextlib.suppress(ValueError):
            found = load({key: x for key, x in terse.items() if key != absent})
            is_unused = model.experts and not model.dense_layers + model.later_dense_layers
            assert (replace(found, ffn_hidden=model.ffn_hidden) if is_unused else found) == model
