"""Plans as text for people, and as the JSON that docs/planning.md describes."""

import json
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import asdict

from orthostrat._planner.formatting import degrees_of, format_axes, format_bytes, format_stages
from orthostrat._planner.plans import Plan
from orthostrat._text import column_widths, counted, format_row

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


def describe_problem(chosen: Plan) -> str:
    model, cluster = chosen.model, chosen.cluster
    unit, name = (1e9, "billion") if model.parameters >= 1e9 else (1e6, "million")
    sizes = (
        f"{model.parameters / unit:,.2f} {name} parameters",
        counted(model.layers, "layer"),
        f"hidden {model.hidden}",
        counted(model.heads, "head") + f" ({model.kv_heads} kv)" * (model.kv_heads < model.heads),
        "flash attention" if model.flash_attention else "no flash attention",
    )
    has_hosts = cluster.devices > cluster.per_host
    hardware = (
        f"{cluster.devices:,} x {cluster.device.name}",
        f"{cluster.per_host} per host" if has_hosts else "one host",
        f"{cluster.device.link_gb_per_s:,.4g} GB/s inside a host",
        has_hosts and f"{cluster.network_gbps:,.5g} Gb/s between hosts",
    )
    batch = f"{counted(chosen.global_batch, 'sequence')} of {counted(model.seq_len, 'token')}"
    lines = [_labelled("Model", sizes), _labelled("Cluster", hardware), _labelled("Step", [batch])]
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
    rows = [
        [
            str(place),
            *(f"{x / each.step_seconds:.1%}" if x else "-" for x in each.breakdown.values()),
        ]
        for place, each in enumerate(plans, 1)
    ]
    return _table([["", *plans[0].breakdown], *rows], left=1)


def _details(best: Plan) -> list[str]:
    memory = [
        f"{name} {format_bytes(size)}" for name, size in best.memory_breakdown.items() if size
    ]
    crossing = [axis for axis in best.order if best.crosses_hosts[axis]]
    schedule = (
        f"{counted(best.micro_batches, 'micro-batch', 'es')} a step",
        best.pp > 1 and f"layers cut as {format_stages(best.stage_layers)}",
        best.sharding > 1
        and f"{_SHARDED[best.sharding_stage]} sharded among {best.sharding} of dp",
        crossing and f"{' and '.join(crossing)} between hosts",
    )
    axes = json.dumps(degrees_of(best))
    return [
        _labelled("Plan 1", schedule),
        _labelled("Memory", [*memory, f"of {format_bytes(best.capacity_bytes)} usable"]),
        f"See it   orthostrat show {format_axes(best)} --per-host {best.cluster.per_host}",
        "",
        f"strategy = orthostrat.OrthogonalStrategy.from_layout(orthostrat.Layout({axes}))",
    ]


def as_text(plans: Sequence[Plan], fitting: int) -> str:
    lines = [
        describe_problem(plans[0]),
        f"The fastest {len(plans)} of {fitting} layouts that fit:"
        if len(plans) < fitting
        else "The layouts that fit:",
        *_ranking(plans),
        "",
        "Where the time goes:",
        *_time_shares(plans),
        "",
        *_details(plans[0]),
    ]
    return "\n".join(lines) + "\n"


def as_json(plans: Sequence[Plan], closest: Plan | None = None) -> str:
    def without_problem(each: Plan) -> dict[str, object]:
        return {key: value for key, value in vars(each).items() if key not in ("model", "cluster")}

    any_plan = closest or plans[0]
    document = {
        "format": _FORMAT,
        "version": _VERSION,
        "model": asdict(any_plan.model),
        "parameters": any_plan.model.parameters,
        "cluster": asdict(any_plan.cluster),
        "plans": [without_problem(each) for each in plans],
        "closest": closest and without_problem(closest),
    }
    return json.dumps(document, indent=1) + "\n"
