"""The `orthostrat` command. Each subcommand's module adds its own parser."""

import argparse
import importlib
import io
import signal
import sys
from collections.abc import Sequence

from orthostrat import __version__

_COMMANDS = ("run", "check", "plan", "show", "doctor", "bench", "explain", "merge")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line and return its exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Reports quote users' names, which the terminal's encoding may lack.
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = argparse.ArgumentParser(
        prog="orthostrat",
        description="Parallel axes, groups and collectives for training on many devices.",
        allow_abbrev=False,
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    # Only the chosen command is imported, so that it starts sooner.
    for name in [name for name in arguments[:1] if name in _COMMANDS] or _COMMANDS:
        importlib.import_module(f"orthostrat._cli.{name}").add_parser(commands)
    for each in (parser, *commands.choices.values()):
        each.add_argument(
            "--version",
            action="version",
            version=f"orthostrat {__version__}",
            help="show the version",
        )
    options = parser.parse_args(arguments, argparse.Namespace(arguments=arguments))
    try:
        code = int(options.handler(options))
        print(end="", flush=True)
    except BrokenPipeError:
        from orthostrat._cli.options import discard_stdout  # `run` starts sooner without it.

        discard_stdout()
        return 128 + signal.SIGPIPE
    return code
