"""`orthostrat explain`: what a job's flight records say went wrong."""

import argparse
import sys
from typing import Any

from orthostrat._paths import user_path
from orthostrat._text import escaped


def add_parser(commands: Any) -> None:
    """Add the `explain` subcommand."""
    parser = commands.add_parser(
        "explain",
        help="say what went wrong in a job, from its flight records",
        description="Read the flight records that a job wrote under ORTHOSTRAT_RECORD_DIR, and "
        "say what went wrong first, and which rank holds the others up. Exits with 1 if there are "
        "no records.",
        allow_abbrev=False,
    )
    parser.add_argument("folder", type=user_path, help="where the records are")
    parser.add_argument("--job", metavar="ID", help="one of several jobs; by default the newest")
    parser.add_argument(
        "--trace", type=user_path, metavar="FILE", help="also write a timeline that Perfetto opens"
    )
    parser.set_defaults(handler=_run)


def _run(options: argparse.Namespace) -> int:
    from orthostrat._cli.explain import findings, reader, timeline

    def say(line: str) -> None:
        print(escaped(line))

    try:
        job = reader.read_job(options.folder, options.job, say)
        for line in findings.explain(job):
            say(line)
        if options.trace is not None:
            timeline.write(job, options.trace)
            say(f"Wrote the timeline to {options.trace}.")
    except (OSError, reader.NoRecordsError) as error:
        print(f"orthostrat explain: {escaped(str(error))}", file=sys.stderr)
        return 1
    return 0
