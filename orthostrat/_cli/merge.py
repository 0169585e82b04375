"""`orthostrat merge`: a sharded checkpoint as one safetensors file."""

import argparse
import os
import signal
import sys
from typing import Any

from orthostrat._errors import CheckpointError
from orthostrat._paths import user_path
from orthostrat._text import counted


def add_parser(commands: Any) -> None:
    """Add the `merge` subcommand."""
    parser = commands.add_parser(
        "merge",
        help="make one safetensors file of a sharded checkpoint",
        description="Make one safetensors file, with every tensor whole, of a folder that "
        "save_sharded wrote. The model need not fit in memory. Progress goes to stderr.",
        allow_abbrev=False,
    )
    parser.add_argument("folder", type=user_path, help="the checkpoint")
    parser.add_argument(
        "output", type=user_path, help="the file to make, such as model.safetensors"
    )
    parser.add_argument(
        "--exclude",
        action="append",
        default=[],
        metavar="PATTERN",
        help="leave out the tensors whose names match, such as '*.exp_avg'; may be repeated",
    )
    parser.add_argument("--force", action="store_true", help="replace the output if it exists")
    parser.set_defaults(handler=_run)


class _Progress:
    """One line that grows on a terminal, and a line for each tenth in a log."""

    def __init__(self) -> None:
        self._is_terminal, self._shown = sys.stderr.isatty(), 0

    def __call__(self, done: int, total: int) -> None:
        percent = 100 * done // total
        if (step := percent if self._is_terminal else percent // 10) > self._shown:
            self._shown = step
            line = f"{percent:3}%  {done / 2**20:,.1f} of {total / 2**20:,.1f} MiB"
            print(line, end="\r" if self._is_terminal else "\n", file=sys.stderr, flush=True)

    def end(self) -> None:
        if self._is_terminal and self._shown:
            print(file=sys.stderr)


def _find_problem(output: str, force: bool) -> str | None:
    if not os.path.isdir(os.path.dirname(os.path.realpath(output))):
        return f"the folder for {output!r} does not exist"
    if not output or (os.path.exists(output) and not os.path.isfile(output)):
        return f"{output!r} is not a file's name"
    if os.path.exists(output) and not force:
        return f"{output!r} exists; pass --force to replace it"
    return None


def _run(options: argparse.Namespace) -> int:
    from orthostrat._checkpoint.merge import merge

    # SIGTERM becomes an exception, so that the unfinished file is removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    progress = _Progress()
    try:
        if not (problem := _find_problem(options.output, options.force)):
            count = merge(
                options.folder, options.output, options.exclude, progress, force=options.force
            )
    except (CheckpointError, OSError) as error:
        problem = str(error)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    finally:
        progress.end()
    if problem:
        print(f"orthostrat merge: {problem}", file=sys.stderr)
        return 1
    print(f"wrote {counted(count, 'tensor')} to {options.output!r}", file=sys.stderr)
    return 0
