"""`orthostrat check`: runs a script on several ranks of this host, and judges its communication.

The ranks run on the real backend, which compares their calls and finds their deadlocks. In each
`rank`, a `tracer` writes the calls and their outcomes to a `journal` that all ranks share. The
`supervisor` reads that into a `trace`, and decides when the job is over. `faults`, `gpu_rules` and
`notes` then turn the trace into `findings`, which `report` prints.
"""

import argparse
import math
import os
import sys
from functools import partial
from typing import Any

from orthostrat._cli import run
from orthostrat._cli.options import UsageError, check_destination
from orthostrat._launch.supervisor import in_own_session
from orthostrat._paths import user_path

_PATIENCE_SECONDS = 30.0
_OPTIONS = ("--fake-tensors", "--calls", "--json", "--patience", "--no-fork")


def _count(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text[:19]) < 10**18):
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 up, not {text!r}")
    return int(text)


def _seconds(text: str) -> float:
    try:
        if 1 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a number of seconds from 1 up, not {text!r}")


def add_parser(commands: Any) -> None:
    """Add the `check` subcommand."""
    parser = commands.add_parser(
        "check",
        help="run a script on several ranks of this host, and find its hangs and mismatches",
        description="Run a script on the CPUs of this host, and judge its communication by the "
        "rules of GPUs. Exits with 0 if all is well, 1 for a fault in the communication, and 2 if "
        "it cannot tell.",
        usage="%(prog)s -n N [options] (script.py | -m module) [args ...]",
        allow_abbrev=False,
    )
    add = parser.add_argument
    run.add_size_option(parser, _count)
    add("--fake-tensors", action="store_true", help="give torch's tensors shapes but no memory")
    add("--calls", metavar="K", type=_count, help="stop each rank after K calls")
    add("--json", metavar="FILE", type=user_path, help="also write the report as JSON")
    add(
        "--patience",
        metavar="SECONDS",
        type=_seconds,
        default=_PATIENCE_SECONDS,
        help="how long all ranks may be idle before that counts as a hang (default: 30)",
    )
    add("--no-fork", action="store_true", help="start a new Python for each rank, which is slower")
    run.add_script_arguments(parser)
    parser.set_defaults(handler=partial(_run, parser))


def _run(parser: argparse.ArgumentParser, options: argparse.Namespace) -> int:
    from orthostrat._cli.check.report import CANNOT_TELL
    from orthostrat._cli.check.session import check

    script = run.read_script(parser, options)
    if script[0] == "--" and os.path.isdir(script[1]):
        parser.error(f"{script[1]!r} is a folder; give a script, or -m and a module")
    if options.json is not None:
        if options.json.endswith(".py"):
            parser.error(f"--json would overwrite {options.json!r}; name the report's file first")
        try:
            check_destination("--json", options.json)
        except UsageError as error:
            parser.error(str(error))
    given = [each.partition("=")[0] for each in options.arguments]
    for name in _OPTIONS:
        # A script that reads no arguments would ignore it in silence.
        if name in given[len(given) - len(script) + 2 :] and given.count(name) == 1:
            print(
                f"orthostrat check: {name} follows the script, so it is passed to the script. "
                "The check's own options come first.",
                file=sys.stderr,
                flush=True,
            )
    return min(in_own_session(lambda: check(script, options)), CANNOT_TELL)
