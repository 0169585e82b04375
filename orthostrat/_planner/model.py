"""The sizes of a transformer."""

from __future__ import annotations

import os
from dataclasses import asdict, dataclass
from typing import Any

from orthostrat import _core
from orthostrat._paths import user_path

FAMILIES = ("gpt", "llama")


@dataclass(frozen=True, init=False)
class Model:
    """A decoder-only transformer, trained on sequences of `seq_len` tokens.

    `family` gives the defaults of `positions` and the flags after it. "gpt" has biases, dropout,
    learned positions and tied embeddings. "llama" has none of those, and has a gated feed-forward
    layer and flash attention.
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
    flash_attention: bool | None
    """None means that it is used where the kernels are fused."""
    # These defaults also serve pickles from before the fields existed.
    full_layers: int = 0
    """How many layers have no window."""
    chunked: bool = False
    """Whether windows are fixed blocks of the sequence."""
    experts: int = 0
    experts_per_token: int = 0
    expert_hidden: int = 0
    shared_hidden: int = 0
    """The width of all shared experts together."""
    dense_layers: int = 0
    """How many leading layers have no experts."""
    later_dense_layers: int = 0
    kv_rank: int = 0
    """The width of the latent keys and values, or 0 without latent attention."""
    q_rank: int = 0
    rope_dim: int = 0
    value_dim: int = 0
    """The width of a head's values, or 0 if that is `head_dim`."""
    mtp_layers: int = 0
    """Layers of multi-token prediction."""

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
        full_layers: int = 0,
        chunked: bool = False,
        experts: int = 0,
        experts_per_token: int = 0,
        expert_hidden: int = 0,
        shared_hidden: int = 0,
        dense_layers: int = 0,
        later_dense_layers: int = 0,
        kv_rank: int = 0,
        q_rank: int = 0,
        rope_dim: int = 0,
        value_dim: int = 0,
        mtp_layers: int = 0,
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
        if is_gpt and flash_attention is None:
            vars(self)["flash_attention"] = None

    @classmethod
    def from_config(cls, path: str | os.PathLike[str], **overrides: Any) -> Model:
        """Read the Hugging Face config.json, or folder, of a decoder.

        `overrides` replace what it says. Give `seq_len` unless you train at the longest context.
        """
        from orthostrat._planner.config import read_config

        return read_config(cls, user_path(path), overrides)

    @property
    def parameters(self) -> int:
        """How many it has, tied embeddings counted once."""
        return self._count()[0]

    @property
    def active_parameters(self) -> int:
        """Those without the routed experts that a token does not use."""
        return self._count()[1]

    def _count(self) -> tuple[int, int]:
        return _core._count_parameters(asdict(self) | {"flash_attention": True})
