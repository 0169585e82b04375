"""`orthostrat doctor`: says what this machine has, what it lacks and whether the backends work.

`orthostrat --help` imports this module too, so the slow imports wait until the command runs.
"""

import argparse
import signal
import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from orthostrat._text import format_row

if TYPE_CHECKING:
    from orthostrat._cli.doctor.checks import Finding

_SCHEMA = 1
_LONGEST_TIMEOUT = 3600
_LABEL_COLUMNS, _STATUS_COLUMNS = 17, 9


def _timeout(text: str) -> float:
    try:
        if 0 < float(text) <= _LONGEST_TIMEOUT:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(
        f"must be a number of seconds, above 0 and at most {_LONGEST_TIMEOUT}, not {text!r}"
    )


def add_parser(commands: Any) -> None:
    """Add the `doctor` subcommand."""
    parser = commands.add_parser(
        "doctor",
        help="report the GPUs, libraries and frameworks here, and try each backend",
        description="Report the driver, GPUs, NCCL, NVRTC, MPI and frameworks that this Python "
        "finds, and run an all-reduce on each backend. Exits with 1 if something that is present "
        "fails.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--full",
        action="store_true",
        help="instead check every operation, type and reduction, streams, a graph and a pipeline "
        "against known values, on all GPUs or else in host memory; any launcher may start it",
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument(
        "--timeout",
        metavar="SECONDS",
        type=_timeout,
        default=60.0,
        help="how long each check may take (default: 60)",
    )
    parser.set_defaults(handler=_run)


def _paragraphs(finding: "Finding", room: int) -> Iterator[str]:
    summary, path = finding.summary, finding.path
    if path and len(summary) + len(path) + 2 <= room:
        summary, path = f"{summary}  {path}".lstrip(), None
    yield from summary.splitlines()
    yield from filter(None, [path])
    yield from (finding.error or "").splitlines()
    if finding.cost:
        yield f"{finding.cost} Remedy: {finding.remedy}"


def _table(findings: Mapping[str, "Finding"]) -> Iterator[str]:
    import shutil
    import textwrap

    width = min(max(shutil.get_terminal_size((100, 0)).columns, 60), 100)
    room = width - _LABEL_COLUMNS - _STATUS_COLUMNS
    for label, finding in findings.items():
        status = "FAILED" if finding.status == "failed" else finding.status
        margin = format_row([label, status], [_LABEL_COLUMNS, _STATUS_COLUMNS], left=2, gap="")
        for text in _paragraphs(finding, room):
            # A path stays whole, so that it can be copied.
            for line in textwrap.wrap(text, room, break_long_words=False, break_on_hyphens=False):
                yield margin + line
                margin = " " * len(margin)


def _run(options: argparse.Namespace) -> int:
    if options.full:
        from orthostrat._cli.doctor import full

        return full.main(options)

    import dataclasses
    import json

    from orthostrat._cli.doctor.checks import COMPONENTS, examine

    # The probes die with this process, so Ctrl-C has nothing to wait for.
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    components, backends = examine(options.timeout)
    found = {COMPONENTS[name].label: finding for name, finding in components.items()}
    tried = {f"{name} all-reduce": finding for name, finding in backends.items()}
    failed = [label for label, finding in (found | tried).items() if finding.status == "failed"]
    if options.json:
        report = {"schema": _SCHEMA, "ok": not failed}
        parts = {"components": components, "backends": backends}
        print(json.dumps(report | parts, indent=2, default=dataclasses.asdict))
    else:
        conclusion = f"Failed: {', '.join(failed)}." if failed else "Nothing that is here failed."
        text = "\n".join([*_table(found), "", *_table(tried), "", conclusion])
        encoding = sys.stdout.encoding
        print(text.encode(encoding, "backslashreplace").decode(encoding))
    return 1 if failed else 0
