"""A Llama model's layers for finetune_llama.py, under the names of Hugging Face's weights.

A rank builds only its pipeline stage, and only its share of each layer's heads and hidden units.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, linear, scaled_dot_product_attention, silu
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding, apply_rotary_pos_emb

from orthostrat import Group, Part
from orthostrat.torch import copy_to_group, reduce_from_group


def share(count: int, index: int, parts: int) -> range:
    return range(count * index // parts, count * (index + 1) // parts)


class SplitLinear(nn.Module):
    """This rank's rows (`dim=0`) or columns (`dim=1`) of a weight, which is cut between `units`."""

    def __init__(self, shape: tuple[int, int], dim: int, units: int, mp: Group) -> None:
        super().__init__()
        own, unit = share(units, mp.rank, mp.nranks), shape[dim] // units
        start, size = [0, 0], list(shape)
        start[dim], size[dim] = own.start * unit, len(own) * unit
        self.weight, self.start, self.shape = nn.Parameter(torch.empty(size)), start, shape

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight)


class Attention(nn.Module):
    """Each rank has whole key-value heads, with their query heads. The shares may be uneven."""

    def __init__(self, config: Any, mp: Group) -> None:
        super().__init__()
        width, groups, self.head = config.hidden_size, config.num_key_value_heads, config.head_dim
        self.q_proj = SplitLinear((config.num_attention_heads * self.head, width), 0, groups, mp)
        self.k_proj = SplitLinear((groups * self.head, width), 0, groups, mp)
        self.v_proj = SplitLinear((groups * self.head, width), 0, groups, mp)
        self.o_proj = SplitLinear((width, config.num_attention_heads * self.head), 1, groups, mp)

    def forward(self, x: Tensor, rotation: tuple[Tensor, Tensor]) -> Any:
        q, k, v = (
            project(x).unflatten(-1, (-1, self.head)).transpose(1, 2)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        q, k = apply_rotary_pos_emb(q, k, *rotation)
        heads = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self.o_proj(heads.transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self, config: Any, mp: Group) -> None:
        super().__init__()
        width, hidden = config.hidden_size, config.intermediate_size
        self.gate_proj = SplitLinear((hidden, width), 0, hidden, mp)
        self.up_proj = SplitLinear((hidden, width), 0, hidden, mp)
        self.down_proj = SplitLinear((width, hidden), 1, hidden, mp)

    def forward(self, x: Tensor) -> Any:
        return self.down_proj(silu(self.gate_proj(x)) * self.up_proj(x))


class Layer(nn.Module):
    def __init__(self, config: Any, mp: Group) -> None:
        super().__init__()
        self.self_attn, self.mlp, self.mp = Attention(config, mp), Mlp(config, mp), mp
        self.input_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(self, x: Tensor, rotation: tuple[Tensor, Tensor]) -> Tensor:
        mp = self.mp
        normed = copy_to_group(self.input_layernorm(x), mp)
        x = x + reduce_from_group(self.self_attn(normed, rotation), mp)
        normed = copy_to_group(self.post_attention_layernorm(x), mp)
        return x + reduce_from_group(self.mlp(normed), mp)


class Stage(nn.Module):
    """The first stage takes tokens, and the last returns logits. The weights are left to a load."""

    def __init__(self, config: Any, mp: Group, stage: int = 0, stages: int = 1) -> None:
        super().__init__()
        numbers = share(config.num_hidden_layers, stage, stages)
        self.layers = nn.ModuleDict({str(number): Layer(config, mp) for number in numbers})
        self.rotary, self.config = LlamaRotaryEmbedding(config), config
        self.is_first, self.is_last = stage == 0, stage == stages - 1
        table = config.vocab_size, config.hidden_size
        if self.is_first or (self.is_last and config.tie_word_embeddings):
            self.table = nn.Parameter(torch.empty(table))
        if self.is_last:
            self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
            tied = config.tie_word_embeddings
            self.head = self.table if tied else nn.Parameter(torch.empty(table))

    def forward(self, x: Tensor) -> Tensor:
        if self.is_first:
            x = embedding(x, self.table, self.config.pad_token_id)
        rotation = self.rotary(x, torch.arange(x.shape[1], device=x.device)[None])
        for layer in self.layers.values():
            x = layer(x, rotation)
        return linear(self.norm(x), self.head) if self.is_last else x

    def entries(self) -> dict[str, Any]:
        """Where each parameter lies in the whole model. A tied head goes by the table's name."""
        renamed = {"table": "model.embed_tokens.weight", "head": "lm_head.weight"}
        entries: dict[str, Any] = {}
        for name, weight in self.named_parameters():
            owner = self.get_submodule(name.rpartition(".")[0])
            entries[renamed.get(name, f"model.{name}")] = (
                Part(weight, owner.start, owner.shape) if isinstance(owner, SplitLinear) else weight
            )
        return entries


def check_supported(config: Any, mp: int) -> None:
    """Raises ValueError if these layers would compute something else than the model's own."""
    wanted = {"model_type": "llama", "hidden_act": "silu", "attention_dropout": 0}
    for key, value in (wanted | {"attention_bias": False, "mlp_bias": False}).items():
        if getattr(config, key) != value:
            raise ValueError(f"the model's {key} is {getattr(config, key)!r}, and not {value!r}")
    if mp > config.num_key_value_heads:
        raise ValueError(f"mp={mp} exceeds the {config.num_key_value_heads} key-value heads")
