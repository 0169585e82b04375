"""Starts the ranks of one job, watches them and ends them, for the commands and for pytest."""

import math
import os
import signal
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress

from orthostrat._job import discovery, launchers
from orthostrat._launch import processes
from orthostrat._launch.output import OutputForwarder
from orthostrat._typing import NoReturn

MAX_RANKS = 1024

_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_OTHER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTSTP, signal.SIGCONT)
# Schedulers announce pre-emption with these. They would kill a data loader's workers, and the rank
# would then fail before it could save.
_RANK_ONLY_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_ORPHANED = signal.SIGRTMIN + 4

# One Ctrl-C can arrive twice, from the terminal and from a wrapper that passes it on.
_REPEATED_SIGNAL_SECONDS = 0.25
_ROOT_CAUSE_SECONDS = 5.0
# Beside two pipes for each rank: the signals' pipe, and what starting a rank takes for a moment.
_SPARE_FILES = 8

# Each rank poses as a host of its own, so NCCL must use loopback and probe for nothing else.
_SHARED_GPU_DEFAULTS = {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_NET": "Socket",
    "NCCL_IB_DISABLE": "1",
    "NCCL_MNNVL_ENABLE": "0",
    "NCCL_RAS_ENABLE": "0",
    "NCCL_DEBUG": "WARN",
}


def forwarded_signals() -> list[int]:
    """The signals that we pass on to the ranks. Ignored ones, as under nohup, stay ignored."""
    signals = _ENDING_SIGNALS + _OTHER_SIGNALS
    return [number for number in signals if signal.getsignal(number) != signal.SIG_IGN]


def in_own_session(supervise: Callable[[], int]) -> int:
    """Fork `supervise` into a session of its own, pass signals on to it, and return its exit code.

    Whichever of the two processes is killed, the other is left to clean up.
    """

    def main() -> int:
        os.setsid()
        return supervise()

    # A pipe must not be given the number of a standard stream that was closed.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(spare, True)
    os.close(spare)

    signals = forwarded_signals()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    with processes.adopting_orphans():
        supervisor = processes.fork(main)

        def forward(number: int, _: object) -> None:
            os.kill(supervisor, number)
            if number == signal.SIGTSTP:
                os.kill(os.getpid(), signal.SIGSTOP)

        for number in signals:
            signal.signal(number, forward)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, signals)
        # Leave it unreaped until no handler can signal its process id.
        os.waitid(os.P_PID, supervisor, os.WEXITED | os.WNOWAIT)
        for number in signals:
            signal.signal(number, signal.SIG_IGN)
        return processes.shell_code(os.waitstatus_to_exitcode(os.waitpid(supervisor, 0)[1]))


def finish_output(forwarder: OutputForwarder) -> None:
    """For a job that has ended. Only a slow reader can keep us now, and a signal ends that wait."""
    for number in forwarded_signals():
        signal.signal(number, signal.SIG_DFL)
    forwarder.finish()


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def rank_environments(
    base: Mapping[str, str], size: int, *, share_gpu: bool
) -> list[dict[str, str]]:
    """The environment of each rank of a new job."""
    job_id = os.urandom(16).hex()
    common = {"MASTER_ADDR": "127.0.0.1", **(_SHARED_GPU_DEFAULTS if share_gpu else {}), **base}
    if "MASTER_PORT" not in common:
        common["MASTER_PORT"] = str(_free_port())
    common |= {launchers.JOB_ID: job_id, "WORLD_SIZE": str(size), "LOCAL_WORLD_SIZE": str(size)}
    environments = [common | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(size)]
    if share_gpu:
        for rank, environ in enumerate(environments):
            environ["NCCL_HOSTID"] = f"orthostrat-{job_id}-{rank}"
    return environments


class Rank:
    """One process of a job. It leads a process group, which its own children join."""

    def __init__(self, number: int, environ: dict[str, str], forwarder: OutputForwarder) -> None:
        self.number = number
        self.environ = environ
        self.stdout, self.stderr = forwarder.open()
        self.pid = 0
        self.code: int | None = None
        """Its exit code or negated signal, once it has ended."""
        self.lost_peer = False
        """It failed only because another rank had gone."""
        self.told_to_stop = False

    @property
    def ending(self) -> str:
        """Such as "exited with code 1"."""
        if self.code is None:
            return "is running"
        return processes.describe_exit(self.code) + " after losing a peer" * self.lost_peer


class Supervisor:
    """Runs one job. A subclass says what a rank does and what counts as a failure.

    The process must have a single thread and a session of its own: ranks then get a terminal's
    signals once, through us, and killing our parent's process group leaves us to clean up.
    """

    stop_signal: int = signal.SIGTERM

    def __init__(self, forwarder: OutputForwarder, grace: float) -> None:
        self.forwarder = forwarder
        self.ranks: list[Rank] = []
        self.failures: list[Rank] = []
        """Root cause first: in order of time, but those that only lost a peer come last."""
        self.stopping = False
        self.interrupted = 0
        """The signal from outside that ended the job, if one did."""
        self.wake_on: list[int] = []
        """Descriptors that a subclass reads in `poll`."""
        self.wake_at = math.inf
        """When a subclass next needs `poll` called."""
        self._grace = grace
        self._has_announced_an_end = False
        self._signal_for_children = 0
        """The signal from outside that a rank's children get once that rank has ended."""
        self._ending_groups: list[int] = []
        """The process groups of those children. They may use the rest of the grace period."""
        self._stop_at = self._kill_at = self._interrupted_at = math.inf

    def run_rank(self, rank: Rank) -> NoReturn:
        """Turn a freshly forked process into this rank."""
        raise NotImplementedError

    def on_exit(self, rank: Rank) -> None:
        """Called when a rank has ended, to decide whether it failed."""
        raise NotImplementedError

    def poll(self) -> None:
        """Called whenever something may have happened."""

    @property
    def running(self) -> list[Rank]:
        """The ranks that have not ended."""
        return [rank for rank in self.ranks if rank.code is None]

    def fail(self, rank: Rank, *, lost_peer: bool, stop: bool = True) -> None:
        """Record a rank's failure and, with `stop`, end the job."""
        if rank in self.failures:
            return
        rank.lost_peer = lost_peer
        self.failures.append(rank)
        self.failures.sort(key=lambda each: each.lost_peer)
        if stop:
            # The peer that was lost may have left the job and still be on its way out. Stopping
            # it now would hide its exit code and perhaps its traceback.
            delay = _ROOT_CAUSE_SECONDS if lost_peer else 0.0
            self._stop_at = min(self._stop_at, time.monotonic() + delay)

    def send(self, number: int) -> None:
        """Signal the running ranks, and their children unless the signal is for ranks only."""
        for rank in self.running:
            _try_signal(rank.pid if number in _RANK_ONLY_SIGNALS else -rank.pid, number)

    def stop(self, number: int) -> None:
        """Signal the ranks, and kill those that are still running after the grace period."""
        self.stopping = True
        for rank in self.running:
            rank.told_to_stop = True
        self.send(number)
        self.send(signal.SIGCONT)
        self._kill_at = min(self._kill_at, time.monotonic() + self._grace)

    def run(self, environments: list[dict[str, str]]) -> None:
        """Run the job until every rank has ended, then kill whatever they left behind."""
        with ExitStack() as cleanup:
            files = 2 * len(environments) + _SPARE_FILES
            restore_limit = cleanup.enter_context(processes.room_for_files(files))
            signals = cleanup.enter_context(self._catching_signals())
            cleanup.callback(self.forwarder.close_sources)
            cleanup.enter_context(processes.adopting_orphans())
            for number, environ in enumerate(environments):
                self._start(Rank(number, environ, self.forwarder), signals, restore_limit)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, self._handlers)
            while self.running or self._ending_groups:
                stop_at = math.inf if self.stopping else self._stop_at
                self.forwarder.pump(
                    min(stop_at, self._kill_at, self.wake_at), [signals, *self.wake_on]
                )
                with suppress(BlockingIOError):
                    for number in os.read(signals, 4096):
                        self._handle(number)
                self.poll()
                for rank in self._reap():
                    self.on_exit(rank)
                    if self.running:
                        self._announce_end(rank, cleanup)
                    if self._signal_for_children:
                        _try_signal(-rank.pid, self._signal_for_children)
                        self._ending_groups.append(rank.pid)
                self._ending_groups = [pid for pid in self._ending_groups if _try_signal(-pid, 0)]
                if not self.stopping and self._stop_at <= time.monotonic():
                    self.stop(self.stop_signal)
                if self._kill_at <= time.monotonic():
                    self._kill_at = math.inf
                    self._kill()

    @contextmanager
    def _catching_signals(self) -> Iterator[int]:
        """Turn signals into bytes on a pipe. They stay blocked while ranks are forked."""
        parent = os.getppid()
        numbers = [*forwarded_signals(), signal.SIGCHLD, _ORPHANED]
        signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        read_end, self._signals_write_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._handlers = {number: signal.signal(number, lambda *_: None) for number in numbers}
        signal.set_wakeup_fd(self._signals_write_end, warn_on_full_buffer=False)
        processes.signal_when_orphaned(_ORPHANED, parent)
        try:
            yield read_end
        finally:
            processes.signal_when_orphaned(signal.SIGKILL, parent)
            self._release_signals(read_end)

    def _release_signals(self, read_end: int) -> None:
        signal.set_wakeup_fd(-1)
        os.close(read_end)
        os.close(self._signals_write_end)
        for number, handler in self._handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, self._handlers)

    def _start(self, rank: Rank, signals: int, restore_limit: Callable[[], None]) -> None:
        def main() -> NoReturn:
            os.setpgid(0, 0)
            os.dup2(rank.stdout.write_end, 1)
            os.dup2(rank.stderr.write_end, 2)
            for source in self.forwarder.sources:
                os.close(source.descriptor)
            self._release_signals(signals)
            restore_limit()
            self.run_rank(rank)

        rank.pid = processes.fork(main)
        with suppress(PermissionError, ProcessLookupError):  # The child has done it already.
            os.setpgid(rank.pid, rank.pid)
        os.close(rank.stdout.write_end)
        os.close(rank.stderr.write_end)
        self.ranks.append(rank)

    def _announce_end(self, rank: Rank, cleanup: ExitStack) -> None:
        """Let peers that have not connected to this rank yet know that it will never come."""
        addresses = [discovery.ended_address(rank.environ)]
        if not self._has_announced_an_end:
            addresses.append(discovery.ended_address(rank.environ, any_rank=True))
        self._has_announced_an_end = True
        for address in addresses:
            marker = cleanup.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            marker.bind(address)
            marker.listen(socket.SOMAXCONN)

    def _kill(self) -> None:
        self._signal_for_children, self._ending_groups = 0, []
        self.stop(signal.SIGKILL)
        for rank in self.running:  # It may have moved to another process group.
            os.kill(rank.pid, signal.SIGKILL)

    def _handle(self, number: int) -> None:
        now = time.monotonic()
        is_repeated = (
            number == signal.SIGINT and now > self._interrupted_at + _REPEATED_SIGNAL_SECONDS
        )
        if is_repeated or number == _ORPHANED:
            self._kill()
        elif number in _ENDING_SIGNALS and self._interrupted_at == math.inf:
            self._interrupted_at = now
            self.interrupted = 0 if self.failures else number
            # A job that is stopping after a failure does not wait for the ranks' children.
            if number in _RANK_ONLY_SIGNALS and not self.stopping:
                self._signal_for_children = number
            self.stop(number)
        elif number in _OTHER_SIGNALS:
            self.send(number)

    def _reap(self) -> list[Rank]:
        """Collect every child that has ended, adopted ones too, and return the ranks among them."""
        running = {rank.pid: rank for rank in self.running}
        ended = []
        with suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                if rank := running.get(child[0]):
                    rank.code = os.waitstatus_to_exitcode(child[1])
                    rank.stdout.drain()
                    rank.stderr.drain()
                    ended.append(rank)
        return ended


def _try_signal(target: int, number: int) -> bool:
    """Signal a process, or the process group `-target`. Returns whether any process got it."""
    try:
        os.kill(target, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True
