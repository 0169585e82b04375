"""`orthostrat plan`: the best layouts for a model on a cluster."""

import argparse
import os
import re
import shlex
import sys
import warnings
from collections.abc import Iterable
from dataclasses import fields, replace
from typing import Any

from orthostrat._cli.options import UsageError
from orthostrat._errors import NothingFitsError
from orthostrat._paths import user_path
from orthostrat._planner import Cluster, Constants, Device, Model, Plan, plan, report
from orthostrat._planner.arguments import WRITERS
from orthostrat._planner.cluster import DEVICES, find_device
from orthostrat._planner.model import FAMILIES
from orthostrat._planner.plans import SEARCHES

# Several times the step of any large run. A batch given in tokens by mistake lies above it.
_MOST_LIKELY_TOKENS = 500_000_000
_SIZES = {
    "layers": "transformer blocks",
    "hidden": "the width between them",
    "heads": "attention heads",
    "vocab": "the size of the vocabulary",
}
_OTHER_SIZES = {
    "kv_heads": "key and value heads, for grouped-query attention (default: --heads)",
    "head_dim": "the width of a head (default: --hidden / --heads)",
    "ffn_hidden": "the feed-forward width (default: 4 x --hidden, unless it is gated)",
    "window": "the most keys that a query sees (default: all)",
    "full_layers": "layers without that window",
    "experts": "routed experts in a layer",
    "experts_per_token": "how many of those a token uses",
    "expert_hidden": "the width of each (default: --ffn-hidden)",
    "shared_hidden": "the width of all shared experts together",
    "dense_layers": "leading layers without experts",
    "later_dense_layers": "other layers without experts",
    "kv_rank": "the width of the latent keys and values, for latent attention",
    "q_rank": "the width of the latent queries",
    "rope_dim": "the part of a latent key that all heads share",
    "value_dim": "the width of a head's values (default: --head-dim)",
    "mtp_layers": "layers of multi-token prediction",
}
_FEATURES = {
    "gated": "a gated feed-forward layer, such as SwiGLU",
    "flash_attention": "attention that stores no scores",
    "tied_embeddings": "one table for the embedding and the head",
    "dropout": "dropout",
    "biases": "biases",
    "chunked": "windows that are fixed blocks, and do not slide",
}
_FIGURES = {
    "tflops": "peak dense TFLOP/s in 16 bits",
    "memory_gib": "its memory",
    "memory_gb_per_s": "its memory's bandwidth",
    "link_gb_per_s": "its bandwidth inside a host, each way",
}
_FIXED_NUMBERS = {
    "dp": "the data-parallel degree",
    "cp": "the context-parallel degree",
    "mp": "the tensor-parallel degree, which crosses hosts only if it is given",
    "pp": "the number of pipeline stages",
    "ep": "the expert-parallel degree",
    "etp": "the experts' tensor-parallel degree",
    "micro_batch": "sequences in a micro-batch",
    "interleave": "chunks of layers in each stage",
    "sharding": "how many along dp and cp share one copy of the state; 1 is none and -1 all",
    "sharding_stage": "1 shards the optimizer, 2 the gradients too, and 3 the weights too",
}
_OTHER_CHOICES = (
    *("global_batch", "search", "recompute", "sequence_parallel", "order", "even_stages"),
    *("overlap_gradients", "gradient_fp32_sync", "precision", "imbalance", "fused", "overlap"),
    *("headroom", "framework"),
)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _token_count(text: str) -> int:
    """A whole number, in which "k" is 1,024, as in a context of 128k tokens."""
    if not (found := re.fullmatch(r"(-?\d{1,30})(k?)", text.strip().lower())):
        raise argparse.ArgumentTypeError(f"must be a whole number such as 8192 or 8k, not {text!r}")
    return int(found[1]) * (1024 if found[2] else 1)


def _add_each(group: Any, helps: dict[str, str], **options: Any) -> None:
    for name, text in helps.items():
        group.add_argument(_flag(name), *["--tp"] * (name == "mp"), help=text, **options)


def _constant(text: str) -> tuple[str, float]:
    name, _, value = text.partition("=")
    if name not in (names := [each.name for each in fields(Constants)]):
        raise argparse.ArgumentTypeError(f"{name!r} is none of {', '.join(names)}")
    try:
        return name, float(value)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} has no number after '='") from None


def _add_hardware(group: Any) -> None:
    group.add_argument(
        "--device",
        metavar="NAME",
        help=f"one of {', '.join(DEVICES)}, which are the SXM parts; h100 is enough",
    )
    group.add_argument(
        "--per-host", type=int, metavar="N", help="default: 8, or the GB200s in a rack"
    )
    group.add_argument("--network-gbps", type=float, metavar="X", help="gigabits a second per host")
    _add_each(group, _FIGURES, type=float, metavar="X")
    group.add_argument("--fp8-tflops", type=float, metavar="X", help="its peak in 8 bits, if any")
    group.add_argument(
        "--measured-step",
        type=float,
        metavar="SECONDS",
        help="calibrate to the time that you measured for this command's first plan",
    )
    group.add_argument(
        "--measurements",
        type=user_path,
        metavar="FILE",
        help="take the links from `orthostrat bench --json FILE`",
    )
    group.add_argument(
        "--constant",
        type=_constant,
        action="append",
        default=[],
        metavar="NAME=X",
        help="replace an efficiency or a delay, such as usable_memory=0.85; may be repeated",
    )


def _add_choices(group: Any) -> None:
    either = argparse.BooleanOptionalAction
    _add_each(group, _FIXED_NUMBERS, type=int, metavar="N")
    group.add_argument("--recompute", choices=("none", "selective", "full"))
    group.add_argument("--sequence-parallel", action=either)
    group.add_argument(
        "--order",
        type=lambda text: text.replace(",", " ").replace("tp", "mp").split(),
        metavar="AXES",
        help="slowest first, such as pp,dp,mp",
    )
    group.add_argument("--even-stages", action="store_true", help="share the layers out evenly")
    group.add_argument(
        "--headroom", type=float, metavar="X", help="share of memory to keep free (default: 0.1)"
    )


def _add_software(group: Any) -> None:
    either = argparse.BooleanOptionalAction
    group.add_argument(
        "--precision", type=str.lower, choices=("bf16", "fp8"), help="of the matmuls"
    )
    group.add_argument(
        "--imbalance",
        type=float,
        metavar="X",
        help="tokens of the busiest rank along ep, over the mean (default: 1)",
    )
    switches = {
        "fused": "fused kernels, as in Transformer Engine (default: on a device with fp8)",
        "overlap": "communicate along mp, cp and pp during kernels (default: as --fused)",
        "overlap_gradients": "reduce during the last backward pass (default: as --overlap)",
    }
    _add_each(group, switches, action=either)
    group.add_argument(
        "--gradient-fp32-sync", action=either, default=True, help="reduce in 32 bits, not 16"
    )


def add_parser(commands: Any) -> None:
    """Add the `plan` subcommand."""
    parser = commands.add_parser(
        "plan",
        help="find the fastest layouts for a model on a cluster",
        usage="%(prog)s [CONFIG] --device NAME --devices N --global-batch N [options]",
        description="Find the fastest layouts that fit, for training a transformer with "
        "mixed-precision Adam. It needs no GPU.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "config",
        type=user_path,
        nargs="?",
        metavar="CONFIG",
        help="a Hugging Face config.json, or its folder",
    )
    parser.add_argument(
        "-n", "--devices", "--gpus", type=int, required=True, metavar="N", help="in all"
    )
    parser.add_argument(
        "--global-batch", type=int, required=True, metavar="N", help="sequences in a step"
    )
    parser.add_argument("--search", choices=SEARCHES, default=SEARCHES[0], help="exact, or greedy")
    parser.add_argument(
        "--top", type=int, default=5, metavar="N", help="plans to list (default: 5)"
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead")
    parser.add_argument(
        "--emit",
        dest="framework",
        choices=WRITERS,
        help="search only what this framework can do, and print the first plan as its flags; "
        "the report goes to standard error",
    )
    model = parser.add_argument_group("the model, in place of a config or over it")
    model.add_argument("--family", choices=FAMILIES, help="whose features it has (default: gpt)")
    model.add_argument(
        "--seq-len",
        type=_token_count,
        metavar="N",
        help="tokens in a training sequence, such as 8192 or 8k (default: the config's longest)",
    )
    _add_each(model, _SIZES | _OTHER_SIZES, type=int, metavar="N")
    _add_each(model, _FEATURES, action=argparse.BooleanOptionalAction)
    _add_hardware(parser.add_argument_group("the hardware; figures replace a named device's"))
    _add_software(parser.add_argument_group("the software, which is never searched"))
    _add_choices(parser.add_argument_group("choices to keep, where the search would choose"))
    parser.set_defaults(handler=_run)


def _given(options: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(options, name)) is not None}


def _require(given: dict[str, Any], names: Iterable[str], otherwise: str) -> None:
    if missing := [_flag(name) for name in names if name not in given]:
        raise UsageError(f"give {otherwise}, or else {', '.join(missing)}")


def _read_model(options: argparse.Namespace) -> Model:
    given = _given(options, "family", "seq_len", *_SIZES, *_OTHER_SIZES, *_FEATURES)
    if options.config is None:
        _require(given, [*_SIZES, "seq_len"], "a config.json")
        return Model(**given)
    try:
        model = Model.from_config(options.config, **given)
    except FileNotFoundError:
        if os.path.isdir(options.config):
            raise UsageError(
                f"the folder {options.config!r} has no config.json; give the model's file"
            ) from None
        raise UsageError(
            f"there is no file or folder {options.config!r}. The planner downloads nothing, "
            "so give the path of the model's config.json"
        ) from None
    if options.seq_len is None:
        _say(
            f"{model.seq_len:,} tokens is the config's longest sequence; "
            "pass --seq-len if you train on shorter ones"
        )
    return model


def _read_cluster(options: argparse.Namespace) -> Cluster:
    figures = _given(options, *_FIGURES, "fp8_tflops")
    if options.device is None:
        _require(figures, _FIGURES, f"--device ({', '.join(DEVICES)})")
        device = Device(**figures)
    else:
        device = replace(find_device(options.device), **figures)
    given = _given(options, "devices", "per_host", "network_gbps", "measurements")
    return Cluster(device=device, constants=Constants(**dict(options.constant)), **given)


def _find_plans(options: argparse.Namespace) -> list[Plan]:
    model, cluster = _read_model(options), _read_cluster(options)
    if (tokens := options.global_batch * model.seq_len) > _MOST_LIKELY_TOKENS:
        _say(f"--global-batch counts sequences, not tokens, so a step has {tokens:,} tokens")
    choices = _given(options, *_FIXED_NUMBERS, *_OTHER_CHOICES)
    plans = plan(model, cluster, **choices)
    if options.measured_step is None:
        return plans
    return plan(model, cluster.calibrated(plans[0], options.measured_step), **choices)


def _print_plans(options: argparse.Namespace) -> None:
    plans = _find_plans(options)
    flags = options.framework and plans[0].arguments(options.framework)
    if options.json:
        print(report.as_json(plans[: options.top], flags=flags), end="", flush=True)
    elif flags:
        print(report.as_text(plans, options.top, options.framework), file=sys.stderr)
        print(shlex.join(flags), flush=True)
    else:
        print(report.as_text(plans, options.top, None), end="", flush=True)


def _say(message: object, *_: object, **__: object) -> None:
    print(f"orthostrat plan: {message}", file=sys.stderr)


def _run(options: argparse.Namespace) -> int:
    try:
        if options.top < 1:
            raise UsageError(f"--top must be at least 1, not {options.top}")
        with warnings.catch_warnings():
            warnings.simplefilter("always")
            warnings.showwarning = _say
            _print_plans(options)
    except NothingFitsError as error:
        closest = error.closest
        text = report.as_json([], closest) if options.json else report.describe_problem(closest)
        is_for_flags = options.framework and not options.json
        print(text, end="", flush=True, file=sys.stderr if is_for_flags else sys.stdout)
        _say(error)
        return 1
    except BrokenPipeError:
        raise
    except (UsageError, ValueError, OSError) as error:
        _say(error)
        return 2
    return 0
