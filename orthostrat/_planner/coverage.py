"""What the measured runs of docs/cost-model.md cover, and so how far to trust an estimate."""

from __future__ import annotations

from typing import TYPE_CHECKING

from orthostrat._planner.cluster import DEVICES

if TYPE_CHECKING:
    from orthostrat._planner.plans import Plan

# By whether the software is fused: its devices, the most of them, and the longest sequence.
_MEASURED = {
    False: (("a100-40gb", "a100-80gb", "h100-80gb"), 512, 65536),
    True: (("h100-80gb", "b200-180gb", "gb200-186gb"), 2048, 131072),
}


def find_unmeasured(plan: Plan) -> tuple[str, ...]:
    model, cluster, crosses = plan.model, plan.cluster, plan.crosses_hosts
    names, most_devices, longest = _MEASURED[plan.fused]
    software = "fused kernels" if plan.fused else "unfused kernels"
    is_measured = any(cluster.device == DEVICES[name][0] for name in names)
    is_preset = any(cluster.device == device for device, _ in DEVICES.values())
    is_new = model.experts or model.kv_rank or plan.cp > 1 or plan.precision == "fp8"
    checks = {
        f"{software} on {cluster.device.name}": is_preset and not is_measured,
        "this device's figures": not is_preset,
        f"over {most_devices:,} devices": cluster.devices > most_devices,
        f"sequences of over {longest:,} tokens": model.seq_len > longest,
        "experts, latent attention, cp or fp8 with unfused kernels": is_new and not plan.fused,
        "stored attention scores with fused kernels": plan.fused and not plan.flash_attention,
        "mp or etp between hosts": crosses.get("etp")
        or (crosses["mp"] and (plan.fused or plan.mp > 16)),
        "cp above 2 between hosts": crosses.get("cp") and plan.cp > 2,
        "cp above 8": plan.cp > 8,
        "ep above 64": plan.ep > 64,
        "unbalanced experts": plan.ep > 1 and plan.imbalance > 1,
        "experts with sharded gradients": model.experts
        and plan.sharding > 1
        and plan.sharding_stage > 1,
    }
    return tuple(what for what, is_so in checks.items() if is_so)


def describe_error(plan: Plan) -> str:
    """The errors on held-out runs, rounded."""
    kind, mean, worst = (
        ("with experts", 14, 60) if plan.model.experts else ("of dense models", 8, 35)
    )
    worst = worst if plan.fused else max(worst, 55)
    return (
        f"On published runs {kind}, step times are off by {mean}% on average and {worst}% at worst"
    )
