"""What all ranks did. Each event of the journal calls the method of `Trace` that it names."""

import signal
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from orthostrat._cli.check.stacks import Stack

ENDED_FROM_OUTSIDE = (-signal.SIGKILL, -signal.SIGTERM)

FailureKind = Literal["mismatch", "timeout", "lost"]
Key = tuple[int, int, int, int]
"""Names a call on all its members: the group, a transfer's sender and receiver, and its number."""


class Origin(NamedTuple):
    """How a rank made a group in `torch.distributed`."""

    name: str
    """torch's name, by which NCCL's and Gloo's members find each other; "" if they do not."""
    is_for_cpu: bool
    stack: Stack


class Site(NamedTuple):
    """What a call has in common with its repetitions."""

    stack: Stack
    is_direct: bool
    """The user's code made it, and no framework did on its behalf."""
    group: int
    name: str | None
    channel: str
    method: str
    text: str
    signature: int
    bytes: int
    peer: int
    """The global rank of its peer or root. It is -1 if it has none, or takes any."""
    is_host_only: bool

    @property
    def is_transfer(self) -> bool:
        return self.method in ("send", "recv")


@dataclass(slots=True, eq=False)
class Launch:
    """One call, or the calls of a batch."""

    rank: int
    thread: int
    is_blocking: bool
    calls: list["Call"]
    is_awaited: bool


@dataclass(slots=True, eq=False)
class Call:
    site: Site
    launch: Launch
    key: Key | None = None
    """None if it is not known which calls of other ranks it matches."""
    has_failed: bool = False


class Wait(NamedTuple):
    calls: list[Call]
    stack: Stack
    is_after_script: bool


class Failure(NamedTuple):
    rank: int
    kind: FailureKind
    message: str
    culprits: list[int]
    calls: list[Call]
    stack: Stack
    during: str
    """The traceback of an exception that the rank was handling, or ""."""
    is_after_script: bool
    bystanders: frozenset[int]
    """The culprits that were already failed, blamed or stopped, and so did not end early."""


@dataclass
class RankTrace:
    coordinates: str = ""
    launches: list[Launch] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    origins: dict[int, Origin] = field(default_factory=dict)
    entered: dict[int, list[Launch | Wait]] = field(default_factory=dict)
    """What each thread is in."""
    failure: Failure | None = None
    """Its first, unless it has regrouped since."""
    has_regrouped: bool = False
    in_step: int | None = None
    """How many of its launches came before it failed or regrouped, if it did."""
    error: str = ""
    """The traceback or the message with which its script ended."""
    stack: Stack = ()
    """Where it ended, was stopped or was stuck, if that is known."""
    has_ended_calls: bool = False
    is_stopping: bool = False
    is_stopped: bool = False
    code: int | None = None
    """The exit code or negated signal of a process that the check did not end."""
    interned: dict[int, Any] = field(default_factory=dict)

    @property
    def waits(self) -> list[Wait]:
        innermost = (entered[-1] for entered in self.entered.values())
        return [
            each if isinstance(each, Wait) else Wait(each.calls, each.calls[0].site.stack, False)
            for each in innermost
            if not self.is_stopping and (isinstance(each, Wait) or each.is_blocking)
        ]

    @property
    def has_finished(self) -> bool:
        """Whether its script ran to its end, with no error."""
        return self.has_ended_calls or (self.code == 0 and not self.error)

    @property
    def launches_in_step(self) -> list[Launch]:
        return self.launches[: self.in_step]


@dataclass
class Ending:
    """What only the supervisor knows about how the job ended."""

    seconds: float = 0.0
    signal: int = 0
    idle_seconds: float = 0.0
    """Not 0 if the job was ended because nothing had run for so long."""
    was_busy: bool = False
    """Some rank was computing after the last event."""
    memory: tuple[int, int] | None = None
    """If memory ran out, what had been available and what the largest rank had taken by then."""
    suspended: set[int] = field(default_factory=set)
    stderr: dict[int, str] = field(default_factory=dict)
    """The last output of the ranks that crashed or exited with an error, unless it was shown."""


def _as_stack(lines: Sequence[Sequence[Any]]) -> Stack:
    return tuple((path, number) for path, number in lines)


class Trace:
    def __init__(self, size: int) -> None:
        self.ranks = [RankTrace() for _ in range(size)]
        self.members: dict[int, tuple[int, ...]] = {}
        self.failures: list[Failure] = []
        self.waits_at_timeout: dict[int, list[Wait]] = {}
        """What the ranks waited for when the first of them timed out."""
        self.notes: list[tuple[int, str, Stack]] = []
        self.thread_errors: list[tuple[int, str, Stack]] = []
        """The tracebacks of exceptions that ended other threads than the main one."""
        self.errors: list[int] = []
        """The ranks whose scripts ended with an error, in order of time."""
        self.matches: dict[Key, dict[int, Call]] = {}
        """Each call as its members made it, once `match` has run."""
        self._blamed: set[int] = set()

    def add_event(self, rank: int, name: str, *arguments: Any) -> None:
        getattr(self, name)(rank, *arguments)

    def add_stack(self, rank: int, number: int, lines: list[list[Any]]) -> None:
        self.ranks[rank].interned[number] = _as_stack(lines)

    def add_site(self, rank: int, number: int, stack: int, *fields: Any) -> None:
        own = self.ranks[rank]
        own.interned[number] = Site(own.interned[stack], *fields)

    def add_group(self, rank: int, group: int, ranks: list[int], origin: list[Any] | None) -> None:
        self.members.setdefault(group, tuple(ranks))
        if origin:
            self.ranks[rank].origins[group] = Origin(origin[0], origin[1], _as_stack(origin[2]))

    def set_coordinates(self, rank: int, text: str) -> None:
        self.ranks[rank].coordinates = text

    def post(self, rank: int, thread: int, is_blocking: bool, sites: list[int]) -> None:
        own = self.ranks[rank]
        launch = Launch(rank, thread, is_blocking, [], is_awaited=is_blocking)
        launch.calls = [Call(own.interned[site], launch) for site in sites]
        if launch.calls[0].site.channel == "regroup":
            self._leave_step(own)
            own.failure, own.has_regrouped = None, True
        own.launches.append(launch)
        own.calls += launch.calls
        own.entered.setdefault(thread, []).append(launch)

    def wait(self, rank: int, thread: int, numbers: list[int], stack: int) -> None:
        own = self.ranks[rank]
        calls = [own.calls[number] for number in numbers]
        # On NCCL, torch makes one work of a batch, so a wait for any of its calls is one for all.
        for call in calls:
            call.launch.is_awaited |= not own.has_ended_calls
        wait = Wait(calls, own.interned[stack], own.has_ended_calls)
        own.entered.setdefault(thread, []).append(wait)

    def resume(self, rank: int, thread: int, is_refused: bool) -> None:
        own = self.ranks[rank]
        left = own.entered[thread].pop()
        if not own.entered[thread]:
            del own.entered[thread]
        if is_refused and isinstance(left, Launch):
            left.calls = []

    @staticmethod
    def _leave_step(own: RankTrace) -> None:
        if own.in_step is None:
            own.in_step = len(own.launches)

    def fail(
        self,
        rank: int,
        kind: FailureKind,
        message: str,
        culprits: list[int],
        numbers: list[int],
        stack: int,
        during: str,
    ) -> None:
        own = self.ranks[rank]
        calls = [own.calls[number] for number in numbers]
        for call in calls:
            call.has_failed = True
        if kind == "timeout" and not self.waits_at_timeout:
            waiting = enumerate(each.waits for each in self.ranks)
            self.waits_at_timeout = {number: waits for number, waits in waiting if waits}
        bystanders = frozenset(
            each
            for each in culprits
            if each in self._blamed or self.ranks[each].failure or self.ranks[each].is_stopping
        )
        if kind != "lost":
            self._blamed.update(culprits)
        where = own.interned[stack], during, own.has_ended_calls
        self.failures.append(Failure(rank, kind, message, culprits, calls, *where, bystanders))
        if not own.has_ended_calls:
            own.failure = own.failure or self.failures[-1]
            self._leave_step(own)

    def note(self, rank: int, _: int, text: str, stack: int) -> None:
        self.notes.append((rank, text, self.ranks[rank].interned[stack]))

    def begin_stop(self, rank: int, stack: int) -> None:
        own = self.ranks[rank]
        own.is_stopping, own.stack = True, own.interned[stack]

    def end_stop(self, rank: int) -> None:
        self.ranks[rank].is_stopped = True

    def end_thread(self, rank: int, stack: int, error: str) -> None:
        self.thread_errors.append((rank, error, self.ranks[rank].interned[stack]))

    def end_script(self, rank: int, stack: int, error: str) -> None:
        own = self.ranks[rank]
        own.stack, own.error = own.interned[stack], error
        if error:
            self.errors.append(rank)

    def end_calls(self, rank: int) -> None:
        self.ranks[rank].has_ended_calls = True

    def match(self) -> None:
        """Numbers the calls as the backend does, as far as the ranks were in step."""
        takes_any = {
            (call.site.group, rank)
            for rank, own in enumerate(self.ranks)
            for call in own.calls
            if call.site.method == "recv" and call.site.peer < 0
        }
        for rank, own in enumerate(self.ranks):
            counts: Counter[tuple[int, int, int]] = Counter()
            for call in (call for launch in own.launches_in_step for call in launch.calls):
                site, ends = call.site, (-1, -1)
                if site.is_transfer:
                    ends = (rank, site.peer) if site.method == "send" else (site.peer, rank)
                is_alone = len(self.members[site.group]) == 1 or ends == (rank, rank)
                if is_alone or site.method == "connect" or (site.group, ends[1]) in takes_any:
                    continue
                counts[lane := (site.group, *ends)] += 1
                call.key = (*lane, counts[lane])
                self.matches.setdefault(call.key, {})[rank] = call

    def absent(self, call: Call) -> list[int]:
        """The ranks that the call needs, and that are not known to have made it."""
        site, rank = call.site, call.launch.rank
        needed = (site.peer,) if site.is_transfer and site.peer >= 0 else self.members[site.group]
        present = self.matches[call.key] if call.key else (rank,)
        return [member for member in needed if member not in present]
