"""`orthostrat show`: draws the ranks of a layout on their hosts, coloured by group."""

import argparse
import math
import os
import shutil
import sys
from functools import partial
from typing import Any

from orthostrat._cli.options import UsageError, check_destination, degrees, is_stream, write
from orthostrat._core import Layout
from orthostrat._errors import StrategyError
from orthostrat._paths import user_path
from orthostrat._show import svg, terminal
from orthostrat._show.summary import Summary


def add_parser(commands: Any) -> None:
    """Add the `show` subcommand."""
    parser = commands.add_parser(
        "show",
        help="draw a layout's ranks on their hosts, coloured by group",
        description="Draw a layout's ranks on their hosts, coloured by group, and mark the axes "
        "that cross hosts and should not. It needs no job and no GPU.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add(
        "degrees",
        metavar="NAME=DEGREE",
        nargs="+",
        type=lambda text: degrees(",".join(text.replace(",", " ").split())),
        help="such as dp=4 pp=2 mp=8, with the last axis fastest",
    )
    add(
        "--per-host",
        metavar="N",
        type=_count,
        default=8,
        help="the ranks on each host (default: 8)",
    )
    add("-n", "--ranks", metavar="N", type=_count, help="all the ranks; one degree may then be -1")
    add(
        "--axis",
        action="append",
        dest="axes",
        metavar="NAME[+NAME...]",
        help="colour by this axis, or by fused ones such as dp+mp; may be repeated "
        "(default: each axis above degree 1)",
    )
    add("--rank", metavar="R", type=int, help="list this rank's groups, and highlight them")
    add(
        "--svg",
        type=user_path,
        metavar="FILE",
        help="also write the picture there; with -, print only the SVG",
    )
    parser.set_defaults(handler=partial(_show, parser))


def _count(text: str) -> int:
    if not (text.isdecimal() and len(text) <= 10 and 1 <= int(text) < 2**31):
        raise argparse.ArgumentTypeError(f"must be from 1 to 2**31 - 1, not {text!r}")
    return int(text)


def _failed_division(axes: list[tuple[str, int]], ranks: int) -> str | None:
    """Says where dividing the ranks by each degree in turn goes wrong."""
    known = [(name, degree) for name, degree in axes if degree != -1]
    steps, left = [], ranks
    for name, degree in known:
        if left % degree:
            steps.append(f"{left} / {degree} ({name}) is not a whole number")
            break
        steps.append(f"{left} / {degree} ({name}) = {left // degree}")
        left //= degree
    else:
        if left == 1 or len(known) < len(axes):
            return None
        steps.append(f"no axis takes the remaining {left}")
    product = math.prod(degree for _, degree in known)
    need = product if len(known) == len(axes) else f"a multiple of {product}"
    return f"these degrees need {need} ranks, not {ranks}: {', then '.join(steps)}"


def _layout(axes: list[tuple[str, int]], ranks: int | None) -> Layout:
    if ranks is None:
        if inferred := [name for name, degree in axes if degree == -1]:
            raise UsageError(f"{inferred[0]}=-1 needs the number of ranks: give -n")
        return Layout(axes)
    # Layout itself reports bad names and degrees, before any arithmetic on them.
    Layout([(name, 1 if degree == -1 else degree) for name, degree in axes])
    if problem := _failed_division(axes, ranks):
        raise UsageError(problem)
    return Layout(axes, range(ranks))


def _wants_colour() -> bool:
    if os.environ.get("NO_COLOR"):
        return False
    is_capable = sys.stdout.isatty() and os.environ.get("TERM") != "dumb"
    return is_capable or bool(os.environ.get("FORCE_COLOR"))


def _draw(options: argparse.Namespace) -> None:
    layout = _layout([axis for each in options.degrees for axis in each], options.ranks)
    summary = Summary(layout, options.per_host, options.axes, options.rank)
    if options.svg == "-":
        sys.stdout.buffer.write(svg.draw(summary).encode())
        return
    if options.svg is not None:
        check_destination("--svg", options.svg)
        write(options.svg, svg.draw(summary).encode())
        if is_stream(options.svg):  # It may be our own output.
            return
    width = shutil.get_terminal_size().columns
    print(terminal.draw(summary, width, sys.stdout.encoding or "utf-8", _wants_colour()))


def _show(parser: argparse.ArgumentParser, options: argparse.Namespace) -> int:
    try:
        _draw(options)
        sys.stdout.flush()
    except (UsageError, StrategyError) as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")
    except BrokenPipeError:
        raise
    except OSError as error:
        parser.exit(1, f"{parser.prog}: {error}\n")
    return 0
