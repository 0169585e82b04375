"""Reads the config.json of a Hugging Face model, by its keys rather than its model_type.

A size is never guessed. One that is absent has a default only where it follows from the others, or
where published files rely on one. A key that changes the cost is read or refused.
"""

import os
import re
import warnings
from collections.abc import Callable, Mapping
from itertools import cycle, islice, takewhile
from typing import Any, TypeVar

from orthostrat import _documents
from orthostrat._planner.architectures import (
    DEFAULTS,
    REQUIRED,
    UNPRICED,
    UNPRICED_IF_UNREAD,
    find_unpriced,
)

_MAX_BYTES = 1 << 20
_MAX_LAYERS = 1024
_Model = TypeVar("_Model")

# Model's keyword, and the keys that may hold it.
_SIZES = {
    "layers": ("num_hidden_layers", "n_layer"),
    "hidden": ("hidden_size", "n_embd"),
    "heads": ("num_attention_heads", "n_head"),
    "vocab": ("vocab_size",),
    "seq_len": ("max_position_embeddings", "n_positions", "max_sequence_length", "seq_length"),
}
_FFN = (
    *("intermediate_size_mlp", "dense_intermediate_size", "intermediate_size"),
    *("ffn_hidden_size", "ffn_dim", "n_inner"),
)
_EXPERTS = ("num_local_experts", "n_routed_experts", "num_experts", "moe_num_experts")
_CHOSEN = ("num_experts_per_tok", "experts_per_token", "moe_k", "moe_topk")
_SHARED = ("n_shared_experts", "num_shared_experts", "moe_num_shared_experts")
_DROPOUTS = ("attn_pdrop", "resid_pdrop", "hidden_dropout", "residual_dropout", "dropout")
_IS_LOCAL = {
    **dict.fromkeys(("full_attention", "attention"), False),
    **dict.fromkeys(("sliding_attention", "chunked_attention"), True),
}


class _Keys:
    """A config's keys over the defaults of its type. It notes which keys were read."""

    def __init__(self, config: dict[str, Any]) -> None:
        self.config = config
        self.kind = _documents.field(config, "model_type", str).strip().lower()
        self._values = DEFAULTS.get(self.kind, {}) | config
        self.unread = dict.fromkeys(config)

    def get(self, kind: type | None, *keys: str, least: int = 0) -> Any:
        """The value of the first of these keys that has one, or None."""
        for key in keys:
            self.unread.pop(key, None)
        if not (present := [key for key in keys if self._values.get(key) is not None]):
            return None
        value = self._values[present[0]]
        if kind is int and isinstance(value, float) and value.is_integer():
            value = int(value)
        if kind is not None:
            _documents.checked(value, kind, repr(present[0]))
        if kind is int and value < least:
            raise ValueError(f"{present[0]!r} must be at least {least}, not {value}")
        return value

    def size(self, *keys: str) -> int:
        found: int | None = self.get(int, *keys, least=1)
        if found is None:
            is_gpt2 = "n_embd" in self.config or "n_layer" in self.config
            raise ValueError(f"{keys[is_gpt2 and len(keys) > 1]!r} is missing")
        return found

    def per_layer(self, key: str, meanings: Mapping[Any, bool], layers: int) -> list[bool] | None:
        """A list with an entry for each layer. It repeats if `layers` was raised."""
        if not (entries := self.get(list, key)):
            return None
        for entry in entries:
            if not isinstance(entry, str | int) or entry not in meanings:
                raise self.refusal(f"layers of the type {entry!r:.40}", key)
        if len(entries) < (stated := self.get(int, *_SIZES["layers"]) or 0):
            raise ValueError(f"{key!r} has {len(entries)} entries, for {stated} layers")
        return [meanings[entry] for entry in islice(cycle(entries), layers)]

    def refusal(self, what: str, key: str) -> ValueError:
        classes = self.config.get("architectures")
        named = f" ({classes[0]!r:.60})" if classes and isinstance(classes, list) else ""
        return ValueError(
            f"{self.kind!r:.60}{named} has {what} that the planner cannot price, as {key!r:.60} "
            "shows. To plan a transformer like it, give plain sizes in place of the config"
        )


def _read_attention(keys: _Keys) -> dict[str, Any]:
    kv_heads = keys.get(int, "num_key_value_heads", "num_kv_heads", least=1)
    head_dim = keys.get(int, "head_dim", "kv_channels", least=1)
    if keys.get(bool, "multi_query") and not keys.get(bool, "new_decoder_architecture"):
        kv_heads = 1
    if not (kv_rank := keys.get(int, "kv_lora_rank")):
        value_dim = keys.get(int, "v_head_dim") or 0
        return {"kv_heads": kv_heads, "head_dim": head_dim, "value_dim": value_dim}
    keys.get(int, "qk_head_dim")  # The sum of its two parts.
    rope_dim = keys.get(int, "qk_rope_head_dim")
    rope_dim = keys.size("qk_rope_head_dim") if rope_dim is None else rope_dim
    return {
        "head_dim": keys.size("qk_nope_head_dim") + rope_dim,
        "rope_dim": rope_dim,
        "value_dim": keys.size("v_head_dim"),
        "kv_rank": kv_rank,
        "q_rank": keys.get(int, "q_lora_rank") or 0,
    }


def _find_local_layers(keys: _Keys, layers: int) -> list[bool]:
    """Which layers have the window, if the config has one."""
    listed = keys.per_layer("layer_types", _IS_LOCAL, layers)
    first = keys.get(int, "max_window_layers")
    is_switched_on = keys.get(bool, "use_sliding_window")
    names = ("_sliding_window_pattern", "sliding_window_pattern", "global_attn_every_n_layers")
    if listed or is_switched_on is False:
        keys.get(None, *names)
        return listed or [False] * layers
    if keys.get(int, "attention_chunk_size"):
        if rotary := keys.per_layer("no_rope_layers", {1: True, 0: False}, layers):
            return rotary
        names = (*names[:2], "no_rope_layer_interval")
    if isinstance(letters := keys.get(None, *names), str) and letters:
        return [letter == "L" for letter in islice(cycle(letters), layers)]
    if period := keys.get(int, *names):
        return [(index + 1) % period != 0 for index in range(layers)]
    if not is_switched_on or keys.kind == "qwen3_moe":
        return [True] * layers
    first = keys.size("max_window_layers") if first is None else first
    if keys.kind == "qwen2_moe":
        return [index % 2 == 0 and index < first for index in range(layers)]
    return [index >= first for index in range(layers)]


def _read_windows(keys: _Keys, layers: int) -> dict[str, Any]:
    local = _find_local_layers(keys, layers)
    window = keys.get(int, "sliding_window", "sliding_window_size")
    chunk = keys.get(int, "attention_chunk_size")
    if any(local) and not (window or chunk) and keys.get(list, "layer_types"):
        raise ValueError("'layer_types' has layers with a window, but 'sliding_window' is missing")
    if not any(local) or not (window or chunk):
        return {}
    return {"window": window or chunk, "chunked": not window, "full_layers": local.count(False)}


def _find_expert_layers(keys: _Keys, layers: int) -> list[bool]:
    first = keys.get(int, "first_k_dense_replace", "num_dense_layers", "moe_layer_start_index") or 0
    last = keys.get(int, "moe_layer_end_index", least=-1)
    steps = ("decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_interval")
    step = keys.get(int, *steps, least=1) or 1
    without, within = keys.get(list, "mlp_only_layers") or [], keys.get(list, "moe_layers")
    listed = keys.per_layer("mlp_layer_types", {"dense": False, "sparse": True}, layers)
    if isinstance(keys.get(None, "moe_layer_freq"), list):
        return keys.per_layer("moe_layer_freq", {0: False, 1: True}, layers) or [True] * layers
    period = keys.get(int, "moe_layer_freq", least=1) or 1
    if within is not None:
        return [index in within for index in range(layers)]
    return listed or [
        first <= index <= (layers if last in (None, -1) else last)
        and (index + 1) % step == index % period == 0
        and index not in without
        for index in range(layers)
    ]


def _read_experts(keys: _Keys, layers: int) -> dict[str, Any]:
    experts, sparse = keys.get(int, *_EXPERTS) or 0, _find_expert_layers(keys, layers)
    chosen = keys.get(int, *_CHOSEN)
    width = keys.get(int, "moe_intermediate_size")
    shared = keys.get(int, "shared_expert_intermediate_size", "shared_intermediate_size")
    count = keys.get(int, *_SHARED) or 0
    if not experts and chosen and not any(key in keys.config for key in _EXPERTS):
        raise ValueError(f"{_EXPERTS[0]!r} is missing, though each token has {chosen} experts")
    if not (experts and any(sparse)):
        return {}
    width = width or keys.size("intermediate_size")
    dense_layers = len(list(takewhile(lambda has_experts: not has_experts, sparse)))
    return {
        "experts": experts,
        "experts_per_token": keys.size(*_CHOSEN),
        "expert_hidden": width,
        "shared_hidden": count * width if shared is None else shared,
        "dense_layers": dense_layers,
        "later_dense_layers": sparse.count(False) - dense_layers,
    }


def _is_gated(keys: _Keys) -> bool:
    """No key says so. For an unknown type, the activation function is the best evidence."""
    if keys.kind in DEFAULTS:
        return bool(DEFAULTS[keys.kind].get("gated", True))
    name = keys.get(str, "hidden_act", "activation_function", "activation") or "silu"
    # Only the Gemmas, which are gated, have the key "hidden_activation".
    if (
        re.fullmatch(r"silu|swish|\w+glu", name.strip().lower())
        or "hidden_activation" in keys.config
    ):
        return True
    if re.fullmatch(r"\w*elu\w*", name.strip().lower()):
        return False
    raise ValueError(f"its activation {name!r:.40} does not show whether it is gated; set gated")


def _read_features(keys: _Keys, given: Mapping[str, Any]) -> dict[str, Any]:
    biases = ("use_bias", "attention_bias", "mlp_bias")
    return {
        "gated": given["gated"] if "gated" in given else _is_gated(keys),
        "biases": any(keys.get(bool, key) for key in biases),
        "dropout": any(keys.get(None, key) for key in _DROPOUTS),
        "tied_embeddings": bool(keys.get(bool, "tie_word_embeddings")),
        "flash_attention": True,
    }


def _refuse_unpriced(keys: _Keys, patterns: Mapping[str, str]) -> None:
    for key in keys.unread:
        if keys.config[key] and (what := find_unpriced(key, patterns)):
            raise keys.refusal(what, key)


def _read_sizes(keys: _Keys, given: Mapping[str, Any]) -> dict[str, Any]:
    _refuse_unpriced(keys, UNPRICED)
    names = _SIZES | {"seq_len": ("seq_length",)} if keys.kind == "qwen" else _SIZES
    sizes = {name: given[name] if name in given else keys.size(*names[name]) for name in names}
    stand_ins = {"num_key_value_heads": "kv_heads", "head_dim": "head_dim"}
    for key, kinds in REQUIRED.items():
        if keys.kind in kinds and stand_ins.get(key) not in given:
            keys.size(key)
    # Model refuses what is no number of layers.
    layers = sizes["layers"] if sizes["layers"] in range(1, _MAX_LAYERS + 1) else 1
    sizes |= _read_features(keys, given) | _read_attention(keys)
    sizes |= _read_windows(keys, int(layers)) | _read_experts(keys, int(layers))
    sizes["ffn_hidden"] = keys.get(int, *_FFN, least=1)
    if sizes["gated"] and not (sizes["ffn_hidden"] or "experts" in sizes or "ffn_hidden" in given):
        keys.size("intermediate_size")
    if keys.kind == "qwen" and sizes["ffn_hidden"]:
        sizes["ffn_hidden"] //= 2  # The first Qwen counts both halves of the gate.
    if keys.get(bool, "learned_positions") and "positions" not in given:
        longer = sizes["seq_len"] if isinstance(sizes["seq_len"], int) else 0
        sizes["positions"] = max(keys.size(*_SIZES["seq_len"]), longer)
    if keys.get(int, "word_embed_proj_dim") not in (None, keys.get(int, *_SIZES["hidden"])):
        raise keys.refusal("embeddings of another width", "word_embed_proj_dim")
    _refuse_unpriced(keys, UNPRICED_IF_UNREAD)
    return sizes | dict(given)


def _find_text_model(config: dict[str, Any], remarks: list[str]) -> dict[str, Any]:
    sections = [key for key in ("text_config", "llm_config", "language_config") if config.get(key)]
    if sections or config.get("vision_config") or config.get("audio_config"):
        remarks.append("is of a multimodal model, and only its text model is planned")
    if not sections:
        return config
    outer = {key: config[key] for key in ("model_type", "tie_word_embeddings") if key in config}
    text: dict[str, Any] = _documents.field(config, sections[0], dict)
    return outer | text


def _read_model(
    config: dict[str, Any], given: dict[str, Any], remarks: list[str]
) -> dict[str, Any]:
    keys = _Keys(_find_text_model(config, remarks))
    if keys.kind not in DEFAULTS:
        classes = keys.get(list, "architectures") or ["ForCausalLM"]
        if not str(classes[0]).endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")):
            raise keys.refusal("a task other than predicting the next token", "architectures")
        remarks.append(
            f"has the unknown model_type {keys.kind!r:.60}, so only its keys are read; "
            "check the number of parameters"
        )
    sizes = _read_sizes(keys, given)
    predictions = keys.get(int, "num_nextn_predict_layers", "num_mtp_layers")
    if predictions and "mtp_layers" not in given:
        remarks.append(
            "has multi-token prediction, which is left out, as transformers leaves it out; "
            f"set mtp_layers to {predictions} if you train it"
        )
    return sizes


def read_config(make: Callable[..., _Model], path: str, overrides: Mapping[str, Any]) -> _Model:
    if os.path.isdir(path):
        path = os.path.join(path, "config.json")
    given = {name: value for name, value in overrides.items() if value is not None}
    if "family" in given:
        raise ValueError("a config names its own family; override single features instead")
    remarks: list[str] = []
    try:
        with open(path, "rb") as file:
            config = _documents.read_object(file, _MAX_BYTES)
        model = make(family="llama", **_read_model(config, given, remarks))
    except ValueError as error:
        raise ValueError(f"the config {path!r} cannot be used: {error}") from None
    for remark in remarks:
        warnings.warn(f"the config {path!r} {remark}", RuntimeWarning, stacklevel=3)
    return model
