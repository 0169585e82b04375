"""Times and checks one collective at one size. All the groups along the axis run it together."""

import itertools
import math
import time
from typing import NamedTuple

from orthostrat import _core
from orthostrat._cli.bench import patterns
from orthostrat._cli.bench.collectives import COLLECTIVES
from orthostrat._cli.bench.memory import Tensors
from orthostrat._cli.bench.workload import Series

ROUNDS = 5


class Outcome(NamedTuple):
    """The same on every rank."""

    calls: int
    """In each round."""
    seconds: list[float]
    """For each round, per call, on the rank that took longest."""
    wrong: int | None
    """Elements, on all ranks together. None if there is no result to check."""


class Trial:
    def __init__(
        self,
        series: Series,
        count: int,
        group: _core.Group,
        tensors: Tensors,
        contents: patterns.Patterns,
    ) -> None:
        self._collective = kind = COLLECTIVES[series.collective]
        self._group, self._contents, self._count = group, contents, count
        self._tensor = _core._buffer_head(tensors.tensor, series.elements(kind.tensor, count))
        self._out = _core._buffer_head(tensors.out, series.elements(kind.out, count))
        self._call = kind.bind(group, self._out, self._tensor, series.op or "")
        self._input = contents.of_member(group.rank)
        is_queued = tensors.on_gpu and count > 0
        self._on_stream = _core._TensorBytes(self._tensor, False) if is_queued else None

    def _synchronize(self) -> None:
        """Calls on a GPU are only queued, but a copy to the host waits for them."""
        if self._on_stream is not None:
            self._on_stream.read_into(0, bytearray(self._input.dtype.size))

    def _time(self, calls: int) -> float:
        call = self._call
        _core.get_group().barrier()
        # Between hosts, the members leave that barrier much further apart than this call.
        call()
        self._synchronize()
        start = time.perf_counter()
        for _ in itertools.repeat(None, calls):
            call()
        self._synchronize()
        return time.perf_counter() - start

    def _calls_to_fill(self, seconds: float) -> int:
        calls = 1
        while (took := max(_core.get_group().all_gather_object(self._time(calls)))) < seconds / 4:
            calls *= 4
        return max(math.ceil(calls * seconds / took), 1)

    def _count_wrong(self) -> int:
        kind, group = self._collective, self._group
        patterns.fill(self._tensor, self._input)
        patterns.poison(self._out, self._input.dtype)
        self._call()
        result = self._tensor if kind.out == "none" else self._out
        sources = kind.sources(group.rank, group.nranks)
        wrong = 0
        for index, source in enumerate(sources):
            piece = len(result) // len(sources)
            right = self._contents.reduced() if source is None else self._contents.of_member(source)
            right = right.from_element(group.rank * piece if kind.scatters else 0)
            wrong += patterns.count_wrong(result, index * piece, piece, right)
        return wrong

    def run(self, seconds: float) -> Outcome:
        # The timed calls get other data than the checked one, so that stale results look wrong.
        patterns.fill(self._tensor, self._input.from_element(1))
        calls = self._calls_to_fill(seconds / ROUNDS)
        times = [self._time(calls) for _ in range(ROUNDS)]
        gathered = _core.get_group().all_gather_object((times, self._count_wrong()))
        all_times, all_wrong = zip(*gathered, strict=True)
        slowest = [max(round_times) / calls for round_times in zip(*all_times, strict=True)]
        return Outcome(calls, slowest, sum(all_wrong) if self._count else None)
