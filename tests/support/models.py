"""Models and measurements for tests of the planner."""

from orthostrat import Model
from support.paths import STORED

BENCH = STORED / "bench-1.json"


GPT3 = Model(layers=96, hidden=12288, heads=96, seq_len=2048, vocab=51200)


LLAMA = Model(
    family="llama",
    layers=32,
    hidden=4096,
    heads=32,
    kv_heads=8,
    ffn_hidden=14336,
    seq_len=8192,
    vocab=128256,
)


def decoder(kind, layers, hidden, heads, inner, vocab, context, **more):
    return {
        "model_type": kind,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "intermediate_size": inner,
        "vocab_size": vocab,
        "max_position_embeddings": context,
        "rope_scaling": None,
        **more,
    }


LLAMA3 = decoder("llama", 32, 4096, 32, 14336, 128256, 8192, num_key_value_heads=8)
