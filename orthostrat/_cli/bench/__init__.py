"""`orthostrat bench`: times collectives along the axes of a layout, and checks their results."""

import argparse
import os
import sys
from functools import partial
from typing import Any

from orthostrat._cli import run
from orthostrat._cli.bench import arguments, rank
from orthostrat._cli.bench.collectives import COLLECTIVES
from orthostrat._cli.bench.patterns import DTYPES, OPS
from orthostrat._cli.bench.workload import Workload
from orthostrat._cli.options import UsageError, check_destination, degrees
from orthostrat._errors import Error
from orthostrat._job import discovery
from orthostrat._paths import user_path

# With our own path: `-m orthostrat` would prefer whatever has that name in the working directory.
_RANK_PROGRAM = """\
import sys
sys.path[:] = {path!r}
from orthostrat._cli import main
sys.exit(main())"""


def add_parser(commands: Any) -> None:
    """Add the `bench` subcommand."""
    parser = commands.add_parser(
        "bench",
        help="time collectives along the axes of a layout",
        description="Time collectives and check their results. With -n it starts its own ranks; "
        "under any launcher it is one rank. Exits with 1 if a result is wrong.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add(
        "collectives",
        metavar="COLLECTIVE",
        nargs="*",
        type=arguments.collective,
        help=f"any of {', '.join(COLLECTIVES)}; or all (default: all_reduce)",
    )
    add("-n", dest="size", metavar="N", type=run.rank_count, help="start N ranks on this host")
    add(
        "--layout",
        metavar="NAME=DEGREE,...",
        type=degrees,
        default=[("world", -1)],
        help="such as dp=-1,mp=4, with the last axis fastest (default: one axis, world)",
    )
    add(
        "--axis",
        action="append",
        dest="axes",
        metavar="NAME[+NAME...]",
        help="an axis, or fused ones such as dp+mp; may be repeated (default: each in turn)",
    )
    add(
        "--sizes",
        metavar="BYTES[:BYTES],...",
        type=arguments.sizes,
        default="8:64M",
        help="sizes, and ranges that double; K, M and G are powers of 1024 (default: 8:64M)",
    )
    add(
        "--dtype",
        metavar="TYPE",
        choices=DTYPES,
        default="float32",
        help=f"one of {', '.join(DTYPES)} (default: float32)",
    )
    add("--op", choices=OPS, default="sum", help="the reduction (default: sum)")
    add(
        "--backend",
        choices=("shm", "mpi", "nccl"),
        help="nccl uses CUDA memory (default: shm inside a host, and MPI or Gloo between hosts)",
    )
    add(
        "--seconds",
        type=arguments.seconds,
        default=0.1,
        help="about how long to time each size for (default: 0.1)",
    )
    add("--json", type=user_path, metavar="FILE", help="also write the results there")
    parser.set_defaults(handler=partial(_bench, parser))


def _launch(options: argparse.Namespace) -> int:
    if options.backend == "mpi":
        raise UsageError(
            f"MPI's ranks need its own launcher: mpiexec -n {options.size} orthostrat bench ..."
        )
    # Check the options here, so that an error is printed once and not by every rank.
    Workload.of(options, options.size)
    if options.json is not None:
        check_destination("--json", options.json)
    program = _RANK_PROGRAM.format(path=sys.path)
    return run.launch([sys.executable, "-c", program, *options.arguments], options.size)


def _bench(parser: argparse.ArgumentParser, options: argparse.Namespace) -> int:
    options.backend = options.backend or os.environ.get("ORTHOSTRAT_BACKEND", "").strip() or None
    try:
        if options.size and discovery.discover(os.environ).world_size == 1:
            return _launch(options)
        return rank.main(options)
    except UsageError as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")
    except (Error, ValueError, OSError) as error:
        # `orthostrat run` needs the class's name to see that a rank only lost a peer.
        parser.exit(1, f"{parser.prog}: {type(error).__name__}: {error}\n")
    except KeyboardInterrupt:
        return 130
