"""The sizes of the models in published tables of runs, from their configs and their recipes."""

from typing import Any

from orthostrat import Model

_LLAMA = {"kv_heads": 8, "vocab": 128256}
_LATENT = {"heads": 128, "head_dim": 192, "rope_dim": 64, "value_dim": 128}
_LATENT |= {"kv_rank": 512, "q_rank": 1536}
_QWEN = {"kv_heads": 4, "head_dim": 128, "vocab": 151936, "experts": 128, "experts_per_token": 8}

SIZES: dict[str, dict[str, Any]] = {
    "Llama 3 8B": _LLAMA | {"layers": 32, "hidden": 4096, "heads": 32, "ffn_hidden": 14336},
    "Llama 3 70B": _LLAMA | {"layers": 80, "hidden": 8192, "heads": 64, "ffn_hidden": 28672},
    "Llama 3 405B": _LLAMA | {"layers": 126, "hidden": 16384, "heads": 128, "ffn_hidden": 53248},
    "Grok 1": _LLAMA
    | {"layers": 64, "hidden": 6144, "heads": 48}
    | {"experts": 8, "experts_per_token": 2, "expert_hidden": 32768},
    "DeepSeek-V2": _LATENT
    | {"layers": 60, "hidden": 5120, "vocab": 102400, "ffn_hidden": 12288, "dense_layers": 1}
    | {"experts": 160, "experts_per_token": 6, "expert_hidden": 1536, "shared_hidden": 3072},
    "DeepSeek-V3": _LATENT
    | {"layers": 61, "hidden": 7168, "vocab": 129280, "ffn_hidden": 18432, "dense_layers": 3}
    | {"experts": 256, "experts_per_token": 8, "expert_hidden": 2048, "shared_hidden": 2048},
    "Qwen3 30B": _QWEN | {"layers": 48, "hidden": 2048, "heads": 32, "expert_hidden": 768},
    "Qwen3 235B": _QWEN | {"layers": 94, "hidden": 4096, "heads": 64, "expert_hidden": 1536},
    "GPT-OSS 120B": {"layers": 36, "hidden": 2880, "heads": 64, "kv_heads": 8, "head_dim": 64}
    | {"vocab": 201088, "window": 128, "full_layers": 18, "biases": True}
    | {"experts": 128, "experts_per_token": 4, "expert_hidden": 2880},
}
_PATTERNS = {
    "Llama 3 8B": ("llama", "8b"),
    "Llama 3 70B": ("llama", "70b"),
    "Llama 3 405B": ("llama", "405b"),
    "Grok 1": ("grok",),
    "DeepSeek-V2": ("deepseekv2",),
    "DeepSeek-V3": ("deepseekv3",),
    "Qwen3 30B": ("qwen3_30b",),
    "Qwen3 235B": ("qwen3_235b",),
    "GPT-OSS 120B": ("gpt oss 120b",),
}


def find_name(text: str) -> str:
    """Each table spells a model in its own way."""
    for name, parts in _PATTERNS.items():
        if all(part in text.lower() for part in parts):
            return name
    raise ValueError(f"the sizes of {text!r} are not known")


def make_model(name: str, seq_len: int, **changes: Any) -> Model:
    return Model(family="llama", seq_len=seq_len, **SIZES[name] | changes)
