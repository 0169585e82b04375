"""Named random streams, which take turns in the frameworks' global generators."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from orthostrat._errors import StrategyError

TYPE_CHECKING = False  # importing typing would slow `import orthostrat`
if TYPE_CHECKING:
    from typing import Any


class Generator:
    """One framework's global generator for one device."""

    def __init__(
        self, get: Callable[[], Any], put: Callable[[Any], Any], seed: Callable[[int], Any]
    ) -> None:
        self.get, self.put, self.seed = get, put, seed


def native(generator: Any, seeds: int = 2**64) -> Generator:
    """torch's and Paddle's generators have the same three methods."""

    def seed(value: int) -> None:
        generator.manual_seed(value % seeds)

    return Generator(generator.get_state, generator.set_state, seed)


def generators() -> Iterator[tuple[str, Generator]]:
    """Those of `random` and of each framework that has been imported."""
    import random

    yield "random", Generator(random.getstate, random.setstate, random.seed)
    if numpy := sys.modules.get("numpy"):
        legacy = numpy.random

        def seed_numpy(seed: int) -> None:
            legacy.seed(seed if seed < 2**32 else divmod(seed, 2**32))

        yield "numpy", Generator(lambda: legacy.get_state(False), legacy.set_state, seed_numpy)
    if torch := sys.modules.get("torch"):
        yield "torch.cpu", native(torch.default_generator)
        if torch.cuda.is_available():
            # The generators do not exist before this, and a block may hold the first CUDA call.
            torch.cuda.init()
            for index, generator in enumerate(torch.cuda.default_generators):
                yield f"torch.cuda:{index}", native(generator)
    if paddle := sys.modules.get("paddle"):
        core = paddle.base.core
        seeds = 2**63  # Paddle cannot unpickle the state of a larger one.
        yield "paddle.cpu", native(core.default_cpu_generator(), seeds)
        for index in range(core.get_cuda_device_count() if paddle.is_compiled_with_cuda() else 0):
            yield f"paddle.cuda:{index}", native(core.default_cuda_generator(index), seeds)


class Stream:
    """A seed, and how far each generator has got from it. One that is missing has not started."""

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.states: dict[str, Any] = {}


class Switchboard:
    """Which stream each generator follows. Generators are global, so all trackers share this."""

    def __init__(self) -> None:
        # The process's own stream. Each generator starts in it, so its seed is never used.
        self.outside = self.current = Stream(0)
        self.followed: dict[str, Stream] = {}

    def switch(self, stream: Stream, states: Mapping[str, Any] | None = None) -> None:
        """Saves each generator's progress and makes it follow `stream`, from `states` if given."""
        found = dict(generators())
        for key, generator in found.items():
            self.followed.setdefault(key, self.outside).states[key] = generator.get()
        if states is not None:
            stream.states = dict(states)
        for key, generator in found.items():
            if key in stream.states:
                generator.put(stream.states[key])
            else:
                generator.seed(stream.seed)
            self.followed[key] = stream
        self.current = stream


SWITCHBOARD = Switchboard()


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

    def reset(self) -> None:
        """Forget every stream."""
        self._streams = {}

    @contextmanager
    def rng_state(self, name: str = "model_parallel_rng") -> Iterator[None]:
        """Inside this block the global generators follow the stream from where it last stopped."""
        stream, previous = self._stream(name), SWITCHBOARD.current
        try:
            SWITCHBOARD.switch(stream)
            yield
        finally:
            SWITCHBOARD.switch(previous)

    def get_states_tracker(self) -> dict[str, Any]:
        """Where every stream stands, by name. It can be pickled."""
        if SWITCHBOARD.current in self._streams.values():
            SWITCHBOARD.switch(SWITCHBOARD.current)
        return {
            name: {"seed": stream.seed, "states": dict(stream.states)}
            for name, stream in self._streams.items()
        }

    def set_states_tracker(self, states: Mapping[str, Any]) -> None:
        """Take streams back to what `get_states_tracker` returned. Their names must exist."""
        updates = [(self._stream(name), *unpack(name, saved)) for name, saved in states.items()]
        for stream, seed, progress in updates:
            stream.seed = seed
            if stream is SWITCHBOARD.current:
                SWITCHBOARD.switch(stream, progress)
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
    return saved["seed"], dict(saved["states"])
