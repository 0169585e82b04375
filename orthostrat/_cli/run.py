"""`orthostrat run`: starts a script on several ranks of this host."""

import argparse
import math
import os
import re
import signal
import sys
from collections.abc import Callable
from functools import partial

from orthostrat._launch import processes
from orthostrat._launch.output import OutputForwarder
from orthostrat._launch.supervisor import (
    MAX_RANKS,
    Rank,
    Supervisor,
    finish_output,
    in_own_session,
    rank_environments,
)
from orthostrat._paths import user_path
from orthostrat._typing import Any, NoReturn

# Finds, in the traceback that a rank printed, that it only lost a peer: the name of our exception
# class, or Gloo's message.
_LOST_PEER = rb"\bPeerLostError\b|Connection (closed|reset) by peer"
_GRACE_SECONDS = 10.0


def rank_count(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= MAX_RANKS):
        raise argparse.ArgumentTypeError(f"must be from 1 to {MAX_RANKS}, not {text!r}")
    return int(text)


def _size_option(read: Callable[[str], int], text: str) -> int:
    if text == "p":  # argparse reads mpiexec's -np as -n with this value.
        raise argparse.ArgumentTypeError("write -n N, not -np N")
    return read(text)


def _refuse_size_option(text: str) -> NoReturn:
    raise argparse.ArgumentTypeError(f"write -n {text} to give the number of ranks")


def _seconds(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a number of seconds, not {text!r}")


def add_size_option(parser: argparse.ArgumentParser, read: Callable[[str], int]) -> None:
    add, size = parser.add_argument, partial(_size_option, read)
    add("-n", dest="size", metavar="N", type=size, help="number of ranks")
    for name in ("--nproc-per-node", "--nproc_per_node", "--np", "--ntasks"):  # Other launchers'.
        add(name, type=_refuse_size_option, help=argparse.SUPPRESS)


def add_script_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")
    add("script", nargs=argparse.REMAINDER, help="the script, then its own arguments")


def add_parser(commands: Any) -> None:
    """Add the `run` subcommand."""
    parser = commands.add_parser(
        "run",
        help="run a script on several ranks of this host",
        description="Run a Python script or module on several ranks of this host.",
        usage="%(prog)s -n N [options] (script.py | -m module) [args ...]",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add_size_option(parser, rank_count)
    add(
        "--torch-backend",
        action="store_true",
        help='use orthostrat where the script asks torch.distributed for "gloo" or "nccl"',
    )
    add("--keep-going", action="store_true", help="leave the other ranks running when one fails")
    add("--share-gpu", action="store_true", help="let ranks share a GPU under NCCL, for testing")
    add(
        "--record",
        type=user_path,
        metavar="FOLDER",
        help="keep the ranks' flight records there, for `explain`",
    )
    add(
        "--grace",
        metavar="SECONDS",
        type=_seconds,
        default=_GRACE_SECONDS,
        help="how long a rank that is told to stop has before it is killed (default: 10)",
    )
    add_script_arguments(parser)
    parser.set_defaults(handler=partial(_run, parser))


def read_script(parser: argparse.ArgumentParser, options: argparse.Namespace) -> list[str]:
    """Python's arguments: "-m" and a module, or "--" and a script; then its own arguments."""
    if options.size is None:
        parser.error(
            "give -n and the number of ranks before the script, which gets what follows it"
        )
    if options.module:
        # argparse ends -m's share at a "--", which belongs to the module.
        return ["-m", *options.module, *options.script]
    script = options.script[1:] if options.script[:1] == ["--"] else options.script
    if not script:
        parser.error("give a script, or -m and a module")
    if not os.path.exists(script[0]):
        is_command = re.fullmatch(r"python[\d.]*|torchrun", script[0])
        hint = f"; give the script alone, without {script[0]}" if is_command else ""
        parser.error(f"there is no file {script[0]!r}{hint}")
    return ["--", *script]


class _ScriptSupervisor(Supervisor):
    def __init__(
        self, command: list[str], options: argparse.Namespace, forwarder: OutputForwarder
    ) -> None:
        super().__init__(forwarder, options.grace)
        self._command = command
        self._keep_going = options.keep_going

    def run_rank(self, rank: Rank) -> NoReturn:
        if rank.number > 0:
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.execve(self._command[0], self._command, rank.environ)

    def on_exit(self, rank: Rank) -> None:
        if rank.code == 0 or (self.stopping and not self.interrupted and _was_stopped(rank)):
            return
        last_traceback = rank.stderr.tail.rpartition(b"Traceback (most recent call last)")[2]
        lost_peer = re.search(_LOST_PEER, last_traceback) is not None
        # A rank that was killed did not end by that exception, whatever it had printed.
        lost_peer = lost_peer and rank.code != -signal.SIGKILL
        self.fail(rank, lost_peer=lost_peer, stop=not self._keep_going)
        if self._keep_going and self.running:
            self.forwarder.say(f"orthostrat: rank {rank.number} {rank.ending}; the rest keep going")

    def report(self) -> int:
        """Say how the job ended, and return its exit code."""
        if not self.failures:
            return 0
        first, *later = self.failures
        if self.interrupted:
            self.forwarder.say(f"orthostrat: stopped by {processes.signal_name(self.interrupted)}")
        else:
            self.forwarder.say(f"orthostrat: rank {first.number} failed first: it {first.ending}")
            for rank in later:
                self.forwarder.say(f"orthostrat: rank {rank.number} {rank.ending}")
            from orthostrat._text import format_ranks  # A job that succeeds does not need it.

            # The lost peer would be first if it had failed.
            if first.lost_peer and (done := [r.number for r in self.ranks if r.code == 0]):
                exited = format_ranks(done, most=MAX_RANKS)
                self.forwarder.say(f"orthostrat: {exited} exited with code 0, perhaps too early")
            if stopped := [r.number for r in self.ranks if r.code and r not in self.failures]:
                self.forwarder.say(f"orthostrat: stopped {format_ranks(stopped, most=MAX_RANKS)}")
        return processes.shell_code(first.code or 1)


def _was_stopped(rank: Rank) -> bool:
    return rank.code in (-signal.SIGTERM, -signal.SIGKILL) and rank.told_to_stop


def script_environ(size: int) -> dict[str, str]:
    """This process's environment, with the defaults for a script on `size` ranks."""
    threads = str(max(1, processes.usable_cores() // size))
    # Ranks write to pipes, where Python would hold their output back for kilobytes.
    return {"PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": threads, **os.environ}


def _supervise(command: list[str], options: argparse.Namespace) -> int:
    environ = script_environ(options.size)
    if options.record is not None:
        environ["ORTHOSTRAT_RECORD_DIR"] = os.path.abspath(options.record)
    if options.torch_backend:
        environ["ORTHOSTRAT_TORCH_BACKEND"] = "1"
    forwarder = OutputForwarder()
    supervisor = _ScriptSupervisor(command, options, forwarder)
    try:
        supervisor.run(rank_environments(environ, options.size, share_gpu=options.share_gpu))
        code = supervisor.report()
    except OSError as error:
        forwarder.say(f"orthostrat: cannot run {options.size} ranks: {error}")
        code = 1
    finish_output(forwarder)
    return code


def _require_torch_plugin(parser: argparse.ArgumentParser) -> None:
    """Unless torch loads our entry point, the script would use Gloo or NCCL in silence."""
    from importlib.metadata import entry_points  # Slow to import.

    needs = "--torch-backend needs torch to load orthostrat as it is imported"
    if (autoload := os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1")) != "1":
        parser.error(f"{needs}, but TORCH_DEVICE_BACKEND_AUTOLOAD is {autoload!r}; unset it")
    if not entry_points(group="torch.backends", name="orthostrat"):
        parser.error(f"{needs}, but orthostrat is not installed; install it with pip")


def _run(parser: argparse.ArgumentParser, options: argparse.Namespace) -> int:
    if options.torch_backend:
        _require_torch_plugin(parser)
    return _launch([sys.executable, *read_script(parser, options)], options)


def launch(command: list[str], size: int) -> int:
    """Run a command as `orthostrat run -n size` runs a script, and return the exit code."""
    options = argparse.Namespace(
        size=size,
        keep_going=False,
        share_gpu=False,
        torch_backend=False,
        record=None,
        grace=_GRACE_SECONDS,
    )
    return _launch(command, options)


def _launch(command: list[str], options: argparse.Namespace) -> int:
    return in_own_session(lambda: _supervise(command, options))
