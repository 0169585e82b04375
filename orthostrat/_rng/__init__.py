"""`RNGStatesTracker`: named random streams, swapped into the frameworks' global generators."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from orthostrat._errors import StrategyError
from orthostrat._interop import torch_private
from orthostrat._rng.generators import find_generators, on_every_gpu, plain, same
from orthostrat._rng.paddle_recomputation import follow_fleet
from orthostrat._rng.torch_recomputation import find_replay_logs, is_grad_enabled
from orthostrat._rng.torch_tracing import watch_tracer
from orthostrat._typing import Any


class Stream:
    """A seed, and the state that each generator has reached. A missing generator has not started.

    Pickles of a tracker name this class and its attributes.
    """

    # Stored pickles name this class and its module, and may lack this attribute.
    is_resumed = False
    """Whether the states come from another run, and have not been used yet."""

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.states: dict[str, Any] = {}
        self.blocks = 0
        """The number of `rng_state` blocks that have used this stream."""
        self.set_during: object = None
        """The step of a backward pass in which `set_states_tracker` last set the states."""


class StreamSwitcher:
    """Which stream each generator follows. Generators are global, so all trackers share this."""

    def __init__(self) -> None:
        # The stream outside all blocks. Each generator starts in it, so its seed is never used.
        self.outside = self.current = Stream(0)
        self.followed: dict[str, Stream] = {}
        self.open_blocks: list[object] = []

    def switch(self, stream: Stream, states: Mapping[str, Any] | None = None) -> None:
        """Saves each generator's progress and makes it follow `stream`, from `states` if given."""
        found = dict(find_generators())
        for key, generator in found.items():
            self.followed.setdefault(key, self.outside).states[key] = generator.get()
        if states is not None:
            stream.states = dict(states)
        if stream.is_resumed:
            stream.states = on_every_gpu(stream.states, stream.seed, found)
            stream.is_resumed = False
        for key, generator in found.items():
            if key in stream.states:
                generator.put(stream.states[key])
            else:
                generator.seed(stream.seed)
            self.followed[key] = stream
        self.current = stream

    @contextmanager
    def nesting(self, name: str) -> Iterator[None]:
        """Wraps a block, and raises if it ends while a block that began later is still open."""
        self.open_blocks.append(marker := object())
        try:
            yield
        finally:
            is_innermost = self.open_blocks[-1] is marker
            self.open_blocks.remove(marker)
            # Blocks ended out of order, and the last one switched back to the stream of one that
            # had ended.
            if not self.open_blocks and self.current is not self.outside:
                self.switch(self.outside)
        if not is_innermost:
            raise StrategyError(
                f"a block of random stream {name!r} ended while a later block was open, so their "
                "numbers are mixed. The generators belong to the whole process: use rng_state in "
                "one thread at a time, and do not yield or await inside it"
            )


SWITCHER = StreamSwitcher()


class Block:
    """One `rng_state` block. It remembers its starting states, so that it can be replayed."""

    def __init__(self, stream: Stream) -> None:
        self.stream, self.seed = stream, stream.seed
        self.start: dict[str, Any] = {}
        self.around: tuple[dict[str, Any], dict[str, Any]] = {}, {}
        """The enclosing stream's states before and after, if this block or an inner one used it."""

    @contextmanager
    def run(self) -> Iterator[None]:
        enclosing, before = SWITCHER.current, {}
        blocks = enclosing.blocks
        self.stream.blocks += 1
        try:
            SWITCHER.switch(self.stream)
            self.start, before = dict(self.stream.states), dict(enclosing.states)
            yield
        finally:
            SWITCHER.switch(enclosing)
            if enclosing.blocks != blocks:
                self.around = before, dict(enclosing.states)

    @contextmanager
    def replay(self) -> Iterator[None]:
        """Runs on a copy of the stream as it was, so the stream itself does not advance."""
        enclosing, (before, after) = SWITCHER.current, self.around
        try:
            SWITCHER.switch(Stream(self.seed), self.start)
            yield
        finally:
            # Advance only the generators that this recomputation has restored.
            for key, state in before.items():
                if same(enclosing.states.get(key), state):
                    enclosing.states[key] = after[key]
            SWITCHER.switch(enclosing)

    @contextmanager
    def run_without_drawing(self, name: str) -> Iterator[None]:
        """Runs a recomputation that has nothing to replay, and raises if it draws a number."""
        enclosing, copy = SWITCHER.current, Stream(self.seed)
        SWITCHER.switch(copy)
        start = {key: generator.get() for key, generator in find_generators()}
        try:
            yield
        finally:
            SWITCHER.switch(enclosing)
            if not all(same(copy.states[key], state) for key, state in start.items()):
                raise StrategyError(
                    f"random stream {name!r} was drawn from in a recomputation that cannot replay "
                    "it, so the gradients would be wrong. Recompute with torch.utils.checkpoint, "
                    "entering the same blocks as in the forward pass, or first take the stream "
                    "back with set_states_tracker(). To draw new numbers in a backward pass, "
                    "enter the block under torch.no_grad()"
                )


class RNGStatesTracker:
    """Named random streams, such as one for dropout that differs between tensor-parallel ranks."""

    __module__ = "orthostrat"

    def __init__(self) -> None:
        self._streams: dict[str, Stream] = {}

    def add(self, name: str, seed: int) -> None:
        """Add a stream. Its name and its seed must both be new to this tracker."""
        seed = operator.index(seed)
        if not 0 <= seed < 2**64:
            raise StrategyError(f"seed {seed} is outside the range 0 to 2**64 - 1")
        if name in self._streams:
            raise StrategyError(f"random stream {name!r} already exists")
        for other, stream in self._streams.items():
            if stream.seed == seed:
                raise StrategyError(f"seed {seed} already exists, in random stream {other!r}")
        self._streams[name] = Stream(seed)
        follow_fleet(self)

    def reset(self) -> None:
        """Forget every stream."""
        self._streams = {}

    @contextmanager
    def rng_state(self, name: str = "model_parallel_rng") -> Iterator[None]:
        """Inside this block the global generators follow the stream from where it last stopped.

        When torch's `checkpoint` or Paddle's `recompute` runs it again, it gives the same numbers.
        """
        stream = self._stream(name)
        recording, recorded = find_replay_logs()
        block = recorded.pop(0) if recorded else None
        if block and block.stream is stream:
            scope = block.replay()
        else:
            block = Block(stream)
            is_restored = stream.set_during and stream.set_during == torch_private.backward_step()
            is_safe = recorded is None or is_restored
            scope = block.run() if is_safe else block.run_without_drawing(name)
        for log in recording:
            log.blocks.append(block)
        with SWITCHER.nesting(name), scope:
            has_traced_a_draw = watch_tracer()
            yield
            if has_traced_a_draw and has_traced_a_draw():
                raise StrategyError(
                    f"a draw from random stream {name!r} cannot be traced by torch.export, make_fx "
                    "or torch.jit.trace: the graph would draw from the default generator. Trace "
                    "in evaluation mode, or use torch.compile"
                )

    def get_states_tracker(self) -> dict[str, Any]:
        """Every stream's state, by name, for `pickle`, `torch.save` or `paddle.save`."""
        current = SWITCHER.current
        # A recomputation that restores these states must start where its forward pass will.
        resumed = [stream for stream in self._streams.values() if stream.is_resumed]
        if resumed or current in self._streams.values():
            for stream in (*resumed, current):
                SWITCHER.switch(stream)
        states = {stream: stream.states for stream in self._streams.values()}
        # Another library's checkpoint, nested in one that torch is recomputing, saves the states in
        # its forward pass. It needs the position of the replay, not the streams' current one.
        if (recorded := find_replay_logs()[1]) and not is_grad_enabled():
            states.update((block.stream, block.start) for block in reversed(recorded))
        return {
            name: {"seed": stream.seed, "states": plain(states[stream])}
            for name, stream in self._streams.items()
        }

    def set_states_tracker(self, states: Mapping[str, Any]) -> None:
        """Restore streams to what `get_states_tracker` returned. Their names must exist."""
        updates = [(self._stream(name), *unpack(name, saved)) for name, saved in states.items()]
        for stream, seed, progress in updates:
            stream.seed, stream.set_during = seed, torch_private.backward_step()
            stream.is_resumed = bool(progress) and not stream.blocks
            if stream is SWITCHER.current:
                SWITCHER.switch(stream, progress)
            else:
                stream.states = progress

    def _stream(self, name: str) -> Stream:
        if name not in self._streams:
            known = list(self._streams)
            raise StrategyError(f"random stream {name!r} does not exist; the streams are {known}")
        return self._streams[name]


def unpack(name: str, saved: Any) -> tuple[int, dict[str, Any]]:
    if not isinstance(saved, Mapping) or set(saved) != {"seed", "states"}:
        raise StrategyError(f"the state for {name!r} did not come from get_states_tracker()")
    return saved["seed"], plain(dict(saved["states"]))
