"""Matches the ranks' concurrent saves and loads, and assigns each matched call a group of its own.

Threads may save and load at once, and reach their calls in a different order on each rank. So the
ranks first exchange the identities of their waiting calls on one control group. Naming a channel
after the folder would not work: ranks may spell the path differently, and MPI communicators
are never freed.
"""

import itertools
import threading
import time
from collections.abc import Callable, Collection
from typing import NamedTuple

from orthostrat import _core, _job
from orthostrat._core import Group
from orthostrat._errors import CheckpointError

_MAIN_THREAD_SECONDS = 10.0
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.001, 0.1
_INTERRUPTED = "a save or load on another thread was interrupted"


class CallIdentity:
    """Keys that identify a call. It matches a call on the first rank that shares a key."""

    def __init__(self, key: str = "") -> None:
        self.keys = {key}
        self.is_main = threading.current_thread() is threading.main_thread()
        """Whether the main thread made the call, though another may carry it out."""

    def add_keys(self, first_rank_keys: Collection[str] | None) -> None:
        """Called while no call matches, with the first rank's keys, or with None on that rank."""

    def close(self) -> None:
        """Removes what `add_keys` has made."""


class Channel(NamedTuple):
    number: int
    group: Group


class _Offer(NamedTuple):
    function: str
    keys: frozenset[str]
    is_overdue: bool


class _Call:
    def __init__(self, function: str, identity: CallIdentity) -> None:
        self.function, self.identity = function, identity
        self.thread = threading.current_thread()
        self.unmatched_since: float | None = None
        self.outcome: Channel | Exception | None = None

    def offer(self, timeout: float) -> _Offer:
        """Describes the call. It is overdue once no other thread is likely to make a match."""
        is_main = self.identity.is_main
        limit = min(timeout, _MAIN_THREAD_SECONDS) if is_main else timeout
        is_overdue = (is_main and threading.active_count() == 1) or (
            self.unmatched_since is not None and time.monotonic() - self.unmatched_since > limit
        )
        return _Offer(self.function, frozenset(self.identity.keys), is_overdue)


def _match(offers: list[list[_Offer]]) -> list[int] | None:
    """Finds one matching call on each rank, oldest first, and returns their positions.

    Overdue calls are treated as one call with different arguments, so that its steps report the
    difference.
    """

    def pick(fits: Callable[[_Offer], bool]) -> list[int] | None:
        found = [next((n for n, each in enumerate(own) if fits(each)), -1) for own in offers]
        return None if -1 in found else found

    def pick_like(first: _Offer) -> list[int] | None:
        return pick(lambda each: each.function == first.function and bool(each.keys & first.keys))

    for position, first in enumerate(offers[0]):
        if found := pick_like(first):
            return [position, *found[1:]]
    return pick(lambda each: each.is_overdue)


def _new_group(ranks: list[int], channel: str) -> Group:
    group = _core.new_group(ranks, channel=channel)
    group._borrow_device()
    return group


def _fail(group: Group) -> None:
    group._abort()
    group.close()


class Channels:
    """The checkpoint channels of one set of ranks. They are reused, because connecting is slow."""

    def __init__(self, ranks: list[int]) -> None:
        self._ranks = ranks
        self._changed = threading.Condition()
        self._control: Group | None = None
        self._exchanging: _Call | None = None
        self._waiting: list[_Call] = []
        self._idle: dict[int, Group] = {}
        self._taken: set[int] = set()
        """The numbers of the channels that are in use, or have failed."""
        self._pause = _SHORTEST_PAUSE

    @staticmethod
    def of(ranks: list[int]) -> "Channels":
        channels: Channels = _job.checkpoint_channels().setdefault(tuple(ranks), Channels(ranks))
        # A rank hears that a peer has aborted only if its own handle exists.
        channels.control()
        return channels

    def control(self) -> Group:
        with self._changed:
            return self._open_control()

    def take(self, function: str, identity: CallIdentity) -> Channel:
        """Waits until every rank has made this call. One waiting thread exchanges for all."""
        call = _Call(function, identity)
        try:
            with self._changed:
                if self._exchanging and self._exchanging.thread is call.thread:
                    raise CheckpointError(
                        f"{function} was called from a signal's handler inside another save or "
                        "load; let the handler set a flag, and make the call after this one"
                    )
                self._waiting.append(call)
            while self._await_exchange(call):
                self._exchange_for_all()
        except BaseException:
            self._withdraw(call)
            raise
        finally:
            identity.close()
        if isinstance(call.outcome, Exception):
            raise call.outcome
        assert call.outcome
        return call.outcome

    def release(self, channel: Channel, *, is_synchronised: bool) -> None:
        """Keeps the channel if all ranks left the call at one step, and otherwise aborts it."""
        if not is_synchronised:
            _fail(channel.group)
            return
        with self._changed:
            self._idle[channel.number] = channel.group
            self._taken.remove(channel.number)

    def abort(self) -> None:
        """Fails the peers of a call that got no channel, lest they match it with a later call."""
        with self._changed:
            self._open_control()._abort()
            if not self._exchanging:
                self._reset(CheckpointError(_INTERRUPTED))

    def _open_control(self) -> Group:
        self._control = self._control or _new_group(self._ranks, "checkpoint")
        return self._control

    def _reset(self, error: Exception) -> None:
        """Fails the waiting calls, and drops the idle groups too, which have probably failed."""
        for call in self._waiting:
            call.outcome = error
        groups = [self._control, *self._idle.values()]
        self._taken.update(self._idle)
        self._control, self._waiting, self._idle = None, [], {}
        self._changed.notify_all()
        for group in filter(None, groups):
            _fail(group)

    def _withdraw(self, call: _Call) -> None:
        with self._changed:
            if self._exchanging is call:  # A signal handler raised just as the exchange began.
                self._exchanging = None
                self._changed.notify_all()
            if isinstance(call.outcome, Channel):
                _fail(call.outcome.group)
            elif call in self._waiting:
                self._waiting.remove(call)
                self.abort()

    def _await_exchange(self, call: _Call) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: call.outcome is not None or not self._exchanging)
            if call.outcome is None:
                self._exchanging = call
            return call.outcome is None

    def _exchange_for_all(self) -> None:
        try:
            self._exchange()
        except BaseException as error:
            with self._changed:
                self._reset(
                    error if isinstance(error, Exception) else CheckpointError(_INTERRUPTED)
                )
            raise
        finally:
            with self._changed:
                self._exchanging = None
                self._changed.notify_all()

    def _exchange(self) -> None:
        with self._changed:
            control, calls, taken = self._open_control(), list(self._waiting), set(self._taken)
        own = [call.offer(control.timeout) for call in calls]
        offers, all_taken = zip(*control.all_gather_object((own, taken)), strict=True)
        if positions := _match(list(offers)):
            taken = taken.union(*all_taken)
            number = next(n for n in itertools.count() if n not in taken)
            self._assign(calls[positions[control.rank]], number)
            self._pause = _SHORTEST_PAUSE
            return
        first_rank_keys = (
            {key for offer in offers[0] for key in offer.keys} if control.rank else None
        )
        for call in calls:
            call.unmatched_since = call.unmatched_since or time.monotonic()
            call.identity.add_keys(first_rank_keys)
        time.sleep(self._pause)
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)

    def _assign(self, call: _Call, number: int) -> None:
        with self._changed:
            self._taken.add(number)
            group = self._idle.pop(number, None) or _new_group(self._ranks, f"checkpoint {number}")
            group._mark_attended()  # Every rank has made the call, so a wait here is in no cycle.
            if call in self._waiting:
                self._waiting.remove(call)
                call.outcome = Channel(number, group)
            else:
                _fail(group)
