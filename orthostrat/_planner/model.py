"""The sizes of a transformer."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

from orthostrat import _core
from orthostrat._paths import user_path

FAMILIES = ("gpt", "llama")


@dataclass(frozen=True, init=False)
class Model:
    """A dense decoder-only transformer, trained on sequences of `seq_len` tokens.

    `family` gives the defaults of what follows `window`. "gpt" has biases, dropout, learned
    positions and tied embeddings, and stores its attention scores. "llama" has none of those, and
    has a gated feed-forward layer and flash attention.
    """

    __module__ = "orthostrat"

    layers: int
    hidden: int
    heads: int
    seq_len: int
    vocab: int
    kv_heads: int
    head_dim: int
    ffn_hidden: int
    window: int
    """The most keys that a query sees, or 0 for all."""
    positions: int
    """The rows of the learned position table, or 0 for rotary positions."""
    gated: bool
    biases: bool
    dropout: bool
    tied_embeddings: bool
    flash_attention: bool

    def __init__(
        self,
        *,
        layers: int,
        hidden: int,
        heads: int,
        seq_len: int,
        vocab: int,
        family: str = "gpt",
        kv_heads: int | None = None,
        head_dim: int | None = None,
        ffn_hidden: int | None = None,
        window: int = 0,
        positions: int | None = None,
        gated: bool | None = None,
        biases: bool | None = None,
        dropout: bool | None = None,
        tied_embeddings: bool | None = None,
        flash_attention: bool | None = None,
    ) -> None:
        given = dict(locals())
        if family not in FAMILIES:
            raise ValueError(f"family must be 'gpt' or 'llama', not {family!r}")
        is_gpt = family == "gpt"
        usual = {
            "positions": seq_len if is_gpt else 0,
            **dict.fromkeys(("biases", "dropout", "tied_embeddings"), is_gpt),
            **dict.fromkeys(("gated", "flash_attention"), not is_gpt),
        }
        given |= {name: value for name, value in usual.items() if given[name] is None}
        vars(self).update(_core._resolve_model(given))

    @classmethod
    def from_config(cls, path: str | os.PathLike[str], **overrides: Any) -> Model:
        """Read the Hugging Face config.json, or folder, of a GPT-2, Llama, Mistral or Qwen.

        `overrides` replace what it says. Give `seq_len` unless you train at the longest context.
        """
        from orthostrat._planner.config import read_config

        return read_config(cls, user_path(path), overrides)

    @property
    def parameters(self) -> int:
        """How many it has, tied embeddings counted once."""
        return _core._count_parameters(vars(self))
