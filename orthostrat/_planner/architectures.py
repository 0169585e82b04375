"""What a Hugging Face config.json leaves to its model_type, and the keys that cannot be priced."""

import re
from collections.abc import Mapping
from typing import Any

_TIED = {"tie_word_embeddings": True}
_GEMMA = _TIED | {"head_dim": 256}
_UNGATED = {"gated": False, "use_bias": True}
_GPT2 = _TIED | _UNGATED | {"learned_positions": True, "resid_pdrop": 0.1}
_WINDOW_OFF = {"use_sliding_window": False}

# The values that transformers gives to absent keys, where they are not a Llama's. "gated" and
# "learned_positions" stand for what only its code says. Tests compare each type with transformers.
DEFAULTS: dict[str, dict[str, Any]] = {
    **{
        name: {}
        for name in (
            *("bitnet", "granite", "granitemoe", "granitemoeshared", "llama", "minimax_m2"),
            *("ministral3", "mixtral", "olmo", "olmo2", "olmoe", "phi3", "phimoe", "qwen"),
            *("qwen3_vl_text", "stablelm"),
        )
    },
    **dict.fromkeys(("qwen2", "qwen3", "qwen3_moe"), _WINDOW_OFF),
    **dict.fromkeys(("cohere", "ernie4_5", "qwen3_vl_moe_text"), _TIED),
    **{name: {"attention_bias": True} for name in ("glm", "glm4")},
    **dict.fromkeys(("gpt_neox", "gptj", "phi"), _UNGATED),
    "cohere2": _TIED | {"sliding_window": 4096, "sliding_window_pattern": 4},
    "deepseek_v2": {"n_shared_experts": 2, "q_lora_rank": 1536},
    "deepseek_v3": {"n_shared_experts": 1, "q_lora_rank": 1536, "first_k_dense_replace": 3},
    "ernie4_5_moe": _TIED | {"moe_num_shared_experts": 2, "moe_layer_start_index": 1},
    "gemma": _GEMMA,
    "gemma2": _GEMMA | {"sliding_window": 4096, "sliding_window_pattern": 2},
    # Its multimodal files list only the sizes that differ from these.
    "gemma3_text": _GEMMA
    | {"sliding_window": 4096, "sliding_window_pattern": 6, "max_position_embeddings": 131072}
    | {"num_attention_heads": 8, "num_key_value_heads": 4, "vocab_size": 262208},
    "glm4_moe": {"n_shared_experts": 1, "first_k_dense_replace": 1},
    "glm4_moe_lite": {"n_shared_experts": 1, "q_lora_rank": 768, "first_k_dense_replace": 1},
    "gpt2": _GPT2,
    "gpt_bigcode": _GPT2 | {"multi_query": True},
    "gpt_oss": {"sliding_window": 128, "sliding_window_pattern": 2, "attention_bias": True},
    "llama4_text": {
        "attention_chunk_size": 8192,
        "no_rope_layer_interval": 4,
        "n_shared_experts": 1,
    },
    "ministral": {"sliding_window": 4096},
    "mistral": {"sliding_window": 4096},
    "olmo3": {"sliding_window": 4096, "sliding_window_pattern": 4},
    "opt": _GPT2 | {"resid_pdrop": 0, "dropout": 0.1},
    "qwen2_moe": _WINDOW_OFF | {"shared_expert_intermediate_size": 5632},
    "seed_oss": {"attention_bias": True, "residual_dropout": 0.1},
    "smollm3": _TIED | _WINDOW_OFF,
    "starcoder2": _TIED | _UNGATED,
}

# Keys whose absence means another size than it does in a Llama, and the types for which it does.
_LATENT = ("deepseek_v2", "deepseek_v3", "glm4_moe_lite")
_NARROW_EXPERTS = (*_LATENT, "glm4_moe", "qwen2_moe", "qwen3_moe", "qwen3_vl_moe_text")
_OWN_HEAD_DIM = (
    *("ernie4_5", "glm", "glm4", "gpt_oss", "llama4_text", "minimax_m2", "ministral3", "qwen3"),
    *("qwen3_vl_text", "seed_oss"),
)
REQUIRED = {
    "num_key_value_heads": (
        *_OWN_HEAD_DIM,
        *("bitnet", "ernie4_5_moe", "gemma", "gemma2", "glm4_moe", "ministral", "mistral"),
        *("mixtral", "phimoe", "qwen2", "qwen2_moe", "qwen3_moe", "qwen3_vl_moe_text", "smollm3"),
        *("stablelm", "starcoder2"),
    ),
    "head_dim": _OWN_HEAD_DIM,
    "kv_lora_rank": _LATENT,
    "moe_intermediate_size": (*_NARROW_EXPERTS, "ernie4_5_moe"),
    "num_experts_per_tok": (
        *_NARROW_EXPERTS,
        *("gpt_oss", "granitemoe", "granitemoeshared", "llama4_text", "minimax_m2", "mixtral"),
        *("olmoe", "phimoe"),
    ),
    "intermediate_size_mlp": ("llama4_text",),
}

UNPRICED = {
    "state-space or convolution layers": r".*mamba.*|.*ssm_.*|state_size|lru_.*"
    r"|(short_)?conv(1d)?_(kernel.*|dim|width|L_cache)"
    r"|time_step_.*|hybrid_override_pattern|layers_block_type|block_types",
    "linear attention": r"linear_(attn|conv|head|key|num|value).*|kda_.*|attn_type_list"
    r"|full_attention_interval|layer_group_size",
    "sparse or compressed attention": r"index(er)?_.*|compress_.*|o_lora_rank|attention_types",
    "an encoder": r"is_encoder.*|(num_)?encoder_layers|.*cross_attention.*|type_vocab_size"
    r"|use_bidirectional_attention",
    "layers that repeat or share their keys": r"loop_.*|n_recurrent_.*|._cycles|kv_source_layers"
    r"|num_kv_shared_layers|attention_k_eq_v",
    "layers of different sizes": r"swa_.*|.*_per_layer|block_configs|use_double_wide_mlp",
    "more embeddings or residual streams": r"hc_.*|altup_.*|.*_per_layer_input|ngram.*|ple_.*",
    "a gate on its attention": r"gating|attn_output_gate|use_attention_gate|output_gate_type",
    "sizes in a section of their own": r"attn_config|ffn_config",
}
UNPRICED_IF_UNREAD = {
    "experts, windows or widths of a kind": r"(.*_)?(experts?|moe|window|dense|lora_rank|"
    r"intermediate_size|head_dim)(_.*)?",
    "shared keys and values of a kind": r".*(kv|key_value)_(n_)?heads?|multi_query_.*"
    r"|num_(query|attention)_groups",
}
# Keys that may match those patterns, but change only the values that are computed.
_HARMLESS = (
    r".*(scal(e|ing)|_eps|norm|loss|jitter|softcap|limit|logits|_bias|selection|scor|dtype).*"
    r"|moe_apply_router_weight_on_input|enable_moe_fp32_combine|moe_(gate_act|capacity|group)"
)


def find_unpriced(key: str, patterns: Mapping[str, str]) -> str | None:
    """What a key says of the model, if it changes the cost."""
    for what, pattern in patterns.items():
        if re.fullmatch(pattern, key) and not re.fullmatch(_HARMLESS, key):
            return what
    return None
