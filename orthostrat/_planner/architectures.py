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
            *("deepseek_v2", "deepseek_v3", "glm", "glm4", "glm4_moe", "glm4_moe_lite", "granite"),
            *("granitemoe", "granitemoeshared", "llama", "minimax_m2", "ministral3", "bitnet"),
            *("mixtral", "olmo", "olmo2", "olmoe", "phi3", "phimoe", "qwen", "qwen3_vl_text"),
            *("seed_oss", "stablelm"),
        )
    },
    **dict.fromkeys(("qwen2", "qwen2_moe", "qwen3", "qwen3_moe"), _WINDOW_OFF),
    **dict.fromkeys(("cohere", "ernie4_5", "ernie4_5_moe", "qwen3_vl_moe_text"), _TIED),
    **dict.fromkeys(("gpt2", "gpt_bigcode"), _GPT2),
    **dict.fromkeys(("gpt_neox", "gptj", "phi"), _UNGATED),
    "cohere2": _TIED | {"sliding_window": 4096, "sliding_window_pattern": 4},
    "gemma": _GEMMA,
    "gemma2": _GEMMA | {"sliding_window": 4096, "sliding_window_pattern": 2},
    # Its multimodal files list only the sizes that differ from these.
    "gemma3_text": _GEMMA
    | {"sliding_window": 4096, "sliding_window_pattern": 6, "max_position_embeddings": 131072}
    | {"num_attention_heads": 8, "num_key_value_heads": 4, "vocab_size": 262208},
    "gpt_oss": {"sliding_window": 128, "sliding_window_pattern": 2},
    "llama4_text": {
        "attention_chunk_size": 8192,
        "no_rope_layer_interval": 4,
        "n_shared_experts": 1,
    },
    "ministral": {"sliding_window": 4096},
    "mistral": {"sliding_window": 4096},
    "olmo3": {"sliding_window": 4096, "sliding_window_pattern": 4},
    "opt": _GPT2 | {"resid_pdrop": 0, "dropout": 0.1},
    "smollm3": _TIED | _WINDOW_OFF,
    "starcoder2": _TIED | _UNGATED,
}

# Keys whose absence means another size than it does in a Llama.
REQUIRED = {
    **dict.fromkeys(("mistral", "mixtral", "qwen2", "qwen2_moe"), ("num_key_value_heads",)),
    **dict.fromkeys(("qwen3", "gpt_oss", "llama4_text"), ("num_key_value_heads", "head_dim")),
    "qwen3_moe": ("num_key_value_heads", "moe_intermediate_size"),
    **dict.fromkeys(("deepseek_v2", "deepseek_v3", "glm4_moe_lite"), ("kv_lora_rank",)),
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
