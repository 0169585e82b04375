"""The ranks that save or load together. When a step fails on one of them, all of them raise."""

import hashlib
import pickle
from collections.abc import Callable
from typing import Any, TypeVar

from orthostrat import _core, _job
from orthostrat._checkpoint.channels import CallIdentity, Channel, Channels
from orthostrat._core import Layout
from orthostrat._errors import CheckpointError, CollectiveError, MismatchError, StrategyError

_Value = TypeVar("_Value")
_Error = TypeVar("_Error", bound=Exception)
Shared = list[tuple[_Value, list[int]]]
"""Values, each with the ranks that returned it. Equal values usually appear once."""

_DIGEST_BYTES = 32
_PASSED_ON = (CheckpointError, StrategyError, TypeError, ValueError, MemoryError)


class CheckpointMismatchError(CheckpointError, MismatchError):
    """The tensors cannot be used, because of something on which the ranks disagree."""


def _as_seen_by_others(error: Exception, rank: int) -> Exception:
    if isinstance(error, OSError) and error.errno:
        return OSError(error.errno, f"on rank {rank}: {error.strerror}", error.filename)
    if isinstance(error, MismatchError):
        return error
    for kind in _PASSED_ON:
        if isinstance(error, kind):
            return kind(f"on rank {rank}: {error}")
    return CheckpointError(f"on rank {rank}: {type(error).__name__}: {error}")


def _digest(pickled: bytes) -> bytes:
    """A short value is its own digest, which saves most steps a second exchange."""
    return pickled if len(pickled) < _DIGEST_BYTES else hashlib.sha256(pickled).digest()


class Participants:
    """The ranks of one call. A layout of one rank means this process alone, in any job."""

    def __init__(self, strategy: Any, call: str, *, runs_alone_if_dry: bool = False) -> None:
        layout = getattr(strategy, "layout", strategy)
        if not isinstance(layout, Layout):
            raise TypeError(
                f"strategy must be an OrthogonalStrategy or a Layout, not {type(strategy).__name__}"
            )
        self.layout, self._call = layout, call
        self.rank = layout.ranks[0] if layout.size == 1 else _core.get_rank()
        if self.rank not in layout:
            raise StrategyError(f"{call} was called on rank {self.rank}, which {layout!r} lacks")
        is_alone = layout.size == 1 or (runs_alone_if_dry and _job.is_dry())
        self.ranks = [self.rank] if is_alone else sorted(layout.ranks)
        self.identity = CallIdentity()
        """Distinguishes this call from those of other threads. The first step may set it."""
        self._channels = None if is_alone else Channels.of(self.ranks)
        self._channel: Channel | None = None
        self._has_requested_channel = False
        self._common_failure: Exception | None = None

    def __enter__(self) -> "Participants":
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        is_synchronised = error is None or self.failed_on_all_ranks(error)
        self._common_failure = None
        if self._channels and self._channel:
            self._channels.release(self._channel, is_synchronised=is_synchronised)
        elif self._channels and not (is_synchronised or self._has_requested_channel):
            self._channels.abort()

    def failed_on_all_ranks(self, error: object) -> bool:
        """Whether a step has raised `error` on every rank, so that no rank has gone further."""
        return error is self._common_failure

    def on_all_ranks(self, error: _Error) -> _Error:
        """Marks an error that every rank is about to raise, so that the channel stays usable."""
        self._common_failure = error
        return error

    def run_locally(self, step: Callable[[], _Value]) -> _Value:
        """Runs a step that depends only on what was shared, and so fails everywhere or nowhere."""
        try:
            return step()
        except CheckpointError as error:
            self._common_failure = error
            raise

    def require_same(self, shared: Shared[Any], difference: str) -> None:
        for value, ranks in shared:
            if value != shared[0][0]:
                message = f"ranks {shared[0][1][0]} and {ranks[0]} {difference}"
                if isinstance(value, dict) and isinstance(first := shared[0][0], dict):
                    keys = [
                        key for key in first | value if first.get(key, ...) != value.get(key, ...)
                    ]
                    message += f": {keys[0]!r} differs"
                raise self.on_all_ranks(CheckpointError(message))

    def share(self, step: Callable[[], _Value]) -> Shared[_Value]:
        """Runs a step, and exchanges the results once every rank has finished it."""
        try:
            value = step()
            pickled = pickle.dumps(value) if self._channels else b""
        except Exception as error:
            self._compare(_as_seen_by_others(error, self.rank))
            self._common_failure = error
            raise
        if not self._channels:
            return [(value, self.ranks)]
        by_digest: dict[bytes, list[int]] = {}
        for rank, digest in zip(self.ranks, self._compare(_digest(pickled)), strict=True):
            if isinstance(digest, Exception):
                raise self.on_all_ranks(digest)
            by_digest.setdefault(digest, []).append(rank)
        if all(len(digest) < _DIGEST_BYTES for digest in by_digest):
            return [(pickle.loads(digest), ranks) for digest, ranks in by_digest.items()]
        is_sender = by_digest[_digest(pickled)][0] == self.rank
        values = self._gather(pickled if is_sender else None)
        return list(zip(map(pickle.loads, filter(None, values)), by_digest.values(), strict=True))

    def run_on_first_rank(self, step: Callable[[], _Value]) -> _Value:
        """Runs a step on the first rank only, and returns its result on every rank."""
        result: Any = self.share(step if self.rank == self.ranks[0] else lambda: None)[0][0]
        return result  # type: ignore[no-any-return]

    def summarise_issued(self) -> bytes:
        """Describes the GPU calls that this rank has issued so far."""
        return _core._summarise_issued(self._channels.control(), True) if self._channels else b""

    def compare_issued(self, summary: bytes) -> None:
        """Compares the ranks' summaries. Call it after a step that all have finished."""
        if self._channel:
            _core._compare_issued(self._channel.group, summary)

    def _gather(self, value: Any) -> list[Any]:
        if not self._channels:
            return [value]
        if not self._channel:
            self._has_requested_channel = True
            try:
                self._channel = self._channels.take(self._call, self.identity)
            except CollectiveError as error:
                advice = "every rank of the layout must make this call; to go on, call regroup()"
                error.args = (f"{self._call}: {advice}. {error}",)
                raise
        return self._channel.group.all_gather_object(value)

    def _compare(self, outcome: bytes | Exception) -> list[bytes | Exception]:
        calls, outcomes = zip(*self._gather((self._call, outcome)), strict=True)
        for rank, call in zip(self.ranks, calls, strict=True):
            if call != calls[0]:
                error = self._common_failure = MismatchError(
                    f"rank {self.ranks[0]} called {calls[0]}, but rank {rank} called {call}"
                )
                error.culprits = _core._blame(dict(zip(self.ranks, calls, strict=True)))
                raise error
        return list(outcomes)
