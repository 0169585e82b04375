"""Models, measurements and short ways to estimate a plan, for tests of the planner."""

from dataclasses import replace

from orthostrat import Cluster, Constants, Model, estimate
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


DEEPSEEK = Model(
    family="llama",
    layers=61,
    hidden=7168,
    heads=128,
    ffn_hidden=18432,
    seq_len=4096,
    vocab=129280,
    head_dim=192,
    rope_dim=64,
    value_dim=128,
    kv_rank=512,
    q_rank=1536,
    experts=256,
    experts_per_token=8,
    expert_hidden=2048,
    shared_hidden=2048,
    dense_layers=3,
)


MIXTRAL = replace(LLAMA, vocab=32000, experts=8, experts_per_token=2)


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


GIB = 2**30
SMALL = Model(layers=24, hidden=1536, heads=24, seq_len=1536, vocab=49152)
# Nothing but arithmetic and communicated bytes takes time.
FRICTIONLESS = Constants(
    **{
        f"{name}_efficiency": 1
        for name in ("matmul", "attention", "fp8", "link", "network", "overlap")
    },
    **{
        f"{name}_seconds": 0
        for name in ("matmul", "launch", "routing", "collective", "link_hop", "network_hop")
    },
)
IDEAL = {"tflops": 1, "memory_gib": 80, "memory_gb_per_s": 1e6, "link_gb_per_s": 100}


def price(model, dp=1, mp=1, pp=1, micro_batch=1, micro_batches=None, hardware=None, **choices):
    devices = dp * choices.get("cp", 1) * mp * pp
    cluster = Cluster(devices=devices, **{"device": "a100-80gb"} | (hardware or {}))
    batch = dp * micro_batch * (micro_batches or 2 * pp)
    degrees = {"dp": dp, "mp": mp, "pp": pp}
    return estimate(
        model, cluster, global_batch=batch, micro_batch=micro_batch, **degrees, **choices
    )


def ideally(model, per_host=8, network_gbps=80, device=IDEAL, **choices):
    hardware = {"device": device, "constants": FRICTIONLESS}
    hardware |= {"per_host": per_host, "network_gbps": network_gbps}
    return price(model, hardware=hardware, **choices)
