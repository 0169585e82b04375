"""Plans as text for people, and as the JSON that docs/planning.md describes."""

import json
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import asdict

from orthostrat._planner.cluster import resolve_constants
from orthostrat._planner.coverage import describe_error
from orthostrat._planner.formatting import (
    degrees_of,
    expert_degrees_of,
    format_axes,
    format_degrees,
    format_stages,
)
from orthostrat._planner.plans import Plan
from orthostrat._text import column_widths, counted, format_bytes, format_row

_FORMAT, _VERSION = "orthostrat-plan", 1
_WIDTH = 100
_SHARDED = {1: "the optimizer", 2: "the optimizer and gradients", 3: "everything"}


def _labelled(label: str, clauses: Iterable[object]) -> str:
    """Lines break only between clauses."""
    text = ", ".join(str(clause).replace(" ", "\0") for clause in clauses if clause)
    wrapper = textwrap.TextWrapper(
        _WIDTH, f"{label:9}", " " * 9, break_long_words=False, break_on_hyphens=False
    )
    return wrapper.fill(text).replace("\0", " ")


def _sentences(label: str, text: str) -> str:
    return textwrap.fill(text, _WIDTH, initial_indent=f"{label:9}", subsequent_indent=" " * 9)


def describe_problem(chosen: Plan) -> str:
    model, cluster = chosen.model, chosen.cluster
    unit, name = (1e9, "billion") if model.parameters >= 1e9 else (1e6, "million")
    sizes = (
        f"{model.parameters / unit:,.2f} {name} parameters",
        model.experts and f"{model.active_parameters / unit:,.2f} {name} active",
        counted(model.layers, "layer"),
        f"hidden {model.hidden}",
        counted(model.heads, "head") + f" ({model.kv_heads} kv)" * (model.kv_heads < model.heads),
        model.experts
        and f"{model.experts_per_token} of {counted(model.experts, 'expert')} a token",
        model.kv_rank and "latent attention",
        0 < model.window < model.seq_len
        and f"a window of {model.window:,} in {counted(model.layers - model.full_layers, 'layer')}",
        model.mtp_layers and f"{counted(model.mtp_layers, 'layer')} of multi-token prediction",
        "flash attention" if chosen.flash_attention else "no flash attention",
    )
    has_hosts = cluster.devices > cluster.per_host
    hardware = (
        f"{cluster.devices:,} x {cluster.device.name}",
        f"{cluster.per_host} per host" if has_hosts else "one host",
        f"{cluster.device.link_gb_per_s:,.4g} GB/s inside a host",
        has_hosts and f"{cluster.network_gbps:,.5g} Gb/s between hosts",
    )
    batch = f"{counted(chosen.global_batch, 'sequence')} of {counted(model.seq_len, 'token')}"
    speed = cluster.constants.kernel_speed
    step = (
        batch,
        chosen.precision,
        "fused kernels" if chosen.fused else "unfused kernels",
        "overlapped communication" if chosen.overlap else "no overlap",
        model.experts and f"an imbalance of {chosen.imbalance:g} among experts",
        speed != 1 and f"calibrated to kernel_speed={speed:.4g}",
    )
    lines = [_labelled("Model", sizes), _labelled("Cluster", hardware), _labelled("Step", step)]
    return "\n".join(lines) + "\n"


def _table(rows: Sequence[Sequence[str]], left: int) -> list[str]:
    """The first `left` columns are words, and the others figures."""
    widths = column_widths(rows)
    return [format_row(row, widths, left=left).rstrip() for row in rows]


def _seconds(seconds: float) -> str:
    return f"{seconds:,.2f} s" if seconds >= 1 else f"{1000 * seconds:.4g} ms"


def _ranking(plans: Sequence[Plan]) -> list[str]:
    heading = ["", "layout", "micro", "recompute", "seq.par.", "chunks", "sharding"]
    rows = [
        [
            str(place),
            format_axes(each),
            str(each.micro_batch),
            each.recompute,
            "yes" if each.sequence_parallel else "no",
            str(each.interleave),
            f"{each.sharding}, stage {each.sharding_stage}" if each.sharding > 1 else "none",
            _seconds(each.step_seconds),
            f"{each.utilisation:.1%}",
            format_bytes(each.memory_bytes),
        ]
        for place, each in enumerate(plans, 1)
    ]
    return _table([[*heading, "step", "util.", "memory"], *rows], left=2)


def _time_shares(plans: Sequence[Plan]) -> list[str]:
    names = [
        name
        for name in plans[0].breakdown
        if name not in ("cp", "ep") or any(each.breakdown[name] for each in plans)
    ]

    def share(each: Plan, name: str) -> str:
        return f"{each.breakdown[name] / each.step_seconds:.1%}" if each.breakdown[name] else "-"

    rows = [[str(n), *(share(each, name) for name in names)] for n, each in enumerate(plans, 1)]
    return _table([["", *names], *rows], left=1)


def _trust(plans: Sequence[Plan], framework: str | None) -> str:
    best = plans[0]
    text = f"{describe_error(best)}, so time the first few plans."
    if framework == "torchtitan":
        text += " None of those runs used torchtitan."
    if best.unmeasured:
        text += (
            f" Plan 1 lies outside all measured runs, as none had {', or '.join(best.unmeasured)}."
        )
        for place, each in enumerate(plans, 1):
            if not each.unmeasured:
                text += (
                    f" The first that lies inside them is plan {place}, {format_axes(each)}, "
                    f"at {_seconds(each.step_seconds)}."
                )
                break
    if best.memory_bytes > 0.95 * best.capacity_bytes:
        text += " It has too little headroom for the error of its memory estimate, and may not fit."
    return _sentences("Trust", text)


def _megatron_needs(best: Plan) -> list[str]:
    """What Megatron refuses to start without, and no flag can give it."""
    needs = []
    is_fsdp = best.sharding > 1 and best.sharding_stage > 1
    if best.mp * best.cp > 1 and not is_fsdp:
        needs.append("CUDA_DEVICE_MAX_CONNECTIONS=1 on GPUs before Blackwell")
    if best.model.experts and best.fused and best.crosses_hosts["ep"]:
        needs.append("DeepEP, as ep crosses hosts")
    return [_labelled("Needs", needs)] if needs else []


def _details(plans: Sequence[Plan], framework: str | None) -> list[str]:
    best = plans[0]
    memory = [
        f"{name} {format_bytes(size)}" for name, size in best.memory_breakdown.items() if size
    ]
    crossing = [axis for axis, crosses in best.crosses_hosts.items() if crosses]
    schedule = (
        f"{counted(best.micro_batches, 'micro-batch', 'es')} a step",
        best.pp > 1 and f"layers cut as {format_stages(best.stage_layers)}",
        best.sharding > 1
        and f"{_SHARDED[best.sharding_stage]} sharded among {best.sharding} of dp"
        + " x cp" * (best.cp > 1),
        crossing and f"between hosts: {' '.join(crossing)}",
    )
    layouts = {"strategy": degrees_of(best)}
    if best.model.experts:
        layouts["experts"] = expert_degrees_of(best)
    shown = (
        f"orthostrat show {format_degrees(each)} --per-host {best.cluster.per_host}"
        for each in layouts.values()
    )
    return [
        _labelled("Plan 1", schedule),
        _labelled("Memory", [*memory, f"of {format_bytes(best.capacity_bytes)} usable"]),
        _trust(plans, framework),
        *(_megatron_needs(best) if framework == "megatron" else []),
        "See it   " + "\n         ".join(shown),
        "",
        *(
            f"{name} = orthostrat.OrthogonalStrategy.from_layout("
            f"orthostrat.Layout({json.dumps(each)}))"
            for name, each in layouts.items()
        ),
    ]


def as_text(fitting: Sequence[Plan], top: int, framework: str | None) -> str:
    plans = fitting[:top]
    lines = [
        describe_problem(plans[0]),
        f"The fastest {len(plans)} of {len(fitting)} layouts that fit:"
        if len(plans) < len(fitting)
        else "The layouts that fit:",
        *_ranking(plans),
        "",
        "Where the time goes:",
        *_time_shares(plans),
        "",
        *_details(fitting, framework),
    ]
    return "\n".join(lines) + "\n"


def as_json(
    plans: Sequence[Plan], closest: Plan | None = None, flags: Sequence[str] | None = None
) -> str:
    def without_problem(each: Plan) -> dict[str, object]:
        own = {key: value for key, value in vars(each).items() if key not in ("model", "cluster")}
        return own | {"unmeasured": each.unmeasured}

    any_plan = closest or plans[0]
    constants = resolve_constants(any_plan.cluster.constants, fused=any_plan.fused)
    document = {
        "format": _FORMAT,
        "version": _VERSION,
        "model": asdict(any_plan.model) | {"flash_attention": any_plan.flash_attention},
        "parameters": any_plan.model.parameters,
        "active_parameters": any_plan.model.active_parameters,
        "cluster": asdict(any_plan.cluster) | {"constants": constants},
        "plans": [without_problem(each) for each in plans],
        "closest": closest and without_problem(closest),
        "arguments": flags,
    }
    return json.dumps(document, indent=1) + "\n"
